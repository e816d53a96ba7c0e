//! The one path by which a workspace and its policy are ever changed.
//!
//! The objects are checked, a safety snapshot is taken and the intent is recorded before a file is
//! touched. From then on the restore ends, in this process or the next, as done or as rolled back.

use sandkeep_protocol::container::ContainerState;
use sandkeep_protocol::encode;
use sandkeep_protocol::event::{RestoreFailed, RestoreStarted, SnapshotRestored};
use sandkeep_protocol::policy::{Replace, Revision};
use sandkeep_protocol::runtime::Restored;
use sandkeep_protocol::snapshot::{
    Check, Count, Counted, DiffTrees, DifferInContent, Merge, Notes, PlanMerge, Planned,
    RecordSnapshot, RefuseInUse, Snapshot, Vet, Vetted, Write,
};
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_tree::{Dir, Discard, PathSet, write_dir};
use sandkeep_types::{Error, ErrorKind, RelPath, RestoreId, Result, Version, some_of};

use crate::locked_sandbox::{LockedSandbox, Present};

/// A long run has more merges than one message holds.
const PAGE_BYTES: usize = 256 << 10;

pub struct Rewrite {
    pub action: Action,
    pub safety: RecordSnapshot,
    pub from: Dir,
    pub to: Dir,
    pub beside: Beside,
}

/// What is to be replaced beside the files.
#[derive(Default)]
pub struct Beside {
    pub policy: Option<Revision>,
    pub container: Option<ContainerState>,
}

/// Fails if the plan has a conflict that `force` does not settle.
pub fn refuse_conflicts(planned: &Planned, force: bool, cure: &str) -> Result<()> {
    match &*planned.notes.conflicts {
        paths @ [_, ..] if !force => {
            let is_repository =
                paths.iter().any(|path| planned.notes.kept_repositories.contains(path));
            let why = if is_repository { ", where somebody has committed or staged" } else { "" };
            Err(Error::conflict(format!(
                "nothing was changed: a later change conflicts in {}{why}",
                some_of(paths)
            ))
            .hint(cure))
        }
        _ => Ok(()),
    }
}

impl LockedSandbox<'_> {
    pub async fn plan(
        &self,
        present: &Present,
        merges: Vec<Merge>,
        style: Style,
        force: bool,
    ) -> Result<Planned> {
        self.plan_from(present.scanned.tree, merges, style, force).await
    }

    pub async fn plan_from(
        &self,
        tree: Dir,
        merges: Vec<Merge>,
        style: Style,
        force: bool,
    ) -> Result<Planned> {
        let mut all = Planned { tree, changed: Counted::default(), notes: Notes::default() };
        let mut merges = merges.into_iter().peekable();
        let mut pages = 0;
        while merges.peek().is_some() {
            let mut size = 0;
            let page = std::iter::from_fn(|| {
                let merge = merges.next_if(|_| size < PAGE_BYTES)?;
                size += encode(&merge).map_or(0, |bytes| bytes.len());
                Some(merge)
            });
            let plan = PlanMerge {
                present: all.tree,
                merges: page.collect(),
                style,
                force,
                leftovers_of: None,
            };
            let Planned { tree, changed, notes } = self.link.call(plan).await?;
            (all.tree, all.changed, pages) = (tree, changed, pages + 1);
            all.notes.extend(notes);
        }
        if pages > 1 {
            all.changed = self.link.call(Count { trees: [tree, all.tree] }).await?;
        }
        Ok(all)
    }

    /// Takes out of the plan what the host would run, unless one of `baselines` had it.
    pub async fn vet(
        &self,
        present: &Present,
        mut planned: Planned,
        baselines: Vec<Dir>,
        accepted: Vec<RelPath>,
    ) -> Result<Planned> {
        if self.sandbox().owner.is_some() {
            return Ok(planned);
        }
        let vet = Vet {
            workspace: self.sandbox().workspace.clone(),
            protected: self.runtime.protected_by(&present.policy)?,
            baselines,
            accepted,
            present: present.scanned.tree,
            wanted: planned.tree,
        };
        let Vetted { tree, changed, withheld } = self.link.call(vet).await?;
        (planned.tree, planned.notes.withheld) = (tree, withheld);
        Ok(Planned { changed: changed.unwrap_or(planned.changed), ..planned })
    }

    pub fn plan_nothing(&self, present: &Present) -> Planned {
        Planned {
            tree: present.scanned.tree,
            changed: Default::default(),
            notes: Default::default(),
        }
    }

    /// The answer to a request that has changed nothing.
    pub fn preview(&self, present: &Present, planned: Planned) -> Restored {
        Restored::planned(self.sandbox().clone(), present.scanned.tree, planned)
    }

    /// The caller has quiesced the workspace.
    pub async fn carry_out(
        &self,
        action: Action,
        present: Present,
        planned: Planned,
        beside: Beside,
        dry_run: bool,
    ) -> Result<Restored> {
        self.runtime.require_within_roots(&self.sandbox().workspace)?;
        let (from, to) = (present.scanned.tree, planned.tree);
        let mut report = self.preview(&present, planned);
        if let Some(policy) = &beside.policy {
            report = report.with_policy(&present.policy.layers, &policy.layers);
        }
        if let Some((now, wanted)) = present.container.as_ref().zip(beside.container.as_ref()) {
            self.runtime.check_container(self.link, Some(&now.contents), wanted).await?;
            report.container = now.contents.differences(&wanted.contents);
        }
        if from != to {
            self.refuse_in_use([from, to], Vec::new()).await?;
        }
        if dry_run {
            self.check(from, to).await?;
            return Ok(report);
        }
        self.spare_mount_points(&present, to).await?;
        let safety = self.snapshot_of(&present, SnapshotKind::Safety, None);
        let (safety, result) = self.rewrite(Rewrite { action, safety, from, to, beside }).await?;
        if !report.policy.is_empty() {
            report.enforced = self.runtime.push_policy(self.link, self.sandbox().id).await?;
        }
        Ok(Restored { safety: Some(safety), version: Some(result.version), ..report })
    }

    pub async fn refuse_in_use(&self, trees: [Dir; 2], others: Vec<RelPath>) -> Result<()> {
        self.link
            .call(RefuseInUse { workspace: self.sandbox().workspace.clone(), trees, others })
            .await
    }

    /// To replace one would take a live run's own version of a protected file from under it.
    async fn spare_mount_points(&self, present: &Present, to: Dir) -> Result<()> {
        let paths = PathSet(present.scanned.mount_points.clone());
        if paths.0.is_empty() {
            return Ok(());
        }
        let diff =
            DiffTrees { trees: [present.scanned.tree, to], paths, after: None, contents: false };
        self.link.call(diff).await?.changes.first().map_or(Ok(()), |change| {
            let path = &change.path;
            Err(Error::conflict(format!("nothing was changed: a live run has its own {path}"))
                .hint("wait until that run has ended"))
        })
    }

    /// A scan after damage was found stores again what the workspace still has.
    async fn check(&self, from: Dir, to: Dir) -> Result<()> {
        match self.link.call(Check { from, to }).await {
            Err(error) if error.kind == ErrorKind::Damaged => {
                self.scan(true).await?;
                self.link.call(Check { from, to }).await
            }
            checked => checked,
        }
    }

    /// Returns the number of the safety snapshot, and the snapshot of the result.
    pub async fn rewrite(&self, rewrite: Rewrite) -> Result<(Version, Snapshot)> {
        let Rewrite { action, safety, from, to, beside: Beside { policy, container } } = rewrite;
        let container = safety.container.clone().zip(container).map(|both| Box::new(both.into()));
        // A new fork was checked before it was made, and has nothing to lose.
        if !matches!(action, Action::Fork { .. }) || from != write_dir(&Discard, from.mode, &[])? {
            self.check(from, to).await?;
        }
        let (run, old_policy, roots) = (safety.run, safety.policy.clone(), safety.roots.clone());
        let safety = self.link.call(safety).await?.version;
        let restore = RestoreId::random()?;
        let intent =
            RestoreStarted { restore, action, safety, from, to, policy, container, run, roots };
        if let Err(error) = self.append(&intent).await {
            // It may be on record all the same, and would then be carried out later.
            return Err(self.give_up(restore, error.context("nothing was changed")).await);
        }

        let error = match self.write(&intent, [from, to]).await {
            Ok(()) => match self.complete(&intent, &[]).await {
                Ok(result) => return Ok((safety, result)),
                Err(error) => error,
            },
            Err(error) if error.kind == ErrorKind::Unavailable => error,
            Err(error) => {
                return Err(self.give_up(restore, error.context("nothing was changed")).await);
            }
        };
        // The end may be on record although its acknowledgement was lost.
        if self.timeline(|timeline| timeline.pending.is_none()).await? {
            return Err(error.context("the restore is done, but its last step reported"));
        }
        match self.roll_back(&intent, old_policy).await {
            Ok(()) => Err(self.give_up(restore, error.context("rolled back")).await),
            Err(second) => Err(Error::new(error.kind, format!("{error}; nor roll back: {second}"))
                .hint(format!(
                    "remove the cause: the next command finishes this restore, and {safety} has \
                     the workspace as it was"
                ))),
        }
    }

    /// Finishes a restore that a crash cut short.
    pub async fn recover(&self) -> Result<()> {
        let Some(intent) = self.timeline(|timeline| timeline.pending.clone()).await? else {
            return Ok(());
        };
        let _paused = self.pause().await?;
        let finish = async {
            let edited = self.edited_since(&intent).await?;
            self.converge(&intent, [intent.from, intent.to], &edited).await?;
            self.complete(&intent, &edited).await
        };
        finish.await.map(drop).map_err(|error| {
            let back = format!("`sandkeep snapshot restore {}` goes back instead", intent.safety);
            let hint = error.hint.iter().fold(back, |back, hint| format!("{hint}; {back}"));
            error.context("cannot finish a restore that was cut short").hint(hint)
        })
    }

    /// Files are swapped in whole, so one that is neither the old nor the new has been edited since
    /// the crash. It stays, as it would have after the restore's end, unless it is to be set aside.
    async fn edited_since(&self, intent: &RestoreStarted) -> Result<Vec<RelPath>> {
        if matches!(intent.action, Action::SetAside { .. }) {
            return Ok(Vec::new());
        }
        let (_, left) = self.remaining(intent, [intent.from, intent.to], &[], true).await?;
        // An older one has only lost what a power cut kept from the disk.
        let began = self.find(Some(intent.safety.to_string())).await?.snapshot.created_at;
        let is_edited = |path: &RelPath| {
            let about = path.under(&self.sandbox().workspace).symlink_metadata();
            let file = about.ok().filter(|about| about.is_file());
            file.and_then(|file| file.modified().ok()).is_some_and(|time| began < time.into())
        };
        Ok(left.notes.conflicts.into_iter().filter(is_edited).collect())
    }

    /// Records that the restore is over, and returns `error`.
    pub async fn give_up(&self, restore: RestoreId, error: Error) -> Error {
        match self.append(&RestoreFailed { restore, error: error.clone() }).await {
            Ok(()) => error,
            Err(_) => error.hint("remove the cause: the next command tries this restore again"),
        }
    }

    async fn write(&self, intent: &RestoreStarted, trees: [Dir; 2]) -> Result<()> {
        let (keep_times, source) = match intent.action {
            Action::Fork { source, .. } => (true, self.runtime.known(self.link, source).await?),
            _ => (false, None),
        };
        let like = source
            .map(|it| it.sandbox)
            .filter(|it| self.runtime.is_home_of(self.link, it))
            .map(|it| it.workspace);
        let workspace = self.sandbox().workspace.clone();
        self.link.call(Write { workspace, trees, keep_times, restore: intent.restore, like }).await
    }

    /// With the files written: swaps the container, replaces the policy, compares, and records the end.
    async fn complete(&self, intent: &RestoreStarted, spared: &[RelPath]) -> Result<Snapshot> {
        if let Some([from, to]) = intent.container.as_deref() {
            self.backend().await?.swap(from, to).await?;
        }
        if let Some(policy) = &intent.policy {
            self.link
                .call(Replace { sandbox: self.about(), layers: policy.layers.clone() })
                .await?;
        }
        let (present, left) =
            self.remaining(intent, [intent.from, intent.to], spared, false).await?;
        // Another filesystem or another machine may not take every attribute.
        if !left.changed.is_zero()
            && self.link.call(DifferInContent { trees: [present.scanned.tree, left.tree] }).await?
        {
            return Err(Error::conflict("something else changed a file as it was being restored")
                .hint("stop what is writing to the workspace, and try again"));
        }
        if intent.policy.as_ref().is_some_and(|policy| policy.digest != present.policy.digest) {
            return Err(Error::conflict("the policy changed as it was being restored"));
        }
        let kind = intent.run.map_or(SnapshotKind::Restored, |_| SnapshotKind::Checkpoint);
        let result = self.record(&present, kind, intent.run).await?;
        let RestoreStarted { restore, safety, .. } = *intent;
        let (action, version) = (intent.action.clone(), result.version);
        self.append(&SnapshotRestored { restore, action, safety, version }).await?;
        Ok(result)
    }

    async fn roll_back(&self, intent: &RestoreStarted, policy: Revision) -> Result<()> {
        if let Some([from, to]) = intent.container.as_deref() {
            self.backend().await?.swap(to, from).await?;
        }
        self.converge(intent, [intent.to, intent.from], &[]).await?;
        if intent.policy.is_some() {
            self.link.call(Replace { sandbox: self.about(), layers: policy.layers }).await?;
        }
        Ok(())
    }

    /// Makes the changes from one tree to the other, however many of them have been made already.
    async fn converge(
        &self,
        intent: &RestoreStarted,
        trees: [Dir; 2],
        spared: &[RelPath],
    ) -> Result<()> {
        let (present, left) = self.remaining(intent, trees, spared, true).await?;
        let (from, to) = (present.scanned.tree, left.tree);
        let is_kept = |now| intent.container.as_ref().is_none_or(|both| both.contains(now));
        if from == to && present.container.as_ref().is_none_or(is_kept) {
            return Ok(());
        }
        self.check(from, to).await?;
        self.record(&present, SnapshotKind::Safety, None).await?;
        self.write(intent, [from, to]).await
    }

    async fn remaining(
        &self,
        intent: &RestoreStarted,
        [from, to]: [Dir; 2],
        spared: &[RelPath],
        full: bool,
    ) -> Result<(Present, Planned)> {
        let present = self.scan_after(Some(to), full).await?;
        let plan = PlanMerge {
            present: present.scanned.tree,
            merges: vec![Merge { except: spared.to_vec(), ..Merge::new(from, to) }],
            style: Style::Plain,
            force: true,
            leftovers_of: full.then_some(intent.restore),
        };
        Ok((present, self.link.call(plan).await?))
    }
}
