//! The part of the node that gets the sandbox.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use sandkeep_container::Engine;
use sandkeep_devcontainer::Origin as Source;
use sandkeep_fault::point;
use sandkeep_protocol::container::ContainerState;
use sandkeep_protocol::moves::{Presence, SandboxMoved, TakeIn, TakenIn};
use sandkeep_protocol::node::Demand;
use sandkeep_protocol::snapshot::{Snapshot, Write};
use sandkeep_protocol::transfer::CatchUp;
use sandkeep_rpc::Link;
use sandkeep_service::make_private_dir;
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, RelPath, RestoreId, Result, SandboxId,
};

use crate::Runtime;
use crate::leftovers::{self, Leftover};
use crate::locks::WorkspaceLock;
use crate::registry::{Entry, identity_of};
use crate::timeline::Timeline;
use crate::transfer::{Origin, snapshots_of};

/// In the state directory: private directories that were here when this node was given up for lost.
const FORMER_HOMES: &str = "former-homes";

/// Another node's sandbox, while it is being copied here.
pub struct Arrival<'a> {
    runtime: &'a Runtime,
    link: &'a Link,
    pub entry: Entry,
    turn: WorkspaceLock,
    _no_prune: WorkspaceLock,
    /// These two are there once it has been admitted, if it needs them.
    workspace: Option<HostPath>,
    engine: Option<Engine>,
    images: HashSet<String>,
    pub moved_bytes: u64,
}

impl Runtime {
    pub async fn take_in(self: Arc<Self>, link: Link, call: TakeIn) -> Result<TakenIn> {
        let mut arrival = self.expect(&link, call.sandbox).await?;
        let sandbox = arrival.entry.sandbox.clone();
        let state = |all: &Timeline| Some(all.container.as_ref()?.state.clone());
        let container = self.timelines.read(&link, sandbox.id, state).await?;
        arrival.admit(leftovers::Origin::Node, container.as_ref(), call.files.is_some()).await?;

        let (origin, snapshots) =
            (Origin::Node(link.on(&sandbox.node)), snapshots_of(&link, sandbox.id).await?);
        let trees = snapshots.iter().flat_map(Snapshot::trees).chain(call.files);
        let trees = trees.chain(call.private.iter().map(|(_, tree)| *tree)).collect();
        arrival.moved_bytes += origin.fetch(&link, trees).await?;
        arrival.fetch_merge_bases(&origin).await?;
        arrival.fetch_images(&origin, &snapshots).await?;
        arrival.write_private(call.private).await?;
        if sandbox.owner.is_some() && !sandbox.destroyed {
            self.bring_secrets(&link, &sandbox).await?;
        }
        let moved = arrival.finish(call.files, container).await?;
        Ok(TakenIn { moved, moved_bytes: arrival.moved_bytes })
    }

    /// It changes nothing yet.
    pub async fn expect<'a>(&'a self, link: &'a Link, id: SandboxId) -> Result<Arrival<'a>> {
        let (turn, _no_prune) = (self.leftovers.turn(id).await?, self.locks.no_prune().await);
        let entry = self.entry_anywhere(link, id).await?;
        if self.is_home_of(link, &entry.sandbox) {
            let (name, node) = (&entry.sandbox.name, link.node());
            return Err(Error::conflict(format!("{name} is on the node {node} already")));
        }
        link.call(CatchUp { sandbox: id }).await?;
        let (workspace, engine, images) = (None, None, HashSet::new());
        Ok(Arrival {
            runtime: self,
            link,
            entry,
            turn,
            _no_prune,
            workspace,
            engine,
            images,
            moved_bytes: 0,
        })
    }
}

/// Fills an empty directory, durably.
async fn write_new(link: &Link, directory: &Path, tree: Dir) -> Result<()> {
    // No directory has this mode, so that of the tree is set.
    let trees = [write_dir(&Discard, 0, &[])?, tree];
    let (workspace, restore) = (HostPath::new(directory)?, RestoreId::random()?);
    link.call(Write { workspace, trees, keep_times: true, restore, like: None }).await
}

impl Arrival<'_> {
    /// Holds a place for it, if it can run here. From now on, all is removed again unless it comes.
    pub async fn admit(
        &mut self,
        origin: leftovers::Origin,
        container: Option<&ContainerState>,
        has_workspace: bool,
    ) -> Result<()> {
        let (runtime, link, sandbox) = (self.runtime, self.link, &self.entry.sandbox);
        if let Some(demand) = Demand::like(Default::default(), container).container {
            runtime.require_engine_for(link, &demand).await?;
            self.engine = Some(Engine::connect(&Engine::address()).await?);
            runtime.former_engines.lock().insert(Engine::address());
        }
        self.clear_way(origin).await?;
        let reserved = runtime.reservations.lock().await;
        match sandbox.destroyed {
            true => runtime.require_in_service(link).await?,
            false => drop(runtime.require_room(link, &reserved, &sandbox.settings).await?),
        }
        let place = || runtime.free_place(&reserved, sandbox.owner.as_ref(), &sandbox.name);
        self.workspace = has_workspace.then(place).transpose()?;
        let mut leftover = Leftover::of(&self.entry, self.workspace.clone());
        leftover.origin = origin;
        runtime.leftovers.note(&self.turn, sandbox.id, leftover)?;
        runtime.collect_later();
        self.workspace
            .iter()
            .try_for_each(|path| fs::create_dir(path).cannot(|| format!("create {path}")))
    }

    /// This node may have had the sandbox before, or a part of a copy.
    async fn clear_way(&self, origin: leftovers::Origin) -> Result<()> {
        let (runtime, id) = (self.runtime, self.entry.sandbox.id);
        let presence =
            if origin == leftovers::Origin::Node { Presence::Whole } else { Presence::Absent };
        runtime.clear_in_turn(self.link, &self.turn, id, Some(presence)).await?;
        let (private, former) = (runtime.private_dir_of(id), runtime.state_dir.join(FORMER_HOMES));
        if private.exists() {
            make_private_dir(&former)?;
            fs::rename(&private, former.join(format!("{id}-{:.6}", RestoreId::random()?)))
                .cannot(|| format!("move {} aside", private.display()))?;
        }
        Ok(())
    }

    /// One that the other node has lost is of no use there either.
    pub async fn fetch_merge_bases(&mut self, origin: &Origin) -> Result<()> {
        let (runtime, link) = (self.runtime, self.link);
        let live = runtime.entries(link, |one| !one.destroyed).await?;
        let is_live = |fork| live.iter().any(|entry| entry.sandbox.id == fork);
        let bases =
            runtime.timelines.read(link, self.entry.sandbox.id, |all| all.merge_bases(is_live));
        for base in bases.await? {
            self.moved_bytes += match origin.fetch(link, vec![base]).await {
                Err(error) if error.kind == ErrorKind::Damaged => 0,
                fetched => fetched?,
            };
        }
        Ok(())
    }

    /// The newest is the only one that the sandbox cannot do without.
    pub async fn fetch_images(&mut self, origin: &Origin, snapshots: &[Snapshot]) -> Result<()> {
        for (age, snapshot) in snapshots.iter().rev().enumerate() {
            match self.fetch_image(origin, snapshot).await {
                Err(error) if error.kind == ErrorKind::NotFound && age > 0 => {}
                fetched => fetched?,
            }
        }
        Ok(())
    }

    pub async fn write_private(&self, directories: Vec<(RelPath, Dir)>) -> Result<()> {
        for (name, tree) in directories {
            let directory = name.under(&self.runtime.private_dir_of(self.entry.sandbox.id));
            make_private_dir(&directory)?;
            write_new(self.link, &directory, tree).await?;
        }
        Ok(())
    }

    pub async fn fetch_image(&mut self, origin: &Origin, snapshot: &Snapshot) -> Result<()> {
        if let Some((engine, contents)) = self.engine.as_ref().zip(snapshot.container.as_ref())
            && self.images.insert(contents.image.clone())
        {
            let id = self.entry.sandbox.id;
            self.moved_bytes +=
                self.runtime.bring_image(self.link, origin, id, snapshot, engine).await?;
        }
        Ok(())
    }

    /// Writes the workspace, and returns the event that would make the sandbox this node's.
    pub async fn finish(
        &self,
        files: Option<Dir>,
        mut container: Option<ContainerState>,
    ) -> Result<SandboxMoved> {
        let (runtime, link, sandbox) = (self.runtime, self.link, &self.entry.sandbox);
        let (mut workspace, mut identity) = (sandbox.workspace.clone(), self.entry.identity);
        if let Some((path, tree)) = self.workspace.as_ref().zip(files) {
            write_new(link, path, tree).await?;
            identity =
                identity_of(path).ok_or_else(|| Error::conflict(format!("{path} was removed")))?;
            workspace = path.clone();
        }
        if let Some((state, engine)) = container.as_mut().zip(self.engine.as_ref()) {
            state.creation.engine = Engine::address();
            if let Source::Devcontainer(file) = &mut state.creation.definition.origin
                && let Ok(rest) = file.strip_prefix(&sandbox.workspace)
            {
                *file = HostPath::new(workspace.join(rest))?;
            }
            // What this engine has from an earlier stay would be taken for the present state.
            let old = engine.container(sandbox.id);
            if self.entry.recovered_by > 0 && old.find().await?.is_some() {
                return Err(Error::conflict(format!(
                    "the node {} still has the container from before it was forgotten",
                    link.node()
                ))
                .hint(format!(
                    "if nothing in that is needed, `docker rm -f sandkeep-{}` there",
                    sandbox.id
                )));
            }
            old.remove_all().await?;
            for (name, _) in state.creation.definition.volumes() {
                old.remove_volume(name).await?;
            }
        }
        let private = runtime.private_dir_of(sandbox.id);
        point("sync a sandbox that has come").cannot(|| "sync the new directories")?;
        for directory in
            private.ancestors().take(3).chain([&*runtime.forks_dir()]).filter(|it| it.exists())
        {
            File::open(directory)
                .and_then(|it| it.sync_all())
                .cannot(|| format!("sync {}", directory.display()))?;
        }
        let seen_at = runtime.timelines.read(link, sandbox.id, Timeline::seen_at).await?;
        Ok(SandboxMoved {
            from: sandbox.node.clone(),
            to: link.node().clone(),
            workspace,
            identity,
            container,
            seen_at: Some(seen_at.unwrap_or(sandbox.workspace.clone())),
            recovered: None,
            left_own_directory: false,
        })
    }
}
