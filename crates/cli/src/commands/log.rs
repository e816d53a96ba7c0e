use std::path::PathBuf;

use clap::Args;
use sandkeep_operations::changes::Changed;
use sandkeep_operations::paths::in_sandbox;
use sandkeep_operations::steps::{Listed, Listing, StepFilter};
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::runtime::{Sandbox, Step};
use sandkeep_protocol::{PathSet, Undone};
use sandkeep_types::{Result, Version};

use super::changes;
use super::policy::denials;
use crate::context::Context;
use crate::output::{BOLD, DIM, Out, RED, YELLOW, age, answer, quoted, say};

#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep log\n  sandkeep log -- src/main.rs")]
pub struct Log {
    /// Show only this run. The start of its id is enough
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Show only the steps that were denied something, with the reasons
    #[arg(long)]
    denied: bool,
    /// Show only the steps that changed these paths
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Log {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (sandbox, mut out) = (context.find().await?, Out::paged(context.json));
        let paths = sandbox.as_ref().map_or(Ok(PathSet::ALL), |it| in_sandbox(it, &self.paths))?;
        let filter = StepFilter { run: self.run, denied_only: self.denied, paths };
        if context.json {
            let (mut items, mut steps) =
                (Vec::new(), sandbox.map(|it| Listing::new(&context.client, &it, filter)));
            while let Some(steps) = &mut steps
                && let Some(listed) = steps.next().await?
            {
                items.push(listed.into_item()?);
            }
            return answer(true, &items, "");
        }
        let remark = write(&mut out, context, sandbox.as_ref(), filter).await;
        out.finish()?;
        remark?.inspect(|remark| say(remark));
        Ok(0)
    }
}

/// Returns what to say if there is no step. Damage is reported after the steps that can be shown.
pub async fn write(
    out: &mut Out,
    context: &Context,
    sandbox: Option<&Sandbox>,
    filter: StepFilter,
) -> Result<Option<String>> {
    let denied_only = filter.denied_only;
    let mut remark = Some(match (denied_only, filter.paths.0.is_empty()) {
        (true, _) => "nothing was denied".into(),
        (_, false) => "no step changed those paths".into(),
        _ => format!("there is no step to show; {} makes one", context.suggest("run -- CMD")),
    });
    let (mut steps, mut damage) =
        (sandbox.map(|it| Listing::new(&context.client, it, filter)), None);
    while let Some(steps) = &mut steps
        && let Some(Listed { step, changes }) = steps.next().await?
    {
        remark = None;
        match changes {
            Ok(_) if denied_only => print_denials(out, context, &step)?,
            Ok(changes) => print(out, &step, &changes)?,
            Err(error) => {
                let [version, ..] = heading(&step);
                damage.get_or_insert(error.context(format!("cannot list what {version} changed")));
                print_heading(out, &step)?;
                out.line(format!("  {}", out.paint(RED, "damaged")))?;
            }
        }
    }
    damage.map_or(Ok(remark), Err)
}

fn print(out: &mut Out, step: &Step, changed: &[Changed]) -> Result<()> {
    print_heading(out, step)?;
    changes::print(out, changed)?;
    changes::print_places(out, &step.container)?;
    step.not_covered
        .iter()
        .try_for_each(|path| out.line(format!("  ~ {path} (written to, but in no snapshot)")))?;
    step.set_aside.iter().try_for_each(|path| out.line(format!("  ! {path} (set aside)")))?;
    let label = out.paint(RED, "denied");
    for ToolUse { tool, argument, .. } in &step.denied_tools {
        out.line(format!("  {label} {tool} {argument}"))?;
    }
    step.denied.iter().try_for_each(|one| out.line(format!("  {label} {}", denials::what(one))))
}

fn print_denials(out: &mut Out, context: &Context, step: &Step) -> Result<()> {
    print_heading(out, step)?;
    for one in &step.denied_tools {
        let (label, (reason, hint)) = (out.paint(RED, "denied"), denials::tool_reason(one));
        out.line(format!("  {label} {} {}\n    {reason}\n    {hint}", one.tool, one.argument))?;
    }
    step.denied.iter().try_for_each(|one| {
        out.line(format!("  {} {}", out.paint(RED, "denied"), denials::what(one)))?;
        out.line(format!(
            "    {}\n    {}",
            denials::reason(one),
            denials::cure(&context.addressee(), one)
        ))
    })
}

fn print_heading(out: &mut Out, step: &Step) -> Result<()> {
    let [version, command, facts] = heading(step);
    out.line(format!(
        "{} {}  {}",
        out.paint(YELLOW, version),
        out.paint(BOLD, command),
        out.paint(DIM, format!("({facts})"))
    ))
}

/// Its version, its command or call, and what else there is to say of it.
pub fn heading(step: &Step) -> [String; 3] {
    let mut facts = vec![format!("run {}", step.run), age(step.started_at)];
    facts.extend(match (step.version, step.exit_code) {
        (None, _) => Some("running".to_owned()),
        (_, None) if step.claimed && step.tool.is_none() => Some("cut short".to_owned()),
        (_, Some(code @ 1..)) => Some(format!("exit {code}")),
        _ => None,
    });
    let is_passed_over = !step.claimed && step.from != step.version.unwrap_or(Version::NOW);
    let remarks = [
        (step.undone == Undone::Yes, "undone"),
        (step.undone == Undone::Partly, "partly undone"),
        (
            is_passed_over && step.writer_unknown,
            "no step claims these; only `undo --all` reverts them",
        ),
        (is_passed_over && !step.writer_unknown, "a service, which a plain `undo` passes over"),
        (step.trees.is_none(), "its checkpoints are gone"),
    ];
    facts.extend(remarks.iter().filter(|(applies, _)| *applies).map(|(_, text)| (*text).into()));
    let version = step.version.map_or("now".to_owned(), |version| version.to_string());
    let command: Vec<_> = match &step.tool {
        Some(tool) => [tool].into_iter().chain(&step.argument).cloned().collect(),
        None => step.command.iter().map(quoted).collect(),
    };
    [version, command.join(" "), facts.join(", ")]
}
