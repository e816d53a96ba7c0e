//! Giving back the space of objects that nothing needs.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::FileExt;

use sandkeep_fault::point;
use sandkeep_types::{Digest, IoContext, Result};

use crate::index::{Index, PackId, Place};
use crate::{Store, pack};

/// Smaller packs are merged once there are enough of them, since each start of the store makes one.
const SMALL_PACK: u64 = 4 << 20;
const SMALL_PACKS_TO_MERGE: usize = 16;
/// A pack is rewritten when at least one part in this many is not needed.
const WASTE_RATIO: u64 = 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct CollectedPacks {
    pub freed_bytes: u64,
    pub stored_bytes: u64,
}

impl Store {
    /// Drops what is not in `live`. The caller keeps every other use of the store out meanwhile.
    ///
    /// Live objects are copied and synced before their old pack goes, so a crash at any point
    /// leaves at worst two copies. Damage met while copying stops it, with the old pack in place.
    pub fn collect(&self, live: &HashSet<Digest>) -> Result<CollectedPacks> {
        self.close_pack()?;
        let packs = self.packs()?;
        // The index has only an object's newest copy. If that was lost, an older one may be all.
        if !live.iter().all(|digest| self.contains(digest)) {
            self.reload(packs.iter().map(|(pack, _)| *pack))?;
        }
        let mut needed: HashMap<PackId, Vec<(Digest, Place)>> = HashMap::new();
        let mut held: HashMap<PackId, u64> = HashMap::new();
        let index = self.index.read();
        for (digest, place) in index.places().filter(|(digest, _)| live.contains(digest)) {
            needed.entry(place.frame.pack).or_default().push((digest, place));
        }
        let end = |place: &Place| place.frame.payload_at + u64::from(place.frame.payload_len);
        let ends: HashMap<_, _> = needed
            .iter()
            .filter_map(|(pack, all)| Some((*pack, all.iter().map(|(_, place)| end(place)).max()?)))
            .collect();
        for frame in index.frames().iter().filter(|it| ends.get(&it.pack) > Some(&it.payload_at)) {
            *held.entry(frame.pack).or_default() += u64::from(frame.plain_len);
        }
        drop(index);

        let merge =
            packs.iter().filter(|(_, size)| *size < SMALL_PACK).count() >= SMALL_PACKS_TO_MERGE;
        let mut rewrite = Vec::new();
        for (pack, size) in &packs {
            // Dead packs and dead ends go first: on a full disk they make the room for the copying.
            let Some((objects, end)) = needed.remove(pack).zip(ends.get(pack)) else {
                self.remove(&[*pack])?;
                continue;
            };
            if *size > end + pack::seal().len() as u64 {
                self.shorten(*pack, *end)?;
            }
            let used: u64 = objects.iter().map(|(_, place)| u64::from(place.len)).sum();
            let held = held.get(pack).copied().unwrap_or(0);
            if held.saturating_sub(used) * WASTE_RATIO > held || (merge && *size < SMALL_PACK) {
                rewrite.push((*pack, objects));
            }
        }
        for group in rewrite.chunks_mut(SMALL_PACKS_TO_MERGE) {
            if let Err(error) = self.rewrite(group) {
                let _ = self.reload(group.iter().map(|(pack, _)| *pack));
                return Err(error);
            }
        }
        self.cache.clear();
        let (before, stored_bytes) =
            (packs.iter().map(|(_, size)| size).sum::<u64>(), self.size()?);
        Ok(CollectedPacks { freed_bytes: before.saturating_sub(stored_bytes), stored_bytes })
    }

    fn reload(&self, mut packs: impl Iterator<Item = PackId>) -> Result<()> {
        // If this fails, the copies that it loses must be gone before the others are looked for.
        let _ = self.close_pack();
        packs.try_for_each(|pack| {
            self.load(pack, Index::add_missing).and_then(|()| self.examine(pack))
        })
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

    fn shorten(&self, pack: PackId, end: u64) -> Result<()> {
        self.index.write().forget_frames(|frame| frame.pack == pack && frame.payload_at >= end);
        let shorten = || {
            point("shorten a pack")?;
            let file = fs::File::options().write(true).open(self.path(pack))?;
            file.set_len(end)?;
            // Without its seal a frame is only slower to load.
            let _ = file.write_all_at(&pack::seal(), end);
            std::io::Result::Ok(())
        };
        shorten().cannot(|| format!("shorten {}", self.path(pack).display()))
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
