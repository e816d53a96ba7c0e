//! Adding and removing layers.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use sandkeep_operations::policy::{self, LayerEdit};
use sandkeep_operations::{agents, presets};
use sandkeep_policy::{Destination, Layer, LayerName};
use sandkeep_policy_formats::{Difference, allow, builtin};
use sandkeep_protocol::runtime::Enforced;
use sandkeep_supervisor::read_ceiling;
use sandkeep_types::{Error, ErrorKind, Result, some_of};

use crate::context::Context;
use crate::output::{GREEN, Out, RED, say};

/// Add built-in presets, or your own. All are added or none
///
/// A file may be a Sandkeep or NemoClaw preset, an OpenShell policy, or srt's settings. Its content
/// is stored, so the file is not needed again. One with the name of a layer replaces it.
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true), after_help = "\
Examples:
  sandkeep policy add cargo github
  sandkeep policy add --mcp linear
  sandkeep policy add --from-file tracker.yaml --dry-run")]
pub struct Add {
    /// A built-in preset, as `policy list --available` names it
    #[arg(value_name = "PRESET", group = "source")]
    presets: Vec<String>,
    /// A preset, an OpenShell policy or srt's settings
    #[arg(long, value_name = "FILE", group = "source")]
    from_file: Vec<PathBuf>,
    /// Every .yaml and .yml file in this directory
    #[arg(long, value_name = "DIR", group = "source")]
    from_dir: Option<PathBuf>,
    /// One of your agents' MCP servers, with its hosts and secrets. The secrets stay outside the sandbox
    #[arg(long, value_name = "NAME", group = "source")]
    mcp: Option<String>,
    /// A host that this MCP server needs and that its settings do not name. Its secrets may go there
    #[arg(long, value_name = "HOST[:PORT]", requires = "mcp")]
    host: Vec<Destination>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep policy allow api.example.com
  sandkeep policy allow localhost:5432    # a database on this machine")]
pub struct Allow {
    /// The port is 443 unless given
    #[arg(value_name = "HOST[:PORT]", required = true)]
    destinations: Vec<Destination>,
    /// Allow it only at this address or range, which may be a private one
    #[arg(long, value_name = "IP[/BITS]")]
    at: Vec<sandkeep_policy::IpRange>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep policy remove npm")]
pub struct Remove {
    /// A layer, as `policy list` names it, or a HOST:PORT that you allowed
    #[arg(value_name = "PRESET", required = true, value_parser = layer_name)]
    presets: Vec<LayerName>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
struct Scope {
    /// Make the same change for every sandbox that is created from now on
    #[arg(long)]
    user: bool,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
}

fn layer_name(text: &str) -> Result<LayerName> {
    text.parse().or_else(|error| Ok(allow(&text.parse().map_err(|_| error)?)?.name))
}

impl Add {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let from_files =
            presets::read(context.session(), self.from_dir.as_deref(), &self.from_file)?;
        let mut add = self.presets.iter().map(|name| builtin(name)).collect::<Result<Vec<_>>>()?;
        add.extend(from_files);
        if let Some(name) = self.mcp {
            let sandbox = context.find().await?;
            add.extend(agents::mcp_layers(context.session(), sandbox, name, self.host).await?);
        }
        self.scope.change(context, add, Vec::new()).await
    }
}

impl Allow {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let add = self
            .destinations
            .iter()
            .map(|to| {
                if self.at.is_empty() {
                    allow(to)
                } else {
                    sandkeep_policy_formats::allow_at(to, &self.at)
                }
            })
            .collect::<Result<_>>()?;
        self.scope.change(context, add, Vec::new()).await
    }
}

impl Remove {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        self.scope.change(context, Vec::new(), self.presets).await
    }
}

impl Scope {
    async fn change(
        &self,
        context: &mut Context,
        add: Vec<Layer>,
        remove: Vec<LayerName>,
    ) -> Result<u8> {
        let (adds, edit) = (!add.is_empty(), LayerEdit { add, remove, dry_run: self.dry_run });
        let mut changed = Vec::new();
        if self.user {
            // A sandbox that is made later gets the user-wide layers anyway.
            let sandbox =
                if context.is_off_the_nodes().await { None } else { context.find().await? };
            let (own, user_wide) =
                policy::edit_user_wide(&context.client, sandbox.as_ref(), edit).await?;
            changed.extend(sandbox.map(|it| it.name.to_string()).zip(own));
            changed.push(("new sandboxes".into(), user_wide));
        } else {
            let sandbox = context.find_or_create().await?;
            changed.push((
                sandbox.name.to_string(),
                policy::edit(&context.client, &sandbox, edit).await?,
            ));
        }
        let mut out = Out::new();
        for (number, (whose, edited)) in changed.iter().enumerate() {
            if !context.json {
                let verb = if self.dry_run { "Would change" } else { "Changed" };
                out.line(match edited.policy.is_empty() {
                    true => format!("The policy of {whose} already has that"),
                    false => format!("{verb} the policy of {whose}:"),
                })?;
                print_difference(&mut out, &edited.policy)?;
            } else if number == 0 {
                out.json(edited)?;
            }
        }
        out.flush()?;
        if adds && !read_ceiling().is_ok_and(|ceiling| ceiling.is_empty()) {
            say("this machine has a ceiling, which no layer lifts; `sandkeep policy show` has it");
        }
        changed.iter().try_for_each(|(_, edited)| {
            report_enforced(&edited.live_runs, edited.policy.is_live())
        })?;
        out.finish()
    }
}

pub fn print_difference(out: &mut Out, difference: &Difference) -> Result<()> {
    let Difference { added, removed, changed } = difference;
    for (fate, changes) in [("added", added), ("removed", removed), ("replaced", changed)] {
        for change in changes {
            out.line(format!("  layer {}: {fate}", change.name))?;
            change
                .lost
                .iter()
                .try_for_each(|one| out.line(out.paint(RED, format!("    - {one}"))))?;
            change
                .gained
                .iter()
                .try_for_each(|one| out.line(out.paint(GREEN, format!("    + {one}"))))?;
        }
    }
    Ok(())
}

/// Fails if a live run may still go by the old network rules. `is_live`: nothing else changed.
pub fn report_enforced(runs: &[Enforced], is_live: bool) -> Result<()> {
    let title = |one: &Enforced| format!("run {} ({:.40})", one.run.run, one.run.command.join(" "));
    if !is_live && !runs.is_empty() {
        let runs: Vec<_> = runs.iter().map(title).collect();
        say(format!(
            "rules on files, variables and secrets hold from the next run; the old ones stay for {}",
            some_of(&runs)
        ));
    }
    match runs.iter().find_map(|one| Some((one, one.error.clone()?))) {
        None => Ok(()),
        Some((one, error)) => Err(Error { kind: ErrorKind::Failed, ..error }
            .context(format!("the policy is changed, but {} has not confirmed it", title(one)))),
    }
}
