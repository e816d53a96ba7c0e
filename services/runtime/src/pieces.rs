//! The trees of pieces: whether they are still stored, and one pair for several.

use std::collections::{BTreeSet, HashMap};

use sandkeep_protocol::snapshot::{Combine, FindUncovered, Merge};
use sandkeep_timeline::{Piece, RecordedPiece, Span, Style};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, RelPath, Result, Version};

use crate::locked_sandbox::LockedSandbox;

/// So many pairs of trees fit a message.
const PAGE: usize = 1000;

/// The tree of each snapshot that has not been pruned.
pub struct Kept(HashMap<Version, Dir>);

impl Kept {
    pub fn tree(&self, version: Version) -> Option<Dir> {
        self.0.get(&version).copied()
    }

    pub fn has(&self, piece: &RecordedPiece) -> bool {
        piece.span.to == Version::NOW || self.0.contains_key(&piece.span.to)
    }
}

/// What takes the piece back.
pub fn reversal(piece: &Piece) -> Merge {
    let [without, with] = piece.trees;
    Merge { marks: piece.marks, ..Merge::new(with, without) }
}

impl LockedSandbox<'_> {
    pub async fn kept(&self, versions: impl IntoIterator<Item = Version>) -> Result<Kept> {
        let versions = BTreeSet::from_iter(versions).into_iter();
        let spans: Vec<_> = versions.map(|at| Span { from: at, to: at }).collect();
        let found = self.trees(&spans, None).await?.into_iter().zip(spans);
        Ok(Kept(found.filter_map(|(trees, span)| Some((span.to, trees?[0]))).collect()))
    }

    /// Fails if the snapshot that keeps one of them was pruned.
    pub async fn require_kept(&self, pieces: &[RecordedPiece]) -> Result<()> {
        let kept = self.kept(ends(pieces)).await?;
        pieces.iter().find(|piece| !kept.has(piece)).map_or(Ok(()), |gone| {
            Err(Error::not_found(format!("{} was deleted, has expired, or was lost with a node", gone.span.to))
   .hint("the step that it ended cannot be undone by itself; `sandkeep snapshot list` shows what `snapshot restore` can go back to"))
 })
    }

    /// The first of the paths that `pieces` wrote to and no snapshot has.
    pub async fn uncovered(
        &self,
        pieces: &[RecordedPiece],
        with_caches: bool,
    ) -> Result<Vec<RelPath>> {
        let mut marks: Vec<_> = pieces.iter().filter_map(|recorded| recorded.piece.marks).collect();
        marks.dedup();
        marks.truncate(PAGE);
        if marks.is_empty() {
            Ok(Vec::new())
        } else {
            self.link.call(FindUncovered { marks, with_caches }).await
        }
    }

    /// `tree` without `pieces`, which are oldest first. A file that was written since stays as it is.
    pub async fn without(&self, mut tree: Dir, mut pieces: &[Piece]) -> Result<Dir> {
        while let [earlier @ .., Piece { trees: [without, with], marks, .. }] = pieces
            && (marks.is_none() || without == with)
            && *with == tree
        {
            (tree, pieces) = (*without, earlier);
        }
        let merges = pieces.iter().rev().map(reversal).collect();
        Ok(self.plan_from(tree, merges, Style::Plain, false).await?.tree)
    }

    /// Two trees that differ by what `pieces` did, which are oldest first. `None` if there are none.
    pub async fn combined(&self, pieces: &[Piece]) -> Result<Option<[Dir; 2]>> {
        let mut pairs: Vec<_> = pieces.iter().map(|piece| piece.trees).collect();
        pairs.dedup_by(|[next_without, next_with], [_, with]| {
            let follows = with == next_without;
            *with = if follows { *next_with } else { *with };
            follows
        });
        while pairs.len() > 1 {
            let page = pairs.drain(..pairs.len().min(PAGE)).collect();
            pairs.insert(0, self.link.call(Combine { pairs: page }).await?);
        }
        Ok(pairs.pop())
    }
}

pub fn ends(pieces: &[RecordedPiece]) -> Vec<Version> {
    pieces.iter().map(|piece| piece.span.to).collect()
}

pub fn bare(pieces: &[RecordedPiece]) -> Vec<Piece> {
    pieces.iter().map(|recorded| recorded.piece).collect()
}
