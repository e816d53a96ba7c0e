//! The searches for faults that take too long for the suite.

use std::fs;
use std::process::ExitCode;

use clap::{Args, ValueEnum};

use crate::{Result, cargo, repository, require};

const FUZZ_TARGETS: [&str; 10] = [
    "policies",
    "matchers",
    "hooks",
    "selectors",
    "plans",
    "devcontainers",
    "protection",
    "git-objects",
    "packs",
    "messages",
];

/// Run the whole of a test of which the suite runs a slice
#[derive(Args)]
#[command(
    after_help = "With SANDKEEP_TEST_BINARIES=target/release, those are tested. They have no \
    fault points.\n\nExample:\n  cargo xtask endure kills --seed 7"
)]
pub struct Endure {
    trial: Trial,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Trial {
    /// Thousands of random actions against a model of the timeline
    Model,
    /// A kill, a full disk, an I/O error and, as root, a power cut at every fault point
    Faults,
    /// 1,000 random kills
    Kills,
    /// Flip, truncate and delete each kind of stored file
    Damage,
    /// 1,000 rounds in which the user and two runs write at once
    Writers,
    /// An hour of mixed work
    Soak,
    /// 1,000 jobs through a gateway, while nodes are drained and killed
    Cluster,
}

impl Endure {
    pub fn run(self) -> Result<ExitCode> {
        let name = self.trial.to_possible_value().ok_or("that trial has no name")?;
        let mut tests = cargo();
        tests.args(["test", "--workspace", "--test", "e2e", "--"]);
        tests.arg(format!("endurance::{}::", name.get_name()));
        tests.env("SANDKEEP_TEST_LONG", "1").env("SANDKEEP_TEST_SEED", self.seed.to_string());
        Ok(u8::from(!tests.status()?.success()).into())
    }
}

/// Fuzz the parsers and decoders, one after the other, with cargo-fuzz
#[derive(Args)]
#[command(after_help = "Example:\n  cargo xtask fuzz hooks --seconds 60")]
pub struct Fuzz {
    /// [default: all]
    #[arg(value_parser = FUZZ_TARGETS)]
    targets: Vec<String>,
    /// For each target
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

impl Fuzz {
    pub fn run(self) -> Result<ExitCode> {
        require(cargo().arg("fuzz"), "cargo install cargo-fuzz --locked")?;
        let is_wanted =
            |name: &&str| self.targets.is_empty() || self.targets.iter().any(|one| one == name);
        let mut failed = Vec::new();
        for target in FUZZ_TARGETS.into_iter().filter(is_wanted) {
            let corpus = repository().join("target/fuzz").join(target);
            fs::create_dir_all(&corpus)?;
            let mut fuzz = cargo();
            // The parsers have no `unsafe`, and a sanitizer would need a nightly compiler.
            fuzz.args([
                "fuzz",
                "run",
                "--sanitizer=none",
                "--debug-assertions",
                "--features=libfuzzer",
            ]);
            fuzz.args(["--codegen-units=16", "fuzz"]).arg(&corpus);
            fuzz.args([
                "--",
                "-timeout=10",
                "-rss_limit_mb=1024",
                "-print_final_stats=1",
                "-verbosity=0",
            ]);
            fuzz.arg(format!("-max_total_time={}", self.seconds));
            fuzz.arg(format!("-artifact_prefix={}-", corpus.display()));
            fuzz.env("SANDKEEP_FUZZ", target).env("CARGO_PROFILE_RELEASE_LTO", "false");
            eprintln!("fuzzing: {target}");
            if !fuzz.status()?.success() {
                failed.push(target);
            }
        }
        match failed.is_empty() {
            true => Ok(ExitCode::SUCCESS),
            false => {
                Err(format!("{} failed; the inputs are in target/fuzz", failed.join(", ")).into())
            }
        }
    }
}

/// Find the changes to a crate's code that none of its tests notices, with cargo-mutants
#[derive(Args)]
#[command(after_help = "Example:\n  cargo xtask mutants timeline -- --file '**/merge.rs'")]
pub struct Mutants {
    #[arg(value_parser = ["policy", "timeline"])]
    name: String,
    /// For `cargo mutants`
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl Mutants {
    pub fn run(self) -> Result<ExitCode> {
        require(cargo().arg("mutants"), "cargo install cargo-mutants --locked")?;
        let (package, mut mutants) = (format!("sandkeep-{}", self.name), cargo());
        mutants.args(["mutants", "--package", &package, "--test-package", &package]);
        // Most decisions are tested from the text of a preset.
        mutants.args((self.name == "policy").then_some("--test-package=sandkeep-policy-formats"));
        mutants.args(["--gitignore=true", "--timeout=30", "--cargo-arg=--tests", "--output"]);
        mutants.arg(format!("target/mutants-{}", self.name)).args(self.arguments);
        Ok(u8::from(!mutants.status()?.success()).into())
    }
}
