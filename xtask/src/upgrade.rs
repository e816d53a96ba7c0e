//! The test of a rolling upgrade, with the programs of an earlier commit.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::Args;

use crate::{Result, built, cargo, output, repository, test};

/// Tells the test where the earlier programs are. Without it the suite leaves the test out.
const VARIABLE: &str = "SANDKEEP_TEST_EARLIER";
/// Taken from the earlier commit, beside its programs.
const NATS_FILES: [&str; 2] = ["nats-server.conf", "nats-accounts.conf"];

/// Build an earlier commit, start its cluster, and upgrade that one process at a time
#[derive(Args)]
#[command(after_help = "The earlier programs are built once, and kept in target/upgrade.")]
pub struct Options {
    /// The commit to upgrade from
    #[arg(long, value_name = "COMMIT", default_value = "2cad716")]
    from: String,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let wanted = format!("{}^{{commit}}", self.from);
        let commit = output(git().args(["rev-parse", "--verify", "--end-of-options", &wanted]))
            .map_err(|_| format!("there is no commit {}; a shallow clone lacks it", self.from))?;
        let programs = programs_of(commit.trim(), &repository().join("target/upgrade"))?;
        let mut tests = cargo();
        tests.args(["test", "--workspace", "--test", "e2e", "--", "cluster::upgrade"]);
        test::run(tests.env(VARIABLE, programs))
    }
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(repository());
    git
}

/// The directory appears only once it is whole.
fn programs_of(commit: &str, top: &Path) -> Result<PathBuf> {
    let done = top.join(commit);
    if done.exists() {
        return Ok(done);
    }
    fs::create_dir_all(top)?;
    let (source, stage) = (tempfile::tempdir()?, tempfile::tempdir_in(top)?);
    let archive = source.path().join("source.tar");
    output(git().args(["archive", "--output"]).arg(&archive).arg(commit))?;
    // With new times, so that cargo takes nothing of another commit's for up to date.
    output(Command::new("tar").arg("--touch").arg("-xf").arg(&archive).current_dir(&source))?;
    let mut build = cargo();
    build.args(["build", "--workspace", "--bins", "--target-dir"]).arg(top.join("build"));
    for program in built(build.env("CARGO_INCREMENTAL", "0").current_dir(&source))? {
        let name = program.file_name().unwrap_or_default();
        if name.to_string_lossy().starts_with("sandkeep") {
            fs::copy(&program, stage.path().join(name))?;
        }
    }
    for name in NATS_FILES {
        fs::copy(source.path().join("deploy").join(name), stage.path().join(name))?;
    }
    fs::rename(stage.keep(), &done)?;
    Ok(done)
}
