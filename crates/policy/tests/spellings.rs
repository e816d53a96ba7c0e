//! Hosts, requests and patterns, parsed and matched.
#![cfg(test)]

use std::path::Path;

use sandkeep_policy::{
    Anchor, Credential, Destination, Host, HostPattern, HttpRequest, IpRange, PathPattern,
    RequestPath, Roots, Url, UrlPattern, WordPattern, escape,
};

fn host(text: &str) -> Host {
    text.parse().unwrap()
}

fn roots() -> Roots<'static> {
    Roots { home: Path::new("/home/me"), workspace: Path::new("/home/me/app") }
}

fn pattern(text: &str) -> PathPattern {
    text.parse().unwrap()
}

fn random(rng: &mut fastrand::Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

#[test]
fn every_spelling_of_a_host_is_one_host() {
    for (plain, spellings) in [
        ("example.com", &["EXAMPLE.Com", "example.com.", "ｅxample。com"][..]),
        ("xn--bcher-kva.example", &["Bücher.example", "XN--BCHER-KVA.example."]),
        ("127.0.0.1", &["127.1", "2130706433", "0x7F.0.0.1", "0177.0.0.01", "１２７.0.0.1."]),
        ("10.0.0.1", &["[::ffff:10.0.0.1]", "::FFFF:a00:1", "0xa000001", "10.0.1"]),
        ("2001:db8::1", &["[2001:DB8:0:0:0:0:0:1]"]),
    ] {
        for spelling in spellings {
            assert_eq!(host(spelling), host(plain), "{spelling}");
            assert_eq!(host(spelling).to_string(), plain);
        }
    }
}

#[test]
fn what_a_resolver_might_read_another_way_is_no_host() {
    let long = format!("{}.com", "a".repeat(64));
    for bad in [
        "",
        ".",
        "a..b",
        ".a",
        "a.com..",
        "a b",
        "a.com\0.b",
        "a.com/x",
        "u@a.com",
        "a%2ecom",
        "*.a",
        "1.2.3.4.5",
        "256.1.1.1",
        "1.2.65536",
        "08.1.1.1",
        "a.1",
        "[a.com]",
        "fe80::1%eth0",
        "4294967296",
        "a／b.com",
        &long,
    ] {
        assert!(bad.parse::<Host>().is_err(), "{bad:?}");
    }
}

#[test]
fn a_wildcard_never_matches_the_bare_domain_or_a_lookalike() {
    for (pattern, yes, no) in [
        ("*.A.com", &["x.a.com"][..], &["a.com", "x.y.a.com", "xa.com", "x.a.com.b.org"][..]),
        ("**.a.com", &["x.a.com", "x.y.z.a.com"], &["a.com", "xa.com", "x.ya.com"]),
        ("api-*.a.com", &["api-1.a.com"], &["api.a.com", "api-x.y.a.com"]),
        ("*.s3.*.a.com", &["b.s3.eu.a.com"], &["b.s3.a.com"]),
        ("localhost", &["127.0.0.1", "::1", "host.openshell.internal"], &["127.0.0.2"]),
    ] {
        let pattern: HostPattern = pattern.parse().unwrap();
        yes.iter().for_each(|x| assert!(pattern.matches(&host(x)), "{pattern} {x}"));
        no.iter().for_each(|x| assert!(!pattern.matches(&host(x)), "{pattern} {x}"));
    }
    for bad in ["a.*", "a.**.com", "x**.a.com", "a.b*.com", "10.*.0.1", "*a"] {
        assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
    }
}

#[test]
fn a_destination_is_a_host_with_perhaps_a_port() {
    for good in ["a.com", "a.com:8443", "*.a.com:1", "[2001:db8::1]:443", "[::1]"] {
        assert_eq!(good.parse::<Destination>().unwrap().to_string(), good);
    }
    for bad in ["a.com:", "a.com:0", "a.com:65536", "a.com:+1", "https://a.com", "2001:db8::1:443"]
    {
        assert!(bad.parse::<Destination>().is_err(), "{bad}");
    }
}

#[test]
fn a_path_is_normalised_once() {
    for (sent, forwarded) in [
        ("", "/"),
        ("/a//b/./c/../d", "/a/b/d"),
        ("/a/%2e%2E/b", "/b"),
        ("/../../a/", "/a/"),
        ("/a/b/..", "/a/"),
        ("/%61dmin%7e", "/admin~"),
        ("/@s%2fp/%40x%2b", "/@s%2Fp/%40x%2B"),
        ("/é\\", "/%C3%A9%5C"),
        ("/a/../b?x=/../%2f", "/b?x=/../%2f"),
    ] {
        assert_eq!(HttpRequest::new("get", sent).unwrap().target(), forwarded);
    }
    for bad in ["a", "/%", "/%zz", "/%00", "/a\n", "/a#b", "/a/..%2Fb", "/a/..;/b", "/a\\..\\b"] {
        assert!(HttpRequest::new("GET", bad).is_err(), "{bad:?}");
    }
    assert!(HttpRequest::new("websocket_text", "/").is_err());
}

#[test]
fn a_url_has_the_host_that_a_client_would_dial() {
    let url: Url = "HTTP://good.com:pw@Other.com/a/../b?token=hush#c".parse().unwrap();
    assert_eq!((&url.host, url.port, url.path.as_str()), (&host("other.com"), 80, "/b"));
    assert!(!format!("{url:?}").contains("hush"));
    assert_eq!("a.com/?to=http://b.com".parse::<Url>().unwrap().host, host("a.com"));
    assert!("https://other.com\\@good.com/".parse::<Url>().is_err());
}

#[test]
fn a_path_pattern_covers_what_is_beneath_a_match() {
    for (text, yes, no) in [
        (".env", "/home/me/app/.env", "/home/me/app/sub/.env"),
        ("./secrets/**", "/home/me/app/secrets", "/home/me/app/secrets2"),
        ("**/*.pem", "/home/me/app/.a.pem", "/home/me/a.pem"),
        ("**/keys", "/home/me/app/a/b/keys/c", "/home/me/app/monkeys"),
        ("~/.s?h/", "/home/me/.ssh/id", "/home/me/.sh"),
        ("/home/*/.*", "/home/me/.aws/config", "/home/me/app/.env"),
        ("/etc/[!a-c]x", "/etc/dx", "/etc/bx"),
    ] {
        assert!(pattern(text).matches(Path::new(yes), roots()), "{text}");
        assert!(!pattern(text).matches(Path::new(no), roots()), "{text}");
    }
    for bad in ["", "../x", "*/../x", "~other", "$HOME/x", "!x", "*.{a,b}", "[a", "[[:alpha:]]"] {
        assert!(bad.parse::<PathPattern>().is_err(), "{bad}");
    }
}

#[test]
fn a_walk_can_start_at_the_prefix_and_prune() {
    let keys = pattern("~/a/k*/id");
    assert_eq!((keys.anchor(), keys.prefix()), (Anchor::Home, Path::new("a")));
    for (directory, could) in [("/", true), ("/home/me/a/k1", true), ("/home/me/a/x", false)] {
        assert_eq!(keys.could_match_beneath(Path::new(directory), roots()), could, "{directory}");
    }
    assert!(pattern("secrets/**").is_literal());
}

#[test]
fn a_hole_survives_being_stored_as_text() {
    let home = pattern("~").except([pattern(".")]);
    let back: PathPattern = serde_json::from_value(serde_json::to_value(&home).unwrap()).unwrap();
    assert_eq!(back, home);
    assert!(back.matches(Path::new("/home/me/.ssh"), roots()));
    assert!(!back.matches(Path::new("/home/me"), roots()));
    assert!(!back.could_match_beneath(Path::new("/home/me/app"), roots()));
}

/// The meaning of a pattern over `a`, `b`, `/`, `?` and `*`, written the slow and obvious way.
fn obvious(pattern: &[&str], names: &[&str]) -> bool {
    fn name(pattern: &[u8], text: &[u8]) -> bool {
        match pattern {
            [] => text.is_empty(),
            [b'*', rest @ ..] => (0..=text.len()).any(|skip| name(rest, &text[skip..])),
            [c, rest @ ..] => {
                text.first().is_some_and(|x| x == c || *c == b'?') && name(rest, &text[1..])
            }
        }
    }
    match (pattern, names) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=names.len()).any(|skip| obvious(rest, &names[skip..])),
        ([part, rest @ ..], [first, others @ ..]) => {
            name(part.as_bytes(), first.as_bytes()) && obvious(rest, others)
        }
        (_, []) => false,
    }
}

#[test]
fn the_matcher_agrees_with_an_obvious_one_and_never_prunes_a_match() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pick = |from: &[&'static str]| -> Vec<&'static str> {
        (0..rng.usize(1..5)).map(|_| from[rng.usize(..from.len())]).collect()
    };
    for _ in 0..20_000 {
        let parts = pick(&["a", "b", "*", "**", "**", "a*", "*b", "?", "*a*", "a?b"]);
        let names = pick(&["a", "b", "ab", "ba", "aab", "bb"]);
        let (glob, path) = (pattern(&format!("/{}", parts.join("/"))), names.join("/"));
        let path = Path::new("/").join(path);
        assert_eq!(glob.matches(&path, roots()), obvious(&parts, &names), "{glob} {path:?}");
        if glob.matches(&path, roots()) {
            assert!(path.ancestors().all(|above| glob.could_match_beneath(above, roots())));
        }
    }
}

#[test]
fn a_pattern_full_of_stars_does_not_backtrack() {
    let stars: WordPattern = format!("{}b", "*a".repeat(100)).parse().unwrap();
    assert!(!stars.matches("a".repeat(2000)));
}

#[test]
fn any_text_is_refused_or_reads_back_as_itself() {
    let pieces = [
        "a", "1", "0x", ".", "..", "/", "%", "%2e", "%2F", "%25", "*", "**", "[", "]", "-", "\\",
        ":", "::", "~", "é", "。", "{", ",", "}", "?", ";", "@", "!", "\t",
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..30_000 {
        let text = random(&mut rng, &pieces, 6);
        macro_rules! reads_back {
            ($text:expr => $($type:ty),*) => {$(
                if let Ok(value) = $text.parse::<$type>() {
                    assert_eq!(value.to_string().parse::<$type>().as_ref(), Ok(&value), "{text:?}");
                }
            )*};
        }
        reads_back!(text => Host, Destination, IpRange, PathPattern);
        reads_back!(format!("/{text}") => RequestPath);
        let _ = (text.parse::<Url>(), text.parse::<UrlPattern>(), text.parse::<Credential>());
        assert!(escape(&text).parse::<WordPattern>().unwrap().matches(&text), "{text:?}");
        if let Ok(literal) = PathPattern::literal(Path::new(&text)) {
            assert!(literal.is_literal(), "{text:?}");
            assert_eq!(literal.base(roots()), roots().workspace.join(&text));
        }
    }
}
