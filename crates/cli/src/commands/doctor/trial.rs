//! Real runs, by this very program, in a scratch project with a state of its own.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use sandkeep_agents::Agent;
use sandkeep_supervisor::find_program;
use sandkeep_types::{Error, IoContext, Result, printable};
use serde::Deserialize;
use tempfile::TempDir;

use super::distribution::{Distribution, Package};
use super::finding::{Finding, State};

/// By name, or a git checkout around the scratch directory would be taken for the project.
const SANDBOX: &str = "trial";
const NO_NETWORK: &str = "network: {deny: ['*']}\n";
const TIMEOUT: &str = "--timeout=60s";

/// Reports on a run with its undo, and on each agent's CLI.
pub fn hold(
    can_confine: bool,
    distribution: &Distribution,
    mut report: impl FnMut(Finding) -> Result<()>,
) -> Result<()> {
    let trial = can_confine.then(|| Trial::new().and_then(|it| it.run_and_undo().map(|()| it)));
    report(match &trial {
        Some(Ok(_)) => Finding::new("run", State::Ok, "ran a command confined, and undid it"),
        Some(Err(error)) => Finding::of_error("run", State::Failed, error.clone()),
        None => Finding::new("run", State::Skipped, "nothing can be confined"),
    })?;
    let trial = trial.and_then(Result::ok);
    Agent::ALL.into_iter().try_for_each(|agent| {
        let name = agent.name();
        report(match (find_program(name.as_ref(), "/".as_ref()), &trial) {
            (None, _) => {
                let error = distribution.needing(Package::Npm, agent.not_installed());
                Finding::of_error(name, State::Absent, error)
            }
            (Some(_), None) => Finding::new(name, State::Skipped, "installed, but nothing can run"),
            (Some(_), Some(trial)) => match trial.version_of(agent) {
                Ok(version) => Finding::new(name, State::Ok, format!("starts confined: {version}")),
                Err(error) => Finding::of_error(name, State::Warning, error)
                    .cure(format!("`sandkeep run -- {name} --version` says more")),
            },
        })
    })
}

struct Trial {
    top: TempDir,
}

impl Trial {
    fn new() -> Result<Self> {
        let top = TempDir::with_prefix("sandkeep-doctor-").map_err(|cause| {
            Error::io("make a scratch directory", cause)
                .hint("set TMPDIR to one that you can write")
        })?;
        let trial = Self { top };
        fs::create_dir(trial.project())
            .and_then(|()| fs::write(trial.project().join("sandkeep.yaml"), NO_NETWORK))
            .and_then(|()| fs::write(trial.project().join("file"), "before"))
            .and_then(|()| fs::write(trial.top.path().join("outside"), ""))
            .cannot(|| "make a scratch project")?;
        trial.sandkeep(&["--json", "create", SANDBOX, "--workspace=."])?;
        Ok(trial)
    }

    fn project(&self) -> PathBuf {
        self.top.path().join("project")
    }

    fn run_and_undo(&self) -> Result<()> {
        let expect = |content: &str, otherwise: &str| {
            let found = fs::read(self.project().join("file")).cannot(|| "read the scratch file")?;
            if found == content.as_bytes() { Ok(()) } else { Err(Error::failed(otherwise)) }
        };
        let script = "test -e ../outside || printf after > file";
        self.sandkeep(&["--json", "-n", SANDBOX, "run", TIMEOUT, "--", "/bin/sh", "-c", script])?;
        expect("after", "a command could see beyond its project, or could not write in it")?;
        self.sandkeep(&["--json", "-n", SANDBOX, "undo"])?;
        expect("before", "an undo did not bring a file back")
    }

    fn version_of(&self, agent: Agent) -> Result<String> {
        self.sandkeep(&["-n", SANDBOX, "run", TIMEOUT, "--", agent.name(), "--version"])
    }

    /// Returns the last line of its output.
    fn sandkeep(&self, arguments: &[&str]) -> Result<String> {
        #[derive(Deserialize)]
        struct Failure {
            error: Error,
        }
        let mut command = Command::new(env::current_exe().cannot(|| "find this program")?);
        command.args(arguments).current_dir(self.project()).stdin(Stdio::null());
        command.env("SANDKEEP_HOME", self.top.path().join("state")).env_remove("SANDKEEP_NATS_URL");
        let output = command.output().cannot(|| "start this program again")?;
        let last_line = |bytes| {
            let text = String::from_utf8_lossy(bytes);
            format!("{:.200}", printable(text.trim().lines().last().unwrap_or_default()))
        };
        if output.status.success() {
            return Ok(last_line(&output.stdout));
        }
        Err(match serde_json::from_slice(&output.stdout) {
            Ok(Failure { error }) => error,
            Err(_) => Error::failed(format!(
                "it ended with {}: {}",
                output.status,
                last_line(&output.stderr)
            )),
        })
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        // Only the daemon can delete what an overlay leaves in the private directory.
        let _ = self.sandkeep(&["destroy", SANDBOX]);
        let _ = self.sandkeep(&["daemon", "stop"]);
    }
}
