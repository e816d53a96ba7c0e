//! What a run's write broker records, and how it is asked for a checkpoint.
//!
//! The broker writes the files of a [`Directory`] while the run lasts. At each checkpoint the
//! snapshot service reads the new [`JournalRecord`]s and works out which changes were the run's. The
//! directory is removed once the run is closed.
//!
//! This crate opens no file, and must not know trees, the kernel or the bus.

mod check;
mod control;
mod directory;
mod frame;
mod record;

pub use check::{CopyQuestion, Fingerprint};
pub use control::{BrokerRequest, Reply};
pub use directory::{Directory, HeldFiles};
pub use frame::{read_frame, write_frame};
pub use record::{CallNumber, Content, FileState, JournalRecord, PathState, StintId};
