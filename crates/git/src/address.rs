/// Where a remote's URL leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteAddress<'a> {
    /// On this machine, as it is written.
    Path(&'a [u8]),
    /// A name or an address, without user and port.
    Host(&'a str),
}

impl<'a> RemoteAddress<'a> {
    /// `None` if git, curl and ssh might not agree on where `url` leads.
    pub fn parse(url: &'a [u8]) -> Option<Self> {
        let first = url.iter().position(|byte| matches!(byte, b':' | b'/'));
        if first.is_none_or(|at| url[at] == b'/') {
            return Some(Self::Path(url));
        }
        let url = str::from_utf8(url).ok()?;
        let (scheme, rest) = url.split_once(':')?;
        let authority = match rest.strip_prefix("//") {
            // Git decodes a URL, and passes over a host in this one.
            Some(path) if scheme == "file" => {
                let is_plain = path.starts_with('/') && !path.contains(['%', '[']);
                return is_plain.then_some(Self::Path(path.as_bytes()));
            }
            Some(rest) => rest.split('/').next()?,
            // `user@host:path`
            None if !rest.starts_with(':') => scheme,
            None => return None,
        };
        let (user, place) = authority.split_once('@').unwrap_or(("", authority));
        let host = match place.rsplit_once(':') {
            Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
            _ => place,
        };
        let has_only = |text: &str, marks: &str| {
            text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => has_only(address, ":."),
            None => !host.is_empty() && has_only(host, "-._"),
        };
        // Git looks for a host in brackets even past the first slash.
        let has_other_host = url.rfind("@[").is_some() && !host.starts_with('[');
        (is_host && has_only(user, "-._~:+=") && !has_other_host).then_some(Self::Host(host))
    }
}

#[cfg(test)]
mod tests {
    use super::RemoteAddress::{self, Host, Path};

    #[test]
    fn a_url_leads_to_one_host_or_path_or_is_not_judged() {
        for (url, expected) in [
            ("../a", Some(Path(b"../a"))),
            ("./a:b", Some(Path(b"./a:b"))),
            ("origin", Some(Path(b"origin"))),
            ("file:///tmp/a", Some(Path(b"/tmp/a"))),
            ("https://me:word@a.test:8443/b.git", Some(Host("a.test"))),
            ("ssh://git@[2001:db8::1]:22/b", Some(Host("[2001:db8::1]"))),
            ("git@a.test:b/c.git", Some(Host("a.test"))),
            ("file:///tmp/%2e%2e/a", None),
            ("file://a.test/b", None),
            ("https://b.test#@a.test/", None),
            ("https://b.test\\@a.test/", None),
            ("ssh://b.test%2f@a.test/", None),
            ("ssh://a.test/x@[b.test]/c", None),
            ("https://a.test@x@b.test/", None),
            ("helper::a", None),
        ] {
            assert_eq!(RemoteAddress::parse(url.as_bytes()), expected, "{url}");
        }
    }
}
