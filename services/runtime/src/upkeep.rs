//! What the node does unasked: recovering after a crash, closing dead runs, and retention.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sandkeep_confine::{Process, ProcessId};
use sandkeep_protocol::log::ExpireEvents;
use sandkeep_protocol::runtime::{Heal, Prune, Pruned, Sandbox};
use sandkeep_protocol::snapshot::{
    Collect, Collected, Forget, RetentionNeeds, Scrub, Verified, Verify, Which,
};
use sandkeep_rpc::Link;
use sandkeep_types::{ErrorKind, Result, SandboxId};
use tokio::sync::oneshot;

use crate::Runtime;
use crate::registry::Entry;
use crate::timeline::Timeline;

/// Until a killed run is closed, what it planted stays in the workspace.
const LOOK_FOR_DEAD_RUNS: Duration = Duration::from_millis(250);
const CLEAR_UP: Duration = Duration::from_millis(500);
const QUIET: Duration = Duration::from_secs(60);
/// The node reads one pack back each time that it has been quiet for this long.
const SCRUB_PAUSE: Duration = Duration::from_secs(5);
const SANDBOXES_PER_MESSAGE: usize = 10_000;
const RETENTION_EVERY: Duration = Duration::from_secs(3600);

impl Runtime {
    pub async fn keep_up(self: &Arc<Self>, link: &Link, mut stopping: oneshot::Receiver<()>) {
        let everyone = self.local_entries(link, |sandbox| !sandbox.destroyed).await;
        let mut unsettled: Vec<_> = everyone.iter().flatten().map(|one| one.sandbox.id).collect();
        let (mut quiet_since, mut activity) = (Instant::now(), 0);
        let [mut retention_due, mut plans_due, mut scrub_due] = [Instant::now(); 3];
        let (mut floor, mut events_due) = (0, Instant::now() + QUIET);
        loop {
            unsettled.extend(self.take_dead());
            let mut again = Vec::new();
            for sandbox in unsettled {
                match self.tidy(link, sandbox).await {
                    // The other services may be starting too.
                    Err(error) if error.kind == ErrorKind::Unavailable => again.push(sandbox),
                    Err(error) => tracing::warn!(%sandbox, "{error}"),
                    Ok(()) => {}
                }
            }
            unsettled = again;
            if Instant::now() >= plans_due
                && let Err(error) = self.roll_back_abandoned(link).await
                && error.kind != ErrorKind::Unavailable
            {
                tracing::warn!("cannot roll back a plan: {error}");
                plans_due = Instant::now() + QUIET;
            }

            if let Err(error) = self.end_expired(link).await {
                tracing::warn!("cannot look for sandboxes whose time is up: {error}");
            }
            if self.garbage_since.lock().take_if(|at| at.elapsed() >= QUIET).is_some() {
                self.has_garbage.store(true, Ordering::Relaxed);
            }
            let was_active = std::mem::replace(&mut activity, self.locks.activity()) != activity;
            if was_active {
                quiet_since = Instant::now();
            }
            if (was_active || self.has_garbage.load(Ordering::Relaxed))
                && let Err(error) = self.keep_to_budget(link, &mut floor).await
                && error.kind != ErrorKind::Unavailable
            {
                tracing::warn!("cannot keep the store to its budget: {error}");
            }
            if quiet_since.elapsed() >= SCRUB_PAUSE && Instant::now() >= scrub_due {
                let scrubbed = self
                    .scrub(link)
                    .await
                    .inspect_err(|error| tracing::warn!("cannot check the store: {error}"));
                scrub_due = Instant::now()
                    + if scrubbed.unwrap_or(false) { SCRUB_PAUSE } else { RETENTION_EVERY };
            }
            // It takes no lock, so a node that is never quiet does it too.
            if Instant::now() >= events_due {
                events_due = Instant::now() + RETENTION_EVERY;
                let (runtime, link) = (Arc::clone(self), link.clone());
                tokio::spawn(async move {
                    if let Err(error) = runtime.expire_events(&link).await {
                        tracing::warn!("cannot delete old events: {error}");
                    }
                });
            }
            if quiet_since.elapsed() >= QUIET && Instant::now() >= retention_due {
                retention_due = Instant::now() + RETENTION_EVERY;
                match self.expire(link).await {
                    Ok(0) => {}
                    Ok(_) => self.try_to_free_space(link).await,
                    Err(error) => tracing::warn!("cannot apply retention: {error}"),
                }
            }
            if tokio::time::timeout(LOOK_FOR_DEAD_RUNS, &mut stopping).await.is_ok() {
                return;
            }
        }
    }

    /// Removes what no sandbox uses. It may wait for other nodes, so it goes on beside [`Self::keep_up`].
    pub async fn clear_up(&self, link: &Link) -> ! {
        loop {
            let outcomes = tokio::join!(
                self.release_expired(link),
                self.clear_leftovers(link),
                self.stop_idle_containers(link)
            );
            let mut pause = CLEAR_UP;
            for error in <[_; 3]>::from(outcomes).into_iter().filter_map(Result::err) {
                if error.kind != ErrorKind::Unavailable {
                    tracing::warn!("cannot clear up: {error}");
                    pause = QUIET;
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// For objects and images that have become garbage, while nobody waits for the space.
    pub fn collect_later(&self) {
        self.garbage_since.lock().get_or_insert_with(Instant::now);
    }

    /// Returns whether more is due.
    async fn scrub(self: &Arc<Self>, link: &Link) -> Result<bool> {
        let damaged = link.call(Scrub {}).await?;
        if damaged > Some(0) {
            let Verified { healed_objects, damaged_objects, .. } =
                Arc::clone(self).heal(link.clone(), Heal { sandbox: None }).await?;
            let notice = format!(
                "the store was damaged, so check its disk. {healed_objects} objects were stored again and {damaged_objects} could not be; `sandkeep snapshot verify` says more"
            );
            tracing::warn!("{notice}");
            let _ = std::fs::write(self.environment.daemon_notice(), notice);
        }
        Ok(damaged.is_some())
    }

    fn take_dead(&self) -> Vec<SandboxId> {
        let mut watched = self.watched.lock();
        let is_dead = |processes: &mut [ProcessId; 2]| !processes.iter().any(ProcessId::is_alive);
        let dead = watched
            .iter_mut()
            .filter_map(|((sandbox, _), one)| one.take_if(is_dead).map(|_| *sandbox));
        dead.collect()
    }

    /// Ends what was left half done, and looks after the runs that go on.
    async fn tidy(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        self.note_container(link, sandbox).await?;
        let is_settled = |all: &Timeline| all.open.is_empty() && all.pending.is_none();
        if self.timelines.read(link, sandbox, is_settled).await? {
            return Ok(());
        }
        let locked = self.hold(link, sandbox).await?;
        let settled = locked.settle().await;
        for open in locked.open_runs().await?.into_iter().filter(|open| open.is_alive()) {
            let started = open.started;
            locked.backend().await?.resume_after_crash(&started.init)?;
            self.watched
                .lock()
                .insert((sandbox, started.run), Some([started.supervisor, started.init]));
        }
        settled
    }

    pub async fn prune(self: Arc<Self>, link: Link, _: Prune) -> Result<Pruned> {
        let snapshots = self.expire(&link).await? + self.drop_surplus(&link).await?;
        self.expire_events(&link).await?;
        let Collected { freed_bytes, stored_bytes } = self.free_space(&link).await?;
        Ok(Pruned { snapshots, freed_bytes, stored_bytes })
    }

    pub async fn heal(self: Arc<Self>, link: Link, Heal { sandbox }: Heal) -> Result<Verified> {
        let lost_images = self.lost_images(&link, sandbox).await?;
        let found = link.call(Verify { sandbox }).await?;
        if found.damaged_objects == 0 {
            return Ok(Verified { lost_images, ..found });
        }
        let is_meant = |one: &Sandbox| !one.destroyed && sandbox.is_none_or(|id| id == one.id);
        for entry in self.local_entries(&link, is_meant).await? {
            let locked = self.hold(&link, entry.sandbox.id).await?;
            if locked.entry.is_in_place()
                && let Err(error) = locked.scan(true).await
            {
                tracing::warn!("cannot heal {}: {error}", entry.sandbox.name);
            }
        }
        let left = link.call(Verify { sandbox }).await?;
        let healed_objects = found.damaged_objects.saturating_sub(left.damaged_objects);
        Ok(Verified { healed_objects, lost_images, ..left })
    }

    async fn expire(&self, link: &Link) -> Result<u64> {
        for entry in self.local_entries(link, |sandbox| !sandbox.destroyed).await? {
            match self.hold(link, entry.sandbox.id).await {
                // It was purged or moved meanwhile.
                Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {}
                locked => locked?.remove_orphaned_journals().await?,
            }
        }
        let _alone = self.locks.whole_node().await;
        let mut dropped = 0;
        for entry in self.local_entries(link, |_| true).await? {
            let sandbox = entry.sandbox.about();
            let RetentionNeeds { keep_from, keep, .. } = self.needs_of(link, sandbox.id).await?;
            dropped +=
                link.call(Forget { sandbox, which: Which::Expired, keep_from, keep }).await?;
        }
        Ok(dropped)
    }

    async fn expire_events(&self, link: &Link) -> Result<()> {
        let ours = self.local_entries(link, |_| true).await?;
        for some in ours.chunks(SANDBOXES_PER_MESSAGE) {
            let sandboxes = some.iter().map(|entry| entry.sandbox.id).collect();
            link.call(ExpireEvents { sandboxes, of_purged: false }).await?;
        }
        link.call(ExpireEvents { sandboxes: Vec::new(), of_purged: true }).await.map(drop)
    }

    pub async fn needs_of(&self, link: &Link, sandbox: SandboxId) -> Result<RetentionNeeds> {
        // What was set aside may be the user's own, and then has no other copy.
        let needs = |all: &Timeline| {
            let waiting = all.waiting.values().map(|one| one.snapshots).collect::<BTreeSet<_>>();
            let keep = waiting.iter().flat_map(|span| [span.from, span.to]).collect();
            RetentionNeeds { sandbox, keep_from: all.needed_from(), keep }
        };
        self.timelines.read(link, sandbox, needs).await
    }

    pub async fn free_space(&self, link: &Link) -> Result<Collected> {
        let _alone = self.locks.whole_node().await;
        self.refresh(link).await?;
        let live = self.entries(link, |sandbox| !sandbox.destroyed).await?;
        let ids: BTreeSet<_> = live.iter().map(|entry| entry.sandbox.id).collect();
        let (mut keep, mut bases, in_transit) =
            (Vec::new(), Vec::new(), self.leftovers.sandboxes());
        for Entry { sandbox, .. } in &live {
            let is_here = self.is_home_of(link, sandbox);
            let needed = |all: &Timeline| {
                if is_here {
                    keep.extend(all.open.iter().flat_map(|open| open.started.baseline));
                    keep.extend(all.pending.iter().flat_map(|intent| [intent.from, intent.to]));
                }
                bases.extend(all.merge_bases(|fork| ids.contains(&fork)));
            };
            if is_here || in_transit.contains(&sandbox.id) {
                self.timelines.read(link, sandbox.id, needed).await?;
            }
        }
        for (state, _) in self.container_states(link).await?.iter().filter(|(_, gone)| !gone) {
            keep.extend(state.contents.volumes.values().map(|volume| volume.tree));
        }
        let collected = link.call(Collect { keep, bases, in_transit }).await?;
        self.collect_images(link).await.map_err(|error| error.context("no image was removed"))?;
        Ok(collected)
    }

    /// For when the snapshots are gone either way. `prune` reports what stands in the way.
    pub async fn try_to_free_space(&self, link: &Link) {
        if let Err(error) = self.free_space(link).await {
            tracing::warn!("{error}");
        }
    }
}
