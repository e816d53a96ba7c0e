//! Finding the chunks of a large file's earlier version in its present one.
//!
//! To look for cuts takes longer than to hash, and only one thread can do it. But where a file was cut
//! depends only on the chunk before the cut and the byte after it. So a cut stands wherever the chunks on both
//! sides of it are found again.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use rayon::prelude::*;
use sandkeep_store::Store;
use sandkeep_tree::{File, chunks};
use sandkeep_types::{Digest, IoContext, Result};

use crate::{FileRange, pool};

/// Below this size there is too little to save.
const WORTH_IT: u64 = 8 << 20;
/// It starts with two and doubles, so that a mismatch wastes no more than was saved.
const MOST_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Earlier {
    /// With their lengths. `None` stands for one that repeats, as a hole's does, or that the store has lost.
    chunks: Vec<Option<(Digest, u64)>>,
    places: HashMap<Digest, usize>,
}

impl Earlier {
    pub fn of(store: &Store, file: Option<File>) -> Self {
        let file = file.filter(|file| file.size >= WORTH_IT && store.contains(&file.content));
        let mut all = file.and_then(|file| chunks(store, &file).ok()).unwrap_or_default().0;
        // That one was cut by the file's end.
        all.pop();
        let sized = |(digest, times): &(Digest, u64)| {
            Some((*digest, store.size_of(digest).filter(|_| *times == 1)?))
        };
        let places = all.iter().enumerate().map(|(place, (digest, _))| (*digest, place)).collect();
        Self { chunks: all.iter().map(sized).collect(), places }
    }

    /// Those that followed `last`, as far as the `size` bytes of `file` have them from `offset` on.
    pub fn after(
        &self,
        last: Digest,
        (file, size): (BorrowedFd, u64),
        mut offset: u64,
        on_read: &(dyn Fn(u64) -> io::Result<()> + Sync),
    ) -> Result<Vec<(Digest, u64)>> {
        let Some(place) = self.places.get(&last) else { return Ok(Vec::new()) };
        let mut candidates = self.chunks[place + 1..]
            .iter()
            .map_while(|chunk| *chunk)
            .map_while(|(digest, length)| {
                offset += length;
                (offset <= size).then_some((digest, offset - length, length))
            })
            .fuse();
        let is_there = |buffer: &mut Vec<u8>, &(digest, offset, length): &(Digest, u64, u64)| {
            buffer.resize(buffer.len().max(length as usize), 0);
            let bytes = &mut buffer[..length as usize];
            match FileRange::new(file, offset, length).reporting(on_read).read_exact(bytes) {
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
                read => read.map(|()| Digest::of(bytes) == digest).cannot(|| "read"),
            }
        };
        let mut found = Vec::new();
        loop {
            let wanted = found.len().clamp(2, MOST_AT_ONCE);
            let some = Vec::from_iter(candidates.by_ref().take(wanted));
            let are_there: Vec<_> =
                pool::shared(|| some.par_iter().map_init(Vec::new, is_there).collect())?;
            let count = are_there.into_iter().take_while(|is_there| *is_there).count();
            found.extend(some[..count].iter().map(|(digest, _, length)| (*digest, *length)));
            if count < wanted {
                // Nothing vouches for the cut after that one.
                found.pop();
                return Ok(found);
            }
        }
    }
}
