//! `log`, `diff` and `events`, and what a run itself reports.

use sandkeep_tests::{World, cases, column, json, text};

use crate::projects::{self, noise};

cases![
    a_run_that_changed_files_says_so_in_one_line,
    a_run_with_json_prints_only_its_report_on_stdout,
    the_log_lists_steps_oldest_first_and_filters_them,
    a_diff_applies_to_a_clean_copy_with_git_apply,
    a_diff_takes_snapshots_steps_and_paths,
    a_long_list_of_changes_is_whole,
    events_tell_the_story_and_hold_no_variables_value,
    events_can_be_followed,
    reading_commands_make_no_sandbox,
];

fn a_run_that_changed_files_says_so_in_one_line(w: &mut World) {
    assert_eq!(w.try_run("", "true").exits(0).stderr, "");
    let ran = w.try_run("", "touch a b; echo out");
    ran.exits(0).says("2 files").says("sandkeep diff").says("sandkeep undo");
    assert_eq!((ran.stdout.as_str(), ran.stderr.lines().count()), ("out\n", 1));
}

fn a_run_with_json_prints_only_its_report_on_stdout(w: &mut World) {
    let report =
        w.try_run("--json", "echo chatter; touch a; exit 3").exits(3).says("chatter").json();
    assert_eq!((&report["exit_code"], &report["files_changed"]), (&json!(3), &json!(1)));
    let step = &w.json("log")[0];
    assert_eq!((&report["run"], &report["version"]), (&step["run"], &step["version"]));
}

fn the_log_lists_steps_oldest_first_and_filters_them(w: &mut World) {
    w.run("mkdir src; touch src/a");
    w.host("touch mine");
    w.try_run("", "touch b; exit 7").exits(7);
    let log = w.json("log");
    assert_eq!(column(&log, "files"), json!([["src/a"], ["b"]]));
    assert_eq!(column(&log, "exit_code"), json!([0, 7]));
    assert!(log[0]["version"].as_u64().unwrap() < log[1]["version"].as_u64().unwrap());
    assert_eq!(w.json("log -- src"), json!([log[0]]));
    assert_eq!(w.json(&format!("log --run {}", text(&log[1]["run"]))), json!([log[1]]));
    w.sandkeep("log").exits(0).says("touch b; exit 7").says("A src/a");
    w.sandkeep("log --run zzzz").exits(1).says("zzzz");
}

fn a_diff_applies_to_a_clean_copy_with_git_apply(w: &mut World) {
    projects::repository(w);
    w.host("ln -s tracked link; echo x > becomes-link; echo x > becomes-dir; cp -a . ../copy");
    w.run(&format!(
        r#"{}; sed -i s/7/seven/ src/lines; chmod +x tracked; rm untracked link becomes-*; : > empty
        ln -s src link; ln -s empty becomes-link; mkdir becomes-dir; echo y > becomes-dir/f
        printf 'no newline' > 'with space'; printf 'a\r\n\351\n' > "$(printf 'caf\351')"; git add -A"#,
        noise("binary", 8)
    ));
    w.host("sandkeep diff > ../patch; cd ../copy; git apply ../patch; rm -rf .git ../project/.git");
    w.assert_tree("../copy", &w.tree("."));
}

fn a_diff_takes_snapshots_steps_and_paths(w: &mut World) {
    w.run("seq 3 > a");
    w.run("echo x > b; sed -i 1d a");
    w.host("touch mine");
    let paths = |arguments: &str| column(&w.json(&format!("diff {arguments}"))["files"], "path");
    assert_eq!(paths(""), json!(["a", "b"]));
    assert_eq!(paths("-- b"), json!(["b"]));
    assert_eq!(paths("--step v2"), json!(["a"]));
    assert_eq!(paths("v1 v2"), json!(["a"]));
    assert_eq!(paths("v2"), json!(["a", "b", "mine"]));
    assert!(text(&w.json("diff")["patch"]).contains("\n-1\n"));
    let stat = w.sandkeep("diff --stat").ok();
    assert!(stat.contains("2 files") && !stat.contains("@@"), "{stat}");
}

fn a_long_list_of_changes_is_whole(w: &mut World) {
    // More than one message can carry.
    w.run("seq -f '%0240g' 5000 | xargs touch");
    assert_eq!(w.json("log")[0]["files"].as_array().unwrap().len(), 5000);
    assert_eq!(w.json("undo")["files"].as_array().unwrap().len(), 5000);
    assert_eq!(w.host("ls -A"), "");
}

fn events_tell_the_story_and_hold_no_variables_value(w: &mut World) {
    assert_eq!(w.try_run("--env TOKEN=dummy-value", "echo $TOKEN | tee file").ok(), "dummy-value");
    w.host("sandkeep undo; mkdir ../other; cd ../other; sandkeep run -- true");
    let events = w.events("");
    for kind in ["run.started", "run.finished", "snapshot.created", "snapshot.restored"] {
        assert!(events.iter().any(|event| event["type"] == kind), "{kind}");
    }
    assert!(events.is_sorted_by_key(|event| event["seq"].as_u64().unwrap()));
    assert!(events.iter().all(|event| event["sandbox"] == "project" && event["time"].is_string()));
    assert!(!json!(events).to_string().contains("dummy-value"));
    let created = events.iter().find(|event| event["type"] == "snapshot.created").unwrap();
    let layer = &created["data"]["policy"]["layers"][0];
    assert!(layer["name"] == "base" && text(&layer["content"]).contains("preset:"), "{layer}");
    assert_eq!(w.events(&format!("--since {}", events[2]["seq"])), events[3..]);
    assert!(w.events("--all").iter().any(|event| event["sandbox"] == "other"));
}

fn events_can_be_followed(w: &mut World) {
    w.run("true");
    let mut follower = w.spawn("exec sandkeep events --follow --json");
    follower.wait_for("run.finished");
    w.host("sandkeep snapshot create --label followed");
    follower.wait_for("followed");
    assert_eq!(follower.output().lines().count(), w.events("").len());
}

fn reading_commands_make_no_sandbox(w: &mut World) {
    for command in ["log", "snapshot list", "list"] {
        assert_eq!(w.json(command), json!([]), "{command}");
    }
    assert_eq!(w.sandkeep("events").ok(), "");
    w.sandkeep("undo").refuses(1, "no sandbox");
    assert_eq!(w.json("list"), json!([]));
}
