//! Running a command of `sandkeep` on another node.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use sandkeep_protocol::Call;
use sandkeep_protocol::node::{Feed, Listen, Output, Signal, Spawn};
use sandkeep_types::{ErrandId, ErrorKind, HostPath, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Client;

const PART: usize = 256 << 10;
/// For a bus that is electing a leader.
const PATIENCE: Duration = Duration::from_secs(15);
/// While the reader of our output is slow, nothing else tells the node that we are alive.
const STILL_HERE: Duration = Duration::from_secs(4);
const SIGPIPE: u8 = 13;

impl Client {
    /// Runs `sandkeep ARGUMENTS` on this client's node, with that node's environment and no
    /// terminal, and returns its exit status. It ends soon after the future is dropped.
    pub async fn run_on_node(
        &self,
        arguments: Vec<OsString>,
        directories: Vec<HostPath>,
        mut signals: impl Stream<Item = i32> + Unpin,
        (mut stdin, mut stdout, mut stderr): (
            impl AsyncRead + Unpin,
            impl AsyncWrite + Unpin,
            impl AsyncWrite + Unpin,
        ),
    ) -> Result<u8> {
        let errand = ErrandId::random()?;
        let arguments = arguments.into_iter().map(|word| word.into_vec().into()).collect();
        self.call(Spawn { errand, arguments, directories }).await?;
        let feeding = async {
            for part in 0.. {
                let mut bytes = Vec::with_capacity(PART);
                let _ = stdin.read_buf(&mut bytes).await;
                if self.insist(Feed { errand, part, bytes: bytes.into() }).await.is_err() {
                    break;
                }
            }
        };
        let signalling = async {
            loop {
                let next = async {
                    match signals.next().await {
                        Some(signal) => signal,
                        None => std::future::pending().await,
                    }
                };
                let signal = tokio::time::timeout(STILL_HERE, next).await.unwrap_or(0);
                let _ = self.call(Signal { errand, signal }).await;
            }
        };
        let listening = async {
            let mut part = 0;
            loop {
                let output: Output = self.insist(Listen { errand, part }).await?;
                let _ = pass(&output.stderr, &mut stderr).await;
                if pass(&output.stdout, &mut stdout).await.is_err() {
                    let _ = self
                        .call(Signal { errand, signal: rustix::process::Signal::TERM.as_raw() })
                        .await;
                    return Ok(128 + SIGPIPE);
                }
                if let Some(code) = output.exit_code {
                    return Ok(code);
                }
                part += 1;
            }
        };
        tokio::select! {
            code = listening => code,
            ((), never) = async { tokio::join!(feeding, signalling) } => never,
        }
    }

    /// For a request that is safe to repeat.
    async fn insist<C: Call + Clone>(&self, request: C) -> Result<C::Reply> {
        let mut failing = None;
        loop {
            match self.call(request.clone()).await {
                Err(error)
                    if error.kind == ErrorKind::Unavailable
                        && failing.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                reply => return reply,
            }
        }
    }
}

async fn pass(bytes: &[u8], to: &mut (impl AsyncWrite + Unpin)) -> std::io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
