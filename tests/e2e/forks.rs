//! `run --fork` and `apply`.

use sandkeep_tests::{World, cases, json, missing, text};

use crate::projects;

cases![
    a_fork_leaves_the_project_alone_until_it_is_applied,
    apply_keeps_later_edits_and_stops_at_a_conflict,
    a_fork_can_be_applied_again_after_more_work,
    a_commit_in_a_fork_reaches_the_project,
    apply_brings_no_protected_file,
    a_fork_outlives_a_prune_and_its_name_is_taken,
    attempts_run_side_by_side_and_are_compared,
    a_fork_and_a_snapshot_are_never_taken_for_each_other,
    a_deny_that_leads_through_a_link_holds_in_a_fork,
    forks_share_blocks_where_there_are_reflinks_and_no_edit_reaches_another: ROOT_ONLY,
];

fn a_fork_leaves_the_project_alone_until_it_is_applied(w: &mut World) {
    let before = projects::plain(w);
    let ran = w.try_run("--json --fork try", "rm -r src; echo new > new; chmod 700 script");
    let fork = w.tree(text(&ran.exits(0).says("sandkeep apply try").json()["workspace"]));
    w.sandkeep("-n try diff").exits(0).says("+new");
    w.sandkeep("apply try --dry-run").exits(0).says("A new");
    w.assert_tree(".", &before);
    w.host("sandkeep apply try");
    w.assert_tree(".", &fork);
    w.sandkeep("undo").exits(0).says("(sandkeep apply try)");
    w.assert_tree(".", &before);
}

fn apply_keeps_later_edits_and_stops_at_a_conflict(w: &mut World) {
    w.host("seq 5 > lines; echo old > contested");
    w.try_run("--fork try", "sed -i s/1/fork/ lines; echo fork > contested").exits(0);
    w.host("sed -i s/5/mine/ lines; echo mine > contested");
    let mine = w.tree(".");
    w.sandkeep("apply try").refuses(1, "contested");
    w.assert_tree(".", &mine);
    assert_eq!(w.host("sandkeep apply try --force >&2; cat * | xargs"), "fork fork 2 3 4 mine");
}

fn a_fork_can_be_applied_again_after_more_work(w: &mut World) {
    w.try_run("--fork try", "echo 1 > file").exits(0);
    assert_eq!(w.json("apply try")["files"], json!(["file"]));
    assert_eq!(w.json("apply try")["files"], json!([]));
    w.try_run("-n try", "echo 2 > file").exits(0);
    assert_eq!(w.host("sandkeep apply try >&2; cat file"), "2");
    assert_eq!(w.host("sandkeep undo >&2; sandkeep apply try >&2; cat file"), "2");
}

fn a_commit_in_a_fork_reaches_the_project(w: &mut World) {
    projects::repository(w);
    w.try_run("--fork try", "git add -A; git commit -qm second").exits(0);
    assert_eq!(w.host("git status -s; git log --format=%s"), "?? untracked\nfirst");
    w.host("sandkeep apply try");
    assert_eq!(w.host("git fsck 2>&1; git status -s; git log --format=%s"), "second\nfirst");
}

fn apply_brings_no_protected_file(w: &mut World) {
    w.try_run("--fork try", "echo x | tee .envrc file").exits(0).says("-n try accept .envrc");
    assert_eq!(w.json("apply try")["files"], json!(["file"]));
    w.host("sandkeep -n try accept .envrc");
    assert_eq!(w.json("apply try")["files"], json!([".envrc"]));
}

fn a_fork_outlives_a_prune_and_its_name_is_taken(w: &mut World) {
    w.configure("retention: {checkpoints: 0s, runs: 0, safety: 0s}");
    w.host("seq 5 > lines");
    w.try_run("--fork try", "sed -i s/1/fork/ lines").exits(0);
    w.try_run("--fork try", "true").refuses(125, "try");
    w.run("sed -i s/5/mine/ lines");
    w.host("sandkeep snapshot prune; sandkeep apply try");
    assert_eq!(w.host("xargs < lines"), "fork 2 3 4 mine");
    w.sandkeep("apply project").exits(1).says("fork");
}

fn attempts_run_side_by_side_and_are_compared(w: &mut World) {
    w.write("file", "old\n");
    let attempts = ["a", "b"]
        .map(|name| w.start_run(&format!("--fork {name}"), &format!("echo {name} > file"), ""));
    let changed =
        |between: &str| w.host(&format!("sandkeep diff {between} | grep '^[-+][a-z]' | xargs"));
    assert_eq!(changed("a b"), "-a +b");
    for attempt in attempts {
        attempt.finish().exits(0).says("`sandkeep diff ");
    }
    w.try_run("-n b", "echo more >> file").exits(0);
    w.host("echo mine > own; sandkeep snapshot create --label start");
    assert_eq!(changed("b"), "-old +b +more");
    assert_eq!(changed("start a"), "-old +a -mine");
    w.host("sandkeep apply b");
    assert_eq!(changed("start"), "-old +b +more");
    w.sandkeep("diff strat").refuses(1, "did you mean `start`?");
    w.sandkeep("-n porject log").refuses(1, "did you mean `project`?");
}

fn a_fork_and_a_snapshot_are_never_taken_for_each_other(w: &mut World) {
    w.host("sandkeep run --fork twin -- touch new; sandkeep snapshot create --label twin");
    w.sandkeep("diff twin").refuses(1, "both a fork and the label");
    w.sandkeep("-n twin diff v1").exits(0).says("b/new");
    w.try_run("--fork v7", "true").refuses(2, "would pass for a snapshot");
    w.host("touch file");
    w.sandkeep("diff file").says("a path goes after `--`");
}

fn a_deny_that_leads_through_a_link_holds_in_a_fork(w: &mut World) {
    w.host(
        "mkdir vault; echo sentinel | tee real other later vault/a.pem > open
        ln -s $PWD/real .env; ln -s $PWD/other a.key; ln -s $PWD/vault certificates",
    );
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env, '*.key', 'certificates/*.pem']}");
    let readable = "sh -c 'grep -ls sentinel real other later vault/a.pem open || true'";
    assert_eq!(w.host(&format!("sandkeep run --fork try -- {readable}")), "later\nopen");
    w.host("ln -sfn later .env");
    assert_eq!(w.host(&format!("sandkeep -n try run -- {readable}")), "open");
}

fn forks_share_blocks_where_there_are_reflinks_and_no_edit_reaches_another(w: &mut World) {
    w.set("PATH", "$PATH:/usr/sbin");
    if !w.has("mkfs.xfs") {
        return;
    } else if w.try_host("test -w /dev/loop-control && grep -q xfs /proc/filesystems").code != 0 {
        return missing("loop devices and XFS");
    }
    w.host("mkdir $TOP/disk; truncate -s 400M $TOP/image; mkfs.xfs -q $TOP/image");
    w.mount("-o loop $TOP/image $TOP/disk");
    let there = |script: &str| w.host(&format!("cd $TOP/disk/project; {script}"));
    w.host("mkdir -p $TOP/disk/project/dir");
    there("head -c 20M /dev/urandom >dir/large; echo old >small; sandkeep snapshot create");
    there("cp -p small ../times; echo new >small; touch -r ../times small");
    let used =
        || there("sync -f .; df -k --output=used . | tail -1").trim().parse::<u64>().unwrap();
    let before = used();
    there("for n in a b c; do sandkeep snapshot restore v1 --to $n --workspace $TOP/disk/$n; done");
    assert!(used() < before + 5000);
    there("echo edit | dd of=../a/dir/large conv=notrunc; cmp dir/large ../b/dir/large");
    there("sandkeep -n b run -- sh -c 'echo more >>dir/large'; cmp dir/large ../c/dir/large");
    assert_eq!(there("cat ../a/small; head -1 ../a/dir/large"), "old\nedit");
}
