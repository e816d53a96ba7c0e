//! Asking the user's own programs, outside the sandbox.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use sandkeep_types::{Error, IoContext, Result, printable};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Long enough to touch a security key, or to type a passphrase in a window.
const PATIENCE: Duration = Duration::from_secs(120);

/// The user's programs, but none that a run can have written.
#[derive(Clone)]
pub struct Programs {
    path: OsString,
    writable: Vec<PathBuf>,
}

impl Programs {
    /// `writable` has the real paths that runs may write.
    pub fn outside(writable: Vec<PathBuf>) -> Self {
        let mut programs = Self { path: env::var_os("PATH").unwrap_or_default(), writable };
        programs.path =
            env::join_paths(env::split_paths(&programs.path).filter(|it| programs.is_safe(it)))
                .unwrap_or_default();
        programs
    }

    pub(crate) fn is_safe(&self, path: &Path) -> bool {
        let is_writable = |way: &Path| {
            way.canonicalize()
                .is_ok_and(|real| self.writable.iter().any(|top| real.starts_with(top)))
        };
        path.is_absolute() && !path.ancestors().any(is_writable)
    }

    /// It asks nothing on the terminal, which may be the run's.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir("/").env("PATH", &self.path);
        command
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("SSH_ASKPASS_REQUIRE", "force")
            .env_remove("GPG_TTY");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }
}

/// Its stdout, if it succeeds.
pub async fn output(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let name = printable(command.as_std().get_program().as_encoded_bytes());
    let mut child = command.spawn().cannot(|| format!("start {name}"))?;
    let stdin = child.stdin.take();
    let write = async move { stdin?.write_all(input).await.ok() };
    let both =
        tokio::time::timeout(PATIENCE, async { tokio::join!(write, child.wait_with_output()).1 });
    let Output { status, stdout, stderr } = both
        .await
        .map_err(|_| Error::unavailable(format!("{name} did not answer")))?
        .cannot(|| format!("wait for {name}"))?;
    let said = String::from_utf8_lossy(&stderr);
    let failure = || {
        Error::failed(format!(
            "{name} failed: {:.300}",
            printable(said.lines().last().unwrap_or("it gave no reason"))
        ))
    };
    status.success().then_some(stdout).ok_or_else(failure)
}

pub async fn text(command: &mut Command, input: &[u8]) -> Result<String> {
    Ok(String::from_utf8_lossy(&output(command, input).await?).into_owned())
}
