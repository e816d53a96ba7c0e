//! The content of the files that a write-back has made, so that the next scan need not read them.

use std::collections::HashMap;

use rustix::fs::Stat;
use sandkeep_tree::Mtime;
use sandkeep_types::Digest;

use crate::fsutil::{ctime, is_settled, tick_past};

/// Fewer are read in less time than a tick of the clock takes.
const WORTH_A_TICK: usize = 200;

/// By device and inode, with the ctime and size that each had when it was complete.
#[derive(Debug, Default)]
pub struct Written(HashMap<(u64, u64), (Mtime, i64, Digest)>);

impl Written {
    pub(super) fn add(&mut self, stat: &Stat, content: Digest) {
        self.0.insert((stat.st_dev, stat.st_ino), (ctime(stat), stat.st_size, content));
    }

    /// Keeps only those in which any later write shows. Call it before they get their names.
    pub(super) fn settled(mut self) -> Self {
        let newest = self.0.values().map(|(ctime, ..)| *ctime).max();
        let Some(newest) = newest.filter(|_| self.0.len() >= WORTH_A_TICK) else {
            return Self::default();
        };
        let now = tick_past(newest);
        self.0.retain(|_, (ctime, ..)| is_settled(*ctime, now));
        self
    }

    pub(crate) fn content_of(&self, stat: &Stat) -> Option<Digest> {
        let (changed, size, content) = *self.0.get(&(stat.st_dev, stat.st_ino))?;
        ((changed, size) == (ctime(stat), stat.st_size)).then_some(content)
    }
}
