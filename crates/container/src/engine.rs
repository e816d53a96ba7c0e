//! Reaching the engine, and wording its errors.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as Failure;
use sandkeep_types::{Error, Result, printable};

const USUAL_SOCKET: &str = "/var/run/docker.sock";
/// A commit or an import answers only when it is done.
const PATIENCE: Duration = Duration::from_secs(3600);
const FIRST_ANSWER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Engine {
    pub(crate) docker: Docker,
    address: String,
}

impl Engine {
    /// `DOCKER_HOST`, or else Docker's usual socket or, where that is absent, rootless Podman's.
    pub fn address() -> String {
        let named = std::env::var("DOCKER_HOST").ok().filter(|address| !address.is_empty());
        named.unwrap_or_else(|| {
            let podman = std::env::var("XDG_RUNTIME_DIR").ok().map(|at| at + "/podman/podman.sock");
            let exists = |path: &str| Path::new(path).exists();
            let podman = podman.filter(|path| exists(path) && !exists(USUAL_SOCKET));
            format!("unix://{}", podman.as_deref().unwrap_or(USUAL_SOCKET))
        })
    }

    /// Fails unless the engine answers.
    pub async fn connect(address: &str) -> Result<Self> {
        let engine = Self::at(address)?;
        let ping = engine.docker.clone().with_timeout(FIRST_ANSWER).ping().await;
        ping.map_err(|cause| unreachable(address, &cause)).map(|_| engine)
    }

    /// Sends nothing yet. Requests name no version of the API, so the engine takes its own.
    pub fn at(address: &str) -> Result<Self> {
        let docker = Docker::connect_with_host(address);
        let docker = docker.map_err(|cause| unreachable(address, &cause))?;
        Ok(Self { docker: docker.with_timeout(PATIENCE), address: address.to_owned() })
    }

    pub(crate) async fn is_podman(&self) -> Result<bool> {
        let version = self
            .docker
            .version()
            .await
            .map_err(|cause| self.fault("ask the engine for its kind", cause))?;
        Ok(version.components.iter().flatten().any(|part| part.name.starts_with("Podman")))
    }

    /// There the user's own files are root's in a container, unless it is made to keep the user's ids.
    pub(crate) async fn is_rootless_podman(&self) -> Result<bool> {
        let fault = |cause| self.fault("ask the engine for its kind", cause);
        if !self.is_podman().await? {
            return Ok(false);
        }
        // Podman 4 does not list `rootless` among its security options.
        let storage = self.docker.info().await.map_err(fault)?.docker_root_dir.unwrap_or_default();
        let owner = |path: &str| Path::new(path).metadata().ok().map(|found| found.uid());
        Ok(owner(&storage).is_some_and(|uid| uid != 0 && Some(uid) == owner("/proc/self")))
    }

    /// `action` completes the sentence "cannot …".
    pub(crate) fn fault(&self, action: &str, cause: Failure) -> Error {
        match cause {
            Failure::DockerResponseServerError { message, .. }
            | Failure::DockerStreamError { error: message } => {
                Error::failed(format!("cannot {action}: {}", printable(message)))
            }
            cause @ Failure::HyperLegacyError { .. } => unreachable(&self.address, &cause),
            cause => Error::failed(format!("cannot {action}: {cause}")),
        }
    }

    /// `None` if the engine has no such thing.
    pub(crate) fn if_there<T>(
        &self,
        action: &str,
        answer: Result<T, Failure>,
    ) -> Result<Option<T>> {
        match answer {
            Err(Failure::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
            answer => answer.map(Some).map_err(|cause| self.fault(action, cause)),
        }
    }
}

fn unreachable(address: &str, cause: &Failure) -> Error {
    let first: &dyn std::error::Error = cause;
    let root = std::iter::successors(Some(first), |cause| cause.source()).last().unwrap_or(first);
    Error::failed(format!("cannot reach the Docker engine at {}: {root}", printable(address))).hint(
        "start it (for Podman, `systemctl --user start podman.socket`), or set DOCKER_HOST to a local \
         one; you must be in its socket's group, and after joining that, `sandkeep daemon stop`",
    )
}
