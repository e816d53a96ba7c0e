//! A workspace as a Merkle tree: its nodes, their encoding, and how two trees differ.
//!
//! Objects come from a [`ObjectSource`] and go to a [`Sink`]. This crate must not know where they are
//! kept, nor touch a file.

mod codec;
mod content;
mod diff;
mod editor;
mod listing;
mod node;
mod objects;
mod roots;
mod survey;
mod walk;

pub use codec::write_dir;
pub use content::{
    Chunks, Sparse, chunks, read_file, read_part, write_changed, write_file, write_sparse,
};
pub use diff::{PathSet, TreeChange, align, changes, diff};
pub use editor::{Editor, FoundEntry};
pub use listing::{Amendments, amend_pages, read_dir};
pub use node::{Dir, Entry, File, Holds, MAX_DEPTH, Metadata, Mtime, Node, Skip, find};
pub use objects::{Class, Discard, Draft, ObjectSource, Sink};
pub use roots::{align_known, roots, roots_beneath, with_roots, without_roots};
pub use survey::Survey;
pub use walk::{Reach, lookup, reach, set, walk, without_attributes};
