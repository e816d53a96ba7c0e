//! Views of a scratch host, in real sandboxes. Run as root, each test also runs as an ordinary user.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod containers;
mod denials;
mod git;
mod programs;
mod refusals;
mod toolchains;
mod world;

use libtest_mimic::{Arguments, Trial};

use crate::world::{User, World};

type Test = (&'static str, fn(&mut World));

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((stringify!($test), $test)),*];
    };
}
pub(crate) use tests;

fn main() {
    world::supervise_if_asked();
    let tests = [
        git::TESTS,
        programs::TESTS,
        toolchains::TESTS,
        denials::TESTS,
        containers::TESTS,
        refusals::TESTS,
    ]
    .concat();
    let trials = tests.into_iter().flat_map(|(name, test)| {
        User::available().into_iter().map(move |user| {
            Trial::test(format!("{user:?}::{name}").to_lowercase(), move || {
                test(&mut World::new(user));
                Ok(())
            })
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
