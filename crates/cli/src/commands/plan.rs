use std::path::PathBuf;

use clap::Subcommand;
use sandkeep_operations::caller::Whose;
use sandkeep_operations::plan::{self, Explained, PlanProgress};
use sandkeep_protocol::plan::State;
use sandkeep_types::Result;

use crate::context::Context;
use crate::output::{Out, answer, say, word};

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
    /// Execute, verify and apply a plan. If anything fails, roll it all back and exit with 1
    #[command(after_help = "Example:\n  sandkeep plan run upgrade.yaml")]
    Run {
        /// The plan's YAML file
        file: Whose<PathBuf>,
        /// Execute and verify the plan, but leave its changes in the forks until `plan apply`
        #[arg(long)]
        no_apply: bool,
    },
    /// Merge what a plan has staged, and run its Apply steps
    #[command(after_help = "Example:\n  sandkeep plan apply upgrade")]
    Apply {
        /// The plan's name, or the start of its id
        plan: String,
    },
    /// Drop a plan's staged changes, or undo what it applied and keep your later edits
    #[command(after_help = "Example:\n  sandkeep plan rollback upgrade --to bump")]
    Rollback {
        /// The plan's name, or the start of its id
        plan: String,
        /// Keep the plan, and only take its forks back to the state after this step
        #[arg(long, value_name = "STEP")]
        to: Option<String>,
    },
    /// Show a plan's state and its finished steps
    #[command(after_help = "Example:\n  sandkeep plan status upgrade --json")]
    Status {
        /// The plan's name, or the start of its id
        plan: String,
    },
    /// Show how each of a plan's resources would be staged, and run nothing
    #[command(after_help = "Example:\n  sandkeep plan explain upgrade.yaml")]
    Explain {
        /// The plan's YAML file
        file: Whose<PathBuf>,
    },
}

impl Plan {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        if context.name.is_some() {
            context.find().await?;
        }
        let (session, client) = (context.session(), &context.client);
        let is_attempt = matches!(self, Self::Run { .. } | Self::Apply { .. });
        let progress = match self {
            Self::Explain { file } => {
                return print_explained(context, &plan::explain(session, file).await?);
            }
            Self::Run { file, no_apply } => plan::run(session, file, !no_apply).await?,
            Self::Apply { plan: name } => plan::apply(session, name).await?,
            Self::Rollback { plan: name, to } => plan::roll_back(client, name, to).await?,
            Self::Status { plan: name } => plan::progress(client, name).await?,
        };
        print(context, &progress)?;
        Ok((is_attempt && progress.state == State::RolledBack).into())
    }
}

fn print_explained(context: &Context, explained: &Explained) -> Result<u8> {
    if context.json {
        return answer(true, explained, "");
    }
    let mut rows = vec![["RESOURCE", "TYPE", "STRATEGY", "BOUNDARY", "PATH"].map(String::from)];
    rows.extend(explained.resources.iter().zip(explained.paths.values()).map(
        |((name, one), path)| {
            [
                name.to_string(),
                one.kind.to_string(),
                one.strategy.to_string(),
                one.boundary.to_string(),
                path.to_string(),
            ]
        },
    ));
    let mut out = Out::new();
    out.table(&rows)?;
    out.line("")?;
    explained.steps.iter().try_for_each(|step| out.line(plan::title(step)))?;
    out.finish()
}

fn print(context: &Context, progress: &PlanProgress) -> Result<u8> {
    let PlanProgress { id, name, state, steps, boundaries, error, .. } = progress;
    let why = error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let mut lines = vec![format!("The plan {name} ({id:.12}) is {}{why}", word(state))];
    lines.extend(steps.iter().map(|one| format!("  {}: status {}", one.name, one.exit_code)));
    lines.extend(boundaries.iter().filter_map(|one| {
        Some(format!("  {} is staged in {}", one.resource, one.stage.as_ref()?.workspace))
    }));
    answer(context.json, progress, lines.join("\n"))?;
    match state {
        State::Executed => say(format!("`sandkeep plan apply {id:.12}` merges it")),
        State::RolledBack => {
            say("what its steps did outside the resources, such as a push, is not undone")
        }
        _ => {}
    }
    Ok(0)
}
