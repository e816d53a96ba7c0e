//! How much the store may hold, and which checkpoints must go when it holds more.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use sandkeep_protocol::snapshot::{FindSurplus, Measure, Scrub, Snapshot, Usage};
use sandkeep_protocol::subject;
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::{blocking, fold_log};
use sandkeep_store::Store;
use sandkeep_timeline::{Stored, dispensable};
use sandkeep_tree::{Dir, Reach, reach};
use sandkeep_types::{RelPath, Result, SandboxId, Version};

use crate::Snapshots;
use crate::manifests::Catalog;

/// The default cap, or a quarter of the disk if that is less.
const MAX_SIZE: u64 = 20_000_000_000;

impl Snapshots {
    pub fn measure(&self, _: &Link, _: Measure) -> Result<Usage> {
        self.usage(&self.store.read())
    }

    pub fn usage(&self, store: &Store) -> Result<Usage> {
        let (disk, stored_bytes) = (store.disk(), store.size()?);
        let usual = disk.map_or(MAX_SIZE, |disk| MAX_SIZE.min(disk.size / 4));
        let cap_bytes =
            read_config(&self.environment)?.snapshot.max_size.map_or(usual, |size| size.0);
        let room_bytes =
            disk.map_or(u64::MAX, |disk| (stored_bytes + disk.free).saturating_sub(disk.reserve()));
        Ok(Usage { stored_bytes, cap_bytes, room_bytes })
    }

    pub fn scrub(&self, _: &Link, _: Scrub) -> Result<Option<u64>> {
        self.store.read().scrub().map(|damaged| damaged.map(|count| count as u64))
    }

    /// The newest checkpoints stay for as long as they fit beside all that may not go.
    pub async fn find_surplus(
        self: Arc<Self>,
        link: Link,
        call: FindSurplus,
    ) -> Result<Vec<(SandboxId, Vec<Version>)>> {
        let catalogs = fold_log::<Catalog>(&link, subject::ALL_SNAPSHOT_EVENTS).await?;
        blocking(move || {
            let store = &*self.store.read();
            let (mut tally, mut spare) = (Tally { store, found: Reach::default() }, Vec::new());
            let mut needed = 0;
            for (sandbox, catalog) in &catalogs {
                let all: Vec<_> =
                    catalog.snapshots.values().map(|(_, snapshot)| snapshot).collect();
                let needs = call.needs.iter().find(|needs| needs.sandbox == *sandbox);
                let may_go: HashSet<_> =
                    dispensable(&Vec::from_iter(all.iter().map(|it| stored(it)))).collect();
                let may_go = |version| {
                    may_go.contains(&version)
                        && needs
                            .is_some_and(|it| version < it.keep_from && !it.keep.contains(&version))
                };
                for snapshot in all.into_iter().filter(|it| store.contains(&it.tree.listing)) {
                    match may_go(snapshot.version) {
                        true => spare.push((*sandbox, snapshot)),
                        false => needed += tally.add(snapshot.trees())?,
                    }
                }
            }
            // A tenth is left free, so that this is seldom needed. Where a project alone is past the
            // cap, its history still gets a tenth.
            let Usage { cap_bytes, room_bytes, .. } = self.usage(store)?;
            let within = |limit: u64| (limit - limit / 10).saturating_sub(needed);
            let mut left = Some(within(cap_bytes).max(cap_bytes / 10).min(within(room_bytes)));
            let mut surplus = BTreeMap::<_, Vec<_>>::new();
            spare.sort_by_key(|(_, snapshot)| snapshot.created_at);
            for (sandbox, snapshot) in spare.into_iter().rev() {
                if let Some(bytes) = left {
                    left = bytes.checked_sub(tally.add(snapshot.trees())?);
                }
                if left.is_none() {
                    surplus.entry(sandbox).or_default().push(snapshot.version);
                }
            }
            Ok(surplus.into_iter().collect())
        })
        .await
    }
}

pub fn stored(snapshot: &Snapshot) -> Stored {
    let &Snapshot { version, kind, created_at, run, .. } = snapshot;
    Stored { version, kind, created_at, run }
}

struct Tally<'a> {
    store: &'a Store,
    found: Reach,
}

impl Tally<'_> {
    /// The bytes that `trees` need beyond those that were added before.
    fn add(&mut self, trees: impl Iterator<Item = Dir>) -> Result<u64> {
        let mut counted = std::mem::take(&mut self.found.objects);
        trees
            .into_iter()
            .try_for_each(|tree| reach(self.store, &RelPath::root(), &tree, &mut self.found))?;
        let new = self.found.objects.drain().filter(|digest| counted.insert(*digest));
        let bytes = new.map(|digest| self.store.stored_size_of(&digest)).sum();
        self.found.objects = counted;
        Ok(bytes)
    }
}
