//! Writing a project's `sandkeep.yaml`.

use std::io::{IsTerminal, stdin};

use clap::Args;
use sandkeep_operations::project::{self, Proposal};
use sandkeep_operations::{on_node, presets};
use sandkeep_policy_formats::ProjectGrants;
use sandkeep_types::{Result, some_of};

use super::policy::report_enforced;
use crate::context::Context;
use crate::output::{BOLD, DIM, Out, answer, say};
use crate::question::agrees;

/// Write sandkeep.yaml, with what this project's manifests, lock files and git remotes call for
///
/// It looks at the top of the project and two levels down. On a terminal it asks first; elsewhere it only
/// proposes, unless you give --yes. Commit the file, so that your team has the same policy.
#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep init\n  sandkeep init --yes --ssh --sign")]
pub struct Init {
    /// Add the presets without asking
    #[arg(short, long)]
    yes: bool,
    /// Let runs log in to the hosts of the SSH remotes with your keys, without asking
    #[arg(long)]
    ssh: bool,
    /// Let git sign with your key, without asking
    #[arg(long)]
    sign: bool,
}

impl Init {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find().await?;
        let mut found = project::propose(context.session(), sandbox).await?;
        if !context.json {
            print(&found.presets)?;
        }
        let can_ask = !context.json && !self.yes && stdin().is_terminal();
        let wants = |is_given: bool, question: String| {
            Ok::<_, sandkeep_types::Error>(is_given || can_ask && agrees(&question)?)
        };
        let new = Vec::from_iter(
            found.presets.iter().filter(|one| !one.in_policy).map(|one| one.name.clone()),
        );
        let (names, hosts, mut grants) =
            (some_of(&new), some_of(&found.ssh), ProjectGrants::default());
        if !new.is_empty() && wants(self.yes, format!("add {names}?"))? {
            grants.presets.clone_from(&new);
            found.presets.iter_mut().for_each(|one| one.in_policy = true);
        }
        if !found.ssh.is_empty()
            && wants(
                self.ssh,
                format!(
                    "let runs fetch from and push to {hosts} as you? Your SSH keys stay outside"
                ),
            )?
        {
            grants.ssh = std::mem::take(&mut found.ssh);
        }
        grants.sign = self.sign
            || found.sign
                && wants(false, "let runs sign commits as you? Your key stays outside".into())?;
        found.sign &= !grants.sign;
        found.changed = grants != ProjectGrants::default();
        if !context.json && !can_ask {
            found.ssh.first().inspect(|_| {
                say(format!(
                    "{} lets runs reach {hosts} with your SSH keys",
                    context.suggest("init --ssh")
                ))
            });
            found.sign.then(|| {
                say(format!(
                    "{} lets runs sign commits with your key",
                    context.suggest("init --sign")
                ))
            });
        }
        for to in found.registries.iter().filter(|_| !context.json) {
            say(format!(
                "the project also names the registry {to}, which {} allows",
                context.suggest(format!("policy allow {to}"))
            ));
        }
        let outcome = if found.changed {
            let added = grants
                .presets
                .iter()
                .map(ToString::to_string)
                .chain(grants.ssh.iter().map(|to| format!("SSH to {to}")));
            let added =
                Vec::from_iter(added.chain(grants.sign.then(|| "signing".into()))).join(", ");
            let (sandbox, is_live) =
                (context.find_or_create().await?, grants.ssh.is_empty() && !grants.sign);
            report_enforced(
                &on_node::grant_to_project(context.session(), sandbox, grants).await?,
                is_live,
            )?;
            format!("Added {added} to sandkeep.yaml, and trusted it. Commit it to share it")
        } else if found.presets.is_empty() {
            let list = context.suggest("policy list --available");
            format!(
                "Found no manifest and no lock file in {}; {list} has the presets",
                found.workspace
            )
        } else if new.is_empty() {
            "The policy already has those presets".to_owned()
        } else {
            format!("Nothing was changed; {} adds {names}", context.suggest("init --yes"))
        };
        answer(context.json, &found, outcome)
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
