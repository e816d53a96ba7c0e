//! The ways into and out of another process: terminals, a detached run's recorded output, and the
//! socket between a worker and its parent.
//!
//! It must not know the bus, nor what the process does.

mod control;
mod escapes;
mod record;
mod socket;
mod streams;
mod terminal;

pub use control::{WORKER_COMMAND, connect_to_parent, exit_code, spawn_worker};
pub use escapes::Modes;
pub use record::read_page;
pub use sandkeep_execution::{Chunk, Page, Size, Stream};
pub use socket::{connect_in, listen_in};
pub use streams::Console;
pub use terminal::{RawMode, cancellable_stdin, open_terminal, set_size, terminal_size};
