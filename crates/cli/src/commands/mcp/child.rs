//! One `sandkeep` command, as a process of its own.

use std::ffi::OsString;
use std::process::Stdio;

use rustix::process::Signal;
use sandkeep_client::protocol::runtime::Sandbox;
use sandkeep_operations::launch::wait_or_stop;
use sandkeep_types::{IoContext, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::excerpt::Excerpt;

/// No word of the client's can be taken for a flag: it is a flag's value, or comes after `--`.
pub struct Child {
    command: Command,
    operands: Vec<OsString>,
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
        let child = Self { command, operands: Vec::new() };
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

    /// Until it ends, or is ended because `stop` has come.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<Ended> {
        let Self { mut command, operands } = self;
        command.arg("--").args(operands).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        converse(&mut command.spawn().cannot(|| "start the command")?, "", stop).await
    }
}

/// Gives `child` its input and takes its output, until it ends or is ended because `stop` has come.
pub async fn converse(
    child: &mut tokio::process::Child,
    input: &str,
    stop: impl Future<Output = ()>,
) -> Result<Ended> {
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let feed = async {
        if let Some(mut stdin) = stdin {
            // It need not read it.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let end = wait_or_stop(child, async {
        stop.await;
        Signal::TERM
    });
    let (status, stdout, stderr, ()) = tokio::join!(end, drain(stdout), drain(stderr), feed);
    Ok(Ended { status: status?, stdout, stderr })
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
