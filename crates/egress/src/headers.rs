//! The headers that belong to one hop.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

const OF_ONE_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Frameworks take these for the request's method.
pub const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method", "x-http-method-override", "x-method-override"];

pub fn words(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    words(headers, header::UPGRADE).any(|word| word.eq_ignore_ascii_case(b"websocket"))
}

/// Any other upgrade is dropped, since what follows it could not be inspected.
pub fn cross_hop(headers: &mut HeaderMap, is_websocket: bool) {
    // hyper frames the body anew, and a stale length would let the next hop frame it otherwise.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let takes_trailers = words(headers, header::TE).any(|word| word == b"trailers");
    let named =
        words(headers, header::CONNECTION).filter_map(|word| HeaderName::from_bytes(word).ok());
    for name in named.collect::<Vec<_>>().iter().map(HeaderName::as_str).chain(OF_ONE_HOP) {
        headers.remove(name);
    }
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// HTTP/2 may split the cookies over several headers, and HTTP/1 may not.
pub fn join_cookies(headers: &mut HeaderMap) {
    let parts: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if parts.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&parts.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}
