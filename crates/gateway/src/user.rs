//! Who is asking, and their share of the gateway.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Extensions, HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use sandkeep_client::Client;
use sandkeep_operations::users::{Token, authenticate};
use sandkeep_operations::{Session, Silent, hosted};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Error, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::{Failure, Outcome};
use crate::listener::InUse;
use crate::{Gateway, Shared};

/// Streams count too.
const MAX_REQUESTS: usize = 512;
const MAX_OPERATIONS: usize = 4;
pub const MAX_CHANNELS: usize = 64;
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// An answer of at most this size is sent at once, so nobody looks after it.
const SMALL: u64 = 64 << 10;

/// What one user may have under way.
pub struct Share {
    requests: Arc<Semaphore>,
    /// Further ones wait here, and not in the node's queues in front of other users' work.
    operations: Arc<Semaphore>,
    /// The command line's connections, and the questions on all of them. Each can hold megabytes.
    pub channels: Arc<Semaphore>,
    pub questions: Arc<Semaphore>,
}

/// A request's user. The request counts against their share for as long as a clone of this lives.
#[derive(Clone)]
pub struct User {
    pub gateway: Arc<Gateway>,
    pub token: Token,
    /// Its requests name them as the caller.
    pub client: Client,
    pub share: Arc<Share>,
    _held: Arc<(OwnedSemaphorePermit, Option<Arc<()>>)>,
}

pub fn unauthorized() -> Failure {
    Failure::new(
        StatusCode::UNAUTHORIZED,
        "the token is missing or wrong, has expired, or was revoked; the operator makes one with `sandkeep token create USER`",
    )
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl User {
    pub async fn admit(
        gateway: Arc<Gateway>,
        token: Token,
        in_use: Option<InUse>,
    ) -> Outcome<Self> {
        let new = || {
            Arc::new(Share {
                requests: Semaphore::new(MAX_REQUESTS).into(),
                operations: Semaphore::new(MAX_OPERATIONS).into(),
                channels: Semaphore::new(MAX_CHANNELS).into(),
                questions: Semaphore::new(3 * MAX_CHANNELS).into(),
            })
        };
        let share = Arc::clone(
            gateway
                .shares
                .lock()
                .entry((token.user.clone(), token.is_for_visitors()))
                .or_insert_with(new),
        );
        let held = Arc::new((share.place(&token)?, in_use.and_then(|it| it.0.upgrade())));
        let client = gateway.operator().await.for_user(Some(&token.user))?;
        Ok(Self { gateway, token, client, share, _held: held })
    }

    pub fn require_write(&self) -> Result<()> {
        match self.token.read_only {
            true => Err(Error::refused("this token is read-only")
                .hint("use one that was made without --read-only")),
            false => Ok(()),
        }
    }

    /// One of theirs that has not ended, with a client for its node.
    pub async fn sandbox(&self, id: &str) -> Result<(Sandbox, Client)> {
        let sandbox = hosted::find_live(&self.client, id).await?;
        let client = self.client.on_node(&sandbox.node);
        Ok((sandbox, client))
    }

    /// Waits for their turn to change something.
    pub async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.share.operations).acquire_owned().await.ok()
    }

    /// Once it has begun, it is finished even if the client goes away.
    pub async fn perform<T: Send + 'static>(
        &self,
        client: Client,
        work: impl AsyncFnOnce(Session<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn().await;
        let task = self.gateway.threads.spawn_pinned(async move || {
            let done = work(Session { client: &client, workspace: None, observer: &Silent }).await;
            drop(turn);
            done
        });
        task.await.map_err(|cause| Error::failed(cause.to_string()))?
    }

    /// Returns when the token is no longer good.
    pub async fn dismissal(self) {
        loop {
            tokio::time::sleep(LOOK_AGAIN).await;
            if self.token.has_lapsed(&self.gateway.client).await {
                return;
            }
        }
    }

    /// The request, and then its answer's body, are cut off with the token.
    pub async fn attend(
        self,
        answer: impl Future<Output = Outcome<Response>>,
    ) -> Outcome<Response> {
        let mut dismissal = Box::pin(self.dismissal());
        let response = tokio::select! { response = answer => response?, () = &mut dismissal => return Err(unauthorized()) };
        if response.body().size_hint().exact().is_some_and(|size| size <= SMALL) {
            return Ok(response);
        }
        Ok(response.map(|body| {
            let chunks = body.into_data_stream().map(Some).chain(stream::iter([None]));
            let cut =
                dismissal.map(|()| Some(Err(axum::Error::new("the token is no longer good"))));
            Body::from_stream(
                stream::select(chunks, cut.into_stream())
                    .scan((), |(), chunk| std::future::ready(chunk)),
            )
        }))
    }
}

impl Share {
    fn place(&self, token: &Token) -> Outcome<OwnedSemaphorePermit> {
        Arc::clone(&self.requests).try_acquire_owned().map_err(|_| {
            Failure::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!(
                    "{} has {MAX_REQUESTS} requests and streams under way, which is the limit",
                    token.user
                ),
            )
        })
    }
}

impl InUse {
    pub fn of(extensions: &Extensions) -> Option<Self> {
        extensions.get().cloned()
    }
}

/// In front of every route that takes a user's own token.
pub async fn with_token(
    State(gateway): Shared,
    mut request: Request,
    next: Next,
) -> Outcome<Response> {
    let headers = request.headers();
    let bearer = header(headers, "authorization")
        .and_then(|it| it.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let text = header(headers, "x-api-key")
        .or(bearer.map(|(_, token)| token))
        .unwrap_or_default()
        .trim()
        .to_owned();
    let token = authenticate(&gateway.client, &text).await?.ok_or_else(unauthorized)?;
    let user = User::admit(gateway, token, InUse::of(request.extensions())).await?;
    let words = Vec::from_iter(request.uri().path().split('/'));
    let is_connect = request.method() == Method::POST
        && matches!(
            words[..],
            ["", "sandboxes", _, "connect"] | ["", "v2", "sandboxes", _, "connect"]
        );
    // `connect` is how an SDK gets at a sandbox's files, and looks at the token itself.
    if ![Method::GET, Method::HEAD].contains(request.method()) && !is_connect {
        user.require_write()?;
    }
    request.extensions_mut().insert(user.clone());
    user.attend(next.run(request).map(Ok)).await
}

impl<S: Sync> FromRequestParts<S> for User {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        parts.extensions.remove().ok_or_else(unauthorized)
    }
}
