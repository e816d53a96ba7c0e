//! The protocol on a bus: typed requests and events, for clients and services alike.
//!
//! It must not know what any request does.

mod link;
mod node;

pub use link::{Link, Reporter};
pub use node::{adopt_state, connect_nats, environment, read_config};
