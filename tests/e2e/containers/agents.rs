//! The real agent CLIs, taken from the host into an image that lacks them.

use sandkeep_testkit::Image::Glibc;
use sandkeep_tests::{Value, World, cases, column, json};

use super::create;
use crate::agents::{Cli, absolute, model_and_clis};

cases![
    claude_changes_the_root_filesystem_and_undo_takes_it_back: AS_ROOT_TOO,
    the_hooks_of_codex_and_gemini_judge_each_call_too: EMBEDDED_ONLY,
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
