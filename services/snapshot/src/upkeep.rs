//! Work on the whole store: freeing space, and looking for damage.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sandkeep_protocol::snapshot::{
    Collect, Collected, Damage, Snapshot, Unneeded, Verified, Verify,
};
use sandkeep_protocol::{Doing, Progress, subject};
use sandkeep_rpc::Link;
use sandkeep_service::{blocking, fold_log};
use sandkeep_store::Store;
use sandkeep_tree::{Dir, Node, Reach, chunks, reach, read_dir};
use sandkeep_types::{Digest, Error, RelPath, Result, SandboxId, Version, some_of};

use crate::capture::is_whole;
use crate::homes::Moves;
use crate::manifests::Catalog;
use crate::transfer::Pushed;
use crate::{Snapshots, logs};

const MAX_DAMAGED_SNAPSHOTS: usize = 200;
const MAX_DAMAGED_PATHS: usize = 10;

impl Snapshots {
    /// Each tree of the snapshots whose objects are here, from the log itself.
    async fn held(
        &self,
        link: &Link,
        in_transit: &[SandboxId],
    ) -> Result<Vec<(SandboxId, Version, Dir)>> {
        link.bus().check_log().await?;
        let catalogs = fold_log::<Catalog>(link, subject::ALL_SNAPSHOT_EVENTS).await?;
        let pushed = fold_log::<Pushed>(link, subject::ALL_SNAPSHOT_EVENTS).await?;
        let Moves { homes, left } = Moves::read(link, in_transit).await?;
        let (store, mut held) = (self.store.read(), Vec::new());
        for (sandbox, catalog) in catalogs.into_iter().filter(|(id, _)| !left.contains(id)) {
            let is_ours = homes.get(&sandbox).or(catalog.node.as_ref()) == Some(link.node());
            let snapshots = catalog.snapshots.into_values().map(|(_, snapshot)| snapshot);
            // A move from another node may have been cut short. A host that was renamed has none.
            let is_here = |tree: &Dir| {
                store.contains(&tree.listing)
                    && (self.environment.nats_url.is_none() || is_whole(&store, tree))
            };
            // One that was pushed is not lost with this node's disk.
            let is_pushed =
                |version| pushed.get(&sandbox).is_some_and(|all| all.0.contains_key(&version));
            let is_elsewhere =
                |one: &Snapshot| is_pushed(one.version) && !store.contains(&one.tree.listing);
            let here = snapshots.filter(|one| {
                is_ours && !is_elsewhere(one) || one.trees().all(|tree| is_here(&tree))
            });
            for snapshot in here {
                held.extend(snapshot.trees().map(|tree| (sandbox, snapshot.version, tree)));
            }
        }
        held.sort_by_key(|(sandbox, version, _)| (*sandbox, *version));
        Ok(held)
    }

    pub async fn collect(self: Arc<Self>, link: Link, call: Collect) -> Result<Collected> {
        self.holds.require_none()?;
        logs::require_one(&self.environment, &link).await?;
        // This disk must not fill because the object store is down.
        let parcels = self.collect_parcels(&link).await;
        let held = self.held(&link, &call.in_transit).await?;
        blocking(move || {
            let store = self.store.write();
            self.holds.require_none()?;
            let is_here = |tree: &&Dir| store.contains(&tree.listing) && is_whole(&store, tree);
            let keep = call.keep.iter().chain(call.bases.iter().filter(is_here));
            let live = needed(&store, held.iter().map(|(.., tree)| tree).chain(keep))?;
            if !live.unreadable.is_empty() {
                return Err(Error::damaged(format!(
                    "no space was freed: a snapshot's listing of {} is damaged",
                    some_of(&Vec::from_iter(BTreeSet::from_iter(&live.unreadable)))
                ))
                .hint("`sandkeep snapshot verify` names the snapshots; delete them, then prune"));
            }
            self.trackers.retain(|root| live.objects.contains(&root.listing));
            let done = store.collect(&live.objects)?;
            parcels.map_err(|error| error.context("only this node's own store was pruned"))?;
            Ok(Collected { freed_bytes: done.freed_bytes, stored_bytes: done.stored_bytes })
        })
        .await
    }

    pub async fn unneeded(self: Arc<Self>, link: Link, call: Unneeded) -> Result<Vec<String>> {
        logs::require_one(&self.environment, &link).await?;
        let catalogs = fold_log::<Catalog>(&link, subject::ALL_SNAPSHOT_EVENTS).await?;
        let left = Moves::read(&link, &call.in_transit).await?.left;
        let catalogs = catalogs.iter().filter(|(sandbox, _)| !left.contains(sandbox));
        let snapshots = catalogs.flat_map(|(_, catalog)| catalog.snapshots.values());
        let needed = snapshots.filter_map(|(_, one)| Some(&one.container.as_ref()?.image));
        let needed: HashSet<_> = needed.collect();
        Ok(call.images.into_iter().filter(|image| !needed.contains(image)).collect())
    }

    pub async fn verify(self: Arc<Self>, link: Link, call: Verify) -> Result<Verified> {
        let mut held = self.held(&link, &[]).await?;
        held.retain(|(sandbox, ..)| call.sandbox.is_none_or(|wanted| wanted == *sandbox));
        blocking(move || {
            let store = &*self.store.read();
            let needed = needed(store, held.iter().map(|(.., tree)| tree))?.objects;
            let objects = needed.len() as u64;
            let progress =
                |items| link.report(Progress { doing: Doing::Checking, items, bytes: 0 });
            let bad: HashSet<_> = store.verify(needed, &progress)?.into_iter().collect();
            let mut search = DamageSearch { store, bad: &bad, known: HashMap::new() };
            let suspects = held.iter().filter(|_| !bad.is_empty());
            let damaged = suspects
                .map(|&(sandbox, version, tree)| Damage {
                    sandbox,
                    version,
                    paths: search.dir(&tree),
                })
                .filter(|damage| !damage.paths.is_empty());
            Ok(Verified {
                snapshots: held.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).count() as u64,
                objects,
                damaged_objects: bad.len() as u64,
                damaged: damaged.take(MAX_DAMAGED_SNAPSHOTS).collect(),
                healed_objects: 0,
                lost_images: Vec::new(),
            })
        })
        .await
    }
}

fn needed<'a>(store: &Store, mut trees: impl Iterator<Item = &'a Dir>) -> Result<Reach> {
    let mut found = Reach::default();
    trees.try_for_each(|tree| reach(store, &RelPath::root(), tree, &mut found))?;
    Ok(found)
}

struct DamageSearch<'a> {
    store: &'a Store,
    bad: &'a HashSet<Digest>,
    known: HashMap<Digest, Vec<RelPath>>,
}

impl DamageSearch<'_> {
    /// The first damaged paths, from `dir` down.
    fn dir(&mut self, dir: &Dir) -> Vec<RelPath> {
        if let Some(paths) = self.known.get(&dir.listing) {
            return paths.clone();
        }
        let Ok(entries) = read_dir(self.store, dir) else { return vec![RelPath::root()] };
        let mut paths = Vec::new();
        for entry in entries {
            let here = RelPath::root().join(&entry.name);
            match &entry.node {
                node if node.attributes().is_some_and(|it| self.bad.contains(&it)) => {
                    paths.push(here)
                }
                Node::Dir(child) => {
                    let below = self.dir(child).into_iter();
                    paths.extend(below.map(|p| p.names().fold(here.clone(), |at, n| at.join(n))));
                }
                Node::File(file) => {
                    let is_whole = |all: sandkeep_tree::Chunks| {
                        !all.objects().any(|one| self.bad.contains(&one))
                    };
                    paths.extend((!chunks(self.store, file).is_ok_and(is_whole)).then_some(here));
                }
                _ => {}
            }
            paths.truncate(MAX_DAMAGED_PATHS);
        }
        self.known.insert(dir.listing, paths.clone());
        paths
    }
}
