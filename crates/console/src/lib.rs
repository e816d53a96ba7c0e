//! The terminal and the recorded output of a detached run.
//!
//! It must not know the bus, nor what the run is.

mod escapes;
mod record;
mod streams;

pub use escapes::Modes;
pub use record::{Chunk, Page, Stream, read_page};
pub use streams::{Console, Size};
