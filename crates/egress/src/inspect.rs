//! Plays the server to a connection whose requests must be seen.

use std::convert::Infallible;
use std::error::Error;
use std::io::Cursor;
use std::sync::Arc;

use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use sandkeep_policy::Route;
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsAcceptor;

use crate::dial::Wire;
use crate::forward::Forwarder;
use crate::gate::{Target, objection};
use crate::proxy::Shared;
use crate::refusal::Refusal;
use crate::session::Io;

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

type Failure = Box<dyn Error + Send + Sync>;

pub async fn serve(shared: Arc<Shared>, target: Arc<Target>, route: &Route, client: Wire) {
    let Err(failure) = terminate(&shared, &target, client).await else { return };
    let (authority, rule) = (target.authority(), route.rule());
    let tls =
        failure.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    let (what, hint) = if failure.downcast_ref().is_some_and(hyper::Error::is_parse) {
        (
            "sent something other than HTTP",
            "other protocols need an endpoint with no request rules and no credential",
        )
    } else if let Some(rustls::Error::AlertReceived(_)) = tls {
        (
            "does not trust the sandbox's certificate",
            "point it at $SSL_CERT_FILE, or give the endpoint `tls: skip`",
        )
    } else {
        return tracing::debug!(%failure, authority, "an inspected connection failed");
    };
    let reason = format!("{authority} is inspected under {rule}, and the client {what}");
    shared.gate.deny(&target, None, objection(route, reason, hint));
}

async fn terminate(
    shared: &Arc<Shared>,
    target: &Arc<Target>,
    client: Wire,
) -> Result<(), Failure> {
    let mut first = [client.early.first().copied().unwrap_or_default()];
    if client.early.is_empty() {
        client.stream.peek(&mut first).await?;
    }
    let (from, to) = client.stream.into_split();
    let client = tokio::io::join(Cursor::new(client.early).chain(from), to);
    let forwarder =
        |is_tls, is_h2| Forwarder::new(Arc::clone(shared), Arc::clone(target), is_tls, is_h2);
    if first != [HANDSHAKE] {
        return answer(forwarder(false, false), target, client).await;
    }
    let config = shared.trust.authority.server_for(&target.host)?;
    let client = TlsAcceptor::from(config).accept(client).await?;
    let is_h2 = client.get_ref().1.alpn_protocol() == Some(b"h2");
    answer(forwarder(true, is_h2), target, client).await
}

async fn answer(forwarder: Forwarder, target: &Target, client: impl Io) -> Result<(), Failure> {
    let forwarder = Arc::new(forwarder);
    let service = service_fn(move |request| {
        let forwarder = Arc::clone(&forwarder);
        async move {
            let response = forwarder.forward(request).await;
            Ok::<_, Infallible>(response.unwrap_or_else(Refusal::into_response))
        }
    });
    let mut server = auto::Builder::new(target.session.tasks.clone());
    server.http1().preserve_header_case(true).half_close(true);
    server.http2().max_header_list_size(256 * 1024);
    server.serve_connection_with_upgrades(TokioIo::new(client), service).await
}
