//! Requests for what runs inside a sandbox: its server of commands and files, and its own ports.

mod relay;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use sandkeep_operations::users::{Token, tokens};
use sandkeep_operations::{hosted, runs};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::{PortAccess, Prolong};
use sandkeep_protocol::users::ENVD_PORT;
use sandkeep_types::{ErrorKind, SandboxId, Timestamp};
use serde::Deserialize;

pub use self::relay::has_processes;
use crate::failure::{Failure, Outcome, Query};
use crate::keys::{Purpose, are_equal, signature};
use crate::listener::InUse;
use crate::user::{User, header};
use crate::{Gateway, Shared, e2b};

/// The methods of envd that change nothing.
const READING: [&str; 8] = [
    "List",
    "Connect",
    "Stat",
    "ListDir",
    "WatchDir",
    "CreateWatcher",
    "GetWatcherEvents",
    "RemoveWatcher",
];

pub struct Address {
    sandbox: String,
    port: u16,
    way: Way,
}

enum Way {
    /// With the SDK's headers, at the gateway's own origin.
    Headers,
    /// At `PORT-ID.DOMAIN` or `PORT-ID.KEY.DOMAIN`, an origin of its own.
    Host { key: Option<String> },
}

/// E2B's SDKs take 502 for a sandbox that is not running.
fn gone(id: &str) -> Failure {
    Failure::new(StatusCode::BAD_GATEWAY, hosted::missing(id))
}

fn without_port(host: &str) -> &str {
    host.rsplit_once(':').map_or(host, |(name, _)| name)
}

impl Address {
    /// `None` for a request to the gateway itself.
    pub fn of(gateway: &Gateway, headers: &HeaderMap) -> Outcome<Option<Self>> {
        let host = without_port(header(headers, "host").unwrap_or_default())
            .trim_end_matches('.')
            .to_lowercase();
        let labels = host
            .strip_suffix(without_port(&gateway.ports_domain))
            .and_then(|rest| rest.strip_suffix('.'));
        let (first, key) = labels.map_or(("", None), |all| {
            all.split_once('.').map_or((all, None), |(first, key)| (first, Some(key.into())))
        });
        if let Some((Ok(port), Ok(id))) =
            first.split_once('-').map(|(port, id)| (port.parse(), id.parse::<SandboxId>()))
        {
            return Ok(Some(Self { sandbox: id.to_string(), port, way: Way::Host { key } }));
        }
        let Some(sandbox) = header(headers, "e2b-sandbox-id") else { return Ok(None) };
        let port = header(headers, "e2b-sandbox-port").map_or(Ok(ENVD_PORT), str::parse);
        Ok(Some(Self {
            sandbox: sandbox.into(),
            port: port.map_err(|_| Failure::bad("E2b-Sandbox-Port is not a port"))?,
            way: Way::Headers,
        }))
    }

    pub async fn forward(self, gateway: Arc<Gateway>, request: Request) -> Outcome<Response> {
        let [in_header, access] = ["e2b-traffic-access-token", "x-access-token"]
            .map(|name| header(request.headers(), name).map(str::to_owned));
        let in_use = InUse::of(request.extensions());
        let (key, purpose) = match &self.way {
            _ if self.port == ENVD_PORT => (access, Purpose::Envd),
            Way::Headers if access.is_some() => (access, Purpose::Envd),
            Way::Host { key } if in_header.is_none() => (key.clone(), Purpose::Traffic),
            _ => (in_header.clone(), Purpose::Traffic),
        };
        let (user, sandbox) = match (key, &self.way) {
            (Some(key), _) => self.admit(gateway, &key, purpose, in_use).await?,
            (None, Way::Host { .. }) if self.port != ENVD_PORT => {
                self.admit_public(gateway, in_use).await?
            }
            (None, _) => return Err(wrong_key()),
        };
        let is_in_host = matches!(purpose, Purpose::Traffic) && in_header.is_none();
        if is_in_host && sandbox.settings.port_access == PortAccess::Header {
            return Err(Failure::new(
                StatusCode::FORBIDDEN,
                "this sandbox wants its traffic token in the header e2b-traffic-access-token",
            ));
        }
        pass_on(user, sandbox, self.port, matches!(self.way, Way::Host { .. }), request).await
    }

    /// A key that is wrong and a sandbox of another user's look the same as one that has ended.
    async fn admit(
        &self,
        gateway: Arc<Gateway>,
        key: &str,
        purpose: Purpose,
        in_use: Option<InUse>,
    ) -> Outcome<(User, Sandbox)> {
        let token = gateway.token_of(key).await?.ok_or_else(wrong_key)?;
        let client = gateway.operator().await.for_user(Some(&token.user))?;
        let sandbox = match hosted::find_live(&client, &self.sandbox).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Err(gone(&self.sandbox)),
            found => found?,
        };
        if !are_equal(key, &gateway.key(&sandbox, token.id, purpose).await?) {
            return Err(gone(&self.sandbox));
        }
        Ok((User::admit(gateway, token, in_use).await?, sandbox))
    }

    async fn admit_public(
        &self,
        gateway: Arc<Gateway>,
        in_use: Option<InUse>,
    ) -> Outcome<(User, Sandbox)> {
        let found = hosted::find_live(&gateway.operator().await, &self.sandbox).await.ok();
        let sandbox = found.filter(|it| it.settings.port_access == PortAccess::Public);
        let (owner, sandbox) = sandbox.and_then(|it| Some((it.owner.clone()?, it))).ok_or_else(|| {
            Failure::new(StatusCode::FORBIDDEN, "no public sandbox is here; give its traffic token in the header e2b-traffic-access-token")
        })?;
        Ok((User::admit(gateway, Token::for_visitors(owner), in_use).await?, sandbox))
    }
}

fn wrong_key() -> Failure {
    Failure::new(
        StatusCode::UNAUTHORIZED,
        "the sandbox's access token is missing or wrong, or the token that it was made with is no longer good",
    )
}

async fn pass_on(
    user: User,
    mut sandbox: Sandbox,
    port: u16,
    has_own_origin: bool,
    request: Request,
) -> Outcome<Response> {
    let path = &*request.uri().path().to_owned();
    let only_reads = request.method() == Method::GET && matches!(path, "/health" | "/files")
        || path.rsplit_once('/').is_some_and(|(_, method)| READING.contains(&method));
    if port != ENVD_PORT || !only_reads {
        user.require_write()?;
    }
    if !sandbox.settings.can_run() && sandbox.settings.resumes && !user.token.read_only {
        let _turn = user.turn().await;
        sandbox = user
            .client
            .call_at(&sandbox, Prolong { sandbox: sandbox.id, expires_at: e2b::expiry(None) })
            .await?;
    }
    if !sandbox.settings.can_run() {
        return Err(Failure::new(
            StatusCode::BAD_GATEWAY,
            format!(
                "{}, or is paused; `connect` resumes one",
                hosted::missing(&sandbox.id.to_string())
            ),
        ));
    } else if port == ENVD_PORT && path == "/health" {
        // That needs no process.
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    user.clone().attend(relay::exchange(user, sandbox, port, has_own_origin, request)).await
}

#[derive(Deserialize)]
pub struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// Every key to every sandbox, since a signed URL names none.
pub struct Signers {
    as_of: Instant,
    all: Vec<(String, Arc<Token>, Arc<Sandbox>)>,
}

impl Signers {
    /// All who wait at one time share one listing, so a flood of wrong signatures makes no queue.
    async fn now(gateway: &Gateway) -> Outcome<Arc<Self>> {
        let asked = Instant::now();
        let mut newest = gateway.signers.lock().await;
        if let Some(fresh) = newest.as_ref().filter(|it| it.as_of >= asked) {
            return Ok(Arc::clone(fresh));
        }
        let (as_of, mut all) = (Instant::now(), Vec::new());
        let tokens = Vec::from_iter(
            tokens(&gateway.client).await?.into_iter().filter(|it| !it.has_expired()).map(Arc::new),
        );
        let down = runs::nodes_down(&gateway.client).await?;
        let sandboxes = gateway.operator().await.sandboxes().await?;
        for sandbox in sandboxes.into_iter().filter(|it| !down.contains(&it.node)) {
            let sandbox = Arc::new(sandbox);
            for token in &tokens {
                if sandbox.owner.as_ref() == Some(&token.user)
                    && hosted::is_live(&sandbox)
                    && let Ok(key) = gateway.key(&sandbox, token.id, Purpose::Envd).await
                {
                    all.push((key, Arc::clone(token), Arc::clone(&sandbox)));
                }
            }
        }
        Ok(Arc::clone(newest.insert(Arc::new(Self { as_of, all }))))
    }
}

/// `/files` with no header, at a URL that an SDK has signed.
pub async fn signed(
    State(gateway): Shared,
    Query(signed): Query<Signed>,
    request: Request,
) -> Outcome<Response> {
    let given = signed.signature.as_deref().ok_or_else(wrong_key)?;
    if signed
        .signature_expiration
        .is_some_and(|at| at < (Timestamp::now().millis() / 1000).cast_signed())
    {
        return Err(Failure::new(StatusCode::UNAUTHORIZED, "signature is already expired"));
    }
    let (operation, expiry) = (
        if request.method() == Method::GET { "read" } else { "write" },
        signed.signature_expiration.map(|at| at.to_string()),
    );
    let signers = Signers::now(&gateway).await?;
    for (key, token, sandbox) in &signers.all {
        let parts =
            [&signed.path, operation, &signed.username, key].into_iter().chain(expiry.as_deref());
        if are_equal(given, &signature(&Vec::from_iter(parts))) {
            let user =
                User::admit(gateway, Token::clone(token), InUse::of(request.extensions())).await?;
            return pass_on(user, Sandbox::clone(sandbox), ENVD_PORT, false, request).await;
        }
    }
    Err(Failure::new(StatusCode::UNAUTHORIZED, "the signature is wrong, or its sandbox has ended"))
}
