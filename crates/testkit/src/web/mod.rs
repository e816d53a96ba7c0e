//! Servers on loopback for traffic to reach.

pub mod model;
mod routes;
pub mod vendors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

/// A request as the server got it. A WebSocket message has the method `MESSAGE`, and its text for a
/// target.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub method: String,
    pub target: String,
    pub is_h2: bool,
    /// Names are in lower case.
    pub headers: BTreeMap<String, String>,
}

struct State {
    files: PathBuf,
    seen: Mutex<Vec<Seen>>,
    connections: AtomicUsize,
    events: tokio::sync::broadcast::Sender<String>,
}

/// Speaks HTTP/1 and HTTP/2, plain or over TLS, on one port of 127.0.0.1.
///
/// | Request | Answer |
/// |---|---|
/// | `/echo` | the request's headers, in the body and as `x-echo-NAME` |
/// | `/bytes/N` | N zeros |
/// | `/count` | the length of the request's body |
/// | `/events` | server-sent events: `open`, then each [`emit`](Self::emit) |
/// | `/redirect?URL` | a 302 |
/// | `/git/NAME/…` | the repository NAME among the [`files`](Self::files), to fetch and push |
/// | `/files/…` | one of the files, or its `index.html` |
/// | a WebSocket's opening | every message is sent back |
/// | `CONNECT ANY:PORT` | a tunnel to that port of loopback, as a corporate proxy would make |
/// | any other | `ok` |
pub struct WebServer {
    listening: Listening,
    state: Arc<State>,
    directory: TempDir,
}

impl WebServer {
    /// Its certificate is for `names`.
    pub fn start(names: &[&str]) -> Self {
        let directory = tempfile::tempdir().expect("a scratch directory");
        let files = directory.path().join("files");
        std::fs::create_dir(&files).expect("a directory to serve");
        let tls = acceptor(names, &directory.path().join("ca.pem")).expect("certificates");
        let events = tokio::sync::broadcast::Sender::new(16);
        let state =
            Arc::new(State { files, seen: Mutex::default(), connections: 0.into(), events });
        let served = Arc::clone(&state);
        let listening = Listening::start("127.0.0.1", move |stream| {
            let (state, tls) = (Arc::clone(&served), tls.clone());
            async move {
                state.connections.fetch_add(1, Ordering::SeqCst);
                let mut first = [0];
                let _ = (stream.set_nodelay(true), stream.peek(&mut first).await);
                if first != [0x16] {
                    serve(state, stream).await;
                } else if let Ok(stream) = tls.accept(stream).await {
                    serve(state, stream).await;
                }
            }
        });
        Self { listening, state, directory }
    }

    pub fn port(&self) -> u16 {
        self.listening.port
    }

    /// The authority that signed its certificate, for `SSL_CERT_FILE`.
    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    pub fn files(&self) -> &Path {
        &self.state.files
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().expect("a sound lock").clone()
    }

    /// How many it has accepted.
    pub fn connections(&self) -> usize {
        self.state.connections.load(Ordering::SeqCst)
    }

    /// Sends an event on every open `/events`.
    pub fn emit(&self, data: &str) {
        let _ = self.state.events.send(data.to_owned());
    }
}

async fn serve(state: Arc<State>, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
    let service = service_fn(move |request| routes::answer(Arc::clone(&state), request));
    let server = auto::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}

fn acceptor(names: &[&str], ca_file: &Path) -> Result<TlsAcceptor, routes::Failure> {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, format!("Test CA {}", ca_file.display()));
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
    std::fs::write(ca_file, ca.pem())?;

    let mut own =
        CertificateParams::new(names.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>())?;
    own.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let chain = vec![own.signed_by(&key, &ca)?.into()];
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which no test needs")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Says `hello` first, as SSH and many databases do, then sends back what it gets.
pub struct EchoServer(Listening);

impl EchoServer {
    /// `ip` is an address of loopback.
    pub fn start(ip: &str) -> Self {
        Self(Listening::start(ip, async |mut stream: TcpStream| {
            let (mut from, mut to) = stream.split();
            let _ = to.write_all(b"hello\n").await;
            let _ = tokio::io::copy(&mut from, &mut to).await;
        }))
    }

    pub fn port(&self) -> u16 {
        self.0.port
    }
}

/// Has a runtime of its own, so that tests with and without one can use it.
struct Listening {
    port: u16,
    runtime: Option<Runtime>,
}

impl Listening {
    fn start<F: Future<Output = ()> + Send + 'static>(
        ip: &str,
        serve: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Self {
        let listener = std::net::TcpListener::bind((ip, 0)).expect("a free port");
        listener.set_nonblocking(true).expect("a non-blocking socket");
        let port = listener.local_addr().expect("an address").port();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.expect("a runtime");
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).expect("a listener");
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream));
            }
        });
        Self { port, runtime: Some(runtime) }
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
