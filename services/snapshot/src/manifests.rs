//! Snapshots as events: numbering, naming and forgetting them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_bus::{Expect, Seq};
use sandkeep_fault::point;
use sandkeep_protocol::container::Contents;
use sandkeep_protocol::event::{Data, Event, EventData, SnapshotPruned};
use sandkeep_protocol::snapshot::{
    Containers, Find, Forget, ListSnapshots, Manifest, RecordSnapshot, Snapshot, Trees, Which,
};
use sandkeep_protocol::subject;
use sandkeep_protocol::transfer::CatchUp;
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::{CONFLICT_RETRIES, Projection};
use sandkeep_timeline::{Retention, SnapshotKind};
use sandkeep_tree::Dir;
use sandkeep_types::{
    Error, ErrorKind, IoContext, NodeName, Result, SandboxId, SnapshotId, Timestamp, Version,
    did_you_mean, printable,
};
use serde::{Deserialize, Serialize};

use crate::budget::stored;
use crate::homes::moved_to;
use crate::{Snapshots, logs};

const PAGE: usize = 1000;
const VERSIONS_PER_TOMBSTONE: usize = 50_000;

/// One sandbox's snapshots, each with the sequence of its manifest.
#[derive(Default)]
pub struct Catalog {
    pub snapshots: BTreeMap<Version, (u64, Snapshot)>,
    pub node: Option<NodeName>,
    /// The manifest that the next number follows. It stays in the log even when it is pruned.
    newest: Option<(Version, u64)>,
}

#[derive(Serialize, Deserialize)]
pub enum Fact {
    Created(Box<Snapshot>, NodeName),
    Pruned(Vec<Version>),
}

impl Projection for Catalog {
    const NAME: &'static str = "catalogs-2";
    const TYPES: &'static [&'static str] = &["snapshot.created", "snapshot.pruned"];
    type Fact = Fact;

    fn fact(Event { header, data, .. }: Event) -> Option<(SandboxId, Fact)> {
        let fact = match data {
            Data::SnapshotCreated(manifest) => {
                Fact::Created(Box::new(manifest.snapshot), header.node)
            }
            Data::SnapshotPruned(pruned) => Fact::Pruned(pruned.versions),
            _ => return None,
        };
        Some((header.sandbox_id, fact))
    }

    fn apply(&mut self, seq: u64, fact: Fact) {
        match fact {
            Fact::Created(snapshot, node) => {
                (self.newest, self.node) = (Some((snapshot.version, seq)), Some(node));
                self.snapshots.insert(snapshot.version, (seq, *snapshot));
            }
            Fact::Pruned(versions) => versions.iter().for_each(|v| drop(self.snapshots.remove(v))),
        }
    }
}

impl Catalog {
    pub fn newest_tree(&self) -> Option<Dir> {
        self.snapshots.values().next_back().map(|(_, snapshot)| snapshot.tree)
    }

    /// The newest tree that has all of `root`, or failing that a part of it.
    pub fn newest_tree_with(&self, root: &Path) -> Option<Dir> {
        let newest = |fits: &dyn Fn(&Path) -> bool| {
            let mut all = self.snapshots.values().map(|(_, snapshot)| snapshot);
            all.rfind(|it| it.roots.iter().any(|other| fits(other))).map(|it| it.tree)
        };
        newest(&|other| root.starts_with(other))
            .or_else(|| newest(&|other| other.starts_with(root)))
    }

    fn labelled(&self, name: &str) -> Option<&(u64, Snapshot)> {
        (self.snapshots.values())
            .rfind(|(_, snapshot)| snapshot.label.as_ref().is_some_and(|l| l.as_str() == name))
    }

    /// The sequence of the manifest that `name` names.
    fn resolve(&self, name: Option<&str>) -> Result<u64> {
        let listed = "`sandkeep snapshot list` shows them";
        let all = || self.snapshots.values();
        let Some(name) = name else {
            let by_hand = all().rfind(|(_, snapshot)| snapshot.kind == SnapshotKind::Manual);
            return by_hand.or(all().next_back()).map(|(seq, _)| *seq).ok_or_else(|| {
                Error::not_found("there is no snapshot yet")
                    .hint("`sandkeep snapshot create` takes one")
            });
        };
        if let Ok(version) = name.parse::<Version>() {
            return self.snapshots.get(&version).map(|(seq, _)| *seq).ok_or_else(|| {
                let was = version.0 > 0 && self.newest.is_some_and(|(last, _)| version <= last);
                let why = if was { ": it was deleted, or has expired" } else { "" };
                Error::not_found(format!("there is no snapshot {version}{why}")).hint(listed)
            });
        }
        let mut by_id = all().filter(|(_, snapshot)| snapshot.id.starts_with(name));
        match (self.labelled(name), by_id.next(), by_id.next()) {
            (Some((seq, _)), ..) | (None, Some((seq, _)), None) => Ok(*seq),
            (None, None, _) => {
                let guess = did_you_mean(name, all().flat_map(|(_, snapshot)| &snapshot.label));
                let message =
                    format!("no snapshot has the label or id `{}`{guess}", printable(name));
                Err(Error::not_found(message).hint(listed))
            }
            _ => Err(Error::refused(format!("several snapshots have ids that start with {name}"))
                .hint("give more of the id, or a number such as v3")),
        }
    }

    fn select(&self, which: &Which, retention: Retention) -> Vec<Version> {
        match which {
            Which::All => self.snapshots.keys().copied().collect(),
            Which::These(versions) => versions.clone(),
            Which::Expired => {
                let all = self.snapshots.values().map(|(_, snapshot)| stored(snapshot));
                retention.expired(&all.collect::<Vec<_>>(), Timestamp::now())
            }
        }
    }
}

impl Snapshots {
    pub async fn record(self: Arc<Self>, link: Link, call: RecordSnapshot) -> Result<Snapshot> {
        let id = call.sandbox.id;
        if let Some(label) = &call.label {
            let taken = |all: &Catalog| all.labelled(label.as_str()).map(|(_, one)| one.version);
            if let Some(version) = self.catalogs.read(&link, id, taken).await? {
                return Err(Error::conflict(format!("{version} already has the label `{label}`"))
                    .hint(format!("pick another, or `sandkeep snapshot delete {version}`")));
            }
        }
        let snapshot = Snapshot {
            id: SnapshotId::random()?,
            version: Version(1),
            label: call.label,
            kind: call.kind,
            created_at: Timestamp::now(),
            run: call.run,
            policy_digest: call.policy.digest,
            tree: call.tree,
            container: call.container.as_ref().map(|state| Box::new(state.contents.clone())),
            kept: call.kept,
            roots: call.roots,
        };
        let creation = call.container.map(|state| state.creation);
        let (exclusions, policy) = (call.exclusions, call.policy);
        let mut manifest =
            Manifest { snapshot, exclusions, policy, creation, has_attributes: true };
        let mut retries = 0..CONFLICT_RETRIES;
        loop {
            let (last, expect) = link.last(subject::event(id, Manifest::TYPE)).await?;
            // A node that was given up for lost may come back in the middle of a checkpoint.
            if self.environment.nats_url.is_some()
                && last.as_ref().is_some_and(|last| last.header.node != *link.node())
                && let Some(home) = moved_to(&link, id).await?.filter(|home| home != link.node())
            {
                let name = &call.sandbox.name;
                return Err(Error::refused(format!("{name} is on the node {home} by now")));
            }
            if let Some(Data::SnapshotCreated(last)) = last.map(|event| event.data) {
                let state = |one: &Snapshot| {
                    (one.kind, one.run, one.tree, one.policy_digest, one.container.clone())
                };
                if call.or_newest
                    && manifest.snapshot.kept.is_empty()
                    && state(&last.snapshot) == state(&manifest.snapshot)
                {
                    return Ok(last.snapshot);
                }
                manifest.snapshot.version = Version(last.snapshot.version.0 + 1);
            }
            match self.catalogs.append(&link, &call.sandbox, &manifest, expect).await {
                Err(error) if error.kind == ErrorKind::Conflict && retries.next().is_some() => {}
                appended => break appended?,
            }
        }
        if let Some(newest) = self.catalogs.log_mark()
            && let Err(error) = logs::advance(&self.log_marker, newest)
        {
            tracing::warn!("{error}");
        }
        Ok(manifest.snapshot)
    }

    /// The index hears at once only of this node's own snapshots.
    async fn hear_of(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        if self.environment.nats_url.is_none() {
            return Ok(());
        }
        let home = match moved_to(link, sandbox).await? {
            None => self.catalogs.read(link, sandbox, |all: &Catalog| all.node.clone()).await?,
            moved => moved,
        };
        if home.as_ref() == Some(link.node()) {
            Ok(())
        } else {
            self.catalogs.catch_up_on(link, sandbox).await
        }
    }

    pub async fn catch_up(self: Arc<Self>, link: Link, call: CatchUp) -> Result<()> {
        self.catalogs.catch_up_on(&link, call.sandbox).await
    }

    pub async fn list(self: Arc<Self>, link: Link, call: ListSnapshots) -> Result<Vec<Snapshot>> {
        self.hear_of(&link, call.sandbox).await?;
        let page = |all: &Catalog| {
            let later = all.snapshots.range((Excluded(call.after), Unbounded));
            later.take(PAGE).map(|(_, (_, snapshot))| snapshot.clone()).collect()
        };
        self.catalogs.read(&link, call.sandbox, page).await
    }

    pub async fn find(self: Arc<Self>, link: Link, call: Find) -> Result<Manifest> {
        self.hear_of(&link, call.sandbox).await?;
        let resolve = |all: &Catalog| all.resolve(call.name.as_deref());
        let seq = self.catalogs.read(&link, call.sandbox, resolve).await??;
        let subject = subject::event(call.sandbox, Manifest::TYPE);
        match link.events(&subject, seq, false).await?.try_next().await? {
            Some(Event { seq: found, data: Data::SnapshotCreated(manifest), .. })
                if found == seq =>
            {
                Ok(manifest)
            }
            _ => Err(Error::damaged(format!("the snapshot's manifest, event {seq}, is gone"))),
        }
    }

    pub async fn trees(self: Arc<Self>, link: Link, call: Trees) -> Result<Vec<Option<Dir>>> {
        // Runtime asks for none to learn whether this service is up. That must not read a history.
        if call.versions.is_empty() {
            return Ok(Vec::new());
        }
        let trees = |all: &Catalog| {
            let tree = |version| all.snapshots.get(version).map(|(_, snapshot)| snapshot.tree);
            call.versions.iter().map(tree).collect()
        };
        self.catalogs.read(&link, call.sandbox, trees).await
    }

    pub async fn containers(
        self: Arc<Self>,
        link: Link,
        call: Containers,
    ) -> Result<Vec<Option<Contents>>> {
        let contents = |all: &Catalog| {
            let of = |version| all.snapshots.get(version)?.1.container.as_deref().cloned();
            call.versions.iter().map(of).collect()
        };
        self.catalogs.read(&link, call.sandbox, contents).await
    }

    /// The tombstone comes first, so that a crash leaves no index with a snapshot that is gone.
    pub async fn forget(self: Arc<Self>, link: Link, call: Forget) -> Result<u64> {
        let config = read_config(&self.environment)?.retention;
        let retention =
            Retention { checkpoints: config.checkpoints, runs: config.runs, safety: config.safety };
        let select = |all: &Catalog| {
            let versions = all.select(&call.which, retention).into_iter();
            let versions = versions
                .filter(|version| *version < call.keep_from && !call.keep.contains(version));
            let doomed = versions.filter_map(|v| Some((v, all.snapshots.get(&v)?.0)));
            (doomed.collect::<Vec<_>>(), all.newest.map(|(_, seq)| seq))
        };
        let (doomed, newest) = self.catalogs.read(&link, call.sandbox.id, select).await?;
        if !doomed.is_empty() {
            // To delete from a damaged page would hide the damage.
            link.bus().check_log().await?;
        }
        for some in doomed.chunks(VERSIONS_PER_TOMBSTONE) {
            let versions = some.iter().map(|(version, _)| *version).collect();
            let tombstone = SnapshotPruned { versions };
            self.catalogs.append(&link, &call.sandbox, &tombstone, Expect::Any).await?;
            let seqs = some.iter().map(|(_, seq)| *seq).filter(|seq| Some(*seq) != newest);
            point("delete manifests").cannot(|| "write the event log")?;
            link.bus().delete(&seqs.map(Seq).collect::<Vec<_>>()).await?;
        }
        Ok(doomed.len() as u64)
    }
}
