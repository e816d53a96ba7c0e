//! Which node a new sandbox goes to.

use sandkeep_testkit::{Docker, Engine, Image};
use sandkeep_tests::{World, cases, column, json};

use super::{directories, listed, start_node};

cases![
    fifty_creates_at_once_and_twenty_copies_are_spread_evenly: NATS_ONLY,
    a_full_node_is_passed_over_and_a_full_cluster_says_so: NATS_ONLY,
    a_container_goes_where_its_engine_and_image_are: NATS_ONLY,
];

/// By how many sandboxes the two nodes differ, and how many they have.
pub fn spread(w: &World) -> (u64, u64) {
    let nodes = w.json("nodes");
    let [first, second] = [0, 1].map(|at| nodes[at]["sandboxes"].as_u64().unwrap());
    (first.abs_diff(second), first + second)
}

/// Runs `script` so many times at once, each with its own `$n`.
#[track_caller]
pub fn at_once(w: &World, count: u32, script: &str) {
    let all = Vec::from_iter((1..=count).map(|n| w.spawn(&format!("n={n}; {script}"))));
    all.into_iter().for_each(|one| _ = one.finish().exits(0));
}

fn fifty_creates_at_once_and_twenty_copies_are_spread_evenly(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.set("SANDKEEP_NODE", "laptop");
    at_once(w, 50, "sandkeep create job-$n");
    let (difference, all) = spread(w);
    assert!(difference <= 4 && all == 50, "{difference} of {all}");

    w.host("sandkeep -n job-1 run -- touch seed; sandkeep -n job-1 snapshot create");
    at_once(w, 20, "sandkeep -n job-1 snapshot restore --to copy-$n");
    let (difference, all) = spread(w);
    assert!(difference <= 4 && all == 70, "{difference} of {all}");
    assert_eq!(w.host("ls $TOP/*/forks/copy-*/seed | wc -l"), "20");
}

fn a_full_node_is_passed_over_and_a_full_cluster_says_so(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.configure("node: {capacity: {sandboxes: 1}}");
    w.write("../../other/config.yaml", "node: {capacity: {sandboxes: 3, cpus: 4, memory: 1GiB}}");
    // The first stays on the node that it is typed on, which is then full.
    assert_eq!(w.json("create first --from .")["node"], "test");
    assert_eq!(w.json("create second --from . --cpus 3")["node"], "other");
    w.sandkeep("create here").refuses(1, "test is full");

    w.set("SANDKEEP_NODE", "laptop");
    w.sandkeep("create wide --cpus 2").refuses(1, "other is full, at its capacity of 4 for cpus");
    w.sandkeep("create large --memory 2G").refuses(1, "for memory").says("test is full");
    let made = (0..6).map(|n| w.spawn(&format!("sandkeep create job-{n}")));
    let made = Vec::from_iter(made).into_iter().map(|one| one.finish()).filter(|ran| ran.code == 0);
    assert_eq!(made.count(), 2);
    w.sandkeep("create more").refuses(1, "no node can take more").says("node.capacity.sandboxes");
    w.sandkeep("move first --node other").refuses(1, "other is full");
    assert_eq!(column(&w.json("nodes"), "sandboxes"), json!([3, 1]));
    assert_eq!(directories(w, "state other").matches("forks/").count(), 4);

    w.host("sandkeep destroy first");
    assert_eq!(w.json("create more")["node"], "test");
}

fn a_container_goes_where_its_engine_and_image_are(w: &mut World) {
    let image = Image::Busybox.name();
    if Docker::with(Image::Busybox).is_none() {
        return;
    } else if let Some(lack) = Engine::lacks().first() {
        return sandkeep_tests::missing(lack);
    }
    let empty = Engine::start(&std::env::temp_dir()).unwrap();
    let _lacks_image = start_node(w, "blank", &format!("DOCKER_HOST={}", empty.docker().host()));
    let _lacks_engine = start_node(w, "bare", "DOCKER_HOST=unix://$TOP/no-engine");
    w.set("SANDKEEP_NODE", "laptop");
    at_once(w, 4, &format!("sandkeep create box-$n --image {image}"));
    assert_eq!(column(&w.json("nodes"), "sandboxes"), json!([0, 0, 4]));
    w.sandkeep("create other --image nobody-has:1")
        .refuses(1, "blank has no image nobody-has:1")
        .says("bare has no container engine");

    // A copy brings its image, and so does a move.
    w.host("sandkeep -n box-1 run -- sh -c 'echo one > /etc/file'; sandkeep -n box-1 snapshot restore --to copy");
    w.host("sandkeep -n box-1 run -- sh -c 'echo two > /etc/file'");
    w.sandkeep("move box-1 --node bare").refuses(1, "bare has no container engine");
    w.host("sandkeep move box-1");
    assert_eq!([&listed(w, "copy")["node"], &listed(w, "box-1")["node"]], ["blank", "blank"]);
    assert_eq!(w.try_run("-n box-1", "cat /etc/file").ok(), "two");
    w.host("sandkeep -n box-1 snapshot restore v2");
    assert_eq!(w.try_run("-n box-1", "cat /etc/file").ok(), "one");
    assert_eq!(empty.docker().ask(&["ps", "-q"]).unwrap().lines().count(), 1);
    w.host("sandkeep destroy --purge box-2 box-3 box-4");
}
