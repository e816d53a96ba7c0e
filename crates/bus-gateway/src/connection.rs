//! One WebSocket to a gateway, with any number of questions under way.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore};
use sandkeep_bus::{Answer, Bytes, ProgressSink};
use sandkeep_protocol::{decode, encode};
use sandkeep_types::{Error, NodeName, Result, printable};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::http::Uri;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use crate::frames::{PATH, Question, Reply, Topic, socket_config};

const CONNECTING: Duration = Duration::from_secs(10);
/// A gateway sends a ping well within this.
const SILENCE: Duration = Duration::from_secs(45);

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

type Socket = WebSocketStream<Box<dyn Transport>>;
type Waiting = (Option<ProgressSink>, oneshot::Sender<Result<Bytes>>);

#[derive(Clone)]
pub struct Connection(mpsc::Sender<(Topic, Waiting)>);

fn unreachable(url: &str, cause: impl ToString) -> Error {
    Error::unavailable(format!(
        "cannot reach the gateway at {}: {}",
        printable(url),
        printable(cause.to_string())
    ))
    .hint("check SANDKEEP_URL, and that `sandkeep serve` is running there")
}

/// For both ends of a connection.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only cc")]
pub fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn dial(url: &str, token: &str) -> Result<Socket> {
    let bad = || {
        Error::usage(format!("SANDKEEP_URL is not a URL: {}", printable(url)))
            .hint("give one such as https://sandboxes.example.com")
    };
    let uri: Uri = url.parse().map_err(|_| bad())?;
    let (scheme, usual_port) = match uri.scheme_str() {
        Some("http") => ("ws", 80),
        Some("https") => ("wss", 443),
        _ => return Err(bad()),
    };
    let authority = uri.authority().ok_or_else(bad)?;
    let host = authority.host().trim_matches(['[', ']']);
    let tcp = TcpStream::connect((host, authority.port_u16().unwrap_or(usual_port)))
        .await
        .map_err(|cause| unreachable(url, cause))?;
    let _ = tcp.set_nodelay(true);
    let transport: Box<dyn Transport> = if scheme == "ws" {
        Box::new(tcp)
    } else {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions();
        let config = config
            .map_err(|cause| unreachable(url, cause))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let name = host.to_owned().try_into().map_err(|_| bad())?;
        let secured = TlsConnector::from(Arc::new(config)).connect(name, tcp).await;
        Box::new(secured.map_err(|cause| {
            unreachable(url, cause)
                .hint("for a CA of your own, name its certificate in SSL_CERT_FILE")
        })?)
    };
    let address = format!("{scheme}://{authority}{}{PATH}", uri.path().trim_end_matches('/'));
    let request = ClientRequestBuilder::new(address.parse().map_err(|_| bad())?)
        .with_header("authorization", format!("Bearer {token}"));
    match client_async_with_config(request, transport, Some(socket_config())).await {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::Error::Http(response)) if response.status() == 401 => Err(Error::refused(
            "the gateway does not accept SANDKEEP_TOKEN: it is wrong, has expired or was revoked",
        )
        .hint("its operator makes a new one with `sandkeep token create USER`")),
        Err(tungstenite::Error::Http(response)) if response.status() == 429 => {
            Err(Error::unavailable("you have as many commands under way as the gateway allows")
                .hint("try again when one has ended"))
        }
        Err(cause) => Err(unreachable(url, cause)),
    }
}

impl Connection {
    pub async fn open(url: &str, token: &str) -> Result<(Self, NodeName)> {
        let open = async {
            let mut socket = dial(url, token).await?;
            let first = socket.next().await.and_then(Result::ok).map(Message::into_data);
            let Ok(Reply::Greeting(node)) = decode(&first.unwrap_or_default()) else {
                return Err(unreachable(url, "it sent no greeting")
                    .hint("use the same version of Sandkeep on both sides"));
            };
            let (questions, asked) = mpsc::channel(16);
            tokio::spawn(converse(socket, asked));
            Ok((Self(questions), node))
        };
        tokio::time::timeout(CONNECTING, open)
            .await
            .map_err(|_| unreachable(url, "it does not answer"))?
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    pub async fn ask(&self, about: Topic, progress: Option<ProgressSink>) -> Result<Bytes> {
        let (done, answer) = oneshot::channel();
        let _ = self.0.send((about, (progress, done))).await;
        answer.await.map_err(|_| {
            Error::unavailable("the connection to the gateway was lost").hint("try again")
        })?
    }
}

async fn converse(socket: Socket, mut asked: mpsc::Receiver<(Topic, Waiting)>) {
    let ((mut sink, mut replies), waiting) =
        (socket.split(), parking_lot::Mutex::new(HashMap::<u64, Waiting>::new()));
    let send = async {
        for id in 0.. {
            let (about, asker) = asked.recv().await?;
            waiting.lock().insert(id, asker);
            sink.send(Message::binary(encode(&Question { id, about }).ok()?)).await.ok()?;
        }
        Some(())
    };
    let receive = async {
        while let Ok(Some(Ok(message))) = tokio::time::timeout(SILENCE, replies.next()).await {
            let Message::Binary(bytes) = message else { continue };
            match decode(&bytes) {
                Ok(Reply::To(id, Answer::Done(result))) => {
                    _ = waiting.lock().remove(&id).map(|(_, done)| done.send(result))
                }
                Ok(Reply::To(id, Answer::Progress(report))) => {
                    _ = waiting
                        .lock()
                        .get(&id)
                        .and_then(|(sink, _)| sink.as_ref())
                        .map(|sink| sink(report))
                }
                _ => return,
            }
        }
    };
    tokio::select! { _ = send => {}, () = receive => {} }
}
