//! The programs that the benchmark needs, and how to get them.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::{Result, repository};

pub struct Peer {
    pub program: &'static str,
    pub source: Source,
    /// The argument that prints its version. Absent for a program that only another one needs.
    pub version: Option<&'static str>,
}

pub enum Source {
    Debian(&'static str),
    /// Installed beneath `target/`, unless it is on `PATH`.
    Npm(&'static str),
    /// The same, from a crate.
    Cargo(&'static str),
}

const fn debian(program: &'static str, package: &'static str) -> Peer {
    Peer { program, source: Source::Debian(package), version: Some("--version") }
}

const fn helper(program: &'static str, package: &'static str) -> Peer {
    Peer { version: None, ..debian(program, package) }
}

pub const BWRAP: Peer = debian("bwrap", "bubblewrap");
pub const GIT: Peer = debian("git", "git");
pub const CURL: Peer = debian("curl", "curl");
pub const IP: Peer = helper("ip", "iproute2");
pub const NPM: Peer = debian("npm", "npm");
pub const UNSHARE: Peer = helper("unshare", "util-linux");
pub const RESTIC: Peer = Peer { version: Some("version"), ..debian("restic", "restic") };
/// A job that has this peer starts an engine.
pub const DOCKER: Peer = debian("docker", "docker.io");
pub const SRT: &[Peer] = &[
    Peer { source: Source::Npm("@anthropic-ai/sandbox-runtime"), ..debian("srt", "") },
    NPM,
    BWRAP,
    helper("socat", "socat"),
    helper("rg", "ripgrep"),
    IP,
];
pub const SANDLOCK: Peer = Peer { source: Source::Cargo("sandlock-cli"), ..debian("sandlock", "") };
pub const NONO: Peer = Peer { source: Source::Cargo("nono-cli"), ..debian("nono", "") };
pub const XFS: &[Peer] = &[helper("mkfs.xfs", "xfsprogs"), UNSHARE];
pub const KERNEL_BUILD: &[Peer] = &[
    debian("gcc", "gcc"),
    helper("make", "make"),
    helper("flex", "flex"),
    helper("bison", "bison"),
    helper("bc", "bc"),
];

fn installed() -> PathBuf {
    repository().join("target/peers")
}

/// Where the scripts in `.ci` install what the tests use.
pub fn test_programs() -> String {
    env::var("SANDKEEP_TEST_AGENTS").unwrap_or("/opt/sandkeep-test-agents".into())
}

/// On the caller's `PATH`, since peers are installed in many places.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let directories =
        env::split_paths(&path).chain(["node_modules/.bin", "bin"].map(|it| installed().join(it)));
    directories.map(|directory| directory.join(program)).find(|file| file.is_file())
}

impl Peer {
    /// Installs it where that needs no root, and otherwise says how to.
    pub fn provide(&self) -> Result<()> {
        match (find(self.program), &self.source) {
            (Some(_), _) => Ok(()),
            (None, Source::Debian(package)) => {
                Err(format!("{}: apt-get install {package}", self.program).into())
            }
            (None, Source::Cargo(package)) => {
                let mut cargo = crate::cargo();
                cargo.args(["install", package, "--root"]).arg(installed());
                match cargo.status().is_ok_and(|status| status.success()) {
                    true => Ok(()),
                    false => Err(format!("{}: cargo install {package}", self.program).into()),
                }
            }
            (None, Source::Npm(package)) => {
                let mut npm = Command::new("npm");
                npm.args(["install", "--ignore-scripts", "--prefix"]).arg(installed()).arg(package);
                match npm.stdout(std::io::stderr()).status().is_ok_and(|status| status.success()) {
                    true => Ok(()),
                    false => Err(format!("{}: npm install -g {package}", self.program).into()),
                }
            }
        }
    }
}
