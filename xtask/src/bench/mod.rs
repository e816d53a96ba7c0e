//! The benchmark: the release binary beside its peers, taking turns in one run.

mod builds;
mod chart;
mod containers;
mod edits;
mod gateway;
mod growth;
mod lab;
mod peers;
mod projects;
mod report;
mod reviews;
mod rows;
mod sample;
mod starts;
mod traffic;
mod trees;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use clap::Args;
use clap::builder::PossibleValuesParser;
use sandkeep_testkit::Engine;

pub use self::lab::Lab;
use self::report::{Report, Ticks};
use self::rows::{GROWTH, Job, USUAL};
use crate::{Result, built, cargo, repository};

/// Measure the release binary beside its peers
#[derive(Args)]
#[command(after_help = "Examples:\n  cargo xtask bench\n  cargo xtask bench run edit --json")]
pub struct Options {
    /// Only these rows, and any that are measured along with them
    #[arg(value_name = "ROW", value_parser = PossibleValuesParser::new(rows::names()))]
    rows: Vec<String>,
    /// Measure at ten times the usual sizes, beside those sizes. It needs 25 GB
    #[arg(long, conflicts_with = "rows")]
    growth: bool,
    /// Print JSON, not the table. It is also written to target/bench.json, beside bench.svg
    #[arg(long)]
    json: bool,
    /// Exit with 1 if a row misses its target
    #[arg(long)]
    check: bool,
    /// Take this many samples of each row, not its usual number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Measure this binary, and not a new build
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The large tree, which `build` needs to be Linux: an archive with one directory at its top, or a directory to copy
    #[arg(long, value_name = "PATH", default_value = "/usr/src/linux-source-6.1.tar.xz")]
    tree: PathBuf,
    /// Work beneath this directory, which needs 15 GB on the kind of disk that projects are on
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    scratch: PathBuf,
    /// Set by the first process for the second, which has only loopback: the binary to measure
    #[arg(long, hide = true)]
    isolated: Option<PathBuf>,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let is_named =
            |job: &&Job| job.rows.iter().any(|row| self.rows.iter().any(|name| name == row.name));
        let jobs: Vec<_> = match (self.rows.is_empty(), self.growth) {
            (true, false) => USUAL.iter().collect(),
            (true, true) => GROWTH.iter().collect(),
            (false, _) => USUAL.iter().chain(GROWTH).filter(is_named).collect(),
        };
        let Some(binary) = &self.isolated else {
            self.find_what_is_needed(&jobs)?;
            let binary =
                self.binary.clone().map_or_else(|| build(&["--release", "--bin=sandkeep"]), Ok)?;
            // A slow server in this process would flatter the proxy.
            let this = if cfg!(debug_assertions) {
                build(&["--profile=tool", "--package=xtask"])?
            } else {
                env::current_exe()?
            };
            return Err(isolate(&this, &binary.canonicalize()?));
        };
        let mut lab = Lab::new(binary, &self.tree, &self.scratch)?;
        let mut report = Report::new(&lab, &jobs)?;
        fs::create_dir_all(repository().join("target"))?;
        for job in jobs {
            eprintln!(
                "measuring: {}",
                job.rows.iter().map(|row| row.name).collect::<Vec<_>>().join(", ")
            );
            let start = Ticks::now()?;
            let pairs = (job.measure)(&mut lab, self.samples.unwrap_or(job.samples))?;
            report.add(job.rows, pairs, start.stolen_since()?);
            // After each job, so that one which fails costs only its own rows.
            fs::write(
                repository().join("target/bench.json"),
                serde_json::to_string_pretty(&report)?,
            )?;
        }
        println!(
            "{}",
            if self.json { serde_json::to_string_pretty(&report)? } else { report.to_string() }
        );
        fs::write(repository().join("target/bench.svg"), chart::draw(&report))?;
        Ok(ExitCode::from(u8::from(self.check && !report.meets_every_target())))
    }

    fn find_what_is_needed(&self, jobs: &[&Job]) -> Result<()> {
        let needed = jobs.iter().flat_map(|job| job.peers).chain([&peers::UNSHARE]);
        let mut cures: Vec<_> =
            needed.filter_map(|peer| Some(peer.provide().err()?.to_string())).collect();
        if jobs.iter().any(|job| job.needs_tree) && !self.tree.exists() {
            let cure = "apt-get install linux-source-6.1, or name another with --tree";
            cures.push(format!("{}: {cure}", self.tree.display()));
        }
        if jobs.iter().flat_map(|job| job.peers).any(|peer| peer.program == peers::DOCKER.program) {
            cures.extend(Engine::lacks());
        }
        cures.sort();
        cures.dedup();
        match cures.is_empty() {
            true => Ok(()),
            false => Err(format!("these are missing:\n  {}", cures.join("\n  ")).into()),
        }
    }
}

fn build(what: &[&str]) -> Result<PathBuf> {
    Ok(built(cargo().arg("build").args(what))?.pop().ok_or("no program was built")?)
}

/// Starts this task again in a network namespace of its own. It returns only if that fails.
pub fn isolate(this: &Path, binary: &Path) -> Box<dyn std::error::Error> {
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.args(["--user", "--map-current-user", "--keep-caps"]);
    }
    unshare.arg("--net").arg(this).args(env::args_os().skip(1)).arg("--isolated").arg(binary);
    format!("cannot leave the network with unshare: {}", unshare.exec()).into()
}
