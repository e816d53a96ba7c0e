//! Reaching a server that is fit for the bus, without ever showing its credentials.

use std::collections::VecDeque;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use sandkeep_types::{Error, IoContext, Result};
use tokio::time::{Instant, sleep};

const OLDEST_SERVER: [u32; 2] = [2, 10];
/// Earlier ones do not sync Raft's log, whatever `sync_interval` says.
const OLDEST_WITH_REPLICAS: [u32; 3] = [2, 10, 23];
const MAX_VIOLATIONS: usize = 256;
const NEEDED_PAYLOAD: usize = 1 << 20;
/// How long a call waits for a lost connection to come back.
const RECONNECT_WAIT: Duration = Duration::from_secs(5);

/// Files that a connection is made with.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub credentials: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<[PathBuf; 2]>,
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub client: Client,
    /// The URL without its credentials.
    pub server: Arc<str>,
    /// What the server said of the latest messages that this user may not send.
    violations: Arc<Mutex<VecDeque<String>>>,
}

impl Connection {
    pub fn check_for_replicas(&self) -> Result<()> {
        check_version(&self.server, &self.client.server_info().version, &OLDEST_WITH_REPLICAS)
    }

    pub async fn open(url: &str, access: &Credentials) -> Result<Self> {
        let (server, credentials) = split_credentials(url);
        let addresses: Vec<_> = server.split(',').map(address).collect::<Result<_>>()?;
        let violations = Arc::new(Mutex::new(VecDeque::new()));
        let noted = Arc::clone(&violations);
        let options = ConnectOptions::new()
            .event_callback(move |event| {
                if let Event::ServerError(ServerError::Other(words)) = event {
                    let mut noted = noted.lock();
                    noted.push_front(words.to_lowercase());
                    noted.truncate(MAX_VIOLATIONS);
                }
                std::future::ready(())
            })
            .name("sandkeep")
            .ping_interval(Duration::from_secs(10))
            .reconnect_delay_callback(|attempt| {
                Duration::from_millis(50 * attempt.saturating_sub(1).min(20) as u64)
            });
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut options = match credentials.map(|text| (text, text.split_once(':'))) {
            Some((_, Some((user, secret)))) => {
                options.user_and_password(decode(user), decode(secret))
            }
            Some((token, None)) => options.token(decode(token)),
            None => options,
        };
        // Or a server that offers no TLS, or one that poses as it, would be told the password.
        let wants_tls =
            server.starts_with("tls:") || access.ca.is_some() || access.identity.is_some();
        options = options.require_tls(wants_tls);
        for path in access.ca.iter().chain(access.identity.iter().flatten()) {
            std::fs::File::open(path).cannot(|| format!("read {}", path.display()))?;
        }
        if let Some(path) = &access.credentials {
            options = options
                .credentials_file(path)
                .await
                .cannot(|| format!("use {}", path.display()))?;
        }
        if let Some(path) = &access.ca {
            options = options.add_root_certificates(path.clone());
        }
        if let Some([certificate, key]) = access.identity.clone() {
            options = options.add_client_certificate(certificate, key);
        }
        let client = options.connect(addresses).await.map_err(|cause| match cause.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                Error::refused(format!(
                    "the NATS server at {server} did not accept the credentials"
                ))
                .hint("put them in its URL, as in nats://USER:PASSWORD@HOST:4222, or set SANDKEEP_NATS_CREDS")
            }
            _ if cause.kind() == ConnectErrorKind::Tls || cause.to_string().to_lowercase().contains("certificate") => {
                Error::refused(format!("cannot set up TLS with NATS at {server}: {cause}"))
                    .hint("SANDKEEP_NATS_CA names the authority of its certificate, and SANDKEEP_NATS_CERT and SANDKEEP_NATS_KEY yours")
            }
            _ => Error::unavailable(format!("cannot connect to NATS at {server}: {cause}"))
                .hint("check that nats-server runs there"),
        })?;
        let info = client.server_info();
        check_server(&server, &info.version, info.max_payload)?;
        Ok(Self { client, server: server.into(), violations })
    }

    /// Waits a little for a lost connection. The client would otherwise queue a message and send it
    /// whenever it is back, long after the caller was told that it failed.
    pub async fn ready(&self) -> Result<&Client> {
        let deadline = Instant::now() + RECONNECT_WAIT;
        while self.client.connection_state() != State::Connected {
            if Instant::now() > deadline {
                return Err(self.unreachable("the connection is lost"));
            }
            sleep(Duration::from_millis(20)).await;
        }
        Ok(&self.client)
    }

    /// The server tells of a forbidden message apart from any reply, so ask after a silence.
    pub fn check_permitted(&self, subject: &str) -> Result<()> {
        let words = format!("violation for publish to \"{subject}\"").to_lowercase();
        let mut violations = self.violations.lock();
        let at = violations.iter().position(|said| said.contains(&words));
        match at.and_then(|at| violations.remove(at)) {
            None => Ok(()),
            Some(_) => Err(Error::refused(format!(
                "this user of {} may not use {subject}",
                self.server
            ))
            .hint("use a client's credentials; an auditor's are only for `sandkeep events --all`")),
        }
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        Error::unavailable(format!("cannot reach NATS at {}: {cause}", self.server))
            .hint("check that nats-server runs there, and that this user may use the subject")
    }
}

fn address(server: &str) -> Result<ServerAddr> {
    let address: ServerAddr = server.parse().map_err(|_| invalid_url())?;
    // Without its `@`, a password would pass for a path or a query.
    let parsed = address.clone().into_inner();
    let has_more = parsed.path().len() > 1 || parsed.query().or(parsed.fragment()).is_some();
    if has_more || address.is_websocket() || address.host().is_empty() {
        return Err(invalid_url());
    }
    Ok(address)
}

/// Splits at the last `@`, so that no part of a badly escaped password stays in the URL.
fn split_credentials(url: &str) -> (String, Option<&str>) {
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.bytes().all(|b| b.is_ascii_alphabetic()) => (scheme, rest),
        _ => ("nats", url),
    };
    match rest.rsplit_once('@') {
        Some((credentials, host)) => (format!("{scheme}://{host}"), Some(credentials)),
        None => (format!("{scheme}://{rest}"), None),
    }
}

fn invalid_url() -> Error {
    Error::usage("the NATS URL is not valid")
        .hint("write it as in nats://HOST:4222 or tls://USER:PASSWORD@HOST:4222,OTHER:4222")
}

fn check_version(server: &str, version: &str, oldest: &[u32]) -> Result<()> {
    if version
        .split(['.', '-'])
        .map(|number| number.parse().unwrap_or(0))
        .ge(oldest.iter().copied())
    {
        return Ok(());
    }
    let oldest: Vec<_> = oldest.iter().map(u32::to_string).collect();
    Err(Error::refused(format!("the NATS server at {server} is version {version}"))
        .hint(format!("upgrade it: Sandkeep needs {} or newer for this", oldest.join("."))))
}

fn check_server(server: &str, version: &str, max_payload: usize) -> Result<()> {
    check_version(server, version, &OLDEST_SERVER)?;
    if max_payload < NEEDED_PAYLOAD {
        return Err(Error::refused(format!(
            "the NATS server at {server} takes messages of only {max_payload} bytes"
        ))
        .hint("set its max_payload to 1MB or more"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_older_than_2_10_is_refused_with_the_cure() {
        let error = check_server("nats://a", "2.9.10", NEEDED_PAYLOAD).unwrap_err();
        assert!(error.message.contains("2.9.10") && error.hint.unwrap().contains("2.10 or newer"));
        for version in ["2.10.0", "2.12.1-RC.1", "3.0.0"] {
            check_server("nats://a", version, NEEDED_PAYLOAD).unwrap();
        }
        let takes_replicas = |version| check_version("a", version, &OLDEST_WITH_REPLICAS).is_ok();
        assert_eq!(["2.10.22", "2.10.23", "2.11.0"].map(takes_replicas), [false, true, true]);
    }

    #[test]
    fn no_part_of_a_password_stays_in_the_url() {
        for url in ["nats://me:a@b/c#d@host:1", "me:a://b@host:1", "nats://token@host:1"] {
            assert_eq!(split_credentials(url).0, "nats://host:1");
        }
    }
}
