//! JSON-RPC messages, one to a line. The SDK's own transport passes over a line that is not JSON
//! in silence, and does not tell a call that the input has ended.

use std::io::{self, BufRead, Read, Write};

use rmcp::model::{ClientJsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer};
use sandkeep_types::{IoContext, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

const MAX_MESSAGE: usize = 16 << 20;

pub struct Stdio(mpsc::Receiver<ClientJsonRpcMessage>);

/// With a channel that closes when stdin does.
pub fn open() -> Result<(Stdio, watch::Receiver<()>)> {
    let ((messages, received), (open, closed)) = (mpsc::channel(16), watch::channel(()));
    let reader = std::thread::Builder::new().spawn(move || {
        let _ = read(&mut io::stdin().lock(), &messages);
        drop(open);
    });
    reader.cannot(|| "start a thread")?;
    Ok((Stdio(received), closed))
}

fn read(input: &mut impl BufRead, messages: &mpsc::Sender<ClientJsonRpcMessage>) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        match input.take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut line)? {
            0 => return Ok(()),
            _ if line.ends_with(b"\n") => {}
            _ => drop(input.skip_until(b'\n')?),
        }
        match parse(&line) {
            Ok(None) => {}
            Ok(Some(message)) => messages.blocking_send(message).map_err(io::Error::other)?,
            Err(refusal) => write(refusal.to_string())?,
        }
    }
}

/// The error is the reply. `None` for what needs none and is of no use: this server asks nothing.
fn parse(line: &[u8]) -> Result<Option<ClientJsonRpcMessage>, Value> {
    let refusal =
        |id: Option<RequestId>, error| json!({ "jsonrpc": "2.0", "id": id, "error": error });
    if line.len() > MAX_MESSAGE {
        let why = format!("a message may have at most {} MiB", MAX_MESSAGE >> 20);
        return Err(refusal(None, ErrorData::invalid_request(why, None)));
    } else if line.trim_ascii().is_empty() {
        return Ok(None);
    }
    let value: Value = serde_json::from_slice(line)
        .map_err(|cause| refusal(None, ErrorData::parse_error(cause.to_string(), None)))?;
    let (id, has_method) = (value.get("id"), value["method"].is_string());
    match ClientJsonRpcMessage::deserialize(&value) {
        Ok(message @ ClientJsonRpcMessage::Request(_)) => Ok(Some(message)),
        Ok(message @ ClientJsonRpcMessage::Notification(_)) if id.is_none() => Ok(Some(message)),
        Ok(_) if !has_method => Ok(None),
        Err(_) if has_method && id.is_none() => Ok(None),
        _ => Err(refusal(
            id.and_then(|id| RequestId::deserialize(id).ok()),
            ErrorData::invalid_request("that is no JSON-RPC 2.0 request of MCP", None),
        )),
    }
}

fn write(line: String) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all((line + "\n").as_bytes()).and_then(|()| stdout.flush())
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(
        &mut self,
        message: ServerJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let sent = tokio::task::spawn_blocking(move || write(serde_json::to_string(&message)?));
        async { sent.await? }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        self.0.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        self.0.close();
        Ok(())
    }
}
