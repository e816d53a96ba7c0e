use std::path::{Path, PathBuf};

use anstyle::Style;
use clap::Args;
use sandkeep_client::Client;
use sandkeep_client::protocol::runtime::{Between, Compare};
use sandkeep_client::protocol::snapshot::{Change, EntryKind, Side};
use sandkeep_client::protocol::{Dir, PathSet, git_dir_of};
use sandkeep_patch::{Kind, line_counts, write_patch};
use sandkeep_types::{Result, count, printable, some_of};
use serde::Serialize;
use serde_json::json;

use super::changes::Changed;
use crate::context::{Context, resolve};
use crate::output::{BOLD, CYAN, GREEN, Out, RED, say};

/// Both sides of a file are held in memory.
const MAX_PATCHED: u64 = 64 << 20;

/// Show what the last run changed, as a patch that `git apply` takes
///
/// Git directories are left out; `log` lists what changed in them.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep diff
  sandkeep diff --step v4 --stat
  sandkeep diff v2 -- src    # from v2 to the workspace as it is now
  sandkeep diff try          # all that changed in the fork `try`
  sandkeep diff try other    # from one fork to another")]
pub struct Diff {
    /// Compare from this snapshot or fork
    from: Option<String>,
    /// To this one, not to the workspace as it is now
    to: Option<String>,
    /// Show the one step that ended at this checkpoint
    #[arg(long, value_name = "vN", conflicts_with = "from")]
    step: Option<String>,
    /// Count the changed lines of each file instead
    #[arg(long)]
    stat: bool,
    /// Only these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Stat {
    #[serde(flatten)]
    changed: Changed,
    /// Absent for what is not text.
    added: Option<u64>,
    removed: Option<u64>,
}

/// What git would keep of one side.
type Blob = Option<(Kind, Vec<u8>)>;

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
        let sandbox = context.existing().await?;
        let (client, paths) = (&context.client, resolve(&sandbox, &self.paths)?);
        [&self.from, &self.to].into_iter().for_each(warn_of_paths);
        let between = match (self.step, self.from, self.to) {
            (Some(step), ..) => Between::StepEndingAt(step),
            (None, Some(from), Some(to)) => Between::Snapshots(from, to),
            (None, Some(from), None) => Between::SnapshotAndNow(from),
            (None, None, _) => Between::LastRun,
        };
        let trees = client.call(Compare { sandbox: sandbox.id, between }).await?;
        let (is_named, mut outside) = (!paths.0.is_empty(), Vec::new());
        let mut changes = trees.map(|two| client.changes(two.trees, paths, true).within(two.scope));
        let (mut out, mut stats, mut patch, mut too_large) =
            (Out::paged(context.json), vec![], vec![], vec![]);
        while let Some(changes) = &mut changes
            && let Some(change) = changes.next().await?
        {
            if git_dir_of(&change.path).is_some() {
                continue;
            }
            let blobs = blobs(client, &change, MAX_PATCHED).await?;
            if self.stat || context.json {
                stats.push(stat(&change, blobs.as_ref()));
            }
            match &blobs {
                _ if self.stat => {}
                // `git apply` would take it for a file of the workspace.
                _ if change.path.is_outside() && !is_named && !out.is_terminal => {
                    outside.push(change.path)
                }
                None => too_large.push(change.path),
                Some([old, new]) => {
                    write_patch(&mut patch, change.path.as_bytes(), side(old), side(new));
                }
            }
            if !context.json {
                print_patch(&mut out, &std::mem::take(&mut patch))?;
            }
        }
        if context.json {
            let patch = (!self.stat).then(|| String::from_utf8_lossy(&patch));
            out.json(&json!({ "files": stats, "patch": patch }))?;
        } else if self.stat {
            print_stats(&mut out, &stats)?;
        }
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
        match patch_of(client, &change, MAX_PATCHED).await? {
            Some(patch) => print_patch(&mut out, &patch)?,
            None => say(format!("{} is too large to show", change.path)),
        }
    }
    out.finish()
}

/// One file's part of a patch. `None` if either side has more than `limit` bytes.
pub async fn patch_of(client: &Client, change: &Change, limit: u64) -> Result<Option<Vec<u8>>> {
    Ok(blobs(client, change, limit).await?.map(|[old, new]| {
        let mut patch = Vec::new();
        write_patch(&mut patch, change.path.as_bytes(), side(&old), side(&new));
        patch
    }))
}

/// `None` if either side is too large.
async fn blobs(client: &Client, change: &Change, limit: u64) -> Result<Option<[Blob; 2]>> {
    if change.old.iter().chain(&change.new).any(|side| side.size > limit) {
        return Ok(None);
    }
    let blob = async |side: &Option<Side>| -> Result<Blob> {
        let Some(side) = side else { return Ok(None) };
        let kind = match side.kind {
            EntryKind::File if side.mode & 0o100 != 0 => Kind::Executable,
            EntryKind::File => Kind::File,
            EntryKind::Symlink => Kind::Symlink,
            EntryKind::Directory | EntryKind::Special => return Ok(None),
        };
        Ok(Some((kind, client.content(side).await.map_err(|e| e.context(&change.path))?)))
    };
    Ok(Some([blob(&change.old).await?, blob(&change.new).await?]))
}

fn side(blob: &Blob) -> Option<sandkeep_patch::Side<'_>> {
    blob.as_ref().map(|(kind, content)| sandkeep_patch::Side { kind: *kind, content })
}

fn stat(change: &Change, blobs: Option<&[Blob; 2]>) -> Stat {
    let lines = blobs.and_then(|blobs| {
        let [old, new] = blobs.each_ref().map(|blob| side(blob).map_or(&[][..], |s| s.content));
        line_counts(old, new)
    });
    let (added, removed) = lines.unzip();
    Stat { changed: change.into(), added, removed }
}

/// A terminal gets colour, and no byte that could drive it.
fn print_patch(out: &mut Out, patch: &[u8]) -> Result<()> {
    if !out.is_terminal {
        return out.bytes(patch);
    }
    lines(patch).try_for_each(|(style, line)| out.line(out.paint(style, line)))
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
