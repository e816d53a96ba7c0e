//! Lets a run use the user's SSH keys, signing key and git logins, which stay outside.
//!
//! The run gets a socket that speaks the SSH agent's protocol. Behind it, each request is checked and put on
//! record before the user's own agent or signing program sees it. This crate must not know the bus or the mounts.

mod agent;
mod git;
mod host_key;
mod hosts;
mod program;
mod server;
mod signing;
mod wire;

pub use agent::UserAgent;
pub use git::{Login, login, needs};
pub use hosts::SshHost;
pub use program::Programs;
pub use server::{KeyServer, KeyUse, Purpose};
pub use signing::{Signer, request_signature};
