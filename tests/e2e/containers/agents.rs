//! Agents, taken from the host into an image that lacks them.

use sandkeep_testkit::Image::{Busybox, Glibc};
use sandkeep_tests::{Value, World, cases, column, json};

use super::create;
use crate::agents::transcripts::gemini;
use crate::agents::{Cli, absolute, model_and_clis};

cases![
    claude_changes_the_root_filesystem_and_undo_takes_it_back: AS_ROOT_TOO,
    the_hooks_of_codex_and_gemini_judge_each_call_too: EMBEDDED_ONLY,
    a_rewind_asks_first_since_the_writer_is_unknown: EMBEDDED_ONLY,
    turns_that_changed_the_container_are_not_rewound_in_a_fork: EMBEDDED_ONLY,
    what_changed_between_calls_is_unclaimed_and_outlasts_an_undo: EMBEDDED_ONLY,
];

fn steps_of_calls(w: &World) -> Value {
    let log = w.json("log");
    log.as_array().unwrap().iter().filter(|step| step["tool"].is_string()).cloned().collect()
}

fn claude_changes_the_root_filesystem_and_undo_takes_it_back(w: &mut World) {
    let (cli, Some(model)) = (Cli::Claude, model_and_clis(w)) else { return };
    if !create(w, Glibc) {
        return;
    }
    let turns = vec![
        cli.shell("echo 1 > /etc/first"),
        cli.write(&absolute(w, "note"), "written inside"),
        cli.shell("echo 2 > /etc/second; rm /bin/vi"),
        cli.shell("env | grep API_KEY; grep /.sandkeep/agent /proc/mounts"),
    ];
    cli.play(w, &model, "", turns).exits(0);
    let seen = &model.results(cli.provider())[3];
    assert!(seen.contains("placeholder") && !seen.contains(&cli.key()), "{seen}");
    assert!(seen.contains(" ro,") && !seen.contains(" rw,"), "{seen}");
    let asked = model.asked(cli.provider());
    assert!(asked[0].headers.values().any(|value| value.ends_with(&cli.key())), "{asked:?}");

    let steps = steps_of_calls(w);
    assert_eq!([0, 1, 2].map(|at| &steps[at]["files"]), [&json!([]), &json!(["note"]), &json!([])]);
    assert_eq!([0, 2].map(|at| &steps[at]["container"]), [&json!(["/"]); 2]);
    let present = || w.run("ls /bin/vi /etc/first /etc/second note 2>/dev/null | xargs");
    assert_eq!(present(), "/etc/first /etc/second note");
    w.host("sandkeep undo --force");
    assert_eq!(present(), "/bin/vi");
}

fn the_hooks_of_codex_and_gemini_judge_each_call_too(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.write("sandkeep.yaml", "tools: {deny: [{command: rm, reason: Keep everything}]}");
    if !create(w, Glibc) {
        return;
    }
    for (cli, name) in [(Cli::Codex, "one"), (Cli::Gemini, "two")] {
        let turns = ["touch", "rm"].map(|program| cli.shell(&format!("{program} {name}")));
        cli.play(w, &model, "", turns.into()).exits(0);
        assert!(model.results(cli.provider())[1].contains("Keep everything") && w.exists(name));
        assert!(column(&steps_of_calls(w), "files").as_array().unwrap().contains(&json!([name])));
    }
}

fn a_rewind_asks_first_since_the_writer_is_unknown(w: &mut World) {
    gemini(w, "");
    let (true, Some(terminal)) = (create(w, Busybox), w.terminal()) else { return };
    w.host("sandkeep run -- gemini");
    w.sandkeep("rewind").refuses(1, "cannot be told from yours").says("--force");
    assert_eq!(w.host("ls"), "apples\nbread");
    terminal.enter("sandkeep rewind; echo ended=$?");
    terminal.wait_for("Rewind? [y/N]");
    terminal.enter("y");
    terminal.wait_for("ended=0");
    assert_eq!(w.host("ls"), "apples");
}

fn turns_that_changed_the_container_are_not_rewound_in_a_fork(w: &mut World) {
    gemini(w, r#"tell BeforeTool "$call"; touch /etc/new; tell AfterTool "$call""#);
    if !create(w, Busybox) {
        return;
    }
    w.host("sandkeep run -- gemini");
    w.sandkeep("rewind --force --fork other").refuses(1, "those turns changed the container");
    assert_eq!(column(&w.json("list"), "name"), json!(["box"]));
    w.host("sandkeep rewind --force");
    assert_eq!(w.run("ls; test ! -e /etc/new"), "apples");
}

fn what_changed_between_calls_is_unclaimed_and_outlasts_an_undo(w: &mut World) {
    gemini(w, r#"touch job .envrc; tell BeforeTool "$call"; tell AfterTool "$call""#);
    let (true, Some(terminal)) = (create(w, Busybox), w.terminal()) else { return };
    w.sandkeep("run -- gemini").exits(0).says(".envrc");
    terminal.enter("sandkeep ui");
    terminal.wait_for("(unclaimed)");
    terminal.press("q");
    assert_eq!(w.json("log").as_array().unwrap().last().unwrap()["set_aside"], json!([".envrc"]));
    w.host("sandkeep undo --force");
    assert_eq!(w.host("ls -A"), "job");
}
