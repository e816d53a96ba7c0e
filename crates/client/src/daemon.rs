//! Reaching the embedded daemon, and starting it if need be.

use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use futures_util::FutureExt;
use sandkeep_bus_local::{SocketBus, Starter};
use sandkeep_config::Environment;
use sandkeep_protocol::{Greeting, decode};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, ErrorKind, IoContext, Result};

/// What to do when no daemon is running.
#[derive(Clone, Debug)]
pub enum Launch {
    Never,
    /// Start this `sandkeep` binary.
    Program(PathBuf),
}

pub(crate) async fn connect(environment: &Environment, launch: Launch) -> Result<(Link, Greeting)> {
    let bus = SocketBus::connect(&environment.socket(), starter(environment, &launch)).await?;
    let greeting: Greeting = decode(&bus.greeting())?;
    Ok((Link::new(Arc::new(bus), greeting.node.clone()), greeting))
}

/// `None` if no daemon is running.
pub async fn daemon_greeting(environment: &Environment) -> Result<Option<Greeting>> {
    match SocketBus::connect(&environment.socket(), None).await {
        Ok(bus) => decode(&bus.greeting()).map(Some),
        Err(error) if error.kind == ErrorKind::Unavailable && error.hint.is_none() => Ok(None),
        Err(error) => Err(error),
    }
}

fn starter(environment: &Environment, launch: &Launch) -> Option<Starter> {
    let program = match launch {
        Launch::Never => return None,
        Launch::Program(program) => program.clone(),
    };
    let environment = environment.clone();
    Some(Arc::new(move || {
        let (program, environment) = (program.clone(), environment.clone());
        let started = tokio::task::spawn_blocking(move || start(&program, &environment));
        started.map(|joined| joined.cannot(|| "start the daemon")?).boxed()
    }))
}

/// The daemon writes its outcome to stdout, and closes it, once it listens or has failed.
fn start(program: &Path, environment: &Environment) -> Result<()> {
    let own = ["HOME", "PATH", "SANDKEEP_LOG", sandkeep_fault::VARIABLE];
    // For the workers that it starts for a gateway's users.
    let workers = [
        "ALL_PROXY",
        "DOCKER_HOST",
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "NO_PROXY",
        "SSL_CERT_FILE",
        "XDG_RUNTIME_DIR",
    ];
    let kept = env::vars_os()
        .filter(|(name, _)| own.iter().chain(&workers).any(|one| name.eq_ignore_ascii_case(one)));
    let mut daemon = Command::new(program)
        .args(["daemon", "serve"])
        .env_clear()
        .envs(kept)
        .envs(environment.variables())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .cannot(|| format!("start the daemon with {}", program.display()))?;
    let mut outcome = Vec::new();
    if let Some(mut pipe) = daemon.stdout.take() {
        pipe.read_to_end(&mut outcome).cannot(|| "hear from the daemon")?;
    }
    std::thread::spawn(move || daemon.wait());
    decode(&outcome).unwrap_or_else(|_| {
        Err(Error::failed("the daemon died as it started")
            .hint(format!("{} may say why", environment.daemon_log().display())))
    })
}
