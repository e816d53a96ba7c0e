//! What crosses the socket.
//!
//! The server speaks first: `MAGIC`, the wire version and the greeting's length as big-endian
//! `u32`s, and the greeting. That much never changes, so that any client can tell which daemon it
//! has met. Then come frames both ways: a big-endian `u32` length, and MessagePack with named
//! fields. The client numbers its calls, and the server the requests that it delivers.

use std::io;

use sandkeep_bus::{Answer, Bytes, Expect, Filter, Record, Seq, Subject};
use sandkeep_types::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot};

use crate::pages::{Page, Query};

pub(crate) const VERSION: u32 = 1;
pub(crate) const MAX_GREETING: usize = 4096;
const MAGIC: &[u8; 8] = b"sandkeep";
/// Above the largest page: a nearly full one, then an event of the largest size.
const MAX_FRAME: usize = 2 << 20;
/// As many as surely fit in a frame.
pub(crate) const MAX_DELETES: usize = 200_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToServer {
    Call { id: u64, call: Call },
    Cancel { id: u64 },
    Answer { delivery: u64, answer: Answer },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    Request { subject: Subject, payload: Bytes },
    Serve { filter: Filter, group: String },
    Append { subject: Subject, payload: Bytes, expect: Expect },
    Last { filter: Filter },
    Page { query: Query },
    Delete { seqs: Vec<Seq> },
    LogId,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ToClient {
    Progress {
        id: u64,
        report: Bytes,
    },
    /// Ends a call. After that of a `Serve` the deliveries come, until it is cancelled.
    Done {
        id: u64,
        outcome: Result<Returned>,
    },
    Deliver {
        id: u64,
        delivery: u64,
        subject: Subject,
        payload: Bytes,
    },
    /// The last frame of a server that closes in good order. It never began a call that has no
    /// `Done` by now, so that call may be sent to its successor.
    Closed,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Returned {
    Nothing,
    Reply(Bytes),
    Seq(Seq),
    Last(Option<Record>),
    Page(Page),
    LogId(String),
}

#[derive(Clone, Default)]
pub(crate) struct Hello {
    pub version: u32,
    pub greeting: Bytes,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let length = self.greeting.len() as u32;
        [&MAGIC[..], &self.version.to_be_bytes(), &length.to_be_bytes(), &self.greeting].concat()
    }

    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut magic = [0; MAGIC.len()];
        from.read_exact(&mut magic).await?;
        if magic != *MAGIC {
            return Err(invalid("what listens there is not a Sandkeep daemon"));
        }
        let version = from.read_u32().await?;
        Ok(Self { version, greeting: read_sized(from, MAX_GREETING).await?.into() })
    }
}

/// The error of a call that `daemon` may have begun.
pub(crate) fn unanswered(daemon: &str) -> Error {
    Error::unavailable(format!("{daemon} went away before it answered"))
        .hint("what was asked may or may not have been done: check, then try again")
}

/// Not safe to cancel.
pub(crate) async fn read_frame<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    rmp_serde::from_slice(&read_sized(from, MAX_FRAME).await?).map_err(invalid)
}

async fn read_sized(from: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = from.read_u32().await? as usize;
    if length > limit {
        return Err(invalid(format!("a frame of {length} bytes is above the limit of {limit}")));
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn encode(frame: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    rmp_serde::encode::write_named(&mut bytes, frame).map_err(invalid)?;
    let length = u32::try_from(bytes.len() - 4).map_err(invalid)?;
    bytes[..4].copy_from_slice(&length.to_be_bytes());
    Ok(bytes)
}

fn invalid(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// Frames on their way out. One future writes them all, so a cancelled sender never leaves half a
/// frame on the socket.
pub(crate) struct Outbox<T>(mpsc::UnboundedSender<(T, oneshot::Sender<()>)>);

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Serialize + Send> Outbox<T> {
    /// The future does the writing, until a write fails or every clone of the outbox is gone.
    pub fn new(mut socket: OwnedWriteHalf) -> (Self, impl Future<Output = io::Result<()>> + Send) {
        let (frames, mut queue) = mpsc::unbounded_channel::<(T, oneshot::Sender<()>)>();
        let writer = async move {
            while let Some((frame, written)) = queue.recv().await {
                let bytes = encode(&frame)?;
                socket.write_all(&bytes).await?;
                let _ = written.send(());
            }
            Ok(())
        };
        (Self(frames), writer)
    }

    /// Waits until `frame` is written. `false` means that the peer cannot have got all of it.
    pub async fn send(&self, frame: T) -> bool {
        let (written, done) = oneshot::channel();
        self.0.send((frame, written)).is_ok() && done.await.is_ok()
    }

    pub fn is_open(&self) -> bool {
        !self.0.is_closed()
    }

    pub fn post(&self, frame: T) {
        let _ = self.0.send((frame, oneshot::channel().0));
    }
}
