//! Lists of changed paths, as `log` and every restore show them.

use anstyle::Style;
use sandkeep_operations::changes::{Changed, Fate};
use sandkeep_protocol::git_dir_of;
use sandkeep_protocol::review::{Ignored, Review};
use sandkeep_types::{HostPath, Result, count};

use super::repositories;
use crate::output::{DIM, GREEN, Out, RED, YELLOW};

/// On a terminal a longer list is cut short.
pub const SHOWN: usize = 20;
const MAX_CONCERNS: usize = 10;

pub fn mark(fate: Fate) -> (Style, char) {
    match fate {
        Fate::Added => (GREEN, 'A'),
        Fate::Modified => (YELLOW, 'M'),
        Fate::Deleted => (RED, 'D'),
    }
}

/// One line for each path, and one for each repository. There are `unlisted` more than `changes`.
pub fn print(out: &mut Out, changes: &[Changed], unlisted: u64) -> Result<()> {
    let one_repository =
        |a: &Changed, b: &Changed| git_dir_of(&a.path).is_some_and(|git| b.path.starts_with(&git));
    let mut groups = changes.chunk_by(one_repository);
    for group in groups.by_ref().take(if out.is_terminal { SHOWN } else { usize::MAX }) {
        let [first, rest @ ..] = group else { continue };
        let (style, mark) = mark(rest.iter().fold(first.status, |all, one| all.and(one.status)));
        let mark = out.paint(style, mark);
        match git_dir_of(&first.path).filter(|_| !rest.is_empty()) {
            Some(git) => {
                let parts = repositories::parts(&git, group.iter().map(|one| &one.path));
                out.line(format!("  {mark} {git}/ ({}: {parts})", count(group.len(), "file")))?;
            }
            None => out.line(format!("  {mark} {}", first.path))?,
        }
    }
    match groups.count() as u64 + unlisted {
        0 => Ok(()),
        more => out.line(out.paint(DIM, format!("  and {more} more; pipe this to see them all"))),
    }
}

/// Such as `node_modules/ (ignored: 34000 added)`.
pub fn ignored_label(group: &Ignored) -> (Fate, String) {
    let kinds = [
        (group.added, "added", Fate::Added),
        (group.modified, "changed", Fate::Modified),
        (group.deleted, "deleted", Fate::Deleted),
    ];
    let kinds = kinds.iter().filter(|(number, ..)| *number > 0);
    let fate = kinds.clone().map(|(.., fate)| *fate).reduce(Fate::and).unwrap_or(Fate::Modified);
    let counts =
        Vec::from_iter(kinds.map(|(number, what, _)| format!("{number} {what}"))).join(", ");
    (
        fate,
        if group.is_directory {
            format!("{}/ (ignored: {counts})", group.path)
        } else {
            format!("{} (ignored)", group.path)
        },
    )
}

pub fn print_ignored(out: &mut Out, groups: &[Ignored]) -> Result<()> {
    let shown = groups.len().min(if out.is_terminal { SHOWN } else { usize::MAX });
    for (fate, label) in groups[..shown].iter().map(ignored_label) {
        out.line(out.paint(DIM, format!("  {} {label}", mark(fate).1)))?;
    }
    match groups[shown..].iter().map(Ignored::count).sum::<u64>() {
        0 => Ok(()),
        more => out.line(
            out.paint(DIM, format!("  and {} in other directories", count(more, "ignored file"))),
        ),
    }
}

/// One line for each kind.
pub fn concerns(review: &Review) -> impl Iterator<Item = String> {
    review.concerns.chunk_by(|a, b| a.0 == b.0).filter_map(|group| {
        let paths =
            Vec::from_iter(group.iter().take(MAX_CONCERNS).map(|(_, path)| path.to_string()))
                .join(", ");
        let (concern, _) = group.first()?;
        Some(match (group.len().saturating_sub(MAX_CONCERNS), review.may_omit(*concern)) {
            (0, _) => format!("{concern}: {paths}"),
            (more, true) => format!("{concern}: {paths} and at least {more} more"),
            (more, false) => format!("{concern}: {paths} and {more} more"),
        })
    })
}

/// A part of a container that snapshots hold.
pub fn place(path: &HostPath) -> String {
    match path.parent() {
        None => "the root filesystem".into(),
        Some(_) => format!("the volume at {path}"),
    }
}

pub fn print_places(out: &mut Out, places: &[HostPath]) -> Result<()> {
    places
        .iter()
        .try_for_each(|path| out.line(format!("  {} {}", out.paint(YELLOW, 'M'), place(path))))
}
