//! Lists of changed paths, as `log` and every restore show them.

use anstyle::Style;
use sandkeep_client::protocol::snapshot::Change;
use sandkeep_client::protocol::{Dir, PathSet, git_dir_of};
use sandkeep_client::{Changes, Client};
use sandkeep_types::{HostPath, RelPath, Result, count};
use serde::Serialize;

use super::repositories;
use crate::output::{DIM, GREEN, Out, RED, YELLOW};

/// On a terminal a longer list is cut short.
const SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Added,
    Modified,
    Deleted,
}

impl Fate {
    pub fn mark(self) -> (Style, char) {
        match self {
            Self::Added => (GREEN, 'A'),
            Self::Modified => (YELLOW, 'M'),
            Self::Deleted => (RED, 'D'),
        }
    }

    /// Of several paths that are shown as one.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        if self == other { self } else { Self::Modified }
    }
}

#[derive(Serialize)]
pub struct Changed {
    pub path: RelPath,
    pub status: Fate,
}

impl From<&Change> for Changed {
    fn from(change: &Change) -> Self {
        let status = match (&change.old, &change.new) {
            (None, _) => Fate::Added,
            (_, None) => Fate::Deleted,
            _ => Fate::Modified,
        };
        Self { path: change.path.clone(), status }
    }
}

pub async fn list(mut changes: Changes<'_>) -> Result<Vec<Changed>> {
    let mut all = Vec::new();
    while let Some(change) = changes.next().await? {
        all.push(Changed::from(&change));
    }
    Ok(all)
}

/// One line for each path, and one for each repository.
pub fn print(out: &mut Out, changes: &[Changed]) -> Result<()> {
    let one_repository =
        |a: &Changed, b: &Changed| git_dir_of(&a.path).is_some_and(|git| b.path.starts_with(&git));
    let mut groups = changes.chunk_by(one_repository);
    for group in groups.by_ref().take(if out.is_terminal { SHOWN } else { usize::MAX }) {
        let [first, rest @ ..] = group else { continue };
        let (style, mark) = rest.iter().fold(first.status, |all, one| all.and(one.status)).mark();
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

/// Whether two pairs of trees differ by the same changes.
pub async fn are_the_same(client: &Client, a: [Dir; 2], b: [Dir; 2]) -> Result<bool> {
    let mut both = [a, b].map(|trees| client.changes(trees, PathSet::ALL, false));
    let mut next = async |side: usize| -> Result<_> {
        Ok(both[side].next().await?.map(|change| {
            let sides = [change.old, change.new];
            (change.path, sides.map(|one| one.map(|it| (it.kind, it.mode, it.digest, it.content))))
        }))
    };
    loop {
        match (next(0).await?, next(1).await?) {
            (None, None) => return Ok(true),
            (a, b) if a != b => return Ok(false),
            _ => {}
        }
    }
}
