//! Tool calls as steps, and the guard's verdicts, with a script in the place of an agent.

use sandkeep_tests::{Signal, Value, World, cases, column, json, quote, text, wait_until};

cases![
    one_call_is_undone_alone_and_what_the_agent_wrote_beside_its_calls_with_the_run,
    parallel_edits_and_parallel_commands_are_told_apart,
    undoing_a_call_does_not_bring_back_a_hook_that_an_earlier_one_planted,
    an_ask_waits_for_its_answer_and_is_denied_without_one,
    alone_the_hook_allows_the_workspace_and_nothing_else,
    the_hook_blocks_whatever_goes_wrong,
    a_write_to_any_root_waits_for_its_checkpoint_and_a_read_does_not,
    a_late_verdict_blocks_a_call,
];

pub fn hook(event: &str, id: u32, tool: &str, input: Value) -> String {
    let payload = json!({ "hook_event_name": event, "tool_use_id": id.to_string(), "tool_name": tool, "tool_input": input });
    format!("echo {} | sandkeep guard hook --agent claude\n", quote(&payload.to_string()))
}

pub fn prompt(text: &str) -> String {
    let payload = json!({ "hook_event_name": "UserPromptSubmit", "prompt": text });
    format!("printf %s {} | sandkeep guard hook --agent claude\n", quote(&payload.to_string()))
}

pub fn before(id: u32, tool: &str, field: &str, value: &str) -> String {
    hook("PreToolUse", id, tool, json!({ field: value }))
}

pub fn after(id: u32) -> String {
    hook("PostToolUse", id, "any", json!({}))
}

pub fn bash(id: u32, command: &str) -> String {
    format!("{}{command}\n{}", before(id, "Bash", "command", command), after(id))
}

/// The version that ended the step with this argument.
fn step(w: &World, argument: &str) -> String {
    let log = w.json("log");
    let found = log.as_array().unwrap().iter().find(|step| step["argument"] == argument);
    format!("v{}", found.unwrap()["version"])
}

fn one_call_is_undone_alone_and_what_the_agent_wrote_beside_its_calls_with_the_run(w: &mut World) {
    let write = before(4, "Write", "file_path", "new/file")
        + "mkdir new; touch new/file meanwhile\n"
        + &after(4);
    w.run(
        &[bash(1, "touch a"), bash(2, "touch b"), bash(3, "touch c"), "touch job\n".into(), write]
            .concat(),
    );
    let files = json!([["a"], ["b"], ["c"], ["new/file"], ["job", "meanwhile"]]);
    assert_eq!(column(&w.json("log"), "files"), files);
    assert_eq!(
        column(&w.json(&format!("diff --step {}", step(w, "new/file")))["files"], "path"),
        json!(["new/file"])
    );

    assert_eq!(w.json(&format!("undo {}", step(w, "touch b")))["files"], json!(["b"]));
    w.host("sandkeep undo");
    assert_eq!(w.host("ls"), "");
}

fn parallel_edits_and_parallel_commands_are_told_apart(w: &mut World) {
    let both = |tool, field, [a, b]: [&str; 2], writes: &str| {
        [
            before(1, tool, field, a),
            before(2, tool, field, b),
            format!("{writes}\n"),
            after(1),
            after(2),
        ]
        .concat()
    };
    w.run(&both("Write", "file_path", ["a", "b"], "touch a b"));
    assert_eq!(w.json(&format!("undo {}", step(w, "a")))["files"], json!(["a"]));
    let commands = "sh -c 'touch c; :' & sh -c 'touch d; :'; wait";
    w.run(&both("Bash", "command", ["touch c; :", "touch d; :"], commands));
    assert_eq!(w.json(&format!("undo {}", step(w, "touch c; :")))["files"], json!(["c"]));
    assert_eq!(w.host("ls"), "b\nd");
}

fn undoing_a_call_does_not_bring_back_a_hook_that_an_earlier_one_planted(w: &mut World) {
    w.run(&(bash(1, "touch .envrc kept") + &bash(2, "rm .envrc kept; touch last")));
    let undone = w.json(&format!("undo {}", step(w, "rm .envrc kept; touch last")));
    assert_eq!(undone["files"], json!(["kept", "last"]));
}

fn an_ask_waits_for_its_answer_and_is_denied_without_one(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: git push, reason: Pushes are public}]}");
    let script = before(1, "Bash", "command", "make && git push");
    for (answer, reply) in [("allow", ""), ("deny", "the user refused")] {
        let run = w.spawn(&format!("sandkeep run -- sh -ec {}", quote(&script)));
        wait_until("the call waits", || w.json("approvals list") != json!([]));
        w.sandkeep("approvals list").says("runs git push").says("Pushes are public");
        let id = w.json("approvals list")[0]["id"].clone();
        w.sandkeep(&format!("approvals {answer} {}", text(&id))).exits(0);
        let said = run.finish().ok();
        assert!(said.contains(reply) && said.is_empty() == reply.is_empty(), "{said}");
        w.sandkeep(&format!("approvals allow {}", text(&id))).refuses(1, "no call waits");
    }
    w.configure("guard: {approval: 50ms}");
    assert!(w.run(&script).contains("nobody answered"));
    let verdicts = w.events("").into_iter().map(|event| event["type"].clone());
    let verdicts: Vec<_> = verdicts.filter(|kind| text(kind).starts_with("tool.")).collect();
    assert_eq!(verdicts, ["tool.allowed", "tool.denied", "tool.denied"]);
    w.sandkeep("log --denied").says("nobody answered");
}

fn alone_the_hook_allows_the_workspace_and_nothing_else(w: &mut World) {
    w.host("mkdir ../sibling; ln -s ../sibling out; ln -s ../nowhere dangling; sandkeep policy allow --user a.test");
    for (tool, field, allowed, denied) in [
        ("Read", "file_path", "file", "out/file"),
        ("Read", "file_path", "../project/file", "/etc/passwd"),
        ("Write", "file_path", "new/file", "dangling"),
        ("Edit", "file_path", "file", "/tmp/file"),
        ("Glob", "pattern", "**/*.rs", "{src,../sibling}/*"),
        ("Grep", "path", ".", "~"),
        ("WebFetch", "url", "https://a.test/", "https://b.test/"),
    ] {
        assert_eq!(w.host(&before(1, tool, field, allowed)), "", "{allowed}");
        let reply = w.try_host(&before(1, tool, field, denied)).exits(0).json();
        assert_eq!(reply["hookSpecificOutput"]["permissionDecision"], "deny", "{denied}");
    }
    assert_eq!(w.json("list"), json!([]));
}

fn the_hook_blocks_whatever_goes_wrong(w: &mut World) {
    let blocked = |w: &World, input: &str, flags: &str, cause: &str| {
        let reply = w
            .try_host(&format!("{input} sandkeep guard hook --agent gemini {flags}"))
            .exits(0)
            .json();
        assert!(reply["decision"] == "deny" && text(&reply["reason"]).contains(cause), "{reply}");
    };
    let good = r#"echo '{"tool_name": "unknown"}' |"#;
    assert_eq!(w.host(&format!("{good} sandkeep guard hook --agent gemini")), "");
    blocked(w, "echo '{' |", "", "malformed");
    blocked(w, "head -c 40000000 /dev/zero |", "", "32 MiB");
    blocked(w, "mkfifo never; <>never", "--deadline 50ms", "no whole payload");
    w.sandkeep("guard hook --agent other").says("claude, codex, gemini").exits(2);
    if w.nats.is_some() {
        w.halt_services(Signal::TERM);
        blocked(w, good, "", "is not running");
    }
}

fn a_write_to_any_root_waits_for_its_checkpoint_and_a_read_does_not(w: &mut World) {
    w.configure("snapshot: {max_entries: 20}");
    let granted = w.host("mkdir ../granted; cd ../granted; echo mine > notes; pwd");
    let call = |id, tool| before(id, tool, "file_path", &format!("{granted}/notes"));
    let script = [
        call(1, "Write") + &after(1),
        "touch $(seq 30); echo read\n".into(),
        call(2, "Read"),
        "echo write\n".into(),
        call(3, "Write") + "rm $(seq 30)",
    ];
    let ended = w.try_run(&format!("--write {granted}"), &script.concat());
    let said = ended.exits(0).stdout.clone();
    assert!(
        said.starts_with("read\nwrite\n") && said.contains("cannot take the checkpoint"),
        "{said}"
    );
}

fn a_late_verdict_blocks_a_call(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: git push}]}");
    let ask = before(1, "Bash", "command", "git push");
    let said = w.run(&format!("{} --deadline 500ms", ask.trim_end()));
    assert!(said.contains("deny") && said.contains("no verdict came within 500ms"), "{said}");
}
