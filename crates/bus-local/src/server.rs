use std::path::Path;
use std::sync::Arc;

use sandkeep_bus::Bytes;
use sandkeep_types::{Error, Result};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::pages::Backoff;
use crate::socket::{self, SocketFile};
use crate::wire::{self, Hello};
use crate::{LocalBus, session};

/// Offers a [`LocalBus`] to this user's other processes. Dropping it closes it, without waiting.
pub struct Server {
    bus: LocalBus,
    listening: Option<(SocketFile, JoinHandle<()>)>,
    clients: watch::Receiver<usize>,
    closing: watch::Sender<bool>,
}

/// Counts one client for as long as it lives.
struct Counted(watch::Sender<usize>);

impl Server {
    /// Listens on `socket`, in a directory that it makes private. It must be called in a runtime.
    ///
    /// A socket that a dead server left is replaced, and a live one is a `Conflict`. Every client
    /// gets `greeting`, whatever its wire version.
    pub fn bind(bus: LocalBus, socket: &Path, greeting: Bytes) -> Result<Self> {
        if greeting.len() > wire::MAX_GREETING {
            return Err(Error::usage(format!(
                "a greeting has at most {} bytes",
                wire::MAX_GREETING
            )));
        }
        let (listener, file) = socket::listen(socket)?;
        let hello = Hello { version: wire::VERSION, greeting }.encode().into();
        let (count, clients) = watch::channel(0);
        let (closing, closed) = watch::channel(false);
        let acceptor = tokio::spawn(accept(listener, bus.clone(), hello, count, closed));
        Ok(Self { bus, listening: Some((file, acceptor)), clients, closing })
    }

    /// How many clients are connected.
    pub fn clients(&self) -> watch::Receiver<usize> {
        self.clients.clone()
    }

    /// Removes the socket. Connected clients are still served, and from now on their number only
    /// falls. One that was not counted yet has sent nothing, and finds that nobody listens.
    pub async fn stop_accepting(&mut self) {
        if let Some((file, acceptor)) = self.listening.take() {
            drop(file);
            acceptor.abort();
            let _ = acceptor.await;
        }
    }

    /// Disconnects every client, after sending the replies that are ready and finishing the writes
    /// that have begun. Requests that are still being worked on fail as `Unavailable`.
    ///
    /// Unless the caller keeps a clone of the bus, the log can then be opened again.
    pub async fn close(mut self) {
        self.stop_accepting().await;
        self.closing.send_replace(true);
        let _ = self.clients.wait_for(|count| *count == 0).await;
        self.bus.settle().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((file, acceptor)) = self.listening.take() {
            drop(file);
            acceptor.abort();
        }
    }
}

impl Counted {
    fn new(count: &watch::Sender<usize>) -> Self {
        count.send_modify(|count| *count += 1);
        Self(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

async fn accept(
    listener: UnixListener,
    bus: LocalBus,
    hello: Arc<[u8]>,
    count: watch::Sender<usize>,
    closing: watch::Receiver<bool>,
) {
    let mut backoff = Backoff::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) if socket::is_same_user(&stream) => {
                backoff = Backoff::new();
                let counted = Counted::new(&count);
                let session = session::run(stream, bus.clone(), hello.clone(), closing.clone());
                tokio::spawn(async move {
                    if let Err(error) = session.await {
                        tracing::debug!(%error, "a client's connection ended");
                    }
                    drop(counted);
                });
            }
            Ok(_) => tracing::warn!("refused a connection from another user"),
            // Most likely out of descriptors, which passes when a client leaves.
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                backoff.pause().await;
            }
        }
    }
}
