//! The per-user daemon: every service in one process, on the embedded bus.
//!
//! It must not know what the services do, nor the command line.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::stdio::{dup2_stderr, dup2_stdout};
use sandkeep_bus_local::{Backup, LocalBus, Server};
use sandkeep_client::daemon_greeting;
use sandkeep_config::Environment;
use sandkeep_operations::daemon::own_greeting;
use sandkeep_protocol::encode;
use sandkeep_rpc::{Link, adopt_state, environment, read_config};
use sandkeep_service::{Serving, Termination, make_private_dir, run_async, start_logging};
use sandkeep_types::{Error, IoContext, Result};

/// A longer log is started again.
const MAX_LOG: u64 = 4 << 20;
const LOOK_AROUND: Duration = Duration::from_millis(250);

/// Runs until it is idle or told to stop. Call it first thing, with one thread.
///
/// Whoever started it reads the outcome of the start from its stdout.
pub fn serve() -> Result<()> {
    sandkeep_confine::close_inherited_fds();
    let _ = rustix::process::setsid();
    let served = environment().and_then(|environment| {
        adopt_state(&environment)?;
        std::env::set_current_dir("/").cannot(|| "leave the working directory")?;
        make_private_dir(&environment.daemon_dir())?;
        open_log(&environment);
        start_logging("warn")?;
        run_async(run(environment))
    });
    announce(&served);
    served
}

/// A full disk must not keep the daemon from starting: a prune needs it.
fn open_log(environment: &Environment) {
    let path = environment.daemon_log();
    if path.metadata().is_ok_and(|log| log.len() > MAX_LOG) {
        let _ = fs::remove_file(&path);
    }
    let _ = File::options().create(true).append(true).open(path).map(dup2_stderr);
}

/// Only the first is heard.
fn announce(outcome: &Result<()>) {
    let mut stdout = std::io::stdout();
    let _ = stdout.write_all(&encode(outcome).unwrap_or_default()).and_then(|()| stdout.flush());
    let _ = File::options().write(true).open("/dev/null").map(dup2_stdout);
}

async fn run(environment: Environment) -> Result<()> {
    let mut termination = Termination::listen()?;
    let Some(lock) = take_turn(&environment).await? else { return Ok(()) };
    let backup = Backup {
        directory: environment.state_dir.join("store/events"),
        notice: environment.daemon_notice(),
    };
    let bus = LocalBus::open_with(&environment.daemon_dir().join("events.redb"), backup)?;
    let link = Link::new(Arc::new(bus.clone()), environment.node.clone());
    // In the order in which they stop: runtime's last requests need the others.
    let services: [Serving; 4] = tokio::try_join!(
        sandkeep_guard_service::start(link.clone(), environment.clone()),
        sandkeep_runtime_service::start(link.clone(), environment.clone()),
        sandkeep_snapshot_service::start(link.clone(), environment.clone()),
        sandkeep_policy_service::start(link, environment.clone()),
    )?
    .into();
    let greeting = encode(&own_greeting(environment.node.clone())?)?;
    let listen = || Server::bind(bus.clone(), &environment.socket(), greeting.clone().into());
    let mut servers = vec![listen()?];
    announce(&Ok(()));

    loop {
        let is_idle = tokio::select! {
            () = termination.requested() => false,
            idle = until_unneeded(&environment, &servers) => idle,
        };
        for server in &mut servers {
            server.stop_accepting().await;
        }
        // A client can come between the last look and the closing of the socket.
        if !is_idle || clients(&servers) == 0 {
            break;
        }
        servers.push(listen()?);
    }
    for service in services {
        service.drain().await;
    }
    for server in servers {
        server.close().await;
    }
    // The next daemon may start only when this one's files are closed, which its exit does.
    std::mem::forget(lock);
    Ok(())
}

/// Waits for a daemon that is on its way out. `None` if another one listens.
async fn take_turn(environment: &Environment) -> Result<Option<File>> {
    let dir = environment.daemon_dir();
    let lock = File::open(&dir).cannot(|| format!("open {}", dir.display()))?;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(Some(lock)),
            Err(fs::TryLockError::Error(cause)) => {
                return Err(Error::io(format!("lock {}", dir.display()), cause));
            }
            Err(_) if daemon_greeting(environment).await?.is_some() => return Ok(None),
            Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

fn clients(servers: &[Server]) -> usize {
    servers.iter().map(|server| *server.clients().borrow()).sum()
}

/// True once it has been idle for long enough, and false if nobody can reach it any more.
async fn until_unneeded(environment: &Environment, servers: &[Server]) -> bool {
    let socket = || environment.socket().metadata().map(|socket| socket.ino()).ok();
    let (ours, mut busy) = (socket(), Instant::now());
    let mut counts: Vec<_> = servers.iter().map(Server::clients).collect();
    let idle = read_config(environment).unwrap_or_default().daemon.idle;
    loop {
        tokio::time::sleep(LOOK_AROUND).await;
        if socket().is_none() || socket() != ours {
            return false;
        }
        if counts.iter_mut().any(|count| {
            let count = count.borrow_and_update();
            *count > 0 || count.has_changed()
        }) {
            busy = Instant::now();
        } else if busy.elapsed() >= idle {
            return true;
        }
    }
}
