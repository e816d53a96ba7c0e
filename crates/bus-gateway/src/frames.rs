//! What a client and a gateway say to each other: one MessagePack value in each WebSocket message.

use sandkeep_bus::{Answer, Bytes, Filter, MAX_PAYLOAD, Record, Seq, Subject};
use sandkeep_types::NodeName;
use serde::{Deserialize, Serialize};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

pub const PATH: &str = "/sandkeep/v1/bus";

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub id: u64,
    pub about: Topic,
}

#[derive(Serialize, Deserialize)]
pub enum Topic {
    Request {
        subject: Subject,
        payload: Bytes,
    },
    /// Answered with an optional [`Record`].
    Last(Filter),
    /// Answered with a [`Batch`]. With `waits`, that may take some seconds.
    Events {
        filter: Filter,
        from: Seq,
        waits: bool,
    },
    LogId,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The first message. It names a node that is up.
    Greeting(NodeName),
    To(u64, Answer),
}

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub records: Vec<Record>,
    pub next: Seq,
    /// The log had no more.
    pub is_last: bool,
}

pub fn socket_config() -> WebSocketConfig {
    let most = Some(2 * MAX_PAYLOAD);
    WebSocketConfig::default()
        .max_message_size(most)
        .max_frame_size(most)
        .read_buffer_size(16 << 10)
}
