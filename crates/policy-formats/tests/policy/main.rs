//! From the text of a file to its verdicts.
#![cfg(test)]

mod builtin;
mod composition;
mod edges;
mod faults;
mod foreign;
mod generated;
mod network;
mod schema;

use std::path::Path;

use sandkeep_policy::{Address, Denial, Layer, Policy, Requester, Roots, Verdict};
use sandkeep_policy_formats::{base, compile, load};

fn preset(name: &str, body: &str) -> Layer {
    let text = format!("preset: {{name: {name}}}\n{body}");
    load("test.yaml", text.as_bytes()).unwrap().layer
}

/// A layer with one rule, `key`, whose endpoints are these.
fn endpoints(name: &str, list: &str) -> Layer {
    preset(name, &format!("network_policies: {{key: {{endpoints: [{list}]}}}}"))
}

fn policy(layers: &[Layer]) -> Policy {
    compile(&[&[base()], layers].concat()).unwrap()
}

fn roots() -> Roots<'static> {
    Roots { home: Path::new("/home/me"), workspace: Path::new("/home/me/app") }
}

/// Judges `METHOD URL`, `METHOD URL ADDRESS`, `read PATH`, `write PATH` or `env NAME`. Without an
/// address, a name is at a public one.
fn judge(policy: &Policy, action: &str) -> Verdict {
    match action.split(' ').collect::<Vec<_>>()[..] {
        ["read", path] => policy.check_read(&roots().workspace.join(path), roots()),
        ["write", path] => policy.check_write(&roots().workspace.join(path), roots()),
        ["env", name] => {
            let verdict = policy.check_env(name.as_ref());
            assert_eq!(verdict.passes(), policy.allows_env(name.as_ref()));
            verdict
        }
        [method, url, ref address @ ..] => {
            let url: sandkeep_policy::Url = url.parse().unwrap();
            let is_name = url.host.ip().is_none() && !url.host.is_local();
            let ip = address.first().copied().or(is_name.then_some("203.0.113.7"));
            let address = ip.map(|ip| match ip.strip_prefix('=') {
                Some(pin) => Address::Pinned(pin.parse().unwrap()),
                None => Address::Resolved(ip.parse().unwrap()),
            });
            policy.check_url(&url, method.parse().unwrap(), &Requester::Any, address)
        }
        _ => panic!("{action}"),
    }
}

#[track_caller]
fn check(policy: &Policy, allowed: &[&str], denied: &[&str]) {
    for action in allowed {
        let verdict = judge(policy, action);
        assert!(matches!(verdict, Verdict::Allow(_)), "{action}: {verdict:?}");
    }
    for action in denied {
        denial(policy, action);
    }
}

#[track_caller]
fn denial(policy: &Policy, action: &str) -> Denial {
    match judge(policy, action) {
        Verdict::Deny(denial) => denial,
        other => panic!("{action}: {other:?}"),
    }
}
