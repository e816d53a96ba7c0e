//! A run that goes on without its terminal, and the commands that act on a live run.

use sandkeep_tests::{Signal, Value, World, cases, column, json, quote, text, wait_until};

cases![
    it_outlives_its_caller_and_the_services_and_keeps_its_streams_apart,
    a_failure_to_start_reaches_the_caller_and_leaves_nothing: EMBEDDED_ONLY,
    ps_lists_the_live_runs_with_their_ports,
    stop_asks_first_then_kills_and_the_run_can_be_undone,
    destroy_stops_the_runs_only_when_forced: EMBEDDED_ONLY,
    the_result_says_why_a_run_ended: EMBEDDED_ONLY,
    an_unknown_an_ended_and_a_plain_run_are_each_explained: EMBEDDED_ONLY,
    a_flood_is_bounded_and_a_reader_that_stalls_holds_nothing_up: EMBEDDED_ONLY,
    only_the_newest_runs_keep_their_output: EMBEDDED_ONLY,
    a_terminal_is_attached_with_its_scrollback_and_left_by_a_key,
    a_full_screen_program_redraws_and_the_shell_gets_its_screen_back: EMBEDDED_ONLY,
    two_clients_share_one_terminal: EMBEDDED_ONLY,
    with_nobody_attached_a_question_to_the_terminal_is_answered_once: EMBEDDED_ONLY,
    a_command_starts_in_the_directory_that_is_named: EMBEDDED_ONLY,
    it_keeps_none_of_its_callers_descriptors: EMBEDDED_ONLY,
    output_ends_although_the_run_prints_faster_than_it_is_read: EMBEDDED_ONLY,
];

pub const UNTIL_GO: &str = "until test -e go; do sleep 0.02; done";

/// Returns its id.
pub fn detach(w: &World, flags: &str, script: &str) -> String {
    w.try_run(&format!("--detach {flags}"), script).ok()
}

fn wait_for_output(w: &World, run: &str, text: &str) {
    wait_until(&format!("the run has printed {text}"), || {
        w.sandkeep(&format!("output {run}")).stdout.contains(text)
    });
}

fn it_outlives_its_caller_and_the_services_and_keeps_its_streams_apart(w: &mut World) {
    let script = format!("cat; printf 'err\\377' >&2; {UNTIL_GO}; touch made; echo last; exit 3");
    let started = w
        .try_host(&format!("echo out | sandkeep --json run --detach -- sh -c {}", quote(&script)))
        .json();
    let run = text(&started["run"]);
    let mut follower = w.spawn("exec sandkeep output --follow");
    follower.wait_for("out\n");
    w.restart_services(Signal::KILL);
    assert_eq!(column(&w.json("ps"), "run"), json!([run]));
    assert_eq!(w.host("sandkeep output 2>&1 >/dev/null | od -An -c | tr -d ' '"), "err377");
    w.write("go", "");
    w.sandkeep(&format!("wait {run:.6}")).exits(3);
    let followed = follower.finish();
    assert_eq!(followed.says("changed 1 file").exits(0).stdout, "out\nlast\n");
    assert_eq!(w.json("output")["stdout"], "out\nlast\n");
    assert_eq!((w.json("ps"), w.json("undo")["files"].clone()), (json!([]), json!(["made"])));
}

fn a_failure_to_start_reaches_the_caller_and_leaves_nothing(w: &mut World) {
    w.try_run("--detach --read absent", "touch ran").refuses(125, "absent");
    assert_eq!(w.host("ls; ls $SANDKEEP_HOME/sandboxes/*/output"), "");
    let run = w.host("sandkeep run --detach -- no-such-program");
    w.sandkeep(&format!("wait {run}")).exits(127);
    w.sandkeep("output").says("no-such-program");
}

fn ps_lists_the_live_runs_with_their_ports(w: &mut World) {
    let (plain, other) = (w.start_run("", "true", ""), "mkdir -p ../other; cd ../other");
    let url = w.json("publish 8000")["url"].clone();
    let elsewhere = w.host(&format!("{other}; sandkeep run --detach --service -- sleep 600"));
    let here = w.json("ps");
    assert_eq!(column(&here, "sandbox"), json!(["project"]));
    assert_eq!((&here[0]["ports"][0]["port"], &here[0]["ports"][0]["url"]), (&json!(8000), &url));
    let all = w.json("ps --all");
    assert_eq!(column(&all, "detached"), json!([false, true]));
    assert_eq!(all[1]["command"], json!(["sleep", "600"]));
    assert!(w.host("cd /; sandkeep ps").contains(&elsewhere));
    w.host(&format!("sandkeep stop {elsewhere}"));
    plain.finish().exits(0);
}

fn stop_asks_first_then_kills_and_the_run_can_be_undone(w: &mut World) {
    let polite =
        detach(w, "", &format!("trap 'touch tidied; exit 7' TERM; echo ready; {UNTIL_GO}"));
    let deaf = detach(w, "", &format!("trap '' TERM; touch made; echo ready; {UNTIL_GO}"));
    [&polite, &deaf].into_iter().for_each(|run| wait_for_output(w, run, "ready"));
    let mut suspended = w.start_run("", "true", "");
    suspended.signal(Signal::STOP);
    let plain = w.json("ps")[2]["run"].clone();
    let stopped = w.json(&format!("stop {polite} {deaf} {plain}"));
    assert_eq!(column(&stopped, "exit_code"), json!([7, 137, 143]));
    assert_eq!(column(&stopped, "reason"), json!(["stopped", "stopped", "stopped"]));
    suspended.finish().exits(143);
    w.sandkeep(&format!("stop {deaf}")).says("had ended already").exits(0);
    assert_eq!(w.host(&format!("sandkeep undo --run {deaf} >&2; ls")), "tidied");
}

fn destroy_stops_the_runs_only_when_forced(w: &mut World) {
    let run = detach(w, "", UNTIL_GO);
    w.host("mkdir ../other; sandkeep create other --workspace ../other");
    w.sandkeep("destroy project").refuses(1, &format!("sandkeep stop {run}"));
    w.sandkeep("destroy --force project absent").refuses(1, "absent");
    assert_eq!(column(&w.json("ps"), "run"), json!([run]));
    w.host("sandkeep destroy --force project other");
    assert_eq!((w.json("list"), w.json("ps --all")), (json!([]), json!([])));
}

fn the_result_says_why_a_run_ended(w: &mut World) {
    for (flags, script, reason) in [
        ("", "exit 2", "exit"),
        ("", "kill -9 $$", "signal"),
        ("--timeout 50ms", "sleep 600", "timeout"),
        ("--memory 30M", "head -c 2G /dev/zero | tail", "memory"),
    ] {
        let plain = w.try_run(&format!("--json {flags}"), script).json();
        let waited = w.sandkeep(&format!("--json wait {}", plain["run"])).json();
        assert_eq!((&plain["reason"], &plain), (&Value::from(reason), &waited));
        assert!(plain["duration_ms"].as_u64() >= Some(if reason == "timeout" { 50 } else { 0 }));
    }
}

fn an_unknown_an_ended_and_a_plain_run_are_each_explained(w: &mut World) {
    let plain = w.try_run("--json", "true").json()["run"].clone();
    for command in ["attach", "output", "wait", "stop"] {
        w.sandkeep(&format!("{command} nonsense")).refuses(1, "there is no run nonsense");
    }
    for command in ["attach", "output"] {
        w.sandkeep(command).refuses(1, "detached run");
        w.sandkeep(&format!("{command} {plain}")).refuses(1, "was not detached");
    }
    let ended = detach(w, "", "true");
    w.sandkeep(&format!("wait {ended}")).exits(0);
    w.sandkeep(&format!("attach {ended}")).refuses(1, "has ended");
}

fn a_flood_is_bounded_and_a_reader_that_stalls_holds_nothing_up(w: &mut World) {
    let run = detach(w, "", &format!("echo first; {UNTIL_GO}; head -c 300M /dev/zero; echo last"));
    let mut stalled = w.spawn(
        "exec 3<&0; sandkeep output --follow | { head -1; read -r _ <&3 || true; tail -c 5; }",
    );
    stalled.wait_for("first");
    w.host(&format!("touch go; sandkeep wait {run}"));
    let kept = w.host("du -sm $SANDKEEP_HOME/sandboxes/*/output | cut -f1");
    assert!((14..=18).contains(&kept.parse().unwrap()), "{kept}");
    assert_eq!(stalled.finish().says("no longer kept").stdout, "first\nlast\n");
    assert_eq!(w.host("stat -c %a $SANDKEEP_HOME/sandboxes/*/output"), "700");
}

fn only_the_newest_runs_keep_their_output(w: &mut World) {
    let runs = w.host("for n in $(seq 22); do id=$(sandkeep run --detach -- echo $n); sandkeep wait $id; echo $id; done");
    let runs: Vec<_> = runs.lines().collect();
    w.sandkeep(&format!("output {}", runs[0])).refuses(1, "no longer kept");
    assert_eq!(w.sandkeep(&format!("output {}", runs[1])).ok(), "2");
}

fn a_terminal_is_attached_with_its_scrollback_and_left_by_a_key(w: &mut World) {
    let Some(first) = w.terminal() else { return };
    first.enter("sandkeep run --detach -- env PS1='inside> ' bash --norc; sandkeep attach");
    first.wait_for("inside>");
    first.enter("echo early-$((1+1))");
    first.wait_for("early-2");
    drop(first);
    w.restart_services(Signal::TERM);

    let Some(terminal) = w.terminal() else { return };
    terminal.resize(90, 20);
    terminal.enter("sandkeep attach; echo left=$?");
    terminal.wait_for("early-2");
    wait_until("the run has this terminal's size", || {
        terminal.enter("stty size");
        terminal.screen().contains("20 90")
    });
    terminal.enter("sh -c 'echo asleep-$((2+1)); exec sleep 600'");
    terminal.wait_for("asleep-3");
    terminal.press("C-c");
    terminal.enter("echo interrupted=$?");
    terminal.wait_for("interrupted=130");
    terminal.press("'C-\\'");
    terminal.wait_for("left=0");
    terminal.enter("clear; sandkeep attach; echo ended=$?");
    terminal.wait_for("interrupted=130");
    terminal.enter("touch made; exit 4");
    terminal.wait_for("ended=4");
    terminal.wait_for("changed 1 file");
}

fn a_full_screen_program_redraws_and_the_shell_gets_its_screen_back(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    // So much follows its modes that they are no longer in the scrollback.
    let script = format!(
        r#"printf '\033[?1049h\033[?25l'; head -c 5M /dev/zero; trap 'echo drawn-$(stty size)' WINCH; touch ready; {UNTIL_GO}"#
    );
    w.write("../script", format!("sandkeep run --detach -- sh -c {}", quote(&script)));
    terminal.enter("sh ../script");
    wait_until("it is ready", || w.exists("ready"));
    terminal.enter("sandkeep attach; echo left=$?");
    terminal.wait_for("drawn-30 100");
    assert_eq!(terminal.show("#{alternate_on}#{cursor_flag}"), "10");
    terminal.press("'C-\\'");
    terminal.wait_for("left=0");
    assert_eq!(terminal.show("#{alternate_on}#{cursor_flag}"), "01");
    w.host("sandkeep destroy --force project");
}

fn two_clients_share_one_terminal(w: &mut World) {
    let run = detach(w, "--terminal", "test -t 0; read a; echo got-$a; read b; echo got-$b");
    let mut clients =
        ["one", "two"].map(|word| (word, w.spawn(&format!("exec sandkeep attach {run}"))));
    for (word, client) in &mut clients {
        client.send(word);
        client.wait_for(&format!("got-{word}"));
    }
    clients
        .into_iter()
        .for_each(|(_, client)| _ = client.finish().says("got-one").says("got-two").exits(0));
}

fn with_nobody_attached_a_question_to_the_terminal_is_answered_once(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    let ask =
        r#"stty raw -echo; printf '\033[6n'; head -c 6 | tr -d '\033'; echo ' typed:'; head -c 2"#;
    let run = detach(w, "--terminal", ask);
    wait_for_output(w, &run, "[1;1R typed:");
    terminal.enter("sandkeep attach; echo ended=$?");
    terminal.wait_for("typed:");
    terminal.press("o k");
    terminal.wait_for("okended=0");
}

fn a_command_starts_in_the_directory_that_is_named(w: &mut World) {
    w.host("mkdir -p src/deep; touch src/deep/here");
    for flags in ["--cwd src/deep", "--fork try --cwd $PWD/src/deep"] {
        assert_eq!(w.try_run(flags, "ls; rm here").ok(), "here");
        assert_eq!(w.exists("src/deep/here"), flags.contains("fork"));
        w.host("touch src/deep/here");
    }
    w.try_run("--cwd absent", "true").exits(2).says("absent is not a directory");
}

fn it_keeps_none_of_its_callers_descriptors(w: &mut World) {
    let run = w.host("echo $(sandkeep run --detach -- sleep 600 3>&1 </dev/null)");
    w.host(&format!("sandkeep stop {run}"));
}

fn output_ends_although_the_run_prints_faster_than_it_is_read(w: &mut World) {
    let run = detach(w, "", "yes");
    wait_until("it has printed", || w.host("sandkeep output | head -1") == "y");
    w.host(&format!("sandkeep output | perl -e 'select undef, undef, undef, 0.001 while sysread STDIN, $_, 65536'; sandkeep stop {run}"));
}
