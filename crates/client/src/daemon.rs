//! Reaching the embedded daemon: starting it, replacing an older one, and stopping it.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use futures_util::FutureExt;
use sandkeep_bus_local::{SocketBus, Starter};
use sandkeep_config::Environment;
use sandkeep_confine::ProcessId;
use sandkeep_protocol::{Greeting, decode};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, ErrorKind, IoContext, NodeName, Result};

const THIS_PROGRAM: &str = "/proc/self/exe";

/// What to do when no daemon is running.
#[derive(Clone, Debug)]
pub enum Launch {
    Never,
    /// Start this `sandkeep` binary.
    Program(PathBuf),
    /// The caller is `sandkeep`. It also replaces a daemon that is older than itself.
    ThisProgram,
}

/// What this process would say as the daemon.
pub fn own_greeting(node: NodeName) -> Result<Greeting> {
    let built = fs::metadata(THIS_PROGRAM).and_then(|program| program.modified());
    Ok(Greeting {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        built: built.cannot(|| "find this program")?,
        process: ProcessId::current()?,
        node,
    })
}

pub(crate) async fn connect(environment: &Environment, launch: Launch) -> Result<Link> {
    let bus = SocketBus::connect(&environment.socket(), starter(environment, &launch)).await?;
    let mut theirs: Greeting = decode(&bus.greeting())?;
    if matches!(launch, Launch::ThisProgram)
        && is_newer(&own_greeting(theirs.node.clone())?, &theirs)
    {
        bus.disconnect();
        end(&theirs.process).await?;
        bus.reconnect().await?;
        theirs = decode(&bus.greeting())?;
    }
    Ok(Link::new(Arc::new(bus), theirs.node))
}

/// `None` if no daemon is running.
pub async fn daemon_greeting(environment: &Environment) -> Result<Option<Greeting>> {
    match SocketBus::connect(&environment.socket(), None).await {
        Ok(bus) => decode(&bus.greeting()).map(Some),
        Err(error) if error.kind == ErrorKind::Unavailable && error.hint.is_none() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns once it has finished its work and gone. Runs go on, and start another when they end.
pub async fn stop_daemon(environment: &Environment) -> Result<Option<Greeting>> {
    let greeting = daemon_greeting(environment).await?;
    if let Some(greeting) = &greeting {
        end(&greeting.process).await?;
    }
    Ok(greeting)
}

fn is_newer(ours: &Greeting, theirs: &Greeting) -> bool {
    let age = |greeting: &Greeting| {
        let numbers = greeting.version.split('.').map(|part| part.parse().unwrap_or(0u64));
        (numbers.collect::<Vec<_>>(), greeting.built)
    };
    age(ours) > age(theirs)
}

async fn end(daemon: &ProcessId) -> Result<()> {
    daemon.terminate()?;
    while daemon.is_alive() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

/// What starts this binary again. Its own path gives the process its name, but is gone after an upgrade.
pub fn own_program() -> PathBuf {
    env::current_exe().ok().filter(|path| path.exists()).unwrap_or(THIS_PROGRAM.into())
}

fn starter(environment: &Environment, launch: &Launch) -> Option<Starter> {
    let program = match launch {
        Launch::Never => return None,
        Launch::Program(program) => program.clone(),
        Launch::ThisProgram => own_program(),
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
    let kept = ["HOME", "PATH", "SANDKEEP_LOG", sandkeep_fault::VARIABLE];
    let kept = env::vars_os().filter(|(name, _)| kept.iter().any(|one| name == one));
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
