//! What a sandbox's snapshots mean: steps, what an undo reverts, how trees merge, and what
//! retention keeps.
//!
//! Everything here is a function of its arguments. This crate must not know files, clocks, the bus
//! or an async runtime.

mod action;
mod claims;
mod history;
mod merge;
mod repository;
mod retention;
mod span;
#[cfg(test)]
mod testing;

pub use action::{Action, Restore};
pub use claims::{Call, Run, Scope, StepId, Stretch};
pub use history::{Candidate, History, Selection, Step, Undone};
pub use merge::{MergeNotes, MergeRules, Style, merge};
pub use repository::{git_dir_of, is_index_refresh};
pub use retention::{Retention, SnapshotKind, Stored};
pub use span::Span;
