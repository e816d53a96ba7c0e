//! How much the store may grow, and what some objects would add to it.

use std::collections::HashSet;

use parking_lot::Mutex;
use rustix::fs::fstatvfs;
use sandkeep_tree::{Class, Sink};
use sandkeep_types::{Digest, Error, IoContext, Result};

use crate::Store;

/// The disk keeps this much free, or a twentieth of its size if that is less.
const RESERVE: u64 = 1 << 30;
/// A checkpoint may take this much of the reserve, so that small changes are still covered.
const SMALL_CHECKPOINT: u64 = 1 << 20;

/// The filesystem that the store is on, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    pub fn reserve(self) -> u64 {
        RESERVE.min(self.size / 20)
    }
}

/// A sink that stores nothing, and fails once what it would have stored passes a limit.
pub struct Estimate<'a> {
    store: &'a Store,
    limit: u64,
    new: Mutex<(HashSet<Digest>, u64)>,
}

impl Store {
    /// `None` if the filesystem does not say.
    pub fn disk(&self) -> Option<Disk> {
        let about = fstatvfs(&self.dir_file).ok().filter(|about| about.f_blocks > 0)?;
        let [size, free] =
            [about.f_blocks, about.f_bavail].map(|it| it.saturating_mul(about.f_frsize));
        Some(Disk { size, free })
    }

    /// How many bytes a checkpoint may add now.
    pub fn room(&self) -> u64 {
        let room = |disk: Disk| {
            disk.free.saturating_sub(disk.reserve()).max(SMALL_CHECKPOINT.min(disk.free / 4))
        };
        self.disk().map_or(u64::MAX, room)
    }

    pub fn estimate(&self, limit: u64) -> Estimate<'_> {
        Estimate { store: self, limit, new: Mutex::default() }
    }

    /// An object's share of its frame on the disk.
    pub fn stored_size_of(&self, digest: &Digest) -> u64 {
        self.index.read().place(digest).map_or(0, |place| {
            let (packed, plain) = (place.frame.payload_len, place.frame.plain_len.max(1));
            u64::from(place.len) * u64::from(packed) / u64::from(plain) + crate::pack::ROW as u64
        })
    }
}

impl Estimate<'_> {
    pub fn bytes(&self) -> u64 {
        self.new.lock().1
    }

    pub fn is_past_limit(&self) -> bool {
        self.bytes() > self.limit
    }
}

impl Sink for Estimate<'_> {
    fn put(&self, _: Class, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        if !self.store.contains(&digest) && self.new.lock().0.insert(digest) {
            let packed = zstd::bulk::compress(bytes, 1).cannot(|| "compress")?;
            self.new.lock().1 += packed.len() as u64;
        }
        if self.is_past_limit() {
            Err(Error::refused("there is no room for it"))
        } else {
            Ok(digest)
        }
    }
}
