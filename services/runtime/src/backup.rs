//! A node's part in a backup: saying what a sandbox is made of, and setting it up again.

use std::fs::{self, File};
use std::sync::Arc;

use sandkeep_container::Engine;
use sandkeep_fault::point;
use sandkeep_protocol::backup::{
    ExportSandbox, ExportedSandbox, FillDirectory, LoadImage, Reinstate,
};
use sandkeep_protocol::event::EventData;
use sandkeep_protocol::log::LogRestored;
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Merge, PlanMerge, Snapshot, Write};
use sandkeep_protocol::subject;
use sandkeep_protocol::transfer::{CatchUp, ImportDirectory};
use sandkeep_rpc::Link;
use sandkeep_service::make_private_dir;
use sandkeep_timeline::{SnapshotKind, Style};
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Digest, Error, HostPath, IoContext, RestoreId, Result, Timestamp, some_of};

use crate::Runtime;
use crate::forks::is_vacant;
use crate::locked_sandbox::LockedSandbox;
use crate::registry::{Entry, identity_of};
use crate::timeline::Timeline;
use crate::transfer::snapshots_of;

/// In the state directory: a marker for each directory that a restore has begun to write, or written.
const FILLED: &str = "restored";

impl Runtime {
    pub async fn export_sandbox(
        self: Arc<Self>,
        link: Link,
        call: ExportSandbox,
    ) -> Result<ExportedSandbox> {
        let (locked, mut faults) = (self.hold(&link, call.sandbox).await?, Vec::new());
        let sandbox = locked.sandbox().clone();
        let files = match !sandbox.destroyed && locked.entry.is_in_place() {
            false => {
                let gone = Error::not_found(format!(
                    "its workspace {} is gone, so only its snapshots are new in the backup",
                    sandbox.workspace
                ));
                let cure = format!(
                    "`sandkeep -n {0} snapshot restore` makes it again; `sandkeep destroy {0}` gives it up",
                    sandbox.name
                );
                faults.extend((!sandbox.destroyed).then(|| gone.hint(cure)));
                None
            }
            true => match locked.checkpoint_for_backup().await {
                Ok(snapshot) => Some(snapshot),
                Err(error) => {
                    faults.push(error.context("its workspace is as in its last snapshot"));
                    snapshots_of(&link, sandbox.id).await?.pop()
                }
            },
        };
        let private = locked.import_private().await.unwrap_or_else(|error| {
            faults.push(error.context("its private home is left out"));
            Vec::new()
        });
        let top = self.private_dir_of(sandbox.id);
        let private =
            private.into_iter().map(|(name, tree)| Ok((HostPath::new(name.under(&top))?, tree)));
        let live = self.entries(&link, |one| !one.destroyed).await?;
        let needed = |all: &Timeline| {
            let mut kept = all.merge_bases(|fork| live.iter().any(|one| one.sandbox.id == fork));
            let volumes =
                all.container.iter().flat_map(|last| last.state.contents.volumes.values());
            kept.extend(volumes.map(|volume| volume.tree));
            kept
        };
        let (newest, _) = link.last(subject::event(sandbox.id, ">")).await?;
        Ok(ExportedSandbox {
            sandbox: sandbox.id,
            name: sandbox.name,
            node: link.node().clone(),
            state_dir: self.state_dir.clone(),
            workspace: sandbox.workspace,
            time: Timestamp::now(),
            seq: newest.map_or(0, |event| event.seq),
            files: files.map(|snapshot| (snapshot.version, snapshot.tree)),
            private: private.collect::<Result<_>>()?,
            kept: if sandbox.destroyed { Vec::new() } else { locked.timeline(needed).await? },
            faults,
        })
    }

    /// The state directory may be elsewhere on this machine.
    fn path_here(&self, path: &HostPath, state_dir: &HostPath) -> Result<HostPath> {
        path.strip_prefix(state_dir)
            .map_or(Ok(path.clone()), |rest| HostPath::new(self.state_dir.join(rest)))
    }

    pub async fn fill_directory(self: Arc<Self>, link: Link, call: FillDirectory) -> Result<bool> {
        require_restored(&link).await?;
        let directory = self.path_here(&call.directory, &call.state_dir)?;
        let _locked = self.locks.workspace(&directory).await;
        let (markers, log) = (self.state_dir.join(FILLED), link.bus().log_id().await?);
        let name = Digest::of(&[log.as_bytes(), directory.as_os_str().as_encoded_bytes()].concat());
        let (begun, done) =
            (markers.join(format!("{name}.begun")), markers.join(format!("{name}.done")));
        if done.exists() || !(begun.exists() || is_vacant(&directory)) {
            return Ok(done.exists());
        }
        match directory.parent().filter(|_| directory.starts_with(&self.state_dir)) {
            Some(parent) => make_private_dir(parent)?,
            None => self.require_within_roots(&directory)?,
        }
        make_private_dir(&markers)?;
        let sync_markers = || File::open(&markers)?.sync_all();
        fs::write(&begun, "")
            .and_then(|()| sync_markers())
            .cannot(|| format!("write {}", begun.display()))?;
        fs::create_dir_all(&directory).cannot(|| format!("create {directory}"))?;
        write_into(
            &link,
            &directory,
            call.tree,
            RestoreId(name.0.first_chunk().copied().unwrap_or_default()),
        )
        .await?;
        point("finish a directory of a backup").cannot(|| format!("write {directory}"))?;
        fs::rename(&begun, &done)
            .and_then(|()| sync_markers())
            .cannot(|| format!("write {}", done.display()))?;
        Ok(true)
    }

    pub async fn load_backed_up_image(self: Arc<Self>, link: Link, call: LoadImage) -> Result<()> {
        let (_no_prune, engine) =
            (self.locks.no_prune().await, Engine::connect(&Engine::address()).await?);
        if engine.image(&call.image).await?.is_none() {
            self.load_image(&link, &engine, call.tree).await?;
        }
        self.share_image(&engine, &call.image).await
    }

    pub async fn reinstate(
        self: Arc<Self>,
        link: Link,
        Reinstate { exported }: Reinstate,
    ) -> Result<()> {
        require_restored(&link).await?;
        // On a laptop the log was written under these services.
        self.registry.catch_up(&link).await?;
        self.timelines.catch_up(&link).await?;
        self.plans.catch_up(&link).await?;
        link.call(CatchUp { sandbox: exported.sandbox }).await?;
        let (newest, expect) =
            link.last(subject::event(exported.sandbox, SandboxMoved::TYPE)).await?;
        if newest.is_some_and(|moved| moved.seq > exported.seq) {
            return Ok(());
        }
        let locked = self.hold(&link, exported.sandbox).await?;
        let sandbox = locked.sandbox();
        let workspace = self.path_here(&sandbox.workspace, &exported.state_dir)?;
        let identity = identity_of(&workspace).filter(|_| exported.files.is_some());
        let now =
            |all: &Timeline| (all.container.as_ref().map(|it| it.state.clone()), all.seen_at());
        let (mut container, seen_at) = locked.timeline(now).await?;
        if let Some(state) = &mut container {
            state.creation.engine = Engine::address();
            require_no_container(&exported).await?;
        }
        self.close_all(&link, sandbox).await?;
        let moved = SandboxMoved {
            from: sandbox.node.clone(),
            to: link.node().clone(),
            identity: identity.unwrap_or(locked.entry.identity),
            seen_at: seen_at
                .or((workspace != sandbox.workspace).then(|| sandbox.workspace.clone())),
            workspace,
            container,
            recovered: None,
            left_own_directory: false,
        };
        self.registry.append(&link, &sandbox.about(), &moved, expect).await?;
        self.timelines.catch_up_on(&link, sandbox.id).await
    }
}

impl LockedSandbox<'_> {
    async fn checkpoint_for_backup(&self) -> Result<Snapshot> {
        // Without them a linked worktree would come back with no repository.
        let of_last_run = |all: &Timeline| all.runs.last().map(|run| run.roots.clone());
        match self.timeline(of_last_run).await? {
            Some(roots) => self.cover(roots),
            None => {
                let newest = self.find(None).await.ok().map(|it| it.snapshot);
                let roots = |all: &Timeline| {
                    newest.filter(|it| !all.has_lost_roots(it.version)).map(|it| it.roots)
                };
                self.cover(self.timeline(roots).await?.unwrap_or_default())
            }
        };
        self.settle().await?;
        let present = self.scan_between_pieces(false).await?;
        present.require_stored()?;
        self.record(&present, SnapshotKind::Checkpoint, None).await
    }
}

/// Fails if its workspace is not there, and nothing has happened to it since its log was restored.
pub async fn require_files_restored(link: &Link, entry: &Entry) -> Result<()> {
    let Sandbox { id, name, destroyed, .. } = &entry.sandbox;
    if *destroyed || entry.is_in_place() {
        return Ok(());
    }
    let (restored, _) = link.last(subject::event(user_wide().id, LogRestored::TYPE)).await?;
    let (newest, _) = link.last(subject::event(*id, ">")).await?;
    match newest
        .zip(restored)
        .is_some_and(|(newest, restored)| newest.header.time < restored.header.time)
    {
        false => Ok(()),
        true => Err(Error::refused(format!(
            "{name} has no files yet: only the log of a backup has been restored"
        ))
        .hint("`sandkeep backup --restore DIR`, run by the operator, brings them; if that has ended, the backup never had them")),
    }
}

async fn require_restored(link: &Link) -> Result<()> {
    let (restored, _) = link.last(subject::event(user_wide().id, LogRestored::TYPE)).await?;
    restored.map(drop).ok_or_else(|| Error::refused("this log was not restored from a backup"))
}

/// It may be in use by the Sandkeep that the backup was made of, or be newer than the backup.
async fn require_no_container(exported: &ExportedSandbox) -> Result<()> {
    let id = exported.sandbox;
    match Engine::connect(&Engine::address()).await?.container(id).find().await? {
        None => Ok(()),
        Some(_) => Err(Error::conflict("the engine still has its container").hint(format!(
            "if nothing in that is needed, `docker rm -f sandkeep-{id}`, and restore again"
        ))),
    }
}

/// Goes on where an attempt with the same `restore` was cut short. What else is there stays.
async fn write_into(
    link: &Link,
    directory: &HostPath,
    tree: Dir,
    restore: RestoreId,
) -> Result<()> {
    let present = link.call(ImportDirectory { directory: directory.clone() }).await?;
    let merges = vec![Merge::new(write_dir(&Discard, present.mode, &[])?, tree)];
    let plan = PlanMerge {
        present,
        merges,
        style: Style::Plain,
        force: true,
        leftovers_of: Some(restore),
    };
    let mut changed = link.call(PlanMerge { force: false, ..plan.clone() }).await?.notes.conflicts;
    changed.retain(|path| !path.under(directory).symlink_metadata().is_ok_and(|it| it.is_dir()));
    if !changed.is_empty() {
        return Err(Error::conflict(format!(
            "{} changed in {directory} since its restore was cut short",
            some_of(&changed)
        ))
        .hint("move that away, and restore again"));
    }
    let trees = [present, link.call(plan).await?.tree];
    link.call(Write { workspace: directory.clone(), trees, keep_times: true, restore, like: None })
        .await
}
