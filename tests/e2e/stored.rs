//! What any release has stored opens in every later one. `fixtures/make-state` wrote the archives.

use std::fs;

use sandkeep_tests::{Setup, Signal, World, cases, column, json, missing, repository};

// The archives hold the embedded log.
cases![
    the_state_of_the_first_release_opens_lists_verifies_and_restores: EMBEDDED_ONLY,
    a_run_of_the_first_release_is_undone_once_its_files_are_agreed_to: EMBEDDED_ONLY,
    a_kill_at_any_point_of_its_migration_loses_nothing: EMBEDDED_ONLY,
    the_state_of_a_later_release_is_refused_untouched,
];

/// False if it cannot be unpacked here.
fn unpack_first_release(w: &World) -> bool {
    if !w.has("xz") {
        return false;
    }
    w.write("archive", fs::read(repository().join("tests/fixtures/state-0.1.tar.xz")).unwrap());
    w.host("tar -xpf archive -C $TOP");
    true
}

fn the_state_of_the_first_release_opens_lists_verifies_and_restores(w: &mut World) {
    if !unpack_first_release(w) {
        return;
    }
    assert_eq!(column(&w.json("list --all"), "name"), json!(["fork", "project"]));
    let log = w.json("-n project log");
    assert_eq!(log[1]["set_aside"], json!([".envrc"]));
    w.sandkeep(&format!("-n project diff --step v{} -- new", log[1]["version"]))
        .exits(0)
        .says("+new");
    assert!(w.events("--all").iter().any(|event| event["type"] == "snapshot.restored"));
    w.host("sandkeep snapshot verify");
    for label in ["first", "second"] {
        let stored = w.json(&format!("-n project snapshot show {label}"));
        w.host(&format!(
            "sandkeep -n project snapshot restore {label} --to {label} --workspace {label}"
        ));
        w.assert_tree(label, &w.tree(&format!("../../expected/{label}")));
        let restored = w.json(&format!("-n {label} snapshot create"));
        assert_eq!(restored["policy_digest"], stored["policy_digest"]);
        w.try_run(&format!("-n {label}"), "test -e src/lines").exits(0);
    }
}

fn a_run_of_the_first_release_is_undone_once_its_files_are_agreed_to(w: &mut World) {
    if !unpack_first_release(w) {
        return;
    }
    // Its workspace was under /tmp, so this world gets a /tmp of its own.
    w.host(r#"for d in $TOP ${PATH%%:*}; do mkdir -p "$TOP/root$d"; done; mkdir -p $TOP/root/tmp"#);
    w.mount(
        "--bind $TOP $TOP/root$TOP; mount --bind ${PATH%%:*} $TOP/root${PATH%%:*}
        mount --rbind $TOP/root/tmp /tmp",
    );
    let listing = || w.host("cd /tmp/sandkeep-fixture/project; echo large* many* new* forked*");
    w.host("sandkeep -n project snapshot restore second");
    assert_eq!(w.json("-n project undo")["files"], json!(["forked"]));
    assert_eq!(w.json("-n project undo --dry-run")["writer_unknown"], true);
    w.sandkeep("-n project undo").refuses(1, "cannot be told from yours").says("large");
    w.host("cd /tmp/sandkeep-fixture/project; sandkeep undo -- new");
    assert_eq!(listing(), "large* many* new* forked*");
    if let Some(terminal) = w.terminal() {
        for (answer, status) in [("n", 1), ("y", 0)] {
            terminal.enter(&format!("clear; sandkeep -n project undo; echo {answer}=$?"));
            terminal.wait_for("Revert them all? [y/N]");
            terminal.enter(answer);
            terminal.wait_for(&format!("{answer}={status}"));
            terminal.enter("clear; echo is-$((1))");
            terminal.wait_for("is-1");
        }
        assert_eq!(listing(), "large many new* forked*");
        w.host("sandkeep -n project redo");
    }
    w.host("sandkeep -n project undo --force");
    assert_eq!(listing(), "large many new* forked*");
}

fn a_kill_at_any_point_of_its_migration_loses_nothing(w: &mut World) {
    w.set("SANDKEEP_FAULTS", "$TOP/faults");
    for point in (1..).step_by(sandkeep_tests::effort(3, 1)) {
        w.halt_services(Signal::TERM);
        w.host("chmod -R u+rwx $TOP; rm -rf $TOP/state/* $TOP/expected ./*");
        if !unpack_first_release(w) {
            return;
        }
        w.write("../../faults", format!("{point} kill\n"));
        let _ = w.sandkeep("-n project snapshot list");
        let passed = w.read("../../faults").lines().count() - 1;
        w.host("rm $TOP/faults");
        if passed == 0 {
            return missing("a debug build, for its fault points");
        }
        let listed = w.json("-n project snapshot list");
        // The copy of the log that the migration made is whole: all comes back from it.
        w.halt_services(Signal::TERM);
        w.host("rm $TOP/state/daemon/events.redb");
        assert_eq!(w.json("-n project snapshot list"), listed, "{point}");
        w.host("sandkeep snapshot verify; sandkeep -n project snapshot restore first --to first --workspace first");
        w.assert_tree("first", &w.tree("../../expected/first"));
        assert_eq!(w.read("../../state/format"), "2");
        if passed < point {
            return assert!(point > 2, "the migration has no fault points");
        }
    }
}

fn the_state_of_a_later_release_is_refused_untouched(w: &mut World) {
    w.run("touch file");
    w.halt_services(Signal::TERM);
    w.write("../../state/format", "3\n");
    let before = w.tree("../../state");
    if w.setup == Setup::Nats {
        for service in ["snapshot", "runtime"] {
            w.spawn_service(service, "").finish().refuses(1, "format 3");
        }
    } else {
        w.try_run("", "rm file").refuses(125, "format 3");
        w.sandkeep("snapshot prune").refuses(1, "newer Sandkeep");
    }
    w.assert_tree("../../state", &before);
    w.write("../../state/format", "2\n");
    w.start_services();
    assert_eq!(w.json("undo")["files"], json!(["file"]));
}
