//! The sandbox's one line to the guard.
//!
//! A hook connects to a port on the sandbox's own loopback, sends one [`HookEvent`], and hears
//! whether the call may go ahead. The socket says which sandbox and run are asking.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandkeep_agents::{Access, Effect, HookEvent, ToolCall};
use sandkeep_confine::{self as confine, MountKind, Network, Plan, SocketKind};
use sandkeep_policy::Denial;
use sandkeep_protocol::guard::{Confined, Judge, Sight};
use sandkeep_protocol::runtime::{BeginCall, EndCall};
use sandkeep_protocol::{capped, decode, encode};
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use crate::live::Live;

/// Set inside every run, to [`GUARD_ADDRESS`].
pub const GUARD_VARIABLE: &str = "SANDKEEP_GUARD";
pub const GUARD_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61081);
const MAX_REQUEST: u64 = 400 << 10;
const MAX_AT_ONCE: usize = 32;
const SENDING: Duration = Duration::from_secs(10);

/// The hook's side. It waits for as long as the answer takes.
pub fn ask_guard(address: SocketAddr, event: &HookEvent) -> Result<Option<Denial>> {
    let (request, mut reply) = (encode(event)?, Vec::new());
    let mut exchange = || {
        let mut stream = std::net::TcpStream::connect(address)?;
        stream.write_all(&request)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut reply)
    };
    exchange().cannot(|| "reach the guard")?;
    decode(&reply).map_err(|_| Error::unavailable("the guard gave no answer"))?
}

pub fn listen(network: &Network) -> Result<TcpListener> {
    let listen = || {
        let socket = TcpSocket::from_std_stream(network.socket(SocketKind::Tcp)?.into());
        socket.bind(GUARD_ADDRESS.into())?;
        socket.listen(256)
    };
    listen().cannot(|| "open the sandbox's line to the guard")
}

/// What the run has at each path.
pub fn sights(plan: &Plan) -> Vec<(HostPath, Sight)> {
    let home = plan.env.iter().find(|(name, _)| name == "HOME").map(|(_, home)| home);
    let home = home.map(|home| std::fs::canonicalize(home).unwrap_or_else(|_| home.into()));
    let own = [("/proc", Sight::Readable), ("/sys", Sight::Readable), ("/dev", Sight::Writable)];
    let own = own.into_iter().filter_map(|(path, sight)| Some((HostPath::new(path).ok()?, sight)));
    let mounts = plan.mounts.iter().filter_map(|mount| {
        let sight = match mount.kind {
            MountKind::Symlink { .. } => return None,
            MountKind::Mask => Sight::Nothing,
            MountKind::Private { .. } if home.as_deref() == Some(&*mount.target) => {
                Sight::PrivateHome
            }
            MountKind::Private { .. } | MountKind::Tmpfs | MountKind::Scratch => Sight::Private,
            MountKind::Bind { access: confine::Access::Read, .. } => Sight::Readable,
            MountKind::Bind { .. } | MountKind::Overlay { .. } => Sight::Writable,
            _ => Sight::Readable,
        };
        Some((mount.target.clone(), sight))
    });
    own.chain(mounts).collect()
}

impl Live {
    /// Goes on until it is dropped, and takes the requests that are under way with it.
    pub async fn answer_hooks(self: Arc<Self>, listener: TcpListener) {
        let mut answering = JoinSet::new();
        loop {
            while answering.try_join_next().is_some() {}
            if answering.len() >= MAX_AT_ONCE {
                answering.join_next().await;
            }
            match listener.accept().await {
                Ok((stream, _)) => drop(answering.spawn(Arc::clone(&self).answer(stream))),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, mut stream: TcpStream) {
        let (mut request, mut limited) = (Vec::new(), (&mut stream).take(MAX_REQUEST));
        if let Ok(Ok(_)) = tokio::time::timeout(SENDING, limited.read_to_end(&mut request)).await {
            let answer = async { self.on_hook(decode(&request)?).await }.await;
            let _ = stream.write_all(&encode(&answer).unwrap_or_default()).await;
        }
    }

    async fn on_hook(&self, event: HookEvent) -> Result<Option<Denial>> {
        let (sandbox, run) = (self.sandbox.id, self.run);
        let call = match event {
            HookEvent::Before(call) => call.made_printable(),
            HookEvent::After { key } => {
                return self.client.call(EndCall { sandbox, run, key }).await.map(|()| None);
            }
        };
        let judge = Judge {
            sandbox: self.sandbox.about(),
            call: call.clone(),
            stack: self.sources.lock().await.stack_for_guard(),
            confined: Some(Confined { run, sights: self.sights.clone() }),
            patience: self.client.config()?.guard.approval,
        };
        let denial = self.client.call(judge).await?;
        self.had_tool_denied.fetch_or(denial.is_some(), Ordering::Relaxed);
        if denial.is_none() && call.effect != Effect::Delegated {
            let (paths, ToolCall { key, tool, argument, .. }) = (self.claims(&call), call);
            let begun =
                self.client.call(BeginCall { sandbox, run, key, tool, argument, paths }).await;
            begun.map_err(|error| error.context("cannot take the checkpoint before this call"))?;
        }
        Ok(denial)
    }

    fn claims(&self, call: &ToolCall) -> Option<Vec<RelPath>> {
        let written = call.targets.iter().filter(|target| target.access == Access::Write);
        let paths: Vec<_> = written
            .filter_map(|target| RelPath::within(&target.real, &self.sandbox.workspace))
            .collect();
        let count = paths.len();
        Some(capped(paths)).filter(|paths| call.effect == Effect::Named && paths.len() == count)
    }
}
