//! Lists of changed paths, as `log` and every restore show them.

use anstyle::Style;
use sandkeep_operations::changes::{Changed, Fate};
use sandkeep_protocol::git_dir_of;
use sandkeep_types::{HostPath, Result, count};

use super::repositories;
use crate::output::{DIM, GREEN, Out, RED, YELLOW};

/// On a terminal a longer list is cut short.
const SHOWN: usize = 20;

pub fn mark(fate: Fate) -> (Style, char) {
    match fate {
        Fate::Added => (GREEN, 'A'),
        Fate::Modified => (YELLOW, 'M'),
        Fate::Deleted => (RED, 'D'),
    }
}

/// One line for each path, and one for each repository.
pub fn print(out: &mut Out, changes: &[Changed]) -> Result<()> {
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
    match groups.count() {
        0 => Ok(()),
        more => out.line(out.paint(DIM, format!("  and {more} more; pipe this to see them all"))),
    }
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
