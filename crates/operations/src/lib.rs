//! What a user can do, as typed functions with serialisable results.
//!
//! A front end parses, calls these and prints. Every rule that two front ends would need is here.
//! This crate must not know the command line. It tells an [`Observer`] how long work is going, and
//! prints nothing of its own.

pub mod acp;
pub mod agent;
pub mod agents;
mod archive;
pub mod audit;
pub mod backup;
mod bounds;
pub mod caller;
pub mod changes;
pub mod container;
pub mod conversation;
pub mod copy;
pub mod daemon;
pub mod doctor;
pub mod git_signer;
pub mod hosted;
pub mod launch;
pub mod login;
pub mod nodes;
pub mod on_node;
pub mod paths;
pub mod plan;
pub mod policy;
mod ports;
pub mod presets;
pub mod project;
mod remote;
pub mod restore;
pub mod rewind;
pub mod runs;
pub mod sandboxes;
pub mod signals;
pub mod snapshots;
pub mod status;
pub mod steps;
pub mod trust;
pub mod untrusted;
pub mod user_hook;
pub mod users;
pub mod worker;

use sandkeep_client::Client;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_supervisor::{Report, RunObserver};
use sandkeep_types::{Error, HostPath, IoContext, Result};

use crate::launch::RunRequest;

/// Whoever tells the user how an operation is going.
pub trait Observer: RunObserver {
    /// A run that this process supervised has ended.
    fn ended(&self, _: &RunRequest, _: &Report) {}

    /// Part of the work has failed, and the rest goes on.
    fn failed(&self, _: &Error) {}

    /// The next part of an agent's answer.
    fn answered(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

/// For a front end that has no place for notes.
pub struct Silent;

impl RunObserver for Silent {
    fn note(&self, _: &str) {}
}

impl Observer for Silent {}

/// What an operation starts from.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    /// It calls the node that is meant.
    pub client: &'a Client,
    /// Where relative paths start on a node that lacks the caller's directory.
    pub workspace: Option<&'a HostPath>,
    pub observer: &'a dyn Observer,
}

impl<'a> Session<'a> {
    pub fn silent(client: &'a Client, sandbox: &'a Sandbox) -> Self {
        Self { client, workspace: Some(&sandbox.workspace), observer: &Silent }
    }
}

/// The connection has a thread of its own, since `work` may block this one for as long as it likes.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.cannot(|| "start a thread")?;
    let status = runtime.block_on(work);
    // Work on other threads may go on to the last, and a timer panics once its runtime is shut down.
    std::mem::forget(runtime);
    status
}

pub use self::archive::volume;
