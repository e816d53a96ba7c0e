//! Trying each thing that Sandkeep relies on.

mod distribution;
mod finding;
mod machine;
mod peers;
mod trial;

use sandkeep_client::environment;
use sandkeep_types::Result;
use serde::Serialize;

use self::distribution::Distribution;
use crate::block_on;

pub use self::finding::{Finding, State};

#[derive(Serialize)]
pub struct Diagnosis {
    /// Commands can run confined and with checkpoints.
    pub ready: bool,
    distribution: String,
    pub checks: Vec<Finding>,
}

/// Call it with one thread. `on_finding` hears of each as it comes, since a server that is down takes
/// a while to find out about.
pub fn examine(mut on_finding: impl FnMut(&Finding) -> Result<()>) -> Result<Diagnosis> {
    let (environment, distribution) = (environment()?, Distribution::of_this_machine());
    let mut checks = Vec::new();
    let mut report = |finding: Finding| on_finding(&finding).map(|()| checks.push(finding));
    let confinement = machine::confinement();
    let can_confine = confinement.iter().all(|one| one.state != State::Failed);
    confinement.into_iter().try_for_each(&mut report)?;
    report(machine::cgroups())?;
    report(machine::watches())?;
    report(machine::disk(&environment))?;
    report(machine::settings(&environment))?;
    block_on(async {
        peers::bus(&environment).await.into_iter().try_for_each(&mut report)?;
        report(peers::docker(&distribution).await)?;
        trial::hold(can_confine, &distribution, &mut report).await
    })?;
    let ready = checks.iter().all(|one| one.state != State::Failed);
    Ok(Diagnosis { ready, distribution: distribution.name, checks })
}
