//! Taking, listing and looking after snapshots.

use futures_util::future::try_join_all;
use sandkeep_client::Client;
use sandkeep_policy::PathPattern;
use sandkeep_protocol::SnapshotKind;
use sandkeep_protocol::node::PushSnapshot;
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::runtime::{Heal, Prune, Pruned, Sandbox, TakeCheckpoint, TakeSnapshot};
use sandkeep_protocol::snapshot::{Find, Snapshot, Verified};
use sandkeep_types::{
    Digest, HostPath, Label, Result, RunId, SandboxId, SnapshotId, Timestamp, Version,
};
use serde::Serialize;

use crate::status::ContainerSummary;
use crate::{Session, on_node};

#[derive(Serialize)]
pub struct SnapshotItem {
    pub id: SnapshotId,
    pub version: Version,
    pub label: Option<Label>,
    pub kind: SnapshotKind,
    pub created_at: Timestamp,
    pub run: Option<RunId>,
    policy_digest: Digest,
}

impl From<Snapshot> for SnapshotItem {
    fn from(
        Snapshot { id, version, label, kind, created_at, run, policy_digest, .. }: Snapshot,
    ) -> Self {
        Self { id, version, label, kind, created_at, run, policy_digest }
    }
}

/// What a snapshot holds beside its files.
#[derive(Serialize)]
pub struct Details {
    #[serde(flatten)]
    pub item: SnapshotItem,
    pub exclusions: Vec<PathPattern>,
    pub policy: Revision,
    pub roots: Vec<HostPath>,
    pub container: Option<ContainerSummary>,
}

#[derive(Serialize)]
pub struct Pushed {
    pub version: Version,
    pub sent_bytes: u64,
}

/// It is kept until it is deleted.
pub async fn take(
    session: Session<'_>,
    sandbox: &Sandbox,
    label: Option<Label>,
) -> Result<SnapshotItem> {
    let roots = on_node::roots(session, sandbox.clone()).await?;
    session.client.call(TakeSnapshot { sandbox: sandbox.id, label, roots }).await.map(Into::into)
}

/// It expires, and a restore does not take it for one of the user's.
pub async fn checkpoint(
    session: Session<'_>,
    sandbox: &Sandbox,
    label: Option<Label>,
) -> Result<SnapshotItem> {
    let roots = on_node::roots(session, sandbox.clone()).await?;
    session.client.call(TakeCheckpoint { sandbox: sandbox.id, label, roots }).await.map(Into::into)
}

/// Oldest first. Like [`details`], it needs only the log, so the sandbox's own node may be down.
pub async fn list(client: &Client, sandbox: SandboxId) -> Result<Vec<SnapshotItem>> {
    Ok(client.on_any_node().await.snapshots(sandbox).await?.into_iter().map(Into::into).collect())
}

pub async fn details(client: &Client, sandbox: SandboxId, name: Option<String>) -> Result<Details> {
    let manifest = client.on_any_node().await.call(Find { sandbox, name }).await?;
    let (container, roots) =
        (manifest.container().map(Into::into), manifest.snapshot.roots.clone());
    Ok(Details {
        item: manifest.snapshot.into(),
        exclusions: manifest.exclusions,
        policy: manifest.policy,
        roots,
        container,
    })
}

pub async fn push(client: &Client, sandbox: SandboxId, snapshot: Option<String>) -> Result<Pushed> {
    let pushed = client.call(PushSnapshot { sandbox, snapshot }).await?;
    Ok(Pushed { version: pushed.version, sent_bytes: pushed.sent_bytes })
}

/// `nodes` has a client for each. The result is their sum.
pub async fn prune(nodes: &[Client]) -> Result<Pruned> {
    let all = try_join_all(nodes.iter().map(|node| node.call(Prune {}))).await?;
    let sum = |of: fn(&Pruned) -> u64| all.iter().map(of).sum();
    Ok(Pruned {
        snapshots: sum(|it| it.snapshots),
        freed_bytes: sum(|it| it.freed_bytes),
        stored_bytes: sum(|it| it.stored_bytes),
    })
}

/// As [`prune`]. What is damaged is stored again if a workspace still has it.
pub async fn verify(nodes: &[Client], sandbox: Option<SandboxId>) -> Result<Verified> {
    let all = try_join_all(nodes.iter().map(|node| node.call(Heal { sandbox }))).await?;
    let sum = |of: fn(&Verified) -> u64| all.iter().map(of).sum();
    Ok(Verified {
        snapshots: sum(|it| it.snapshots),
        objects: sum(|it| it.objects),
        damaged_objects: sum(|it| it.damaged_objects),
        healed_objects: sum(|it| it.healed_objects),
        lost_images: all.iter().flat_map(|it| it.lost_images.clone()).collect(),
        damaged: all.into_iter().flat_map(|it| it.damaged).collect(),
    })
}
