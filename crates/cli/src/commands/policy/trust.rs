//! Letting a workspace's own files widen the policy, or reach the host.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use clap::Args;
use sandkeep_operations::on_node;
use sandkeep_operations::trust::{DevcontainerFile, TrustRequest, TrustResult, TrustTarget, Wish};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Digest, Error, Result};

use super::change::report_enforced;
use super::show::print_statements;
use crate::context::Context;
use crate::output::{Out, answer};
use crate::question::{agrees, can_ask};

/// Grant what this project's sandkeep.yaml and devcontainer ask for, until their content changes
///
/// Until you trust it, only the deny rules of sandkeep.yaml apply. An untrusted devcontainer is not made
/// if it needs a build or access to this machine. On a terminal, this lists what they ask for and asks you.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep trust
  sandkeep trust --digest \"$(b3sum --no-names sandkeep.yaml)\"
  sandkeep trust --devcontainer=.devcontainer/api/devcontainer.json")]
pub struct Trust {
    /// Trust only the devcontainer, and not sandkeep.yaml [default: the workspace's devcontainer.json]
    #[arg(long, value_name = "FILE", require_equals = true)]
    devcontainer: Option<Option<PathBuf>>,
    /// The devcontainer's workspace, as for `create`
    #[arg(long, value_name = "DIR", requires = "devcontainer")]
    workspace: Option<PathBuf>,
    /// Trust the file only if it has this BLAKE3 digest, and do not ask. `policy show --json` has that of
    /// sandkeep.yaml
    #[arg(long)]
    digest: Option<Digest>,
    /// Take the trust back
    #[arg(long, conflicts_with = "digest")]
    revoke: bool,
}

impl Trust {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let covers_project = self.devcontainer.is_none();
        let target = TrustTarget {
            sandbox: context.find().await?,
            is_named: context.name.is_some(),
            devcontainer: self
                .devcontainer
                .map(|file| file.map_or(DevcontainerFile::Usual, DevcontainerFile::At)),
            workspace: self.workspace,
            digest: self.digest,
        };
        let mut trusted = TrustResult::default();
        if self.revoke {
            let revoked = on_node::revoke_trust(context.session(), target).await?;
            report_enforced(&revoked.live_runs, false)?;
            let files = revoked
                .devcontainer
                .iter()
                .map(ToString::to_string)
                .chain(covers_project.then(|| "sandkeep.yaml".into()));
            return answer(
                context.json,
                &trusted,
                Vec::from_iter(files.map(|file| file + " is not trusted")).join("\n"),
            );
        }
        let asks = self.digest.is_none() && !context.json && stdin().is_terminal();
        for request in on_node::review_trust(context.session(), target).await? {
            if !context.json {
                print(&request)?;
            }
            let (what, is_live) = match &request.wish {
                Wish::Project { grants, .. } => {
                    ("sandkeep.yaml", grants.iter().all(|one| one.section.is_live()))
                }
                Wish::Devcontainer(_) => ("the devcontainer", true),
            };
            if asks && !request.was_trusted && !agrees("trust it?")? {
                return Err(Error::refused(format!("{what} stays untrusted")));
            }
            report_enforced(&trusted.grant(&context.client, request).await?, is_live)?;
        }
        answer(context.json, &trusted, "Trusted, until its content changes")
    }
}

/// Before a run on a terminal, asks once about each content of `sandkeep.yaml`.
pub async fn offer(context: &Context, sandbox: &Sandbox) -> Result<()> {
    if context.json || !can_ask() || !std::io::stdout().is_terminal() {
        return Ok(());
    }
    let Some(request) = sandkeep_operations::trust::unasked(context.session(), sandbox).await?
    else {
        return Ok(());
    };
    print(&request)?;
    match agrees("trust it?")? {
        true => TrustResult::default().grant(&context.client, request).await.map(drop),
        false => {
            crate::output::say(format!(
                "only its denies hold; {} grants the rest",
                context.suggest("trust")
            ));
            Ok(())
        }
    }
}

fn print(TrustRequest { file, digest, wish, .. }: &TrustRequest) -> Result<()> {
    let mut out = Out::new();
    out.line(format!("{file}, digest {digest}"))?;
    match wish {
        Wish::Project { grants, .. } => print_statements(&mut out, "It grants", grants)?,
        Wish::Devcontainer(asks) => {
            out.line(if asks.is_empty() { "It needs no trust" } else { "It asks to:" })?;
            asks.iter().try_for_each(|ask| out.line(format!("  {ask}")))?;
        }
    }
    out.flush()
}
