//! Deleting the events that are past their retention, and that nothing needs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_bus::{Expect, Seq};
use sandkeep_protocol::event::{Data, Event, EventData, NameClaimed, SandboxDestroyed};
use sandkeep_protocol::log::{ExpireEvents, LogPruned};
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::subject;
use sandkeep_protocol::users::QuotaClaimed;
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::fold_log;
use sandkeep_types::{Partition, Position, Result, RunId, SandboxId, Timestamp, Version};

use crate::Snapshots;
use crate::manifests::Catalog;

/// So many are put on record and deleted at a time.
const BATCH: usize = 100_000;
const SEQS_PER_MESSAGE: usize = 10_000;

/// Events that are to go, in the order in which they must.
struct Doomed<'a> {
    link: &'a Link,
    before: Timestamp,
    seqs: Vec<u64>,
    deleted: u64,
}

impl Snapshots {
    pub async fn expire_events(self: Arc<Self>, link: Link, call: ExpireEvents) -> Result<u64> {
        let Some(retention) = read_config(&self.environment)?.retention.events else {
            return Ok(0);
        };
        link.bus().check_log().await?;
        let before = Timestamp::now().before(retention);
        let mut doomed = Doomed { link: &link, before, seqs: Vec::new(), deleted: 0 };
        for sandbox in call.sandboxes {
            doomed.add_of_present(sandbox).await?;
        }
        if call.of_purged {
            doomed.add_quota_claims().await?;
            doomed.add_of_purged(self.environment.nats_url.is_none()).await?;
        }
        doomed.delete().await.map(|()| doomed.deleted)
    }
}

/// The first partition gets a new last event, the record of the deletion.
fn is_last_of_further_partition(ends: &Position, seq: u64) -> bool {
    let partition = Partition::of_seq(seq);
    partition != Partition::FIRST && ends.of(partition) == seq
}

impl Doomed<'_> {
    async fn add(&mut self, seq: u64) -> Result<()> {
        self.seqs.push(seq);
        if self.seqs.len() < BATCH { Ok(()) } else { self.delete().await }
    }

    async fn delete(&mut self) -> Result<()> {
        if self.seqs.is_empty() {
            return Ok(());
        }
        // Without its newest event, a partition would seem to have gone back in time.
        let ends = self.link.end().await?;
        let seqs = self.seqs.drain(..).filter(|seq| !is_last_of_further_partition(&ends, *seq));
        let seqs: Vec<_> = seqs.map(Seq).collect();
        if !seqs.is_empty() {
            let record = LogPruned { before: self.before, events: seqs.len() as u64 };
            self.link.append(&user_wide(), &record, Expect::Any).await?;
            self.deleted += record.events;
        }
        for some in seqs.chunks(SEQS_PER_MESSAGE) {
            self.link.bus().delete(some).await?;
        }
        Ok(())
    }

    /// What stays is what the sandbox's state is made of: the manifests, the start and end of each run,
    /// its turns and its restores.
    async fn add_of_present(&mut self, sandbox: SandboxId) -> Result<()> {
        let mut events = self.link.events(&subject::event(sandbox, ">"), 0, false).await?;
        let (mut in_force, mut kept) = (HashMap::new(), None);
        let mut runs = HashMap::<RunId, (Version, Vec<u64>)>::new();
        let mut approvals = HashMap::new();
        while let Some(Event { seq, header, data }) = events.try_next().await? {
            if header.time >= self.before {
                break;
            }
            let mut note_step = |run| runs.get_mut(&run).map(|(_, steps)| steps.push(seq));
            match data {
                Data::ToolAllowed(_)
                | Data::ToolDenied(_)
                | Data::EgressAllowed(_)
                | Data::EgressDenied(_)
                | Data::KeyUsed(_) => {
                    self.add(seq).await?;
                }
                Data::ApprovalRequested(asked) if asked.expires_at < Timestamp::now() => {
                    self.add(seq).await?
                }
                Data::ApprovalRequested(asked) => _ = approvals.insert(asked.id, seq),
                Data::ApprovalSettled(settled) if !approvals.contains_key(&settled.id) => {
                    self.add(seq).await?
                }
                // The last of each says how things stood for the events that stay.
                Data::PolicyChanged(_)
                | Data::PolicyTrusted(_)
                | Data::SettingsChanged(_)
                | Data::ContainerChanged(_) => {
                    if let Some(superseded) = in_force.insert(header.kind, seq) {
                        self.add(superseded).await?;
                    }
                }
                Data::RunStarted(started) => {
                    _ = runs.insert(started.run, (started.version, Vec::new()))
                }
                Data::StepStarted(step) => _ = note_step(step.run),
                Data::StepFinished(step) => _ = note_step(step.run),
                Data::StepEndedLate(step) => _ = note_step(step.run),
                Data::RunCheckpointed(step) => _ = note_step(step.run),
                Data::RunFinished(end) => {
                    let steps = runs.remove(&end.run).filter(|(_, steps)| !steps.is_empty());
                    let Some((opening, steps)) = steps else { continue };
                    let kept: &Catalog = match &mut kept {
                        Some(kept) => kept,
                        None => kept.insert(self.catalog(sandbox).await?),
                    };
                    if kept.snapshots.range(opening..=end.version.max(opening)).next().is_none() {
                        for step in steps {
                            self.add(step).await?;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Those that this node wrote, and that a later one has replaced.
    async fn add_quota_claims(&mut self) -> Result<()> {
        let (link, mut newest) = (self.link, HashMap::new());
        let mut claims = link.events(&subject::everyones(QuotaClaimed::TYPE), 0, false).await?;
        while let Some(Event { seq, header, .. }) = claims.try_next().await? {
            let may_go = header.time < self.before && header.node == *link.node();
            if let Some((replaced, true)) = newest.insert(header.sandbox_id, (seq, may_go)) {
                self.add(replaced).await?;
            }
        }
        Ok(())
    }

    async fn catalog(&self, sandbox: SandboxId) -> Result<Catalog> {
        let mut all =
            fold_log::<Catalog>(self.link, &subject::event(sandbox, "snapshot.*")).await?;
        Ok(all.remove(&sandbox).unwrap_or_default())
    }

    /// The record of each purge goes last, so that what a crash leaves is found again.
    async fn add_of_purged(&mut self, is_only_node: bool) -> Result<()> {
        let (link, mut purges) = (self.link, HashMap::new());
        let mut ends = link.events(&subject::everyones(SandboxDestroyed::TYPE), 0, false).await?;
        while let Some(Event { seq, header, data }) = ends.try_next().await? {
            if matches!(data, Data::SandboxDestroyed(end) if end.purged)
                && header.time < self.before
                && (is_only_node || header.node == *link.node())
            {
                purges.insert(header.sandbox_id, seq);
            }
        }
        let ends = link.end().await?;
        for sandbox in Vec::from_iter(purges.keys().copied()) {
            let (newest, _) = link.last(subject::event(sandbox, ">")).await?;
            if newest.is_some_and(|it| {
                it.header.time >= self.before || is_last_of_further_partition(&ends, it.seq)
            }) {
                purges.remove(&sandbox);
            }
        }
        if purges.is_empty() {
            return Ok(());
        }
        let (names, last) =
            (subject::everyones(NameClaimed::TYPE), HashSet::<_>::from_iter(purges.values()));
        for filter in purges.keys().map(|id| subject::event(*id, ">")).chain([names]) {
            let mut events = link.events(&filter, 0, false).await?;
            while let Some(Event { seq, header, .. }) = events.try_next().await? {
                if purges.contains_key(&header.sandbox_id)
                    && header.time < self.before
                    && !last.contains(&seq)
                {
                    self.add(seq).await?;
                }
            }
        }
        self.delete().await?;
        self.seqs.extend(purges.into_values());
        Ok(())
    }
}
