//! Holds the JSON Schema to the parser. The parser's own errors list what it takes at each place.

use std::collections::BTreeSet;

use sandkeep_policy_formats::load;
use serde_json::{Value, json};

const SCHEMA: &str = include_str!("../../../../deploy/preset.schema.json");

/// A preset that has every object and every closed list of words in it.
fn sample() -> Value {
    let matcher = json!({"method": "GET", "path": "/**", "query": {"a": {"any": ["b"]}}});
    let tool = json!([{"tool": "Bash", "command": "git push"}]);
    json!({
        "preset": {"name": "sample"},
        "network_policies": {"key": {"binaries": [{"path": "/bin/x"}], "endpoints": [
            {"host": "a.com", "port": 1, "rules": [{"allow": matcher}], "deny_rules": [matcher]},
            {"host": "a.com", "port": 2, "protocol": "rest", "access": "full", "tls": "terminate",
             "enforcement": "audit"},
        ]}},
        "network": {"deny": ["b.com"]},
        "filesystem": {"read": ["/srv"]},
        "env": {"allow": ["A"]},
        "tools": {"default": "ask", "allow": tool, "ask": tool, "deny": tool},
        "credentials": {"TOKEN": ["a.com"]},
        "ssh": ["a.com"],
        "git_credentials": ["a.com"],
    })
}

/// What the parser says of the sample once `edit` has changed the value at `pointer`.
fn parse(pointer: &str, edit: impl FnOnce(&mut Value)) -> Option<sandkeep_types::Error> {
    let mut document = sample();
    edit(document.pointer_mut(pointer).unwrap());
    load("sample.yaml", document.to_string().as_bytes()).err()
}

fn taken(pointer: &str, edit: impl FnOnce(&mut Value)) -> Option<BTreeSet<String>> {
    let hint = parse(pointer, edit)?.hint?;
    Some(hint.strip_prefix("what may stand here: ")?.split(", ").map(str::to_owned).collect())
}

fn walk(root: &Value, schema: &Value, value: &Value, pointer: &str) {
    if let Some(target) = schema["$ref"].as_str() {
        return walk(root, root.pointer(&target[1..]).unwrap(), value, pointer);
    }
    let kind = match value {
        Value::Object(_) => "object",
        Value::Array(_) => "array",
        Value::Number(_) => "integer",
        _ => "string",
    };
    if let Some(choices) = schema["anyOf"].as_array().filter(|_| schema["type"].is_null()) {
        return walk(root, choices.iter().find(|x| x["type"] == kind).unwrap(), value, pointer);
    }
    assert_eq!(schema["type"], kind, "{pointer}");
    let words = |list: &Vec<Value>| -> BTreeSet<String> {
        list.iter().map(|x| x.as_str().unwrap().to_owned()).collect()
    };
    match value {
        Value::Object(entries) => {
            let keys = schema["properties"].as_object().map(|x| x.keys().cloned().collect());
            assert_eq!(keys.is_some(), schema["additionalProperties"] == false, "{pointer}");
            assert_eq!(keys, taken(pointer, |x| x["zzz"] = json!("z")), "{pointer}");
            for key in schema["required"].as_array().into_iter().flat_map(words) {
                let remove = |x: &mut Value| drop(x.as_object_mut().unwrap().remove(&key));
                assert!(parse(pointer, remove).is_some(), "{pointer}/{key}");
            }
            for (key, value) in entries {
                let inner =
                    schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
                walk(root, inner, value, &format!("{pointer}/{key}"));
            }
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                walk(root, &schema["items"], item, &format!("{pointer}/{index}"));
            }
        }
        _ => {
            let listed = schema["enum"].as_array().map(words);
            assert_eq!(listed, taken(pointer, |x| *x = json!("zzz")), "{pointer}");
        }
    }
}

#[test]
fn the_schema_has_exactly_the_keys_and_words_that_the_parser_takes() {
    assert_eq!(parse("", |_| ()), None);
    let schema: Value = serde_json::from_str(SCHEMA).unwrap();
    walk(&schema, &schema, &sample(), "");
}
