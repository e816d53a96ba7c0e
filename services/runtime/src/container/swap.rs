//! Making, replacing and removing what a container sandbox has in the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandkeep_container::Engine;
use sandkeep_protocol::container::{
    ContainerChanged, ContainerState, Contents, Creation, Describe, NewContainer, Volume,
};
use sandkeep_protocol::runtime::BackendKind;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Check, LostImage, Unneeded, Write};
use sandkeep_rpc::Link;
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Error, HostPath, RestoreId, Result, SandboxId};

use super::{LockedContainer, TAR};
use crate::Runtime;
use crate::lifecycle::remove_tree;
use crate::timeline::Timeline;
use crate::transfer::snapshots_of;

const MAX_LISTED: usize = 200;
const IMAGES_PER_MESSAGE: usize = 5000;

fn empty_like(tree: Dir) -> Result<Dir> {
    write_dir(&Discard, tree.mode, &[])
}

impl Runtime {
    pub async fn describe(
        self: Arc<Self>,
        link: Link,
        call: Describe,
    ) -> Result<Option<ContainerState>> {
        if !self.is_only_node {
            self.entry_anywhere(&link, call.sandbox).await?;
        }
        let state = |all: &Timeline| Some(all.container.as_ref()?.state.clone());
        self.timelines.read(&link, call.sandbox, state).await
    }

    /// The caller holds a lock that keeps a prune out until the state is on record.
    pub async fn first_state(
        &self,
        sandbox: SandboxId,
        new: NewContainer,
    ) -> Result<ContainerState> {
        let NewContainer { engine: address, image, built, definition } = new;
        let engine = Engine::connect(&address).await?;
        if built {
            engine.adopt(&self.repository, &image).await?;
        }
        let image = engine.container(sandbox).copy_image(&self.repository, &image).await?;
        let contents = Contents { image, volumes: Default::default() };
        Ok(ContainerState { creation: Creation { engine: address, definition }, contents })
    }

    /// Fails unless all is there that `to` needs and `from` does not have in place.
    pub async fn check_container(
        &self,
        link: &Link,
        from: Option<&Contents>,
        to: &ContainerState,
    ) -> Result<()> {
        let image = &to.contents.image;
        if Engine::at(&to.creation.engine)?.image(image).await?.is_none() {
            return Err(Error::not_found(format!(
                "nothing was changed: the image {image:.19}, which has that root filesystem, has \
                 been removed from the engine"
            ))
            .hint("`sandkeep snapshot restore --keep-container` and `sandkeep undo -- PATH…` need no image"));
        }
        for (name, volume) in &to.contents.volumes {
            if from.and_then(|from| from.volumes.get(name)) != Some(volume) {
                link.call(Check { from: empty_like(volume.tree)?, to: volume.tree }).await?;
            }
        }
        Ok(())
    }

    /// The snapshots of one sandbox, or of all, whose images their engine no longer has.
    pub async fn lost_images(
        &self,
        link: &Link,
        sandbox: Option<SandboxId>,
    ) -> Result<Vec<LostImage>> {
        let is_meant = |one: &Sandbox| {
            one.backend == BackendKind::Container && sandbox.is_none_or(|id| id == one.id)
        };
        let (_no_prune, mut lost) = (self.locks.no_prune().await, Vec::new());
        for sandbox in self.local_entries(link, is_meant).await?.into_iter().map(|it| it.sandbox.id)
        {
            let address =
                |all: &Timeline| Some(all.container.as_ref()?.state.creation.engine.clone());
            let Some(address) = self.timelines.read(link, sandbox, address).await? else {
                continue;
            };
            let mut users = BTreeMap::<_, Vec<_>>::new();
            for snapshot in snapshots_of(link, sandbox).await? {
                users
                    .entry(snapshot.container.map(|it| it.image))
                    .or_default()
                    .push(snapshot.version);
            }
            for (image, mut versions) in
                users.into_iter().filter_map(|(image, all)| Some((image?, all)))
            {
                if lost.len() < MAX_LISTED && Engine::at(&address)?.image(&image).await?.is_none() {
                    versions.truncate(MAX_LISTED);
                    lost.push(LostImage { sandbox, image, versions });
                }
            }
        }
        Ok(lost)
    }

    /// The newest state of each container sandbox, and whether that was destroyed.
    pub async fn container_states(&self, link: &Link) -> Result<Vec<(ContainerState, bool)>> {
        let mut states = Vec::new();
        for entry in self.local_entries(link, |one| one.backend == BackendKind::Container).await? {
            let needed = |all: &Timeline| {
                let pending = all.pending.iter().filter_map(|intent| intent.container.clone());
                let last = all.container.iter().map(|last| last.state.clone());
                last.chain(pending.flat_map(|both| *both)).collect::<Vec<_>>()
            };
            let needed = self.timelines.read(link, entry.sandbox.id, needed).await?;
            states.extend(needed.into_iter().map(|state| (state, entry.sandbox.destroyed)));
        }
        Ok(states)
    }

    /// Removes our images that nothing needs, also from an engine that no sandbox uses any more.
    /// The caller has the whole node.
    pub async fn collect_images(&self, link: &Link) -> Result<()> {
        let states = self.container_states(link).await?;
        let former = std::mem::take(&mut *self.former_engines.lock());
        let engines = states.iter().map(|(state, _)| &state.creation.engine).chain(&former);
        for address in engines.collect::<BTreeSet<_>>() {
            let engine = Engine::at(address)?;
            let mut ours = engine.images(&self.repository).await?;
            ours.retain(|id| {
                states.iter().all(|(state, gone)| *gone || state.contents.image != *id)
            });
            let mut unneeded = Vec::new();
            for images in ours.chunks(IMAGES_PER_MESSAGE) {
                unneeded.extend(
                    link.call(Unneeded {
                        images: images.to_vec(),
                        in_transit: self.leftovers.sandboxes(),
                    })
                    .await?,
                );
            }
            engine.remove_images(&self.repository, &unneeded).await?;
        }
        Ok(())
    }
}

impl LockedContainer<'_> {
    pub(super) async fn replace(&self, from: &ContainerState, to: &ContainerState) -> Result<()> {
        self.container.remove().await?;
        let container = Engine::at(&to.creation.engine)?.container(self.locked.sandbox().id);
        let there = Self { container, last: self.last.clone(), ..*self };
        let states = [from, &self.last.state, to];
        let names = states.iter().flat_map(|state| state.creation.definition.volumes());
        for name in names.map(|(name, _)| name).collect::<BTreeSet<_>>() {
            let [before, now, wanted] = states.map(|state| state.contents.volumes.get(name));
            if before != wanted || now != wanted {
                self.container.remove_volume(name).await?;
                if let Some(volume) = wanted {
                    there.load_volume(name, volume, &to.contents.image).await?;
                }
            }
        }
        self.locked
            .append(&ContainerChanged { state: to.clone(), seen: None, resting: false })
            .await
    }

    pub(super) async fn load_volume(&self, name: &str, volume: &Volume, image: &str) -> Result<()> {
        let transit = self.transit().await?;
        let loading = async {
            let (workspace, restore) = (HostPath::new(&transit)?, RestoreId::random()?);
            let trees = [empty_like(volume.tree)?, volume.tree];
            self.locked
                .link
                .call(Write { workspace, trees, keep_times: false, restore, like: None })
                .await?;
            let repository = &self.locked.runtime.repository;
            let loaded =
                self.container.load_volume(name, image, &transit.join(TAR), repository).await;
            if loaded.is_err() {
                self.container.remove_volume(name).await?;
            }
            loaded
        };
        let loaded = loading.await;
        remove_tree(transit).await.and(loaded)
    }

    /// The container and its volumes. Its images stay for as long as snapshots need them.
    pub async fn remove(&self) -> Result<()> {
        self.container.remove_all().await?;
        for (name, _) in self.last.state.creation.definition.volumes() {
            self.container.remove_volume(name).await?;
        }
        Ok(())
    }
}
