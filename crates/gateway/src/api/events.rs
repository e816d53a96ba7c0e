//! A user's part of the event log, as server-sent events.

use std::collections::HashMap;
use std::time::Duration;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::{TryStreamExt, stream};
use sandkeep_client::{Client, require_reached};
use sandkeep_protocol::event::{Data, EventData, Header, SandboxCreated};
use sandkeep_protocol::log::LogSplit;
use sandkeep_protocol::subject;
use sandkeep_protocol::users::account;
use sandkeep_types::{Error, Position, Result, SandboxId};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Deserialize;
use serde_json::{Value, json};

use super::routes::Described;
use crate::failure::{Failure, Outcome, Query};
use crate::user::{User, header};

const KEEPALIVE: Duration = Duration::from_secs(20);
const MAX_REMEMBERED: usize = 4096;

/// Which events a client's caller may read.
pub struct Visibility {
    client: Client,
    is_theirs: HashMap<SandboxId, bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WhichEvents {
    /// Only those of the sandbox with this id.
    #[schemars(regex(pattern = "^[0-9a-fA-F]{24}$"), with = "Option<String>")]
    sandbox: Option<SandboxId>,
    /// Only those after the event that had this `id`. The header `Last-Event-ID` goes before it.
    #[schemars(regex(pattern = "^[0-9]{1,19}(,[0-9]{1,19})*$"), with = "Option<String>")]
    since: Option<Position>,
    /// Go on as they come.
    follow: Option<bool>,
}

pub struct LastEventId(Option<Position>);

pub struct EventStream(Body);

impl Visibility {
    pub fn new(client: &Client) -> Self {
        let own_account = client.link().caller().map(|user| (account(user).id, true));
        Self { client: client.clone(), is_theirs: own_account.into_iter().collect() }
    }

    /// The log says who owns a sandbox, also after that is gone.
    pub async fn allows(&mut self, event: &Header) -> Result<bool> {
        let link = self.client.link();
        // Every reader must know which partitions there are.
        if link.may_see(event.caller.as_ref()) || event.kind == LogSplit::TYPE {
            return Ok(true);
        } else if let Some(known) = self.is_theirs.get(&event.sandbox_id) {
            return Ok(*known);
        }
        let created = link
            .last(subject::event(event.sandbox_id, SandboxCreated::TYPE))
            .await?
            .0
            .map(|it| it.data);
        let Some(Data::SandboxCreated(created)) = created else { return Ok(false) };
        let is_theirs = link.may_see(created.owner.as_ref());
        if self.is_theirs.len() < MAX_REMEMBERED {
            self.is_theirs.insert(event.sandbox_id, is_theirs);
        }
        Ok(is_theirs)
    }
}

impl<S: Sync> FromRequestParts<S> for LastEventId {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        header(&parts.headers, "last-event-id")
            .map(str::parse)
            .transpose()
            .map(Self)
            .map_err(|_| Failure::bad("Last-Event-ID is not an event's id"))
    }
}

impl Described for LastEventId {}

impl Described for EventStream {
    fn describe(operation: &mut Value, _: &mut SchemaGenerator) {
        let description = "Each event has as `data` the JSON that `sandkeep events --json` prints. Its `id` is its `seq`, and in a split log also the last of each other stream";
        operation["responses"]["200"] =
            json!({ "description": description, "content": { "text/event-stream": {} } });
    }
}

impl IntoResponse for EventStream {
    fn into_response(self) -> Response {
        ([("content-type", "text/event-stream"), ("cache-control", "no-store")], self.0)
            .into_response()
    }
}

pub async fn stream(
    user: User,
    LastEventId(last): LastEventId,
    Query(which): Query<WhichEvents>,
) -> Outcome<EventStream> {
    let filter = which.sandbox.map_or(subject::ALL_EVENTS.into(), |id| subject::event(id, ">"));
    let (link, after) = (user.client.link(), last.or(which.since).unwrap_or_default());
    require_reached(link, &after).await?;
    let events = link.events_after(&filter, &after, which.follow == Some(true)).await?;
    let texts = stream::try_unfold(
        (events, Visibility::new(&user.client), after),
        async |(mut events, mut visibility, mut position)| {
            let due = tokio::time::Instant::now() + KEEPALIVE;
            let text = loop {
                let Ok(next) = tokio::time::timeout_at(due, events.try_next()).await else {
                    break ":\n\n".into();
                };
                let Some(event) = next? else { return Ok::<_, Error>(None) };
                if visibility.allows(&event.header).await? {
                    position.advance(event.seq);
                    break format!("id: {position}\ndata: {}\n\n", json!(event));
                }
            };
            Ok(Some((text, (events, visibility, position))))
        },
    );
    Ok(EventStream(Body::from_stream(texts)))
}
