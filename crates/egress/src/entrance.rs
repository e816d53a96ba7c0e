//! The two ways in: the proxy's port, and a listener that stands in for one host.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandkeep_policy::{Host, Mode};
use tokio::net::TcpStream;

use crate::body::Reply;
use crate::dial::{self, Wire};
use crate::forward::Forwarder;
use crate::gate::{Target, Ticket};
use crate::proxy::Shared;
use crate::refusal::Refusal;
use crate::session::Session;
use crate::{inspect, tunnel};

/// How long a refused client has to show that it speaks HTTP, and so can be told why.
const FIRST_WORD: Duration = Duration::from_millis(250);

/// A connection that has been let through.
struct Passage {
    target: Arc<Target>,
    ticket: Ticket,
    /// The server of a tunnel. One that is inspected is dialled only for an allowed request.
    server: Option<Wire>,
}

async fn open(
    shared: &Shared,
    session: &Arc<Session>,
    host: Host,
    port: u16,
) -> Result<Passage, Refusal> {
    let target = shared.locate(session, host, port, false).await?;
    let ticket = shared.gate.admit(&target)?;
    let server = match ticket.route.mode() {
        Mode::Inspect => None,
        Mode::Tunnel => Some(dial::connect(&target).await.map_err(|cause| {
            Refusal::failed(format!("connect to {}", target.authority()), &cause)
        })?),
    };
    Ok(Passage { target, ticket, server })
}

impl Passage {
    async fn carry(self, shared: Arc<Shared>, client: Wire) {
        let Self { target, ticket, server } = self;
        match server {
            Some(server) => tunnel::relay(client, server).await,
            None => inspect::serve(shared, target, &ticket.route, client).await,
        }
    }
}

pub async fn stand_in(
    shared: Arc<Shared>,
    session: Arc<Session>,
    client: TcpStream,
    host: Host,
    port: u16,
) {
    let refusal = match open(&shared, &session, host, port).await {
        Ok(passage) => return passage.carry(shared, Wire::new(client)).await,
        Err(refusal) => refusal,
    };
    let mut first = [0];
    let _ = tokio::time::timeout(FIRST_WORD, client.peek(&mut first)).await;
    if first[0].is_ascii_uppercase() {
        let refusal = Mutex::new(Some(refusal));
        let answer = service_fn(|_| {
            let response = refusal.lock().take().map(Refusal::into_response);
            async { response.ok_or("there is one answer") }
        });
        let mut server = http1::Builder::new();
        let _ = server.keep_alive(false).serve_connection(TokioIo::new(client), answer).await;
    } else {
        let _ = client.set_zero_linger();
    }
}

pub async fn proxy(shared: Arc<Shared>, session: Arc<Session>, client: TcpStream) {
    let front = Arc::new(Front { shared, session, last: Mutex::new(None) });
    let service = service_fn(move |request: Request<Incoming>| {
        let front = Arc::clone(&front);
        async move {
            let response = match *request.method() {
                Method::CONNECT => front.connect(request).await,
                _ => front.request(request).await,
            };
            Ok::<_, Infallible>(response.unwrap_or_else(Refusal::into_response))
        }
    });
    let mut server = http1::Builder::new();
    server.preserve_header_case(true).half_close(true);
    let served = server.serve_connection(TokioIo::new(client), service).with_upgrades().await;
    if let Err(error) = served {
        tracing::debug!(%error, "a connection to the proxy failed");
    }
}

struct Front {
    shared: Arc<Shared>,
    session: Arc<Session>,
    /// Where the previous request went, so that its connection can be used again.
    last: Mutex<Option<Arc<Forwarder>>>,
}

impl Front {
    async fn connect(&self, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
        let authority = request.uri().authority().map_or("", |authority| authority.as_str());
        let (host, port) = Host::with_port(authority).map_err(Refusal::malformed)?;
        let port = port.ok_or_else(|| Refusal::malformed("CONNECT takes HOST:PORT"))?;
        let passage = open(&self.shared, &self.session, host, port).await?;
        let shared = Arc::clone(&self.shared);
        self.session.tasks.spawn(async move {
            if let Ok(Ok(client)) = hyper::upgrade::on(request).await.map(Wire::after_connect) {
                passage.carry(shared, client).await;
            }
        });
        Ok(Response::new(Either::Right(Full::default())))
    }

    async fn request(&self, request: Request<Incoming>) -> Result<Response<Reply>, Refusal> {
        let (is_tls, authority) = match (request.uri().scheme_str(), request.uri().authority()) {
            (Some("http" | "ws"), Some(authority)) => (false, authority),
            (Some("https" | "wss"), Some(authority)) => (true, authority),
            _ => {
                return Err(Refusal::malformed(
                    "this is a proxy: give a whole http:// URL, or CONNECT",
                ));
            }
        };
        let (host, port) = Host::with_port(authority.as_str()).map_err(Refusal::malformed)?;
        let port = port.unwrap_or(if is_tls { 443 } else { 80 });
        let last = self.last.lock().clone();
        let forwarder = match last.filter(|last| last.leads_to(&host, port, is_tls)) {
            Some(last) => last,
            None => {
                let target = self.shared.locate(&self.session, host, port, !is_tls).await?;
                let new = Arc::new(Forwarder::new(Arc::clone(&self.shared), target, is_tls, false));
                Arc::clone(self.last.lock().insert(new))
            }
        };
        forwarder.forward(request).await
    }
}
