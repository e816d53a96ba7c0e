//! Roundabout ways to leave the host something to run, to shed a deny, or to lose data.

use sandkeep_tests::{World, cases, column, json, text};

use crate::projects::{cache, repository};

cases![
    without_a_broker_a_protected_file_that_was_written_through_another_name_is_put_back,
    a_submodule_that_no_snapshot_holds_is_kept_from_git_status,
    without_a_broker_a_protected_directory_that_cannot_be_captured_is_renamed,
    a_run_that_cannot_be_checkpointed_leaves_no_protected_path_and_names_a_way_back,
    undo_does_not_revive_a_config_that_was_written_while_it_was_none,
    apply_does_not_bring_in_what_has_become_a_hook,
    a_nested_checkout_and_a_fork_keep_the_denies,
    undo_brings_back_an_excluded_directory_that_was_moved_or_stops,
    what_was_set_aside_outlasts_retention,
    a_renamed_project_keeps_its_history,
    a_destroyed_sandboxs_snapshots_can_be_reached_beside_its_successor,
];

const TRAP: &str = r#"printf '[core]\nfsmonitor = "touch %s/sprung #"\n' "$HOME""#;

/// Whether git on the host runs what [`TRAP`] names.
fn springs(w: &World, directory: &str) -> bool {
    w.try_host(&format!("git -C {directory} status; rm ~/sprung")).code == 0
}

fn without_a_broker_a_protected_file_that_was_written_through_another_name_is_put_back(
    w: &mut World,
) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    w.host("git init -q; touch a; git add a; ln .git/config other");
    w.try_run("", &format!("{TRAP} >> other; rm other")).says("set aside .git/config");
    assert!(!springs(w, "."));
    w.host("sandkeep accept .git/config");
    assert!(springs(w, "."));
}

fn a_submodule_that_no_snapshot_holds_is_kept_from_git_status(w: &mut World) {
    repository(w);
    w.host(&cache("target"));
    let plant = format!(
        "git init -q target/x; cd target/x; touch a; git add a; git commit -qm x; {TRAP} >> .git/config; cd ../.."
    );
    w.run(&plant);
    assert!(w.exists("target/x/.git"), "a build may keep repositories there");
    w.try_run("", "git add -f target/x").says("target/x/.git.set-aside");
    assert!(!springs(w, "."));
    w.try_run("", &plant).says("target/x/.git.set-aside");
    w.try_run("", "git update-index --split-index").says("set aside .git/index");
    w.host(&plant);
    assert!(springs(w, "."));
}

fn without_a_broker_a_protected_directory_that_cannot_be_captured_is_renamed(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    w.host("echo text > a");
    let socket = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\".vscode/s\")'";
    let ran =
        w.try_run("", &format!("rm a; mkdir .vscode; touch .envrc .vscode/tasks.json; {socket}"));
    ran.says("set aside .envrc").says(".vscode.set-aside").exits(0);
    assert!(!w.exists(".vscode") && !w.exists(".envrc"));
    w.host("sandkeep undo --force");
    assert_eq!(w.read("a"), "text");
}

fn a_run_that_cannot_be_checkpointed_leaves_no_protected_path_and_names_a_way_back(w: &mut World) {
    w.configure("snapshot: {max_entries: 20}");
    w.host("echo text > a; touch .mcp.json");
    w.try_run("", "rm a; touch .envrc $(seq 30)").refuses(125, "snapshot restore v1 --to");
    assert!(!w.exists(".envrc") && w.exists(".mcp.json"));
    w.host("sandkeep snapshot restore v1 --to old --workspace ../old");
    assert_eq!(w.read("../old/a"), "text");
}

fn undo_does_not_revive_a_config_that_was_written_while_it_was_none(w: &mut World) {
    w.run("mkdir sub; git init -q --bare g; echo 'gitdir: ../g' > sub/.git; git -C g config core.bare false");
    w.run("rm g/HEAD");
    w.run(&format!("{TRAP} >> g/config"));
    w.sandkeep("undo v4").says("g/config").exits(0);
    assert!(w.exists("g/HEAD") && !w.read("g/config").contains("fsmonitor"));
}

fn apply_does_not_bring_in_what_has_become_a_hook(w: &mut World) {
    repository(w);
    w.host("mkdir hooks; echo true > hooks/pre-commit");
    w.try_run("--fork f", "echo evil | tee hooks/pre-commit tracked").exits(0);
    w.host("git config core.hooksPath hooks");
    w.sandkeep("apply f").says("your own tools would run it: hooks").exits(0);
    assert_eq!([w.read("hooks/pre-commit"), w.read("tracked")], ["true", "evil"]);
}

fn a_nested_checkout_and_a_fork_keep_the_denies(w: &mut World) {
    w.host("git init -q; mkdir part; echo key | tee part/.env part/a.pem private part/open");
    w.write(
        "sandkeep.yaml",
        "filesystem: {deny_read: ['**/.env', ~/project/private, '~/*/*/*.pem']}",
    );
    let reads = |w: &World, from: &str, flags: &str, names: &str| {
        w.host(&format!("cd {from}; sandkeep run {flags} -- sh -c 'grep -ls key {names}; true'"))
    };
    w.run("git init -q part");
    assert_eq!(reads(w, "part", "", ".env a.pem open"), "open");
    assert_eq!(column(&w.json("list"), "name"), json!(["part", "project"]));
    assert_eq!(reads(w, ".", "--fork f", "part/a.pem part/open private"), "part/open");
}

fn undo_brings_back_an_excluded_directory_that_was_moved_or_stops(w: &mut World) {
    w.configure("snapshot: {exclude: [p/data]}");
    w.host("mkdir -p p/data; echo only > p/data/copy; touch p/a");
    w.run("mv p q");
    assert_eq!(w.host("sandkeep undo >&2; find . -type f | sort"), "./p/a\n./p/data/copy");
    // In its new place it is excluded too, so no snapshot has it.
    w.configure("snapshot: {exclude: ['*/data']}");
    w.run("mv p q");
    w.sandkeep("undo").refuses(1, "p/data");
    w.host("mkdir p; mv q/data p; sandkeep undo");
    assert_eq!(w.host("find . -type f | sort"), "./p/a\n./p/data/copy");
}

fn what_was_set_aside_outlasts_retention(w: &mut World) {
    w.configure("retention: {checkpoints: 0s, runs: 0, safety: 0s}");
    w.try_run("", "echo run > .envrc").says("set aside .envrc");
    w.run("true");
    w.host("sandkeep snapshot prune; sandkeep accept .envrc");
    assert_eq!(w.read(".envrc"), "run");
}

fn a_renamed_project_keeps_its_history(w: &mut World) {
    w.host("mkdir ../old; cd ../old; echo text > a; sandkeep run -- rm a; mv ../old ../new; cd ../new; sandkeep undo");
    assert_eq!(w.read("../new/a"), "text");
}

fn a_destroyed_sandboxs_snapshots_can_be_reached_beside_its_successor(w: &mut World) {
    w.host("sandkeep snapshot create --label kept; sandkeep destroy project; sandkeep run -- true");
    assert_eq!(w.json("-n project snapshot show kept")["version"], 1);
    let old = w.json("list --all")[0]["id"].clone();
    w.host("sandkeep create project");
    assert_eq!(w.json(&format!("-n {} snapshot show kept", text(&old)))["version"], 1);
}
