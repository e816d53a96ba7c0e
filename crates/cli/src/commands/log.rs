use std::path::PathBuf;

use clap::Args;
use sandkeep_client::protocol::guard::ToolUse;
use sandkeep_client::protocol::runtime::{self, Step};
use sandkeep_client::protocol::{PathSet, Undone};
use sandkeep_types::{ErrorKind, Result, Version};
use serde_json::{Value, json};

use super::changes::{self, Changed};
use super::policy::denials;
use crate::context::{Context, resolve};
use crate::output::{BOLD, DIM, Out, RED, YELLOW, age, quoted, say};

#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep log\n  sandkeep log -- src/main.rs")]
pub struct Log {
    /// Only this run, by the start of its id
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only the steps that were denied something, with the reasons
    #[arg(long)]
    denied: bool,
    /// Only the steps that changed these
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Log {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (mut out, mut items, mut shown) = (Out::paged(context.json), Vec::new(), 0);
        let mut damage = None;
        if let Some(sandbox) = context.find().await? {
            let paths = resolve(&sandbox, &self.paths)?;
            let mut skip = 0;
            loop {
                let log = runtime::Log { sandbox: sandbox.id, run: self.run.clone(), skip };
                let page = context.client.call(log).await?;
                if page.is_empty() {
                    break;
                }
                skip += page.len() as u64;
                for step in page {
                    let changed = match self.changes_to_show(context, &step, &paths).await {
                        Ok(None) => continue,
                        Ok(Some(changed)) => changed,
                        // The other steps show what can still be had.
                        Err(error) if error.kind == ErrorKind::Damaged && !context.json => {
                            let [version, ..] = heading(&step);
                            damage.get_or_insert(
                                error.context(format!("cannot list what {version} changed")),
                            );
                            print_heading(&mut out, &step)?;
                            out.line(format!("  {}", out.paint(RED, "damaged")))?;
                            shown += 1;
                            continue;
                        }
                        Err(error) => return Err(error),
                    };
                    shown += 1;
                    match context.json {
                        true => items.push(item(&step, &changed)),
                        false if self.denied => print_denials(&mut out, context, &step)?,
                        false => print(&mut out, &step, &changed)?,
                    }
                }
                out.flush()?;
            }
        }
        if context.json {
            out.json(&items)?;
        } else if shown == 0 && self.denied {
            say("nothing was denied");
        } else if shown == 0 && !self.paths.is_empty() {
            say("no step changed those paths");
        } else if shown == 0 {
            say(format!("there is no step to show; {} makes one", context.suggest("run -- CMD")));
        }
        out.finish().and_then(|status| damage.map_or(Ok(status), Err))
    }

    /// `None` for a step that is not to be shown.
    async fn changes_to_show(
        &self,
        context: &Context,
        step: &Step,
        paths: &PathSet,
    ) -> Result<Option<Vec<Changed>>> {
        let was_denied = step.denied.len() + step.denied_tools.len() > 0;
        if self.denied && !was_denied {
            return Ok(None);
        }
        let changed = match step.trees {
            Some(trees) => {
                let all = context.client.changes(trees, paths.clone(), false);
                changes::list(all.within(step.scope.clone())).await?
            }
            None => Vec::new(),
        };
        let is_eventful = step.claimed
            || was_denied
            || !step.set_aside.is_empty()
            || !step.container.is_empty()
            || !step.not_covered.is_empty();
        Ok(Some(changed)
            .filter(|changed| !changed.is_empty() || is_eventful && self.paths.is_empty()))
    }
}

fn item(step: &Step, changed: &[Changed]) -> Value {
    json!({
        "run": step.run,
        "version": step.version,
        "from": step.from,
        "command": step.command,
        "tool": step.tool,
        "argument": step.argument,
        "started_at": step.started_at,
        "exit_code": step.exit_code,
        "files": changed.iter().map(|one| &one.path).collect::<Vec<_>>(),
        "container": step.container,
        "set_aside": step.set_aside,
        "not_covered": step.not_covered,
        "denied": step.denied,
        "denied_tools": step.denied_tools,
        "claimed": step.claimed,
        "writer_unknown": step.writer_unknown,
        "undone": step.undone,
        "expired": step.trees.is_none(),
    })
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
        out.line(format!("    {}\n    {}", denials::reason(one), denials::cure(context, one)))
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
