//! The harness for black-box tests of the binaries.
//!
//! It must not know any of Sandkeep's crates: it has what a user has, a shell and the output.
//!
//! A test is a function of a [`World`], listed in its module's [`cases!`]:
//!
//! ```text
//! fn undo_brings_a_file_back(w: &mut World) {
//!     w.host("echo text > file");
//!     let before = w.tree(".");
//!     w.run("rm file");
//!     assert_eq!(w.json("undo")["files"], json!(["file"]));
//!     w.assert_tree(".", &before);
//! }
//! ```
//!
//! `cargo test --workspace --test e2e -- nats::undo` runs some. With `SANDKEEP_TEST_BINARIES` set
//! to a directory, such as `target/release`, the binaries there are tested and none is built.
//! Tests of containers need the engine that `cargo xtask test` starts.

#![allow(
    clippy::expect_used,
    clippy::panic,
    clippy::unwrap_used,
    reason = "a fixture fails its test by panicking"
)]

mod binaries;
mod docker;
mod effort;
mod process;
mod services;
mod suite;
mod terminal;
mod tree;
mod world;

pub use binaries::{cargo, repository};
pub use effort::{effort, is_long, report, seeded};
pub use process::{Process, Ran, is_running};
pub use rustix::process::Signal;
pub use sandkeep_testkit::{missing, wait_until};
pub use serde_json::{Value, json};
pub use suite::{Case, Setup, main, setups};
pub use terminal::Terminal;
pub use tree::Tree;
pub use world::{World, quote};

/// One field of each item of a JSON list, as a JSON list.
#[track_caller]
pub fn column(items: &Value, field: &str) -> Value {
    items.as_array().expect("a list").iter().map(|item| item[field].clone()).collect()
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}
