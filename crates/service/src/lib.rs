//! What every service is made of: a router for its requests, an index of its events, and a `main`.
//!
//! It must not know any one service.

mod index;

mod metrics;
mod process;
mod router;

pub use index::{Index, Projection, fold_log, open_database};
pub use metrics::{Counter, Measured, Metric};
pub use process::{Termination, make_private_dir, run_async, standalone, start_logging};
pub use router::{Router, Serving, blocking};

/// How many times to read and decide again when an append finds that someone else came first.
pub const CONFLICT_RETRIES: usize = 100;
