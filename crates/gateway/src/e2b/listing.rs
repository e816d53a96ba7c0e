//! Finding a user's sandboxes and snapshots, a page at a time.

use axum::Json;
use axum::extract::RawQuery;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use sandkeep_operations::hosted;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::Timestamp;
use serde::Serialize;

use super::messages::{Info, SnapshotInfo};
use crate::failure::{Failure, Id, Outcome};
use crate::user::User;

const MAX_PAGE: usize = 100;

/// A name may come more than once.
struct Parameters(Vec<(String, String)>);

impl Parameters {
    fn new(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    /// Each item has a text that sorts as its place does. The token is that of the last one that was sent.
    fn page<T: Serialize>(&self, mut items: Vec<(String, T)>) -> Outcome<Response> {
        let limit = self
            .get("limit")
            .map_or(Ok(MAX_PAGE), str::parse)
            .map_err(|_| Failure::bad("limit is not a number"))?;
        let order =
            |a: &str, b: &str| if self.get("order") == Some("asc") { a.cmp(b) } else { b.cmp(a) };
        items.retain(|(place, _)| {
            self.get("nextToken").is_none_or(|last| order(place, last).is_gt())
        });
        items.sort_by(|a, b| order(&a.0, &b.0));
        let has_more = items.drain(limit.clamp(1, MAX_PAGE).min(items.len())..).count() > 0;
        let token =
            items.last().filter(|_| has_more).map(|(place, _)| [("x-next-token", place.clone())]);
        Ok((token, Json(Vec::from_iter(items.into_iter().map(|(_, item)| item)))).into_response())
    }
}

pub async fn sandbox(user: User, Id(id): Id) -> Outcome<Json<Info>> {
    Ok(Json(Info::for_user(&user, user.sandbox(&id).await?.0).await?))
}

pub async fn sandboxes(user: User, RawQuery(query): RawQuery) -> Outcome<Response> {
    let wanted = Parameters::new(&query.unwrap_or_default());
    // The SDKs encode each key and value once more.
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let labels = Parameters::new(wanted.get("metadata").unwrap_or_default());
    let after = wanted.get("startedAfter").map(moment).transpose()?;
    let is_wanted = |one: &Sandbox| {
        let has = |(key, value): &(String, String)| {
            one.settings.labels.get(&decoded(key)) == Some(&decoded(value))
        };
        hosted::is_live(one)
            && labels.0.iter().all(has)
            && after.is_none_or(|after| one.created_at >= after)
    };
    let states = Vec::from_iter(wanted.all("state").flat_map(|list| list.split(',')));
    let _turn = user.turn().await;
    let found = user.client.sandboxes().await?.into_iter().filter(is_wanted);
    let found =
        found.map(|one| (format!("{:020}-{}", one.created_at.millis(), one.id), Info::from(one)));
    let is_meant = |info: &Info| {
        (states.is_empty() || states.contains(&info.state))
            && wanted.get("template").is_none_or(|name| name == info.template_id)
    };
    wanted.page(found.filter(|(_, info)| is_meant(info)).collect())
}

/// Unlike a [`Timestamp`], it may be in any time zone.
fn moment(text: &str) -> Outcome<Timestamp> {
    let time = chrono::DateTime::parse_from_rfc3339(text)
        .map_err(|cause| Failure::bad(format!("startedAfter is not a time: {cause}")))?;
    Ok(std::time::SystemTime::from(time).into())
}

pub async fn snapshots(user: User, RawQuery(query): RawQuery) -> Outcome<Response> {
    let (wanted, _turn) = (Parameters::new(&query.unwrap_or_default()), user.turn().await);
    let mut found = hosted::snapshots(&user.client, wanted.get("sandboxID")).await?;
    found.retain(|one| wanted.get("name").is_none_or(|name| one.is_called(name)));
    wanted.page(
        found
            .into_iter()
            .map(|one| {
                (format!("{:020}-{}", one.created_at.millis(), one.id()), SnapshotInfo::from(one))
            })
            .collect(),
    )
}
