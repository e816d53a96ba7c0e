//! Adding and removing layers.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use sandkeep_client::protocol::event::About;
use sandkeep_client::protocol::policy::{Change, Get, Revision, user_wide};
use sandkeep_client::protocol::runtime::{Enforce, Enforced};
use sandkeep_client::{read_ceiling, read_preset, read_presets};
use sandkeep_policy::{Destination, Layer, LayerName, Roots};
use sandkeep_policy_formats::{Difference, Loaded, allow, builtin, difference};
use sandkeep_types::{Error, ErrorKind, Result, some_of};
use serde_json::json;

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
  sandkeep policy add --from-file tracker.yaml --dry-run")]
pub struct Add {
    /// One of `policy list --available`
    #[arg(value_name = "PRESET", group = "source")]
    presets: Vec<String>,
    /// A preset, an OpenShell policy or srt's settings
    #[arg(long, value_name = "FILE", group = "source")]
    from_file: Vec<PathBuf>,
    /// Every .yaml and .yml file in this directory
    #[arg(long, value_name = "DIR", group = "source")]
    from_dir: Option<PathBuf>,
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
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep policy remove npm")]
pub struct Remove {
    /// One of `policy list`, or a HOST:PORT that you allowed
    #[arg(value_name = "PRESET", required = true, value_parser = layer_name)]
    presets: Vec<LayerName>,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Args)]
struct Scope {
    /// Also for every sandbox that is made from now on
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
        let mut loaded =
            self.from_dir.as_deref().map(read_presets).transpose()?.unwrap_or_default();
        for path in &self.from_file {
            let one = read_preset(path)?;
            if loaded.iter().any(|other| other.layer.name == one.layer.name) {
                return Err(Error::conflict(format!("two files are called `{}`", one.layer.name))
                    .hint("give one of them another `preset.name`"));
            }
            loaded.push(one);
        }
        loaded.iter().for_each(warn_about);
        let mut add = self.presets.iter().map(|name| builtin(name)).collect::<Result<Vec<_>>>()?;
        add.extend(loaded.into_iter().map(|loaded| loaded.layer));
        self.scope.change(context, add, Vec::new()).await
    }
}

impl Allow {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let add = self.destinations.iter().map(allow).collect::<Result<_>>()?;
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
        // A sandbox that is made later gets the user-wide layers anyway.
        let sandbox = match self.user {
            false => Some(context.find_or_create().await?),
            // This machine is no node.
            true if context.name.is_none()
                && context.client.on_any_node().await.node() != context.client.node() =>
            {
                None
            }
            true => context.find().await?,
        };
        let (client, dry_run) = (&context.client, self.dry_run);
        let apply = async |sandbox: About, remove, dry_run| -> Result<(Difference, Revision)> {
            let before = client.call(Get { sandbox: sandbox.id }).await?.layers;
            let after = client.call(Change { sandbox, add: add.clone(), remove, dry_run }).await?;
            Ok((difference(&before, &after.layers), after))
        };
        let (mut changed, mut enforced) = (Vec::new(), Vec::new());
        if self.user {
            apply(user_wide(), remove.clone(), true).await?;
        }
        if let Some(sandbox) = &sandbox {
            let mut remove = remove.clone();
            if self.user {
                let layers = client.call(Get { sandbox: sandbox.id }).await?.layers;
                remove.retain(|name| layers.iter().any(|layer| layer.name == *name));
            }
            changed
                .push((sandbox.name.to_string(), apply(sandbox.about(), remove, dry_run).await?));
            if !dry_run {
                enforced = client.call(Enforce { sandbox: sandbox.id }).await?;
            }
        }
        if self.user {
            changed.push(("new sandboxes".into(), apply(user_wide(), remove, dry_run).await?));
        }

        let mut out = Out::new();
        for (number, (whose, (difference, after))) in changed.iter().enumerate() {
            if !context.json {
                let verb = if dry_run { "Would change" } else { "Changed" };
                out.line(match difference.is_empty() {
                    true => format!("The policy of {whose} already has that"),
                    false => format!("{verb} the policy of {whose}:"),
                })?;
                print_difference(&mut out, difference)?;
            } else if number == 0 {
                let (digest, runs) = (after.digest, &enforced);
                out.json(&json!({ "digest": digest, "policy": difference, "live_runs": runs }))?;
            }
        }
        out.flush()?;
        if !add.is_empty() && !read_ceiling().is_ok_and(|ceiling| ceiling.is_empty()) {
            say("this machine has a ceiling, which no layer lifts; `sandkeep policy show` has it");
        }
        if let Some((_, (difference, _))) = changed.first() {
            report_enforced(&enforced, difference.is_live())?;
        }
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

pub fn warn_about(loaded: &Loaded) {
    loaded.warnings.iter().for_each(say);
    let roots = Roots { workspace: Path::new("/"), home: Path::new("/") };
    if !loaded.binaries.is_empty() && !loaded.binaries.iter().any(|one| one.base(roots).exists()) {
        say(format!(
            "{} allows only programs that this machine does not have: {}",
            loaded.layer.name,
            some_of(&loaded.binaries)
        ));
    }
}
