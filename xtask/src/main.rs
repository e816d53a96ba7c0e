//! Tasks for developers: `cargo xtask --help`.
//!
//! It must not know any of Sandkeep's crates: it measures the binary as a user runs it.

mod bench;
mod cluster;
mod coverage;
mod dist;
mod picture;
mod search;
mod test;
mod upgrade;
mod vm;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::Parser;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tasks for developers
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Bench(bench::Options),
    Cluster(cluster::Options),
    Dist(dist::Options),
    Picture(picture::Options),
    Test(test::Options),
    Upgrade(upgrade::Options),
    Vm(vm::Options),
    /// Run the tests, and count the lines of each crate that they reach, in any process
    Coverage,
    Endure(search::Endure),
    Fuzz(search::Fuzz),
    Mutants(search::Mutants),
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

/// The programs that `cargo` has built.
fn built(cargo: &mut Command) -> Result<Vec<PathBuf>> {
    cargo.args(["--locked", "--message-format=json-render-diagnostics"]);
    let output = cargo.stderr(std::io::stderr()).output()?;
    if !output.status.success() {
        return Err("the build failed".into());
    }
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    Ok(messages
        .filter_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from))
        .collect())
}

/// Its stdout, if it succeeds.
fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    match command.stderr(std::io::stderr()).output() {
        Ok(ran) if ran.status.success() => Ok(String::from_utf8(ran.stdout)?),
        Ok(ran) => Err(format!("{program} ended with {}", ran.status).into()),
        Err(cause) => Err(format!("cannot start {program}: {cause}").into()),
    }
}

/// `cure` says how to get it.
fn require(program: &mut Command, cure: &str) -> Result<()> {
    match program.arg("--version").output() {
        Ok(output) if output.status.success() => Ok(()),
        _ => Err(format!("a tool is missing: {cure}").into()),
    }
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Bench(options) => options.run(),
        Task::Cluster(options) => options.run(),
        Task::Dist(options) => options.run(),
        Task::Picture(options) => options.run(),
        Task::Upgrade(options) => options.run(),
        Task::Vm(options) => options.run(),
        // As they were typed, since the parser would drop a leading `--`.
        Task::Test(_) => {
            test::run(cargo().args(["test", "--workspace"]).args(env::args_os().skip(2)))
        }
        Task::Coverage => coverage::run(),
        Task::Endure(options) => options.run(),
        Task::Fuzz(options) => options.run(),
        Task::Mutants(options) => options.run(),
        Task::Engine => test::keep_engine(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error}");
        ExitCode::FAILURE
    })
}
