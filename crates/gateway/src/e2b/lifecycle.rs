//! Making a sandbox, keeping it for longer, copying it and ending it.

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use sandkeep_operations::hosted;
use sandkeep_protocol::settings::{Ending, Prolong, Settings};
use serde::Serialize;

use super::messages::{Info, Network, NewSandbox, SnapshotInfo, Wishes, expiry, keeps_no_memory};
use crate::failure::{Body, Failure, Id, Outcome};
use crate::proxy::has_processes;
use crate::user::{User, header};

const MAX_FORKS: u32 = 20;

type Created<T> = Outcome<(StatusCode, Json<T>)>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Forked {
    Sandbox(Box<Info>),
    Error(Failure),
}

pub async fn create(
    user: User,
    headers: HeaderMap,
    Body(mut wanted): Body<NewSandbox>,
) -> Created<Info> {
    let (settings, network) = wanted.settings()?;
    let new = hosted::NewSandbox {
        idempotency_key: header(&headers, "idempotency-key").map(Into::into),
        template: wanted.template_id.unwrap_or("base".into()),
        variables: wanted.env_vars.unwrap_or_default(),
        settings,
        network,
    };
    let sandbox = user
        .perform(user.client.clone(), async |session| hosted::create(session, new).await)
        .await?;
    Ok((StatusCode::CREATED, Json(Info::for_user(&user, sandbox).await?)))
}

/// It resumes a sandbox that is paused, and never brings the end of one nearer.
pub async fn connect(user: User, Id(id): Id, Body(wishes): Body<Wishes>) -> Created<Info> {
    let (mut sandbox, client) = user.sandbox(&id).await?;
    wishes.others.check()?;
    let (is_running, expires_at) = (sandbox.settings.can_run(), expiry(wishes.timeout));
    let ends_sooner =
        sandbox.settings.expires_at.is_some() && sandbox.settings.expires_at < expires_at;
    if !is_running || ends_sooner && !user.token.read_only {
        user.require_write()?;
        let _turn = user.turn().await;
        sandbox = client.call_at(&sandbox, Prolong { sandbox: sandbox.id, expires_at }).await?;
    }
    Ok((
        if is_running { StatusCode::OK } else { StatusCode::CREATED },
        Json(Info::for_user(&user, sandbox).await?),
    ))
}

pub async fn set_timeout(
    user: User,
    Id(id): Id,
    Body(wishes): Body<Wishes>,
) -> Outcome<StatusCode> {
    let (sandbox, client) = user.sandbox(&id).await?;
    if !sandbox.settings.can_run() {
        return Err(paused());
    }
    let _turn = user.turn().await;
    client
        .call_at(&sandbox, Prolong { sandbox: sandbox.id, expires_at: expiry(wishes.timeout) })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

fn paused() -> Failure {
    Failure::new(StatusCode::CONFLICT, "the sandbox is paused; `connect` resumes it")
}

pub async fn kill(user: User, Id(id): Id) -> Outcome<StatusCode> {
    let (sandbox, client) = user.sandbox(&id).await?;
    user.perform(client, async move |session| {
        hosted::end(session.client, &sandbox, Ending::Discard).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B keeps the processes unless it is told not to. So here none is stopped without being told.
pub async fn pause(user: User, Id(id): Id, Body(wishes): Body<Wishes>) -> Outcome<StatusCode> {
    let (sandbox, client) = user.sandbox(&id).await?;
    wishes.others.check()?;
    if sandbox.settings.paused {
        return Err(paused());
    } else if wishes.memory != Some(false) && has_processes(&user, &sandbox).await? {
        return Err(keeps_no_memory()
            .context("a pause would end the processes that are running")
            .into());
    }
    user.perform(client, async move |session| {
        hosted::end(session.client, &sandbox, Ending::Pause).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn fork(user: User, Id(id): Id, Body(wishes): Body<Wishes>) -> Created<Vec<Forked>> {
    let ((source, client), count) = (user.sandbox(&id).await?, wishes.count.unwrap_or(1));
    wishes.others.check()?;
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Failure::bad(format!("count must be from 1 to {MAX_FORKS}")));
    }
    let mut forks = Vec::new();
    for _ in 0..count {
        let on_expiry = if source.settings.on_expiry == Ending::Pause {
            Ending::Pause
        } else {
            Ending::Discard
        };
        let (source, settings) = (
            source.clone(),
            Settings {
                expires_at: expiry(wishes.timeout),
                on_expiry,
                paused: false,
                ..source.settings.clone()
            },
        );
        forks.push(
            match user
                .perform(client.clone(), async move |session| {
                    hosted::fork(session.client, &source, settings).await
                })
                .await
            {
                Ok(fork) => Forked::Sandbox(Info::for_user(&user, fork).await?.into()),
                Err(error) => Forked::Error(error.into()),
            },
        );
    }
    Ok((StatusCode::CREATED, Json(forks)))
}

pub async fn set_network(
    user: User,
    Id(id): Id,
    Body(network): Body<Network>,
) -> Outcome<StatusCode> {
    let ((sandbox, client), rules) = (user.sandbox(&id).await?, network.rules()?);
    user.perform(client, async move |session| {
        hosted::set_network(session.client, &sandbox, rules).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn snapshot(user: User, Id(id): Id, Body(wishes): Body<Wishes>) -> Created<SnapshotInfo> {
    let (sandbox, client) = user.sandbox(&id).await?;
    wishes.others.check()?;
    if wishes.memory == Some(true) && has_processes(&user, &sandbox).await? {
        return Err(keeps_no_memory().into());
    }
    let _turn = user.turn().await;
    Ok((
        StatusCode::CREATED,
        Json(hosted::take_snapshot(&client, &sandbox, wishes.name).await?.into()),
    ))
}

pub async fn delete_snapshot(user: User, Id(id): Id) -> Outcome<StatusCode> {
    user.perform(user.client.clone(), async move |session| {
        hosted::delete_snapshot(session.client, &id).await
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}
