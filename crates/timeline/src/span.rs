//! Stretches of a timeline, and their arithmetic.

use sandkeep_types::Version;
use serde::{Deserialize, Serialize};

/// The time between two snapshots. One that is still open ends at [`Version::NOW`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub from: Version,
    pub to: Version,
}

impl Span {
    pub fn overlap(self, other: Self) -> Option<Self> {
        let both = Self { from: self.from.max(other.from), to: self.to.min(other.to) };
        (both.from < both.to).then_some(both)
    }

    pub fn contains(self, other: Self) -> bool {
        self.from <= other.from && other.to <= self.to
    }

    /// In order. Versions outside it are passed over.
    pub(crate) fn cut_at(self, versions: impl Iterator<Item = Version>) -> Vec<Self> {
        let inside = versions.filter(|version| self.from < *version && *version < self.to);
        let mut ends: Vec<_> = inside.chain([self.from, self.to]).collect();
        ends.sort_unstable();
        ends.dedup();
        ends.windows(2).map(|pair| Self { from: pair[0], to: pair[1] }).collect()
    }
}

/// Sorted and disjoint spans.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spans(pub Vec<Span>);

impl FromIterator<Span> for Spans {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut sorted: Vec<_> = spans.into_iter().filter(|span| span.from < span.to).collect();
        sorted.sort_unstable();
        sorted.dedup_by(|next, kept| {
            let joins = next.from < kept.to;
            if joins {
                kept.to = kept.to.max(next.to);
            }
            joins
        });
        Self(sorted)
    }
}

impl Spans {
    /// Those that overlap `span`, whole.
    pub fn during(&self, span: Span) -> impl Iterator<Item = &Span> {
        let first = self.0.partition_point(|one| one.to <= span.from);
        self.0[first..].iter().take_while(move |one| one.from < span.to)
    }

    /// The parts of `span` that are in none of these.
    pub fn cut_from(&self, span: Span) -> Vec<Span> {
        let (mut parts, mut from) = (Vec::new(), span.from);
        for hole in self.during(span) {
            parts.push(Span { from, to: hole.from });
            from = hole.to;
        }
        parts.push(Span { from, to: span.to });
        parts.retain(|part| part.from < part.to);
        parts
    }
}
