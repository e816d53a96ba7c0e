//! The policy service: the only writer of a sandbox's layers.
//!
//! Its whole state is the newest `policy.changed` event of each sandbox, so any replica can answer.
//! It must not know files, snapshots or runs, and it calls no other service.

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_config::Environment;
use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::policy::{Get, Replace, Revision};
use sandkeep_protocol::{Service, subject};
use sandkeep_rpc::Link;
use sandkeep_service::{Router, Serving};
use sandkeep_types::{Result, SandboxId};

pub async fn start(link: Link, _: Environment) -> Result<Serving> {
    let router = Router::new(Service::Policy, Arc::new(())).route(get).route(replace);
    router.serve(link, |_| async {}).await
}

/// Until its first change, a sandbox has the base layer of the running release.
async fn newest(link: &Link, sandbox: SandboxId) -> Result<(Revision, Expect)> {
    let (event, expect) = link.last(subject::event(sandbox, Revision::TYPE)).await?;
    Ok(match event.map(|event| event.data) {
        Some(Data::PolicyChanged(revision)) => (revision, expect),
        _ => (Revision::of(vec![sandkeep_policy_formats::base()]), expect),
    })
}

async fn get(_: Arc<()>, link: Link, call: Get) -> Result<Revision> {
    Ok(newest(&link, call.sandbox).await?.0)
}

async fn replace(_: Arc<()>, link: Link, call: Replace) -> Result<Revision> {
    sandkeep_policy_formats::compile(&call.layers)?;
    let wanted = Revision::of(call.layers);
    if newest(&link, call.sandbox.id).await?.0.digest != wanted.digest {
        link.append(&call.sandbox, &wanted, Expect::Any).await?;
    }
    Ok(wanted)
}
