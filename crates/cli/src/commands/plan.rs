use std::path::PathBuf;

use clap::Subcommand;
use sandkeep_client::protocol::plan::{FindPlan, PlanStatus, RollBackPlan, State};
use sandkeep_operations::plan::{Driver, PlanFile};
use sandkeep_plan::{Phase, Step, Work};
use sandkeep_types::{Result, printable};
use serde_json::json;

use crate::context::Context;
use crate::output::{Out, say, word};

/// Change several directories and containers, all or nothing
///
/// Its steps work in forks, which are merged only when they and the checks have passed. A container
/// is worked on in place, and restored if they fail. A plan is named by the start of its id, or by
/// its name for the newest of that name.
#[derive(Subcommand)]
#[command(after_help = "\
Example:
  sandkeep plan run upgrade.yaml --no-apply
  sandkeep plan apply upgrade")]
#[command(defer = true)]
pub enum Plan {
    /// Execute, verify and apply it. If anything fails, roll it all back and exit with 1
    #[command(after_help = "Example:\n  sandkeep plan run upgrade.yaml")]
    Run {
        /// The plan's YAML file
        file: PathBuf,
        /// Stop with the changes staged
        #[arg(long)]
        no_apply: bool,
    },
    /// Merge what a plan has staged, and run its Apply steps
    #[command(after_help = "Example:\n  sandkeep plan apply upgrade")]
    Apply {
        /// The plan's name, or the start of its id
        plan: String,
    },
    /// Drop what it has staged, or undo what it applied and keep your later edits
    #[command(after_help = "Example:\n  sandkeep plan rollback upgrade --to bump")]
    Rollback {
        /// The plan's name, or the start of its id
        plan: String,
        /// Only take the staged changes back to where this step left them
        #[arg(long, value_name = "STEP")]
        to: Option<String>,
    },
    /// Show how far it has come
    #[command(after_help = "Example:\n  sandkeep plan status upgrade --json")]
    Status {
        /// The plan's name, or the start of its id
        plan: String,
    },
    /// Show each resource's strategy and boundary, and run nothing
    #[command(after_help = "Example:\n  sandkeep plan explain upgrade.yaml")]
    Explain {
        /// The plan's YAML file
        file: PathBuf,
    },
}

impl Plan {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let client = &context.client;

        let driver =
            Driver { client, on_step: &|step| say(title(step)), on_note: &|note| say(note) };
        let is_attempt = matches!(self, Self::Run { .. } | Self::Apply { .. });
        let status = match self {
            Self::Explain { file } => return explain(context, &PlanFile::read(&file)?),
            Self::Run { file, no_apply } => match driver.execute(PlanFile::read(&file)?).await? {
                status if status.state == State::Executed && !no_apply => {
                    driver.apply(status).await?
                }
                status => status,
            },
            Self::Apply { plan: name } => {
                driver.apply(client.call(FindPlan { name }).await?).await?
            }
            Self::Rollback { plan: name, to } => {
                let plan = client.call(FindPlan { name }).await?.id;
                client.call(RollBackPlan { plan, to, error: None }).await?
            }
            Self::Status { plan: name } => client.call(FindPlan { name }).await?,
        };
        print(context, &status)?;
        Ok((is_attempt && status.state == State::RolledBack).into())
    }
}

fn title(Step { name, phase, on, work }: &Step) -> String {
    let (Work::Run(text) | Work::Agent(text)) = work;
    let by = if matches!(work, Work::Agent(_)) { "ask an agent: " } else { "" };
    let phase =
        if *phase == Phase::Execute { String::new() } else { format!(" ({})", word(phase)) };
    format!("{name}{phase} on {on}: {by}{:.100}", printable(text))
}

fn explain(context: &Context, PlanFile { plan, placed, paths, .. }: &PlanFile) -> Result<u8> {
    let mut out = Out::new();
    if context.json {
        out.json(
            &json!({ "name": plan.name, "resources": placed, "paths": paths, "steps": plan.steps }),
        )?;
        return out.finish();
    }
    let mut rows = vec![["RESOURCE", "TYPE", "STRATEGY", "BOUNDARY", "PATH"].map(String::from)];
    rows.extend(placed.iter().zip(paths.values()).map(|((name, one), path)| {
        [
            name.to_string(),
            one.kind.to_string(),
            one.strategy.to_string(),
            one.boundary.to_string(),
            path.to_string(),
        ]
    }));
    out.table(&rows)?;
    out.line("")?;
    plan.steps.iter().try_for_each(|step| out.line(title(step)))?;
    out.finish()
}

fn print(context: &Context, status: &PlanStatus) -> Result<u8> {
    let (PlanStatus { id, name, state, steps, error, .. }, mut out) = (status, Out::new());
    let is_staged = matches!(state, State::Executing | State::Executed | State::Applying);
    let boundaries = &status.started.boundaries;
    if context.json {
        let steps = steps.iter().map(|one| json!({ "name": one.step, "exit_code": one.exit_code }));
        let boundaries = boundaries.iter().map(|one| {
            json!({ "resource": one.resource, "sandbox": one.real.name, "stage": is_staged.then_some(&one.stage) })
        });
        out.json(&json!({
            "id": id,
            "name": name,
            "state": state,
            "started_at": status.started_at,
            "steps": steps.collect::<Vec<_>>(),
            "boundaries": boundaries.collect::<Vec<_>>(),
            "error": error,
        }))?;
    } else {
        let why = error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        out.line(format!("The plan {name} ({id:.12}) is {}{why}", word(state)))?;
        steps
            .iter()
            .try_for_each(|one| out.line(format!("  {}: status {}", one.step, one.exit_code)))?;
        for one in boundaries.iter().filter(|_| is_staged) {
            out.line(format!("  {} is staged in {}", one.resource, one.stage.workspace))?;
        }
    }
    out.flush()?;
    match state {
        State::Executed => say(format!("`sandkeep plan apply {id:.12}` merges it")),
        State::RolledBack => {
            say("what its steps did outside the resources, such as a push, is not undone")
        }
        _ => {}
    }
    out.finish()
}
