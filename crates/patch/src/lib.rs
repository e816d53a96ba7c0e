//! Compares and merges file contents the way git does, without git.
//!
//! It is pure. It must not know where contents come from: no files, snapshots or repositories.

mod binary;
mod lines;
mod merge;
mod patch;
mod unified;

pub use lines::line_counts;
pub use merge::merge;
pub use patch::{Kind, PatchSide, write_patch};
