//! The HTTP client for one target. It dials only what the gate has checked.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use sandkeep_policy::Address;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsConnector;

use crate::body::Reply;
use crate::dial::{self, Via};
use crate::gate::Target;
use crate::proxy::Shared;
use crate::session::Io;

#[derive(Clone)]
pub struct Connector {
    pub shared: Arc<Shared>,
    pub target: Arc<Target>,
    pub is_tls: bool,
    /// Only for a client that speaks it, since a WebSocket needs HTTP/1.
    pub offers_h2: bool,
}

impl Connector {
    pub fn client(&self) -> Client<Self, Reply> {
        Client::builder(self.target.session.tasks.clone())
            .http1_preserve_header_case(true)
            .pool_max_idle_per_host(8)
            .build(self.clone())
    }

    /// The upstream proxy that is sent whole URLs. Most allow CONNECT only to port 443.
    pub fn plain_proxy(&self) -> Option<&Via> {
        let is_by_name =
            self.target.addresses == [Address::Unknown] || self.target.host.ip().is_some();
        self.target.via.as_ref().filter(|_| !self.is_tls && is_by_name)
    }

    async fn connect(self) -> io::Result<Stream> {
        if let Some(via) = self.plain_proxy() {
            return Ok(Stream { io: Box::new(via.connect().await?), is_proxy: true, is_h2: false });
        }
        let stream = dial::connect(&self.target).await?.stream;
        if !self.is_tls {
            return Ok(Stream { io: Box::new(stream), is_proxy: false, is_h2: false });
        }
        let config = self.shared.trust.roots.client(self.offers_h2);
        let name = ServerName::try_from(self.target.host.to_string()).map_err(io::Error::other)?;
        let secured =
            TlsConnector::from(config.map_err(io::Error::other)?).connect(name, stream).await;
        let stream =
            secured.map_err(|cause| match cause.get_ref().and_then(|e| e.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => io::Error::other(format!(
                    "{cause}; if it has a private CA, start the run with that in SSL_CERT_FILE"
                )),
                _ => cause,
            })?;
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(Stream { io: Box::new(stream), is_proxy: false, is_h2 })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect().await.map(TokioIo::new) })
    }
}

pub struct Stream {
    io: Box<dyn Io>,
    is_proxy: bool,
    is_h2: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.is_proxy);
        if self.is_h2 { connected.negotiated_h2() } else { connected }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.io).poll_read(cx, to) {
            // Many servers close without TLS's farewell. HTTP's own framing shows a body cut short.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            polled => polled,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
