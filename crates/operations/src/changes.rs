//! What differs between two states of a sandbox, as a list of paths or as patches.

use sandkeep_client::{Changes, Client};
use sandkeep_patch::{Kind, line_counts, write_patch};
use sandkeep_protocol::review::{Ignored, Review, ReviewTrees};
use sandkeep_protocol::runtime::{Between, Compare, Compared, Sandbox};
use sandkeep_protocol::snapshot::{Change, EntryKind, Side};
use sandkeep_protocol::{Dir, PathSet, git_dir_of};
use sandkeep_types::{RelPath, Result};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Added,
    Modified,
    Deleted,
}

impl Fate {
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

pub async fn list(changes: &mut Changes<'_>) -> Result<Vec<Changed>> {
    let mut all = Vec::new();
    while let Some(change) = changes.next().await? {
        all.push(Changed::from(&change));
    }
    Ok(all)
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

#[derive(Serialize)]
pub struct Stat {
    #[serde(flatten)]
    pub changed: Changed,
    /// Absent for what is not text.
    pub added: Option<u64>,
    pub removed: Option<u64>,
}

const MAX_GIT_FILES: usize = 1000;

/// What git would keep of one side.
type Blob = Option<(Kind, Vec<u8>)>;

/// The files that differ, one at a time. Git directories are left out.
pub struct Diff<'a> {
    changes: Option<Changes<'a>>,
    review: Option<ReviewTrees>,
    /// The first of the paths that have been left out so far, but for git's objects.
    pub git_files: Vec<Changed>,
}

impl<'a> Diff<'a> {
    pub async fn new(
        client: &'a Client,
        sandbox: &Sandbox,
        between: Between,
        paths: PathSet,
    ) -> Result<Self> {
        let compared = client.call(Compare { sandbox: sandbox.id, between }).await?;
        let review = compared.map(|Compared { trees, scope, rules }| ReviewTrees {
            trees,
            paths,
            scope,
            rules,
        });
        let changes =
            review.clone().map(|it| client.changes(it.trees, it.paths, true).within(it.scope));
        Ok(Self { changes, review, git_files: Vec::new() })
    }

    /// What git ignores is then only counted, in [`Self::ignored`].
    #[must_use]
    pub fn folded(self) -> Self {
        Self {
            changes: self.changes.map(|it| it.folding(self.review.as_ref().map(|it| it.rules))),
            ..self
        }
    }

    pub fn ignored(&self) -> &[Ignored] {
        self.changes.as_ref().map_or(&[], |changes| &changes.ignored)
    }

    pub async fn review(&self, client: &Client) -> Result<Review> {
        let Some(request) = self.review.clone() else { return Ok(Review::default()) };
        client.call(request).await
    }

    pub async fn next(&mut self) -> Result<Option<Change>> {
        let Some(changes) = &mut self.changes else { return Ok(None) };
        loop {
            match changes.next().await? {
                Some(change) if git_dir_of(&change.path).is_some() => {
                    let is_object = change.path.names().any(|name| name == b"objects");
                    if !is_object && self.git_files.len() < MAX_GIT_FILES {
                        self.git_files.push((&change).into());
                    }
                }
                next => return Ok(next),
            }
        }
    }
}

/// Both sides of one file, in memory.
pub struct FileDiff<'a> {
    change: &'a Change,
    /// Absent if either side is too large.
    blobs: Option<[Blob; 2]>,
}

impl<'a> FileDiff<'a> {
    /// A side of more than `limit` bytes is not read.
    pub async fn read(client: &Client, change: &'a Change, limit: u64) -> Result<Self> {
        Ok(Self { change, blobs: blobs(client, change, limit).await? })
    }

    /// As `git apply` takes it. `None` if a side is too large.
    pub fn patch(&self) -> Option<Vec<u8>> {
        let ([old, new], mut patch) = (self.blobs.as_ref()?, Vec::new());
        write_patch(&mut patch, self.change.path.as_bytes(), side(old), side(new));
        Some(patch)
    }

    pub fn stat(&self) -> Stat {
        let lines = self.blobs.as_ref().and_then(|blobs| {
            let [old, new] =
                blobs.each_ref().map(|blob| side(blob).map_or(&[][..], |it| it.content));
            line_counts(old, new)
        });
        let (added, removed) = lines.unzip();
        Stat { changed: self.change.into(), added, removed }
    }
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

fn side(blob: &Blob) -> Option<sandkeep_patch::PatchSide<'_>> {
    blob.as_ref().map(|(kind, content)| sandkeep_patch::PatchSide { kind: *kind, content })
}
