//! Working on one sandbox, with its workspace locked.

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_confine::keeper::Hold;
use sandkeep_confine::{ProcessId, pause, resume};
use sandkeep_protocol::container::ContainerState;
use sandkeep_protocol::event::{About, EventData};
use sandkeep_protocol::policy::{Get, Revision};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Find, Manifest, Record, Scan, Scanned, Snapshot, Trees};
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_timeline::{SnapshotKind, Span};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, RelPath, Result, RunId, SandboxId, Version};

use crate::Runtime;
use crate::container::Depth;
use crate::locks::{WorkspaceLock, overlap};
use crate::registry::{Entry, identity_of};
use crate::timeline::{OpenRun, Timeline};

const MAX_POLICIES: usize = 1024;

pub struct Desk<'a> {
    pub runtime: &'a Runtime,
    pub link: &'a Link,
    pub entry: Entry,
    lock: Arc<WorkspaceLock>,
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
pub struct Paused(Vec<ProcessId>, Vec<Hold>);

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
    pub async fn hold<'a>(&'a self, link: &'a Link, id: SandboxId) -> Result<Desk<'a>> {
        let workspace = self.entry(link, id).await?.sandbox.workspace;
        let lock = Arc::new(self.locks.workspace(&workspace).await);
        Ok(Desk { runtime: self, link, entry: self.entry(link, id).await?, lock })
    }

    /// Returns once the workspace is the sandbox's own, and nothing in it is half done.
    pub async fn enter<'a>(&'a self, link: &'a Link, id: SandboxId) -> Result<Desk<'a>> {
        let desk = self.hold(link, id).await?;
        desk.require_in_place()?;
        desk.settle().await?;
        Ok(desk)
    }
}

impl Desk<'_> {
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
        for desk in self.neighbours().await? {
            if desk.sandbox().workspace == self.sandbox().workspace && desk.entry.is_in_place() {
                desk.recover().await?;
                desk.close_dead_runs().await?;
            }
        }
        Ok(())
    }

    /// The sandboxes whose workspaces overlap this one's, itself included.
    pub async fn neighbours(&self) -> Result<Vec<Self>> {
        let Self { runtime, link, .. } = *self;
        let near =
            |one: &Sandbox| !one.destroyed && overlap(&one.workspace, &self.sandbox().workspace);
        let entries = runtime.local_entries(link, near).await?.into_iter();
        Ok(entries
            .map(|entry| Self { runtime, link, entry, lock: Arc::clone(&self.lock) })
            .collect())
    }

    pub async fn timeline<T>(&self, look: impl FnOnce(&Timeline) -> T) -> Result<T> {
        self.runtime.timelines.read(self.link, self.sandbox().id, look).await
    }

    pub async fn append(&self, data: &impl EventData) -> Result<()> {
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
            .hint(format!("wait for it, or end process {}", live.started.supervisor.pid())))
    }

    /// Stops every run that could write this workspace.
    pub async fn pause(&self) -> Result<Paused> {
        let mut paused = Paused::default();
        for desk in self.neighbours().await? {
            let open = desk.open_runs().await?;
            match desk.dock().await? {
                _ if open.is_empty() => {}
                Some(dock) => paused.1.extend(dock.hold().await?),
                None => paused.0.extend(open.into_iter().map(|open| open.started.init)),
            }
        }
        paused.0.retain(ProcessId::is_alive);
        if paused.0.is_empty() {
            return Ok(paused);
        }
        blocking(move || paused.0.iter().try_for_each(pause).map(|()| paused)).await
    }

    pub async fn policy(&self) -> Result<Revision> {
        self.link.call(Get { sandbox: self.sandbox().id }).await
    }

    pub async fn scan(&self, full: bool) -> Result<Present> {
        self.scan_after(None, full).await
    }

    /// `written` is the tree that the workspace has just been given.
    pub async fn scan_after(&self, written: Option<Dir>, full: bool) -> Result<Present> {
        let container = self.capture_container(if full { Depth::Full } else { Depth::Watched });
        let (container, policy) = (container.await?, self.policy().await?);
        let protected = self.runtime.protected_by(&policy)?;
        let mut live = Vec::new();
        for desk in self.neighbours().await? {
            for run in desk.brokered_runs().await? {
                live.push(desk.recording_of(run)?);
            }
        }
        let scan = Scan {
            sandbox: self.sandbox().id,
            workspace: self.sandbox().workspace.clone(),
            full,
            protected,
            previous: written,
            live,
        };
        Ok(Present { scanned: self.link.call(scan).await?, policy, container })
    }

    pub fn snapshot_of(&self, present: &Present, kind: SnapshotKind, run: Option<RunId>) -> Record {
        Record {
            sandbox: self.about(),
            kind,
            label: None,
            run,
            tree: present.scanned.tree,
            exclusions: present.scanned.exclusions.clone(),
            policy: present.policy.clone(),
            container: present.container.clone(),
            kept: Vec::new(),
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
            Error::not_found(format!("{from} or {to} was deleted, or has expired"))
                .hint("`sandkeep snapshot list` shows what can still be restored")
        };
        trees.map(|(trees, span)| trees.ok_or_else(|| gone(span))).collect()
    }
}

impl Paused {
    pub fn any(&self) -> bool {
        self.0.len() + self.1.len() > 0
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        for error in self.0.iter().filter_map(|init| resume(init).err()) {
            tracing::warn!("cannot resume a run: {error}");
        }
    }
}
