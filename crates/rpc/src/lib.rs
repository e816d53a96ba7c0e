//! The protocol on a bus: typed requests and events, for clients and services alike.
//!
//! It must not know what any request does.

mod link;
mod log_mark;
mod node;
mod reading;

pub use link::{Link, Reporter};
pub use log_mark::{Finding, LogMark};
pub use node::{adopt_state, connect_nats, environment, read_config};
