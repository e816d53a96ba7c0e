//! The hunks of a unified diff.

use std::ops::Range;

use crate::lines::{self, Placement};

const CONTEXT: usize = 3;

pub(crate) fn write_hunks(out: &mut Vec<u8>, old: &[u8], new: &[u8]) {
    let changes = lines::changes(old, new, Placement::ByIndent);
    let (old, new) = (lines::split(old), lines::split(new));
    for hunk in changes.chunk_by(|above, below| below.old.start - above.old.end <= 2 * CONTEXT) {
        let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
        let above = first.old.start.min(CONTEXT);
        let below = (old.len() - last.old.end).min(CONTEXT);
        let old_span = first.old.start - above..last.old.end + below;
        let new_span = first.new.start - above..last.new.end + below;
        out.extend(format!("@@ -{} +{} @@\n", span(&old_span), span(&new_span)).bytes());
        let mut written = old_span.start;
        for change in hunk {
            write_lines(out, b' ', &old[written..change.old.start]);
            write_lines(out, b'-', &old[change.old.clone()]);
            write_lines(out, b'+', &new[change.new.clone()]);
            written = change.old.end;
        }
        write_lines(out, b' ', &old[written..old_span.end]);
    }
}

/// Lines count from 1, and an empty span is named by the line before it.
fn span(lines: &Range<usize>) -> String {
    match lines.len() {
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn write_lines(out: &mut Vec<u8>, sign: u8, lines: &[&[u8]]) {
    for line in lines {
        out.push(sign);
        out.extend_from_slice(line);
        if !line.ends_with(b"\n") {
            out.extend_from_slice(b"\n\\ No newline at end of file\n");
        }
    }
}
