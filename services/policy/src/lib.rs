//! The policy service: the only writer of a sandbox's layers, of what it trusts, and of users' tokens and quotas.
//!
//! Its whole state is the newest event of each of its subjects, so any replica can answer. It must
//! not know files, snapshots or runs, and it calls no other service.

mod users;

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_config::Environment;
use sandkeep_policy::{Layer, LayerName};
use sandkeep_policy_formats::{base, compile};
use sandkeep_protocol::event::{Data, EventData, PolicyTrusted};
use sandkeep_protocol::policy::{
    ChangeLayers, Get, GetTrust, Init, Replace, Revision, Trust, user_wide,
};
use sandkeep_protocol::users::account;
use sandkeep_protocol::{Service, subject};
use sandkeep_rpc::Link;
use sandkeep_service::{CONFLICT_RETRIES, Router, Serving};
use sandkeep_types::{Digest, Error, ErrorKind, Result, SandboxId, did_you_mean, some_of};

pub async fn start(link: Link, environment: Environment) -> Result<Serving> {
    if environment.nats_url.is_some() {
        split_log(&link, environment.nats.streams).await?;
    }
    let router = Router::new(Service::Policy, Arc::new(()))
        .route(get)
        .route(init)
        .route(change)
        .route(replace)
        .route(trust)
        .route(trusted)
        .route(users::create_token)
        .route(users::revoke_token)
        .route(users::set_quota);
    router.serve(link, |_| async {}).await
}

/// Replicas that start together may each try.
async fn split_log(link: &Link, streams: u8) -> Result<()> {
    let mut retries = 0..CONFLICT_RETRIES;
    loop {
        match link.split_log(streams).await {
            Err(error) if error.kind == ErrorKind::Conflict && retries.next().is_some() => {}
            split => return split.map_err(|error| error.context("cannot split the log")),
        }
    }
}

async fn get(_: Arc<()>, link: Link, call: Get) -> Result<Revision> {
    Ok(link.policy_of(call.sandbox).await?.0)
}

async fn init(state: Arc<()>, link: Link, call: Init) -> Result<()> {
    let layers = with_new_base(
        link.policy_of(link.caller().map_or_else(user_wide, account).id).await?.0.layers,
    );
    replace(state, link, Replace { sandbox: call.sandbox, layers }).await.map(drop)
}

async fn change(_: Arc<()>, link: Link, call: ChangeLayers) -> Result<Revision> {
    if link.caller().is_some() {
        sandkeep_policy_formats::check_hosted(&call.add)?;
    }
    let mut retries = 0..CONFLICT_RETRIES;
    loop {
        let (before, expect) = link.policy_of(call.sandbox.id).await?;
        let after = Revision::of(changed(before.layers, &call)?);
        if call.dry_run || after.digest == before.digest {
            return Ok(after);
        }
        match link.append(&call.sandbox, &after, expect).await {
            Err(error) if error.kind == ErrorKind::Conflict && retries.next().is_some() => {}
            appended => return appended.map(|_| after),
        }
    }
}

fn changed(mut layers: Vec<Layer>, call: &ChangeLayers) -> Result<Vec<Layer>> {
    for name in &call.remove {
        if *name == LayerName::base() {
            return Err(Error::refused("the base layer cannot be removed")
                .hint("add a preset that denies what you do not want; a deny beats every grant"));
        }
        if layers.iter().all(|layer| layer.name != *name) {
            let names: Vec<_> = layers.iter().map(|layer| &layer.name).collect();
            let (sandbox, guess) = (&call.sandbox.name, did_you_mean(name.as_str(), &names));
            return Err(Error::not_found(format!("{sandbox} has no layer {name}{guess}"))
                .hint(format!("it has {}", some_of(&names))));
        }
    }
    layers.retain(|layer| !call.remove.contains(&layer.name));
    for layer in &call.add {
        layers.retain(|old| old.name != layer.name);
        layers.push(layer.clone());
    }
    let layers = with_new_base(layers);
    compile(&layers)?;
    Ok(layers)
}

/// A change also brings in the base of the running release. Only a restore brings back an old one.
fn with_new_base(mut layers: Vec<Layer>) -> Vec<Layer> {
    layers.retain(|layer| layer.name != LayerName::base());
    layers.push(base());
    layers
}

async fn replace(_: Arc<()>, link: Link, call: Replace) -> Result<Revision> {
    compile(&call.layers)?;
    let wanted = Revision::of(call.layers);
    if link.policy_of(call.sandbox.id).await?.0.digest != wanted.digest {
        link.append(&call.sandbox, &wanted, Expect::Any).await?;
    }
    Ok(wanted)
}

async fn trust(_: Arc<()>, link: Link, call: Trust) -> Result<()> {
    if trusted_digest(&link, call.sandbox.id).await? != call.digest {
        link.append(&call.sandbox, &PolicyTrusted { digest: call.digest }, Expect::Any).await?;
    }
    Ok(())
}

async fn trusted(_: Arc<()>, link: Link, call: GetTrust) -> Result<Option<Digest>> {
    trusted_digest(&link, call.sandbox).await
}

async fn trusted_digest(link: &Link, sandbox: SandboxId) -> Result<Option<Digest>> {
    let (event, _) = link.last(subject::event(sandbox, PolicyTrusted::TYPE)).await?;
    Ok(match event.map(|event| event.data) {
        Some(Data::PolicyTrusted(trusted)) => trusted.digest,
        _ => None,
    })
}
