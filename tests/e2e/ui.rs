//! `sandkeep ui` on a real terminal.

use sandkeep_tests::{Terminal, World, cases, column, is_running, json, quote, wait_until};

use crate::calls::{after, bash, before, prompt};
use crate::web::{PINS, Web};

cases![
    a_file_and_then_a_step_are_undone_after_a_preview_and_redone,
    steps_come_as_they_happen_with_only_their_own_writes,
    an_undo_that_is_no_longer_as_previewed_is_shown_again_and_a_conflict_stops_it: EMBEDDED_ONLY,
    a_denial_is_allowed_for_the_live_run_and_for_good,
    a_call_is_allowed_and_another_denied,
    a_huge_diff_is_loaded_as_it_is_read_and_cut_with_a_note: EMBEDDED_ONLY,
    every_ending_restores_the_terminal: EMBEDDED_ONLY,
    it_ends_with_its_terminal_even_if_no_signal_comes: EMBEDDED_ONLY,
    it_survives_resizes_and_has_colour_unless_declined: EMBEDDED_ONLY,
    without_a_terminal_it_says_so: EMBEDDED_ONLY, runs_and_forks_are_listed_attached_to_and_opened,
    a_turn_is_undone_as_one_after_a_preview_that_counts_its_files: EMBEDDED_ONLY,
    a_key_that_cannot_undo_says_what_to_choose: EMBEDDED_ONLY,
    a_repository_is_one_row: EMBEDDED_ONLY,
];

/// Writes its pid to `../pid`.
const WITH_PID: &str = "sh -c 'echo $$ > ../pid; exec sandkeep ui'";

fn open(w: &World) -> Option<Terminal<'_>> {
    let terminal = w.terminal()?;
    terminal.resize(80, 24);
    terminal.enter("sandkeep ui");
    terminal.wait_for("1 Steps");
    Some(terminal)
}

fn confirm(terminal: &Terminal, question: &str) {
    terminal.wait_for(question);
    terminal.wait_for("y do it");
    terminal.press("y");
}

fn a_file_and_then_a_step_are_undone_after_a_preview_and_redone(w: &mut World) {
    w.host("echo old | tee a > b");
    let original = w.tree(".");
    w.run(r"printf 'new\033[2J\n' | tee a > b");
    let Some(terminal) = open(w) else { return };
    terminal.wait_for(r"+new\u{1b}[2J");
    terminal.press("2 j u");
    terminal.wait_for("y do it");
    terminal.press("n");
    terminal.wait_for("u undo file");
    assert_ne!(w.read("b"), "old");

    terminal.press("u");
    confirm(&terminal, "Undo v2 in b?");
    terminal.wait_for("v2 (partly undone)");
    assert!(w.read("a") != "old" && w.read("b") == "old");
    terminal.wait_for("changed 1 file");
    terminal.press("1 u");
    confirm(&terminal, "Undo v2?");
    terminal.wait_for("Undo v2: changed 1 file");
    w.assert_tree(".", &original);

    terminal.press("r");
    confirm(&terminal, "Redo?");
    terminal.wait_for("Redo: changed 1 file");
    assert!(w.read("a") != "old" && w.read("b") == "old");
}

fn steps_come_as_they_happen_with_only_their_own_writes(w: &mut World) {
    let Some(terminal) = open(w) else { return };
    terminal.wait_for("No step yet");
    let write = before(2, "Write", "file_path", "b") + "touch b\n" + &after(2);
    let first = bash(1, "touch a") + &write + &before(3, "Bash", "command", "open");
    let open = "echo is-waiting; read -r _; echo no event tells of this > late; read -r _ || :";
    let mut run = w.start_run("", &format!("{first}sh -c '{open}'"), &(after(3) + "touch job"));
    terminal.wait_for(">now Bash open");
    w.write("meanwhile", "mine");
    run.send("");
    terminal.wait_for("+no event tells of this");
    assert!(!terminal.screen().contains("meanwhile"));
    run.finish().exits(0);
    terminal.wait_for(">v5 sh");
    terminal.wait_for("A job");
    terminal.wait_for("Steps 1/4");
    assert_eq!(w.json("log").as_array().unwrap().len(), 4);
    terminal.press("u");
    confirm(&terminal, "D job");
    terminal.wait_for("changed 1 file");
    assert_eq!(w.host("ls"), "a\nb\nlate\nmeanwhile");
}

fn an_undo_that_is_no_longer_as_previewed_is_shown_again_and_a_conflict_stops_it(w: &mut World) {
    w.host("seq 20 > lines");
    w.run("sed -i 1s/1/run/ lines");
    let Some(terminal) = open(w) else { return };
    terminal.wait_for("+run");
    terminal.press("u");
    terminal.wait_for("y do it");
    w.host("echo mine >> lines");
    terminal.press("y");
    terminal.wait_for("Nothing was done");
    w.host("sed -i s/run/edited/ lines");
    let edited = w.tree(".");
    confirm(&terminal, "Undo v2?");
    terminal.wait_for("conflicts in lines");
    w.assert_tree(".", &edited);
}

fn a_denial_is_allowed_for_the_live_run_and_for_good(w: &mut World) {
    let web = Web::start(w);
    let (true, Some(terminal)) = (w.has("curl"), open(w)) else { return };
    let run = w.start_run(PINS, &web.probe(), &web.probe());
    terminal.wait_for("Denied 3");
    terminal.press("3 k");
    terminal.wait_for("any traffic to b.test");
    terminal.wait_for("a allow  ");
    assert_eq!(web.connections(), 0);
    terminal.press("a");
    terminal.wait_for("Allowed b.test");
    terminal.wait_for(">allowed: b.test");
    assert_eq!(run.finish().ok(), "\nis-waiting\nb ");
    let layers = json!([web.fill("allow-b.test-PORT"), "base"]);
    assert_eq!(column(&w.json("policy list"), "name"), layers);
}

fn a_call_is_allowed_and_another_denied(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: git push, reason: Pushes are public}]}");
    let Some(terminal) = open(w) else { return };
    let script = quote(&before(1, "Bash", "command", "make && git push"));
    for (key, reply) in [("a", ""), ("d", "the user refused")] {
        terminal.press("1");
        let run = w.spawn(&format!("sandkeep run -- sh -ec {script}"));
        terminal.wait_for("1 call to approve");
        terminal.press("4");
        terminal.wait_for("runs git push");
        terminal.wait_for("a allow  d deny");
        terminal.press(key);
        let said = run.finish().ok();
        assert!(said.contains(reply) && said.is_empty() == reply.is_empty(), "{said}");
        terminal.wait_for("Approvals 0");
    }
    terminal.wait_for("Denied 1");
}

fn a_huge_diff_is_loaded_as_it_is_read_and_cut_with_a_note(w: &mut World) {
    w.run("seq 30000 > a; truncate -s 9M b; seq -f f%04g 1500 | xargs touch");
    let Some(terminal) = open(w) else { return };
    terminal.wait_for("Files 1000+");
    terminal.wait_for("+10");
    terminal.press("2 Enter End");
    terminal.wait_for("has 10001 more lines");
    terminal.press("2 j");
    terminal.wait_for("not shown: it is over 8 MiB");
    terminal.press("End");
    terminal.wait_for("Files 1000/1502");
    terminal.press("End");
    terminal.wait_for("│A f1500");
}

fn every_ending_restores_the_terminal(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("stty -g > ../modes");
    let kill = |signal: &str| drop(w.host(&format!("kill -{signal} $(cat ../pid)")));
    let endings: [(&dyn Fn(), u8); 6] = [
        (&|| terminal.press("q"), 0),
        (&|| terminal.press("C-c"), 0),
        (&|| kill("TERM"), 143),
        (&|| kill("HUP"), 129),
        (&|| kill("INT"), 130),
        (&|| drop(w.host("sandkeep destroy project")), 1),
    ];
    for (number, (end, status)) in endings.into_iter().enumerate() {
        let check = "$? $(stty -g | cmp - ../modes; echo $?)";
        terminal.enter(&format!("{WITH_PID}; echo ending {number}: {check}"));
        terminal.wait_for("No step yet");
        assert_eq!(terminal.show("#{alternate_on} #{cursor_flag}"), "1 0");
        end();
        terminal.wait_for(&format!("ending {number}: {status} 0"));
        assert_eq!(terminal.show("#{alternate_on} #{cursor_flag}"), "0 1");
    }
    terminal.wait_for("the sandbox was destroyed");
}

fn it_ends_with_its_terminal_even_if_no_signal_comes(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    terminal.enter(&format!("setsid --fork --wait {WITH_PID}"));
    terminal.wait_for("No step yet");
    let pid = w.read("../pid").parse().unwrap();
    assert!(is_running(pid));
    drop(terminal);
    wait_until("it has ended", || !is_running(pid));
}

fn it_survives_resizes_and_has_colour_unless_declined(w: &mut World) {
    w.run("echo text > file");
    let Some(terminal) = open(w) else { return };
    terminal.resize(20, 4);
    terminal.wait_for("Too small");
    terminal.resize(1, 1);
    terminal.resize(150, 50);
    terminal.wait_for("+text");
    assert!(terminal.painted().replace("\x1b[49m", "").contains("\x1b[38;5;2m+text"));
    terminal.press("q");
    terminal.wait_for("host>");
    terminal.enter("NO_COLOR=1 sandkeep ui");
    terminal.wait_for("+text");
    assert!(!terminal.painted().contains("38;5;"));
}

fn without_a_terminal_it_says_so(w: &mut World) {
    w.sandkeep("ui").refuses(2, "needs a terminal");
    assert_eq!(w.json("list"), json!([]));
}

fn runs_and_forks_are_listed_attached_to_and_opened(w: &mut World) {
    w.host("sandkeep run --fork try -- touch tried; mkdir ../other; sandkeep create other --workspace ../other");
    w.write("../other/sandkeep.yaml", "tools: {ask: [{command: git push}]}");
    w.host("sandkeep run --detach --terminal -- sh -c 'echo ready-$((1+1)); read -r a; touch $a; exec sleep 600'");
    let _asking = w.spawn(&format!(
        "exec sandkeep -n other run -- sh -ec {}",
        quote(&before(1, "Bash", "command", "git push"))
    ));
    let Some(terminal) = open(w) else { return };
    terminal.press("p");
    terminal.wait_for("1 call to approve");
    let screen = terminal.screen();
    let rows = screen
        .lines()
        .skip(1)
        .take(3)
        .map(|row| Vec::from_iter(row.split_whitespace().take(3)).join(" "));
    assert_eq!(Vec::from_iter(rows), [">project detached sh", "try (fork) ended;", "other 1 call"]);

    terminal.press("Enter");
    terminal.wait_for("ready-2");
    terminal.enter("typed");
    wait_until("the run has got the keys", || w.exists("typed"));
    terminal.press("'C-\\'");
    terminal.wait_for("Runs and forks");
    w.host("sandkeep run --detach -- sleep 601");
    terminal.wait_for("sleep 601");
    terminal.press("j Enter");
    terminal.wait_for("has no terminal");
    terminal.press("'C-\\'");
    wait_until("the list is back", || !terminal.screen().contains("has no terminal"));
    terminal.press("j Enter");
    terminal.wait_for("sandbox try");
    terminal.wait_for("A tried");
    w.host("sandkeep destroy --force project");
}

fn a_turn_is_undone_as_one_after_a_preview_that_counts_its_files(w: &mut World) {
    let calls = [bash(2, "seq 11 | xargs touch"), bash(3, "touch last")].concat();
    w.run(&[prompt("one"), bash(1, "touch kept"), prompt("two"), calls].concat());
    let Some(terminal) = open(w) else { return };
    terminal.resize(100, 50);
    terminal.wait_for("A last");
    terminal.press("t");
    terminal.wait_for("and more: 12 files in all");
    confirm(&terminal, "Undo turn 2?");
    terminal.wait_for("Undo turn 2: changed 12 files");
    assert_eq!(w.host("ls"), "kept");
}

fn a_key_that_cannot_undo_says_what_to_choose(w: &mut World) {
    w.host("git init -q; echo out > .gitignore; echo old > file");
    w.run("echo run > file; mkdir out; touch out/a out/b .envrc");
    w.host("echo mine > file");
    let before = w.tree(".");
    let Some(terminal) = open(w) else { return };
    terminal.resize(150, 40);
    terminal.wait_for("set aside: .envrc");
    terminal.wait_for("out/ (ignored");
    for (keys, advice) in [
        ("t", "Choose a step that follows a prompt"),
        ("3 u", "Choose a step or a file first"),
        ("2 End u", "That row stands for ignored files"),
        ("1 u", "`u` in Files undoes another file"),
    ] {
        terminal.press(keys);
        terminal.wait_for(advice);
    }
    w.assert_tree(".", &before);
}

fn a_repository_is_one_row(w: &mut World) {
    w.host("git init -q");
    w.run(&bash(1, "git commit -q --allow-empty -m First"));
    let Some(terminal) = open(w) else { return };
    terminal.wait_for("Files 1");
    terminal.wait_for("git's own files are not shown");
}
