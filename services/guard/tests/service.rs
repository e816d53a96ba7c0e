//! The guard service on a bus in this process.

#![cfg(test)]

use std::time::Duration;

use futures_util::TryStreamExt;
use sandkeep_agents::{CallEffect, ToolCall};
use sandkeep_policy_formats::{Stack, base, load};
use sandkeep_protocol::event::{About, Data};
use sandkeep_protocol::guard::{Approvals, Judge, Settle};
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::subject;
use sandkeep_service::Serving;
use sandkeep_testkit::{DEADLINE, TestNode};
use sandkeep_types::{ErrorKind, HostPath, SandboxId};

async fn start(node: &TestNode) -> Serving {
    sandkeep_guard_service::start(node.link.clone(), node.environment.clone()).await.unwrap()
}

fn sandbox() -> About {
    About { id: SandboxId([1; 12]), name: "box".parse().unwrap() }
}

async fn set_rules(node: &TestNode, rules: &str) {
    let layer = load("rules.yaml", format!("preset: {{name: rules}}\ntools: {rules}").as_bytes())
        .unwrap()
        .layer;
    let (_, expect) = node.link.policy_of(sandbox().id).await.unwrap();
    node.link.append(&sandbox(), &Revision::of(vec![base(), layer]), expect).await.unwrap();
}

fn judge(patience: Duration) -> Judge {
    let call = ToolCall {
        agent: "claude".parse().unwrap(),
        tool: "Deploy".into(),
        key: "1".into(),
        argument: String::new(),
        effect: CallEffect::Named,
        targets: Vec::new(),
        urls: Vec::new(),
        script: None,
    };
    let stack = Stack { workspace: Some(HostPath::new("/project").unwrap()), ..Stack::default() };
    Judge { sandbox: sandbox(), call, stack, confined: None, patience }
}

#[tokio::test]
async fn each_verdict_goes_by_the_newest_layers_and_is_on_record() {
    let node = TestNode::start();
    let _service = start(&node).await;
    assert!(node.link.call(judge(DEADLINE)).await.unwrap().is_none());
    set_rules(&node, "{deny: [{tool: Deploy}]}").await;
    assert!(node.link.call(judge(DEADLINE)).await.unwrap().is_some());
    let events = node.link.events(&subject::event(sandbox().id, "tool.*"), 0, false).await.unwrap();
    let kinds: Vec<_> = events.map_ok(|event| event.header.kind).try_collect().await.unwrap();
    assert_eq!(kinds, ["tool.allowed", "tool.denied"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_verdict_goes_by_layers_that_were_replaced_before_it_was_asked_for() {
    let node = TestNode::start();
    let _service = start(&node).await;
    let others = async {
        loop {
            let calls = (0..8).map(|_| node.link.call(judge(DEADLINE)));
            futures_util::future::try_join_all(calls).await.unwrap();
        }
    };
    let changes = async {
        for round in 0..40 {
            // Now and then there are more changes than a look reads.
            let denies = round % 2 == 0;
            for _ in 0..if round % 13 == 0 { 10 } else { 1 } {
                set_rules(&node, if denies { "{deny: [{tool: Deploy}]}" } else { "{}" }).await;
            }
            for _ in 0..3 {
                assert_eq!(node.link.call(judge(DEADLINE)).await.unwrap().is_some(), denies);
            }
        }
    };
    tokio::select! { () = changes => {}, () = others => {} }
}

#[tokio::test]
async fn an_ask_waits_for_one_answer_from_any_replica() {
    let node = TestNode::start();
    let _replicas = [start(&node).await, start(&node).await];
    set_rules(&node, "{ask: [{tool: Deploy}]}").await;
    let mut asks = node
        .link
        .events(&subject::event(sandbox().id, "approval.requested"), 0, true)
        .await
        .unwrap();
    for allow in [true, false] {
        let answer = async {
            let Data::ApprovalRequested(ask) = asks.try_next().await.unwrap().unwrap().data else {
                unreachable!()
            };
            node.link.call(Settle { id: ask.id.to_string(), allow }).await.unwrap();
            node.link.call(Settle { id: ask.id.to_string(), allow: !allow }).await.unwrap_err()
        };
        let (denial, second_answer) = tokio::join!(node.link.call(judge(DEADLINE)), answer);
        assert_eq!((denial.unwrap().is_none(), second_answer.kind), (allow, ErrorKind::NotFound));
    }
}

#[tokio::test]
async fn an_ask_that_nobody_answers_is_a_denial() {
    let node = TestNode::start();
    let _service = start(&node).await;
    set_rules(&node, "{ask: [{tool: Deploy}]}").await;
    assert!(
        node.link
            .call(judge(Duration::ZERO))
            .await
            .unwrap()
            .unwrap()
            .reason
            .contains("nobody answered")
    );
    assert!(node.link.call(Approvals {}).await.unwrap().is_empty());
}
