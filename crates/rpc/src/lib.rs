//! The protocol on a bus: typed requests and events, for clients and services alike.
//!
//! It must not know what any request does.

mod link;
mod node;

pub use link::{Link, Reporter};
pub use node::{connect_nats, environment, read_config, refuse_newer_state};
