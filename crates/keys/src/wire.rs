//! The encoding of SSH (RFC 4251, section 5), and the messages of its agent.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub const FAILURE: u8 = 5;
pub const SUCCESS: u8 = 6;
pub const LIST_KEYS: u8 = 11;
pub const KEY_LIST: u8 = 12;
pub const SIGN: u8 = 13;
pub const EXTENSION: u8 = 27;

/// No commit's message comes near it.
pub const MAX_MESSAGE: u32 = 4 << 20;

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    pub fn string(&mut self) -> Option<&'a [u8]> {
        let length = u32::from_be_bytes(self.bytes()?);
        self.0.split_off(..length as usize)
    }

    /// A positive integer, without its leading zeros.
    pub fn integer(&mut self) -> Option<&'a [u8]> {
        let digits = self.string()?;
        digits.get(digits.iter().position(|byte| *byte != 0)?..)
    }
}

pub fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub async fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    if length > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length as usize];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn exchange(stream: &mut UnixStream, request: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&string(request)).await?;
    receive(stream).await
}
