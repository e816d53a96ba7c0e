//! What the reply of one of the user's own hooks means for a call.

use sandkeep_types::{Error, Result};
use serde_json::Value;

use crate::hook::short;
use crate::{Agent, Dialect, HookEvent, Surroundings};

/// How shells, Python and Node say that a file is not there.
const MISSING: [&str; 5] = [
    "No such file",
    ": not found",
    "command not found",
    "ModuleNotFoundError",
    "Cannot find module",
];

/// One of the user's own hooks, which has ended.
pub struct OtherHook {
    pub status: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Agent {
    /// What another hook's answer to `payload` does to the call. `None` if it goes ahead as it is.
    pub fn read_other_hook(
        &self,
        payload: &[u8],
        other: &OtherHook,
        surroundings: &Surroundings,
    ) -> Result<Option<HookEvent>> {
        // Gemini reads stderr if stdout is empty.
        let reply =
            if other.stdout.trim_ascii().is_empty() { &other.stderr } else { &other.stdout };
        let parsed: Value = serde_json::from_slice(reply).unwrap_or_default();
        let decisions = [&parsed["decision"], &parsed["hookSpecificOutput"]["permissionDecision"]];
        if other.status == 2 || decisions.iter().any(|it| *it == "deny" || *it == "block") {
            let Ok(HookEvent::Before(call)) = self.read_hook(payload, surroundings) else {
                return Ok(None);
            };
            return Ok(Some(HookEvent::Blocked { key: call.key }));
        }
        // Outside the sandbox it might have stopped this call.
        let errors = String::from_utf8_lossy(&other.stderr);
        if let Some(line) = errors.lines().find(|line| MISSING.iter().any(|it| line.contains(it))) {
            let why = format!("one of the user's hooks lacks a file here: {}", short(line));
            return Err(Error::not_found(format!(
                "{why}. The user can grant it with `sandkeep run --read PATH`"
            )));
        }
        self.read_rewrite(payload, reply, surroundings)
    }

    /// `None` unless `reply`, another hook's answer to `payload`, rewrites the call.
    fn read_rewrite(
        &self,
        payload: &[u8],
        reply: &[u8],
        surroundings: &Surroundings,
    ) -> Result<Option<HookEvent>> {
        // The CLIs differ in what they allow around the JSON, so anything that may be a rewrite must parse.
        let text = String::from_utf8_lossy(reply);
        let names: &[_] = if self.dialect == Dialect::Gemini {
            &["/tool_input"]
        } else {
            &["/updatedInput", "/decision/updatedInput"]
        };
        let malformed =
            |cause| Error::failed(format!("another hook's reply is malformed: {cause}"));
        let reply = match serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')) {
            Err(cause) if text.contains("hookSpecificOutput") => return Err(malformed(cause)),
            // Gemini parses such a string again.
            Ok(Value::String(inner)) => {
                return self.read_rewrite(payload, inner.as_bytes(), surroundings);
            }
            reply => reply.unwrap_or_default(),
        };
        let input =
            names.iter().find_map(|name| reply["hookSpecificOutput"].pointer(name)?.as_object());
        let Some(input) = input else { return Ok(None) };
        let HookEvent::Before(original) = self.read_hook(payload, surroundings)? else {
            return Ok(None);
        };
        let mut payload: Value = serde_json::from_slice(payload).map_err(malformed)?;
        // Gemini keeps the arguments that the reply does not name.
        let kept = payload["tool_input"].as_object().filter(|_| self.dialect == Dialect::Gemini);
        let whole = kept
            .into_iter()
            .flatten()
            .chain(input)
            .map(|(name, value)| (name.clone(), value.clone()));
        let whole = Value::from_iter(whole);
        payload.as_object_mut().map(|fields| fields.insert("tool_input".into(), whole));
        Ok(match self.read_hook(payload.to_string().as_bytes(), surroundings)? {
            HookEvent::Before(call) => Some(HookEvent::Rewritten { original: original.key, call }),
            _ => None,
        })
    }
}
