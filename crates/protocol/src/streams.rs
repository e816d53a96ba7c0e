//! Byte streams between a client and something on another node: a worker, or a published port.
//!
//! Each request here may be sent again. Parts count from 0, so that a repeat is recognised.

use sandkeep_execution::Size;
use sandkeep_types::{RunId, SandboxId, StreamId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{calls, messages};

/// The most bytes that one message carries.
pub const MAX_PART: usize = 512 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Peer {
    /// A new worker. With `terminal`, that is its stdin and stdout.
    Worker {
        terminal: Option<Terminal>,
        /// Its caller's token is read-only.
        reads_only: bool,
    },
    /// A connection to [`crate::users::PORTS_SOCKET`].
    Hosted { sandbox: SandboxId },
    /// A connection to a port that a live run has published.
    Port { run: RunId, port: u16 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdin,
    Stdout,
    Stderr,
    /// The socket over which a worker gets its task and gives its result.
    Control,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// A stream is closed if its client is silent for 20 seconds.
    StillHere,
    /// The client's shell is about to stop it, so it may be silent for a day.
    Suspended,
    Signal(i32),
    Resize(Size),
    /// Closing a stream ends its worker.
    Close,
}

messages! {
    #[derive(Copy)]
    Terminal { size: Size, is_stderr_too: bool }

    OpenStream { stream: StreamId, peer: Peer }
    /// Bytes for the peer's stdin or control socket. An empty write closes it.
    WriteStream { stream: StreamId, channel: Channel, part: u64, bytes: ByteBuf }
    /// Waits up to a second for output.
    ReadStream {
        stream: StreamId,
        part: u64,
        /// Nobody takes the peer's stdout any more, so its next write there is to fail.
        close_stdout: bool,
    }
    #[derive(Default)]
    StreamOutput {
        chunk: Option<(Channel, ByteBuf)>,
        /// With the last part: a worker's exit status, or 0 for a connection.
        exit_code: Option<u8>,
    }
    NotifyStream { stream: StreamId, notice: Notice }
}

calls! { Runtime:
    OpenStream = "open_stream" -> ();
    WriteStream = "write_stream" -> ();
    ReadStream = "read_stream" -> StreamOutput;
    NotifyStream = "notify_stream" -> ();
}
