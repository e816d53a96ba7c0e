//! Tasks for developers: `cargo xtask --help`.
//!
//! It must not know any of Sandkeep's crates: it measures the binary as a user runs it.

mod bench;
mod cluster;
mod test;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tasks for developers
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Bench(bench::Options),
    Cluster(cluster::Options),
    Test(test::Options),
    /// Keep a Docker engine with the test images until Ctrl-C, and print the variables that name it
    Engine,
}

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// At the top of the checkout.
fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Some build scripts watch what `cargo run` sets, and would build everything again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(repository());
    cargo
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Bench(options) => options.run(),
        Task::Cluster(options) => options.run(),
        Task::Test(_) => test::run(),
        Task::Engine => test::keep_engine(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error}");
        ExitCode::FAILURE
    })
}
