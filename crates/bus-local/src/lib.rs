//! The embedded transport of the bus: a broker and a redb log in one process, and a Unix socket
//! through which the user's other processes reach them.
//!
//! It must not know Sandkeep's subjects or payloads, nor how the daemon is started or replaced.

mod broker;
mod client;
mod copy;
mod link;
mod local;
mod log;
mod pages;
mod recovery;
mod server;
mod session;
mod socket;
mod tables;
mod wire;

pub use client::{SocketBus, Starter};
pub use local::LocalBus;
pub use recovery::Backup;
pub use server::Server;
