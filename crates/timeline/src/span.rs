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

#[cfg(test)]
mod tests {
    use super::*;

    /// Every span within 0 to 5, the empty ones too.
    fn all() -> impl Iterator<Item = Span> + Clone {
        (0..6)
            .flat_map(|from| (from..6).map(move |to| Span { from: Version(from), to: Version(to) }))
    }

    /// A bit for each step from one version to the next.
    fn bits<'a>(spans: impl IntoIterator<Item = &'a Span>) -> u64 {
        spans.into_iter().fold(0, |bits, span| bits | ((1 << span.to.0) - (1 << span.from.0)))
    }

    fn is_tidy(spans: &[Span]) -> bool {
        spans.iter().all(|span| span.from < span.to) && spans.is_sorted_by(|a, b| a.to <= b.from)
    }

    #[test]
    fn spans_work_as_sets_of_steps() {
        for (a, b) in all().flat_map(|a| all().map(move |b| (a, b))) {
            let shared = bits([&a]) & bits([&b]);
            assert_eq!(a.overlap(b).map(|both| bits([&both])), Some(shared).filter(|it| *it != 0));
            assert!(b.from == b.to || a.contains(b) == (shared == bits([&b])));
            let both = Spans::from_iter([a, b]);
            assert!(is_tidy(&both.0) && bits(&both.0) == bits([&a, &b]));
            let apart = [a, b].iter().filter(|span| span.from < span.to).count();
            assert_eq!(both.0.len(), if shared == 0 { apart } else { 1 });
            let pieces = a.cut_at([b.to, b.from].into_iter());
            assert!(is_tidy(&pieces) && bits(&pieces) == bits([&a]));
            assert!(pieces.iter().all(|piece| b.contains(*piece) || b.overlap(*piece).is_none()));
            for c in all().filter(|c| c.from < c.to) {
                let rest = both.cut_from(c);
                assert!(is_tidy(&rest) && bits(&rest) == bits([&c]) & !bits(&both.0));
                assert!(both.during(c).eq(both.0.iter().filter(|one| one.overlap(c).is_some())));
            }
        }
    }
}
