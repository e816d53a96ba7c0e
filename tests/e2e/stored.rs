//! What any release has stored opens in every later one. `fixtures/make-state` wrote the archives.

use std::fs;

use sandkeep_tests::{Setup, Signal, World, cases, column, json, repository};

// The archives hold the embedded log.
cases![
    the_state_of_the_first_release_opens_lists_verifies_and_restores: EMBEDDED_ONLY,
    the_state_of_a_later_release_is_refused_untouched,
];

fn the_state_of_the_first_release_opens_lists_verifies_and_restores(w: &mut World) {
    if !w.has("xz") {
        return;
    }
    w.write("archive", fs::read(repository().join("tests/fixtures/state-0.1.tar.xz")).unwrap());
    w.host("tar -xpf archive -C $TOP");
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

fn the_state_of_a_later_release_is_refused_untouched(w: &mut World) {
    w.run("touch file");
    w.halt_services(Signal::TERM);
    w.write("../../state/format", "2\n");
    let before = w.tree("../../state");
    if w.setup == Setup::Nats {
        for service in ["snapshot", "runtime"] {
            w.spawn_service(service, "").finish().refuses(1, "format 2");
        }
    } else {
        w.try_run("", "rm file").refuses(125, "format 2");
        w.sandkeep("snapshot prune").refuses(1, "newer Sandkeep");
    }
    w.assert_tree("../../state", &before);
    w.write("../../state/format", "1\n");
    w.start_services();
    assert_eq!(w.json("undo")["files"], json!(["file"]));
}
