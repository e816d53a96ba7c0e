//! What a command says when there is too much to list, or nothing.

use sandkeep_tests::{World, cases, json, wait_until};

use crate::calls::{before, hook};

cases![
    long_lists_of_commits_refs_and_repositories_are_cut_with_a_count: EMBEDDED_ONLY,
    ignored_files_are_one_line_each_and_counted_past_a_screen: EMBEDDED_ONLY,
    paths_that_no_step_changed_are_said_to_be_so: EMBEDDED_ONLY,
    output_that_was_too_long_to_keep_is_marked_as_truncated: EMBEDDED_ONLY,
    attaching_to_a_run_without_a_terminal_ends_with_its_status: EMBEDDED_ONLY,
    a_call_that_was_interrupted_is_marked_so: EMBEDDED_ONLY,
];

fn long_lists_of_commits_refs_and_repositories_are_cut_with_a_count(w: &mut World) {
    w.host("git init -q; git commit -qm First --allow-empty");
    w.run("for n in $(seq 12); do git commit -qm $n --allow-empty; done");
    w.sandkeep("undo --dry-run").exits(0).says("loses 12 commits").says("- and 2 more");
    w.run("for n in $(seq 23); do git tag t$n; done");
    w.sandkeep("undo --dry-run").exits(0).says("git: and 3 more refs");

    w.host("for n in $(seq 17); do git init -q $n; git -C $n commit -qm First --allow-empty; done");
    w.run("for n in $(seq 17); do git -C $n tag new; done");
    let undone = w.sandkeep("undo");
    assert_eq!(undone.says("and more repositories change").ok().matches("git in ").count(), 16);
    assert_eq!(w.host("for n in $(seq 17); do git -C $n tag; done"), "");
}

fn ignored_files_are_one_line_each_and_counted_past_a_screen(w: &mut World) {
    w.host("git init -q; printf 'out\\n*.log\\n' > .gitignore; seq 23 | xargs mkdir");
    w.run("touch build.log");
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep log -1");
    terminal.wait_for("A build.log (ignored)");
    w.run("for n in $(seq 23); do mkdir $n/out; touch $n/out/a $n/out/b; done");
    terminal.enter("sandkeep log -1");
    terminal.wait_for("and 6 ignored files in other directories");
}

fn paths_that_no_step_changed_are_said_to_be_so(w: &mut World) {
    w.host("touch mine; sandkeep run -- touch made");
    w.sandkeep("log -- mine").exits(0).says("no step changed those paths");
    w.sandkeep("undo -- mine").exits(1).says("at those paths");
    w.sandkeep("trust").exits(1).says("has no sandkeep.yaml");
    assert_eq!(w.json("undo -- ./made")["files"], json!(["made"]));
}

fn output_that_was_too_long_to_keep_is_marked_as_truncated(w: &mut World) {
    w.host("sandkeep wait $(sandkeep run --detach -- sh -c 'echo first; yes | head -c 17M; echo last')");
    let printed = w.json("output");
    let kept = printed["stdout"].as_str().unwrap();
    assert!(printed["truncated"] == true && kept.ends_with("y\nlast\n") && !kept.contains("first"));
}

fn attaching_to_a_run_without_a_terminal_ends_with_its_status(w: &mut World) {
    w.host("sandkeep run --detach -- sh -c 'echo is-waiting; until test -e go; do sleep 0.02; done; exit 3'");
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep attach; echo ended=$?");
    terminal.wait_for("is-waiting");
    terminal.press("C-c");
    terminal.wait_for("ended=130");
    terminal.enter("clear; sandkeep attach --json; echo second=$?");
    wait_until("it is attached again", || {
        let screen = terminal.screen();
        screen.contains("is-waiting") && !screen.contains("ended=")
    });
    w.write("go", "");
    terminal.wait_for("second=3");
    terminal.wait_for("\"exit_code\"");
}

fn a_call_that_was_interrupted_is_marked_so(w: &mut World) {
    let begin = before(1, "Bash", "command", "make");
    let end = hook("PostToolUseFailure", 1, "Bash", json!({}));
    w.run(&(begin + &end.replace(r#""tool_name""#, r#""is_interrupt":true,"tool_name""#)));
    let log = w.sandkeep("log").ok();
    assert!(log.ends_with("interrupted)") && !log.contains("refused"), "{log}");
    assert_eq!(w.json("log")[0]["outcome"], "interrupted");
}
