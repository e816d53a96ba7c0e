//! Trying what Sandkeep relies on.

use clap::Args;
use sandkeep_confine::APPARMOR_PROFILE;
use sandkeep_operations::doctor::{self, Finding, State};
use sandkeep_types::{Error, Result};
use serde::Serialize;

use crate::Global;
use crate::output::{CYAN, DIM, GREEN, Out, RED, YELLOW, answer, word};

/// Try each thing that Sandkeep relies on, and print the cure for what is missing
///
/// At the end it runs a command confined, undoes it, and starts each agent's CLI with no network.
/// All that is in a scratch directory with its own state, so no project or timeline of yours changes.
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

#[derive(Serialize)]
struct Profile {
    profile: &'static str,
}

impl Doctor {
    /// Call it with one thread.
    pub fn execute(self, global: Global) -> Result<u8> {
        if self.apparmor_profile {
            let value = Profile { profile: APPARMOR_PROFILE };
            return answer(global.json, &value, APPARMOR_PROFILE.trim_end());
        }
        if let Some(node) = global.node {
            return Err(Error::usage("`doctor` tries only the machine that it runs on")
                .hint(format!("run it on {node}; `sandkeep nodes` says which nodes are up")));
        }
        let mut out = Out::new();
        let diagnosis =
            doctor::examine(|finding| if global.json { Ok(()) } else { print(&mut out, finding) })?;
        let failed =
            diagnosis.checks.iter().filter(|one| one.state == State::Failed).map(|one| one.name);
        let verdict = match diagnosis.ready {
            true => "\nReady: `sandkeep run -- CMD` works here".to_owned(),
            false => format!("\nNot ready, for want of: {}", Vec::from_iter(failed).join(", ")),
        };
        answer(global.json, &diagnosis, verdict).map(|_| u8::from(!diagnosis.ready))
    }
}

fn print(out: &mut Out, finding: &Finding) -> Result<()> {
    let style = match finding.state {
        State::Ok => GREEN,
        State::Warning => YELLOW,
        State::Absent | State::Skipped => DIM,
        State::Failed => RED.bold(),
    };
    let state = out.paint(style, format!("{:9}", word(&finding.state)));
    out.line(format!("{state}{:12}{}", finding.name, finding.detail))?;
    if let Some(cure) = &finding.cure {
        out.line(format!("{} {cure}", out.paint(CYAN, format!("{:>20}", "cure:"))))?;
    }
    out.flush()
}
