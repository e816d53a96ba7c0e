use std::path::PathBuf;

use clap::Args;
use sandkeep_operations::paths::in_sandbox;
use sandkeep_operations::restore::{Confirmed, Restoration, RestorationKind};
use sandkeep_protocol::runtime::{Restored, Steps};
use sandkeep_types::{Error, ErrorKind, Result, count, some_of};

use super::restored::{self, Reverse, Wording};
use crate::context::Context;
use crate::output::quoted;
use crate::question::{agrees, can_ask};

/// Revert what the last run changed, and keep your own later edits and commits
///
/// Only the run's own writes are reverted, whatever you did meanwhile. If you changed the same lines,
/// undo changes nothing and names the file. If it cannot tell who wrote a file, as in a container, it asks.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep undo               # again for the run before that
  sandkeep undo --turn
  sandkeep undo v4 --dry-run
  sandkeep undo -- src/db.rs")]
pub struct Undo {
    /// Revert the one step that ended at this checkpoint
    #[arg(value_name = "vN", group = "steps")]
    step: Option<String>,
    /// Revert every step after this snapshot
    #[arg(long, value_name = "vN", group = "steps")]
    since: Option<String>,
    /// Revert this run, by the start of its id
    #[arg(long, value_name = "ID", group = "steps")]
    run: Option<String>,
    /// Revert what one prompt changed; `rewind` takes back the conversation too [default N: the newest with changes left]
    #[arg(long, value_name = "N", group = "steps")]
    turn: Option<Option<u32>>,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Also revert what `--service` runs wrote, and changes that belong to no step
    #[arg(long)]
    all: bool,
    /// On a conflict, take the old content. Do not ask, even if some of the changes may be yours
    #[arg(long)]
    force: bool,
    /// Revert only these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep undo && sandkeep redo")]
pub struct Redo {
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// On a conflict, take the content from before the undo
    #[arg(long)]
    force: bool,
}

/// Bring in a protected file that a run wrote, such as a git hook or an .envrc
///
/// Your own tools will run it outside the sandbox, so read it first: --dry-run shows it.
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep accept --dry-run .envrc\n  sandkeep accept .envrc")]
pub struct Accept {
    /// A file that `run` or `status` listed as set aside, or a directory that holds some
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Take this run's version, in place of the newest
    #[arg(long, value_name = "ID")]
    run: Option<String>,
    /// Only show the run's version, as a patch
    #[arg(long)]
    dry_run: bool,
    /// Replace the file even if you have changed it since the run
    #[arg(long)]
    force: bool,
}

impl Undo {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { dry_run, all, force, .. } = self;
        let sandbox = context.existing().await?;
        let paths = in_sandbox(&sandbox, &self.paths)?;
        super::diff::warn_of_paths(&self.step);
        let steps = (self.step.map(Steps::EndingAt))
            .or(self.since.map(Steps::Since))
            .or(self.run.map(Steps::OfRun))
            .or(self.turn.map(Steps::Turn))
            .unwrap_or(Steps::Newest);
        let is_bare = steps == Steps::Newest;
        let undo = Restoration {
            sandbox: sandbox.id,
            kind: RestorationKind::Undo { steps, paths, all },
            force,
        };
        let undone = match undo.run(&context.client, dry_run).await {
            Err(refusal) if refusal.kind == ErrorKind::Refused && !context.json && can_ask() => {
                ask_first(context, undo, refusal).await?
            }
            undone => undone?,
        };
        if undone.runs.is_empty() {
            let error = nothing_to_undo(context, &undone);
            return Err(match &*self.paths {
                [] => error,
                _ => Error { message: format!("{} at those paths", error.message), ..error },
            });
        }
        let status = restored::print(context, &undone, undo_wording(&undone)).await?;
        if is_bare && !context.json && undone.prompts > 1 {
            let first = if dry_run {
                String::new()
            } else {
                format!("{} and then ", context.suggest("redo"))
            };
            let [undo, rewind] = ["undo --turn", "rewind"].map(|it| context.suggest(it));
            crate::output::say(format!(
                "that is all {} prompts of the run; for only the last, {first}{undo} or {rewind}",
                undone.prompts
            ));
        }
        Ok(status)
    }
}

pub fn undo_wording(undone: &Restored) -> Wording {
    let runs = match (&*undone.runs, &*undone.command) {
        _ if let Some(turn) = undone.turn => format!("changes of turn {turn}"),
        ([run], command @ [_, ..]) => {
            let line = Vec::from_iter(command.iter().map(quoted)).join(" ");
            format!(
                "changes of run {run} ({line:.60}{})",
                if line.chars().count() > 60 { "…" } else { "" }
            )
        }
        (runs, _) => format!("changes of {}: {}", count(runs.len(), "run"), some_of(runs)),
    };
    Wording::new(["Reverted", "revert"], runs, Reverse::Command("redo"))
}

/// If `refusal` was because the writer is unknown, lists the files and undoes them after a yes.
async fn ask_first(context: &Context, undo: Restoration, refusal: Error) -> Result<Restored> {
    let mut planned = undo.preview(&context.client).await?;
    while planned.writer_unknown {
        restored::print(context, &planned, undo_wording(&planned)).await?;
        if !agrees("Revert them all?")? {
            return Err(
                Error::refused("nothing was changed").hint("name the paths to revert after `--`")
            );
        }
        match undo.confirm(&context.client, planned.trees).await? {
            Confirmed::Done(undone) => return Ok(undone),
            Confirmed::Changed(now) => planned = now,
        }
    }
    Err(refusal)
}

pub fn redo_wording() -> Wording {
    Wording::new(["Reversed", "reverse"], "the undo", Reverse::Safety)
}

/// For an undo that names no run.
pub fn nothing_to_undo(context: &Context, undone: &Restored) -> Error {
    Error::not_found("there is nothing to undo").hint(match &*undone.unclaimed {
        [] => format!(
            "{} lists the steps, and {} what can be restored",
            context.suggest("log"),
            context.suggest("snapshot list")
        ),
        paths => {
            format!("a service or no step made the changes to {}; add `--all`", some_of(paths))
        }
    })
}

impl Redo {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (Self { dry_run, force }, sandbox) = (self, context.existing().await?.id);
        let redo = Restoration { sandbox, kind: RestorationKind::Redo, force };
        let redone = redo.run(&context.client, dry_run).await?;
        restored::print(context, &redone, redo_wording()).await
    }
}

impl Accept {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { dry_run, force, .. } = self;
        let sandbox = context.existing().await?;
        let paths = in_sandbox(&sandbox, &self.paths)?.0;
        let kind = RestorationKind::Accept { paths, run: self.run };
        let accepted =
            Restoration { sandbox: sandbox.id, kind, force }.run(&context.client, dry_run).await?;
        if dry_run && !context.json {
            return super::diff::print_all(&context.client, accepted.trees).await;
        }
        let wording = Wording::new(["Accepted", "accept"], "what was set aside", Reverse::Safety);
        restored::print(context, &accepted, wording).await
    }
}
