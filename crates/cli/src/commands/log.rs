use std::path::PathBuf;

use clap::Args;
use sandkeep_operations::changes::Changed;
use sandkeep_operations::paths::in_sandbox;
use sandkeep_operations::steps::{Listed, Listing, StepFilter, Turns};
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::review::Ignored;
use sandkeep_protocol::runtime::{Sandbox, Step};
use sandkeep_protocol::turns::Turn;
use sandkeep_protocol::{CallOutcome, PathSet, Undone};
use sandkeep_types::{Result, Version};

use super::changes;
use super::policy::denials;
use crate::context::Context;
use crate::output::{BOLD, CYAN, DIM, Out, RED, YELLOW, age, answer, quoted, say};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandkeep log\n  sandkeep log -5\n  sandkeep log -- src/main.rs"
)]
pub struct Log {
    /// Show only this run. The start of its id is enough
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Show only the steps that were denied something, with the reasons
    #[arg(long)]
    denied: bool,
    /// Show only the last N steps. -N is short for this
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// List what git ignores too, instead of one line for each directory
    #[arg(long)]
    ignored: bool,
    /// Show only the steps that changed these paths
    #[arg(value_name = "PATH", allow_negative_numbers = true)]
    paths: Vec<PathBuf>,
}

impl Log {
    pub async fn execute(mut self, context: &mut Context) -> Result<u8> {
        let number = |path: &PathBuf| path.to_str()?.strip_prefix('-')?.parse().ok();
        let last = self.last.or(self.paths.iter().find_map(number));
        self.paths.retain(|path| number(path).is_none());
        let (sandbox, mut out) = (context.find().await?, Out::paged(context.json));
        let paths = sandbox.as_ref().map_or(Ok(PathSet::ALL), |it| in_sandbox(it, &self.paths))?;
        let filter = StepFilter {
            run: self.run,
            denied_only: self.denied,
            paths,
            last,
            folds: !context.json && !self.ignored,
            limit: out.is_terminal.then_some(changes::SHOWN as u64),
        };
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
    let Some(sandbox) = sandbox else { return Ok(remark) };
    // A turn with no step is shown too, unless only some steps are wanted.
    let is_whole = !denied_only && filter.paths.0.is_empty() && filter.run.is_none();
    let mut unshown = Some(1).filter(|_| is_whole && filter.last.is_none());
    let mut turns = Turns::new(&context.client, sandbox);
    let (mut steps, mut damage, mut current) =
        (Listing::new(&context.client, sandbox, filter), None, None);
    while let Some(Listed { step, changes, ignored, unlisted }) = steps.next().await? {
        remark = None;
        while let Some(number) = unshown
            && let Some(turn) = turns.get(number).await?
            && (turn.started_at <= step.started_at || Some(number) <= step.turn)
        {
            print_turn(out, turn)?;
            (unshown, current) = (Some(number + 1), Some(number));
        }
        if let Some(number) = step.turn.filter(|_| current != step.turn)
            && let Some(turn) = turns.get(number).await?
        {
            print_turn(out, turn)?;
            unshown = unshown.or(is_whole.then_some(number + 1));
        }
        current = step.turn;
        match changes {
            Ok(_) if denied_only => print_denials(out, context, &step)?,
            Ok(changes) => print(out, &step, &changes, unlisted, &ignored)?,
            Err(error) => {
                let [version, ..] = heading(&step);
                damage.get_or_insert(error.context(format!("cannot list what {version} changed")));
                print_heading(out, &step)?;
                out.line(format!("  {}", out.paint(RED, "damaged")))?;
            }
        }
        // The first screen must not wait for the steps that would fill the buffer.
        out.flush()?;
    }
    while let Some(number) = unshown
        && let Some(turn) = turns.get(number).await?
    {
        print_turn(out, turn)?;
        (unshown, remark) = (Some(number + 1), None);
    }
    damage.map_or(Ok(remark), Err)
}

fn print_turn(out: &mut Out, Turn { turn, first_line, rewound, .. }: &Turn) -> Result<()> {
    let label = format!(
        "turn {turn}{}: {}",
        if *rewound { " (rewound)" } else { "" },
        first_line.as_deref().unwrap_or("its prompt is gone")
    );
    out.line(out.paint(if *rewound { DIM } else { CYAN.bold() }, label))
}

/// What to say of a call that did not simply run.
pub fn outcome(step: &Step) -> Option<&'static str> {
    match step.outcome {
        CallOutcome::Done => None,
        CallOutcome::Failed => Some("failed"),
        CallOutcome::Interrupted => Some("interrupted"),
        CallOutcome::Refused => Some("refused or rewritten by a hook"),
        CallOutcome::Unfinished => Some("refused or interrupted"),
    }
}

fn print(
    out: &mut Out,
    step: &Step,
    changed: &[Changed],
    unlisted: u64,
    ignored: &[Ignored],
) -> Result<()> {
    print_heading(out, step)?;
    changes::print(out, changed, unlisted)?;
    changes::print_ignored(out, ignored)?;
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
    facts.extend(outcome(step).map(Into::into));
    let is_passed_over = !step.claimed && step.from != step.version.unwrap_or(Version::NOW);
    let remarks = [
        (
            step.undone == Undone::Yes,
            if step.trees.is_some() { "undone" } else { "undone or lost" },
        ),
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
