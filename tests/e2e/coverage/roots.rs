//! Granted paths are captured and undone with the workspace.

use sandkeep_tests::{World, cases, column, json};

use crate::projects::{ODDITIES, cache};

cases![
    what_a_run_does_in_a_granted_directory_is_shown_and_undone: AS_ROOT_TOO,
    the_users_own_work_there_stays: EMBEDDED_ONLY,
    a_granted_file_is_covered_alone: EMBEDDED_ONLY,
    a_grant_around_the_workspace_and_the_state_holds_neither_twice: EMBEDDED_ONLY,
    a_presets_path_is_in_every_snapshot_and_no_fork: EMBEDDED_ONLY,
    a_restore_leaves_a_root_that_its_snapshot_lacks: EMBEDDED_ONLY,
    a_root_that_has_gone_is_named_and_not_made_again: EMBEDDED_ONLY,
    a_hook_in_a_granted_repository_waits: EMBEDDED_ONLY,
    a_grant_that_is_too_large_is_refused_with_the_way_round: EMBEDDED_ONLY,
    without_a_broker_it_is_undone_after_a_yes: EMBEDDED_ONLY,
    a_restore_makes_a_root_that_has_gone_again: EMBEDDED_ONLY,
    a_tag_hides_nothing_of_a_root_from_a_later_run: EMBEDDED_ONLY,
    an_exclusion_for_the_workspace_takes_nothing_from_a_root: EMBEDDED_ONLY,
];

fn outside(w: &World, name: &str) -> String {
    format!("{}/home/{name}", w.top().display())
}

fn what_a_run_does_in_a_granted_directory_is_shown_and_undone(w: &mut World) {
    w.host(&format!("mkdir ../data; cd ../data; {ODDITIES}"));
    let (before, lines) = (w.tree("../data"), outside(w, "data/src/lines"));
    let script = "touch here; cd ../data; sed -i 2d src/lines; rm -r src/deep link; echo new > one; mv empty full; touch full/new; chmod 700 .";
    w.try_run("--write ../data", script).exits(0);
    let after = w.tree("../data");
    assert_eq!(w.read("../data/two"), "new");
    w.sandkeep("log").says(&format!("M {lines}")).says("A here");
    w.sandkeep("diff").says("leaves out what is outside").says("a/here");
    w.sandkeep("diff -- ../data/src/lines").says(&format!("--- {lines}")).says("\n-2\n");

    w.run("touch later");
    w.host("sandkeep undo");
    w.assert_tree("../data", &after);
    assert_eq!(w.json("undo -- ../data/src/lines")["files"], json!([lines]));
    w.sandkeep("undo").says(&outside(w, "data/src/deep/code")).exits(0);
    w.assert_tree("../data", &before);
    w.host("test ! -e here; sandkeep redo; sandkeep redo; sandkeep snapshot prune; sandkeep snapshot verify");
    w.assert_tree("../data", &after);
}

fn the_users_own_work_there_stays(w: &mut World) {
    w.host("mkdir ../data; seq 9 > ../data/lines");
    let run = w.start_run("--write ../data", "sed -i 1s/1/run/ ../data/lines", "rm ../data/saved");
    w.host("cd ../data; sed -i 9s/9/mine/ lines; echo mine | tee new saved");
    run.finish().exits(0);
    w.host("sandkeep undo; cd ../data; seq 9 | sed 9s/9/mine/ | cmp - lines");
    assert_eq!(w.host("cat ../data/new ../data/saved"), "mine\nmine");
}

fn a_granted_file_is_covered_alone(w: &mut World) {
    w.host("echo old | tee ../notes ../other");
    w.try_run("--write ../notes", "echo new > ../notes").exits(0);
    w.write("../other", "mine");
    assert_eq!(w.json("undo")["files"], json!([outside(w, "notes")]));
    assert_eq!(w.host("cat ../notes ../other"), "old\nmine");
}

fn a_grant_around_the_workspace_and_the_state_holds_neither_twice(w: &mut World) {
    w.host(&format!("touch a ../b; {}", cache("../cache")));
    let before = w.tree("..");
    w.try_run("--write $TOP", "mv a ../moved; mv ../b b; mkdir ../dir; mv ../dir dir").exits(0);
    assert_eq!(column(&w.json("log"), "files")[0].as_array().unwrap().len(), 5);
    w.host("sandkeep undo");
    w.assert_tree("..", &before);
}

fn a_presets_path_is_in_every_snapshot_and_no_fork(w: &mut World) {
    w.host("mkdir ../data; echo old > ../data/file; echo 'filesystem: {write: [~/data]}' > sandkeep.yaml; sandkeep trust");
    w.host("sandkeep snapshot create --label first");
    assert_eq!(w.json("status")["roots"], json!([outside(w, "data")]));
    w.run("echo new > ~/data/file");
    w.host("sandkeep snapshot restore first --to copy --workspace ../copy");
    assert_eq!(w.host("cat ../data/file; ls ../copy"), "new\nsandkeep.yaml");
    w.sandkeep("snapshot restore first").says(&format!("M {}", outside(w, "data/file")));
    assert_eq!(w.read("../data/file"), "old");
}

fn a_restore_leaves_a_root_that_its_snapshot_lacks(w: &mut World) {
    w.host("mkdir -p ../data/inner; touch ../data/file; sandkeep snapshot create --label first");
    w.try_run("--write ../data/inner", "touch ../data/inner/new").exits(0);
    let live = w.start_run("--write ../data", "touch ../data/live", "");
    w.host("sandkeep snapshot restore first; ls ../data/file ../data/live ../data/inner/new");
    w.host(
        "sandkeep snapshot restore v2; ls ../data/file ../data/live; test ! -e ../data/inner/new",
    );
    live.finish().exits(0);
}

fn a_root_that_has_gone_is_named_and_not_made_again(w: &mut World) {
    w.host("mkdir ../data ../elsewhere; touch ../data/file");
    w.try_run("--write ../data", "rm ../data/file; touch here").exits(0);
    w.host("rmdir ../data; ln -s elsewhere ../data");
    w.sandkeep("undo").says("left as it is").says(&outside(w, "data")).exits(0);
    assert_eq!(w.host("ls -A . ../elsewhere"), ".:\n\n../elsewhere:");
    assert_eq!(column(&w.json("log"), "undone"), json!(["partly"]));
    let run = w.json("log")[0]["run"].clone();
    w.host(&format!("rm ../data; mkdir ../data; sandkeep undo --run {run}; test -e ../data/file"));
    assert_eq!(column(&w.json("log"), "undone"), json!(["yes"]));
}

fn a_hook_in_a_granted_repository_waits(w: &mut World) {
    w.host("git init -q ../library");
    let hook = "../library/.git/hooks/pre-commit";
    let script =
        format!("echo run > {hook}; cat {hook}; git -C ../library config pull.rebase true");
    w.try_run("--write ../library", &script).says("run\n").says("set aside").exits(0);
    w.host(&format!(
        "test ! -e {hook}; git -C ../library config pull.rebase; sandkeep accept {hook}"
    ));
    assert_eq!(w.read(hook), "run");
}

fn a_grant_that_is_too_large_is_refused_with_the_way_round(w: &mut World) {
    // Each name counts, so one file's blocks are enough.
    w.host("mkdir ../large; cd ../large; head -c 20000000 /dev/zero > 0; for n in $(seq 260); do ln 0 $n; done");
    w.try_run("--write ../large", "touch ../large/new").refuses(125, "--write-uncovered");
    assert!(!w.exists("../large/new"));
    w.try_run("--write-uncovered ../large", "touch ../large/new").exits(0);
    w.sandkeep("undo").refuses(1, "nothing to undo");
    w.configure(&format!("snapshot: {{exclude: [{}]}}", outside(w, "large")));
    w.try_run("--write ../large", "rm ../large/new").exits(0);
    w.sandkeep("undo").refuses(1, "no snapshot holds");
}

fn without_a_broker_it_is_undone_after_a_yes(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    w.host("mkdir ../data; touch ../data/file");
    w.try_run("--write ../data", "rm ../data/file").exits(0);
    w.sandkeep("undo").refuses(1, &outside(w, "data/file"));
    w.host("sandkeep undo --force; test -e ../data/file");
}

fn a_restore_makes_a_root_that_has_gone_again(w: &mut World) {
    w.host("mkdir -p ../in/data; echo old | tee ../in/data/file ../in/notes");
    let before = w.tree("../in");
    w.try_run("--write ../in/data --write ../in/notes", "true").exits(0);
    w.host("rm -r ../in; touch later");
    w.sandkeep("snapshot restore v1").refuses(1, &outside(w, "in/data"));
    w.host("test -e later; mkdir ../in; sandkeep snapshot restore v1");
    w.assert_tree("../in", &before);
}

fn a_tag_hides_nothing_of_a_root_from_a_later_run(w: &mut World) {
    w.host("mkdir -p ../data/sub; echo only > ../data/sub/file");
    w.try_run("--write ../data", &cache("../data/sub")).exits(0);
    for grant in ["../data/sub", "../data"] {
        w.host("sandkeep run -- touch other; sandkeep daemon stop; rm -r $SANDKEEP_HOME/scans");
        w.try_run(&format!("--write {grant}"), "rm ../data/sub/file").exits(0);
        assert_eq!(w.host("sandkeep undo >&2; cat ../data/sub/file"), "only");
    }
}

fn an_exclusion_for_the_workspace_takes_nothing_from_a_root(w: &mut World) {
    let first = w.top().iter().nth(1).unwrap().display().to_string();
    w.configure(&format!("snapshot: {{exclude: [{first}, ~/data/big, '**/logs']}}"));
    w.host("mkdir ../data; cd ../data; mkdir big logs; touch file big/file logs/file");
    w.try_run("--write ../data", "cd ../data; rm file */file").exits(0);
    assert_eq!(w.json("undo")["files"], json!([outside(w, "data/file")]));
}
