//! How far the random and exhaustive tests look: a quick slice, unless `cargo xtask endure` asks.

use std::env;
use std::fmt::Display;
use std::io::Write;

use fastrand::Rng;

use crate::World;

pub fn is_long() -> bool {
    env::var_os("SANDKEEP_TEST_LONG").is_some()
}

pub fn effort<T>(quick: T, long: T) -> T {
    if is_long() { long } else { quick }
}

/// Each setup has a sequence of its own. `SANDKEEP_TEST_SEED` gives others.
pub fn seeded(w: &World) -> Rng {
    let seed = env::var("SANDKEEP_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    Rng::with_seed(u64::wrapping_mul(seed, 3) + w.setup as u64)
}

/// What a long run has done, for its reader.
pub fn report(line: impl Display) {
    if is_long() {
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}
