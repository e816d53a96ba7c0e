//! What a sandbox's snapshots mean: whose each write was, steps, what an undo reverts, how trees
//! merge, and what retention keeps.
//!
//! Everything here is a function of its arguments. This crate must not know files, clocks, the bus
//! or an async runtime.

mod action;
mod claims;
mod database;
mod fold;
mod git_directory;
mod history;
mod linked;
mod merge;
mod other_checkouts;
mod piece;
mod repository;
mod retention;
mod span;
#[cfg(test)]
mod testing;

pub use action::{Action, PastRestore, Rewind};
pub use claims::{CallSpan, Run, Scope, StepId, Stretch};
pub use database::{database_files, is_database_directory};
pub use fold::{Extent, Interval, extents, fold};
pub use history::{
    History, HistoryStep, PieceRange, RecordedPiece, Selection, StandingPiece, UndoCandidate,
    Undone,
};
pub use linked::Linked;
pub use merge::{MergeNotes, MergeRules, Style, merge, merge_marked};
pub use other_checkouts::with_other_checkouts;
pub use piece::{Mark, Piece, combine};
pub use repository::{git_dir_of, is_index_refresh, without_new_locks};
pub use retention::{Retention, SnapshotKind, Stored, dispensable};
pub use span::Span;
