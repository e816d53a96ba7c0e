//! What a run itself can send: hosts, paths, requests and hook payloads.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use sandkeep_agents::{Agent, HookEvent, Script, Surroundings};
use sandkeep_policy::{
    Destination, Host, HttpRequest, IpRange, PathPattern, RequestPath, Roots, Url, UrlPattern,
    WordPattern, escape,
};
use sandkeep_protocol::{decode, encode};
use sandkeep_types::Error;

use crate::{Target, accepted, texts};

pub const MATCHERS: Target = Target {
    name: "matchers",
    check: matchers,
    seeds: || {
        texts(&[
            "**.Example.test.:443\na.b.example.test",
            "[::ffff:127.0.0.1]:80\n0x7f.1",
            "10.0.0.0/8\nbücher.test",
            "~/a/**/[!b-d]?*.pem\n/home/me/a/x/y/e1.pem",
            "/a/%2e%2E/b;x=1//%2Fc\nhttps://me@a.test:1/x?y=%20#z",
        ])
    },
};

fn reads_back<T: FromStr<Err = Error> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = accepted(text.parse())?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value));
    Some(value)
}

/// The first line is a pattern, and the rest is what it is held against.
fn matchers(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (pattern, subject) = text.split_once('\n').unwrap_or((&text, &text));
    let host = reads_back::<Host>(subject);
    if let Some(host) = &host {
        assert_eq!(subject.to_ascii_uppercase().parse().as_ref(), Ok(host));
        assert!(host.authority(1).parse::<Destination>().unwrap().matches(host, 1));
    }
    if let Some((destination, host)) = reads_back::<Destination>(pattern).zip(host) {
        destination.matches(&host, 443);
    }
    reads_back::<IpRange>(pattern);
    if let Some(path) = reads_back::<RequestPath>(pattern) {
        assert!(!path.as_str().contains("//") && path.as_str().split('/').all(|name| name != ".."));
    }
    accepted(HttpRequest::new("GET", pattern));
    accepted(subject.parse::<Url>());
    accepted(pattern.parse::<UrlPattern>());
    accepted(pattern.parse::<WordPattern>()).map(|word| word.matches(subject));
    assert!(accepted(escape(subject).parse::<WordPattern>()).is_none_or(|it| it.matches(subject)));

    let roots = Roots { home: "/home/me".as_ref(), workspace: "/home/me/app".as_ref() };
    let (Some(glob), path) = (reads_back::<PathPattern>(pattern), Path::new("/").join(subject))
    else {
        return;
    };
    glob.within_workspace(roots);
    if glob.matches(&path, roots) {
        assert!(glob.matches(&path.join("beneath"), roots));
        assert!(path.ancestors().all(|above| glob.could_match_beneath(above, roots)));
        assert!(accepted(glob.pinned(roots)).is_none_or(|pinned| pinned.matches(&path, roots)));
    }
}

pub const HOOKS: Target = Target {
    name: "hooks",
    check: hook,
    seeds: || {
        texts(&[
            r#"{"hook_event_name":"PreToolUse","cwd":"/app","tool_name":"Edit","tool_input":{"file_path":"~/../a"}}"#,
            r#"{"tool_name":"Glob","tool_use_id":"1","tool_input":{"path":"src","pattern":"{a,b/{c,..}}/**"}}"#,
            r#"{"tool_name":"Bash","tool_input":{"command":"a=1 sudo sh -c 'x | y' <<E && $(z `w`) >f\nE"}}"#,
            r#"{"tool_name":"apply_patch","tool_input":{"command":"*** Begin Patch\n*** Update File: a\n*** Move to: b\n*** End Patch"}}"#,
            r#"{"hook_event_name":"BeforeTool","tool_name":"web_fetch","tool_input":{"prompt":"see https://u:p@a.test/x?y"}}"#,
            r#"{"hook_event_name":"AfterTool","tool_name":"read_many_files","tool_input":{"include":["*.md"]}}"#,
            "for a in $(b); do if [[ -n ${c:-$((1))} ]]; then env -i d \"$e\" <(f); fi; done; g() { h; }",
        ])
    },
};

/// What is read crosses the wire as it is. The hook's own thread has as much stack.
fn hook(input: &[u8]) {
    let check = || {
        Script::parse(&String::from_utf8_lossy(input));
        let (cwd, home) = ("/app".as_ref(), Some("/home/me".as_ref()));
        let surroundings =
            Surroundings { cwd, home, resolve: &Path::to_path_buf, exists: &|_| false };
        for event in Agent::all_built_in()
            .unwrap_or_default()
            .iter()
            .flat_map(|agent| agent.read_hook(input, &surroundings))
        {
            let sent = encode(&event).unwrap();
            assert_eq!(encode(&decode::<HookEvent>(&sent).unwrap()).unwrap(), sent);
        }
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, check).unwrap();
    });
}
