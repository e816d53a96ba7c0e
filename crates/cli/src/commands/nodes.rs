use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use sandkeep_operations::nodes::{self, Drained, Forgotten, MovedItem, NodeItem, Staying, Which};
use sandkeep_protocol::node::NodeState;
use sandkeep_types::{Error, NodeName, Result, SandboxName, count, some_of};

use super::run;
use crate::context::Context;
use crate::output::{Out, age, answer, explain, say, size};
use crate::question::{agrees, can_ask};

/// An SDK's sandbox has no run any more half a minute after its last command.
const USUAL_WAIT: Duration = Duration::from_secs(60);

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep nodes")]
pub struct Nodes {
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(Subcommand)]
enum Change {
    /// Move every sandbox off a node, and put no new one there until `nodes resume`
    #[command(after_help = "Example:\n  sandkeep nodes drain node2 --wait 10m --force")]
    Drain {
        /// The node, as `nodes` names it
        #[arg(value_name = "NODE")]
        drained: NodeName,
        /// Wait this long for live runs to end [default: 1m; with --force, not at all]
        #[arg(long, value_name = "DURATION", value_parser = run::duration)]
        wait: Option<Duration>,
        /// Then stop the runs that are still live. Otherwise their sandboxes stay
        #[arg(long)]
        force: bool,
    },
    /// Put a node that was drained or forgotten back in service
    #[command(after_help = "Example:\n  sandkeep nodes resume node2")]
    Resume {
        /// The node, which must be up
        #[arg(value_name = "NODE")]
        resumed: NodeName,
    },
    /// Give up a node that is lost. Its sandboxes come back elsewhere from what was pushed or backed up, or are purged
    #[command(
        after_help = "Example:\n  sandkeep nodes forget node2 --backup /mnt/backup/sandkeep --dry-run"
    )]
    Forget {
        /// The node, which must not answer
        #[arg(value_name = "NODE")]
        lost: NodeName,
        /// Also take its sandboxes from this backup, with their private homes
        #[arg(long, value_name = "DIR")]
        backup: Option<PathBuf>,
        /// Only show what would come back, and what would be lost
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep move api --node node2\n\n\
Without --node, it goes to the least loaded of the other nodes.")]
pub struct Move {
    /// The sandbox, as `list` names it
    #[arg(value_name = "NAME")]
    sandbox: SandboxName,
    /// First stop its live runs
    #[arg(long)]
    force: bool,
}

impl Move {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.named(self.sandbox).await?;
        let moved =
            nodes::move_to(&context.client, &sandbox, context.node.clone(), self.force).await?;
        answer(context.json, &moved, describe(&moved))
    }
}

impl Nodes {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        match self.change {
            None => list(context).await,
            Some(Change::Drain { drained, wait, force }) => {
                let wait = wait.unwrap_or(if force { Duration::ZERO } else { USUAL_WAIT });
                drain(context, drained, wait, force).await
            }
            Some(Change::Resume { resumed }) => {
                let resumed = nodes::resume(&context.client, resumed).await?;
                answer(context.json, &resumed, format!("{} is in service", resumed.node))
            }
            Some(Change::Forget { lost, backup, dry_run }) => {
                forget(context, lost, backup.as_deref(), dry_run).await
            }
        }
    }
}

fn title(Which { id, name, owner }: &Which) -> String {
    owner.as_ref().map_or(name.to_string(), |owner| format!("{name} ({owner}'s; {id})"))
}

fn describe(MovedItem { sandbox, from, node, workspace, moved_bytes, left }: &MovedItem) -> String {
    let name = title(sandbox);
    if from == node {
        return format!("{name} is on {node} already");
    }
    let left = left.as_ref().map(|path| format!("; {path} stays on {from}")).unwrap_or_default();
    format!("Moved {name} to {workspace} on {node} ({}){left}", size(*moved_bytes))
}

/// Says why each stays, and returns the exit status.
fn tell_of(staying: &[Staying], node: &NodeName) -> u8 {
    for Staying { sandbox, error } in staying {
        explain(&error.clone().context(format!("{} is still on {node}", title(sandbox))));
    }
    u8::from(!staying.is_empty())
}

async fn drain(context: &Context, node: NodeName, wait: Duration, force: bool) -> Result<u8> {
    let drained = nodes::drain(context.session(), node, wait, force).await?;
    let Drained { node, moved, staying } = &drained;
    let rest = if staying.is_empty() { "is empty, and " } else { "" };
    let last = format!("{node} {rest}takes no new sandbox until `sandkeep nodes resume {node}`");
    answer(
        context.json,
        &drained,
        Vec::from_iter(moved.iter().map(describe).chain([last])).join("\n"),
    )?;
    Ok(tell_of(staying, node))
}

fn outcome(Forgotten { node, recovered, lost, .. }: &Forgotten, dry_run: bool) -> String {
    let (back, gone) =
        if dry_run { ("Would recover", "Would lose") } else { ("Recovered", "Lost") };
    let recovered = recovered.iter().map(|one| {
        let on = one.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        let mut lines = format!(
            "{back} {}{on} from {} of {}",
            title(&one.sandbox),
            one.snapshot,
            age(one.taken_at)
        );
        if one.lost_runs > 0 {
            lines +=
                &format!("\n  its files lack the work of {}", count(one.lost_runs, "later run"));
        }
        if one.lost_snapshots > 0 {
            let among = if one.lost_labels.is_empty() {
                String::new()
            } else {
                format!(", among them {}", some_of(&one.lost_labels))
            };
            lines += &format!("\n  it loses {}{among}", count(one.lost_snapshots, "snapshot"));
        }
        match one.home_as_of {
            Some(time) => {
                lines + &format!("\n  its private home is the backup's, of {}", age(time))
            }
            None => lines + "\n  its private home, if it had one, is lost",
        }
    });
    let lost =
        lost.iter().map(|one| format!("{gone} {}, of which no snapshot was saved", title(one)));
    let last = if dry_run { format!("Would forget {node}") } else { format!("Forgot {node}") };
    Vec::from_iter(recovered.chain(lost).chain([last])).join("\n")
}

async fn forget(
    context: &Context,
    node: NodeName,
    backup: Option<&Path>,
    dry_run: bool,
) -> Result<u8> {
    if !dry_run && can_ask() {
        let foreseen = nodes::forget(&context.client, node.clone(), backup, true).await?;
        outcome(&foreseen, true).lines().for_each(say);
        if backup.is_none() {
            say("If you have a backup, `--backup DIR` brings back more");
        }
        if !agrees("That cannot be undone. Go on?")? {
            return Err(Error::refused("nothing was changed"));
        }
    }
    let forgotten = nodes::forget(&context.client, node, backup, dry_run).await?;
    answer(context.json, &forgotten, outcome(&forgotten, dry_run))?;
    Ok(tell_of(&forgotten.staying, &forgotten.node))
}

async fn list(context: &Context) -> Result<u8> {
    let (nodes, mut out) = (nodes::list(&context.client).await?, Out::new());
    if context.json {
        return answer(true, &nodes, "");
    }
    let mut rows = vec![
        ["NAME", "STATE", "STARTED", "SANDBOXES", "RUNS", "VERSION", "ROOTS"].map(String::from),
    ];
    for NodeItem { name, up, state, started_at, load } in nodes {
        let answers = if up { "up" } else { "down" };
        let state = match state {
            NodeState::InService => answers.to_owned(),
            NodeState::Drained => format!("{answers}, drained"),
            NodeState::Forgotten => format!("{answers}, forgotten"),
        };
        let [sandboxes, runs, version, roots] = load.map_or_else(Default::default, |status| {
            let roots = if status.roots.is_empty() { "any".into() } else { some_of(&status.roots) };
            [status.sandboxes.to_string(), status.live_runs.to_string(), status.version, roots]
        });
        let started = started_at.map(age).unwrap_or_default();
        rows.push([name.to_string(), state, started, sandboxes, runs, version, roots]);
    }
    out.table(&rows)?;
    out.finish()
}
