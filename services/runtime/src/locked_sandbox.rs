//! Working on one sandbox, with its workspace locked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_confine::container_init::Hold;
use sandkeep_confine::{Process, ProcessId, pause, resume};
use sandkeep_protocol::container::ContainerState;
use sandkeep_protocol::event::{About, EventData};
use sandkeep_protocol::policy::{Get, Revision};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{
    Find, Manifest, RecordSnapshot, Root, Scan, Scanned, Snapshot, Trees,
};
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_timeline::{SnapshotKind, Span};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, HostPath, RelPath, Result, RunId, SandboxId, Version, some_of};

use crate::Runtime;
use crate::backend::Depth;
use crate::backup::require_files_restored;
use crate::locks::{WorkspaceLock, overlap};
use crate::registry::{Entry, identity_of};
use crate::timeline::{OpenRun, Timeline};

const MAX_POLICIES: usize = 1024;

pub struct LockedSandbox<'a> {
    pub runtime: &'a Runtime,
    pub link: &'a Link,
    pub entry: Entry,
    lock: Arc<WorkspaceLock>,
    /// What its scans cover beside the roots that are in use, and whether each is newly granted.
    roots: Mutex<BTreeMap<HostPath, bool>>,
}

/// The whole sandbox at one moment.
#[derive(Clone)]
pub struct Present {
    pub scanned: Scanned,
    pub policy: Revision,
    pub container: Option<ContainerState>,
}

/// Runs that go on when this is dropped.
#[derive(Default)]
pub struct Paused {
    /// The first process of each native run.
    pub inits: Vec<ProcessId>,
    pub containers: Vec<Hold>,
}

impl Runtime {
    /// Remembered, since to read the layers takes longer than most scans.
    pub fn protected_by(&self, policy: &Revision) -> Result<Vec<RelPath>> {
        if let Some(known) = self.protected.lock().get(&policy.digest) {
            return Ok(known.clone());
        }
        let paths = sandkeep_policy_formats::compile(&policy.layers)?.filesystem().protect.clone();
        let mut all = self.protected.lock();
        if all.len() >= MAX_POLICIES {
            all.clear();
        }
        all.insert(policy.digest, paths.clone());
        Ok(paths)
    }

    /// Only takes the lock.
    pub async fn hold<'a>(&'a self, link: &'a Link, id: SandboxId) -> Result<LockedSandbox<'a>> {
        self.hold_with(link, id, &[]).await
    }

    /// `roots` are locked too, beside all that the sandbox has had so far.
    pub async fn hold_with<'a>(
        &'a self,
        link: &'a Link,
        id: SandboxId,
        roots: &[HostPath],
    ) -> Result<LockedSandbox<'a>> {
        roots.iter().try_for_each(|root| self.require_within_roots(root))?;
        let workspace = self.entry(link, id).await?.sandbox.workspace;
        let known = self.timelines.read(link, id, |all: &Timeline| all.roots.clone()).await?;
        let lock = Arc::new(
            self.locks
                .roots([workspace].into_iter().chain(known).chain(roots.iter().cloned()).collect())
                .await,
        );
        let roots = Mutex::new(roots.iter().map(|root| (root.clone(), true)).collect());
        Ok(LockedSandbox { runtime: self, link, entry: self.entry(link, id).await?, lock, roots })
    }

    /// Returns once the workspace is the sandbox's own, and nothing in it is half done.
    pub async fn enter<'a>(&'a self, link: &'a Link, id: SandboxId) -> Result<LockedSandbox<'a>> {
        self.enter_with(link, id, &[]).await
    }

    /// The same for a request that grants `roots`, which its scans then cover.
    pub async fn enter_with<'a>(
        &'a self,
        link: &'a Link,
        id: SandboxId,
        roots: &[HostPath],
    ) -> Result<LockedSandbox<'a>> {
        let locked = self.hold_with(link, id, roots).await?;
        require_files_restored(link, &locked.entry).await?;
        locked.require_in_place()?;
        locked.settle().await?;
        Ok(locked)
    }
}

impl LockedSandbox<'_> {
    pub fn sandbox(&self) -> &Sandbox {
        &self.entry.sandbox
    }

    pub fn about(&self) -> About {
        self.sandbox().about()
    }

    pub fn require_in_place(&self) -> Result<()> {
        let Sandbox { name, workspace, destroyed, .. } = self.sandbox();
        let copy = format!("`sandkeep -n {name} snapshot restore --to NEW` makes a copy elsewhere");
        if *destroyed {
            return Err(Error::refused(format!("the sandbox {name} was destroyed")).hint(copy));
        }
        match identity_of(workspace) {
            Some(identity) if identity == self.entry.identity => Ok(()),
            Some(_) => Err(Error::refused(format!(
                "{workspace} is not the directory that the sandbox {name} was made for: that one \
                 was moved or deleted, and another took its path"
            ))
            .hint(format!("move the first one back; or {copy}"))),
            None => Err(Error::refused(format!("the workspace {workspace} of {name} is gone"))
                .hint(format!(
                    "move it back, or `sandkeep -n {name} snapshot restore` makes it again"
                ))),
        }
    }

    /// Finishes the restores and closes the runs that a crash left open in this workspace.
    pub async fn settle(&self) -> Result<()> {
        for locked in self.neighbours().await? {
            if locked.sandbox().workspace == self.sandbox().workspace && locked.entry.is_in_place()
            {
                locked.recover().await?;
                locked.close_dead_runs().await?;
            }
        }
        Ok(())
    }

    /// The sandboxes whose workspaces overlap this one's, itself included.
    pub async fn neighbours(&self) -> Result<Vec<Self>> {
        let near =
            |one: &Sandbox| !one.destroyed && overlap(&one.workspace, &self.sandbox().workspace);
        let entries = self.runtime.local_entries(self.link, near).await?;
        Ok(entries.into_iter().map(|entry| self.sibling(entry)).collect())
    }

    /// Another sandbox, under this one's lock.
    fn sibling(&self, entry: Entry) -> Self {
        Self {
            runtime: self.runtime,
            link: self.link,
            entry,
            lock: Arc::clone(&self.lock),
            roots: Mutex::default(),
        }
    }

    pub async fn timeline<T>(&self, look: impl FnOnce(&Timeline) -> T) -> Result<T> {
        self.runtime.timelines.read(self.link, self.sandbox().id, look).await
    }

    pub async fn append(&self, data: &impl EventData) -> Result<()> {
        // This node may have been given up for lost since the lock was taken.
        if !self.runtime.is_only_node {
            self.runtime.entry(self.link, self.sandbox().id).await?;
        }
        self.runtime.timelines.append(self.link, &self.about(), data, Expect::Any).await
    }

    pub async fn open_runs(&self) -> Result<Vec<OpenRun>> {
        self.timeline(|timeline| timeline.open.clone()).await
    }

    /// `verb` completes the sentence "cannot … the sandbox".
    pub async fn require_no_live_run(&self, verb: &str) -> Result<()> {
        let Some(live) = self.open_runs().await?.into_iter().find(OpenRun::is_alive) else {
            return Ok(());
        };
        let (name, command) = (&self.sandbox().name, live.started.command.join(" "));
        Err(Error::refused(format!("cannot {verb} {name} while `{command}` runs in it"))
            .hint(format!("wait for it, or `sandkeep stop {}`", live.started.run)))
    }

    /// Stops every run that could write this sandbox's roots.
    pub async fn pause(&self) -> Result<Paused> {
        let mut paused = Paused::default();
        for locked in self.neighbours().await? {
            let open = locked.open_runs().await?;
            locked.pause_runs(open, &mut paused).await?;
        }
        let mut own = self.timeline(|all| all.roots.clone()).await?;
        own.extend(self.roots.lock().keys().chain([&self.sandbox().workspace]).cloned());
        let live: BTreeSet<_> =
            self.runtime.watched.lock().keys().map(|(sandbox, _)| *sandbox).collect();
        let is_apart = |one: &Sandbox| {
            live.contains(&one.id) && !overlap(&one.workspace, &self.sandbox().workspace)
        };
        for entry in self.runtime.local_entries(self.link, is_apart).await? {
            let other = self.sibling(entry);
            let shares_a_root = |open: &OpenRun| {
                open.started
                    .roots
                    .iter()
                    .chain([&other.sandbox().workspace])
                    .any(|theirs| own.iter().any(|ours| overlap(ours, theirs)))
            };
            let sharing = other.open_runs().await?.into_iter().filter(shares_a_root).collect();
            other.pause_runs(sharing, &mut paused).await?;
        }
        paused.inits.retain(ProcessId::is_alive);
        if paused.inits.is_empty() {
            return Ok(paused);
        }
        blocking(move || paused.inits.iter().try_for_each(pause).map(|()| paused)).await
    }

    async fn pause_runs(&self, runs: Vec<OpenRun>, paused: &mut Paused) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        self.backend()
            .await?
            .pause(runs.into_iter().map(|open| open.started.init).collect(), paused)
            .await
    }

    pub async fn policy(&self) -> Result<Revision> {
        self.link.call(Get { sandbox: self.sandbox().id }).await
    }

    /// Has each scan from now on cover `roots` too. Returns whether one is new to it.
    pub fn cover(&self, roots: impl IntoIterator<Item = HostPath>) -> bool {
        let mut all = self.roots.lock();
        let known = all.len();
        roots.into_iter().for_each(|root| _ = all.entry(root).or_insert(false));
        all.len() > known
    }

    pub fn cover_whatever_their_size(&self, roots: Vec<HostPath>) {
        self.roots.lock().extend(roots.into_iter().map(|root| (root, false)));
    }

    pub async fn scan(&self, full: bool) -> Result<Present> {
        self.scan_after(None, full).await
    }

    /// `written` is the tree that the workspace has just been given.
    pub async fn scan_after(&self, written: Option<Dir>, full: bool) -> Result<Present> {
        let depth = if full { Depth::Full } else { Depth::Watched };
        let container = self.backend().await?.capture(depth).await?;
        Ok(Present { container, ..self.scan_files(written, full).await? })
    }

    /// As [`Self::scan_after`], without the backend's state.
    pub async fn scan_files(&self, written: Option<Dir>, full: bool) -> Result<Present> {
        let policy = self.policy().await?;
        // A hosted sandbox's users expect a copy to have what they have built, so nothing is left out.
        let protected = match self.sandbox().owner {
            Some(_) => vec![RelPath::root()],
            None => self.runtime.protected_by(&policy)?,
        };
        let mut live = Vec::new();
        for locked in self.neighbours().await? {
            for run in locked.brokered_runs().await? {
                live.push(locked.recording_of(run)?);
            }
        }
        self.cover(self.timeline(Timeline::roots_in_use).await?);
        let roots = self
            .roots
            .lock()
            .iter()
            .map(|(path, is_new)| Root { path: path.clone(), is_new: *is_new })
            .collect();
        let scan = Scan {
            roots,
            sandbox: self.sandbox().id,
            workspace: self.sandbox().workspace.clone(),
            full,
            protected,
            previous: written,
            live,
        };
        // A restore that has begun is not cut short.
        let scanned = if written.is_some() {
            self.link.call(scan).await
        } else {
            self.link.call_while_wanted(scan).await
        };
        let scanned =
            scanned.inspect_err(|_| self.runtime.has_garbage.store(true, Ordering::Relaxed))?;
        Ok(Present { scanned, policy, container: None })
    }

    pub fn snapshot_of(
        &self,
        present: &Present,
        kind: SnapshotKind,
        run: Option<RunId>,
    ) -> RecordSnapshot {
        RecordSnapshot {
            sandbox: self.about(),
            kind,
            label: None,
            run,
            tree: present.scanned.tree,
            exclusions: present.scanned.exclusions.clone(),
            policy: present.policy.clone(),
            container: present.container.clone(),
            kept: Vec::new(),
            roots: present.scanned.roots.clone(),
            or_newest: false,
        }
    }

    pub async fn record(
        &self,
        present: &Present,
        kind: SnapshotKind,
        run: Option<RunId>,
    ) -> Result<Snapshot> {
        self.link.call(self.snapshot_of(present, kind, run)).await
    }

    pub async fn find(&self, name: Option<String>) -> Result<Manifest> {
        self.link.call(Find { sandbox: self.sandbox().id, name }).await
    }

    /// The trees at both ends of each span, unless one was pruned. `now` ends one that is open.
    pub async fn trees(&self, spans: &[Span], now: Option<Dir>) -> Result<Vec<Option<[Dir; 2]>>> {
        const PAGE: usize = 2000;
        let mut all = Vec::new();
        for spans in spans.chunks(PAGE) {
            let versions = spans.iter().flat_map(|span| [span.from, span.to]).collect();
            let found = self.link.call(Trees { sandbox: self.sandbox().id, versions }).await?;
            all.extend(spans.iter().zip(found.as_chunks().0).map(|(span, [from, to])| {
                let tree = |version, kept| if version == Version::NOW { now } else { kept };
                Some([tree(span.from, *from)?, tree(span.to, *to)?])
            }));
        }
        Ok(all)
    }

    /// Like [`Self::trees`], but a pruned one is an error.
    pub async fn kept_trees(&self, spans: &[Span], now: Option<Dir>) -> Result<Vec<[Dir; 2]>> {
        let trees = self.trees(spans, now).await?.into_iter().zip(spans);
        let gone = |Span { from, to }: &Span| {
            Error::not_found(format!("{from} or {to} was deleted, or has expired")).hint(
                "`sandkeep snapshot list` shows what can still be restored; `retention` and \
                 `snapshot.max_size` in config.yaml say how much is kept",
            )
        };
        trees.map(|(trees, span)| trees.ok_or_else(|| gone(span))).collect()
    }
}

impl Present {
    /// For a snapshot that must hold every file.
    pub fn require_stored(&self) -> Result<()> {
        let paths @ [_, ..] = &*self.scanned.unstored else { return Ok(()) };
        let message = format!("the disk of Sandkeep's state has no room for {}", some_of(paths));
        Err(Error::refused(message).hint(
            "free some space there, as `sandkeep snapshot prune` does; or list those paths under \
             `snapshot.exclude` in config.yaml",
        ))
    }
}

impl Paused {
    pub fn any(&self) -> bool {
        self.inits.len() + self.containers.len() > 0
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        for error in self.inits.iter().filter_map(|init| resume(init).err()) {
            tracing::warn!("cannot resume a run: {error}");
        }
    }
}
