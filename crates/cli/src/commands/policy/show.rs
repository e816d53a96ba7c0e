//! The layers, and the rules that they add up to.

use clap::Args;
use sandkeep_client::protocol::policy::{Get, user_wide};
use sandkeep_policy::{Layer, LayerName, Role, Statement};
use sandkeep_policy_formats::{builtin, builtins, rules};
use sandkeep_types::{Result, printable};
use serde_json::json;

use crate::context::Context;
use crate::output::{BOLD, DIM, Out, word};

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep policy list --available")]
pub struct List {
    /// List the built-in presets instead
    #[arg(long, conflicts_with = "user")]
    available: bool,
    /// List the layers that new sandboxes start with
    #[arg(long)]
    user: bool,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandkeep policy show\n  sandkeep policy show npm > my-npm.yaml"
)]
pub struct Show {
    /// One of the sandbox's layers, or a built-in preset
    layer: Option<LayerName>,
}

fn description(layer: &Layer) -> String {
    printable(rules(layer).map(|rules| rules.description).unwrap_or_default())
}

impl List {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let layers = if self.available {
            builtins()
        } else {
            let sandbox =
                if self.user { user_wide().id } else { context.find_or_create().await?.id };
            context.client.call(Get { sandbox }).await?.layers
        };
        let mut out = Out::new();
        if context.json {
            let item = |layer: &Layer| {
                json!({
                    "name": layer.name,
                    "origin": layer.origin,
                    "digest": layer.digest(),
                    "description": description(layer),
                })
            };
            out.json(&layers.iter().map(item).collect::<Vec<_>>())?;
        } else {
            let mut rows = vec![["NAME", "ORIGIN", "DESCRIPTION"].map(String::from)];
            rows.extend(
                layers
                    .iter()
                    .map(|one| [one.name.to_string(), word(&one.origin), description(one)]),
            );
            out.table(&rows)?;
        }
        out.finish()
    }
}

impl Show {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find_or_create().await?;
        let sources = context.client.policy_sources(&sandbox).await?;
        let mut out = Out::new();
        if let Some(name) = self.layer {
            let own = sources.revision.layers.into_iter().find(|layer| layer.name == name);
            let layer = own.map_or_else(|| builtin(name.as_str()), Ok)?;
            match (context.json, out.is_terminal) {
                (true, _) => out.json(&layer)?,
                (false, true) => {
                    layer.content.lines().try_for_each(|line| out.line(printable(line)))?
                }
                (false, false) => out.bytes(layer.content.as_bytes())?,
            }
            return out.finish();
        }
        let summary = sources.compile()?.summary();
        if context.json {
            let mut value = json!(summary);
            value["digest"] = json!(sources.revision.digest);
            value["layers"] =
                json!(sources.revision.layers.iter().map(|one| &one.name).collect::<Vec<_>>());
            let project = sources.project.iter();
            value["project"] =
                json!(project.map(|p| json!({ "digest": p.digest, "trusted": p.trusted })).next());
            out.json(&value)?;
            return out.finish();
        }
        out.line(format!(
            "The policy of {}, digest {:.12}",
            sandbox.name, sources.revision.digest
        ))?;
        let (base, rest): (Vec<_>, Vec<_>) =
            summary.rules.into_iter().partition(|one| one.role == Role::Base);
        let waiting = format!("Not granted until {}", context.suggest("trust"));
        for (heading, statements) in [
            ("In force", &rest),
            (&waiting, &summary.untrusted),
            ("Withheld by the ceiling", &summary.withheld),
        ] {
            print_statements(&mut out, heading, statements)?;
        }
        let (count, show) = (base.len(), context.suggest("policy show base"));
        out.line(format!(
            "\nThe base has {count} rules on files and variables, and no network: {show}"
        ))?;
        out.finish()
    }
}

pub fn print_statements(out: &mut Out, heading: &str, statements: &[Statement]) -> Result<()> {
    if !statements.is_empty() {
        out.line(format!("\n{}", out.paint(BOLD, heading)))?;
    }
    statements.iter().try_for_each(|one| {
        let ceiling = if one.role == Role::Ceiling { "the ceiling's " } else { "" };
        out.line(format!("  {one}  {}", out.paint(DIM, format!("({ceiling}{})", one.layer))))
    })
}
