//! Taking a lost node's sandboxes out of a backup, into the cluster that is still running.

use std::path::Path;

use sandkeep_client::Client;
use sandkeep_protocol::moves::BackedUp;
use sandkeep_protocol::snapshot::Snapshot;
use sandkeep_protocol::transfer::CatchUp;
use sandkeep_tree::Survey;
use sandkeep_types::{Error, Result, SandboxId, Version};

use super::directory::{Directory, Index, SandboxCopy};
use super::objects::{keeping, send};
use super::restore::open_whole;

/// A backup that has been read whole, and agrees with the cluster's log.
pub struct Recovery {
    directory: Directory,
    index: Index,
}

impl Recovery {
    pub async fn open(client: &Client, path: &Path) -> Result<Self> {
        let (directory, index, _) = open_whole(path)?;
        // Otherwise a snapshot's number could stand for other files than it does in the log.
        let mut agrees = index.is_of_cluster;
        for newest in index.log.values().filter_map(|copy| copy.newest) {
            agrees = agrees && newest.is_borne_out(client.link()).await?;
        }
        let is_restored = super::log::is_restored(client.link(), &index).await?;
        match is_restored || agrees && index.log_id == client.link().bus().log_id().await? {
            true => Ok(Self { directory, index }),
            false => Err(Error::refused(format!(
                "{} is not a backup of this cluster's log",
                path.display()
            ))
            .hint("name one that was made of it, or that it was restored from")),
        }
    }

    fn copy_of(&self, sandbox: SandboxId) -> Option<&SandboxCopy> {
        self.index.sandboxes.iter().find(|copy| copy.exported.sandbox == sandbox)
    }

    /// `None` if the backup does not have it. Its `newest` is 0 if no snapshot is whole there.
    pub async fn of(&self, client: &Client, sandbox: SandboxId) -> Result<Option<BackedUp>> {
        let Some(copy) = self.copy_of(sandbox) else { return Ok(None) };
        let (store, images) = (&self.directory.store, &self.index.images);
        let is_whole = |snapshot: &Snapshot| {
            let image = snapshot.container.as_ref().map(|it| images.get(&it.image).copied());
            let trees = Vec::from_iter(snapshot.trees().chain(image.flatten()));
            image != Some(None)
                && Survey::of(store, &trees)
                    .is_ok_and(|it| it.all().all(|digest| store.contains(&digest)))
        };
        client.call(CatchUp { sandbox }).await?;
        let mut earlier = client.snapshots(sandbox).await?;
        earlier.retain(|snapshot| snapshot.created_at <= copy.exported.time);
        let image = |id: &String| Some((id.clone(), *images.get(id)?));
        Ok(Some(BackedUp {
            exported: copy.exported.clone(),
            newest: earlier.into_iter().rfind(is_whole).map_or(Version(0), |it| it.version),
            images: copy.images.iter().filter_map(image).collect(),
        }))
    }

    /// Does `work` while `node` has the sandbox's objects.
    pub async fn with_objects_on<T>(
        &self,
        node: &Client,
        sandbox: SandboxId,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let trees = self.index.trees_of(self.copy_of(sandbox).into_iter());
        let send_first = async |holder| {
            send(node, holder, &self.directory.store, &trees).await?;
            work.await
        };
        keeping(std::slice::from_ref(node), send_first).await
    }
}
