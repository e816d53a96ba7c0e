//! Making a backup, or bringing one up to date.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use futures_util::{StreamExt, stream};
use sandkeep_client::Client;
use sandkeep_protocol::backup::ExportSandbox;
use sandkeep_protocol::node::ExportImage;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::Snapshot;
use sandkeep_store::Store;
use sandkeep_tree::{Draft, Node, Survey, roots, without_roots};
use sandkeep_types::{Error, ErrorKind, HostPath, Partition, Result, Timestamp, Version, count};

use super::directory::{Directory, Index, SandboxCopy};
use super::objects::{fetch, keeping};
use super::{BackedUp, Problem, log};

const EXPORTS_AT_ONCE: usize = 4;

pub async fn make(client: &Client, path: &Path) -> Result<BackedUp> {
    if client.is_through_gateway() {
        return Err(
            Error::refused("a backup cannot be made through a gateway").hint("unset SANDKEEP_URL")
        );
    }
    let directory = Directory::create(path)?;
    let (earlier, size_before) = (directory.index()?, directory.store.size()?);
    let log_id = client.link().bus().log_id().await?;
    if let Some(earlier) = &earlier {
        require_same_log(client, &directory, earlier, &log_id).await?;
    }
    let (mut nodes, mut problems) = (Vec::new(), Vec::new());
    for node in client.nodes().await? {
        match node.status {
            Some(_) => nodes.push(client.on_node(&node.name)),
            None => {
                let error = Error::unavailable(
                    "it is down, so its sandboxes are as in the last backup that reached it",
                );
                problems.push(Problem::of_node(
                    &node.name,
                    error.hint("start it, or `sandkeep nodes forget` it"),
                ));
            }
        }
    }
    let mut index = Index {
        created_at: Timestamp::now(),
        log_id,
        is_of_cluster: client.is_clustered(),
        log: earlier.as_ref().map(|it| it.log.clone()).unwrap_or_default(),
        sandboxes: Vec::new(),
        unreached: Vec::new(),
        images: earlier.as_ref().map(|it| it.images.clone()).unwrap_or_default(),
        lost: earlier.as_ref().map(|it| it.lost.clone()).unwrap_or_default(),
    };
    let store = &directory.store;
    let work = async |_| {
        let mut making = Making { client, store, index: &mut index, problems: &mut problems };
        making.export_all(&nodes, earlier.map(|it| it.sandboxes).unwrap_or_default()).await?;
        // The first has the names, and so comes last.
        for partition in client.link().partitions().await?.into_iter().rev() {
            making.copy_log(partition).await?;
        }
        for node in &nodes {
            making.fetch_from(node).await?;
        }
        Ok(())
    };
    keeping(&nodes, work).await?;

    let images: HashSet<_> = index.sandboxes.iter().flat_map(|one| one.images.clone()).collect();
    index.images.retain(|image, _| images.contains(image));
    let needed = Survey::of(store, &index.trees_of(index.sandboxes.iter()))?;
    let needed: HashSet<_> = needed.all().chain(index.segments()).collect();
    let lacking: HashSet<_> = needed.iter().filter(|digest| !store.contains(digest)).collect();
    index.lost.retain(|digest| lacking.contains(digest));
    if lacking.len() > HashSet::<_>::from_iter(&index.lost).len() {
        return Err(directory.damaged("objects of an earlier backup are missing"));
    }
    let added_bytes = store.size()?.saturating_sub(size_before);
    directory.finish(&index)?;
    store.collect(&needed)?;
    Ok(BackedUp { summary: directory.summary(&index)?, added_bytes, problems })
}

/// Otherwise the backup of a Sandkeep that was lost would give way to that of its blank successor.
async fn require_same_log(
    client: &Client,
    directory: &Directory,
    earlier: &Index,
    log_id: &str,
) -> Result<()> {
    let mut is_same = earlier.log_id == log_id;
    for newest in earlier.log.values().filter_map(|copy| copy.newest) {
        is_same = is_same && newest.is_borne_out(client.link()).await?;
    }
    match is_same {
        true => Ok(()),
        false => Err(Error::refused(format!(
            "{} has a backup of another event log, or of this one from before it was restored",
            directory.path.display()
        ))
        .hint("name a new directory")),
    }
}

struct Making<'a> {
    client: &'a Client,
    store: &'a Store,
    index: &'a mut Index,
    problems: &'a mut Vec<Problem>,
}

impl Making<'_> {
    async fn export_all(&mut self, nodes: &[Client], earlier: Vec<SandboxCopy>) -> Result<()> {
        let client = self.client;
        let mut earlier =
            BTreeMap::from_iter(earlier.into_iter().map(|one| (one.exported.sandbox, one)));
        let is_up = |one: &Sandbox| {
            !client.is_clustered() || nodes.iter().any(|node| *node.node() == one.node)
        };
        let export = async |sandbox: Sandbox| {
            let exported =
                if is_up(&sandbox) { Some(export(client, &sandbox).await) } else { None };
            (sandbox, exported)
        };
        let mut all = stream::iter(client.sandboxes().await?).map(export).buffered(EXPORTS_AT_ONCE);
        while let Some((sandbox, exported)) = all.next().await {
            match exported {
                Some(Ok((copy, snapshots))) => {
                    self.add(copy, &snapshots).await;
                    continue;
                }
                // It has just been purged.
                Some(Err(error)) if error.kind == ErrorKind::NotFound => continue,
                Some(Err(error)) => {
                    let error = error.context("it is as in the last backup that reached it");
                    self.problems.push(Problem {
                        node: sandbox.node,
                        sandbox: Some(sandbox.name),
                        error,
                    });
                }
                None => {}
            }
            match earlier.remove(&sandbox.id) {
                Some(copy) => self.index.sandboxes.push(copy),
                None => self.index.unreached.push(sandbox.id),
            }
        }
        Ok(())
    }

    async fn add(&mut self, mut copy: SandboxCopy, snapshots: &[Snapshot]) {
        let faults = std::mem::take(&mut copy.exported.faults);
        self.problems.extend(faults.into_iter().map(|error| Problem::of(&copy.exported, error)));
        let (node, sandbox) = (self.client.on_node(&copy.exported.node), copy.exported.sandbox);
        let images = snapshots
            .iter()
            .filter_map(|it| Some((it.container.as_ref()?.image.clone(), it.version)));
        for (image, version) in BTreeMap::<_, Version>::from_iter(images) {
            if !self.index.images.contains_key(&image) {
                match node.call(ExportImage { sandbox, version }).await {
                    Ok(tree) => _ = self.index.images.insert(image.clone(), tree),
                    Err(error) => {
                        self.problems.push(Problem::of(&copy.exported, error.context(version)))
                    }
                }
            }
            copy.images.push(image);
        }
        self.index.sandboxes.push(copy);
    }

    async fn copy_log(&mut self, partition: Partition) -> Result<()> {
        let so_far = self.index.log.remove(&partition).unwrap_or_default();
        let copy = log::copy(self.client.link(), self.store, partition, so_far).await?;
        self.index.log.insert(partition, copy);
        Ok(())
    }

    async fn fetch_from(&mut self, node: &Client) -> Result<()> {
        let is_here = |one: &SandboxCopy| one.exported.node == *node.node();
        let trees = self.index.trees_of(self.index.sandboxes.iter().filter(|one| is_here(one)));
        let lost = fetch(node, self.store, &trees).await?;
        if !lost.is_empty() {
            let error =
                Error::damaged(format!("its store has lost {}", count(lost.len(), "object")));
            self.problems.push(Problem::of_node(
                node.node(),
                error.hint("`sandkeep snapshot verify` names the files"),
            ));
            self.index.lost.extend(lost);
        }
        for copy in self.index.sandboxes.iter_mut().filter(|one| is_here(one)) {
            match directories(self.store, copy) {
                Ok(all) => copy.directories = all,
                Err(error) => self.problems.push(Problem::of(&copy.exported, error)),
            }
        }
        Ok(())
    }
}

async fn export(client: &Client, sandbox: &Sandbox) -> Result<(SandboxCopy, Vec<Snapshot>)> {
    let exported = client.call_at(sandbox, ExportSandbox { sandbox: sandbox.id }).await?;
    // Before the log is read, so that each one that is pruned by now has its tombstone there.
    let snapshots = client.on_node(&exported.node).snapshots(sandbox.id).await?;
    let private = exported.private.iter().map(|(_, tree)| *tree);
    let trees =
        snapshots.iter().flat_map(Snapshot::trees).chain(private).chain(exported.kept.clone());
    let mut trees: Vec<_> = trees.chain(exported.files.map(|(_, tree)| tree)).collect();
    trees.sort_by_key(|tree| (tree.listing, tree.attributes));
    trees.dedup();
    let (images, directories) = (Vec::new(), Vec::new());
    Ok((
        SandboxCopy { exported, snapshots: snapshots.len() as u64, trees, images, directories },
        snapshots,
    ))
}

/// A snapshot has all of them in one tree.
fn directories(store: &Store, copy: &SandboxCopy) -> Result<Vec<(HostPath, sandkeep_tree::Dir)>> {
    let mut all = copy.exported.private.clone();
    let Some((_, tree)) = copy.exported.files else { return Ok(all) };
    let (draft, batch) = (Draft::over(store), store.batch());
    all.push((copy.exported.workspace.clone(), without_roots(&draft, &tree)?));
    draft.save(&batch).and_then(|()| batch.commit())?;
    for (path, node) in roots(store, &tree)? {
        if let Node::Dir(root) = node {
            all.push((HostPath::new(path.under(Path::new("/")))?, root));
        }
    }
    Ok(all)
}
