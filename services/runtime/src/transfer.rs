//! Snapshots between nodes: pushing one, and bringing one here.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_config::Push as Pushing;
use sandkeep_container::Engine;
use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::node::{ExportImage, PushSnapshot};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Find, Import, ListSnapshots, Manifest, Snapshot, Write};
use sandkeep_protocol::subject;
use sandkeep_protocol::transfer::{Dispatch, Missing, PushObjects, Receive, SnapshotPushed};
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::make_private_dir;
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Error, ErrorKind, HostPath, RestoreId, Result, SandboxId, Version};

use crate::Runtime;
use crate::lifecycle::remove_tree;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::Timeline;

/// The one file in an image's tree.
const TAR: &str = "image.tar";
const TREES_PER_MESSAGE: usize = 2000;

/// Where another node's snapshot can be had.
pub enum Origin {
    Node(Link),
    Pushed(SnapshotPushed),
    /// Its objects are here already. These are the trees of its images.
    Backup(Vec<(String, Dir)>),
}

impl Runtime {
    pub fn pushes(&self, what: Pushing) -> Result<bool> {
        Ok(!self.is_only_node && read_config(&self.environment)?.node.push >= what)
    }

    pub async fn push_snapshot(
        self: Arc<Self>,
        link: Link,
        call: PushSnapshot,
    ) -> Result<SnapshotPushed> {
        self.hold(&link, call.sandbox).await?.push(call.snapshot).await
    }

    /// A run's closing checkpoint, if the node is set to. The run does not wait for that.
    pub fn push_later(self: &Arc<Self>, link: &Link, sandbox: SandboxId, version: Version) {
        if self.pushes(Pushing::Runs).unwrap_or(false) {
            let call = PushSnapshot { sandbox, snapshot: Some(version.to_string()) };
            let pushing = Arc::clone(self).push_snapshot(link.reporting(Arc::new(drop)), call);
            tokio::spawn(async move {
                if let Err(error) = pushing.await {
                    tracing::warn!(%sandbox, "cannot push {version}: {error}");
                }
            });
        }
    }

    pub async fn export_image(self: Arc<Self>, link: Link, call: ExportImage) -> Result<Dir> {
        // The sandbox may be locked by the very move that this is for.
        let _no_prune = self.locks.no_prune().await;
        let find = Find { sandbox: call.sandbox, name: Some(call.version.to_string()) };
        let image = self.store_image(&link, call.sandbox, &link.call(find).await?).await?;
        image.ok_or_else(|| Error::usage(format!("{} is not of a container", call.version)))
    }

    /// As a tree with one tar file.
    async fn store_image(
        &self,
        link: &Link,
        sandbox: SandboxId,
        manifest: &Manifest,
    ) -> Result<Option<Dir>> {
        let Some(state) = manifest.container() else { return Ok(None) };
        let engine =
            Engine::at(&self.engine_of(link, sandbox).await?.unwrap_or(state.creation.engine))?;
        let image = &state.contents.image;
        if engine.image(image).await?.is_none() {
            return Err(Error::not_found(format!(
                "the image {image:.19} has been removed from the engine"
            )));
        }
        let export = async |directory: PathBuf| {
            let file = HostPath::new(directory.join(TAR))?;
            engine.save_image(image, &file).await?;
            link.call(Import { file }).await
        };
        self.with_transit(export).await.map(Some)
    }

    /// That of a sandbox which has moved here. Its earlier snapshots name another.
    async fn engine_of(&self, link: &Link, sandbox: SandboxId) -> Result<Option<String>> {
        let engine = |all: &Timeline| {
            all.container
                .as_ref()
                .filter(|_| all.moves > 0)
                .map(|it| it.state.creation.engine.clone())
        };
        self.timelines.read(link, sandbox, engine).await
    }

    /// An empty directory for an image on its way in or out.
    async fn with_transit<T>(&self, work: impl AsyncFnOnce(PathBuf) -> Result<T>) -> Result<T> {
        let directory = self.state_dir.join(format!("transit/{}", RestoreId::random()?));
        make_private_dir(&directory)?;
        let done = work(directory.clone()).await;
        remove_tree(directory).await.and(done)
    }

    /// Gets what this node lacks of a snapshot, and returns its size. For another node's, the
    /// manifest then names this node's engine. The caller has a lock that keeps a prune out.
    pub async fn bring(
        &self,
        link: &Link,
        source: &Sandbox,
        manifest: &mut Manifest,
    ) -> Result<u64> {
        let (version, node) = (manifest.snapshot.version, &source.node);
        // The node itself comes first, since it sends nothing but what is missing.
        let mut failure = None;
        let engine = match self.is_only_node || node == link.node() {
            true => self.engine_of(link, source.id).await?,
            false => Some(Engine::address()),
        };
        if let Some((creation, engine)) = manifest.creation.as_mut().zip(engine) {
            creation.engine = engine;
        }
        if self.is_only_node {
            return Ok(0);
        } else if node != link.node() {
            failure = Some(match link.health(node).await {
                Ok(_) => match self.bring_from(link, &Origin::Node(link.on(node)), source, manifest).await {
                    Ok(bytes) => return Ok(bytes),
                    Err(error) => error,
                },
                Err(_) => Error::unavailable(format!("the node {node} is down, and {version} was not pushed"))
                    .hint("start that node; `sandkeep events --type snapshot.pushed` lists those that were"),
            });
        }
        // This node may have lost its own disk since it pushed.
        match pushed(link, source.id).await?.remove(&version) {
            Some(pushed) => self.bring_from(link, &Origin::Pushed(pushed), source, manifest).await,
            None => failure.map_or(Ok(0), Err),
        }
    }

    async fn bring_from(
        &self,
        link: &Link,
        origin: &Origin,
        source: &Sandbox,
        manifest: &Manifest,
    ) -> Result<u64> {
        let bytes = origin.fetch(link, manifest.snapshot.trees().collect()).await?;
        let Some(creation) = &manifest.creation else { return Ok(bytes) };
        let engine = Engine::connect(&creation.engine).await?;
        Ok(bytes + self.bring_image(link, origin, source.id, &manifest.snapshot, &engine).await?)
    }

    /// Gives `engine` a snapshot's image, if that has one. Returns the size of what was fetched.
    pub async fn bring_image(
        &self,
        link: &Link,
        origin: &Origin,
        sandbox: SandboxId,
        snapshot: &Snapshot,
        engine: &Engine,
    ) -> Result<u64> {
        let (Some(contents), version, mut bytes) = (&snapshot.container, snapshot.version, 0)
        else {
            return Ok(0);
        };
        if engine.image(&contents.image).await?.is_none() {
            let tree = match origin {
                Origin::Node(there) => there.call(ExportImage { sandbox, version }).await?,
                Origin::Pushed(pushed) => {
                    pushed.image.ok_or_else(|| Error::damaged("it was pushed without its image"))?
                }
                Origin::Backup(images) => {
                    let found = images.iter().find(|(image, _)| *image == contents.image);
                    found
                        .ok_or_else(|| {
                            Error::not_found(format!("the backup lacks the image of {version}"))
                        })?
                        .1
                }
            };
            bytes += origin.fetch(link, vec![tree]).await?;
            self.load_image(link, engine, tree).await?;
        }
        self.share_image(engine, &contents.image).await.map(|()| bytes)
    }

    /// From a tree with one tar file.
    pub async fn load_image(&self, link: &Link, engine: &Engine, tree: Dir) -> Result<()> {
        let load = async |directory: PathBuf| {
            let (workspace, restore) = (HostPath::new(&directory)?, RestoreId::random()?);
            let trees = [write_dir(&Discard, tree.mode, &[])?, tree];
            link.call(Write { workspace, trees, keep_times: false, restore, like: None }).await?;
            engine.load_image(&directory.join(TAR)).await
        };
        self.with_transit(load).await
    }

    /// Makes an image that has come from another engine one of this node's.
    pub async fn share_image(&self, engine: &Engine, image: &str) -> Result<()> {
        let unlike = "both engines must keep their images alike: in containerd, or not";
        engine.share(&self.repository, image).await.map_err(|error| error.hint(unlike))
    }
}

/// The newest push of each of a sandbox's snapshots, also of those that were pruned since.
pub async fn pushed(link: &Link, sandbox: SandboxId) -> Result<BTreeMap<Version, SnapshotPushed>> {
    let events = link.events(&subject::event(sandbox, SnapshotPushed::TYPE), 0, false).await?;
    let pushes = events.try_filter_map(async |event| match event.data {
        Data::SnapshotPushed(pushed) => Ok(Some((pushed.version, pushed))),
        _ => Ok(None),
    });
    pushes.try_collect().await
}

impl LockedSandbox<'_> {
    pub async fn push(&self, name: Option<String>) -> Result<SnapshotPushed> {
        let manifest = self.find(name).await?;
        let image = self.runtime.store_image(self.link, self.sandbox().id, &manifest).await?;
        self.link
            .call(PushObjects { sandbox: self.about(), snapshot: manifest.snapshot, image })
            .await
    }
}

impl Origin {
    /// Stores what this node lacks of `trees`, and returns its size.
    pub async fn fetch(&self, link: &Link, mut trees: Vec<Dir>) -> Result<u64> {
        let (mut seen, mut bytes) = (HashSet::new(), 0);
        trees.retain(|tree| seen.insert((tree.listing, tree.attributes)));
        for page in trees.chunks(TREES_PER_MESSAGE) {
            bytes += match self.fetch_page(link, page.into()).await {
                // A prune on that node has taken the parcels that were on their way.
                Err(error) if error.kind == ErrorKind::NotFound => {
                    self.fetch_page(link, page.into()).await?
                }
                fetched => fetched?,
            };
        }
        Ok(bytes)
    }

    async fn fetch_page(&self, link: &Link, trees: Vec<Dir>) -> Result<u64> {
        let (mut bytes, mut before) = (0, Vec::new());
        loop {
            let wanted = link.call(Missing { trees: trees.clone() }).await?;
            if wanted.digests.is_empty() {
                return Ok(bytes);
            }
            if std::mem::replace(&mut before, wanted.digests.clone()) == wanted.digests {
                return Err(Error::damaged("some of that snapshot's objects cannot be had"));
            }
            let (parcels, discard) = match self {
                Self::Node(there) => (there.call(Dispatch { wanted: wanted.clone() }).await?, true),
                Self::Pushed(pushed) => (pushed.parcels.clone(), false),
                Self::Backup(_) => {
                    return Err(Error::damaged("the backup lacks some of that snapshot's files"));
                }
            };
            bytes += link.call(Receive { wanted, parcels, discard }).await?;
        }
    }
}

/// Oldest first.
pub async fn snapshots_of(link: &Link, sandbox: SandboxId) -> Result<Vec<Snapshot>> {
    let mut all = Vec::<Snapshot>::new();
    loop {
        let after = all.last().map_or(Version(0), |last| last.version);
        match link.call(ListSnapshots { sandbox, after }).await? {
            page if page.is_empty() => return Ok(all),
            page => all.extend(page),
        }
    }
}
