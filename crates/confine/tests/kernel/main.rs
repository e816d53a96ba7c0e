//! Real sandboxes on the running kernel. Run as root, each test also runs as an ordinary user.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod denials;
mod endings;
mod filtered;
mod guards;
mod mounts;
mod remount;
mod terminal;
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
    filtered::filter_if_asked();
    remount::remount_if_asked();
    world::supervise_if_asked();
    let trials = [
        endings::TESTS,
        guards::TESTS,
        terminal::TESTS,
        denials::TESTS,
        mounts::TESTS,
        filtered::TESTS,
        remount::TESTS,
    ]
    .concat()
    .into_iter()
    .flat_map(|(name, test)| {
        User::available().into_iter().map(move |user| {
            Trial::test(format!("{user:?}::{name}").to_lowercase(), move || {
                test(&mut World::new(user));
                Ok(())
            })
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
