//! The part of the node that has the sandbox.

use std::fs::File;
use std::sync::Arc;

use sandkeep_fault::point;
use sandkeep_protocol::moves::{MoveSandbox, Moved, SandboxMoved, TakeIn, TakenIn};
use sandkeep_protocol::plan::State;
use sandkeep_protocol::runtime::{BackendKind, Sandbox};
use sandkeep_protocol::transfer::ImportDirectory;
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_tree::Dir;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, SandboxId, some_of};

use crate::Runtime;
use crate::leftovers::Leftover;
use crate::locked_sandbox::LockedSandbox;
use crate::plans::record::{EVERY_PLAN, PlanRecord, Plans};
use crate::standing::no_cluster;
use crate::timeline::OpenRun;
use crate::transfer::snapshots_of;

/// What lasts of a private directory. The rest is caches of this node's files, or is made anew by each run.
const PRIVATE: [&str; 7] = ["home", "output", "prompts", "settings", "tmp", "tools", "var-tmp"];
/// A client may start the next run as soon as the last has been stopped.
const ATTEMPTS_TO_STOP: usize = 5;

impl Runtime {
    pub async fn move_sandbox(self: Arc<Self>, link: Link, call: MoveSandbox) -> Result<Moved> {
        let MoveSandbox { sandbox: id, to, stops_runs } = call;
        if self.is_only_node {
            return Err(no_cluster());
        }
        let sandbox = self.entry(&link, id).await?.sandbox;
        if to == *link.node() {
            return Ok(Moved { sandbox, moved_bytes: 0, left: None });
        }
        let locked = self.hold_to_move(&link, id, stops_runs).await?;
        let (sandbox, is_own) = (locked.sandbox().clone(), locked.has_own_workspace().await?);
        let (name, workspace) = (&sandbox.name, &sandbox.workspace);
        let has_files = is_own || !sandbox.destroyed;
        let _no_upload = has_files.then(|| keep_uploads_out(&sandbox)).transpose()?;
        let has_container = !sandbox.destroyed && sandbox.backend == BackendKind::Container;
        if has_container {
            locked.stop_container().await?;
        }
        if !sandbox.destroyed {
            let present = locked.scan(true).await?;
            present.require_stored()?;
            locked.record(&present, SnapshotKind::Checkpoint, None).await?;
        }

        let changing = self.leftovers.changing(id);
        self.collect_later();
        let import = async || match has_files {
            true => link.call(ImportDirectory { directory: workspace.clone() }).await.map(Some),
            false => Ok(None),
        };
        let (files, private) = (import().await?, locked.import_private().await?);
        point("send a sandbox").cannot(|| format!("move {name}"))?;
        let taken = link.on(&to).call(TakeIn { sandbox: id, files, private }).await;
        let TakenIn { moved, moved_bytes } =
            taken.map_err(|error| error.context(format!("{name} stays where it is")))?;
        let moved = SandboxMoved { left_own_directory: !is_own, ..moved };
        if import().await? != files {
            return Err(Error::conflict(format!(
                "{name} stays where it is: {workspace} changed meanwhile"
            ))
            .hint("stop what is writing there, and try again"));
        }
        // Two nodes may share an engine. If the move fails now, the next run loads the volumes again.
        if has_container {
            locked.container().await?.remove().await?;
        }
        let engine = locked.backend().await?.engine().map(str::to_owned);
        self.leftovers
            .add(id, Leftover::of(&locked.entry, is_own.then(|| workspace.clone())))
            .await?;
        let configuring = self.configuring.lock().await;
        self.entry(&link, id).await?;
        self.hand_over(&link, &sandbox, &moved).await?;
        drop((configuring, changing));

        self.former_engines.lock().extend(engine);
        self.collect_later();
        if let Err(error) = self.clear_leftover(&link, id).await {
            tracing::warn!("the old files of {name} are yet to be removed: {error}");
        }
        let left = (!is_own && locked.entry.is_in_place()).then(|| workspace.clone());
        let now = self.known(&link, id).await?.map(|entry| entry.sandbox);
        Ok(Moved { sandbox: now.unwrap_or(sandbox), moved_bytes, left })
    }

    /// Returns once the sandbox can move, and has no run.
    async fn hold_to_move<'a>(
        self: &'a Arc<Self>,
        link: &'a Link,
        id: SandboxId,
        stops_runs: bool,
    ) -> Result<LockedSandbox<'a>> {
        let mut attempts = 0..if stops_runs { ATTEMPTS_TO_STOP } else { 0 };
        loop {
            let locked = self.hold(link, id).await?;
            if !locked.sandbox().destroyed {
                locked.require_in_place()?;
                locked.settle().await?;
            }
            locked.require_movable().await?;
            if !locked.open_runs().await?.iter().any(OpenRun::is_alive) {
                return Ok(locked);
            } else if attempts.next().is_none() {
                let refused = locked.require_no_live_run("move").await;
                refused.map_err(|error| error.hint("wait for it to end, or `--force` stops it"))?;
            } else {
                drop(locked);
                self.stop_runs(link, id).await?;
            }
        }
    }
}

/// An upload takes no lock of runtime's, but shares one on the directory.
fn keep_uploads_out(Sandbox { name, workspace, .. }: &Sandbox) -> Result<File> {
    let directory = File::open(&**workspace).cannot(|| format!("open {workspace}"))?;
    directory.try_lock().map(|()| directory).map_err(|_| {
        Error::conflict(format!("cannot move {name} while files are being copied into it"))
            .hint("try again when that has ended")
    })
}

impl LockedSandbox<'_> {
    /// Fails if it is tied to this node.
    async fn require_movable(&self) -> Result<()> {
        let Sandbox { id, name, workspace, destroyed, .. } = self.sandbox();
        let tied = |why: String| {
            Error::refused(format!("cannot move {name}: {why}")).hint(format!(
                "`sandkeep -n {name} snapshot restore --to NEW --node NODE` copies its workspace alone"
            ))
        };
        // An undo on another node would write that node's files at those paths.
        let mut snapshots = snapshots_of(self.link, *id).await?;
        self.timeline(|all| snapshots.retain(|it| !all.has_lost_roots(it.version))).await?;
        if let Some(roots) = snapshots.iter().map(|it| &it.roots).rfind(|roots| !roots.is_empty()) {
            return Err(tied(format!("its snapshots also hold {} of this node", some_of(roots))));
        }
        for other in self.neighbours().await?.iter().filter(|_| !destroyed).map(Self::sandbox) {
            if other.workspace != *workspace && workspace.starts_with(&other.workspace) {
                return Err(tied(format!(
                    "it lies within {}, whose denies hold in it",
                    other.name
                )));
            }
        }
        let open_plan = |all: &Plans| {
            let mut plans =
                all.0.values().filter(|it| it.is_under_way() || it.status.state == State::Executed);
            let has_it = |plan: &&PlanRecord| {
                plan.status
                    .started
                    .boundaries
                    .iter()
                    .any(|it| [it.real.id, it.stage.id].contains(id))
            };
            plans.find(has_it).map(|plan| plan.status.name.clone())
        };
        match self.runtime.plans.read(self.link, EVERY_PLAN, open_plan).await? {
            Some(plan) => {
                Err(Error::refused(format!("cannot move {name}: the plan {plan} is at work in it"))
                    .hint("apply that, or roll it back"))
            }
            None => Ok(()),
        }
    }

    pub async fn import_private(&self) -> Result<Vec<(RelPath, Dir)>> {
        let (top, mut trees) = (self.runtime.private_dir_of(self.sandbox().id), Vec::new());
        for name in PRIVATE.into_iter().filter(|name| top.join(name).is_dir()) {
            let directory = HostPath::new(top.join(name))?;
            trees.push((RelPath::new(name)?, self.link.call(ImportDirectory { directory }).await?));
        }
        Ok(trees)
    }
}
