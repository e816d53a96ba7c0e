//! Whether the store's disk has room for a file, decided before any of it is written.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use sandkeep_store::{Batch, Store};

/// What one scan may still add to the store.
#[derive(Default)]
pub struct Room {
    at_first: OnceLock<u64>,
    /// For the files that are being stored.
    claimed: AtomicU64,
}

/// Room for one file, until it is dropped. The batch counts the file by then.
pub struct Claim<'a>(&'a Room, u64);

impl Room {
    fn unused(&self, store: &Store, batch: &Batch) -> u64 {
        self.at_first.get_or_init(|| store.room()).saturating_sub(batch.size())
    }

    pub fn left(&self, store: &Store, batch: &Batch) -> u64 {
        self.unused(store, batch).saturating_sub(self.claimed.load(SeqCst))
    }

    pub fn claim(&self, store: &Store, batch: &Batch, bytes: u64) -> Option<Claim<'_>> {
        let unused = self.unused(store, batch);
        let add =
            |claimed: u64| claimed.checked_add(bytes).filter(|all| *all <= unused || bytes == 0);
        self.claimed.fetch_update(SeqCst, SeqCst, add).ok().map(|_| Claim(self, bytes))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.claimed.fetch_sub(self.1, SeqCst);
    }
}
