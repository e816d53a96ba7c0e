//! The store keeps to its cap and off the disk's reserve, and long work ends when it is unwanted.

use sandkeep_tests::{Signal, World, cases, column, json, wait_until};

use crate::projects::{noise, store_kibibytes};

cases![
    past_the_cap_the_oldest_checkpoints_go_and_nothing_else,
    an_output_that_does_not_fit_is_named_and_the_rest_is_undone: EMBEDDED_ONLY,
    a_users_file_that_does_not_fit_is_not_destroyed: EMBEDDED_ONLY,
    a_scan_that_nobody_waits_for_stops_and_frees_its_space: EMBEDDED_ONLY,
];

fn past_the_cap_the_oldest_checkpoints_go_and_nothing_else(w: &mut World) {
    w.configure("snapshot: {max_size: 8MB}");
    w.host(&format!(
        "{}; cp big ../first; sandkeep snapshot create --label first",
        noise("big", 1000)
    ));
    w.try_run("", "echo held > .envrc").exits(0);
    for _ in 0..12 {
        w.host("cp big ../last");
        w.run(&noise("big", 1000));
    }
    wait_until("the store is within its cap", || {
        w.json("status")["stored_bytes"].as_u64() <= Some(8_000_000)
    });
    w.sandkeep("status").says("(`snapshot.max_size`)");
    let expired = column(&w.json("log"), "expired");
    assert!(expired[2] == true && expired[10] == false, "{expired}");
    w.host("sandkeep undo; cmp big ../last; sandkeep accept .envrc; sandkeep snapshot restore first; cmp big ../first; sandkeep snapshot verify");
}

/// The project and the state share it.
fn one_small_disk(w: &mut World) {
    w.mount("-t tmpfs -o size=40m,mode=755 disk $TOP/home; mkdir $TOP/home/project");
    w.set("SANDKEEP_HOME", "$TOP/home/state");
}

fn free_kibibytes(w: &World) -> u64 {
    w.host("df -k --output=avail . | tail -1").trim().parse().unwrap()
}

fn an_output_that_does_not_fit_is_named_and_the_rest_is_undone(w: &mut World) {
    one_small_disk(w);
    w.host(&format!("{}; cp keep $TOP", noise("keep", 2000)));
    w.try_run("", &format!("rm keep; touch small; {}", noise("output", 25_000)))
        .says("no snapshot could hold output")
        .exits(0);
    w.sandkeep("status").says("output (no room");
    assert!(store_kibibytes(w) < 2200 && free_kibibytes(w) > 2000);
    assert_eq!(w.json("undo")["not_covered"], json!(["output"]));
    assert_eq!(w.host("cmp keep $TOP/keep; ls"), "keep\noutput");
    assert_eq!(column(&w.json("log"), "undone"), json!(["partly"]));
    w.host("truncate -s 1M output; sandkeep snapshot create; rm output; sandkeep snapshot restore; test -s output");
}

fn a_users_file_that_does_not_fit_is_not_destroyed(w: &mut World) {
    one_small_disk(w);
    w.host(&format!("{}; seq 900000 > text; cp only $TOP", noise("only", 25_000)));
    w.sandkeep("snapshot create").refuses(1, "no room for only");
    w.try_run("", "rm text; rm only").says("has no room for only").says("No space left").exits(1);
    w.host("sandkeep undo; cmp only $TOP/only; seq 900000 | cmp - text");
}

fn a_scan_that_nobody_waits_for_stops_and_frees_its_space(w: &mut World) {
    // A byte in every megabyte of 60 GB, so that no hole is long enough to pass over.
    let slow = "perl -e 'open F, q(>slow); for (1..30000) { seek F, $_ << 21, 0; print F $_ }'";
    w.host(&format!("sandkeep run -- true; {}; {slow}", noise("a-noise", 4000)));
    for stop in [false, true] {
        let mut command = w.spawn("exec sandkeep snapshot create");
        wait_until("the scan is under way", || store_kibibytes(w) > 2000);
        if stop {
            w.host("sandkeep daemon stop");
        }
        command.signal(Signal::TERM);
        let _ = command.finish();
        if !stop {
            wait_until("its space is freed", || store_kibibytes(w) < 500);
        }
    }
    w.host("rm slow; sandkeep status");
}
