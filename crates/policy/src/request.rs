//! A request in the one form that is both checked and forwarded.

use std::fmt::{self, Write};
use std::str::FromStr;

use sandkeep_types::{Error, Result};

use crate::Host;

const MAX_METHOD: usize = 32;
const MAX_TARGET: usize = 64 * 1024;
const WEBSOCKET_TEXT: &str = "WEBSOCKET_TEXT";

/// An HTTP method in upper case, or `WEBSOCKET_TEXT` for a text message from the client.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Method(String);

impl Method {
    pub fn get() -> Self {
        Self("GET".to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_websocket_text(&self) -> bool {
        self.0 == WEBSOCKET_TEXT
    }
}

impl FromStr for Method {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte));
        if is_word && (1..=MAX_METHOD).contains(&text.len()) {
            return Ok(Self(text.to_ascii_uppercase()));
        }
        let shown: String = text.chars().take(MAX_METHOD).collect();
        Err(Error::usage(format!("{shown:?} is not an HTTP method such as GET")))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::serde_as_text!(Method);

/// A path with no dot segment, no double slash and no needless escape.
///
/// Escapes of reserved characters stay, since signatures depend on them. Rules see through them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestPath(String);

impl RequestPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn has_encoded_slash(&self) -> bool {
        self.0.contains("%2F")
    }

    /// What rules are matched against: all is decoded that cannot change the segments.
    pub(crate) fn decoded(&self) -> Vec<u8> {
        String::from_utf8_lossy(&decode(&self.0, b"/%")).into_owned().into_bytes()
    }

    /// What a lenient server may take it for, with and without a final slash. A deny holds for
    /// these readings too.
    pub(crate) fn lenient(&self) -> [Vec<u8>; 2] {
        let mut path = Vec::new();
        for segment in lenient_segments(&decode(&self.0, b"%")).filter(|x| !x.is_empty()) {
            path.push(b'/');
            path.extend(segment);
        }
        [[&path, &b"/"[..]].concat(), path]
    }
}

/// Some servers split at a backslash, and drop what follows a `;`.
fn lenient_segments(decoded: &[u8]) -> impl Iterator<Item = &[u8]> {
    let segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.filter_map(|segment| segment.split(|byte| *byte == b';').next())
}

/// The byte that the `%XX` at the start of `bytes` stands for.
fn escaped(bytes: &[u8]) -> Option<u8> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let [b'%', high, low, ..] = bytes else { return None };
    u8::try_from(digit(high)? << 4 | digit(low)?).ok()
}

/// Undoes every escape but those of `kept`, which get upper-case digits.
pub(crate) fn decode(text: &str, kept: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    while let [first, after @ ..] = rest {
        let byte = escaped(rest);
        match byte {
            Some(byte) if kept.contains(&byte) => decoded.extend(format!("%{byte:02X}").bytes()),
            _ => decoded.push(byte.unwrap_or(*first)),
        }
        rest = if byte.is_some() { &rest[3..] } else { after };
    }
    decoded
}

impl FromStr for RequestPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| Error::usage(format!("the request's path {why}"));
        if !text.starts_with('/') {
            return Err(bad("does not start with `/`"));
        }
        let mut spelt = String::with_capacity(text.len());
        let mut rest = text.as_bytes();
        while let [first, after @ ..] = rest {
            let is_escape = *first == b'%';
            let byte = if is_escape { escaped(rest) } else { Some(*first) };
            let byte = byte.ok_or_else(|| bad("has a `%` that starts no escape"))?;
            if byte == 0 || (!is_escape && (byte.is_ascii_control() || b"?#".contains(&byte))) {
                return Err(bad("has a character that no path may hold"));
            }
            let is_unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
            if is_unreserved || (!is_escape && b"/!$&'()*+,;=:@[]".contains(&byte)) {
                spelt.push(char::from(byte));
            } else {
                let _ = write!(spelt, "%{byte:02X}");
            }
            rest = if is_escape { &rest[3..] } else { after };
        }
        let mut segments = Vec::new();
        for segment in spelt.split('/') {
            match segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                segment => segments.push(segment),
            }
        }
        if matches!(spelt.rsplit('/').next(), Some("" | "." | "..")) {
            segments.push("");
        }
        let path = format!("/{}", segments.join("/"));
        if lenient_segments(&decode(&path, b"")).any(|segment| matches!(segment, b"." | b"..")) {
            return Err(bad("hides a dot segment, which servers read in different ways"));
        }
        Ok(Self(path))
    }
}

impl fmt::Display for RequestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::serde_as_text!(RequestPath);

/// What follows the `?`, forwarded as it came. It may hold secrets, so it does not print.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Query(Option<String>);

impl Query {
    pub fn as_str(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// The decoded values of `name`, where any of `separators` ends a parameter.
    pub(crate) fn values<'a>(
        &'a self,
        name: &'a str,
        separators: &'a [char],
    ) -> impl Iterator<Item = Vec<u8>> + 'a {
        let form = |text: &str| decode(&text.replace('+', " "), b"");
        self.as_str().unwrap_or_default().split(separators).filter_map(move |pair| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            (form(key) == name.as_bytes()).then(|| form(value))
        })
    }
}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad("Query(..)")
    }
}

/// Forward [`method`](Self::method) and [`target`](Self::target), not what the client wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpRequest {
    pub method: Method,
    pub path: RequestPath,
    pub query: Query,
}

impl HttpRequest {
    /// Parses what a client sent. `target` is the path and the query, as in `/a?b=c`.
    pub fn new(method: &str, target: &str) -> Result<Self> {
        let method: Method = method.parse()?;
        if method.is_websocket_text() {
            return Err(Error::usage(format!("{WEBSOCKET_TEXT} is not an HTTP method")));
        }
        if target.len() > MAX_TARGET {
            return Err(Error::usage(format!("the request's URL is over {MAX_TARGET} bytes")));
        }
        let (path, query) = target.split_once('?').map_or((target, None), |(a, b)| (a, Some(b)));
        if query.is_some_and(|query| query.contains(|c: char| c.is_control() || c == '#')) {
            return Err(Error::usage("the request's query has a character that no query may hold"));
        }
        let path = if path.is_empty() { "/" } else { path };
        Ok(Self { method, path: path.parse()?, query: Query(query.map(str::to_owned)) })
    }

    /// A text message on the WebSocket that this request opened. One verdict holds for them all.
    #[must_use]
    pub fn websocket_text(&self) -> Self {
        Self { method: Method(WEBSOCKET_TEXT.to_owned()), ..self.clone() }
    }

    /// The path and the query.
    pub fn target(&self) -> String {
        match self.query.as_str() {
            Some(query) => format!("{}?{query}", self.path),
            None => self.path.0.clone(),
        }
    }
}

/// A URL as a person or a tool call gives it. With no scheme it is `https`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub host: Host,
    pub port: u16,
    pub path: RequestPath,
    pub query: Query,
}

impl Url {
    pub fn request(&self, method: Method) -> HttpRequest {
        HttpRequest { method, path: self.path.clone(), query: self.query.clone() }
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.split('#').next().unwrap_or_default();
        let (scheme, rest) = text
            .split_once("://")
            .filter(|(scheme, _)| !scheme.contains(['/', '?']))
            .unwrap_or(("https", text));
        let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        // Browsers end the host at a backslash and other clients do not.
        if authority.contains('\\') {
            return Err(Error::usage("the URL has a backslash before its path"));
        }
        let (host, port) = Host::with_port(authority.rsplit('@').next().unwrap_or_default())?;
        let port = match (port, scheme.to_ascii_lowercase().as_str()) {
            (Some(port), _) => port,
            (None, "https" | "wss") => 443,
            (None, "http" | "ws") => 80,
            (None, "ssh") => 22,
            (None, _) => {
                return Err(Error::usage(format!("the scheme {scheme:?} has no known port"))
                    .hint(format!("give the port, as in {}", host.authority(5432))));
            }
        };
        let HttpRequest { path, query, .. } = HttpRequest::new("GET", target)?;
        Ok(Self { host, port, path, query })
    }
}
