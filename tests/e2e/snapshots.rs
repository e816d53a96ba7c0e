//! The `snapshot` commands, retention and exclusions.

use sandkeep_tests::{Signal, World, cases, column, json, text};

use crate::projects::{self, cache, noise, store_kibibytes};

cases![
    a_snapshot_is_named_by_number_label_or_the_start_of_its_id,
    restore_makes_the_tree_equal_and_its_safety_snapshot_goes_back,
    restore_with_no_name_takes_the_newest_made_by_hand,
    what_is_excluded_is_left_alone_and_status_names_it,
    what_a_snapshot_excluded_stays_after_the_exclusion_is_lifted,
    restore_to_makes_a_copy_with_the_recorded_times,
    restore_to_an_existing_sandbox_or_a_full_directory_needs_force,
    deleting_a_snapshot_frees_its_space_and_shifts_no_number,
    retention_bounds_the_space_and_keeps_labelled_snapshots,
    a_small_edit_of_a_large_file_stores_little,
    a_damaged_object_is_named_and_stops_a_restore_before_it_writes,
    a_restore_stores_again_what_it_overwrites_if_that_copy_is_damaged,
    so_does_an_undo_if_a_listing_is_whole_only_in_memory,
    a_missing_pack_stops_an_undo_before_it_writes,
];

fn a_snapshot_is_named_by_number_label_or_the_start_of_its_id(w: &mut World) {
    let made = w.json("snapshot create --label first");
    assert_eq!((&made["version"], &made["label"]), (&json!(1), &json!("first")));
    assert!(made["created_at"].is_string() && made["policy_digest"].is_string());
    let second = w.json("snapshot create");
    for name in ["v1", "first", &text(&made["id"])[..8]] {
        assert_eq!(w.json(&format!("snapshot show {name}"))["id"], made["id"], "{name}");
    }
    assert_eq!(w.json("snapshot list"), json!([made, second]));
    w.sandkeep("snapshot list").exits(0).says("first");
    w.sandkeep("snapshot create --label v7").exits(2);
}

fn restore_makes_the_tree_equal_and_its_safety_snapshot_goes_back(w: &mut World) {
    let before = projects::plain(w);
    w.host("sandkeep snapshot create; rm -r src fifo; chmod 600 script; mkdir new; touch new/file");
    let after = w.tree(".");
    w.sandkeep("snapshot restore v1 --dry-run").exits(0).says("new/file");
    w.assert_tree(".", &after);
    let restored = w.json("snapshot restore v1");
    w.assert_tree(".", &before);
    w.host(&format!("sandkeep snapshot restore v{}", restored["safety"]));
    w.assert_tree(".", &after);
}

fn restore_with_no_name_takes_the_newest_made_by_hand(w: &mut World) {
    w.host("for n in 1 2; do echo $n > file; sandkeep snapshot create; done");
    w.run("echo 3 > file");
    assert_eq!(w.json("snapshot restore")["snapshot"], 2);
    assert_eq!(w.read("file"), "2");
}

fn what_is_excluded_is_left_alone_and_status_names_it(w: &mut World) {
    w.configure("snapshot: {exclude: [data]}");
    w.host(&format!("{}; mkdir data; echo 1 > data/f; sandkeep snapshot create", cache("out")));
    w.run(&format!(
        "echo 2 | tee data/f out/f covered; {}; touch new/out/f new/f",
        cache("new/out")
    ));
    assert_eq!(column(&w.json("status")["excluded"], "path"), json!(["data", "out", "new/out"]));
    w.host("sandkeep snapshot restore v1");
    assert_eq!(w.host("cat data/f out/f new/out/f; echo * new/*"), "2\n2\ndata new out new/out");
}

fn what_a_snapshot_excluded_stays_after_the_exclusion_is_lifted(w: &mut World) {
    w.configure("snapshot: {exclude: ['*.db']}");
    w.host("echo 1 > old.db; sandkeep snapshot create");
    w.configure("");
    w.host("echo 2 | tee old.db new.db other; sandkeep snapshot restore v1");
    assert_eq!(w.host("cat *.db; echo *"), "2\n2\nnew.db old.db");
}

fn restore_to_makes_a_copy_with_the_recorded_times(w: &mut World) {
    let before = projects::plain(w);
    w.host("touch -d 2001-02-03 script; sandkeep snapshot create; rm -r src");
    let after = w.tree(".");
    w.host("sandkeep snapshot restore v1 --to old --workspace ../old --dry-run; test ! -e ../old");
    assert_eq!(w.json("snapshot restore v1 --to old --workspace ../old")["sandbox"], "old");
    w.assert_tree("../old", &before);
    w.assert_tree(".", &after);
    assert_eq!(w.host("cd ../old; date -r script +%F; stat -c %h one"), "2001-02-03\n2");
    let elsewhere = w.json("snapshot restore v1 --to elsewhere");
    w.assert_tree(text(&elsewhere["workspace"]), &before);
}

fn restore_to_an_existing_sandbox_or_a_full_directory_needs_force(w: &mut World) {
    let source = projects::plain(w);
    w.host("sandkeep snapshot create; mkdir ../full ../taken; touch ../full/mine ../taken/mine");
    w.host("sandkeep create taken --workspace ../taken");
    for (flags, name) in [("--to new --workspace ../full", "../full"), ("--to taken", "../taken")] {
        let mine = w.tree(name);
        w.sandkeep(&format!("snapshot restore v1 {flags}")).refuses(1, "--force");
        w.assert_tree(name, &mine);
        let forced = w.json(&format!("snapshot restore v1 {flags} --force"));
        w.assert_tree(name, &source);
        w.host(&format!("cd {name}; sandkeep snapshot restore v{}", forced["safety"]));
        w.assert_tree(name, &mine);
    }
}

fn deleting_a_snapshot_frees_its_space_and_shifts_no_number(w: &mut World) {
    let create = "sandkeep snapshot create";
    w.host(&format!("{create}; {}; {create}; rm large; {create}", noise("large", 2000)));
    assert!(store_kibibytes(w) >= 2000);
    assert_eq!(w.json("snapshot delete v2")["version"], 2);
    assert!(store_kibibytes(w) < 200);
    w.host(&format!("sandkeep snapshot delete v3; {create}; sandkeep snapshot verify"));
    assert_eq!(column(&w.json("snapshot list"), "version"), json!([1, 4]));
}

fn retention_bounds_the_space_and_keeps_labelled_snapshots(w: &mut World) {
    w.host(&format!("{}; sandkeep snapshot create --label kept", noise("large", 500)));
    let mut trees = vec![w.tree(".")];
    for _ in 0..8 {
        w.run(&noise("large", 500));
        trees.push(w.tree("."));
    }
    assert_eq!(w.json("snapshot prune")["snapshots"], 0);
    w.configure("retention: {checkpoints: 0s, runs: 2, safety: 0s}");
    assert!(w.json("snapshot prune")["freed_bytes"].as_u64().unwrap() > 2_000_000);
    assert!(store_kibibytes(w) < 2500);
    w.host("sandkeep snapshot verify; sandkeep undo; sandkeep undo");
    w.assert_tree(".", &trees[6]);
    w.sandkeep("undo").exits(1).says("hint:");
    assert_eq!(w.json("log")[0]["expired"], true);
    w.host("sandkeep snapshot prune; sandkeep snapshot restore kept");
    w.assert_tree(".", &trees[0]);
}

fn a_small_edit_of_a_large_file_stores_little(w: &mut World) {
    w.host(&format!("{}; sandkeep snapshot create", noise("large", 16_000)));
    let (before, stored) = (w.tree("."), store_kibibytes(w));
    w.run("echo edit | dd of=large bs=1M seek=8 conv=notrunc status=none");
    assert!(store_kibibytes(w) - stored < 4000);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_damaged_object_is_named_and_stops_a_restore_before_it_writes(w: &mut World) {
    w.host(&format!("{}; echo old > a; sandkeep snapshot create", noise("large", 1000)));
    let before = w.tree(".");
    w.halt_services(Signal::TERM);
    w.host(
        "pack=$(find $SANDKEEP_HOME/store -type f -size +500k); mv large ..; echo new > a
        echo damage | dd of=$pack bs=1K seek=300 conv=notrunc",
    );
    w.start_services();
    let after = w.tree(".");
    w.sandkeep("snapshot restore v1").refuses(1, "large");
    w.assert_tree(".", &after);
    let verified = w.sandkeep("snapshot verify --json").exits(1).json();
    assert!(verified["damaged"][0]["paths"].as_array().unwrap().contains(&json!("large")));
    w.host("mv ../large .; echo old > a; sandkeep snapshot create; sandkeep snapshot verify");
    w.host("rm large a; sandkeep snapshot restore v1");
    w.assert_tree(".", &before);
}

fn a_restore_stores_again_what_it_overwrites_if_that_copy_is_damaged(w: &mut World) {
    w.host(&format!("sandkeep snapshot create; {}; sandkeep snapshot create", noise("large", 400)));
    let before = w.tree(".");
    w.host("echo damage | dd of=$SANDKEEP_HOME/store/00000001.pack bs=1K seek=200 conv=notrunc");
    let safety = w.json("snapshot restore v1")["safety"].clone();
    assert!(!w.exists("large"));
    w.host(&format!("sandkeep snapshot restore v{safety}"));
    w.assert_tree(".", &before);
}

fn so_does_an_undo_if_a_listing_is_whole_only_in_memory(w: &mut World) {
    w.host("echo old > file; sandkeep run -- sh -c 'echo precious > file'; sandkeep log");
    let pack = w.path("../../state/store/00000001.pack");
    let mut bytes = std::fs::read(&pack).unwrap();
    // The newest frame is that listing, and the seal after it has 29 bytes.
    *bytes.iter_mut().nth_back(35).unwrap() ^= 1;
    std::fs::write(pack, bytes).unwrap();
    w.host("sandkeep undo");
    w.restart_services(Signal::TERM);
    assert_eq!(w.host("sandkeep redo >&2; cat file"), "precious");
}

fn a_missing_pack_stops_an_undo_before_it_writes(w: &mut World) {
    projects::plain(w);
    w.run("rm -r src; touch new");
    w.halt_services(Signal::TERM);
    w.host("find $SANDKEEP_HOME/store -name '*.pack' -print -delete | grep .");
    w.start_services();
    let after = w.tree(".");
    w.sandkeep("undo").refuses(1, "missing");
    w.assert_tree(".", &after);
    w.sandkeep("snapshot verify").exits(1);
    w.run("rm new");
    w.host("sandkeep undo");
    w.assert_tree(".", &after);
}
