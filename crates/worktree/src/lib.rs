//! A real directory and its tree: capturing one as the other, and writing a tree back.
//!
//! Everything is opened beneath a directory descriptor and no link is followed, because whatever
//! runs in the sandbox may swap any path at any moment. This crate must not know of snapshots,
//! runs or the bus.

mod aside;
mod cache;
mod fsutil;
mod in_use;
mod pool;
mod range;
mod room;
mod scan;
mod tracker;
mod watcher;
mod write;

pub use aside::{remove_if_empty, rename_aside};
pub use in_use::refuse_files_in_use;
pub use range::FileRange;
pub use scan::{ScanRules, Totals};
pub use tracker::{Captured, CapturedRoot, Depth, Tracker, capture_whole, make_root};
pub use write::{How, Times, WriteFailure, Written, is_staging_name, write_back};

/// Hears how many files and bytes have been handled so far. It is called often, from any thread.
pub type WorkProgress<'a> = &'a (dyn Fn(Totals) + Sync);
