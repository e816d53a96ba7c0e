//! Rewinding and forking a conversation, with scripts in the places of the vendors' programs.

use sandkeep_tests::{Value, World, cases, json, quote, text};
use sandkeep_types::Digest;

use super::absolute;
use super::home::stand_in;

cases![
    a_dry_run_of_a_rewind_shows_it_and_changes_nothing: EMBEDDED_ONLY,
    a_turn_that_is_not_there_to_rewind_is_explained: EMBEDDED_ONLY,
    a_live_agent_is_stopped_for_a_rewind_only_after_a_yes: EMBEDDED_ONLY,
    a_gemini_transcript_is_copied_up_to_the_prompt_and_filed_under_its_project: EMBEDDED_ONLY,
    a_conversation_that_cannot_be_forked_says_why: EMBEDDED_ONLY,
];

/// It takes two prompts as Gemini CLI does, each of which makes a file in one call, and then does `last`.
pub fn gemini(w: &mut World, last: &str) {
    let script = r#"
case "$*" in *--resume*) exit;; esac
own=${GEMINI_CLI_HOME:?}/.gemini; log=$own/tmp/project/chats/session.jsonl
hook=$(grep -o '"[^"]*guard hook[^"]*"' $own/settings.json | head -1 | tr -d '"')
tell() { echo '{"hook_event_name":"'$1'","session_id":"old","transcript_path":"'$log'",'"$2}" | sh -c "$hook"; }
mkdir -p ${log%/*}; echo '{"sessionId":"old"}' > $log
for word in apples bread; do
    call='"tool_name":"run_shell_command","tool_input":{"command":"touch '$word'"}'
    tell BeforeAgent '"prompt":"make '$word'"'
    tell BeforeTool "$call"; touch $word; tell AfterTool "$call"
    echo '{"type":"gemini","content":"'$word'"}' >> $log
done"#;
    w.set("GEMINI_API_KEY", "dummy");
    stand_in(w, "gemini", &format!("{script}\n{last}"));
}

fn a_dry_run_of_a_rewind_shows_it_and_changes_nothing(w: &mut World) {
    gemini(w, "");
    w.host("sandkeep run -- gemini");
    let shown = w.sandkeep("rewind --dry-run");
    shown.exits(0).says("Would rewind turn 2").says("D bread").says("  make bread");
    assert!(!shown.stderr.contains("goes on from there"), "{shown}");
    assert_eq!(w.host("ls"), "apples\nbread");

    w.sandkeep("rewind --fork other").exits(0).says("Rewound turn 2 in the fork other");
    let in_fork = w.try_run("-n other", "ls; cat ~/.gemini/tmp/fork-*/chats/*").ok();
    assert!(in_fork.starts_with("apples\n{") && !in_fork.contains("bread"), "{in_fork}");
    assert_eq!(w.host("ls"), "apples\nbread");
}

fn a_turn_that_is_not_there_to_rewind_is_explained(w: &mut World) {
    gemini(w, "");
    w.run("true");
    w.sandkeep("rewind").refuses(1, "no agent has been given a prompt here");
    w.host("sandkeep run -- gemini; sandkeep rewind 2");
    w.sandkeep("rewind 2").refuses(1, "turn 2 has been rewound already").says("redo");
    w.host("sandkeep rewind 1");
    w.sandkeep("rewind").refuses(1, "every turn has been rewound");
    assert_eq!(w.host("ls"), "");
}

fn a_live_agent_is_stopped_for_a_rewind_only_after_a_yes(w: &mut World) {
    gemini(w, "echo is-waiting; read -r _");
    let Some(terminal) = w.terminal() else { return };
    let mut agent = w.spawn("exec sandkeep run -- gemini");
    agent.wait_for("is-waiting");
    let answer = |reply: &str, status: u8| {
        terminal.enter("clear; sandkeep rewind; echo ended=$?");
        terminal.wait_for("Stop gemini, rewind, and start it again there? [y/N]");
        terminal.wait_for("D bread");
        terminal.enter(reply);
        terminal.wait_for(&format!("ended={status}"));
    };
    answer("n", 1);
    terminal.wait_for("`--fork NAME` tries it in a copy");
    assert!(w.exists("bread") && !agent.has_ended());

    terminal.enter("clear; echo cleared-$((1+1))");
    terminal.wait_for("cleared-2");
    answer("y", 0);
    terminal.wait_for("the agent starts again in its terminal");
    assert_eq!((w.host("ls"), w.json("ps")), ("apples".into(), json!([])));
}

/// The reply of the command that a rewind starts in the sandbox.
fn fork(w: &World, format: &str, position: &Value, is_moved: bool) -> Value {
    let request =
        json!({ "format": format, "program": format, "position": position, "is_moved": is_moved });
    w.sandkeep(&format!("fork-conversation {}", quote(&request.to_string()))).exits(0).json()
}

fn a_gemini_transcript_is_copied_up_to_the_prompt_and_filed_under_its_project(w: &mut World) {
    let then = "{\"sessionId\":\"old\"}\n{\"type\":\"gemini\",\"content\":\"apples\"}\n";
    let whole = format!("{then}{{\"type\":\"user\",\"content\":\"bread\"}}\n");
    let transcript = "../.gemini/tmp/first/chats/session.jsonl";
    w.host("mkdir -p ../.gemini/tmp/first/chats");
    w.write(transcript, &whole);
    w.write("../.gemini/projects.json", r#"{"projects": {"/elsewhere": "first"}}"#);
    let at = |start: &str| json!({ "conversation": "old", "transcript": absolute(w, transcript), "end": [start.len(), Digest::of(start.as_bytes())] });
    let assert_is_copy = |reply: Value, project: &str| {
        let new = text(&reply["Ok"]);
        let copy = w.host(&format!("cat ../.gemini/tmp/{project}/chats/session-*-{new:.8}.jsonl"));
        assert_eq!(copy, then.replace("old", new).trim_end());
    };
    assert_eq!(fork(w, "gemini", &at(""), false), json!({ "Ok": null }));
    assert_is_copy(fork(w, "gemini", &at(then), false), "first");

    let moved = fork(w, "gemini", &at(then), true);
    let known: Value = serde_json::from_str(&w.read("../.gemini/projects.json")).unwrap();
    let here = w.host("pwd");
    let project = text(&known["projects"][&here]);
    assert_is_copy(moved, project);
    assert_eq!(w.read(&format!("../.gemini/tmp/{project}/.project_root")), here);
    assert_eq!(known["projects"]["/elsewhere"], "first");
    assert_eq!(w.read(transcript), whole.trim_end());
}

fn a_conversation_that_cannot_be_forked_says_why(w: &mut World) {
    let refuses = r#"read -r _; echo '{"id": "initialize", "error": {"message": "log in first"}}'"#;
    stand_in(w, "codex", refuses);
    stand_in(w, "opencode", "true");
    let in_file =
        |name| json!({ "conversation": "old", "id": "p", "transcript": absolute(w, name) });
    for (format, position, cause) in [
        ("claude", json!({}), "does not say where a prompt lies"),
        ("gemini", in_file("any"), "does not say where a prompt lies"),
        ("claude", in_file("absent"), "cannot read its transcript"),
        ("claude", in_file("../project"), "its transcript is no file"),
        ("codex", in_file("any"), "it answered: log in first"),
        ("opencode", in_file("any"), "it answered: nothing"),
    ] {
        let reply = fork(w, format, &position, false);
        assert!(text(&reply["Err"]["message"]).contains(cause), "{format}: {reply}");
    }
    assert_eq!(w.host("ls -A"), "");
}
