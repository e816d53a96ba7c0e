//! Objects named by their BLAKE3 digest, kept in append-only packs of zstd frames.
//!
//! Invariants:
//! - An object is durable once the [`Batch`] that put it has committed.
//! - A read checks the digest, so damaged bytes are never returned.
//! - The packs are the whole truth. The index is made from their frame headers at each start.
//!
//! This crate must not know what the objects mean, nor anything of the bus.

mod batch;
mod gc;
mod index;
mod pack;
mod read;
mod room;
mod scrub;
mod store;

pub use batch::Batch;
pub use gc::CollectedPacks;
pub use room::{Disk, Estimate};
pub use store::Store;
