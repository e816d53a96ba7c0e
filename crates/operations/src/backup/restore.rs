//! Checking a backup, and putting it back. Each step can be repeated, so a restore that was cut short
//! goes on when it is run again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandkeep_client::{Client, environment};
use sandkeep_protocol::backup::{FillDirectory, LoadImage, Reinstate};
use sandkeep_protocol::event::{Data, EventData, SandboxDestroyed};
use sandkeep_protocol::subject;
use sandkeep_rpc::connect_nats;
use sandkeep_tree::{Survey, roots};
use sandkeep_types::{Error, HostPath, NodeName, Result, StreamId, count};
use serde::Serialize;

use super::directory::{Directory, Index, SandboxCopy};
use super::log::{self, Cut};
use super::objects::{keeping, send};
use super::{Checked, Problem, Summary};

const STARTING: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A cluster's log is written. Its services must now be started.
    Log,
    Nodes,
}

#[derive(Serialize)]
pub struct Restored {
    #[serde(flatten)]
    pub summary: Summary,
    pub stage: Stage,
    /// Directories that had files, and were left as they are.
    pub kept: Vec<HostPath>,
    /// Single files that runs were granted. Only the restored snapshots have them.
    pub unwritten: Vec<HostPath>,
    /// By this attempt.
    pub revoked_tokens: u64,
    pub problems: Vec<Problem>,
}

/// Reads all of it.
pub fn verify(path: &Path) -> Result<Checked> {
    let (directory, index, _) = open_whole(path)?;
    Ok(Checked { summary: directory.summary(&index)?, problems: index.gaps() })
}

pub(super) fn open_whole(path: &Path) -> Result<(Directory, Index, Cut)> {
    let directory = Directory::open(path)?;
    let index = directory.index()?.ok_or_else(|| {
        Error::damaged(format!("the backup in {} was never finished", path.display()))
            .hint("`sandkeep backup` with that directory finishes it")
    })?;
    let needed = Survey::of(&directory.store, &index.trees_of(index.sandboxes.iter()))?;
    let lost: HashSet<_> = index.lost.values().flatten().collect();
    let needed = needed.all().chain(index.segments()).filter(|digest| !lost.contains(digest));
    let bad = directory.store.verify(needed, &drop)?.len();
    if bad > 0 {
        return Err(directory.damaged(format_args!("{} cannot be read", count(bad, "object"))));
    }
    let cut = Cut::of(&directory.store, &index)?;
    Ok((directory, index, cut))
}

/// Unless it `keeps_tokens`, it revokes every token that the backup has.
pub async fn restore(path: &Path, keeps_tokens: bool) -> Result<Restored> {
    let environment = environment()?;
    if environment.gateway.is_some() {
        return Err(Error::refused("a backup cannot be restored through a gateway")
            .hint("unset SANDKEEP_URL"));
    }
    let (directory, index, cut) = open_whole(path)?;
    let (summary, store) = (directory.summary(&index)?, &directory.store);
    let mut restored = Restored {
        summary,
        stage: Stage::Log,
        kept: Vec::new(),
        unwritten: Vec::new(),
        revoked_tokens: 0,
        problems: Vec::new(),
    };
    let write_log = async || match connect_nats(&environment, true).await? {
        Some(link) if !log::is_restored(&link, &index).await? => {
            log::restore(&link, store, &index, &cut, keeps_tokens).await.map(Some)
        }
        _ => Ok(None),
    };
    if environment.nats_url.is_none() && index.is_of_cluster {
        return Err(Error::refused(format!("{} is a backup of a cluster", path.display()))
            .hint("set SANDKEEP_NATS_URL"));
    } else if let Some(revoked_tokens) = write_log().await.map_err(with_first_step)? {
        return Ok(Restored { revoked_tokens, ..restored });
    }
    restored.stage = Stage::Nodes;
    let client = crate::daemon::connect(environment).await?;
    if !log::is_restored(client.link(), &index).await? {
        restored.revoked_tokens =
            log::restore(client.link(), store, &index, &cut, keeps_tokens).await?;
    }
    let mut by_node = BTreeMap::<&NodeName, Vec<_>>::new();
    restored.problems = index.gaps();
    for copy in &index.sandboxes {
        // That was during the backup, or its time has run out since.
        let (end, _) = client
            .link()
            .last(subject::event(copy.exported.sandbox, SandboxDestroyed::TYPE))
            .await?;
        if end.is_some_and(|event| matches!(event.data, Data::SandboxDestroyed(it) if it.purged)) {
            continue;
        }
        if let Some((_, tree)) = &copy.exported.files {
            for (path, _) in roots(store, tree)?.iter().filter(|(_, it)| it.as_file().is_some()) {
                restored.unwritten.push(HostPath::new(path.under("/".as_ref()))?);
            }
        }
        by_node
            .entry(if client.is_clustered() { &copy.exported.node } else { client.node() })
            .or_default()
            .push(copy);
    }
    wait_for_nodes(&client, &Vec::from_iter(by_node.keys().copied())).await;
    for (name, sandboxes) in by_node {
        let node = [client.on_node(name)];
        let mut restoring = Restoring {
            node: &node[0],
            directory: &directory,
            index: &index,
            restored: &mut restored,
        };
        let done = match client.link().health(name).await {
            Ok(_) => keeping(&node, async |holder| restoring.all(holder, &sandboxes).await).await,
            Err(_) => Err(Error::unavailable("it is not up")
                .hint("with NATS's usual accounts, start its services under that name, and restore again as `client`")),
        };
        restored.problems.extend(done.err().map(|error| Problem::of_node(name, error)));
    }
    Ok(restored)
}

/// Services that were started with NATS take some seconds. Once one node is up, the others get only a moment more.
async fn wait_for_nodes(client: &Client, nodes: &[&NodeName]) {
    let mut deadline = Instant::now() + STARTING;
    while Instant::now() < deadline {
        let answers = join_all(nodes.iter().map(|node| client.link().health(node))).await;
        if answers.iter().all(Result::is_ok) {
            return;
        } else if answers.iter().any(Result::is_ok) {
            deadline = deadline.min(Instant::now() + STARTING / 10);
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// To skip it shows as any of several errors of NATS.
fn with_first_step(error: Error) -> Error {
    let step = "a cluster's log is restored first: into an empty NATS with nats-restore-accounts.conf, as the user `restore`";
    let hint = error.hint.iter().fold(step.to_owned(), |step, hint| format!("{step}; {hint}"));
    error.hint(hint)
}

struct Restoring<'a> {
    node: &'a Client,
    directory: &'a Directory,
    index: &'a Index,
    restored: &'a mut Restored,
}

impl Restoring<'_> {
    async fn all(&mut self, holder: StreamId, sandboxes: &[&SandboxCopy]) -> Result<()> {
        let trees = self.index.trees_of(sandboxes.iter().copied());
        send(self.node, holder, &self.directory.store, &trees).await?;
        let failed = self.fill_directories(sandboxes).await;
        let mut loaded = HashSet::new();
        for copy in sandboxes {
            let images = copy.images.iter().filter(|image| loaded.insert(*image));
            for (image, tree) in images.filter_map(|image| self.index.images.get_key_value(image)) {
                let done = self.node.call(LoadImage { image: image.clone(), tree: *tree }).await;
                self.note(copy, done);
            }
            if !failed.contains(&copy.exported.workspace) {
                let done = self.node.call(Reinstate { exported: copy.exported.clone() }).await;
                self.note(copy, done);
            }
        }
        Ok(())
    }

    /// Sandboxes may share a directory or lie within one another, so the outermost and newest comes first.
    /// Returns those that could not be written.
    async fn fill_directories(&mut self, sandboxes: &[&SandboxCopy]) -> BTreeSet<HostPath> {
        let each =
            sandboxes.iter().flat_map(|copy| copy.directories.iter().map(move |one| (one, *copy)));
        let mut all: Vec<_> = each.collect();
        all.sort_by_key(|((path, _), copy)| {
            (path.components().count(), path, Reverse(copy.exported.time))
        });
        all.dedup_by_key(|((path, _), _)| path);
        let (mut settled, mut failed) = (HashSet::<&Path>::new(), BTreeSet::new());
        for ((path, tree), copy) in all {
            let state_dir = copy.exported.state_dir.clone();
            match self
                .node
                .call(FillDirectory { directory: path.clone(), state_dir, tree: *tree })
                .await
            {
                Ok(is_filled) => {
                    if !is_filled && !path.ancestors().any(|above| settled.contains(above)) {
                        self.restored.kept.push(path.clone());
                    }
                    settled.insert(path);
                }
                Err(error) => {
                    failed.insert(path.clone());
                    self.note(copy, Err(error));
                }
            }
        }
        failed
    }

    fn note(&mut self, copy: &SandboxCopy, done: Result<()>) {
        self.restored.problems.extend(done.err().map(|error| Problem::of(&copy.exported, error)));
    }
}
