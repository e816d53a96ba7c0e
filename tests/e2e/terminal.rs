//! A run on a real terminal behaves as the command would by itself.

use sandkeep_tests::{World, cases, json, wait_until};

use crate::projects::{mark, processes_with};

cases![
    a_full_screen_editor_follows_a_resize_survives_ctrl_c_and_saves,
    ctrl_c_ends_the_command_and_the_terminal_is_as_before,
    ctrl_z_stops_the_run_and_fg_resumes_it,
    closing_the_terminal_ends_the_run_with_its_checkpoint,
    a_shell_inside_has_job_control,
    colour_shows_on_a_terminal_unless_declined,
    long_output_is_paged_and_short_output_is_not,
    a_run_in_the_background_stops_for_input_and_takes_it_after_fg: EMBEDDED_ONLY,
    in_a_pipeline_a_run_has_the_keyboard_only_once_it_reads: EMBEDDED_ONLY,
    long_work_shows_its_progress_and_a_terminal_gets_short_forms: EMBEDDED_ONLY,
];

fn a_full_screen_editor_follows_a_resize_survives_ctrl_c_and_saves(w: &mut World) {
    let (true, Some(terminal)) = (w.has("vim.tiny"), w.terminal()) else { return };
    w.write("file", "first line\n");
    terminal.enter("sandkeep run -- vim.tiny -N -n -u NONE -i NONE file");
    terminal.wait_for("first line");
    terminal.resize(77, 21);
    wait_until("the editor has the new size", || {
        terminal.enter(":set columns?");
        terminal.screen().contains("columns=77")
    });
    terminal.press("C-c");
    terminal.wait_for(":qa");
    terminal.enter(":s/first/edited/ | wq");
    terminal.wait_for("changed 1 file");
    assert_eq!(w.read("file"), "edited line");
}

fn ctrl_c_ends_the_command_and_the_terminal_is_as_before(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter(
        "stty -g > ../modes; sandkeep run -- sh -c 'touch a; echo up$((1+1)); exec sleep 600'",
    );
    terminal.wait_for("up2");
    terminal.press("C-c");
    terminal.wait_for("changed 1 file");
    terminal.enter("echo status $? $(stty -g | cmp - ../modes; echo $?)");
    terminal.wait_for("status 130 0");
    assert_eq!(w.json("log")[0]["exit_code"], 130);
}

fn ctrl_z_stops_the_run_and_fg_resumes_it(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep run -- sh -c 'echo up$((1+1)); read word; echo $word > file'");
    terminal.wait_for("up2");
    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("echo shell$((1+2)); fg");
    terminal.wait_for("shell3");
    terminal.enter("resumed");
    terminal.wait_for("changed 1 file");
    assert_eq!(w.read("file"), "resumed");
}

fn closing_the_terminal_ends_the_run_with_its_checkpoint(w: &mut World) {
    let (Some(terminal), mark) = (w.terminal(), mark(w)) else { return };
    terminal.enter(&format!(
        "sandkeep run -- sh -c 'touch a .envrc; echo up$((1+1)); sleep 600' {mark}"
    ));
    terminal.wait_for("up2");
    assert!(processes_with(&mark) > 1);
    drop(terminal);
    wait_until("the run's processes are gone", || processes_with(&mark) == 0);
    // A second hang-up can end the supervisor too, and then runtime closes the run.
    wait_until("it is set aside", || !w.exists(".envrc"));
    assert_eq!(w.json("undo")["files"], json!(["a"]));
}

fn a_shell_inside_has_job_control(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep run --env PS1='in$((1+1))> ' -- bash --norc");
    terminal.wait_for("in2>");
    terminal.enter("sh -c 'echo up$((1+1)); exec sleep 600'");
    terminal.wait_for("up2");
    terminal.press("C-z");
    terminal.wait_for("Stopped");
    terminal.enter("kill -9 %1; wait; touch inside; exit 5");
    terminal.wait_for("changed 1 file");
    assert_eq!(w.json("log")[0]["exit_code"], 5);
}

fn colour_shows_on_a_terminal_unless_declined(w: &mut World) {
    if w.has("script") {
        w.run("echo text > file");
        let shown = |prefix| {
            w.host(&format!("TERM=xterm PAGER= {prefix} script -qec 'sandkeep diff' /dev/null"))
        };
        assert!(shown("").contains("\x1b["));
        assert!(!shown("NO_COLOR=1").contains('\x1b') && !w.host("sandkeep diff").contains('\x1b'));
    }
}

fn long_output_is_paged_and_short_output_is_not(w: &mut World) {
    let (true, Some(terminal)) = (w.has("less"), w.terminal()) else { return };
    w.run("seq 1000 1999 > file");
    terminal.enter("sandkeep log; echo short$?; sandkeep diff; echo long$?");
    terminal.wait_for("+1010");
    terminal.press("C-c");
    wait_until("the pager still has the keys", || {
        terminal.press("j");
        terminal.screen().contains("+1030")
    });
    assert!(!terminal.screen().contains("+1999"));
    terminal.press("q");
    terminal.wait_for("long0");
    terminal.enter("PAGER=false SANDKEEP_PAGER='wc -l | sed s/^/lines/' sandkeep diff");
    terminal.wait_for("lines100");
    terminal.enter("SANDKEEP_PAGER=no-such-pager sandkeep diff; echo status=$?");
    terminal.wait_for("the pager did not start");
    terminal.wait_for("status=1");
}

fn a_run_in_the_background_stops_for_input_and_takes_it_after_fg(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("set -b; sandkeep run -- sh -c 'echo up$((1+1)); read a; echo $a > file' &");
    terminal.wait_for("up2");
    terminal.wait_for("Stopped");
    terminal.enter("fg");
    terminal.enter("typed");
    terminal.wait_for("changed 1 file");
    assert_eq!(w.read("file"), "typed");
}

fn in_a_pipeline_a_run_has_the_keyboard_only_once_it_reads(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    let script = "echo up$((1+1)) >&2; until test -e go; do sleep 0.05; done; read a; echo got-$a";
    terminal.enter(&format!("sandkeep run -- sh -c '{script}; read a; echo $a-too' | tr a-z A-Z"));
    terminal.wait_for("up2");
    terminal.enter("early");
    w.write("go", "");
    terminal.enter("late");
    terminal.wait_for("GOT-EARLY");
    terminal.wait_for("LATE-TOO");
}

fn long_work_shows_its_progress_and_a_terminal_gets_short_forms(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    w.host("head -c 100M /dev/zero > large");
    let seen = w.host("script -qec 'sandkeep snapshot create' /dev/null");
    let last = seen.rsplit("\r\x1b[K").next().unwrap();
    assert!(seen.contains("taking a snapshot: ") && !last.contains("taking"), "{seen:?}");
    w.host("rm large");
    w.run("touch $(seq 100)");
    for (command, shown) in [
        ("log", "more; pipe this to see them all"),
        ("events --type run.finished", " run.finished\n"),
        ("policy show npm", "registry.npmjs.org"),
        ("mcp", "Ctrl-D ends it"),
    ] {
        terminal.enter(&format!("clear; PAGER=cat sandkeep {command}"));
        terminal.wait_for(shown);
    }
}
