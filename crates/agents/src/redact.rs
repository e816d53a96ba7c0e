//! Hiding the tokens in the settings of plugins, skills, extensions and subagents.

use std::path::Path;

const HIDDEN: &str = "sandkeep-hidden";
const SETTINGS: [&str; 5] = ["json", "jsonc", "toml", "yaml", "yml"];
/// How the names of secrets end, in lower case and without `_` or `-`.
const NAMES: [&str; 10] = [
    "apikey",
    "privatekey",
    "accesskey",
    "secretkey",
    "token",
    "secret",
    "password",
    "passwd",
    "authorization",
    "credentials",
];
/// How well-known services start their tokens.
const PREFIXES: [&str; 13] = [
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "sk-",
    "sk_live_",
    "xoxb-",
    "xoxp-",
    "AKIA",
    "AIza",
    "npm_",
    "lin_api_",
];

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.+/~".contains(c)
}

fn is_known(word: &str) -> bool {
    word.len() >= 20
        && word.contains(|c: char| c.is_ascii_digit())
        && PREFIXES.iter().any(|it| word.starts_with(it))
}

/// Whether `text` has a private key, or a token of a well-known service.
pub(crate) fn has_known_token(text: &str) -> bool {
    text.contains("PRIVATE KEY-----") || text.split(|c| !is_word(c)).any(is_known)
}

/// Whether a file of that name is one to look into. `path` starts at the agent's directory.
pub fn may_hold_token(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let kind = name.rsplit('.').next().unwrap_or_default();
    let is_subagent = kind == "md" && path.iter().any(|it| it == "agents" || it == "agent");
    SETTINGS.contains(&kind) && !name.contains("-lock.") && !name.ends_with(".lock.json")
        || is_subagent
        || name.starts_with(".env")
        || [".npmrc", ".netrc", ".git-credentials"].contains(&&*name)
        || path.ends_with(".git/config")
}

/// `content` with its tokens hidden, or `None` if it has none.
pub fn redact(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    let name = path.file_name()?.to_string_lossy();
    let is_sample = [".example", ".sample", ".template"].iter().any(|end| name.ends_with(end));
    if name.starts_with(".env") && !is_sample || name == ".netrc" {
        return (!content.is_empty()).then(Vec::new);
    }
    let text = String::from_utf8_lossy(content);
    // A subagent's settings are its front matter. Its prose may well have examples.
    let settings_end = match name.ends_with(".md") {
        true => text.match_indices("---").nth(1).map_or(0, |(at, _)| at),
        false => text.len(),
    };

    let (mut copy, mut at, mut previous) = (String::new(), 0, "");
    while let Some(gap) = text[at..].find(is_word).map(|length| &text[at..at + length]) {
        let rest = &text[at + gap.len()..];
        let word = &rest[..rest.find(|c| !is_word(c)).unwrap_or(rest.len())];
        let is_login = rest[word.len()..].starts_with('@')
            && gap == ":"
            && word
                .strip_prefix("//")
                .or(previous.starts_with("//").then_some(word))
                .is_some_and(|it| !it.contains('/'));
        // A quoted value may have any signs in it.
        let quoted = gap
            .chars()
            .last()
            .filter(|it| ['"', '\''].contains(it))
            .and_then(|quote| rest.split([quote, '\n']).next());
        let value = quoted
            .filter(|it| !it.contains(' ') || it.starts_with("-----BEGIN"))
            .map_or(word, |it| it.trim_end_matches('\\'));
        let is_assigned = at < settings_end && is_value_of_secret(previous, gap, value);
        let word = if is_assigned { value } else { word };
        copy += gap;
        match word.strip_prefix("//") {
            // `ssh://git@host` names a user.
            Some(user) if is_login => {
                copy += &if user.len() > 12 { format!("//{HIDDEN}") } else { word.into() }
            }
            _ if is_login || is_assigned || is_known(word) => copy += HIDDEN,
            _ => copy += word,
        }
        (at, previous) = (at + gap.len() + word.len(), word);
    }
    copy += &text[at..];
    (copy != text).then(|| copy.into())
}

/// For `name`, then `gap`, then `word`, as in `"API_TOKEN": "…"`, `--token", "…"` or `Bearer …`.
fn is_value_of_secret(name: &str, gap: &str, word: &str) -> bool {
    let bare = name.to_ascii_lowercase().replace(['_', '-'], "");
    let is_variable = name.ends_with("_KEY") || name.ends_with("_PAT") || name.ends_with("-Key");
    let signs = gap.trim_matches([' ', '"', '\'', '\\', '\t']);
    let follows = match () {
        () if bare == "bearer"
            || name == "Basic" && word.contains(|c: char| c.is_ascii_digit()) =>
        {
            gap == " "
        }
        () if !is_variable && !NAMES.iter().any(|end| bare.ends_with(end)) => false,
        () if name.starts_with("--") => {
            ["", ",", "=", "-"].contains(&gap.trim_matches([' ', '"', '\'', '\r', '\n']))
        }
        () => signs == ":" || signs == "=",
    };
    let is_name =
        word.bytes().all(|it| it.is_ascii_uppercase() || it == b'_') && word.contains('_');
    let is_prose = word.len() < 16
        && word.trim_end_matches('.').bytes().all(|it| it.is_ascii_alphabetic())
        && !bare.contains("passw");
    let is_number = !gap.contains(['"', '\'']) && word.parse::<f64>().is_ok()
        || gap.ends_with([' ', ':']) && word.parse::<f64>().is_ok();
    let is_version =
        word.matches('.').count() == 2 && word.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    follows
        && !is_version
        && !word.contains("://")
        && !word.contains("${")
        && word.len() >= 6
        && !is_name
        && !is_prose
        && !is_number
        && !word.starts_with(['/', '.', '~'])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hidden(name: &str, text: &str) -> Option<String> {
        assert!(may_hold_token(name.as_ref()), "{name}");
        redact(name.as_ref(), text.as_bytes())
            .map(|it| String::from_utf8(it).unwrap().replace(HIDDEN, "#"))
    }

    #[test]
    fn a_token_is_hidden_and_the_file_keeps_its_form() {
        for (name, text) in [
            (
                ".mcp.json",
                r##"{"env": {"API_TOKEN": "#", "A": "kept"}, "headers": {"Authorization": "Bearer #"}}"##,
            ),
            (".mcp.json", "{\"args\": [\"--api-key\",\n \"#\", \"--token=#\"], \"apiKey\":\"#\"}"),
            ("known_marketplaces.json", r#"{"url": "https://me:#@a.test/r.git"}"#),
            (".git/config", "url = https://#@a.test/r.git\r\nurl = ssh://git@a.test/r"),
            ("agents/a.md", "---\nmcpServers:\n  a: {env: {A_KEY: #}}\n---\nSet token: your-token"),
            ("agents/a.toml", "http_headers = {X-Api-Key = '#'}"),
        ] {
            assert_eq!(hidden(name, &text.replace('#', "hush-hush-hush")).as_deref(), Some(text));
        }
        for secret in ["p@ss12!x", "123456789:hush", r"-----BEGIN PRIVATE KEY-----\nhush\n"] {
            let text = format!(r#"{{"private_key": "{secret}"}}"#);
            assert_eq!(hidden("clockify.json", &text).unwrap(), r##"{"private_key": "#"}"##);
        }
        assert_eq!(hidden("a/.env.local", "A=b").as_deref(), Some(""));
        assert_eq!(
            hidden("agents/a.md", &format!("Use ghp_{}1.", "a".repeat(35))).as_deref(),
            Some("Use #")
        );
    }

    #[test]
    fn what_only_names_a_token_is_left() {
        let text = r#"{"token": "${MY_TOKEN}", "maxToken": 1000000, "secret": true, "jsonwebtoken": "9.0.10", "description": "A Bearer token",
            "apiKey": {"type": "string"}, "url": "http://localhost:8080/a@b", "key": "ctrl+shift+a"}"#;
        assert_eq!(hidden("plugin.json", text), None);
    }
}
