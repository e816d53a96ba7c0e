//! `init`.

use sandkeep_tests::{World, cases, json};

cases![
    it_proposes_from_lock_files_and_changes_nothing_unasked,
    with_yes_it_adds_what_is_missing,
    on_a_terminal_it_asks: EMBEDDED_ONLY,
    with_no_lock_file_it_says_so: EMBEDDED_ONLY,
];

fn presets(w: &World) -> String {
    w.host("grep presets: sandkeep.yaml")
}

fn it_proposes_from_lock_files_and_changes_nothing_unasked(w: &mut World) {
    w.host(
        "mkdir -p .git apps/web/deep node_modules/x .cache ../elsewhere; ln -s ../elsewhere link
        touch Cargo.lock apps/web/yarn.lock apps/package-lock.json
        touch apps/web/deep/go.sum node_modules/x/uv.lock .cache/pom.xml link/Gemfile.lock",
    );
    let found = w.try_host("cd apps; sandkeep init --json").exits(0).json();
    let npm = ["apps/package-lock.json", "apps/web/yarn.lock"];
    let expected = json!([
        { "name": "cargo", "files": ["Cargo.lock"], "in_policy": false },
        { "name": "npm", "files": npm, "in_policy": false },
    ]);
    assert_eq!((&found["presets"], &found["changed"]), (&expected, &json!(false)));
    let piped = w.try_host("echo y | sandkeep init");
    assert!(!piped.exits(0).says("init --yes").stderr.contains("[y/N]"));
    assert_eq!(w.json("list"), json!([]));
}

fn with_yes_it_adds_what_is_missing(w: &mut World) {
    w.host("touch Cargo.lock go.sum pom.xml bun.lock uv.lock Gemfile.lock");
    w.sandkeep("policy add --user go").exits(0);

    w.sandkeep("init --yes").exits(0).says("Added cargo, maven, npm, pypi, rubygems to");
    assert_eq!(presets(w), "presets: [cargo, maven, npm, pypi, rubygems]");
    w.sandkeep("policy check https://pypi.org/simple/a/").exits(0);
    assert_eq!(w.json("init --yes")["changed"], false);
    w.write("sandkeep.yaml", "presets: [github-write]\n");
    w.sandkeep("init --yes").refuses(1, "grants that you have not trusted");
}

fn on_a_terminal_it_asks(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    w.host("touch Cargo.lock");
    terminal.enter("sandkeep init");
    terminal.wait_for("add cargo? [y/N]");
    terminal.press("Enter");
    terminal.wait_for("Nothing was changed");
    assert_eq!(w.json("list"), json!([]));

    w.host("touch go.sum");
    terminal.enter("sandkeep init");
    terminal.wait_for("add cargo, go? [y/N]");
    terminal.enter("y");
    terminal.wait_for("Added cargo, go");
    assert_eq!(presets(w), "presets: [cargo, go]");
}

fn with_no_lock_file_it_says_so(w: &mut World) {
    w.sandkeep("init --yes").exits(0).says("no lock file").says("policy list --available");
    assert_eq!(w.json("list"), json!([]));
}
