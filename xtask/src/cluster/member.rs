//! One process of the cluster, which outlives the command that starts it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::Result;

const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// What a gateway prints before its URL.
const SERVING: &str = "Serving at ";

#[derive(Default, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub log_file: PathBuf,
    /// The container that `argv` runs, which a killed client would leave behind.
    pub container: Option<String>,
    /// Its pid, and what tells it from a later process with that pid.
    pub process: Option<(u32, String)>,
    /// Where the log ended when it last started.
    pub logged: usize,
}

/// `None` once it has ended.
fn birth(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    // Its first thread is a zombie while the others still hold its ports and locks.
    let has_ended = (*fields.first()?, *fields.get(17)?) == ("Z", "1");
    fields.get(19).filter(|_| !has_ended).map(|ticks| format!("{} {ticks}", boot.trim()))
}

impl Member {
    pub fn pid(&self) -> Option<u32> {
        let (pid, born) = self.process.as_ref()?;
        (birth(*pid).as_ref() == Some(born)).then_some(*pid)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log_file).unwrap_or_default()
    }

    pub fn start(&mut self) -> Result<()> {
        if self.pid().is_some() {
            return Err(format!("{} is up already", self.name).into());
        }
        self.logged = self.log().len();
        let log = File::options().append(true).create(true).open(&self.log_file)?;
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).envs(&self.env).current_dir("/").process_group(0);
        let pid = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?.id();
        self.process = birth(pid).map(|born| (pid, born));
        Ok(())
    }

    /// The URL of a gateway that has started.
    pub fn url(&self) -> Option<String> {
        let log = self.log();
        let (_, rest) = log.get(self.logged..)?.split_once(SERVING)?;
        Some(rest.split_once('\n')?.0.to_owned())
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        let start = Instant::now();
        loop {
            let (is_up, log) = (self.pid().is_some(), self.log());
            let log = log.get(self.logged..).unwrap_or_default();
            if is_up && (log.contains("is ready") || self.url().is_some()) {
                return Ok(());
            }
            if !is_up || start.elapsed() > PATIENCE {
                return Err(format!("{} did not start:\n{log}", self.name).into());
            }
            sleep(LOOK_AGAIN);
        }
    }

    /// It is killed if `signal` does not end it.
    pub fn end(&self, signal: Signal) -> Result<()> {
        for signal in [signal, Signal::KILL] {
            let start = Instant::now();
            if let Some(name) = &self.container {
                let signal = format!("--signal={}", signal.as_raw());
                Command::new("docker").args(["kill", &signal, name]).envs(&self.env).output()?;
            } else if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
                kill_process(pid, signal)?;
            }
            while self.pid().is_some() && start.elapsed() < PATIENCE / 4 {
                sleep(LOOK_AGAIN);
            }
            if self.pid().is_none() {
                return Ok(());
            }
        }
        Err(format!("{} does not end", self.name).into())
    }
}
