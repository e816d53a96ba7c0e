//! Making a backup, or bringing one up to date.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkeep_client::Client;
use sandkeep_protocol::backup::ExportSandbox;
use sandkeep_protocol::event::{Data, Event};
use sandkeep_protocol::node::ExportImage;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::Snapshot;
use sandkeep_protocol::subject;
use sandkeep_store::Store;
use sandkeep_tree::{Draft, Node, Survey, roots, without_roots};
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, Partition, Result, SandboxId, Timestamp, Version,
    some_of,
};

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
    require_outside_workspaces(client, path).await?;
    let directory = Directory::create(path)?;
    let (earlier, size_before) = (directory.index()?, directory.store.size()?);
    let log_id = client.link().bus().log_id().await?;
    if let Some(earlier) = &earlier {
        require_same_log(client, &directory, earlier, &log_id).await?;
        require_no_last_copy(client, &directory, earlier).await?;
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
                    error.hint("start it; if it is lost for good, keep this backup, and see `sandkeep nodes forget`"),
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
        let earlier = earlier
            .into_iter()
            .flat_map(|it| it.sandboxes)
            .map(|one| (one.exported.sandbox, one))
            .collect();
        let mut making =
            Making { client, store, earlier, index: &mut index, problems: &mut problems };
        making.export_all(&nodes).await?;
        // The first has the names, and so comes last.
        for partition in client.link().partitions().await?.into_iter().rev() {
            making.copy_log(partition).await?;
        }
        for node in &nodes {
            making.fetch_from(node).await?;
        }
        making.find_directories()
    };
    keeping(&nodes, work).await?;

    let images: HashSet<_> = index.sandboxes.iter().flat_map(|one| one.images.clone()).collect();
    index.images.retain(|image, _| images.contains(image));
    let needed = Survey::of(store, &index.trees_of(index.sandboxes.iter()))?;
    let needed: HashSet<_> = needed.all().chain(index.segments()).collect();
    let lacking: HashSet<_> = needed.iter().filter(|digest| !store.contains(digest)).collect();
    index.lost.values_mut().for_each(|lost| {
        *lost = Vec::from_iter(BTreeSet::from_iter(
            lost.iter().copied().filter(|it| lacking.contains(it)),
        ));
    });
    index.lost.retain(|_, lost| !lost.is_empty());
    problems.extend(index.gaps());
    if lacking.len() > HashSet::<_>::from_iter(index.lost.values().flatten()).len() {
        return Err(directory.damaged("objects of an earlier backup are missing"));
    }
    let added_bytes = store.size()?.saturating_sub(size_before);
    directory.finish(&index)?;
    store.collect(&needed)?;
    Ok(BackedUp { summary: directory.summary(&index)?, added_bytes, problems })
}

/// That sandbox's runs could read every other's files there, and spoil the backup.
async fn require_outside_workspaces(client: &Client, path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path).cannot(|| format!("find {}", path.display()))?;
    let real = absolute.ancestors().find_map(|above| above.canonicalize().ok()).unwrap_or_default();
    let is_here = |one: &Sandbox| !client.is_clustered() || one.node == client.environment().node;
    let sandboxes = client.sandboxes().await?;
    match sandboxes
        .iter()
        .find(|one| !one.destroyed && is_here(one) && real.starts_with(&one.workspace))
    {
        None => Ok(()),
        Some(one) => Err(Error::refused(format!(
            "{} is within the workspace of {}",
            path.display(),
            one.name
        ))
        .hint("name a directory that no run can reach")),
    }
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

/// What a forgotten node had not pushed is gone from the cluster, and would now go from the backup too.
async fn require_no_last_copy(
    client: &Client,
    directory: &Directory,
    earlier: &Index,
) -> Result<()> {
    let mut names = Vec::new();
    for SandboxCopy { exported, .. } in earlier.sandboxes.iter().filter(|_| earlier.is_of_cluster) {
        let filter = subject::event(exported.sandbox, "sandbox.*");
        let link = client.link();
        if link.next(&filter, exported.seq + 1).await?.is_none() {
            continue;
        }
        let is_loss = async |event: Event| match event.data {
            Data::SandboxDestroyed(end) => end.lost,
            Data::SandboxMoved(moved) => moved.recovered.is_some(),
            _ => false,
        };
        if link.events(&filter, exported.seq + 1, false).await?.try_any(is_loss).await? {
            names.push(&exported.name);
        }
    }
    match names.is_empty() {
        true => Ok(()),
        false => Err(Error::refused(format!(
            "{} may have the last whole copy of {}, whose node was forgotten",
            directory.path.display(),
            some_of(&names)
        ))
        .hint("keep it, and name a new directory")),
    }
}

struct Making<'a> {
    /// What the last backup had.
    earlier: BTreeMap<SandboxId, SandboxCopy>,
    client: &'a Client,
    store: &'a Store,
    index: &'a mut Index,
    problems: &'a mut Vec<Problem>,
}

impl Making<'_> {
    async fn export_all(&mut self, nodes: &[Client]) -> Result<()> {
        let client = self.client;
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
                Some(Ok((mut copy, snapshots))) => {
                    if let Some(earlier) =
                        self.earlier.get(&sandbox.id).filter(|_| !sandbox.destroyed)
                    {
                        fill_in(&mut copy, earlier, snapshots.last());
                    }
                    self.add(copy, &snapshots).await;
                    continue;
                }
                // It has just been purged.
                Some(Err(error)) if error.kind == ErrorKind::NotFound => continue,
                Some(Err(error)) => {
                    let error = error.context("it is as in the last backup that reached it");
                    self.problems.push(Problem {
                        node: sandbox.node.clone(),
                        sandbox: Some(sandbox.name.clone()),
                        error,
                    });
                }
                None => {}
            }
            match self.earlier.remove(&sandbox.id) {
                Some(copy) => self.index.sandboxes.push(SandboxCopy { is_stale: true, ..copy }),
                None => self.index.unreached.push(sandbox),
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
        self.index.lost.entry(node.node().clone()).or_default().extend(lost);
        Ok(())
    }

    /// A workspace that its node has lost in part stays as the last backup had it.
    fn find_directories(&mut self) -> Result<()> {
        let (store, has_losses) =
            (self.store, self.index.lost.values().any(|lost| !lost.is_empty()));
        let is_whole = |copy: &SandboxCopy| {
            let files = Vec::from_iter(copy.exported.files.map(|(_, tree)| tree));
            Survey::of(store, &files).is_ok_and(|it| it.all().all(|digest| store.contains(&digest)))
        };
        for copy in &mut self.index.sandboxes {
            let earlier = self.earlier.remove(&copy.exported.sandbox);
            if let Some(earlier) =
                earlier.filter(|it| has_losses && !is_whole(copy) && is_whole(it))
            {
                let error = Error::damaged(
                    "its node has lost some of its files, so it is as in the last backup",
                );
                self.problems.push(Problem::of(&copy.exported, error));
                *copy = SandboxCopy { is_stale: true, ..earlier };
            }
            match directories(store, copy) {
                Ok(all) => copy.directories = all,
                Err(error) => self.problems.push(Problem::of(&copy.exported, error)),
            }
        }
        Ok(())
    }
}

/// A disk that is not mounted, or a blank one, must not empty the backup.
fn fill_in(copy: &mut SandboxCopy, earlier: &SandboxCopy, newest: Option<&Snapshot>) {
    let (now, then) = (&mut copy.exported, &earlier.exported);
    if now.files.is_none() && then.files.is_some() {
        now.files = newest.map(|snapshot| (snapshot.version, snapshot.tree));
    }
    if now.private.is_empty() && now.state_dir == then.state_dir {
        now.private.clone_from(&then.private);
        copy.trees.extend(then.private.iter().map(|(_, tree)| *tree));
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
        SandboxCopy {
            exported,
            snapshots: snapshots.len() as u64,

            is_stale: false,
            trees,
            images,
            directories,
        },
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
