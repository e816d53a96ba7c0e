//! Real runs, in a scratch project with a state and a daemon of its own.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use sandkeep_agents::Vendor;
use sandkeep_client::{Client, environment, new_workspace};
use sandkeep_config::Environment;
use sandkeep_confine::Limits;
use sandkeep_protocol::runtime::{Create, Sandbox, Steps, Undo};
use sandkeep_supervisor::{Job, find_program};
use sandkeep_types::{Error, HostPath, IoContext, Result, printable};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::distribution::{Distribution, Package};
use super::finding::{Finding, State};
use crate::launch::{self, RunRequest};
use crate::worker::Streams;
use crate::{Silent, daemon, sandboxes};

const NO_NETWORK: &str = "network: {deny: ['*']}\n";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Reports on a run with its undo, and on each agent's CLI.
pub async fn hold(
    can_confine: bool,
    distribution: &Distribution,
    mut report: impl FnMut(Finding) -> Result<()>,
) -> Result<()> {
    let trial = if can_confine { Some(Trial::new().await) } else { None };
    let outcome = match &trial {
        Some(Ok(trial)) => Some(trial.run_and_undo().await),
        Some(Err(error)) => Some(Err(error.clone())),
        None => None,
    };
    let trial = trial.and_then(Result::ok);
    let working = trial.as_ref().filter(|_| outcome == Some(Ok(())));
    let mut reported = report(match outcome {
        Some(outcome) => {
            Finding::needed("run", outcome.map(|()| "ran a command confined, and undid it"))
        }
        None => Finding::new("run", State::Skipped, "nothing can be confined"),
    });
    for agent in Vendor::ALL {
        let name = agent.name();
        let finding = match (find_program(name.as_ref(), "/".as_ref()), working) {
            (None, _) => Finding::of_error(
                name,
                State::Absent,
                distribution.needing(Package::Npm, agent.not_installed()),
            ),
            (Some(_), None) => Finding::new(name, State::Skipped, "installed, but nothing can run"),
            (Some(_), Some(trial)) => match trial.run(&[name, "--version"]).await {
                Ok(version) => Finding::new(name, State::Ok, format!("starts confined: {version}")),
                Err(error) => Finding::of_error(name, State::Warning, error)
                    .cure(format!("`sandkeep run -- {name} --version` says more")),
            },
        };
        reported = reported.and_then(|()| report(finding));
    }
    if let Some(Trial { client, sandbox, .. }) = &trial {
        // Only the daemon can delete what an overlay leaves in the private directory.
        let _ = sandboxes::destroy(client, sandbox.clone(), false, true).await;
        let _ = daemon::stop(client.environment()).await;
    }
    reported
}

struct Trial {
    client: Client,
    sandbox: Sandbox,
    _top: TempDir,
}

impl Trial {
    async fn new() -> Result<Self> {
        let top = TempDir::with_prefix("sandkeep-doctor-").map_err(|cause| {
            Error::io("make a scratch directory", cause)
                .hint("set TMPDIR to one that you can write")
        })?;
        let (project, state) =
            (top.path().join("project"), HostPath::new(top.path().join("state"))?);
        fs::create_dir(&project)
            .and_then(|()| fs::write(project.join("sandkeep.yaml"), NO_NETWORK))
            .and_then(|()| fs::write(project.join("file"), "before"))
            .and_then(|()| fs::write(top.path().join("outside"), ""))
            .cannot(|| "make a scratch project")?;
        let own = Environment {
            state_dir: state.clone(),
            config_dir: state,
            nats_url: None,
            gateway: None,
            ..environment()?
        };
        let client = daemon::connect(own).await?;
        let create = Create {
            name: "trial".parse()?,
            workspace: new_workspace(&project)?,
            container: None,
            settings: Default::default(),
        };
        Ok(Self { sandbox: client.call(create).await?, client, _top: top })
    }

    async fn run_and_undo(&self) -> Result<()> {
        let expect = |content: &str, otherwise: &str| {
            let found =
                fs::read(self.sandbox.workspace.join("file")).cannot(|| "read the scratch file")?;
            if found == content.as_bytes() { Ok(()) } else { Err(Error::failed(otherwise)) }
        };
        self.run(&["/bin/sh", "-c", "test -e ../outside || printf after > file"]).await?;
        expect("after", "a command could see beyond its project, or could not write in it")?;
        // Nobody else writes here, so it needs no write broker to tell.
        self.client
            .call(Undo { confirmed: true, ..Undo::new(self.sandbox.id, Steps::Newest) })
            .await?;
        expect("before", "an undo did not bring a file back")
    }

    /// Returns the last line of its output.
    async fn run(&self, command: &[&str]) -> Result<String> {
        let limits = Limits { timeout: Some(TIMEOUT), ..Limits::default() };
        let job = Job {
            limits,
            ..Job::new(self.sandbox.clone(), command.iter().map(Into::into).collect())
        };
        let streams =
            Streams { stdin: Stdio::null(), stdout: Stdio::piped(), stderr: Stdio::piped() };
        let mut worker = launch::start(&self.client, RunRequest::new(job), streams).await?;
        let (stdout, stderr) =
            (last_line(worker.process.stdout.take()), last_line(worker.process.stderr.take()));
        let (ended, stdout, stderr) =
            tokio::join!(worker.finish(&Silent, std::future::pending()), stdout, stderr);
        match ended?.exit_code {
            0 => Ok(stdout),
            status => Err(Error::failed(format!("it ended with exit status: {status}: {stderr}"))),
        }
    }
}

async fn last_line(pipe: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        let _ = pipe.read_to_end(&mut bytes).await;
    }
    format!(
        "{:.200}",
        printable(String::from_utf8_lossy(&bytes).trim().lines().last().unwrap_or_default())
    )
}
