//! The three-way merge.

use std::iter::Peekable;
use std::vec;

use crate::lines::{self, Change, Placement};

/// Makes both the changes from `base` to `ours` and those from `base` to `theirs`.
///
/// `None` if any of the three is binary, or if the two sides changed the same or adjacent lines in
/// different ways.
pub fn merge(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    if [base, ours, theirs].into_iter().any(lines::is_binary) {
        return None;
    }
    let (mut ours, mut theirs) = (Branch::new(base, ours), Branch::new(base, theirs));
    let base = lines::split(base);
    let mut merged = Vec::new();
    let mut copied = 0;
    while let Some(start) = ours.next_start().into_iter().chain(theirs.next_start()).min() {
        merged.extend_from_slice(&base[copied..start]);
        let (our_start, their_start) = (ours.line_at(start), theirs.line_at(start));
        // Changes that overlap or touch form one region, which only one side may decide.
        let (mut end, mut we_changed, mut they_changed) = (start, false, false);
        loop {
            if ours.take_touching(&mut end) {
                we_changed = true;
            } else if theirs.take_touching(&mut end) {
                they_changed = true;
            } else {
                break;
            }
        }
        let our_lines = &ours.lines[our_start..ours.line_at(end)];
        let their_lines = &theirs.lines[their_start..theirs.line_at(end)];
        if we_changed && they_changed && our_lines != their_lines {
            return None;
        }
        merged.extend_from_slice(if we_changed { our_lines } else { their_lines });
        copied = end;
    }
    merged.extend_from_slice(&base[copied..]);
    Some(merged.concat())
}

/// One side of a merge, read from top to bottom.
struct Branch<'a> {
    lines: Vec<&'a [u8]>,
    changes: Peekable<vec::IntoIter<Change>>,
    /// Where the last change taken ends, in the base and in `lines`.
    passed: (usize, usize),
}

impl<'a> Branch<'a> {
    fn new(base: &[u8], text: &'a [u8]) -> Self {
        let changes = lines::changes(base, text, Placement::Lowest).into_iter().peekable();
        Self { lines: lines::split(text), changes, passed: (0, 0) }
    }

    fn next_start(&mut self) -> Option<usize> {
        self.changes.peek().map(|change| change.old.start)
    }

    /// Takes the next change if it touches a region that ends at `end`, and grows the region.
    fn take_touching(&mut self, end: &mut usize) -> bool {
        let Some(change) = self.changes.next_if(|change| change.old.start <= *end) else {
            return false;
        };
        self.passed = (change.old.end, change.new.end);
        *end = change.old.end.max(*end);
        true
    }

    /// Where a line of the base is on this side. It must lie between the changes taken and the rest.
    fn line_at(&self, base_line: usize) -> usize {
        self.passed.1 + (base_line - self.passed.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each character stands for a line.
    fn check(base: &str, ours: &str, theirs: &str, expected: Option<&str>) {
        let text = |short: &str| short.bytes().flat_map(|byte| [byte, b'\n']).collect::<Vec<_>>();
        assert_eq!(merge(&text(base), &text(ours), &text(theirs)), expected.map(text));
        assert_eq!(merge(&text(base), &text(theirs), &text(ours)), expected.map(text));
    }

    #[test]
    fn changes_with_a_line_between_them_merge() {
        check("abc", "Abc", "abC", Some("AbC"));
        check("abc", "bc", "abcd", Some("bcd"));
        check("", "", "a", Some("a"));
    }

    #[test]
    fn different_changes_to_the_same_or_adjacent_lines_conflict() {
        check("abc", "aXc", "aYc", None);
        check("abc", "Abc", "aBc", None);
        check("abc", "ac", "abXc", None);
        check("", "a", "b", None);
    }

    #[test]
    fn a_change_that_both_sides_made_is_made_once() {
        check("abcde", "aXbcde", "aXbcdE", Some("aXbcdE"));
        check("abc", "", "", Some(""));
    }

    #[test]
    fn a_binary_side_never_merges() {
        check("abc", "\0bc", "abC", None);
        check("\0bc", "abc", "abc", None);
    }
}
