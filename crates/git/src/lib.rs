//! What Sandkeep must know of git's own files, without running git.
//!
//! A sandbox may have written any of them, so every input is taken as hostile. This crate does no
//! I/O, and must not know where the bytes came from or what is done about them.

mod address;
mod config;
mod gitfile;
mod index;
mod parse;
mod risk;

pub use address::Address;
pub use config::{Config, Entry};
pub use gitfile::gitfile_target;
pub use index::{gitlinks, staged_digest};
