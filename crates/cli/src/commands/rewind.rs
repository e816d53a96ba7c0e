//! `sandkeep rewind`.

use clap::Args;
use sandkeep_operations::paths::position;
use sandkeep_operations::restore::{self, RestoreReport};
use sandkeep_operations::rewind::{RewindRequest, Rewound};
use sandkeep_types::{Error, Result, RunId, SandboxName, count, printable};
use serde::Serialize;

use super::restored::{self, Reverse, Wording};
use crate::context::Context;
use crate::output::{Out, answer, quoted, say};
use crate::question::{agrees, can_ask};

/// Take the files and the agent's conversation back to before a prompt
///
/// Your own edits stay, as with `undo`. The conversation is forked and never cut, so `redo` reverses both.
/// The agent's own "continue" then goes on from there. It works for claude, codex, gemini and opencode.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep rewind && sandkeep run -- claude --continue
  sandkeep rewind 4 --dry-run
  sandkeep rewind 4 --fork other    # try another way, and keep the first")]
pub struct Rewind {
    /// The turn, as `log` numbers it [default: the newest]
    #[arg(value_name = "N")]
    turn: Option<u32>,
    /// Make a fork at that point, with its conversation, and change nothing here
    #[arg(long, value_name = "NAME")]
    fork: Option<SandboxName>,
    /// If the agent is running, stop it and start it again at that point, without asking
    #[arg(long, conflicts_with = "fork")]
    restart: bool,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// On a conflict, take the old content. Do not ask, even if some of the changes may be yours
    #[arg(long)]
    force: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    turn: u32,
    turns: &'a [u32],
    prompt: &'a str,
    command: &'a [String],
    stopped: &'a [RunId],
    #[serde(flatten)]
    files: RestoreReport<'a>,
}

/// Such as `turn 4 and 2 later turns`.
pub fn turns_of(Rewound { turn, dropped, .. }: &Rewound) -> String {
    match dropped.len().saturating_sub(1) {
        0 => format!("turn {turn}"),
        later => format!("turn {turn} and {}", count(later, "later turn")),
    }
}

/// The command that goes on from there. Agents file their conversations by directory.
pub fn continuation(context: &Context, Rewound { command, cwd, restored, .. }: &Rewound) -> String {
    let elsewhere = (*cwd != position(&restored.sandbox))
        .then(|| format!("--cwd {} ", quoted(cwd.under(&restored.sandbox.workspace).display())));
    context.suggest(format!("run {}-- {}", elsewhere.unwrap_or_default(), command.join(" ")))
}

impl Rewind {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { turn, fork, restart, dry_run, force } = self;
        let mut request = RewindRequest {
            sandbox: context.existing().await?,
            turn,
            fork,
            force,
            may_stop: restart,
            is_confirmed: false,
        };
        if dry_run || !context.json && can_ask() {
            let planned = request.preview(context.session()).await?;
            let must_stop = !planned.live.is_empty() && !restart;
            if dry_run {
                return print(context, &planned, false).await;
            } else if must_stop || planned.restored.writer_unknown && !force {
                print(context, &planned, false).await?;
                let agent = planned.command.first().map_or("the agent", String::as_str);
                if !agrees(&if must_stop {
                    format!("Stop {agent}, rewind, and start it again there?")
                } else {
                    "Rewind?".into()
                })? {
                    return Err(Error::refused("nothing was changed")
                        .hint("`--fork NAME` tries it in a copy"));
                }
                (request.may_stop, request.is_confirmed) = (true, true);
            }
            request.turn = Some(planned.turn);
        }
        let rewound = request.run(context.session()).await?;
        context.name = request.fork.clone().or(context.name.take());
        print(context, &rewound, request.fork.is_some()).await
    }
}

async fn print(context: &Context, rewound: &Rewound, is_fork: bool) -> Result<u8> {
    let Rewound { turn, dropped, prompt, command, live, restored, .. } = rewound;
    if context.json {
        let files = restore::report(context.session(), restored).await?;
        return answer(
            true,
            &Report { turn: *turn, turns: dropped, prompt, command, stopped: live, files },
            "",
        );
    }
    let mut what = turns_of(rewound);
    if is_fork {
        what += &format!(" in the fork {}", restored.sandbox.name);
    }
    let mut out = Out::new();
    let wording = Wording::new(
        ["Rewound", "rewind"],
        what,
        if is_fork { Reverse::Needless } else { Reverse::Command("redo") },
    );
    let remarks = restored::write(&mut out, context, restored, wording).await?;
    out.line("The prompt was:")?;
    prompt
        .lines()
        .try_for_each(|line| out.line(format!("  {}", printable(line.replace('\t', "    ")))))?;
    out.flush()?;
    remarks.iter().for_each(say);
    if restored.safety.is_some() {
        let command = continuation(context, rewound);
        say(match live.is_empty() {
            true => format!("{command} goes on from there"),
            false => format!(
                "the agent starts again in its terminal; if it had none, {command} goes on from there"
            ),
        });
    }
    out.finish()
}
