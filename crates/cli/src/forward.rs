//! A command that needs the files or the engine of another node is run there.

use std::ffi::OsString;
use std::path::Path;

use futures_util::stream;
use rustix::process::{Signal, getpgrp, set_parent_process_death_signal};
use rustix::termios::tcgetpgrp;
use sandkeep_client::protocol::runtime::NewWorkspace;
use sandkeep_client::{Client, new_workspace};
use sandkeep_config::FORWARDED;
use sandkeep_types::{Error, HostPath, IoContext, Result};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use crate::context::{Context, cwd};

/// On the node's side.
pub fn end_with_the_node() {
    if std::env::var_os(FORWARDED).is_some() {
        let _ = set_parent_process_death_signal(Some(Signal::TERM));
    }
}

impl Context {
    /// Returns the exit status, unless the command is to be carried out here.
    pub async fn forward(&mut self, takes_input: bool) -> Result<Option<u8>> {
        self.forward_with(Vec::new(), takes_input).await
    }

    /// The same, with `options` added to the command.
    pub async fn forward_with(
        &mut self,
        options: Vec<OsString>,
        takes_input: bool,
    ) -> Result<Option<u8>> {
        if self.client.environment().nats_url.is_none() {
            return Ok(None);
        }
        let mut workspace = None;
        if let Some(name) = self.name.clone() {
            workspace = Some(self.named(name).await?.workspace);
        }
        match self.client.is_remote() {
            true => to(&self.client, options, workspace, takes_input).await.map(Some),
            false => Ok(None),
        }
    }
}

/// This very command, with `more` options. It starts in `workspace` if the node
/// lacks the current directory.
pub async fn to(
    client: &Client,
    more: Vec<OsString>,
    workspace: Option<HostPath>,
    takes_input: bool,
) -> Result<u8> {
    let listen = |kind: Signal| {
        let mut arrivals =
            signal(SignalKind::from_raw(kind.as_raw())).cannot(|| "listen for signals")?;
        Ok(stream::poll_fn(move |context| {
            arrivals.poll_recv(context).map(|one| one.map(|()| kind.as_raw()))
        }))
    };
    let signals = [Signal::INT, Signal::TERM, Signal::HUP].into_iter().map(listen);
    let signals = stream::select_all(signals.collect::<Result<Vec<_>>>()?);
    let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
    // After a run's command they would be that command's.
    let at = arguments.iter().position(|word| word == "--detach").unwrap_or(arguments.len());
    arguments.splice(at..at, more);
    let directories = cwd().and_then(HostPath::new).into_iter().chain(workspace).collect();
    // To read its terminal would stop a job in the background.
    let is_behind = tcgetpgrp(std::io::stdin()).is_ok_and(|group| group != getpgrp());
    let stdin = tokio::io::stdin().take(if takes_input && !is_behind { u64::MAX } else { 0 });
    let streams = (stdin, tokio::io::stdout(), tokio::io::stderr());
    client.run_on_node(arguments, directories, signals, streams).await
}

/// A workspace that the user has named for `client`'s node.
pub fn workspace_on(client: &Client, path: &Path) -> Result<NewWorkspace> {
    if client.is_remote() && path.is_relative() {
        return Err(Error::usage(format!("that workspace would be on the node {}", client.node()))
            .hint("give its whole path there"));
    }
    new_workspace(path)
}
