//! What snapshots leave out is named, and is not destroyed unless it is a cache.

use sandkeep_tests::{Setup, World, cases, column, json, text};

use crate::projects::cache;

cases![
    a_virtual_environment_is_covered_whatever_its_tag_says,
    a_run_that_wrote_only_to_a_cache_is_shown_and_stops_a_plain_undo,
    another_users_closed_directory_is_named_and_the_rest_works: EMBEDDED_ONLY,
    nothing_of_a_very_deep_tree_is_lost: EMBEDDED_ONLY,
    a_protected_file_that_a_later_run_wrote_too_can_still_be_accepted: EMBEDDED_ONLY,
];

fn a_virtual_environment_is_covered_whatever_its_tag_says(w: &mut World) {
    w.run(&format!(
        "{}; touch .venv/pyvenv.cfg; mkdir .venv/bin; echo old > .venv/bin/activate",
        cache(".venv")
    ));
    let before = w.tree(".");
    for script in ["echo run >> .venv/bin/activate", "rm -rf .venv"] {
        w.try_run("", script).says("changed");
        w.sandkeep("diff").says(".venv/bin/activate");
        w.host("sandkeep undo");
        w.assert_tree(".", &before);
    }
    assert_eq!(w.host("sandkeep undo >&2; ls -A"), "");
}

fn a_run_that_wrote_only_to_a_cache_is_shown_and_stops_a_plain_undo(w: &mut World) {
    let older = w.try_run("--json", "touch source").json()["run"].clone();
    for script in [&*cache("target"), "echo built > target/output", "echo again > target/output"] {
        w.run(script);
        w.sandkeep("undo").refuses(1, "wrote only to target");
    }
    w.sandkeep("log").says("~ target");
    assert_eq!(
        column(&w.json("log"), "not_covered"),
        json!([[], ["target"], ["target"], ["target"]])
    );
    w.host(&format!("test -e source; sandkeep undo --run {older}; test ! -e source"));
    w.run("touch source target/more");
    assert_eq!(w.json("undo")["not_covered"], json!(["target"]));
    assert_eq!(w.json("log")[4]["undone"], "yes");
}

fn another_users_closed_directory_is_named_and_the_rest_works(w: &mut World) {
    if !rustix::process::geteuid().is_root() || w.setup == Setup::Root {
        return sandkeep_testkit::missing("root, to make another user's files");
    }
    let mut as_root = std::process::Command::new("sh");
    let script = "mkdir -m 700 data; echo only | tee data/file secret; chmod 600 secret";
    assert!(
        as_root.args(["-ec", script]).current_dir(w.path(".")).output().unwrap().status.success()
    );
    w.try_run("", "touch new; ! rm -f secret; ! mv new secret").exits(0);
    w.sandkeep("status").says("data (another user's").says("secret (another user's");
    w.host("sandkeep undo; sandkeep snapshot create; touch later; sandkeep snapshot restore");
    assert_eq!(
        [w.host("ls"), w.read("data/file"), w.read("secret")],
        ["data\nsecret", "only", "only"]
    );
}

fn nothing_of_a_very_deep_tree_is_lost(w: &mut World) {
    let make = "for n in $(seq 300); do mkdir d; cd d; echo $n > f; done";
    w.host(make);
    let before = w.tree(".");
    w.try_run("", "rm -rf d").says("not permitted").exits(1);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
    // Its own it can delete.
    w.run(&format!("mkdir own; (cd own; {make}); rm -rf own"));
}

fn a_protected_file_that_a_later_run_wrote_too_can_still_be_accepted(w: &mut World) {
    w.run("touch source");
    let first = w.try_run("--json", "echo first > .envrc").json()["run"].clone();
    w.try_run("", "echo second > .envrc").says(&format!("accept --run {} .envrc", text(&first)));
    w.sandkeep("undo").refuses(1, "wrote only to .envrc");
    assert_eq!(
        w.host(&format!("sandkeep accept --run {first} .envrc >&2; cat .envrc; ls")),
        "first\nsource"
    );
    assert_eq!(w.host("sandkeep accept --force .envrc >&2; cat .envrc"), "second");
}
