//! Presets for the registries that a project fetches from.

use std::io::{IsTerminal, stdin};

use clap::Args;
use sandkeep_operations::policy;
use sandkeep_operations::presets::{self, Proposal};
use sandkeep_types::{Result, some_of};

use super::policy::report_enforced;
use crate::context::Context;
use crate::output::{BOLD, DIM, Out, answer};
use crate::question::agrees;

/// Propose presets for this project, from its lock files
///
/// It looks at the top of the project and two levels down. On a terminal it asks before it adds
/// them; elsewhere it only proposes, unless you give --yes.
#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep init\n  sandkeep init --yes")]
pub struct Init {
    /// Add the presets without asking
    #[arg(short, long)]
    yes: bool,
}

impl Init {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find().await?;
        let mut proposals = presets::propose(context.session(), sandbox).await?;
        let new = proposals.presets.iter().filter(|one| !one.in_policy);
        let add: Vec<_> = new.map(|one| one.layer.clone()).collect();
        let names = some_of(&add.iter().map(|layer| &layer.name).collect::<Vec<_>>());
        if !context.json {
            print(&proposals.presets)?;
        }
        let can_ask = !context.json && stdin().is_terminal();
        proposals.changed =
            !add.is_empty() && (self.yes || can_ask && agrees(&format!("add {names}?"))?);
        let outcome = if proposals.changed {
            let sandbox = context.find_or_create().await?;
            report_enforced(&policy::add(&context.client, &sandbox, add).await?.live_runs, true)?;
            proposals.presets.iter_mut().for_each(|one| one.in_policy = true);
            format!(
                "Added {names} to the policy of {}; {} has the rules",
                sandbox.name,
                context.suggest("policy show")
            )
        } else if proposals.presets.is_empty() {
            let list = context.suggest("policy list --available");
            format!("Found no lock file in {}; {list} has the presets", proposals.workspace)
        } else if add.is_empty() {
            "The policy already has all that".to_owned()
        } else {
            format!("Nothing was changed; {} adds {names}", context.suggest("init --yes"))
        };
        answer(context.json, &proposals, outcome)
    }
}

fn print(proposals: &[Proposal]) -> Result<()> {
    let mut out = Out::new();
    for Proposal { layer, files, in_policy, .. } in proposals {
        let name = out.paint(BOLD, format!("{:10}", layer.name.as_str()));
        let present = if *in_policy { "; in the policy already" } else { "" };
        out.line(format!("{name}{}", presets::description(layer)))?;
        out.line(out.paint(DIM, format!("{:10}for {}{present}", "", some_of(files))))?;
    }
    out.flush()
}
