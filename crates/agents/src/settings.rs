//! The CLIs' settings files: reading them, leaving out their tokens, and adding to them.

use std::io::Read;
use std::path::Path;

use json_comments::StripComments;
use sandkeep_types::{Error, Result, printable};
use serde_json::{Value, json};

use crate::Variables;
use crate::redact::has_known_token;

/// Parts of the names that secrets go by.
const SECRET: [&str; 8] =
    ["key", "token", "secret", "passw", "credential", "authorization", "cookie", "header"];
/// A token can stand anywhere in these: in an argument, or in a URL.
const LEFT_OUT: [&str; 8] = [
    "mcpServers",
    "mcp_servers",
    "headers",
    "http_headers",
    "customHeaders",
    "otel",
    "api-key",
    "set-env",
];

/// The same, for a whole word of a variable's name.
const SECRET_WORDS: [&str; 5] = ["auth", "dsn", "pat", "pin", "pw"];
/// And for any part of one.
const SECRET_PARTS: [&str; 5] = ["cred", "pass", "private", "pwd", "webhook"];
/// No ordinary word or number is this long.
const TOKEN_LENGTH: usize = 16;

const OWN_VARIABLES: [&str; 7] =
    ["ANTHROPIC_", "BASH_", "CLAUDE_", "DISABLE_", "ENABLE_", "MAX_", "MCP_"];

/// A JSON, TOML or YAML file as an object, which is empty if there is no file.
pub(crate) fn load(read: &dyn Fn(&Path) -> Option<Vec<u8>>, path: &Path) -> Result<Value> {
    parse(&read(path).unwrap_or_default(), path)
}

pub(crate) fn parse(content: &[u8], path: &Path) -> Result<Value> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    let parsed = if content.trim_ascii().is_empty() {
        Ok(json!({}))
    } else if path.extension().is_some_and(|extension| extension == "toml") {
        // The whole message would quote the line, which may hold a token.
        toml::from_slice(content).map_err(|cause| cause.message().to_owned())
    } else if path.extension().is_some_and(|extension| extension == "yml" || extension == "yaml") {
        let line = |cause: serde_saphyr::Error| {
            format!("it is no YAML, at line {}", cause.location().map_or(0, |at| at.line()))
        };
        serde_saphyr::from_slice::<Option<Value>>(content)
            .map(|it| it.unwrap_or(json!({})))
            .map_err(line)
    } else {
        // The first is many times quicker, and Claude's state can be megabytes.
        serde_json::from_slice(content)
            .or_else(|_| serde_json::from_slice(&plain_json(content)))
            .map_err(|cause| cause.to_string())
    };
    let object = |value: Value| value.is_object().then_some(value).ok_or("it is no object".into());
    parsed.and_then(object).map_err(|cause| {
        let path = printable(path.as_os_str().as_encoded_bytes());
        Error::failed(format!("cannot read the agent's settings in {path}: {cause}"))
            .hint("correct that file, or move it away")
    })
}

/// With no comments, and no comma before a closing bracket.
fn plain_json(content: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    let _ = StripComments::new(content).read_to_end(&mut text);
    let (mut is_string, mut is_escaped) = (false, false);
    for at in 0..text.len() {
        is_string ^= text[at] == b'"' && !is_escaped;
        is_escaped = text[at] == b'\\' && !is_escaped;
        if !is_string
            && text[at] == b','
            && matches!(text[at + 1..].trim_ascii_start(), [b']' | b'}', ..])
        {
            text[at] = b' ';
        }
    }
    text
}

/// What `path`, keys or indexes joined by `/`, leads to. `~1` is a `/` within a key.
/// It is null if nothing is there.
pub(crate) fn at<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('/').filter(|key| !key.is_empty()).fold(value, |value, key| {
        match key.parse::<usize>() {
            Ok(index) if value.is_array() => &value[index],
            _ => &value[key.replace("~1", "/")],
        }
    })
}

/// The paths in `settings` that `pattern` matches, in which `*` is each entry.
pub(crate) fn matches(settings: &Value, pattern: &str) -> Vec<Vec<String>> {
    pattern.split('/').filter(|key| !key.is_empty()).fold(vec![Vec::new()], |paths, key| {
        let next = |path: Vec<String>| {
            let keys = match (key, at(settings, &path.join("/"))) {
                ("*", Value::Object(fields)) => {
                    fields.keys().map(|key| key.replace('/', "~1")).collect()
                }
                ("*", Value::Array(items)) => (0..items.len()).map(|at| at.to_string()).collect(),
                (_, found) => Vec::from_iter(found.get(key).map(|_| key.to_owned())),
            };
            keys.into_iter().map(move |key| [&path[..], &[key]].concat())
        };
        paths.into_iter().flat_map(next).collect()
    })
}

/// Makes the objects on the way.
pub(crate) fn put(value: &mut Value, path: &str, new: Value) {
    let place = path.split('/').filter(|key| !key.is_empty()).fold(value, |value, key| {
        let length = value.as_array().map_or(0, Vec::len);
        match key.parse::<usize>() {
            Ok(index) if index < length => return &mut value[index],
            _ if !value.is_object() => *value = json!({}),
            _ => {}
        }
        &mut value[key.replace("~1", "/")]
    });
    *place = new;
}

/// The names in `${NAME}` and `${NAME:-DEFAULT}`.
pub(crate) fn variables_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("${").skip(1).filter_map(|rest| rest.split(['}', ':']).next())
}

/// Puts in the values of `${NAME}`, `${NAME:-DEFAULT}` and `{env:NAME}`, and with `is_bare` of `$NAME`.
/// What is not set stays as it is.
pub(crate) fn expand(text: &str, variables: Variables, is_bare: bool) -> String {
    let (mut done, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(['$', '{']) {
        done += &rest[..start];
        rest = &rest[start..];
        let braced = ["${", "{env:"].iter().find_map(|it| rest.strip_prefix(it)?.split_once('}'));
        let bare = rest.strip_prefix('$').filter(|_| is_bare).map(|it| {
            it.split_at(
                it.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(it.len()),
            )
        });
        let found = braced.or(bare).and_then(|(name, after)| match name.split_once(":-") {
            Some((name, default)) => Some((variables(name).unwrap_or(default.into()), after)),
            None => Some((variables(name)?, after)),
        });
        let (value, after) = found.unwrap_or_else(|| (rest[..1].into(), &rest[1..]));
        done += &value;
        rest = after;
    }
    done + rest
}

pub(crate) fn is_secret_variable(name: &str, value: &str) -> bool {
    let is_switch =
        ["true", "false"].contains(&value) || value.len() < 6 && value.parse::<u32>().is_ok();
    let is_named = is_secret(name, &value.into()) || !is_plain_variable(name, &"".into());
    !is_switch && (is_named || has_token(value))
}

pub(crate) fn is_secret_header(name: &str, value: &str) -> bool {
    is_secret(name, &value.into()) || name.to_lowercase().contains("auth") || has_token(value)
}

pub(crate) fn without_tokens(mut settings: Value) -> Value {
    fn strip(value: &mut Value) {
        match value {
            Value::Object(fields) => {
                fields.retain(|name, value| {
                    !LEFT_OUT.contains(&&**name)
                        && !is_secret(name, value)
                        && !is_secret_whole(value)
                });
                // Codex's `shell_environment_policy` has the second.
                for table in ["env", "set"] {
                    if let Some(Value::Object(variables)) = fields.get_mut(table) {
                        variables.retain(|name, value| is_plain_variable(name, value));
                    }
                }
                fields.values_mut().for_each(strip);
            }
            // Whole, since a hook without its command would spoil the file.
            Value::Array(items) => {
                items.retain(|item| {
                    !looks_secret(&item.to_string())
                        && !is_secret("", item)
                        && !is_secret_whole(item)
                });
                items.iter_mut().for_each(strip);
            }
            _ => {}
        }
    }
    strip(&mut settings);
    settings
}

/// A login, or a hook or the like whose command or URL holds a token.
fn is_secret_whole(value: &Value) -> bool {
    let is_handler = value["type"].is_string() || value.get("command").is_some();
    value["type"] == "oauth"
        || is_handler
            && ["command", "url", "args"].iter().any(|it| holds_token(&value[it].to_string()))
}

/// A variable can hold a secret under any name, so unless it is a CLI's own, its value must look harmless too.
fn is_plain_variable(name: &str, value: &Value) -> bool {
    let is_secret_word = |word: &str| {
        let word = word.to_ascii_lowercase();
        SECRET_WORDS.contains(&&*word) || SECRET_PARTS.iter().any(|part| word.contains(part))
    };
    OWN_VARIABLES.iter().any(|own| name.starts_with(own))
        || !name.split('_').any(is_secret_word) && !has_token(&value.to_string())
}

pub(crate) fn has_token(text: &str) -> bool {
    let is_token = |part: &str| {
        let longest = part.split(['-', '_']).map(str::len).max().unwrap_or_default();
        longest >= TOKEN_LENGTH
            || part.len() >= TOKEN_LENGTH && part.contains(|c: char| c.is_ascii_digit())
    };
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"+-_".contains(c)).any(is_token)
}

/// For a command or a script, which may well mention keys and passwords without having one.
pub(crate) fn holds_token(text: &str) -> bool {
    let is_random = |word: &str| {
        word.len() >= 20
            && word.contains(|c: char| c.is_ascii_digit())
            && word.contains(char::is_alphabetic)
    };
    let lower = text.to_ascii_lowercase();
    let mut values = ["bearer ", "key=", "token=", "secret=", "password="]
        .into_iter()
        .flat_map(|mark| lower.split(mark).skip(1));
    let mut authorities =
        lower.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ', '"', '\n']).next());
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
        || authorities.any(|authority| authority.contains('@'))
        || values.any(|rest| {
            let rest = rest.trim_start_matches(['"', '\'', '\\']);
            rest.bytes().take_while(|it| it.is_ascii_alphanumeric() || b"-_".contains(it)).count()
                >= 7
        })
}

/// The names in the table `section` that `kept` lacks, each after `what`.
pub(crate) fn dropped(what: &str, section: &Value, kept: &Value) -> Vec<String> {
    let names = section.as_object().into_iter().flatten().map(|(name, _)| name);
    names
        .filter(|name| kept.get(name).is_none())
        .map(|name| format!("{what} {:.40}", printable(name)))
        .collect()
}

pub(crate) fn is_secret(name: &str, value: &Value) -> bool {
    let (name, Some(text)) = (name.to_ascii_lowercase(), value.as_str()) else { return false };
    let names_a_variable = name == "env_key" || name == "envkey" || name.ends_with("_env_var");
    let is_a_limit = text.parse::<u32>().is_ok() && name.ends_with("tokens");
    looks_secret(text)
        || has_known_token(text)
        || text.contains("://") && holds_token(text)
        || SECRET.iter().any(|part| name.contains(part)) && !names_a_variable && !is_a_limit
}

/// A URL with a login, or the start of a token in a header, a query or a connection string.
pub(crate) fn looks_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let authorities =
        text.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ', '"']).next());
    authorities.into_iter().any(|authority| authority.contains('@'))
        || ["bearer ", "key=", "token=", "secret=", "password="]
            .iter()
            .any(|mark| text.contains(mark))
}

/// Objects are merged and lists are joined. Anything else in `over` replaces what is there.
pub(crate) fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (name, value) in over {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(mut over)) => {
            over.retain(|item| !base.contains(item));
            base.append(&mut over);
        }
        (base, over) => *base = over,
    }
}

/// Where an amended file lists the MCP servers that were copied into it.
pub(crate) const COPIED_SERVERS: &str = "sandkeepCopiedServers";

/// The JSON file with `additions` merged in, or `None` if it has them. A broken one starts anew.
///
/// The servers that an earlier run copied are taken out first. Those that were added inside stay.
pub fn amend(content: &[u8], additions: &Value) -> Option<Vec<u8>> {
    let old = serde_json::from_slice::<Value>(content).ok();
    let mut new = old.clone().unwrap_or_default();
    let copied = new.as_object_mut().and_then(|fields| fields.remove(COPIED_SERVERS));
    for keys in
        serde_json::from_value::<Vec<Vec<String>>>(copied.unwrap_or_default()).unwrap_or_default()
    {
        let Some((name, way)) = keys.split_last() else { continue };
        let table = way.iter().try_fold(&mut new, |value, key| value.get_mut(key));
        table.and_then(Value::as_object_mut).map(|table| table.remove(name));
    }
    merge(&mut new, additions.clone());
    (old.as_ref() != Some(&new)).then(|| as_json(&new))
}

pub(crate) fn as_json(settings: &Value) -> Vec<u8> {
    format!("{settings:#}\n").into_bytes()
}

pub(crate) fn as_toml(settings: &Value) -> Result<Vec<u8>> {
    let text = toml::to_string(settings);
    Ok(text.map_err(|cause| Error::failed(format!("cannot write TOML: {cause}")))?.into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_left_out_wherever_a_setting_has_it() {
        let settings = json!({
            "allow": ["Bash(git clone https://me:SENTINEL@a.test/r)", "Read"],
            "env": { "GH_PAT": "SENTINEL", "MAX_THINKING_TOKENS": "9", "CLAUDE_KEY": "SENTINEL",
                "NODE_ENV": "test", "SSHPASS": "SENTINEL", "SERVICE": "https://a.test/0a1b2c3d-4e5f-6a7b" },
            "hooks": { "Stop": [{ "hooks": [{ "command": "curl -H 'Authorization: Bearer SENTINEL'" }] }] },
            "url": "https://a.test/?api_key=SENTINEL",
            "statusLine": { "command": "curl https://a.test/T01/0123456789abcdefSENTINEL" },
            "policy": { "set": { "DB_PASS": "SENTINEL" }, "MCP_GITHUB": format!("ghp_{}1", "a".repeat(35)) },
        });
        let kept = json!({ "allow": ["Read"], "env": { "MAX_THINKING_TOKENS": "9", "NODE_ENV": "test" }, "hooks": { "Stop": [] }, "policy": { "set": {} } });
        assert_eq!(without_tokens(settings), kept);
    }
}
