//! What a sandbox's snapshots mean: steps, what an undo reverts, how trees merge, which paths the
//! host would run, and what retention keeps.
//!
//! Everything here is a function of its arguments. This crate must not know files, clocks, the bus
//! or an async runtime.

mod history;
mod merge;
mod protect;
mod repository;
mod retention;
mod span;
#[cfg(test)]
mod testing;

pub use history::{Action, Candidate, History, Restore, Reversal, Run, Selection, Step, Undone};
pub use merge::{MergeNotes, MergeRules, Style, merge};
pub use protect::{Guard, GuardKind, Protection, Replacement};
pub use repository::{git_dir_of, is_index_refresh};
pub use retention::{Retention, SnapshotKind, Stored};
pub use span::Span;
