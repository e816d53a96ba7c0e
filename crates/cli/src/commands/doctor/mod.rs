//! Trying what Sandkeep relies on.

mod distribution;
mod finding;
mod machine;
mod peers;
mod trial;

use clap::Args;
use sandkeep_client::environment;
use sandkeep_confine::APPARMOR_PROFILE;
use sandkeep_types::{Error, Result};
use serde_json::json;

use self::distribution::Distribution;
use self::finding::{Finding, State};
use super::block_on;
use crate::Global;
use crate::output::{Out, answer};

/// Try each thing that Sandkeep relies on, and print the cure for what is missing
///
/// Last it runs a command confined and undoes it, and starts each agent's CLI there with no network.
/// That is in a scratch directory with its own state, so no project or timeline of yours changes.
///
/// It exits with 0 if commands can run confined and with checkpoints, and else with 1.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep doctor
  sandkeep doctor --apparmor-profile | sudo tee /etc/apparmor.d/sandkeep")]
pub struct Doctor {
    /// Only print the AppArmor profile that Ubuntu 24.04 and later need
    #[arg(long)]
    apparmor_profile: bool,
}

impl Doctor {
    /// Call it with one thread.
    pub fn execute(self, global: Global) -> Result<u8> {
        if self.apparmor_profile {
            let value = json!({ "profile": APPARMOR_PROFILE });
            return answer(global.json, &value, APPARMOR_PROFILE.trim_end());
        }
        if let Some(node) = global.node {
            return Err(Error::usage("`doctor` tries only the machine that it runs on")
                .hint(format!("run it on {node}; `sandkeep nodes` says which nodes are up")));
        }
        let (environment, distribution) = (environment()?, Distribution::of_this_machine());
        let (mut out, mut all) = (Out::new(), Vec::new());
        // As they come, since a server that is down takes a while to find out about.
        let mut report = |finding: Finding| {
            let printed = if global.json { Ok(()) } else { finding.print(&mut out) };
            all.push(finding);
            printed
        };
        let walls = machine::walls();
        let can_confine = walls.iter().all(|wall| wall.state != State::Failed);
        walls.into_iter().try_for_each(&mut report)?;
        report(machine::cgroups())?;
        report(machine::watches())?;
        report(machine::disk(&environment))?;
        report(machine::settings(&environment))?;
        block_on(async {
            peers::bus(&environment).await.into_iter().try_for_each(&mut report)?;
            report(peers::docker(&distribution).await)
        })?;
        trial::hold(can_confine, &distribution, &mut report)?;

        let failed = all.iter().filter(|one| one.state == State::Failed);
        let failed: Vec<_> = failed.map(|one| one.name).collect();
        let ready = failed.is_empty();
        let verdict = match ready {
            true => "\nReady: `sandkeep run -- CMD` works here".to_owned(),
            false => format!("\nNot ready, for want of: {}", failed.join(", ")),
        };
        let value = json!({ "ready": ready, "distribution": distribution.name, "checks": all });
        answer(global.json, &value, verdict).map(|_| u8::from(!ready))
    }
}
