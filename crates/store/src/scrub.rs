//! Reading the store back one pack at a time, so that damage is found while it can still be healed.

use std::fs;
use std::time::Duration;

use sandkeep_types::{IoContext, Result};

use crate::Store;
use crate::index::PackId;

/// From the end of one pass over the packs to the start of the next.
const BETWEEN_PASSES: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// It has the number of the pack that was read last, or nothing once a pass has ended.
const CURSOR: &str = "scrubbed";

impl Store {
    /// Reads the next pack, if one is due. Returns how many of its objects are damaged.
    pub fn scrub(&self) -> Result<Option<usize>> {
        let cursor = self.dir.join(CURSOR);
        let last = fs::read_to_string(&cursor).ok().and_then(|text| text.parse().ok()).map(PackId);
        let age = cursor.metadata().ok().and_then(|about| about.modified().ok()?.elapsed().ok());
        if last.is_none() && age.is_some_and(|age| age < BETWEEN_PASSES) {
            return Ok(None);
        }
        let next = self.packs()?.into_iter().map(|(pack, _)| pack).find(|pack| Some(*pack) > last);
        let index = self.index.read();
        let held = index.places().filter(|(_, place)| Some(place.frame.pack) == next);
        let held: Vec<_> = held.map(|(digest, _)| digest).collect();
        drop(index);
        let damaged = self.check(held, &|_| ())?.len();
        let text = next.map(|pack| pack.0.to_string()).unwrap_or_default();
        fs::write(&cursor, text).cannot(|| format!("write {}", cursor.display()))?;
        Ok(next.map(|_| damaged))
    }
}
