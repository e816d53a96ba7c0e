//! Prompts and the steps that follow them, with a script in the place of an agent.

use sandkeep_tests::{World, cases, column, json};

use crate::calls::{after, bash, before, hook, prompt};

cases![
    a_turn_is_listed_compared_and_undone_as_one,
    a_live_agent_is_told_once_what_was_put_back,
    calls_that_did_not_simply_run_are_marked: EMBEDDED_ONLY,
    the_last_steps_and_an_old_run_are_found_in_a_long_history: EMBEDDED_ONLY,
];

fn a_turn_is_listed_compared_and_undone_as_one(w: &mut World) {
    w.write(
        "agent",
        [
            prompt("\n\u{1b}[2Jhush one\nand more"),
            bash(1, "touch a"),
            bash(2, "touch b"),
            prompt("hush two"),
            bash(3, "touch c"),
            prompt("only a question"),
        ]
        .concat(),
    );
    w.sandkeep("run -- sh agent").says("to revert all 3 prompts").says("undo --turn");
    w.host("touch mine");
    let log = w.json("log");
    assert_eq!(column(&log, "turn"), json!([1, 1, 2]));
    assert_eq!(log[2]["prompt"], "hush two");
    let text = w.sandkeep("log").ok();
    let outline = text.lines().map(|line| if line.starts_with('v') { "step" } else { line });
    assert_eq!(
        Vec::from_iter(outline).join("|"),
        r"turn 1: \u{1b}[2Jhush one|step|  A a|step|  A b|turn 2: hush two|step|  A c|turn 3: only a question"
    );
    assert!(w.sandkeep("log -1").ok().starts_with("turn 2: hush two\nv"));
    assert_eq!(column(&w.json("log --last 2"), "files"), json!([["b"], ["c"]]));
    let events = w.events("");
    assert_eq!(events.iter().filter(|event| event["type"] == "turn.started").count(), 3);
    assert!(!json!(events).to_string().contains("hush"));

    assert_eq!(column(&w.json("diff --turn 1")["files"], "path"), json!(["a", "b"]));
    w.sandkeep("rewind 2").refuses(1, "cannot cut").says("undo --turn 2");
    w.sandkeep("undo --turn 4").refuses(1, "there is no turn 4");
    w.sandkeep("undo").says("that is all 3 prompts");
    w.host("sandkeep redo");
    w.sandkeep("undo --turn").refuses(1, "turn 3 changed no file").says("undo --turn 2");
    assert_eq!(w.json("undo --turn 2")["files"], json!(["c"]));
    assert_eq!(w.json("undo --turn 1")["files"], json!(["a", "b"]));
    assert_eq!(w.host("ls"), "agent\nmine");
}

fn a_live_agent_is_told_once_what_was_put_back(w: &mut World) {
    let script = [
        prompt("one"),
        bash(1, "touch a"),
        bash(2, "touch b"),
        "echo first; read _\n".into(),
        bash(3, "true"),
        bash(4, "true"),
        "echo second; read _\n".into(),
        prompt("two"),
        prompt("three"),
    ];
    w.write("agent", script.concat());
    let mut run = w.spawn("sandkeep run -- sh agent");
    for (mark, path) in [("first", "a"), ("second", "b")] {
        run.wait_for(mark);
        w.host(&format!("sandkeep undo -- {path}"));
        run.send("");
    }
    let said = run.finish().stdout;
    let notes = Vec::from_iter(said.lines().filter(|line| line.contains("were put back")));
    assert!(
        notes.len() == 2 && notes[0].contains("them: a.") && notes[0].contains("PostToolUse"),
        "{said}"
    );
    assert!(notes[1].contains("them: b.") && notes[1].contains("UserPromptSubmit"), "{said}");
}

fn calls_that_did_not_simply_run_are_marked(w: &mut World) {
    let begin = |id, command| before(id, "Bash", "command", command);
    let failure = hook("PostToolUseFailure", 2, "Bash", json!({}));
    w.run(
        &[
            begin(1, "true"),
            after(1),
            begin(2, "false"),
            failure,
            begin(3, "rm -r src"),
            prompt("no"),
        ]
        .concat(),
    );
    assert_eq!(column(&w.json("log"), "outcome"), json!(["done", "failed", "unfinished"]));
    let log = w.sandkeep("log").ok();
    let lines = Vec::from_iter(log.lines());
    assert!(lines[0].ends_with("ago)") && lines[1].ends_with("failed)"), "{log}");
    assert!(lines[2].ends_with("refused or interrupted)"), "{log}");
}

fn the_last_steps_and_an_old_run_are_found_in_a_long_history(w: &mut World) {
    w.run("touch old");
    w.host("for n in $(seq 40); do sandkeep run -- touch $n && sandkeep undo; done");
    assert_eq!(column(&w.json("log -2"), "files"), json!([["39"], ["40"]]));
    assert_eq!(column(&w.json("log -1 -- old"), "files"), json!([["old"]]));
    assert_eq!(w.json("log --last 100"), w.json("log"));
    assert_eq!(w.json("undo")["files"], json!(["old"]));
}
