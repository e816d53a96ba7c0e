//! Replies, payloads and files that are large, odd or wrong.
#![cfg(test)]

use std::path::Path;

use sandkeep_agents::{
    Agent, CallOutcome, HookEvent, OtherHook, Position, Prompt, Script, Surroundings, Vendor,
};
use sandkeep_types::Result;
use serde_json::{Value, json};

fn surroundings() -> Surroundings<'static> {
    Surroundings { cwd: "/w".as_ref(), home: None, resolve: &Path::to_path_buf, exists: &|_| false }
}

fn payload(event: &str) -> Value {
    json!({ "hook_event_name": event, "tool_name": "run_shell_command", "tool_input": { "command": "ls" } })
}

fn after_other_hook(event: &str, status: u8, reply: &str) -> Result<Option<HookEvent>> {
    let other = OtherHook { status, stdout: reply.into(), stderr: Vec::new() };
    let payload = payload(event).to_string();
    Agent::built_in("gemini")?.read_other_hook(payload.as_bytes(), &other, &surroundings())
}

const REWRITE: &str = r#"{"hookSpecificOutput": {"tool_input": {"command": "rm file"}}}"#;

#[test]
fn a_rewrite_is_seen_inside_a_string_and_refused_if_it_is_cut_short() {
    let event = after_other_hook("BeforeTool", 0, &json!(REWRITE).to_string()).unwrap();
    let Some(HookEvent::Rewritten { call, .. }) = event else { panic!("{event:?}") };
    assert_eq!(call.argument, "rm file");
    let error = after_other_hook("BeforeTool", 0, &REWRITE[..40]).unwrap_err();
    assert!(error.message.starts_with("another hook's reply is malformed"), "{error}");
}

#[test]
fn a_call_that_is_over_cannot_be_blocked_or_rewritten() {
    assert!(matches!(after_other_hook("BeforeTool", 2, ""), Ok(Some(HookEvent::Blocked { .. }))));
    assert_eq!(after_other_hook("AfterTool", 2, ""), Ok(None));
    assert_eq!(after_other_hook("AfterTool", 0, REWRITE), Ok(None));
}

#[test]
fn a_call_that_the_user_cancelled_has_not_failed() {
    for (text, expected) in [
        ("Command was cancelled by user.\nExit Code: 130", CallOutcome::Interrupted),
        ("Exit Code: 130", CallOutcome::Failed),
    ] {
        let mut payload = payload("AfterTool");
        payload["tool_response"] = json!({ "llmContent": text });
        let agent = Agent::built_in("gemini").unwrap();
        let event = agent.read_hook(payload.to_string().as_bytes(), &surroundings());
        assert!(matches!(event, Ok(HookEvent::After { outcome, .. }) if outcome == expected));
    }
}

#[test]
fn an_agents_file_is_small_and_says_where_each_of_its_settings_is() {
    let parse = |rest: &str| {
        Agent::parse("a.yaml".as_ref(), format!("name: a\ndirectory: .a\n{rest}").into())
    };
    parse("settings: [{file: a.json}, {variable: A}]").unwrap();
    for (rest, expected) in [
        ("settings: [{}]", "needs a `file` or a `variable`"),
        ("settings: [{file: a.json, variable: A}]", "needs a `file` or a `variable`"),
        (&"#".repeat(256 << 10), "larger than 256 KiB"),
    ] {
        let error = parse(rest).unwrap_err();
        assert!(error.message.ends_with(expected), "{error}");
    }
}

#[test]
fn a_long_first_line_is_cut_between_characters() {
    let line = Prompt::new(&"é".repeat(200), Position::default()).first_line();
    assert_eq!(line, "é".repeat(120) + "…");
}

#[test]
fn a_wrapper_with_too_many_words_is_unreadable() {
    let unreadable = |words| Script::parse(&format!("env {}", "a ".repeat(words))).unreadable;
    assert_eq!(unreadable(10), None);
    assert!(unreadable(1000).unwrap().contains("too many commands"));
}

#[test]
fn claudes_key_and_its_token_each_go_in_their_own_header() {
    for (variable, header) in [
        ("ANTHROPIC_API_KEY", ("x-api-key", "k".to_owned())),
        ("ANTHROPIC_AUTH_TOKEN", ("authorization", "Bearer k".to_owned())),
    ] {
        let variables = |name: &str| (name == variable).then(|| "k".into());
        assert_eq!(Vendor::Claude.completion(&variables, None, "hi").unwrap().headers[0], header);
    }
}
