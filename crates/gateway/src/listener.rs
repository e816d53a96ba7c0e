//! Taking connections, with or without TLS, so that no flood of them shuts a user out.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use futures_util::{Stream, StreamExt, TryStreamExt};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::ServerConfig;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sandkeep_types::{Error, IoContext, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

/// Past this, the oldest that has no user's request under way is closed.
const MAX_CONNECTIONS: u64 = 2048;
/// For a handshake, and for the head of each request.
const PATIENCE: Duration = Duration::from_secs(30);
const DRAINING: Duration = Duration::from_secs(2);
const BUFFER: usize = 64 << 10;

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub address: SocketAddr,
}

/// Each request has one for its connection. Upgraded, it keeps that from being closed to make room.
#[derive(Clone)]
pub struct InUse(pub std::sync::Weak<()>);

/// A request's body, whose rest is read for a moment when it is dropped. Otherwise a client that is
/// refused while it sends would see a broken pipe, and not the reason.
struct Drained(Option<BodyDataStream>);

impl Stream for Drained {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next =
            ready!(self.0.as_mut().map_or(Poll::Ready(None), |rest| rest.poll_next_unpin(context)));
        self.0.take_if(|_| !matches!(next, Some(Ok(_))));
        Poll::Ready(next)
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if let Some(rest) = self.0.take() {
            tokio::spawn(tokio::time::timeout(DRAINING, rest.try_for_each(async |_| Ok(()))));
        }
    }
}

fn acceptor([chain, key]: &[PathBuf; 2]) -> Result<TlsAcceptor> {
    let bad = |path: &PathBuf, cause: &dyn ToString| {
        Error::usage(format!("cannot use {}: {}", path.display(), cause.to_string())).hint(
            "--tls-cert is a PEM file of certificates, and --tls-key that of the first one's key",
        )
    };
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .map_err(|cause| bad(chain, &cause))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| bad(key, &cause))?;
    let config = ServerConfig::builder_with_provider(sandkeep_bus_gateway::cryptography())
        .with_safe_default_protocol_versions();
    let config =
        config.and_then(|it| it.with_no_client_auth().with_single_cert(certificates, secret));
    Ok(Arc::new(config.map_err(|cause| bad(chain, &cause))?).into())
}

impl Listener {
    pub async fn bind(wanted: SocketAddr, tls: Option<&[PathBuf; 2]>) -> Result<Self> {
        let tls = tls.map(acceptor).transpose()?;
        let socket = TcpListener::bind(wanted).await.map_err(|cause| {
            Error::io(format!("listen at {wanted}"), cause)
                .hint("choose another address with --listen")
        })?;
        Ok(Self { address: socket.local_addr().cannot(|| "listen")?, socket, tls })
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// It never returns.
    pub async fn serve<T>(self, router: Router) -> T {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let most = maximum.map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files / 4)) as usize;
        let mut open = VecDeque::<(JoinHandle<()>, Arc<()>)>::new();
        loop {
            let Ok((stream, _)) = self.socket.accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            open.retain(|(task, _)| !task.is_finished());
            if open.len() >= most
                && let Some(idle) = open.iter().position(|(_, uses)| Arc::strong_count(uses) == 1)
            {
                open.remove(idle).inspect(|(task, _)| task.abort());
            }
            let _ = stream.set_nodelay(true);
            let (uses, tls, router) = (Arc::new(()), self.tls.clone(), router.clone());
            let in_use = InUse(Arc::downgrade(&uses));
            let task = tokio::spawn(async move {
                let Some(tls) = tls else { return answer(stream, router, in_use).await };
                if let Ok(Ok(secured)) =
                    tokio::time::timeout(PATIENCE, Box::pin(tls.accept(stream))).await
                {
                    Box::pin(answer(secured, router, in_use)).await;
                }
            });
            open.push_back((task, uses));
        }
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    router: Router,
    in_use: InUse,
) {
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(in_use.clone());
        router.clone().call(request.map(|body| {
            if body.is_end_stream() {
                Body::empty()
            } else {
                Body::from_stream(Drained(Some(Body::new(body).into_data_stream())))
            }
        }))
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(BUFFER);
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
