//! Fixtures that the tests of several crates share: real servers on loopback, skipping and waiting.
//!
//! Only tests depend on this crate. It must not know any service or front end.

#![allow(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a fixture fails its test by panicking"
)]

mod docker;
mod nats;
#[cfg(feature = "node")]
mod node;
mod s3;
#[cfg(feature = "servers")]
mod web;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use docker::{Docker, Engine, Image};
pub use nats::NatsServer;
#[cfg(feature = "node")]
pub use node::TestNode;
pub use s3::S3Server;
#[cfg(feature = "servers")]
pub use web::model::{Asked, MockModel, Provider, Turn};
#[cfg(feature = "servers")]
pub use web::vendors::MockVendors;
#[cfg(feature = "servers")]
pub use web::{EchoServer, Seen, WebServer};

/// Long enough that only a hang reaches it, even on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// The user and group that tests act as when the suite is root.
pub const ORDINARY_ID: u32 = 54321;

/// Where the scripts in `.ci` put what they install off `PATH`.
pub fn installed() -> PathBuf {
    std::env::var_os("SANDKEEP_TEST_AGENTS").unwrap_or("/opt/sandkeep-test-agents".into()).into()
}

/// Says that the calling test is skipped for want of `what`. Under CI a skip is a failure.
#[track_caller]
pub fn missing(what: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    if std::env::var_os("CI").is_some_and(|value| !value.is_empty()) {
        panic!("{test} needs {what}, and CI may skip nothing");
    }
    // The harness captures `eprintln!` and hides it when the test passes.
    let _ = writeln!(std::io::stderr(), "SKIPPED: {test} needs {what}");
}

/// Blocks until `condition` holds. `what` completes the sentence "waiting until …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    // An emulated machine is many times slower.
    let slowdown = std::env::var("SANDKEEP_TEST_SLOWDOWN").map_or(1, |it| it.parse().unwrap_or(1));
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE * slowdown, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
