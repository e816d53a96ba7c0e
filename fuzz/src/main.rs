//! libFuzzer's entry, for the target that `SANDKEEP_FUZZ` names. `cargo xtask fuzz` runs it.

#![no_main]
#![allow(clippy::expect_used, reason = "without a target there is nothing to do")]

use std::sync::LazyLock;
use std::{env, fs};

use sandkeep_fuzz::{TARGETS, Target};

/// The corpus is the first argument that is no flag, and gets the seeds.
static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("SANDKEEP_FUZZ").expect("SANDKEEP_FUZZ");
    let target = TARGETS.iter().find(|target| target.name == name).expect("a target's name");
    let corpus = env::args().skip(1).find(|argument| !argument.starts_with('-'));
    for (number, seed) in (target.seeds)().into_iter().enumerate() {
        corpus.iter().for_each(|corpus| drop(fs::write(format!("{corpus}/seed-{number}"), &seed)));
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| (TARGET.check)(input));
