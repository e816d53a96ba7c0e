//! What a person reads after a run.

use sandkeep_tests::{World, cases, column, json};

cases![
    what_git_ignores_is_one_line_for_each_directory,
    a_run_cannot_hide_a_change_by_ignoring_it: EMBEDDED_ONLY,
    what_will_run_later_and_what_git_cannot_bring_back_come_first: EMBEDDED_ONLY,
    a_moved_file_is_not_taken_for_a_deleted_one: EMBEDDED_ONLY,
];

const COMMIT: &str = "git -c user.name=a -c user.email=a@a.test commit -qm first";

fn on_a_terminal(w: &World, arguments: &str) -> String {
    w.host(&format!("PAGER=cat NO_COLOR=1 script -qec 'sandkeep {arguments}' /dev/null </dev/null"))
        .replace('\r', "")
}

fn what_git_ignores_is_one_line_for_each_directory(w: &mut World) {
    w.write(".gitignore", "\u{feff}# Tools\r\n\r\nnode_modules/\r\n*.pyc\r\n");
    w.host("git init -q; mkdir -p src/__pycache__");
    let script = "mkdir -p node_modules/a; cd node_modules/a; seq 1500 | xargs touch; cd ../..
        touch src/__pycache__/a.pyc src/__pycache__/b.pyc; echo 1 > src/app.py";
    w.try_run("", script)
        .exits(0)
        .says("changed 1 file and 150")
        .says("(node_modules/, src/__pycache__/)");
    let log = w.sandkeep("log").ok();
    let files = Vec::from_iter(log.lines().filter(|line| line.starts_with("  A")));
    assert!(files.len() == 3 && files[0] == "  A src/app.py", "{log}");
    assert!(
        files[1].starts_with("  A node_modules/ (ignored: 150")
            && files[2] == "  A src/__pycache__/ (ignored: 2 added)",
        "{log}"
    );
    let diff = on_a_terminal(w, "diff");
    assert!(
        diff.lines().count() < 12
            && diff.contains("+1\n")
            && diff.contains("node_modules/ (ignored"),
        "{diff}"
    );

    let whole = [
        w.sandkeep("log --ignored").ok(),
        w.json("log").to_string(),
        w.sandkeep("diff").ok(),
        on_a_terminal(w, "diff --ignored"),
    ];
    assert!(whole.iter().all(|text| text.contains("node_modules/a/1499")));
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep ui");
    terminal.wait_for("2 Files 3");
}

fn a_run_cannot_hide_a_change_by_ignoring_it(w: &mut World) {
    w.host(&format!(
        "git init -q; mkdir out; echo 1 > out/tracked; git add .; {COMMIT}; echo out/ > .gitignore"
    ));
    w.run("echo 2 > out/tracked; touch out/new out/forced out/other; git add -f out/forced; mkdir hidden; touch hidden/a; echo '*' | tee hidden/.gitignore >> .git/info/exclude");
    w.sandkeep("log")
        .says("  M out/tracked\n")
        .says("  A out/forced\n")
        .says("  A hidden/a\n")
        .says("(ignored");
}

fn what_will_run_later_and_what_git_cannot_bring_back_come_first(w: &mut World) {
    w.host(&format!("git init -q; echo '{{}}' > package.json; echo 1 | tee saved edited; git add .; {COMMIT}; echo 2 | tee edited draft; mkdir data dist; touch data/a data/b dist/a; ls -d d*/ > .gitignore"));
    let script = r#"rm -r saved edited draft data dist; echo '{"scripts": {"postinstall": "x"}}' > package.json
        mkdir -p .github/workflows; touch .github/workflows/ci.yml Makefile Cargo.lock tool plain; chmod +x tool"#;
    let lines = [
        "deleted, and not in git: data, draft, edited",
        "package scripts: package.json",
        "build scripts: Makefile",
        "CI workflows: .github/workflows/ci.yml",
        "new executables: tool",
        "dependencies: Cargo.lock",
    ];
    let summary = w.try_run("", script).stderr;
    assert!(
        summary
            .starts_with(&lines.map(|line| format!("sandkeep: worth a look, {line}\n")).concat()),
        "{summary}"
    );
    let stat = w.sandkeep("diff --stat").stdout;
    assert!(stat.starts_with(&lines.map(|line| format!(" ! {line}\n")).concat()), "{stat}");
    assert_eq!(column(&w.json("diff")["concerns"], "concern")[0], json!("deleted_unsaved"));
}

fn a_moved_file_is_not_taken_for_a_deleted_one(w: &mut World) {
    w.host("git init -q; echo data/ > .gitignore; mkdir data notes; echo a > data/a; cd notes; touch empty blank; for n in $(seq 10 22); do echo $n > $n; done");
    let script =
        "mv data renamed; mv notes archive; rm archive/blank; touch other; echo 1 >> archive/10";
    w.try_run("", script).says("deleted, and not in git: notes/10, notes/blank\n");
    w.try_run("", "rm archive/[12]*").says("archive/19 and 3 more\n");
    w.host("mkdir many; cd many; seq 1200 | xargs touch");
    w.try_run("", "rm -r many").says(" and at least 990 more\n");
}
