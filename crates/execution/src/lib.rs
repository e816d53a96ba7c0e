//! What a confined command is given, what it prints and how it ends, as plain data.
//!
//! Backends carry these out, and the protocol carries them between processes. This crate must not
//! know any operating system's calls.

mod outcome;
mod output;
mod plan;
mod process;

pub use outcome::{End, Outcome};
pub use output::{Chunk, Page, Size, Stream};
pub use plan::{
    ConfinementPlan, Fallback, Limits, Mount, MountAccess, MountGuard, MountGuardKind, MountKind,
    PlanAdditions, ShownStat,
};
pub use process::{Marks, ProcessId};
