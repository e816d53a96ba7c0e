use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anstyle::Style;
use clap::Args;
use sandkeep_client::Client;
use sandkeep_operations::changes::{self, FileDiff, Stat};
use sandkeep_operations::paths::in_sandbox;
use sandkeep_protocol::runtime::Between;
use sandkeep_protocol::{Concern, Dir, PathSet};
use sandkeep_types::{RelPath, Result, count, printable, some_of};
use serde::Serialize;

use super::highlight::highlight;
use crate::context::Context;
use crate::output::{BOLD, CYAN, GREEN, Out, RED, YELLOW, say};

/// Both sides of a file are held in memory.
const MAX_PATCHED: u64 = 64 << 20;

/// Show what the last run changed, as a patch that `git apply` takes
///
/// Git directories are left out; `log` lists what changed in them.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep diff
  sandkeep diff --turn
  sandkeep diff --step v4 --stat
  sandkeep diff v2 -- src    # from v2 to the workspace as it is now
  sandkeep diff try          # all that changed in the fork `try`
  sandkeep diff try other    # from one fork to another")]
pub struct Diff {
    /// Compare from this snapshot or fork
    from: Option<String>,
    /// Compare to this snapshot or fork [default: the workspace as it is now]
    to: Option<String>,
    /// Show the one step that ended at this checkpoint
    #[arg(long, value_name = "vN", conflicts_with = "from")]
    step: Option<String>,
    /// Show what one prompt changed [default N: the newest]
    #[arg(long, value_name = "N", conflicts_with_all = ["from", "step"])]
    turn: Option<Option<u32>>,
    /// On a terminal, show what git ignores too, instead of one line for each directory
    #[arg(long)]
    ignored: bool,
    /// Print the number of changed lines in each file instead of a patch
    #[arg(long)]
    stat: bool,
    /// Show only these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Report<'a> {
    files: &'a [Stat],
    patch: Option<Cow<'a, str>>,
    concerns: Vec<Noted<'a>>,
}

#[derive(Serialize)]
struct Noted<'a> {
    concern: Concern,
    path: &'a RelPath,
}

/// For an argument that names a snapshot or a fork.
pub fn warn_of_paths(name: &Option<String>) {
    if let Some(name) = name.as_ref().filter(|name| Path::new(name).exists()) {
        say(format!(
            "`{}` is taken for a snapshot or fork; a path goes after `--`",
            printable(name)
        ));
    }
}

impl Diff {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        // A fork's name is enough to find the sandbox by.
        let fork = self.from.as_ref().and_then(|name| name.parse().ok());
        let sandbox = match fork {
            Some(fork) if context.is_off_the_nodes().await => context.named(fork).await?,
            _ => context.existing().await?,
        };
        let (client, paths) = (&context.client, in_sandbox(&sandbox, &self.paths)?);
        [&self.from, &self.to].into_iter().for_each(warn_of_paths);
        let between = match (self.step, self.from, self.to) {
            (Some(step), ..) => Between::StepEndingAt(step),
            (None, Some(from), Some(to)) => Between::Snapshots(from, to),
            (None, Some(from), None) => Between::SnapshotAndNow(from),
            (None, None, _) => self.turn.map_or(Between::LastRun, Between::Turn),
        };
        let is_named = !paths.0.is_empty();
        let mut diff = changes::Diff::new(client, &sandbox, between, paths).await?;
        let mut out = Out::paged(context.json);
        if out.is_terminal && !context.json && !self.ignored && !is_named {
            diff = diff.folded();
        }
        let review =
            if self.stat || context.json { diff.review(client).await? } else { Default::default() };
        let (mut stats, mut patch) = (Vec::new(), Vec::new());
        let (mut outside, mut too_large) = (Vec::new(), Vec::new());
        while let Some(change) = diff.next().await? {
            let file = FileDiff::read(client, &change, MAX_PATCHED).await?;
            stats.extend((self.stat || context.json).then(|| file.stat()));
            if self.stat {
                continue;
            }
            match file.patch() {
                // `git apply` would take it for a file of the workspace.
                _ if change.path.is_outside() && !is_named && !out.is_terminal => {
                    outside.push(change.path)
                }
                None => too_large.push(change.path),
                Some(part) if context.json => patch.extend(part),
                Some(part) => print_patch(&mut out, &change.path, &part)?,
            }
        }
        if context.json {
            let patch = (!self.stat).then(|| String::from_utf8_lossy(&patch));
            out.json(&Report {
                files: &stats,
                patch,
                concerns: review
                    .concerns
                    .iter()
                    .map(|(concern, path)| Noted { concern: *concern, path })
                    .collect(),
            })?;
        } else if self.stat {
            super::changes::concerns(&review)
                .try_for_each(|line| out.line(out.paint(YELLOW, format!(" ! {line}"))))?;
            print_stats(&mut out, &stats)?;
        }
        super::changes::print_ignored(&mut out, diff.ignored())?;
        let status = out.finish();
        if !outside.is_empty() {
            say(format!(
                "the patch leaves out what is outside the workspace, unless that is named after `--`: {}",
                some_of(&outside)
            ));
        }
        if !too_large.is_empty() {
            let (paths, limit) = (some_of(&too_large), MAX_PATCHED >> 20);
            say(format!("the patch leaves out what is larger than {limit} MiB: {paths}"));
        }
        status
    }
}

/// The whole patch between two trees, git directories included, for reading.
pub async fn print_all(client: &Client, trees: [Dir; 2]) -> Result<u8> {
    let (mut out, mut changes) = (Out::new(), client.changes(trees, PathSet::ALL, true));
    while let Some(change) = changes.next().await? {
        match FileDiff::read(client, &change, MAX_PATCHED).await?.patch() {
            Some(patch) => print_patch(&mut out, &change.path, &patch)?,
            None => say(format!("{} is too large to show", change.path)),
        }
    }
    out.finish()
}

/// A terminal gets colour, and no byte that could drive it.
fn print_patch(out: &mut Out, path: &RelPath, patch: &[u8]) -> Result<()> {
    if !out.is_terminal {
        return out.bytes(patch);
    }
    let lines = Vec::from_iter(lines(patch));
    highlight(&path.to_string(), &lines).into_iter().try_for_each(|parts| {
        out.line(String::from_iter(parts.into_iter().map(|(style, text)| out.paint(style, text))))
    })
}

/// One file's patch for reading: printable but for tabs, and without binary data.
pub fn lines(patch: &[u8]) -> impl Iterator<Item = (Style, String)> {
    let (mut in_hunks, mut is_binary) = (false, false);
    patch.split_inclusive(|byte| *byte == b'\n').map_while(move |line| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        if std::mem::replace(&mut is_binary, line == b"GIT binary patch") {
            return None;
        }
        in_hunks = line.starts_with(b"@@") || (in_hunks && !line.starts_with(b"diff "));
        let style = match line.first() {
            _ if !in_hunks => BOLD,
            Some(b'@') => CYAN,
            Some(b'+') => GREEN,
            Some(b'-') => RED,
            _ => Style::new(),
        };
        let columns: Vec<_> = line.split(|byte| *byte == b'\t').map(printable).collect();
        Some((style, columns.join("\t")))
    })
}

fn print_stats(out: &mut Out, stats: &[Stat]) -> Result<()> {
    let widths = stats.iter().map(|stat| stat.changed.path.to_string().chars().count());
    let (Some(width), mut totals) = (widths.max().map(|width| width.min(60)), (0, 0)) else {
        return Ok(());
    };
    for Stat { changed, added, removed } in stats {
        let lines = added.zip(*removed).map_or("binary".to_owned(), |(added, removed)| {
            totals = (totals.0 + added, totals.1 + removed);
            format!(
                "{} {}",
                out.paint(GREEN, format!("+{added}")),
                out.paint(RED, format!("-{removed}"))
            )
        });
        out.line(format!(" {:width$} | {lines}", changed.path))?;
    }
    out.line(format!(" {} changed, +{} -{}", count(stats.len(), "file"), totals.0, totals.1))
}
