//! Connecting as `sandkeep` itself, which starts the embedded daemon and replaces an older one.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use sandkeep_client::{Client, Launch, daemon_greeting};
use sandkeep_config::Environment;
use sandkeep_confine::{Process, ProcessId};
use sandkeep_protocol::Greeting;
use sandkeep_types::{HostPath, IoContext, NodeName, Result};
use serde::Serialize;

const THIS_PROGRAM: &str = "/proc/self/exe";

#[derive(Serialize)]
pub struct DaemonStatus {
    pub pid: Option<u32>,
    pub running: bool,
    pub version: Option<String>,
    pub state_dir: HostPath,
}

pub async fn connect(environment: Environment) -> Result<Client> {
    let connect = || Client::connect_to(environment.clone(), Launch::Program(own_program()));
    let client = connect().await?;
    match client.greeting().cloned() {
        Some(theirs) if is_newer(&own_greeting(theirs.node.clone())?, &theirs) => {
            drop(client);
            end(&theirs.process).await?;
            connect().await
        }
        _ => Ok(client),
    }
}

pub async fn status(environment: &Environment) -> Result<DaemonStatus> {
    Ok(DaemonStatus::new(environment, daemon_greeting(environment).await?))
}

/// Returns once it has finished its work and gone. Runs go on, and start another when they end.
pub async fn stop(environment: &Environment) -> Result<DaemonStatus> {
    let greeting = daemon_greeting(environment).await?;
    if let Some(greeting) = &greeting {
        end(&greeting.process).await?;
    }
    Ok(DaemonStatus { running: false, ..DaemonStatus::new(environment, greeting) })
}

impl DaemonStatus {
    fn new(environment: &Environment, greeting: Option<Greeting>) -> Self {
        let (pid, version) = greeting.map(|it| (it.process.pid, it.version)).unzip();
        Self { pid, running: pid.is_some(), version, state_dir: environment.state_dir.clone() }
    }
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
pub(crate) fn own_program() -> PathBuf {
    env::current_exe().ok().filter(|path| path.exists()).unwrap_or(THIS_PROGRAM.into())
}
