//! Tells text from binary, and finds the lines in which two texts differ.

use std::ops::Range;

use imara_diff::{Algorithm, Diff, InternedInput};

/// How far git looks for a NUL.
const SNIFFED_BYTES: usize = 8000;
/// Where git stops comparing by line. It also keeps line numbers within what `imara_diff` takes.
const MAX_TEXT_BYTES: usize = 1023 << 20;

/// The lines `old` became the lines `new`. At least one unchanged line parts two changes.
pub(crate) struct Change {
    pub old: Range<usize>,
    pub new: Range<usize>,
}

/// Where to put a change that fits in several places.
#[derive(Clone, Copy)]
pub(crate) enum Placement {
    /// As git's merges do.
    Lowest,
    /// As `git diff` does, which reads better.
    ByIndent,
}

/// How many lines were added and how many removed, or `None` if either side is binary.
pub fn line_counts(old: &[u8], new: &[u8]) -> Option<(u64, u64)> {
    if is_binary(old) || is_binary(new) {
        return None;
    }
    let diff = Diff::compute(Algorithm::Myers, &InternedInput::new(old, new));
    Some((diff.count_additions().into(), diff.count_removals().into()))
}

pub(crate) fn is_binary(content: &[u8]) -> bool {
    content.len() > MAX_TEXT_BYTES || content[..content.len().min(SNIFFED_BYTES)].contains(&0)
}

/// Each line keeps its newline.
pub(crate) fn split(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

pub(crate) fn changes(old: &[u8], new: &[u8], placement: Placement) -> Vec<Change> {
    let input = InternedInput::new(old, new);
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    match placement {
        Placement::Lowest => diff.postprocess_no_heuristic(&input),
        Placement::ByIndent => diff.postprocess_lines(&input),
    }
    let widen = |range: Range<u32>| range.start as usize..range.end as usize;
    diff.hunks().map(|hunk| Change { old: widen(hunk.before), new: widen(hunk.after) }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_file_of_repeated_lines_takes_no_quadratic_time() {
        let middle = "0\n1\n".repeat(100_000);
        let (old, new) = (format!("a\n{middle}b\n"), format!("c\n{middle}d\n"));
        let start = std::time::Instant::now();
        assert_eq!(line_counts(old.as_bytes(), new.as_bytes()), Some((2, 2)));
        assert!(start.elapsed() < sandkeep_testkit::DEADLINE);
    }
}
