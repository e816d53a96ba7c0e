//! Relays a WebSocket frame by frame, holding no more of one than a buffer.

use std::io;
use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use sandkeep_policy::HttpRequest;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter,
};
use tokio::sync::Mutex;

use crate::gate::{Target, Ticket};
use crate::proxy::Shared;
use crate::secrets::Veil;

/// A close frame with the code 1008, policy violation.
const REFUSED: &[u8] = b"\x88\x1e\x03\xf0sandkeep: denied by a policy";
const BUFFER: usize = 32 * 1024;

pub struct Socket {
    pub shared: Arc<Shared>,
    pub target: Arc<Target>,
    pub opening: Arc<Ticket>,
    /// What the policy is asked about the client's first message.
    pub message: HttpRequest,
    pub veil: Option<Veil>,
}

impl Socket {
    pub async fn relay(self, client: OnUpgrade, server: OnUpgrade) -> io::Result<()> {
        let Self { shared, target, opening: _opening, message, mut veil } = self;
        let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
        let [(mut from_client, to_client), (mut from_server, mut to_server)] = [client, server]
            .map(|side| {
                let (from, to) = tokio::io::split(TokioIo::new(side));
                (BufReader::with_capacity(BUFFER, from), BufWriter::new(to))
            });
        let to_client = Mutex::new(to_client);
        let mut permission = None;

        let outward = async {
            while let Some(head) = Head::read(&mut from_client).await? {
                // Binary data is judged as text is, or it would be the way around a read-only rule.
                if head.is_data() && permission.is_none() {
                    let Ok(ticket) = shared.gate.admit_request(&target, &message).await else {
                        let mut to_client = to_client.lock().await;
                        to_client.write_all(REFUSED).await?;
                        to_client.shutdown().await?;
                        return Err(io::ErrorKind::PermissionDenied.into());
                    };
                    permission = Some(ticket);
                }
                head.pass(&mut from_client, &mut to_server, None).await?;
            }
            to_server.shutdown().await
        };
        let inward = async {
            while let Some(head) = Head::read(&mut from_server).await? {
                head.pass(&mut from_server, &mut *to_client.lock().await, veil.as_mut()).await?;
            }
            to_client.lock().await.shutdown().await
        };
        tokio::try_join!(outward, inward).map(drop)
    }
}

/// A frame's header as it came, and the length of its payload.
struct Head {
    bytes: Vec<u8>,
    length: u64,
}

impl Head {
    async fn read(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Self>> {
        if from.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let mut bytes = vec![from.read_u8().await?, from.read_u8().await?];
        let (short, is_masked) = (bytes[1] & 0x7f, bytes[1] & 0x80 != 0);
        let extended = match short {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        bytes.resize(2 + extended + if is_masked { 4 } else { 0 }, 0);
        from.read_exact(&mut bytes[2..]).await?;
        let long = bytes[2..2 + extended].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        Ok(Some(Self { bytes, length: if extended == 0 { short.into() } else { long } }))
    }

    /// Anything but a well-formed close, ping or pong.
    fn is_data(&self) -> bool {
        !matches!(self.bytes[0], 0x88..=0x8a) || self.length > 125
    }

    async fn pass(
        &self,
        from: &mut (impl AsyncBufRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        mut veil: Option<&mut Veil>,
    ) -> io::Result<()> {
        to.write_all(&self.bytes).await?;
        let mut payload = from.take(self.length);
        while payload.limit() > 0 {
            let chunk = payload.fill_buf().await?;
            match (chunk.len(), &mut veil) {
                (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
                (_, Some(veil)) => to.write_all(&veil.pass(chunk)).await?,
                (_, None) => to.write_all(chunk).await?,
            }
            let length = chunk.len();
            payload.consume(length);
        }
        to.write_all(&veil.map(Veil::release).unwrap_or_default()).await?;
        to.flush().await
    }
}
