//! The settings that point package managers at a registry, less the credentials beside them.
//!
//! Each filter keeps a list of known keys, since a secret can stand under any other.

use std::path::Path;

use toml::{Table, Value};

use crate::host::Host;
use crate::layout::{Item, Layout};

type Filter = fn(&str) -> String;

/// The usual place in the home, and the variable that names another file.
const FILES: [(&str, Option<&str>, Filter); 6] = [
    (".config/go/env", Some("GOENV"), go),
    (".config/pip/pip.conf", Some("PIP_CONFIG_FILE"), pip),
    (".config/uv/uv.toml", Some("UV_CONFIG_FILE"), uv),
    (".npmrc", Some("NPM_CONFIG_USERCONFIG"), npm),
    (".pip/pip.conf", None, pip),
    (".config/mise/config.toml", Some("MISE_GLOBAL_CONFIG_FILE"), mise),
];

/// `read` gives a file's content if the sandbox may learn it.
pub fn add(
    host: &Host,
    read: &impl Fn(&Path) -> Option<Vec<u8>>,
    passes_cargo_home: bool,
    layout: &mut Layout,
) {
    let files = FILES.into_iter().map(|(usual, variable, filter)| {
        let moved = variable.and_then(|name| host.path_var(name));
        (moved.unwrap_or_else(|| host.xdg(usual)), host.real_home.join(usual), filter)
    });
    let usual = host.home.join(".cargo");
    let outside = host.path_var("CARGO_HOME").unwrap_or_else(|| usual.clone());
    let inside = host.route(if passes_cargo_home { &outside } else { &usual }).ok();
    let cargo_files = inside.iter().flat_map(|inside| {
        let file = |name| (outside.join(name), inside.end.join(name), cargo as Filter);
        ["config", "config.toml"].map(file)
    });
    for (outside, inside, filter) in files.chain(cargo_files) {
        let Some(text) = read(&outside) else { continue };
        let kept = filter(&String::from_utf8_lossy(&text));
        if !kept.is_empty() {
            layout.put(inside, Item::Settings(kept.into_bytes()));
        }
    }
}

fn is_one_of(word: &str, words: &str) -> bool {
    words.split_ascii_whitespace().any(|listed| listed == word)
}

/// Takes the user, password and query out of every URL in `text`.
fn without_logins(text: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("://") {
        let is_end = |c: char| c.is_whitespace() || matches!(c, '"' | '\'');
        let word = after.split(is_end).next().unwrap_or_default();
        // In a list, this URL ends at the separator before the next one's scheme.
        let next = word.find("://").and_then(|scheme| word[..scheme].rfind([',', '|']));
        let url = &word[..next.unwrap_or(word.len())];
        let host_end = url.find('/').unwrap_or(url.len());
        let public = url[..host_end].rfind('@').map_or(url, |at| &url[at + 1..]);
        kept.extend([before, "://", public.split('?').next().unwrap_or_default()]);
        rest = &after[url.len()..];
    }
    kept + rest
}

/// Filters a file of `key = value` lines, with sections and indented continuations.
fn lines(text: &str, is_kept: impl Fn(&str) -> bool) -> String {
    let (mut kept, mut keeping, mut any) = (String::new(), false, false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let is_section = line.starts_with('[');
        let is_continuation = line.starts_with([' ', '\t']) && !line.contains('=');
        if !is_continuation {
            keeping = line.split_once('=').is_some_and(|(key, _)| is_kept(key.trim()));
        }
        any |= keeping;
        if keeping || is_section {
            kept.extend([&*without_logins(line), "\n"]);
        }
    }
    if any { kept } else { String::new() }
}

pub fn npm(text: &str) -> String {
    let keys = "audit engine-strict fund ignore-scripts legacy-peer-deps min-release-age offline \
                package-lock prefer-offline registry save-exact save-prefix update-notifier";
    lines(text, |key| is_one_of(key, keys) || key.starts_with('@') && key.ends_with(":registry"))
}

fn pip(text: &str) -> String {
    let keys = "break-system-packages disable-pip-version-check extra-index-url find-links \
                index-url no-index only-binary prefer-binary require-virtualenv retries timeout \
                trusted-host";
    lines(text, |key| is_one_of(&key.replace('_', "-"), keys))
}

fn go(text: &str) -> String {
    let keys = "GO111MODULE GOFLAGS GONOPROXY GONOSUMDB GOPRIVATE GOPROXY GOSUMDB GOTOOLCHAIN";
    lines(text, |key| is_one_of(key, keys))
}

fn cargo(text: &str) -> String {
    // A wrapper such as sccache talks to a server outside, and the output must stay inside.
    let dropped = "build-dir credential-provider global-credential-providers rustc-wrapper \
                   secret-key target-dir token";
    tables(text, "alias build net profile registries registry resolver source target term", dropped)
}

fn uv(text: &str) -> String {
    let keys = "exclude-newer extra-index-url index index-strategy index-url native-tls offline \
                python-downloads python-preference";
    tables(text, keys, "password token username")
}

fn mise(text: &str) -> String {
    tables(text, "tools", "install_env")
}

fn tables(text: &str, kept: &str, dropped: &str) -> String {
    let mut table: Table = text.parse().unwrap_or_default();
    table.retain(|key, _| is_one_of(key, kept));
    table.iter_mut().for_each(|(_, value)| scrub(value, dropped));
    table.to_string()
}

fn scrub(value: &mut Value, dropped: &str) {
    match value {
        Value::String(text) => *text = without_logins(text),
        Value::Array(items) => items.iter_mut().for_each(|item| scrub(item, dropped)),
        Value::Table(table) => {
            table.retain(|key, _| !is_one_of(key, dropped));
            table.iter_mut().for_each(|(_, value)| scrub(value, dropped));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_stays_and_its_credentials_go() {
        let cases: [(Filter, &str, &str); 7] = [
            (
                npm,
                "registry=https://me:SECRET@r.test/\n//r.test/:_authToken=SECRET\n_auth=SECRET\n\
                 @corp:registry=https://c.test/@corp\n# SECRET",
                "registry=https://r.test/\n@corp:registry=https://c.test/@corp\n",
            ),
            (
                pip,
                "[global]\nextra_index_url =\n  https://u:SEC@RET@a.test/s\nproxy =\n  SECRET",
                "[global]\nextra_index_url =\n  https://a.test/s\n",
            ),
            (
                go,
                "GOPROXY=https://a.test,https://u:SECRET@b.test/?t=SECRET\nGOAUTH=SECRET",
                "GOPROXY=https://a.test,https://b.test/\n",
            ),
            (
                cargo,
                "env.KEY = 'SECRET'\nregistries.c = { index = 'sparse+https://SECRET@c.test/', \
                 token = 'SECRET' }",
                "[registries.c]\nindex = \"sparse+https://c.test/\"\n",
            ),
            (
                uv,
                "publish-url = 'SECRET'\n[[index]]\nurl = 'https://SECRET@a.test'\ntoken = 'SECRET'",
                "[[index]]\nurl = \"https://a.test\"\n",
            ),
            (mise, "env.KEY = 'SECRET'\ntools.node = '22'", "[tools]\nnode = \"22\"\n"),
            (cargo, "not toml: SECRET", ""),
        ];
        for (filter, text, expected) in cases {
            assert_eq!(filter(text), expected);
        }
    }
}
