//! One `sandkeep` command, as a process of its own.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use sandkeep_client::protocol::runtime::Sandbox;
use sandkeep_types::{IoContext, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::excerpt::Excerpt;
use crate::commands::agent::status_after;

/// How long a command that is told to stop has to end by itself.
const GRACE: Duration = Duration::from_secs(2);

/// No word of the client's can be taken for a flag: it is a flag's value, or comes after `--`.
pub struct Child {
    command: Command,
    operands: Vec<OsString>,
    input: String,
}

pub struct Ended {
    pub status: u8,
    pub stdout: Excerpt,
    pub stderr: Excerpt,
}

impl Child {
    pub fn new(sandbox: &Sandbox, subcommand: &[&'static str]) -> Self {
        // Unlike its path, this is still there after an upgrade.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sandkeep").args(subcommand).current_dir(&sandbox.workspace);
        let child = Self { command, operands: Vec::new(), input: String::new() };
        child.option("name", Some(&sandbox.name))
    }

    pub fn option(mut self, name: &'static str, value: Option<impl std::fmt::Display>) -> Self {
        self.command.args(value.map(|value| format!("--{name}={value}")));
        self
    }

    pub fn flag(mut self, name: &'static str, is_set: bool) -> Self {
        self.command.args(is_set.then(|| format!("--{name}")));
        self
    }

    pub fn version(mut self, version: Option<sandkeep_types::Version>) -> Self {
        self.command.args(version.map(|version| version.to_string()));
        self
    }

    pub fn operands(self, operands: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self { operands: operands.into_iter().map(Into::into).collect(), ..self }
    }

    pub fn input(self, input: String) -> Self {
        Self { input, ..self }
    }

    /// Until it ends, or is ended because `stop` has come.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<Ended> {
        let Self { mut command, operands, input } = self;
        command.arg("--").args(operands).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().cannot(|| "start the command")?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            if let Some(mut stdin) = stdin {
                // It need not read it.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
        };
        let end = async {
            tokio::select! {
                status = child.wait() => return status,
                () = pin!(stop) => {}
            }
            if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
                let _ = kill_process(pid, Signal::TERM);
            }
            if tokio::time::timeout(GRACE, child.wait()).await.is_err() {
                child.start_kill()?;
            }
            child.wait().await
        };
        let (status, stdout, stderr, ()) = tokio::join!(end, drain(stdout), drain(stderr), feed);
        let status = status.cannot(|| "wait for the command")?;
        let code = status.code().and_then(|code| code.try_into().ok());
        let status = code.unwrap_or_else(|| status_after(status.signal().unwrap_or_default()));
        Ok(Ended { status, stdout, stderr })
    }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> Excerpt {
    let (mut excerpt, mut buffer) = (Excerpt::default(), vec![0; 64 << 10]);
    if let Some(mut pipe) = pipe {
        while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
            excerpt.push(&buffer[..length]);
        }
    }
    excerpt
}
