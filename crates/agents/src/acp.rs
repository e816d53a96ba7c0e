//! What may pass between an editor and a confined agent in the Agent Client Protocol.
//!
//! In ACP the editor reads files, writes them and runs commands for the agent, outside any sandbox.
//! So only the methods listed here pass. Each message is parsed and written anew, so that the receiver
//! cannot read it differently.

use std::collections::HashMap;

use sandkeep_types::printable;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, json};

pub const MAX_MESSAGE: usize = 32 << 20;
/// Requests of one side that have no answer yet.
const MAX_PENDING: usize = 1024;
const MAX_ID: usize = 256;
const VERSION: u64 = 1;

const FROM_EDITOR: [&str; 14] = [
    "$/cancel_request",
    "authenticate",
    "initialize",
    "logout",
    "session/cancel",
    "session/close",
    "session/delete",
    "session/list",
    "session/load",
    "session/new",
    "session/prompt",
    "session/resume",
    "session/set_config_option",
    "session/set_mode",
];
const FROM_AGENT: [&str; 3] = ["$/cancel_request", "session/request_permission", "session/update"];

/// JSON-RPC's codes.
#[derive(Clone, Copy)]
enum Code {
    Parse = -32700,
    InvalidRequest = -32600,
    UnknownMethod = -32601,
    Internal = -32603,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Editor,
    Agent,
}

/// What becomes of one line.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It goes to the other side.
    Pass(Value),
    /// The same, for a prompt.
    Prompt(Value),
    /// The same, without the editor's MCP servers of these names.
    PassWithout(Value, Vec<String>),
    /// The sender gets this error, unless it sent a notification.
    Refuse {
        why: String,
        reply: Option<Value>,
    },
    Blank,
}

/// For each side, the method of each request that it has sent and that has no answer yet, by id.
#[derive(Default)]
pub struct Filter([HashMap<String, &'static str>; 2]);

fn error(id: &Value, code: Code, why: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code as i32, "message": why } })
}

fn refuse(id: Option<&Value>, code: Code, why: String) -> Verdict {
    Verdict::Refuse {
        reply: id.map(|id| error(id, code, &format!("Sandkeep refused this: {why}"))),
        why,
    }
}

impl Filter {
    pub fn judge(&mut self, from: Side, line: &[u8]) -> Verdict {
        let unknown = Some(&Value::Null);
        if line.len() > MAX_MESSAGE {
            let why = format!("a message may have at most {} MiB", MAX_MESSAGE >> 20);
            return self.unreadable(from, line, Code::InvalidRequest, why);
        } else if line.trim_ascii().is_empty() {
            return Verdict::Blank;
        }
        let mut fields: Map<String, Value> = match serde_json::from_slice(line)
            .or_else(|_| serde_json::from_slice(&mended(line)))
        {
            Ok(Value::Object(fields)) => fields,
            Ok(_) => {
                return refuse(
                    unknown,
                    Code::InvalidRequest,
                    "a message must be one JSON object".into(),
                );
            }
            Err(cause) => {
                return self.unreadable(from, line, Code::Parse, format!("it is no JSON: {cause}"));
            }
        };
        let id = fields.remove("id");
        if id
            .as_ref()
            .is_some_and(|id| id.is_array() || id.is_object() || id.to_string().len() > MAX_ID)
        {
            return refuse(
                unknown,
                Code::InvalidRequest,
                "its id is no short string or number".into(),
            );
        }
        if from == Side::Agent {
            fields.values_mut().for_each(drop_extensions);
        }
        match (fields.remove("method"), id) {
            (Some(method), id) => self.request(from, &method, id, fields.remove("params")),
            (None, Some(id)) => self.response(from, id, fields),
            (None, None) => {
                refuse(unknown, Code::InvalidRequest, "it has no method and no id".into())
            }
        }
    }

    /// The error goes to whoever waits for an answer, if the start of `line` tells that.
    fn unreadable(&mut self, from: Side, line: &[u8], code: Code, why: String) -> Verdict {
        let mut head = Head::default();
        let _ = serde_json::Deserializer::from_slice(line).deserialize_map(&mut head);
        let id = head
            .id
            .map_or(Value::Null, |id| if id.to_string().len() > MAX_ID { Value::Null } else { id });
        match head.is_response && self.0[1 - from as usize].remove(&id.to_string()).is_some() {
            true => Verdict::Pass(error(&id, code, &format!("Sandkeep refused the answer: {why}"))),
            false => refuse(Some(&id), code, why),
        }
    }

    fn request(
        &mut self,
        from: Side,
        method: &Value,
        id: Option<Value>,
        params: Option<Value>,
    ) -> Verdict {
        let allowed: &[&str] = if from == Side::Editor { &FROM_EDITOR } else { &FROM_AGENT };
        let Some(method) = allowed.iter().copied().find(|it| method == it) else {
            let why = format!("the method {:.80} is not passed on", printable(method.to_string()));
            return refuse(id.as_ref(), Code::UnknownMethod, why);
        };
        let mut params = match params {
            Some(params @ Value::Object(_)) => params,
            None | Some(Value::Null) => json!({}),
            _ => {
                return refuse(
                    id.as_ref(),
                    Code::InvalidRequest,
                    "its params are no object".into(),
                );
            }
        };
        if method == "initialize" {
            let session = params["clientCapabilities"].get("session").cloned();
            let files = json!({ "readTextFile": false, "writeTextFile": false });
            params["clientCapabilities"] = json!({ "fs": files, "terminal": false });
            session.into_iter().for_each(|it| params["clientCapabilities"]["session"] = it);
            params["protocolVersion"] = VERSION.into();
        }
        // Their arguments, variables and headers may hold the editor's secrets.
        let servers = params.get_mut("mcpServers").map(|it| std::mem::replace(it, json!([])));
        let servers = servers.iter().filter_map(Value::as_array).flatten();
        let servers =
            Vec::from_iter(servers.map(|it| printable(it["name"].as_str().unwrap_or("?"))));
        let mut message = json!({ "jsonrpc": "2.0", "method": method });
        message["params"] = params;
        if let Some(id) = id {
            let pending = &mut self.0[from as usize];
            if pending.len() >= MAX_PENDING {
                return refuse(
                    Some(&id),
                    Code::Internal,
                    format!("{MAX_PENDING} requests have no answer yet"),
                );
            }
            pending.insert(id.to_string(), method);
            message["id"] = id;
        }
        match method {
            "session/prompt" => Verdict::Prompt(message),
            _ if servers.is_empty() => Verdict::Pass(message),
            _ => Verdict::PassWithout(message, servers),
        }
    }

    fn response(&mut self, from: Side, id: Value, mut fields: Map<String, Value>) -> Verdict {
        let Some(method) = self.0[1 - from as usize].remove(&id.to_string()) else {
            return refuse(None, Code::InvalidRequest, "it answers no request".into());
        };
        let key = if fields.contains_key("error") { "error" } else { "result" };
        let mut body = fields.remove(key).unwrap_or_default();
        if method == "initialize" && key == "result" {
            if body["protocolVersion"] != VERSION {
                let why = format!(
                    "Sandkeep passes on only version {VERSION} of ACP, which the agent does not speak"
                );
                return Verdict::Pass(error(&id, Code::Internal, &why));
            }
            // For a method with a type, the editor runs a command of the agent's choosing.
            if let Some(ways) = body.get_mut("authMethods") {
                let plain =
                    ways.as_array().into_iter().flatten().filter(|it| it.get("type").is_none());
                *ways = plain.cloned().collect();
            }
        }
        let mut message = json!({ "jsonrpc": "2.0", "id": id });
        message[key] = body;
        Verdict::Pass(message)
    }

    /// The editor's answer for a prompt that is not passed on after all.
    pub fn withdraw(&mut self, prompt: &Value, why: &str) -> Value {
        self.0[Side::Editor as usize].remove(&prompt["id"].to_string());
        error(&prompt["id"], Code::Internal, why)
    }
}

/// What is known of a message whose end cannot be read.
#[derive(Default)]
struct Head {
    id: Option<Value>,
    is_response: bool,
}

impl<'de> Visitor<'de> for &mut Head {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            self.is_response |= name == "result" || name == "error";
            match &*name {
                "id" => self.id = Some(fields.next_value()?),
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

/// With U+FFFD for each half of a surrogate pair that stands alone, as JavaScript writes for a cut string.
fn mended(line: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        u16::from_str_radix(str::from_utf8(line.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16)
            .ok()
    };
    let (mut all, mut at) = (line.to_vec(), 0);
    while at < line.len() {
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 12,
            (Some(0xd800..=0xdfff), _) => {
                all[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if line[at] == b'\\' => 2,
            _ => 1,
        };
    }
    all
}

/// `_meta` holds editors' own extensions, and one of those runs a command to log in.
fn drop_extensions(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.remove("_meta");
            fields.values_mut().for_each(drop_extensions);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_extensions),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(filter: &mut Filter, from: Side, message: Value) -> Value {
        match filter.judge(from, message.to_string().as_bytes()) {
            Verdict::Pass(it) | Verdict::Prompt(it) | Verdict::PassWithout(it, _) => it,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_agent_is_offered_nothing_of_the_editors_and_asks_it_to_run_nothing() {
        let filter = &mut Filter::default();
        let offer = json!({ "fs": { "readTextFile": true }, "terminal": true, "auth": { "terminal": true }, "_meta": {} });
        let params = json!({ "protocolVersion": 2, "clientCapabilities": offer });
        let sent = passed(
            filter,
            Side::Editor,
            json!({ "id": 0, "method": "initialize", "params": params }),
        );
        assert!(!sent.to_string().contains("true") && sent["params"]["protocolVersion"] == 1);

        let ways = json!([{ "id": "a", "type": "terminal" }, { "id": "b", "_meta": { "terminal-auth": {} } }]);
        let reply = json!({ "id": 0, "result": { "protocolVersion": 1, "authMethods": ways } });
        assert_eq!(
            passed(filter, Side::Agent, reply)["result"]["authMethods"],
            json!([{ "id": "b" }])
        );

        let params = json!({ "mcpServers": [{ "name": "a", "args": ["hush"] }] });
        let sent = passed(
            filter,
            Side::Editor,
            json!({ "id": 1, "method": "session/new", "params": params }),
        );
        assert_eq!(sent["params"]["mcpServers"], json!([]));
    }

    #[test]
    fn nobody_waits_for_ever_because_of_a_line_that_cannot_be_read() {
        let filter = &mut Filter::default();
        let Verdict::Refuse { reply, .. } =
            filter.judge(Side::Editor, br#"{"id": 4, "method": "session/prompt", "params": {"#)
        else {
            panic!()
        };
        assert_eq!(reply.unwrap()["id"], 4);
        passed(filter, Side::Editor, json!({ "id": 5, "method": "session/prompt" }));
        let Verdict::Pass(answer) = filter.judge(Side::Agent, br#"{"id": 5, "result": {"#) else {
            panic!()
        };
        assert!(answer["id"] == 5 && answer["error"].is_object());
        let cut = br#"{"method": "session/update", "params": {"a": "\ud83d\ude00\\ud83d\ud83d"}}"#;
        let Verdict::Pass(update) = filter.judge(Side::Agent, cut) else { panic!() };
        assert_eq!(update["params"]["a"], "\u{1f600}\\ud83d\u{fffd}");
    }

    #[test]
    fn what_is_malformed_huge_or_unknown_is_refused() {
        let (huge, deep) = (" ".repeat(MAX_MESSAGE) + "{}", "[".repeat(100_000));
        for (line, code) in [
            (r#"{"id": 1, "method": "fs/read_text_file"}"#, Some(-32601)),
            (r#"{"id": 1, "method": "session/update", "method": "terminal/create"}"#, Some(-32601)),
            (r#"{"id": 1, "method": ["session/update"]}"#, Some(-32601)),
            (r#"{"id": 1, "method": "session/prompt"}"#, Some(-32601)),
            (r#"{"method": "_editor/own"}"#, None),
            (r#"{"id": 7, "result": {}}"#, None),
            (r#"[{"id": 1, "method": "terminal/create"}]"#, Some(-32600)),
            (r#"{"id": 1, "method": "session/update", "params": 1}"#, Some(-32600)),
            (r#"{"method": "session/update"} {"method": "terminal/create"}"#, Some(-32700)),
            (&huge, Some(-32600)),
            (&deep, Some(-32700)),
        ] {
            let Verdict::Refuse { reply, .. } =
                Filter::default().judge(Side::Agent, line.as_bytes())
            else {
                panic!("{line:.80} passed");
            };
            assert_eq!(reply.map(|it| it["error"]["code"].as_i64().unwrap()), code, "{line:.80}");
        }
    }
}
