//! Which bucket to use, and with which key.

use rusty_s3::{Bucket, Credentials, UrlStyle};
use sandkeep_types::{Error, Result};
use url::Url;

const URL: &str = "SANDKEEP_S3_URL";
const KEY_ID: &str = "SANDKEEP_S3_KEY_ID";
const SECRET: &str = "SANDKEEP_S3_SECRET";
const REGION: &str = "SANDKEEP_S3_REGION";
const USUAL_REGION: &str = "us-east-1";

#[derive(Debug)]
pub struct Settings {
    pub(crate) bucket: Bucket,
    /// What every key starts with: nothing, or a path that ends in `/`.
    pub(crate) prefix: String,
    pub(crate) credentials: Credentials,
}

impl Settings {
    /// `None` if no bucket is named. A variable that is empty counts as unset.
    pub fn parse(variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variable =
            |name| variable(name).map(|text| text.trim().to_owned()).filter(|it| !it.is_empty());
        let Some(url) = variable(URL) else { return Ok(None) };
        let region = variable(REGION).unwrap_or(USUAL_REGION.into());
        let (bucket, prefix) = locate(&url, region)?;
        let required = |name| {
            variable(name).ok_or_else(|| {
                Error::usage(format!("{URL} is set, but not {name}"))
                    .hint(format!("give the bucket's access key in {KEY_ID} and {SECRET}"))
            })
        };
        let credentials = Credentials::new(required(KEY_ID)?, required(SECRET)?);
        Ok(Some(Self { bucket, prefix, credentials }))
    }
}

/// The URL of the bucket with the prefix. It has no secret.
impl std::fmt::Display for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.bucket.base_url(), self.prefix)
    }
}

/// No error repeats `text`, in which somebody may have put a secret.
fn locate(text: &str, region: String) -> Result<(Bucket, String)> {
    let bad = |why: &str| {
        Error::usage(format!("{URL} {why}"))
            .hint("write it as https://HOST[:PORT]/BUCKET[/PREFIX], with only letters, digits and -_. after the host")
    };
    let url = Url::parse(text).map_err(|cause| bad(&format!("is no URL: {cause}")))?;
    let has_user = !url.username().is_empty() || url.password().is_some();
    if has_user || url.query().is_some() || url.fragment().is_some() {
        return Err(bad("has a user, a query or a fragment"));
    }
    if !url.path().chars().all(|one| one.is_ascii_alphanumeric() || "-_./".contains(one)) {
        return Err(bad("has a character that servers treat differently"));
    }
    let mut parts = url.path().split('/').filter(|part| !part.is_empty());
    let name = parts.next().ok_or_else(|| bad("names no bucket"))?.to_owned();
    let prefix = parts.flat_map(|part| [part, "/"]).collect();
    let mut server = url.clone();
    server.set_path("");
    let bucket = Bucket::new(server, UrlStyle::Path, name, region);
    Ok((bucket.map_err(|_| bad("must start with https:// or http://"))?, prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str, secret: &str) -> Result<Option<Settings>> {
        Settings::parse(&|name| match name {
            URL => Some(url.into()),
            KEY_ID => Some("id".into()),
            SECRET => Some(secret.into()),
            _ => None,
        })
    }

    #[test]
    fn the_url_names_a_server_a_bucket_and_a_prefix() {
        let read = |url| parse(url, "secret").unwrap().map(|it| (it.to_string(), it.prefix));
        assert_eq!(read(""), None);
        assert_eq!(read("http://s3.test:81/b"), Some(("http://s3.test:81/b/".into(), "".into())));
        assert_eq!(
            read(" https://s3.test/b//x/y.z/\n"),
            Some(("https://s3.test/b/x/y.z/".into(), "x/y.z/".into()))
        );
    }

    #[test]
    fn a_wrong_setting_is_refused_and_not_repeated() {
        for (url, secret, cause) in [
            ("s3.test/b", "hidden", "is no URL"),
            ("s3://b/prefix", "hidden", "must start with https://"),
            ("https://s3.test/", "hidden", "names no bucket"),
            ("https://id:hidden@s3.test/b", "hidden", "has a user"),
            ("https://s3.test/b?hidden", "hidden", "a query"),
            ("https://s3.test/b/a b", "hidden", "has a character"),
            ("https://s3.test/b", " ", "but not SANDKEEP_S3_SECRET"),
        ] {
            let error = parse(url, secret).unwrap_err();
            assert!(error.message.contains(cause) && error.hint.is_some(), "{url}: {error}");
            assert!(!format!("{error:?}").contains("hidden"));
        }
    }
}
