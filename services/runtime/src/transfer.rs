//! Snapshots between nodes: pushing one, and bringing one here.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_config::Push as Pushing;
use sandkeep_container::Engine;
use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::node::{ExportImage, PushSnapshot};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Import, Manifest, Write};
use sandkeep_protocol::subject;
use sandkeep_protocol::transfer::{Dispatch, Missing, PushObjects, Receive, SnapshotPushed};
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::make_private_dir;
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Error, HostPath, RestoreId, Result, SandboxId, Version};

use crate::Runtime;
use crate::lifecycle::remove_tree;
use crate::locked_sandbox::LockedSandbox;

/// The one file in an image's tree.
const TAR: &str = "image.tar";

/// Where another node's snapshot can be had.
enum Origin {
    Node(Link),
    Pushed(SnapshotPushed),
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
        let locked = self.hold(&link, call.sandbox).await?;
        let image =
            locked.export_image(&locked.find(Some(call.version.to_string())).await?).await?;
        image.ok_or_else(|| Error::usage(format!("{} is not of a container", call.version)))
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
        if self.is_only_node {
            return Ok(0);
        }
        // The node itself comes first, since it sends nothing but what is missing.
        let mut failure = None;
        if node != link.node() {
            if let Some(creation) = &mut manifest.creation {
                creation.engine = Engine::address();
            }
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
        let events =
            link.events(&subject::event(source.id, SnapshotPushed::TYPE), 0, false).await?;
        let newest = events.try_fold(None, async |found, event| match event.data {
            Data::SnapshotPushed(pushed) if pushed.version == version => Ok(Some(pushed)),
            _ => Ok(found),
        });
        match newest.await? {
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
        let version = manifest.snapshot.version;
        let mut bytes = origin.fetch(link, manifest.snapshot.trees().collect()).await?;
        let Some((creation, contents)) =
            manifest.creation.as_ref().zip(manifest.snapshot.container.as_ref())
        else {
            return Ok(bytes);
        };
        let engine = Engine::connect(&creation.engine).await?;
        if engine.image(&contents.image).await?.is_none() {
            let tree = match origin {
                Origin::Node(there) => {
                    there.call(ExportImage { sandbox: source.id, version }).await?
                }
                Origin::Pushed(pushed) => {
                    pushed.image.ok_or_else(|| Error::damaged("it was pushed without its image"))?
                }
            };
            bytes += origin.fetch(link, vec![tree]).await?;
            let load = async |directory: PathBuf| {
                let (workspace, restore) = (HostPath::new(&directory)?, RestoreId::random()?);
                let trees = [write_dir(&Discard, tree.mode, &[])?, tree];
                link.call(Write { workspace, trees, keep_times: false, restore }).await?;
                engine.load_image(&directory.join(TAR)).await
            };
            self.with_transit(load).await?;
        }
        let unlike = "both nodes' engines must keep their images alike: in containerd, or not";
        let shared = engine.share(&self.repository, &contents.image).await;
        shared.map(|()| bytes).map_err(|error| error.hint(unlike))
    }
}

impl LockedSandbox<'_> {
    pub async fn push(&self, name: Option<String>) -> Result<SnapshotPushed> {
        let manifest = self.find(name).await?;
        let image = self.export_image(&manifest).await?;
        self.link
            .call(PushObjects { sandbox: self.about(), snapshot: manifest.snapshot, image })
            .await
    }

    async fn export_image(&self, manifest: &Manifest) -> Result<Option<Dir>> {
        let Some(state) = manifest.container() else { return Ok(None) };
        let export = async |directory: PathBuf| {
            let file = HostPath::new(directory.join(TAR))?;
            Engine::at(&state.creation.engine)?.save_image(&state.contents.image, &file).await?;
            self.link.call(Import { file }).await
        };
        self.runtime.with_transit(export).await.map(Some)
    }
}

impl Origin {
    async fn fetch(&self, link: &Link, trees: Vec<Dir>) -> Result<u64> {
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
            };
            bytes += link.call(Receive { wanted, parcels, discard }).await?;
        }
    }
}
