//! What a new user meets first.

mod completions;
mod help;
mod init;
mod tutorial;

use sandkeep_tests::Case;

pub fn cases() -> Vec<Case> {
    [completions::CASES, help::CASES, init::CASES, tutorial::CASES].concat()
}
