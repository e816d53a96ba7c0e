//! Giving back the space of objects that nothing needs.

use std::collections::{HashMap, HashSet};
use std::fs;

use sandkeep_fault::point;
use sandkeep_types::{Digest, IoContext, Result};

use crate::Store;
use crate::index::{PackId, Place};

/// Smaller packs are merged once there are enough of them, since each start of the store makes one.
const SMALL_PACK: u64 = 4 << 20;
const SMALL_PACKS_TO_MERGE: usize = 16;
/// A pack is rewritten when at least one part in this many is not needed.
const WASTE_RATIO: u64 = 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Collected {
    pub freed_bytes: u64,
    pub stored_bytes: u64,
}

impl Store {
    /// Drops what is not in `live`. The caller keeps every other use of the store out meanwhile.
    ///
    /// Live objects are copied and synced before their old pack goes, so a crash at any point
    /// leaves at worst two copies. Damage met while copying stops it, with the old pack in place.
    pub fn collect(&self, live: &HashSet<Digest>) -> Result<Collected> {
        self.close_pack()?;
        let packs = self.packs()?;
        let mut needed: HashMap<PackId, Vec<(Digest, Place)>> = HashMap::new();
        let mut held: HashMap<PackId, u64> = HashMap::new();
        let index = self.index.read();
        for (digest, place) in index.places().filter(|(digest, _)| live.contains(digest)) {
            needed.entry(place.frame.pack).or_default().push((digest, place));
        }
        for frame in index.frames() {
            *held.entry(frame.pack).or_default() += u64::from(frame.plain_len);
        }
        drop(index);

        let merge =
            packs.iter().filter(|(_, size)| *size < SMALL_PACK).count() >= SMALL_PACKS_TO_MERGE;
        let mut rewrite = Vec::new();
        for (pack, size) in &packs {
            // Wholly dead packs go first: on a full disk they make the room for the copying.
            let Some(objects) = needed.remove(pack) else {
                self.remove(&[*pack])?;
                continue;
            };
            let used: u64 = objects.iter().map(|(_, place)| u64::from(place.len)).sum();
            let held = held.get(pack).copied().unwrap_or(0);
            if held.saturating_sub(used) * WASTE_RATIO > held || (merge && *size < SMALL_PACK) {
                rewrite.push((*pack, objects));
            }
        }
        for group in rewrite.chunks_mut(SMALL_PACKS_TO_MERGE) {
            self.rewrite(group)?;
        }
        self.cache.clear();
        let (before, stored_bytes) =
            (packs.iter().map(|(_, size)| size).sum::<u64>(), self.size()?);
        Ok(Collected { freed_bytes: before.saturating_sub(stored_bytes), stored_bytes })
    }

    fn rewrite(&self, packs: &mut [(PackId, Vec<(Digest, Place)>)]) -> Result<()> {
        let batch = self.batch();
        for (_, objects) in packs.iter_mut() {
            objects.sort_unstable_by_key(|(_, place)| place.order());
            for (digest, place) in objects.iter() {
                if let Some(bytes) = self.read(digest, Some(*place))? {
                    batch.add(place.frame.class, *digest, &bytes)?;
                }
            }
        }
        // This fails if any of those reads met damage.
        batch.commit()?;
        self.remove(&packs.iter().map(|(pack, _)| *pack).collect::<Vec<_>>())
    }

    fn remove(&self, packs: &[PackId]) -> Result<()> {
        self.index.write().forget_frames(|frame| packs.contains(&frame.pack));
        packs.iter().try_for_each(|pack| {
            let remove = || format!("remove {}", self.path(*pack).display());
            point("remove a pack").cannot(remove)?;
            fs::remove_file(self.path(*pack)).cannot(remove)
        })
    }
}
