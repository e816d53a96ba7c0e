//! The layers, and the rules that they add up to.

use clap::Args;
use sandkeep_operations::on_node;
use sandkeep_operations::policy::LayerItem;
use sandkeep_policy::{LayerName, Role, Statement};
use sandkeep_policy_formats::{builtin, builtins};
use sandkeep_protocol::policy::{Get, user_wide};
use sandkeep_types::{Result, printable};

use crate::context::Context;
use crate::output::{BOLD, DIM, Out, answer, word};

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

impl List {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let layers = if self.available {
            builtins()
        } else {
            let sandbox =
                if self.user { user_wide().id } else { context.find_or_create().await?.id };
            context.client.call(Get { sandbox }).await?.layers
        };
        let (layers, mut out) = (Vec::from_iter(layers.iter().map(LayerItem::from)), Out::new());
        if context.json {
            out.json(&layers)?;
        } else {
            let mut rows = vec![["NAME", "ORIGIN", "DESCRIPTION"].map(String::from)];
            rows.extend(
                layers
                    .iter()
                    .map(|one| [one.name.to_string(), word(&one.origin), one.description.clone()]),
            );
            out.table(&rows)?;
        }
        out.finish()
    }
}

impl Show {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find_or_create().await?;

        let mut out = Out::new();
        if let Some(name) = self.layer {
            let own = context
                .client
                .call(Get { sandbox: sandbox.id })
                .await?
                .layers
                .into_iter()
                .find(|layer| layer.name == name);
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
        let in_force = on_node::policy_in_force(context.session(), sandbox.clone()).await?;
        if context.json {
            return answer(true, &in_force, "");
        }
        out.line(format!("The policy of {}, digest {:.12}", sandbox.name, in_force.digest))?;
        let summary = in_force.summary;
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
