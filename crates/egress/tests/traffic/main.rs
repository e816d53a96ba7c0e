//! Real clients in real sandboxes, and servers of the test's own on loopback.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

mod clients;
mod live;
mod rules;
mod secrets;
mod supervisor;
mod transport;
mod world;

use libtest_mimic::{Arguments, Trial};

use crate::world::World;

type Test = (&'static str, fn(&mut World));

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[crate::Test] = &[$((stringify!($test), $test)),*];
    };
}
pub(crate) use tests;

fn main() {
    supervisor::supervise_if_asked();
    // Root passes more of the kernel's checks, so what it may not do is tested as another user.
    let own = [clients::TESTS, secrets::TESTS].concat().into_iter().map(|test| (test, false));
    let ordinary = [live::TESTS, rules::TESTS, transport::TESTS].concat().into_iter();
    let trials = own.chain(ordinary.map(|test| (test, true))).map(|((name, test), is_ordinary)| {
        Trial::test(name, move || {
            let mut world = World::new(is_ordinary);
            if world.needs("curl") && world.needs("python3") {
                test(&mut world);
            }
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
