//! Undo covers all that a run may write, and neither it nor the store loses anything.

mod attributes;
mod budget;
mod copies;
mod in_use;
mod left_out;
mod refs;
mod roots;
mod worktrees;

use sandkeep_tests::Case;

pub fn cases() -> Vec<Case> {
    [
        attributes::CASES,
        budget::CASES,
        copies::CASES,
        in_use::CASES,
        left_out::CASES,
        refs::CASES,
        roots::CASES,
        worktrees::CASES,
    ]
    .concat()
}
