//! The runtime service, with the two that it calls, on a bus in this process.

#![cfg(test)]

use std::fs;
use std::time::Duration;

use sandkeep_protocol::node::{
    ForgetNode, MakeWorkspaceDir, NodeState, RenewWorkspaceDir, SetNodeState,
};
use sandkeep_protocol::runtime::{
    Apply, Create, Destroy, Fork, NewWorkspace, PrivateDir, RestoreSnapshot, Sandbox, TakeSnapshot,
};
use sandkeep_protocol::streams::ReadStream;
use sandkeep_service::Serving;
use sandkeep_testkit::{TestNode, wait_until};
use sandkeep_types::{ErrorKind, HostPath, Result, StreamId};

async fn start() -> (TestNode, [Serving; 3]) {
    let node = TestNode::start();
    let services = tokio::try_join!(
        sandkeep_policy_service::start(node.link.clone(), node.environment.clone()),
        sandkeep_snapshot_service::start(node.link.clone(), node.environment.clone()),
        sandkeep_runtime_service::start(node.link.clone(), node.environment.clone()),
    );
    (node, services.unwrap().into())
}

async fn create(node: &TestNode, directory: &str) -> Result<Sandbox> {
    let workspace = NewWorkspace { path: HostPath::new(node.directory(directory))?, home: None };
    node.link
        .call(Create {
            name: "box".parse()?,
            workspace,
            container: None,
            settings: Default::default(),
        })
        .await
}

fn write(sandbox: &Sandbox, text: &str) {
    fs::write(sandbox.workspace.join("file"), text).unwrap();
}

fn read(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.workspace.join("file")).unwrap()
}

#[tokio::test]
async fn a_name_is_one_sandboxs_until_that_is_destroyed() {
    let (node, _services) = start().await;
    let (first, second) = tokio::join!(create(&node, "first"), create(&node, "second"));
    let (made, refused) = if first.is_ok() { (first, second) } else { (second, first) };
    assert_eq!(refused.unwrap_err().kind, ErrorKind::Conflict);
    node.link
        .call(Destroy { sandbox: made.unwrap().id, purge: false, workspace: Default::default() })
        .await
        .unwrap();
    create(&node, "third").await.unwrap();
}

#[tokio::test]
async fn a_restore_first_keeps_what_it_overwrites() {
    let (node, _services) = start().await;
    let sandbox = create(&node, "project").await.unwrap();
    write(&sandbox, "old");
    node.link
        .call(TakeSnapshot { sandbox: sandbox.id, label: None, roots: Vec::new() })
        .await
        .unwrap();
    write(&sandbox, "unsaved");
    let restore = |snapshot, dry_run| {
        node.link.call(RestoreSnapshot {
            sandbox: sandbox.id,
            snapshot,
            dry_run,
            keeps_container: false,
        })
    };
    assert_eq!(
        (restore(None, true).await.unwrap().safety, read(&sandbox)),
        (None, "unsaved".into())
    );
    let safety = restore(None, false).await.unwrap().safety.unwrap();
    assert_eq!(read(&sandbox), "old");
    restore(Some(safety.to_string()), false).await.unwrap();
    assert_eq!(read(&sandbox), "unsaved");
}

#[tokio::test]
async fn a_fork_is_merged_by_line_and_a_conflict_changes_nothing() {
    let (node, _services) = start().await;
    let sandbox = create(&node, "project").await.unwrap();
    write(&sandbox, "a\nb\nc\nd\ne\n");
    let fork = Fork::of_present(sandbox.id, "try".parse().unwrap(), Vec::new());
    let fork = node.link.call(fork).await.unwrap().sandbox;
    let apply = || node.link.call(Apply { fork: fork.id, force: false, dry_run: false });
    write(&fork, "fork\nb\nc\nd\ne\n");
    write(&sandbox, "mine\nb\nc\nd\ne\n");
    assert_eq!(apply().await.unwrap_err().kind, ErrorKind::Conflict);
    assert_eq!(read(&sandbox), "mine\nb\nc\nd\ne\n");
    write(&sandbox, "a\nb\nc\nd\nmine\n");
    apply().await.unwrap();
    assert_eq!(read(&sandbox), "fork\nb\nc\nd\nmine\n");
}

#[tokio::test]
async fn a_stream_that_it_does_not_have_is_explained() {
    let (node, _services) = start().await;
    let read = ReadStream { stream: StreamId::random().unwrap(), part: 0, close_stdout: false };
    assert!(node.link.call(read).await.unwrap_err().message.contains("lost touch"));
}

#[tokio::test]
async fn a_directory_that_no_sandbox_comes_for_is_removed() {
    let (node, _services) = start().await;
    let reserve = async |name: &str| {
        let (name, settings) = (name.parse().unwrap(), Default::default());
        node.link
            .call(MakeWorkspaceDir { name, settings, max_load: None, lease: None })
            .await
            .unwrap()
    };
    let [abandoned, waiting, used] = [reserve("a").await, reserve("b").await, reserve("c").await];
    let (name, workspace) = ("c".parse().unwrap(), NewWorkspace { path: used.clone(), home: None });
    node.link
        .call(Create { name, workspace, container: None, settings: Default::default() })
        .await
        .unwrap();
    let renew = |path: &HostPath| {
        node.link.call(RenewWorkspaceDir { path: path.clone(), lease: Duration::from_millis(1) })
    };
    assert_eq!(renew(&used).await.unwrap_err().kind, ErrorKind::NotFound);
    renew(&abandoned).await.unwrap();
    let gone =
        tokio::task::spawn_blocking(move || wait_until("it has gone", || !abandoned.exists()));
    gone.await.unwrap();
    assert!(waiting.exists() && used.exists());
}

#[tokio::test]
async fn a_node_that_is_in_no_cluster_is_neither_drained_nor_forgotten() {
    let (node, _services) = start().await;
    let drained = node.link.call(SetNodeState { state: NodeState::Drained }).await;
    let forgotten = node.link.call(ForgetNode { node: node.link.node().clone() }).await;
    for refused in [drained, forgotten] {
        assert_eq!(refused.unwrap_err().message, "only a cluster has other nodes");
    }
    create(&node, "project").await.unwrap();
}

#[tokio::test]
async fn a_private_directory_that_was_made_again_after_a_purge_is_removed() {
    let (node, _services) = start().await;
    let sandbox = create(&node, "project").await.unwrap().id;
    let private = node.link.call(PrivateDir { sandbox }).await.unwrap().path;
    node.link.call(Destroy { sandbox, purge: true, workspace: Default::default() }).await.unwrap();
    fs::create_dir_all(private.join("home")).unwrap();
    assert_eq!(node.link.call(PrivateDir { sandbox }).await.unwrap_err().kind, ErrorKind::NotFound);
    let gone = tokio::task::spawn_blocking(move || wait_until("it has gone", || !private.exists()));
    gone.await.unwrap();
}

#[tokio::test]
async fn a_directory_among_the_nodes_own_must_have_been_reserved() {
    let (node, _services) = start().await;
    let (name, settings) = ("a".parse().unwrap(), Default::default());
    let reserve = MakeWorkspaceDir { name, settings, max_load: None, lease: None };
    let reserved = node.link.call(reserve).await.unwrap();
    let create_at = |path| {
        let (name, workspace) = ("a".parse().unwrap(), NewWorkspace { path, home: None });
        node.link.call(Create { name, workspace, container: None, settings: Default::default() })
    };
    let other = HostPath::new(reserved.with_file_name("b")).unwrap();
    assert_eq!(create_at(other).await.unwrap_err().kind, ErrorKind::NotFound);
    assert_eq!(create_at(reserved.clone()).await.unwrap().workspace, reserved);
}
