//! Pushing snapshots to an S3 server.

use sandkeep_testkit::S3Server;
use sandkeep_tests::{Signal, Tree, World, cases, text};

use super::start_node;
use crate::projects::noise;

cases![snapshots_from_before_and_after_a_switch_to_s3_are_restored_and_removed: NATS_ONLY];

/// Takes and pushes a snapshot with one new file of that name.
fn push(w: &World, label: &str) -> Tree {
    w.host(&format!("seq 100 > {label}; echo {label} >> {label}"));
    w.host(&format!("sandkeep snapshot create --label {label}; sandkeep snapshot push {label}"));
    w.tree(".")
}

/// A new node has no object yet.
#[track_caller]
fn assert_a_new_node_restores(w: &World, node: &str, label: &str, tree: &Tree) {
    let _node = start_node(w, node, "");
    let restore = format!("--node {node} -n project snapshot restore {label} --to on-{node}");
    w.assert_tree(text(&w.json(&restore)["workspace"]), tree);
    w.host(&format!("sandkeep -n on-{node} snapshot verify"));
}

fn parcels_in(server: &S3Server) -> usize {
    server.keys().iter().filter(|key| key.starts_with("cluster/test/")).count()
}

/// The parcels' content in NATS, in messages. A deleted object leaves only its description.
fn chunks_in_nats(w: &World) -> u64 {
    let count = r#"
import asyncio, sys, nats
async def main():
    stream = (await nats.connect(sys.argv[1])).jetstream()
    info = await stream.stream_info("OBJ_SANDKEEP_OBJECTS", "$O.SANDKEEP_OBJECTS.C.>")
    print(len(info.state.subjects or []))
asyncio.run(main())"#;
    w.write("../count.py", count);
    let python = sandkeep_testkit::installed().join("python/bin/python");
    let url = super::url(w, "snapshot");
    w.host(&format!("{} ../count.py {url}", python.display())).parse().unwrap()
}

fn snapshots_from_before_and_after_a_switch_to_s3_are_restored_and_removed(w: &mut World) {
    let Some(mut server) = S3Server::start() else { return };
    w.host(&noise("large", 300));
    let before = push(w, "before");
    let in_nats = chunks_in_nats(w);
    assert!(in_nats > 0);

    w.set("SANDKEEP_S3_URL", &format!("{}/{}/cluster", server.tls_url(), S3Server::BUCKET));
    w.spawn_service("snapshot", "SANDKEEP_HOME=$TOP/unused").finish().refuses(1, "_KEY_ID");
    w.set("SANDKEEP_S3_KEY_ID", S3Server::KEY_ID);
    w.set("SANDKEEP_S3_SECRET", S3Server::SECRET);
    w.restart_services(Signal::TERM);
    w.host("echo new > untrusted; sandkeep snapshot create --label untrusted");
    let untrusted = w.tree(".");
    w.sandkeep("snapshot push untrusted").refuses(1, "certificate");
    w.set("SSL_CERT_FILE", &server.certificate().to_string_lossy());
    w.restart_services(Signal::TERM);
    let after = push(w, "after");
    assert!(parcels_in(&server) > 0 && chunks_in_nats(w) == in_nats);
    w.host("sandkeep snapshot verify");

    // A copy from a node that is up passes through the bucket, and leaves nothing there.
    let pushed = parcels_in(&server);
    assert_a_new_node_restores(w, "first", "untrusted", &untrusted);
    assert_eq!(parcels_in(&server), pushed);

    // The later snapshot has objects in both places.
    w.kill_service("runtime");
    assert_a_new_node_restores(w, "second", "before", &before);
    assert_a_new_node_restores(w, "third", "after", &after);
    let _unswitched = start_node(w, "unswitched", "SANDKEEP_S3_URL=");
    w.sandkeep("--node unswitched -n project snapshot restore after --to lost")
        .refuses(1, "SANDKEEP_S3_URL");

    w.restart_services(Signal::KILL);
    w.host("sandkeep snapshot delete before; sandkeep snapshot prune");
    assert!(parcels_in(&server) > 0 && chunks_in_nats(w) > 0);
    w.host("sandkeep snapshot delete after; sandkeep snapshot prune");
    assert_eq!((parcels_in(&server), chunks_in_nats(w)), (0, 0));

    // Only pushes need the server.
    server.kill();
    w.restart_services(Signal::TERM);
    w.run("rm large");
    w.host("sandkeep undo; sandkeep snapshot create --label late");
    w.assert_tree(".", &after);
    w.sandkeep("snapshot push late").refuses(1, "cannot use the object store https://");
    w.sandkeep("snapshot prune")
        .refuses(1, "cannot use the object store https://")
        .says("own store was pruned");
}
