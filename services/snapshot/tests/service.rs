//! The snapshot service on a bus in this process.

#![cfg(test)]

use std::fs;

use sandkeep_protocol::snapshot::{Check, DiffTrees, Scan, Write};
use sandkeep_protocol::{Dir, PathSet};
use sandkeep_service::Serving;
use sandkeep_testkit::TestNode;
use sandkeep_types::{Digest, ErrorKind, HostPath, RestoreId, SandboxId};

async fn start() -> (TestNode, Serving, HostPath) {
    let node = TestNode::start();
    let service = sandkeep_snapshot_service::start(node.link.clone(), node.environment.clone())
        .await
        .unwrap();
    let workspace = HostPath::new(node.directory("project")).unwrap();
    (node, service, workspace)
}

async fn scan(node: &TestNode, workspace: &HostPath) -> Dir {
    let scan = Scan {
        sandbox: SandboxId([1; 12]),
        workspace: workspace.clone(),
        full: false,
        protected: Vec::new(),
        previous: None,
        live: Vec::new(),
        roots: Vec::new(),
    };
    node.link.call(scan).await.unwrap().tree
}

#[tokio::test]
async fn what_differs_between_two_scans_is_listed_and_can_be_written_back() {
    let (node, _service, workspace) = start().await;
    for name in ["changed", "deleted", "same"] {
        fs::write(workspace.join(name), "old").unwrap();
    }
    let before = scan(&node, &workspace).await;
    fs::write(workspace.join("changed"), "new").unwrap();
    fs::rename(workspace.join("deleted"), workspace.join("made")).unwrap();
    let after = scan(&node, &workspace).await;

    let diff =
        DiffTrees { trees: [before, after], paths: PathSet::ALL, after: None, contents: false };
    let changes = node.link.call(diff).await.unwrap().changes;
    assert_eq!(
        Vec::from_iter(changes.iter().map(|one| one.path.to_string())),
        ["changed", "deleted", "made"]
    );

    let write = Write {
        like: None,
        workspace: workspace.clone(),
        trees: [after, before],
        keep_times: false,
        restore: RestoreId::random().unwrap(),
    };
    node.link.call(write).await.unwrap();
    assert_eq!(fs::read_to_string(workspace.join("changed")).unwrap(), "old");
    assert!(workspace.join("deleted").exists() && !workspace.join("made").exists());
}

#[tokio::test]
async fn a_tree_that_the_store_lacks_fails_its_check() {
    let (node, _service, workspace) = start().await;
    let empty = scan(&node, &workspace).await;
    fs::write(workspace.join("file"), "text").unwrap();
    let stored = scan(&node, &workspace).await;
    node.link.call(Check { from: empty, to: stored }).await.unwrap();
    let lacking = Dir { listing: Digest::of(b"never stored"), ..stored };
    assert_eq!(
        node.link.call(Check { from: empty, to: lacking }).await.unwrap_err().kind,
        ErrorKind::Damaged
    );
}
