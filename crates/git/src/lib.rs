//! What Sandkeep must know of git's own files, without running git.
//!
//! A sandbox may have written any of them, so every input is taken as hostile. This crate does no
//! I/O, and must not know where the bytes came from or what is done about them.

mod address;
mod compare;
mod config;
mod config_merge;
mod delta;
mod files;
mod gitfile;
mod history;
mod index;
mod object;
mod parse;
mod refs;
mod reftable;
mod risk;
mod stash;

pub use address::RemoteAddress;
pub use compare::{Commit, Commits, RefChange, RefTarget, RepositoryDifference, compare};
pub use config::{Entry, GitConfig};
pub use config_merge::merge_configs;
pub use files::Files;
pub use gitfile::gitfile_target;
pub use index::{IndexedFile, Staged, gitlinks, indexed_files, merge_indexes, staged_digest};
pub use object::ObjectId;
pub use refs::{Ref, RefEdit, Refs, STASH, Updates, Value, encode_packed, parse_packed};
pub use stash::{STASH_LOG, merge_stashes};
