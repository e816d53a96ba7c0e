//! A command's recorded output, and the size of its terminal.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Also all that a run with a terminal prints.
    Stdout = 1,
    Stderr = 2,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub stream: Stream,
    pub bytes: ByteBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    pub chunks: Vec<Chunk>,
    /// Some output before these chunks was asked for, and is no longer kept.
    pub follows_gap: bool,
    /// The position to read from next.
    pub next: u64,
    /// The position of the record's end, when this was read.
    pub end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    /// For a terminal that does not say.
    pub const USUAL: Self = Self { rows: 24, columns: 80 };
}
