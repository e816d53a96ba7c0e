//! The matchers at their limits, and patterns spelt anew for another directory.
#![cfg(test)]

use std::path::Path;

use sandkeep_policy::{Host, HttpRequest, Method, PathPattern, Roots, WordPattern};

fn roots() -> Roots<'static> {
    Roots { home: Path::new("/home/me"), workspace: Path::new("/home/me/app") }
}

fn pattern(text: &str) -> PathPattern {
    text.parse().unwrap()
}

#[test]
fn a_set_may_hold_a_bracket_or_a_dash() {
    for (set, within, outside) in [("[]a]", "]", "b"), ("[[a]", "[", "b"), ("[a-]", "-", "b")] {
        let pattern: WordPattern = set.parse().unwrap();
        assert!(pattern.matches(within) && pattern.matches("a"), "{set}");
        assert!(!pattern.matches(outside), "{set}");
        assert_eq!(pattern.as_str(), set);
    }
    assert!(!"[abc]".parse::<WordPattern>().unwrap().matches("d"));
    assert!("[ca]".parse::<WordPattern>().unwrap().matches("a"));
}

#[test]
fn a_host_is_as_long_as_dns_allows() {
    let is_host = |text: &str| text.parse::<Host>().is_ok();
    let long = |last: usize| format!("{0}.{0}.{0}.{1}", "a".repeat(63), "b".repeat(last));
    assert_eq!([61, 62, 63].map(|last| is_host(&long(last))), [true, false, false]);
    assert!(!is_host(&"a".repeat(64)));
    // A soft hyphen is two bytes, and is dropped.
    let padded = |pairs: usize| format!("ab{}", "\u{ad}".repeat(pairs));
    assert_eq!([505, 506].map(|pairs| is_host(&padded(pairs))), [true, false]);
    assert!(!is_host("1.2.3.4.0"));
}

#[test]
fn an_authority_has_brackets_and_no_path() {
    assert_eq!("::1".parse::<Host>().unwrap().authority(80), "[::1]:80");
    let refusal = Host::with_port("https://a.com").unwrap_err();
    assert!(refusal.message.contains("is not HOST[:PORT]"), "{refusal}");
}

#[test]
fn a_path_is_spelt_plainly_and_holds_no_control_character() {
    for (text, plain) in [("~/", "~"), ("./a//b/**", "a/b"), ("./~a", "./~a"), ("./", ".")] {
        assert_eq!(pattern(text).as_str(), plain);
    }
    assert!(PathPattern::parse("a\nb").is_err());
}

#[test]
fn a_pattern_is_pinned_to_the_root_with_its_wildcards_and_holes() {
    for (text, pinned) in [
        ("~/a/*/b", "/home/me/a/*/b"),
        ("**/.env", "/home/me/app/**/.env"),
        ("./~a/*", "/home/me/app/~a/*"),
        ("a\texcept a/b", "/home/me/app/a\texcept /home/me/app/a/b"),
    ] {
        assert_eq!(pattern(text).pinned(roots()).unwrap(), pattern(pinned));
    }
}

#[test]
fn a_pattern_is_spelt_from_the_workspace_if_it_covers_a_part_of_it() {
    for (text, within) in [
        ("/home/me/app/a/*.key", Some("a/*.key")),
        ("~/*/secrets", Some("secrets")),
        ("/home/**/.env", Some("**/.env")),
        ("~/app/a\texcept ~/app/a/b", Some("a\texcept a/b")),
        ("~", None),
        ("/srv", None),
    ] {
        assert_eq!(pattern(text).within_workspace(roots()), within.map(pattern), "{text}");
    }
}

#[test]
fn a_hole_does_not_draw_a_walk_to_where_the_pattern_is_not() {
    let holed = pattern("/a/b*/c\texcept /a/b1/c/d");
    assert!(holed.could_match_beneath(Path::new("/a/b1"), roots()));
    assert!(!holed.could_match_beneath(Path::new("/a/x"), roots()));
}

#[test]
fn a_request_is_refused_past_its_limit() {
    let fits =
        |bytes: usize| HttpRequest::new("GET", &format!("/{}", "a".repeat(bytes - 1))).is_ok();
    assert_eq!([64 << 10, (64 << 10) + 1, 65 << 10].map(fits), [true, false, false]);
}

#[test]
fn a_method_is_one_short_word() {
    assert_eq!("m-search".parse::<Method>().unwrap().to_string(), "M-SEARCH");
    for text in ["", "GET /", &"A".repeat(33)] {
        assert!(text.parse::<Method>().is_err(), "{text}");
    }
    assert!(HttpRequest::new("GET", "/").unwrap().websocket_text().method.is_websocket_text());
}
