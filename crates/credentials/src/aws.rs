//! AWS Signature Version 4, for Amazon Bedrock alone.

use std::fmt::Write;
use std::time::SystemTime;

use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use ring::{digest, hmac};
use sandkeep_agents::AwsKeys;
use sandkeep_types::Result;

use crate::header;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

fn hash(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes))
}

fn canonical_query(query: &str) -> String {
    let anew =
        |text| percent_encode(&Vec::from_iter(percent_decode_str(text)), RESERVED).to_string();
    let pairs = query
        .split('&')
        .filter(|it| !it.is_empty())
        .map(|it| it.split_once('=').unwrap_or((it, "")));
    let mut pairs = Vec::from_iter(pairs.map(|(name, value)| [anew(name), anew(value)]));
    pairs.sort();
    Vec::from_iter(pairs.iter().map(|pair| pair.join("="))).join("&")
}

pub fn sign(
    parts: &mut Parts,
    body: &[u8],
    keys: &AwsKeys,
    region: &str,
    now: SystemTime,
) -> Result<()> {
    let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
    let day = time.split('T').next().unwrap_or_default();
    parts.headers.insert("x-amz-date", header(&time)?);
    if let Some(token) = &keys.session_token {
        parts.headers.insert("x-amz-security-token", header(token)?);
    }
    let own = parts
        .headers
        .iter()
        .filter(|(name, _)| name.as_str().starts_with("x-amz") || *name == "content-type");
    let own = own.filter(|(name, _)| *name != "x-amzn-trace-id");
    let squeezed =
        |value: &[u8]| Vec::from_iter(String::from_utf8_lossy(value).split_whitespace()).join(" ");
    let mut signed =
        Vec::from_iter(own.map(|(name, value)| (name.as_str(), squeezed(value.as_bytes()))));
    signed.push(("host", parts.uri.authority().map(ToString::to_string).unwrap_or_default()));
    signed.sort();
    let names = Vec::from_iter(signed.iter().map(|(name, _)| *name)).join(";");
    let lines =
        Vec::from_iter(signed.iter().map(|(name, value)| format!("{name}:{value}\n"))).concat();
    // The path is encoded a second time, for every service but S3.
    let path = percent_encode(parts.uri.path().as_bytes(), RESERVED_IN_PATH);
    let query = canonical_query(parts.uri.query().unwrap_or_default());
    let request = format!("{}\n{path}\n{query}\n{lines}\n{names}\n{}", parts.method, hash(body));

    let scope = [day, region, "bedrock", "aws4_request"];
    let text =
        format!("AWS4-HMAC-SHA256\n{time}\n{}\n{}", scope.join("/"), hash(request.as_bytes()));
    let first = format!("AWS4{}", keys.secret_access_key).into_bytes();
    let signature = scope.into_iter().chain([&*text]).fold(first, |key, part| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
    });
    let credential = format!("{}/{}", keys.access_key_id, scope.join("/"));
    let value = format!(
        "AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={}",
        hex(signature)
    );
    parts.headers.insert(AUTHORIZATION, header(&value)?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected value is botocore's for the same request.
    #[test]
    fn a_signature_is_the_one_that_awss_own_sdk_makes() {
        let url = "https://bedrock-runtime.eu-west-1.amazonaws.com/model/arn:a%2Fb-v1:0/invoke?z=1&a=x%20y";
        let request = hyper::Request::post(url).header("content-type", "application/json");
        let (mut parts, ()) =
            request.header("x-amzn-bedrock-trace", "a  b").body(()).unwrap().into_parts();
        let keys = AwsKeys {
            access_key_id: "ID".into(),
            secret_access_key: "secret".into(),
            session_token: Some("session".into()),
        };
        sign(
            &mut parts,
            b"{}",
            &keys,
            "eu-west-1",
            humantime::parse_rfc3339("2026-01-02T03:04:05Z").unwrap(),
        )
        .unwrap();
        assert_eq!(
            parts.headers[AUTHORIZATION],
            "AWS4-HMAC-SHA256 Credential=ID/20260102/eu-west-1/bedrock/aws4_request, SignedHeaders=content-type;host;x-amz-date;x-amz-security-token;x-amzn-bedrock-trace, Signature=1017f6f1db2536c17c0210e9f6cfbf5262a1b8cead42668624148e8fa7e6a377"
        );
    }
}
