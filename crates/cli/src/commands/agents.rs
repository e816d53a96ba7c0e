//! `sandkeep agents`.

use clap::Args;
use sandkeep_operations::agents::{self, AgentReport};
use sandkeep_types::{AgentName, Result, count};

use crate::context::Context;
use crate::output::{BOLD, Out, YELLOW};

/// List the known agents, and what of your set-up each gets and lacks
///
/// It goes by your variables and settings as they are now, and by this project's policy. To add an
/// agent, put its file in ~/.config/sandkeep/agents.
#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep agents\n  sandkeep agents claude --json")]
pub struct Agents {
    /// Only this one, whether or not it is installed
    agent: Option<AgentName>,
}

impl Agents {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find().await?;
        let reports = agents::list(context.session(), sandbox, self.agent.clone()).await?;
        let mut out = Out::new();
        if context.json {
            out.json(&reports)?;
            return out.finish();
        }
        let (shown, absent): (Vec<_>, _) =
            reports.iter().partition(|it| it.program.is_some() || self.agent.is_some());
        shown.into_iter().try_for_each(|report| print(&mut out, report))?;
        for AgentReport { name, install, .. } in absent {
            let cure = install.as_ref().map(|command| format!("; `{command}`")).unwrap_or_default();
            out.line(format!("{name} is not installed{cure}"))?;
        }
        out.finish()
    }
}

fn print(out: &mut Out, report: &AgentReport) -> Result<()> {
    let AgentReport { name, program, setup, .. } = report;
    let steps = if report.has_hooks { "each tool call" } else { "each run" };
    out.line(format!(
        "{}  {}, a step for {steps}",
        out.paint(BOLD, name),
        program.as_deref().unwrap_or("not installed")
    ))?;
    let joined = |items: &[String]| Vec::from_iter((!items.is_empty()).then(|| items.join(", ")));
    let login = setup.logged_in.then(|| "your login".to_owned());
    let secrets = joined(&Vec::from_iter(setup.secrets.iter().cloned().chain(login)));
    let rows = [
        ("defined in", Vec::from_iter(report.file.clone())),
        (
            "refused",
            Vec::from_iter(report.error.as_ref().map(|it| out.paint(YELLOW, it).to_string())),
        ),
        ("reaches", setup.hosts.clone()),
        ("keys from", if secrets.is_empty() { joined(&report.key_variables) } else { Vec::new() }),
        ("kept outside", secrets),
        ("gets", setup.files.clone()),
        (
            "hooks",
            Vec::from_iter(
                (setup.hooks > 0)
                    .then(|| count(setup.hooks, "hook") + " of yours or the project's"),
            ),
        ),
        ("MCP servers", joined(&setup.mcp_servers)),
        ("lacks", setup.left_out.iter().map(|it| out.paint(YELLOW, it).to_string()).collect()),
        ("note", Vec::from_iter(report.weakness.clone())),
    ];
    for (label, lines) in rows {
        for (number, line) in lines.iter().enumerate() {
            out.line(format!("  {:13} {line}", if number == 0 { label } else { "" }))?;
        }
    }
    out.line("")
}
