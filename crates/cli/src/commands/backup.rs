use std::path::PathBuf;

use clap::Args;

use sandkeep_operations::backup::{self, Problem, Restored, Stage, Summary};
use sandkeep_types::{Result, count};

use crate::Global;
use crate::context::Context;
use crate::output::{answer, explain, say, size};

/// Copy every sandbox, with its history, into a directory, or put them back on blank machines
///
/// Nothing has to stop. A directory that has an earlier backup gets only what is new.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep backup /mnt/backup/sandkeep
  sandkeep backup --verify /mnt/backup/sandkeep
  sandkeep backup --restore /mnt/backup/sandkeep")]
pub struct Backup {
    /// The backup's directory
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Put the backup back. Directories that have files are left as they are
    #[arg(long)]
    restore: bool,
    /// Leave the backup's gateway tokens valid, even any that were revoked after it was made
    #[arg(long, requires = "restore")]
    keep_tokens: bool,
    /// Read the whole backup, and change nothing
    #[arg(long, conflicts_with = "restore")]
    verify: bool,
}

fn contents(Summary { sandboxes, snapshots, images, events, .. }: &Summary) -> String {
    let [snapshots, images] = [count(*snapshots, "snapshot"), count(*images, "image")];
    format!(
        "{} with {snapshots}, {images} and {}",
        format_args!("{sandboxes} {}", if *sandboxes == 1 { "sandbox" } else { "sandboxes" }),
        count(*events, "event")
    )
}

/// Returns the exit status.
fn report(problems: &[Problem]) -> u8 {
    for Problem { node, sandbox, error } in problems {
        let whose = sandbox.as_ref().map_or(format!("the node {node}"), ToString::to_string);
        explain(&error.clone().context(whose));
    }
    (!problems.is_empty()).into()
}

impl Backup {
    pub async fn execute(self, global: Global) -> Result<u8> {
        let json = global.json;
        if self.verify {
            let checked = backup::verify(&self.directory)?;
            let state =
                if checked.problems.is_empty() { "is whole" } else { "is sound, but has gaps" };
            let text = format!(
                "The backup of {} {state}: {}",
                checked.summary.created_at,
                contents(&checked.summary)
            );
            return answer(json, &checked, text).map(|_| report(&checked.problems));
        } else if self.restore {
            return restored(json, &backup::restore(&self.directory, self.keep_tokens).await?);
        }
        let made = backup::make(&Context::connect(global).await?.client, &self.directory).await?;
        let (added, all) = (size(made.added_bytes), size(made.summary.bytes));
        let text =
            format!("Backed up {}. It added {added}, and takes {all}", contents(&made.summary));
        answer(json, &made, text).map(|_| report(&made.problems))
    }
}

fn restored(json: bool, done: &Restored) -> Result<u8> {
    let Summary { created_at, events, .. } = done.summary;
    let text = match done.stage {
        Stage::Log => format!(
            "Restored the log of {created_at}, with {}\nNow start NATS with its usual accounts, then the services but no gateway, and run this again as `client`",
            count(events, "event")
        ),
        Stage::Nodes if done.problems.is_empty() => {
            format!(
                "Restored {}, as of {created_at}\nThe backup has no later change of policy. Whatever an earlier attempt restored was left as it is",
                contents(&done.summary)
            )
        }
        Stage::Nodes => format!(
            "Restored the backup of {created_at}, but for what follows. Another attempt goes on from here"
        ),
    };
    answer(json, done, text)?;
    if done.revoked_tokens > 0 {
        say(format_args!(
            "revoked the backup's {}, in case one was revoked after it was made; `sandkeep token create USER` gives a user their sandboxes again",
            count(done.revoked_tokens, "token")
        ));
    }
    for file in &done.unwritten {
        say(format_args!(
            "{file} is outside its sandbox's workspace, and was not written; `sandkeep -n NAME snapshot restore` writes it"
        ));
    }
    for directory in &done.kept {
        say(format_args!(
            "{directory} has files, and was left as it is; `sandkeep -n NAME snapshot restore` gives it a snapshot's"
        ));
    }
    Ok(report(&done.problems))
}
