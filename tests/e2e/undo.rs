//! `undo` and `redo`.

use sandkeep_tests::{World, cases, column, json, text};

use crate::projects::{self, cache};

cases![
    all_that_a_run_deletes_comes_back_and_redo_reverses_that: AS_ROOT_TOO,
    a_directory_that_is_no_repository_or_holds_nested_ones_comes_back,
    edits_in_other_files_and_other_lines_stay,
    a_later_edit_of_the_same_line_stops_it_until_forced,
    a_later_edit_of_a_binary_file_stops_it,
    a_later_file_in_a_directory_that_the_run_made_stays,
    changes_of_type_are_reverted_and_nothing_outside_is_touched,
    entries_with_mode_000_are_captured_and_restored: AS_ROOT_TOO,
    hard_links_come_back_as_links,
    a_write_through_a_link_outside_the_workspace_is_seen,
    a_build_notices_the_undo_and_other_files_keep_inode_and_time,
    each_undo_goes_one_run_further_back,
    a_step_a_run_and_all_since_a_snapshot_can_be_chosen,
    paths_limit_it_and_start_where_the_user_stands,
    a_dry_run_changes_nothing,
    all_reverts_what_changed_between_the_steps_too,
    what_changes_under_a_service_needs_all,
    a_run_beside_a_service_is_undone_without_doubt,
    a_live_run_can_be_undone_and_goes_on,
    names_that_are_not_text_come_back_and_never_reach_the_terminal_raw,
    a_planted_cache_tag_hides_nothing,
    another_project_at_the_same_path_is_left_alone,
];

fn all_that_a_run_deletes_comes_back_and_redo_reverses_that(w: &mut World) {
    let before = projects::repository(w);
    w.run("sed -i s/7/seven/ src/lines; rm tracked untracked ignored.log; rm -rf .git || true");
    assert_eq!(w.host("ls -A"), ".gitignore\nsrc");
    let after = w.tree(".");
    w.sandkeep("undo").exits(0).says("ignored.log").says("sandkeep redo");
    w.assert_tree(".", &before);
    assert_eq!(w.host("git fsck --strict 2>&1"), "");
    w.host("sandkeep redo");
    w.assert_tree(".", &after);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_directory_that_is_no_repository_or_holds_nested_ones_comes_back(w: &mut World) {
    projects::plain(w);
    w.host("git init -q nested; cd nested; echo a > a; git add a; git commit -qm a");
    let before = w.tree(".");
    w.run("rm -rf ./* 2>/dev/null || true; test ! -e nested/.git/HEAD; mkdir new; touch new/file");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn edits_in_other_files_and_other_lines_stay(w: &mut World) {
    w.host("seq 9 > lines; echo old > other");
    w.run("sed -i s/2/run/ lines");
    w.host("sed -i s/8/mine/ lines; echo mine > other; echo mine > new; chmod +x lines");
    assert_eq!(w.json("undo")["files"], json!(["lines"]));
    assert_eq!(
        w.host("test -x lines; cat lines other new | xargs"),
        "1 2 3 4 5 6 7 mine 9 mine mine"
    );
}

fn a_later_edit_of_the_same_line_stops_it_until_forced(w: &mut World) {
    w.host("echo old > contested; echo old > other");
    let before = w.tree(".");
    w.run("echo run > contested; echo run > other");
    w.host("echo mine > contested");
    let mine = w.tree(".");
    w.sandkeep("undo").refuses(1, "contested").says("--force");
    w.assert_tree(".", &mine);
    assert_eq!(w.json("undo --force")["conflicts"], json!(["contested"]));
    w.assert_tree(".", &before);
    w.host("sandkeep redo");
    w.assert_tree(".", &mine);
}

fn a_later_edit_of_a_binary_file_stops_it(w: &mut World) {
    w.host(r"{ printf '\0'; seq 20; } > blob");
    w.run("sed -i s/^3$/run/ blob");
    w.host("sed -i s/^18$/mine/ blob");
    let mine = w.tree(".");
    w.sandkeep("undo").refuses(1, "blob");
    w.assert_tree(".", &mine);
}

fn a_later_file_in_a_directory_that_the_run_made_stays(w: &mut World) {
    w.run("mkdir made; touch made/by-run");
    w.host("touch made/mine; sandkeep undo");
    assert_eq!(w.host("ls made"), "mine");
}

fn changes_of_type_are_reverted_and_nothing_outside_is_touched(w: &mut World) {
    w.host("mkdir -p dir ../outside; for f in a b c dir/f; do echo $f > $f; done");
    w.host("echo sentinel > ../outside/f");
    let (before, outside) = (w.tree("."), w.tree("../outside"));
    w.run(
        "rm -r a b c dir; mkdir a; touch a/f; mkfifo b; ln -s ~/outside/new c; ln -s ~/outside dir",
    );
    let after = w.tree(".");
    for (command, tree) in [("undo", &before), ("redo", &after), ("snapshot restore v1", &before)] {
        w.sandkeep(command).exits(0);
        w.assert_tree(".", tree);
        w.assert_tree("../outside", &outside);
    }
}

fn entries_with_mode_000_are_captured_and_restored(w: &mut World) {
    let before = projects::plain(w);
    w.run("echo secret > new; echo more > src/deep/more; chmod 000 new script src/deep src");
    let after = w.tree(".");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
    w.host("sandkeep redo");
    w.assert_tree(".", &after);
    assert_eq!(w.host("chmod -R u+rX .; cat new src/deep/more"), "secret\nmore");
}

fn hard_links_come_back_as_links(w: &mut World) {
    let before = projects::plain(w);
    for script in ["echo more >> one", "rm one two", "rm two"] {
        w.run(script);
        w.host("sandkeep undo");
        w.assert_tree(".", &before);
        assert_eq!(w.host("stat -c %h one two | xargs"), "2 2", "after {script}");
    }
}

fn a_write_through_a_link_outside_the_workspace_is_seen(w: &mut World) {
    w.host("echo one > file; ln file ../elsewhere");
    w.run("true");
    w.host("echo two > ../elsewhere");
    w.run("rm file");
    w.host("sandkeep undo");
    assert_eq!(w.read("file"), "two");
}

fn a_build_notices_the_undo_and_other_files_keep_inode_and_time(w: &mut World) {
    if !w.has("make") {
        return;
    }
    w.write("Makefile", "out/copy: source\n\tcp source $@\n");
    w.host(&format!("echo old > source; touch -d 2001-01-01 source Makefile; {}", cache("out")));
    let stat = || w.host("stat -c '%i %y %z' Makefile");
    let untouched = stat();
    // The clock for files ticks coarsely, and to make an equal time means up to date.
    w.run("echo new > source; make -s; touch -d '1 second ago' out/copy");
    w.host("sandkeep undo");
    assert_eq!(w.read("out/copy"), "new");
    assert_eq!(w.run("make -s; cat out/copy"), "old");
    assert_eq!(stat(), untouched);
}

fn each_undo_goes_one_run_further_back(w: &mut World) {
    for script in ["echo 1 > file", "echo 2 > file", "true"] {
        w.run(script);
    }
    assert_eq!(w.host("sandkeep undo >&2; cat file; sandkeep undo >&2; ls"), "1");
    w.sandkeep("undo").refuses(1, "nothing to undo");
    assert_eq!(w.host("sandkeep redo >&2; cat file; sandkeep redo >&2; cat file"), "1\n2");
    w.sandkeep("redo").exits(1).says("no undo");
}

fn a_step_a_run_and_all_since_a_snapshot_can_be_chosen(w: &mut World) {
    for name in ["a", "b", "c", "d", "e"] {
        w.run(&format!("touch {name}"));
    }
    let log = w.json("log");
    assert_eq!(w.json(&format!("undo v{}", log[0]["version"]))["files"], json!(["a"]));
    let undone = w.json(&format!("undo --run {}", &text(&log[2]["run"])[..6]));
    assert_eq!((&undone["files"], &undone["runs"][0]), (&json!(["c"]), &log[2]["run"]));
    assert_eq!(w.json(&format!("undo --since v{}", log[1]["version"]))["files"], json!(["d", "e"]));
    assert_eq!(w.host("ls"), "b");
    w.sandkeep("undo v2 --since v1").exits(2);
}

fn paths_limit_it_and_start_where_the_user_stands(w: &mut World) {
    w.host("mkdir sub");
    w.run("touch a sub/a sub/b");
    assert_eq!(w.host("cd sub; sandkeep undo -- a >&2; cd ..; echo * sub/*"), "a sub sub/b");
    assert_eq!(w.json("log")[0]["undone"], "partly");
    w.sandkeep("undo -- ../outside").exits(2).says("outside the workspace");
    assert_eq!(w.json("undo")["files"], json!(["a", "sub/b"]));
}

fn a_dry_run_changes_nothing(w: &mut World) {
    w.host("touch gone changed");
    w.run("rm gone; echo x > changed; touch made");
    let (tree, snapshots) = (w.tree("."), w.json("snapshot list"));
    let plan = w.json("undo --dry-run");
    assert_eq!(plan["files"], json!(["changed", "gone", "made"]));
    assert_eq!(column(&plan["changes"], "status"), json!(["modified", "added", "deleted"]));
    w.assert_tree(".", &tree);
    assert_eq!(w.json("snapshot list"), snapshots);
    assert_eq!(w.json("undo")["files"], plan["files"]);
    assert_eq!(w.json("redo --dry-run")["files"], plan["files"]);
    assert!(w.exists("gone"));
}

fn all_reverts_what_changed_between_the_steps_too(w: &mut World) {
    w.run("touch a");
    w.host("touch between");
    w.run("touch b");
    assert_eq!(w.json("undo --since v1 --dry-run")["files"], json!(["a", "b"]));
    assert_eq!(w.json("undo --since v1 --all")["files"], json!(["a", "b", "between"]));
}

fn what_changes_under_a_service_needs_all(w: &mut World) {
    w.try_run("--service", "touch served").exits(0).says("undo --run");
    assert_eq!(column(&w.json("log"), "claimed"), json!([false]));
    w.sandkeep("undo").refuses(1, "--all").says("served");
    assert_eq!(w.json("undo --all")["files"], json!(["served"]));
}

fn a_run_beside_a_service_is_undone_without_doubt(w: &mut World) {
    let service = w.start_run("--service", "touch served", "test ! -e made");
    w.run("touch made");
    assert_eq!(w.json("undo")["files"], json!(["made"]));
    service.finish().exits(0);
    assert_eq!(w.host("ls"), "served");
}

fn a_live_run_can_be_undone_and_goes_on(w: &mut World) {
    let run = w.start_run("", "touch early", "test ! -e early; touch late");
    assert_eq!(w.json("log")[0]["files"], json!(["early"]));
    assert_eq!(w.json("undo")["files"], json!(["early"]));
    run.finish().exits(0);
    assert_eq!(w.json("undo")["files"], json!(["late"]));
    assert_eq!(w.host("ls"), "");
}

fn names_that_are_not_text_come_back_and_never_reach_the_terminal_raw(w: &mut World) {
    w.host(
        r#"for name in 'a\377b' 'new\nline' '\033[2Jclear' '\055rf' 'back\\slash' 'é ü' '\302\233x'
        do echo x > "./$(printf "$name")"; done; mkdir "$(printf 'd\376')"; touch "$(printf 'd\376/f')""#,
    );
    let before = w.tree(".");
    w.run("rm -r ./*; : '\x1b[31m'");
    assert_eq!(w.json("log")[0]["files"].as_array().unwrap().len(), 8);
    for command in ["log", "diff", "diff --stat", "undo --dry-run", "events"] {
        let output = w.sandkeep(command).ok();
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{fffd}']), "{command}: {output:?}");
    }
    assert_eq!(w.host(r#"sandkeep undo -- "$(printf 'a\377b')" >&2; ls | wc -l"#), "1");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_planted_cache_tag_hides_nothing(w: &mut World) {
    let before = projects::plain(w);
    w.run(&format!("{}; {}; rm src/lines", cache("src"), cache(".")));
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn another_project_at_the_same_path_is_left_alone(w: &mut World) {
    w.run("echo run > file");
    w.host("cd ..; mv project moved; mkdir project; echo run > project/file");
    let (moved, other) = (w.tree("../moved"), w.tree("."));
    for command in ["-n project undo", "-n project snapshot restore v1"] {
        w.sandkeep(command).refuses(1, "another took its path");
    }
    w.sandkeep("undo").exits(1).says("hint:");
    w.assert_tree("../moved", &moved);
    w.assert_tree(".", &other);
    w.host("cd ..; rm -r project; mv moved project; cd project; sandkeep undo; test ! -e file");
}
