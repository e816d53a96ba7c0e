//! The policy service on a bus in this process.

#![cfg(test)]

use futures_util::future::try_join_all;
use sandkeep_policy::LayerName;
use sandkeep_policy_formats::allow;
use sandkeep_protocol::event::About;
use sandkeep_protocol::policy::{ChangeLayers, Get, GetTrust, Init, Trust, user_wide};
use sandkeep_service::Serving;
use sandkeep_testkit::TestNode;
use sandkeep_types::{Digest, ErrorKind, SandboxId};

async fn start(node: &TestNode) -> Serving {
    sandkeep_policy_service::start(node.link.clone(), node.environment.clone()).await.unwrap()
}

fn sandbox() -> About {
    About { id: SandboxId::random().unwrap(), name: "box".parse().unwrap() }
}

fn allowing(sandbox: &About, host: &str) -> ChangeLayers {
    let add = vec![allow(&host.parse().unwrap()).unwrap()];
    ChangeLayers { sandbox: sandbox.clone(), add, remove: Vec::new(), dry_run: false }
}

async fn layers(node: &TestNode, sandbox: &About) -> Vec<String> {
    let layers = node.link.call(Get { sandbox: sandbox.id }).await.unwrap().layers;
    layers.iter().map(|layer| layer.name.to_string()).collect()
}

#[tokio::test]
async fn changes_at_the_same_time_on_two_replicas_all_apply() {
    let (node, sandbox) = (TestNode::start(), sandbox());
    let _replicas = [start(&node).await, start(&node).await];
    try_join_all(
        (0..12).map(|number| node.link.call(allowing(&sandbox, &format!("h{number}.test")))),
    )
    .await
    .unwrap();
    assert_eq!(layers(&node, &sandbox).await.len(), 13);
}

#[tokio::test]
async fn a_change_that_is_refused_or_a_dry_run_applies_nothing() {
    let (node, sandbox) = (TestNode::start(), sandbox());
    let _service = start(&node).await;
    for (name, kind) in
        [(LayerName::base(), ErrorKind::Refused), ("absent".parse().unwrap(), ErrorKind::NotFound)]
    {
        let change = ChangeLayers { remove: vec![name], ..allowing(&sandbox, "a.test") };
        assert_eq!(node.link.call(change).await.unwrap_err().kind, kind);
    }
    let dry_run = ChangeLayers { dry_run: true, ..allowing(&sandbox, "a.test") };
    assert_eq!(node.link.call(dry_run).await.unwrap().layers.len(), 2);
    assert_eq!(layers(&node, &sandbox).await, ["base"]);
}

#[tokio::test]
async fn a_sandbox_gets_the_user_wide_layers_of_the_time_when_it_was_made() {
    let (node, sandbox) = (TestNode::start(), sandbox());
    let _service = start(&node).await;
    node.link.call(allowing(&user_wide(), "early.test")).await.unwrap();
    node.link.call(Init { sandbox: sandbox.clone() }).await.unwrap();
    node.link.call(allowing(&user_wide(), "late.test")).await.unwrap();
    assert_eq!(layers(&node, &sandbox).await, ["allow-early.test-443", "base"]);
}

#[tokio::test]
async fn trust_is_one_sandboxs_and_outlasts_the_service() {
    let (node, [own, other]) = (TestNode::start(), [sandbox(), sandbox()]);
    let (first, digest) = (start(&node).await, Some(Digest::of(b"content")));
    node.link.call(Trust { sandbox: own.clone(), digest }).await.unwrap();
    first.drain().await;
    let _second = start(&node).await;
    assert_eq!(node.link.call(GetTrust { sandbox: own.id }).await.unwrap(), digest);
    assert_eq!(node.link.call(GetTrust { sandbox: other.id }).await.unwrap(), None);
}
