//! What differs for a run in a sandbox that has an owner.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::time::{Duration, Instant};

use sandkeep_confine::{Enforcement, MountAccess, container_init};
use sandkeep_console::listen_in;
use sandkeep_egress::Proxy;
use sandkeep_hostview::View;
use sandkeep_protocol::decode;
use sandkeep_protocol::runtime::BackendKind;
use sandkeep_protocol::users::{ENVD_PORT, PORTS_SOCKET, VARIABLES_FILE};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Error, HostPath, IoContext, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::Job;
use crate::agent::bind;

/// The hidden command of `sandkeep` that serves commands and files inside.
pub const ENVD_COMMAND: &str = "envd";
const PROGRAM: &str = "/run/sandkeep-envd/sandkeep";
const MAX_PROCESSES: u64 = 4096;
/// A container may have commands to run first.
const ENVD_START: Duration = Duration::from_secs(60);

/// In place of the node's.
pub fn environment() -> BTreeMap<OsString, OsString> {
    let all = [("LANG", "C.UTF-8"), ("LOGNAME", "user"), ("SHELL", "/bin/bash"), ("USER", "user")];
    all.map(|(name, value)| (name.into(), value.into())).into()
}

/// The job within the sandbox's own limits. In a hosted one, no agent gets the node's logins.
pub fn bounded(mut job: Job) -> Job {
    fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
        a.into_iter().chain(b).min()
    }
    let (settings, limits) = (&job.sandbox.settings, &mut job.limits);
    limits.memory = least(limits.memory, settings.memory);
    limits.disk = settings.disk;
    let available = || std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
    limits.cpus = least(limits.cpus, settings.cpus).map(|count| count.clamp(1, available()));
    if job.sandbox.owner.is_some() {
        let is_native = job.sandbox.backend == BackendKind::Native;
        if !is_native || sandkeep_confine::process_limit() != Enforcement::Unavailable {
            limits.pids = least(limits.pids, Some(MAX_PROCESSES));
        }
        (job.is_untrusted, job.helps) = (true, None);
    }
    job
}

/// Those that the sandbox was made with.
pub fn variables(private: &HostPath) -> Result<Vec<(OsString, Option<OsString>)>> {
    let saved: BTreeMap<String, String> = match fs::read(private.join(VARIABLES_FILE)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => BTreeMap::new(),
        read => decode(&read.cannot(|| "read the sandbox's variables")?)?,
    };
    Ok(saved.into_iter().map(|(name, value)| (name.into(), Some(value.into()))).collect())
}

/// The way from a gateway to the ports inside. A sandbox has one at a time.
pub struct PortsSocket {
    listener: UnixListener,
    _lock: File,
}

impl PortsSocket {
    /// Makes `envd` the view's command. It is a conflict if the sandbox has one running.
    pub fn for_envd(job: &Job, private: &HostPath, view: &mut View) -> Result<Self> {
        make_private_dir(private)?;
        let lock = File::create(private.join(PORTS_SOCKET).with_extension("lock"))
            .cannot(|| format!("write in {private}"))?;
        lock.try_lock().map_err(|_| Error::conflict("the sandbox is running already"))?;
        let program = match job.sandbox.backend {
            BackendKind::Native => {
                let own = std::env::current_exe().cannot(|| "find Sandkeep's own program")?;
                view.plan.mounts.push(bind(own, PROGRAM.into(), MountAccess::Read)?);
                vec![PROGRAM.to_owned()]
            }
            _ => container_init::Program::find()?.argv,
        };
        view.plan.argv = program.into_iter().chain([ENVD_COMMAND.into()]).map(Into::into).collect();
        Ok(Self { listener: listen_in(private, PORTS_SOCKET)?, _lock: lock })
    }

    /// Goes on until it is dropped. `own` are the supervisor's ports, which are not the sandbox's to offer.
    pub async fn serve(self, proxy: Proxy, own: [u16; 2]) {
        let mut relays = JoinSet::new();
        loop {
            while relays.try_join_next().is_some() {}
            match self.listener.accept().await {
                Ok((visitor, _)) => drop(relays.spawn(relay(proxy.clone(), visitor, own))),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

async fn relay(proxy: Proxy, mut visitor: UnixStream, own: [u16; 2]) -> io::Result<()> {
    let (port, began) = (visitor.read_u16().await?, Instant::now());
    if own.contains(&port) {
        return Ok(());
    }
    let mut server = loop {
        match proxy.connect_inside(port).await {
            Err(_) if port == ENVD_PORT && began.elapsed() < ENVD_START => {
                tokio::time::sleep((began.elapsed() / 8).max(Duration::from_millis(1))).await;
            }
            connected => break connected?,
        }
    };
    // envd sends that byte itself, so that a connection which it will never take fails at once.
    if port != ENVD_PORT {
        visitor.write_u8(0).await?;
    }
    tokio::io::copy_bidirectional_with_sizes(&mut visitor, &mut server, 32 << 10, 32 << 10)
        .await
        .map(drop)
}
