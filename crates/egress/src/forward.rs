//! Judges one request and passes it on, with both bodies streamed.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::client::legacy::Client;
use sandkeep_policy::{Denial, Host, HttpRequest as Asked, Mode, Route};

use crate::body::{Relayed, Reply};
use crate::gate::{Target, Ticket, objection};
use crate::proxy::Shared;
use crate::refusal::Refusal;
use crate::secrets::{Secret, Veil};
use crate::upstream::Connector;
use crate::websocket::Socket;
use crate::{dial, headers, renewing};

const DISCARDING: Duration = Duration::from_millis(500);

pub struct Forwarder {
    to: Connector,
    client: Client<Connector, Reply>,
}

/// An answer that comes while the body is on its way resets the stream, and some clients then show
/// the reset and not the reason.
async fn discard(request: &Parts, mut body: Incoming) {
    if !request.headers.contains_key(header::EXPECT) {
        let all = async { while let Some(Ok(_)) = body.frame().await {} };
        let _ = tokio::time::timeout(DISCARDING, all).await;
    }
}

impl Forwarder {
    pub fn new(shared: Arc<Shared>, target: Arc<Target>, is_tls: bool, offers_h2: bool) -> Self {
        let to = Connector { shared, target, is_tls, offers_h2 };
        Self { client: to.client(), to }
    }

    pub fn leads_to(&self, host: &Host, port: u16, is_tls: bool) -> bool {
        (&self.to.target.host, self.to.target.port, self.to.is_tls) == (host, port, is_tls)
    }

    pub async fn forward(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Response<Reply>, Refusal> {
        let Connector { shared, target, .. } = &self.to;
        let is_websocket = request.method() == Method::GET
            && request.version() == Version::HTTP_11
            && headers::is_websocket(request.headers());
        let client_socket = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut parts, body) = request.into_parts();
        let (host, asked, ticket) = match self.judge(&parts).await {
            Ok(admitted) => admitted,
            Err(refusal) => {
                discard(&parts, body).await;
                return Err(refusal);
            }
        };
        let ticket = Arc::new(ticket);

        self.rewrite(&mut parts, &host, &asked, &ticket.route, is_websocket)?;
        let secrets = shared.secrets.bound(ticket.route.credentials());

        self.add_secrets(&mut parts, &secrets, &asked, &ticket.route)?;

        let send = |request| async {
            self.client.request(request).await.map_err(|cause| {
                Refusal::failed(format!("get an answer from {}", target.authority()), &cause)
            })
        };
        let used = secrets.iter().filter(|it| it.is_in(&parts.headers));
        let renewables =
            Vec::from_iter(used.filter_map(|it| Some((&*it.placeholder, it.renewable.as_ref()?))));
        let (mut response, proof) = if renewables.is_empty() {
            let body = Either::Left(Relayed::new(body, None, Arc::clone(&ticket)));
            (send(Request::from_parts(parts, body)).await?, None)
        } else {
            let (response, proof) = renewing::send((parts, body), &renewables, send).await?;
            (response, Some(proof))
        };
        let renewed = proof.iter().flat_map(|proof| proof.secrets()).map(str::as_bytes);
        let veil = Veil::over(Vec::from_iter(secrets.iter().map(|it| it.value()).chain(renewed)));

        let has_switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if has_switched {
            let client = client_socket.filter(|_| headers::is_websocket(response.headers()));
            let client = client.ok_or_else(|| self.bad_answer("switched to another protocol"))?;
            let socket = Socket {
                shared: Arc::clone(shared),
                target: Arc::clone(target),
                opening: Arc::clone(&ticket),
                message: asked.websocket_text(),
                veil: veil.clone(),
            };
            target.session.tasks.spawn(socket.relay(client, hyper::upgrade::on(&mut response)));
        }
        let (mut parts, body) = response.into_parts();
        if let Some(veil) = &veil {
            let is_plain = |word: &[u8]| word.eq_ignore_ascii_case(b"identity");
            if !headers::words(&parts.headers, header::CONTENT_ENCODING).all(is_plain) {
                return Err(self.bad_answer("compressed an answer that might hold a secret"));
            }
            veil.cover_headers(&mut parts.headers);
            parts.extensions.remove::<ReasonPhrase>();
        }
        headers::cross_hop(&mut parts.headers, has_switched);
        // It would send the client off to try QUIC, which has no way out.
        parts.headers.remove(header::ALT_SVC);
        parts.version = Version::HTTP_11;
        Ok(Response::from_parts(parts, Either::Left(Relayed::new(body, veil, ticket))))
    }

    fn bad_answer(&self, what: &str) -> Refusal {
        Refusal::Failed(format!("{} {what}, unasked", self.to.target.authority()))
    }

    /// Also returns the host as the request names it.
    async fn judge(&self, parts: &Parts) -> Result<(Host, Asked, Ticket), Refusal> {
        let Connector { shared, target, .. } = &self.to;
        if parts.method == Method::CONNECT {
            return Err(Refusal::malformed(
                "CONNECT cannot be used within an inspected connection",
            ));
        }
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let asked = Asked::new(parts.method.as_str(), path).map_err(Refusal::malformed)?;

        let named = parts.uri.authority().map(|authority| authority.as_str());
        let named = named.or_else(|| parts.headers.get(header::HOST)?.to_str().ok());
        let named = named.map(Host::with_port).transpose().map_err(Refusal::malformed)?;
        let (host, port) = named.unwrap_or_else(|| (target.host.clone(), None));
        let is_same = host == target.host || host.is_local() && target.host.is_local();
        // A server that hosts many names would take the request for the other one.
        if !is_same || port.is_some_and(|port| port != target.port) {
            let reason =
                format!("a request for {host} came on a connection to {}", target.authority());
            let hint = "connect to the host that the request names".to_owned();
            let denial = Denial { rule: None, reason, hint, grantable: false };
            return Err(shared.gate.deny(target, Some(&asked), denial));
        }
        for meant in headers::METHOD_OVERRIDES.iter().flat_map(|name| parts.headers.get_all(*name))
        {
            let meant = Asked::new(meant.to_str().unwrap_or_default(), path);
            shared.gate.admit_request(target, &meant.map_err(Refusal::malformed)?).await?;
        }
        let ticket = shared.gate.admit_request(target, &asked).await?;
        Ok((host, asked, ticket))
    }

    /// What goes out is what was judged, however the client spelt it.
    fn rewrite(
        &self,
        parts: &mut Parts,
        host: &Host,
        asked: &Asked,
        route: &Route,
        is_websocket: bool,
    ) -> Result<(), Refusal> {
        let path = match (route.mode(), parts.uri.path_and_query()) {
            (Mode::Tunnel, Some(spelt)) => spelt.to_string(),
            _ => asked.target(),
        };
        let (scheme, usual) = if self.to.is_tls { ("https", ":443") } else { ("http", ":80") };
        let authority = host.authority(self.to.target.port);
        let authority = authority.strip_suffix(usual).unwrap_or(&authority);
        parts.uri = format!("{scheme}://{authority}{path}").parse().map_err(Refusal::malformed)?;
        parts.method = asked.method.as_str().parse().map_err(Refusal::malformed)?;
        parts.version = Version::HTTP_11;
        headers::cross_hop(&mut parts.headers, is_websocket);
        headers::join_cookies(&mut parts.headers);
        // The client sets the first from the URL, and the server has answered the second.
        parts.headers.remove(header::HOST);
        parts.headers.remove(header::EXPECT);
        if let Some(login) = self.to.plain_proxy().and_then(|via| via.login.clone()) {
            parts.headers.insert(header::PROXY_AUTHORIZATION, login);
        }
        Ok(())
    }

    fn add_secrets(
        &self,
        parts: &mut Parts,
        secrets: &[&Secret],
        asked: &Asked,
        route: &Route,
    ) -> Result<(), Refusal> {
        let Connector { shared, target, is_tls, .. } = &self.to;
        if secrets.is_empty() {
            return Ok(());
        }
        // An answer can be searched for the secret only while it is not compressed.
        parts.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        parts.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        let swapped = secrets.iter().filter(|secret| secret.put_into(&mut parts.headers)).count();
        let is_here =
            target.addresses.iter().all(|at| dial::ip_of(at).is_some_and(|ip| ip.is_loopback()));
        if swapped > 0 && is_exposed(*is_tls, target.port, is_here) {
            let reason = format!("a secret would travel to {} unencrypted", target.authority());
            return Err(shared.gate.deny(
                target,
                Some(asked),
                objection(route, reason, "use https://"),
            ));
        }
        Ok(())
    }
}

/// The sandbox chooses the scheme, and must not have a secret sent in the clear to a TLS port.
fn is_exposed(is_tls: bool, port: u16, is_loopback: bool) -> bool {
    !is_tls && !is_loopback && port % 1000 == 443
}

#[cfg(test)]
mod tests {
    use super::is_exposed;

    #[test]
    fn a_secret_is_not_sent_in_the_clear_to_a_tls_port_of_another_machine() {
        assert!(is_exposed(false, 443, false) && is_exposed(false, 8443, false));
        assert!(!is_exposed(true, 443, false) && !is_exposed(false, 80, false));
        assert!(!is_exposed(false, 443, true));
    }
}
