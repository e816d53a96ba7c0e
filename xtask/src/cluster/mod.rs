//! A whole cluster on this machine's loopback.

mod layout;
mod member;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Subcommand};
use rustix::process::Signal;

use self::layout::{GATEWAY, Shape};
use self::member::Member;
use crate::{Result, cargo, repository};

/// Run NATS, some nodes, a gateway, and two replicas each of policy and guard
#[derive(Args)]
#[command(
    after_help = "Example:\n  eval \"$(cargo xtask cluster up)\"\n  sandkeep nodes\n  cargo xtask cluster down"
)]
pub struct Options {
    /// For its logs and data, which outlast `down` [default: ~/.local/share/sandkeep-cluster]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Build and start it with new credentials, and print the variables to export
    Up {
        #[command(flatten)]
        shape: Shape,
        /// Take the programs from here, and build none
        #[arg(long, value_name = "DIR")]
        binaries: Option<PathBuf>,
    },
    /// List its processes, and fail if one is down
    Status,
    /// Print the log of one process, or of all
    Logs { name: Option<String> },
    /// End one process as a crash would
    Kill { name: String },
    /// Start one process again
    Start { name: String },
    /// End all that `up` started
    Down,
}

struct Cluster {
    dir: PathBuf,
    /// In the order in which they start.
    members: Vec<Member>,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let usual = || std::env::home_dir().map(|home| home.join(".local/share/sandkeep-cluster"));
        let dir = std::path::absolute(self.dir.or_else(usual).ok_or("HOME is not set")?)?;
        let mut cluster = Cluster::open(dir)?;
        match self.action {
            Action::Up { shape, binaries } => cluster.up(&shape, binaries)?,
            Action::Down => cluster.down()?,
            _ if cluster.members.is_empty() => return Err("no cluster is up".into()),
            Action::Status => {
                for member in &cluster.members {
                    let state = member.pid().map_or("down".into(), |pid| format!("up    {pid}"));
                    println!("{:16} {state}", member.name);
                }
                return Ok(u8::from(cluster.members.iter().any(|one| one.pid().is_none())).into());
            }
            Action::Logs { name } => {
                let only = name.map(|name| cluster.find(&name)).transpose()?;
                for member in only.map_or(&cluster.members[..], |at| &cluster.members[at..=at]) {
                    member.log().lines().for_each(|line| println!("{:16} {line}", member.name));
                }
            }
            Action::Kill { name } => cluster.members[cluster.find(&name)?].end(Signal::KILL)?,
            Action::Start { name } => {
                let at = cluster.find(&name)?;
                cluster.start(at..at + 1)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Cluster {
    fn file(dir: &Path) -> PathBuf {
        dir.join("members.json")
    }

    fn open(dir: PathBuf) -> Result<Self> {
        let saved = fs::read(Self::file(&dir)).ok().map(|bytes| serde_json::from_slice(&bytes));
        Ok(Self { members: saved.transpose()?.unwrap_or_default(), dir })
    }

    fn find(&self, name: &str) -> Result<usize> {
        let names: Vec<_> = self.members.iter().map(|member| &*member.name).collect();
        let at = names.iter().position(|known| *known == name);
        Ok(at.ok_or_else(|| format!("there is no {name}, only {}", names.join(", ")))?)
    }

    fn up(&mut self, shape: &Shape, binaries: Option<PathBuf>) -> Result<()> {
        if self.members.iter().any(|member| member.pid().is_some()) {
            return Err("a cluster is up there already; `cargo xtask cluster down` ends it".into());
        }
        shape.check()?;
        if binaries.is_none() && !cargo().args(["build", "--release"]).status()?.success() {
            return Err("the build failed".into());
        }
        let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
        let binaries =
            binaries.unwrap_or_else(|| repository().join(target).join("release")).canonicalize()?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.dir.join("logs"))?;
        let exports;
        (self.members, exports) = shape.lay_out(&self.dir, &binaries)?;
        let servers = usize::from(shape.nats_replicas);
        // Of NATS 2.10 servers that start at the same moment, one may never join the others. The
        // first service makes the stream, once they have a leader.
        let singly = (0..=servers).map(|at| at..at + 1);
        for group in singly.chain(std::iter::once(servers + 1..self.members.len())) {
            if let Err(error) = self.start(group) {
                return self.down().and(Err(error));
            }
        }
        let url = self.keep_gateway_address()?;
        println!("{exports}\nexport E2B_API_URL={url}\nexport E2B_SANDBOX_URL={url}");
        Ok(())
    }

    /// The gateway picked a free port, and is to have the same when it starts again. Returns its URL.
    fn keep_gateway_address(&mut self) -> Result<String> {
        let at = self.find(GATEWAY)?;
        let gateway = &mut self.members[at];
        let url = gateway.url().ok_or("the gateway printed no URL")?;
        gateway.argv.pop();
        gateway.argv.push(url.trim_start_matches("http://").into());
        self.save().map(|()| url)
    }

    fn save(&self) -> Result<()> {
        Ok(fs::write(Self::file(&self.dir), serde_json::to_vec(&self.members)?)?)
    }

    fn start(&mut self, group: std::ops::Range<usize>) -> Result<()> {
        for at in group.clone() {
            self.members[at].start()?;
            self.save()?;
        }
        self.members[group].iter().try_for_each(Member::wait_until_ready)
    }

    fn down(&mut self) -> Result<()> {
        while let Some(member) = self.members.pop() {
            member.end(Signal::TERM)?;
        }
        let _ = fs::remove_file(Self::file(&self.dir));
        Ok(())
    }
}
