//! Which sandbox a command acts on, and the life of sandboxes and of the daemon.

use sandkeep_tests::{World, cases, column, is_running, json, wait_until};

use crate::projects::{self, noise, store_kibibytes};

cases![
    the_first_run_makes_a_sandbox_for_the_top_of_the_checkout,
    a_nested_checkout_and_a_namesake_get_their_own,
    a_named_sandbox_is_reached_from_anywhere,
    several_first_runs_at_once_share_one_sandbox,
    destroy_keeps_the_workspace_and_the_snapshots_until_purged,
    a_sandbox_with_a_live_run_is_not_destroyed,
    rebuild_keeps_the_workspace_and_the_home_and_resets_the_caches,
    status_says_what_is_enforced_and_what_is_not_covered,
    the_state_is_private_to_its_user,
    the_daemon_starts_on_first_use_and_stops_when_asked: EMBEDDED_ONLY,
    the_daemon_exits_when_idle_but_not_under_a_run: EMBEDDED_ONLY,
    with_no_variable_the_state_is_in_the_home_and_hidden: EMBEDDED_ONLY,
    a_state_directory_may_have_a_long_path: EMBEDDED_ONLY,
    a_workspace_that_was_deleted_whole_comes_back_by_a_restore,
];

fn the_first_run_makes_a_sandbox_for_the_top_of_the_checkout(w: &mut World) {
    projects::repository(w);
    assert_eq!(w.host("cd src; sandkeep run -- pwd"), w.host("cd src; pwd"));
    let list = w.json("list");
    assert_eq!(column(&list, "workspace"), json!([w.host("pwd")]));
    let fields = ["name", "backend", "strategy", "node"].map(|field| &list[0][field]);
    assert_eq!(fields, ["project", "native", "snapshot", "test"]);
}

fn a_nested_checkout_and_a_namesake_get_their_own(w: &mut World) {
    w.host("mkdir plain; git init -q sub/project; sandkeep run -- true");
    w.host("cd plain; sandkeep run -- true; cd ../sub/project; sandkeep run -- true");
    assert_eq!(column(&w.json("list"), "name"), json!(["project", "project-2"]));
}

fn a_named_sandbox_is_reached_from_anywhere(w: &mut World) {
    w.host("mkdir ../api");
    assert_eq!(w.json("create api --workspace ../api")["name"], "api");
    w.host("sandkeep -n api run -- touch a; sandkeep run --name api -- touch b");
    assert_eq!(w.host("ls; ls ../api; sandkeep undo -n api >&2; ls ../api"), "a\nb\na");
    w.sandkeep("create api").refuses(1, "api");
    w.sandkeep("-n absent log").refuses(1, "absent");
    w.sandkeep("create 'no good'").exits(2);
    w.sandkeep("create new --workspace ../absent").exits(1).says("absent");
}

fn several_first_runs_at_once_share_one_sandbox(w: &mut World) {
    let runs: Vec<_> = (0..6).map(|n| w.spawn(&format!("sandkeep run -- touch {n}"))).collect();
    for run in runs {
        run.finish().exits(0);
    }
    assert_eq!(column(&w.json("list"), "name"), json!(["project"]));
    assert_eq!(column(&w.json("log"), "exit_code"), json!([0, 0, 0, 0, 0, 0]));
    assert_eq!(w.host("sandkeep undo --since v1 >&2; ls"), "");
}

fn destroy_keeps_the_workspace_and_the_snapshots_until_purged(w: &mut World) {
    w.run(&format!("{}; touch ~/private-file", noise("large", 1000)));
    let tree = w.tree(".");
    assert_eq!(w.json("destroy project")["purged"], false);
    assert_eq!(w.host("find $SANDKEEP_HOME -name private-file"), "");
    assert_eq!(w.json("list"), json!([]));
    assert_eq!(column(&w.json("list --all"), "name"), json!(["project"]));
    w.try_run("-n project", "true").refuses(125, "destroyed");
    w.host("sandkeep -n project snapshot restore v2 --to copy --workspace ../copy");
    w.assert_tree("../copy", &tree);
    w.host("sandkeep destroy project --purge; sandkeep destroy copy --purge");
    assert_eq!(w.json("list --all"), json!([]));
    assert!(store_kibibytes(w) < 200);
    w.assert_tree(".", &tree);
    assert_eq!(w.json("snapshot create")["version"], 1);
}

fn a_sandbox_with_a_live_run_is_not_destroyed(w: &mut World) {
    let run = w.start_run("", "true", "touch ~/file");
    w.sandkeep("destroy project").refuses(1, "run");
    run.finish().exits(0);
    w.sandkeep("destroy project").exits(0);
}

fn rebuild_keeps_the_workspace_and_the_home_and_resets_the_caches(w: &mut World) {
    let before = projects::plain(w);
    w.host("mkdir -p ~/.cache/pip; touch ~/.cache/pip/warm");
    w.run("touch ~/kept ~/.cache/pip/added");
    assert!(w.json("rebuild")["safety"].is_number());
    w.assert_tree(".", &before);
    assert_eq!(w.run("test -e ~/kept; ls ~/.cache/pip"), "warm");
}

fn status_says_what_is_enforced_and_what_is_not_covered(w: &mut World) {
    projects::repository(w);
    let run = w.start_run("", "true", "");
    let status = w.json("status");
    assert_eq!(status["live_runs"], column(&w.json("log"), "run"));
    assert!(status["protected"].as_array().unwrap().contains(&json!(".git/hooks")));
    assert!(status["confinement"]["landlock_abi"].as_u64().unwrap() > 0);
    w.sandkeep("status --mounts").exits(0).says("Landlock").says("the private home").says("/usr");
    run.finish().exits(0);
    assert_eq!(w.json("status")["live_runs"], json!([]));
}

fn the_state_is_private_to_its_user(w: &mut World) {
    w.run("echo secret > file");
    // The search stops at each directory that others cannot enter.
    let open = "cd $SANDKEEP_HOME; find . -type d ! -perm /011 -prune -o -type f -perm /044 -print";
    assert_eq!(w.host(open), "");
    assert!(store_kibibytes(w) > 0);
}

fn the_daemon_starts_on_first_use_and_stops_when_asked(w: &mut World) {
    assert_eq!(w.json("daemon status")["pid"], json!(null));
    w.run("touch file");
    let daemon = w.daemon().unwrap();
    assert_eq!(w.json("daemon stop")["pid"], daemon);
    assert!(!is_running(daemon));
    w.sandkeep("daemon stop").exits(0).says("No daemon");
    assert_eq!(w.json("undo")["files"], json!(["file"]));
}

fn the_daemon_exits_when_idle_but_not_under_a_run(w: &mut World) {
    w.configure("daemon: {idle: 1ms}");
    let run = w.start_run("", "true", "touch file");
    let daemon = w.daemon().unwrap();
    run.finish().exits(0);
    wait_until("the daemon has exited", || !is_running(daemon));
    assert_eq!(w.json("undo")["files"], json!(["file"]));
}

fn with_no_variable_the_state_is_in_the_home_and_hidden(w: &mut World) {
    w.set("SANDKEEP_HOME", "");
    w.try_run("--read ~/.local/share/sandkeep/store", "true").exits(125);
    let seen = w.try_run("--read ~", "cat ~/.gitconfig; ls ~/.local/share/sandkeep/store");
    assert!(seen.code != 0 && seen.stdout.contains("Tester"), "{seen}");
    assert!(w.exists("../.local/share/sandkeep/store"));
}

fn a_state_directory_may_have_a_long_path(w: &mut World) {
    w.set("SANDKEEP_HOME", &format!("$TOP/state/{}", "long ".repeat(40)));
    w.run("touch file");
    assert_eq!(w.json("undo")["files"], json!(["file"]));
}

fn a_workspace_that_was_deleted_whole_comes_back_by_a_restore(w: &mut World) {
    w.host(
        "mkdir -p ../app/src; echo text > ../app/src/file; sandkeep create app --workspace ../app",
    );
    let before = w.tree("../app");
    w.host("sandkeep -n app snapshot create; rm -r ../app");
    w.sandkeep("-n app snapshot create").refuses(1, "is gone").says("snapshot restore");
    w.host("sandkeep -n app snapshot restore");
    w.assert_tree("../app", &before);
    w.host("cd ../app; sandkeep run -- rm src/file; sandkeep undo");
    w.assert_tree("../app", &before);
}
