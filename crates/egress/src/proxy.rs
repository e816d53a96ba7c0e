//! The running proxy, and the supervisor's handle on it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandkeep_confine::{Network, SocketKind};
use sandkeep_policy::{Host, Policy, Requester};
use sandkeep_types::{Error, IoContext, Result};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;

use crate::decision::Sink;
use crate::dial::{Dialer, LOOPBACK, Wire};

use crate::gate::{Gate, Target};
use crate::refusal::Refusal;
use crate::refused::Refused;
use crate::secrets::Secrets;
use crate::session::{Session, Sessions, Tasks};
use crate::stand_ins::StandIns;
use crate::trust::Trust;
use crate::{Asker, Decision, ProxySetup, Publish, Site, dns, entrance, tunnel};

/// Where resolvers look when they find no `resolv.conf`.
pub const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 53);
const BACKLOG: u32 = 1024;
/// For what the command sent with its last breath.
const LAST_BYTES: Duration = Duration::from_millis(100);

pub struct Shared {
    pub gate: Gate,
    pub secrets: Secrets,
    pub network: Network,
    pub site: Site,
    pub sessions: Sessions,
    pub listeners: Tasks,
    pub stand_ins: Mutex<StandIns>,
    pub refused: Refused,
    pub asker: Option<Asker>,
    published: Mutex<Vec<(u16, SocketAddr)>>,
    dialer: Dialer,
    pub trust: Trust,
    /// Changes of policy take effect in the order in which they were asked for.
    changing: tokio::sync::Mutex<()>,
}

impl Shared {
    pub async fn locate(
        &self,
        session: &Arc<Session>,
        host: Host,
        port: u16,
        is_plain_http: bool,
    ) -> Result<Arc<Target>, Refusal> {
        if let Some(asker) = &self.asker
            && self
                .gate
                .policy()
                .connect(&host, port, &Requester::Any)
                .is_err_and(|denial| asker.would_ask(&denial))
        {
            asker.wait(host.clone(), port).await;
        }
        let via = self.dialer.via(&host, is_plain_http);
        // A denial comes before any trouble with the way there.
        let is_denied = || self.gate.policy().connect(&host, port, &Requester::Any).is_err();
        let via = if via.is_err() && is_denied() { None } else { via? };
        self.gate.locate(&self.dialer, session, (host, port), via).await
    }

    fn socket_inside(&self, kind: SocketKind) -> io::Result<TcpSocket> {
        Ok(TcpSocket::from_std_stream(self.network.socket(kind)?.into()))
    }

    pub fn listen_inside(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket =
            self.socket_inside(if address.is_ipv4() { SocketKind::Tcp } else { SocketKind::Tcp6 })?;
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_freebind(&socket, true)?;
        }
        listen(socket, address)
    }

    /// A server that listens on `localhost` may have taken either family.
    async fn connect_inside(&self, port: u16) -> io::Result<TcpStream> {
        let connect =
            async |kind, ip| self.socket_inside(kind)?.connect(SocketAddr::new(ip, port)).await;
        let stream = match connect(SocketKind::Tcp, LOOPBACK[0]).await {
            Ok(stream) => stream,
            Err(_) => connect(SocketKind::Tcp6, LOOPBACK[1]).await?,
        };
        stream.set_nodelay(true).map(|()| stream)
    }

    fn cancel(&self) {
        self.listeners.cancel();
        self.sessions.tasks.cancel();
        self.gate.sink.close();
    }
}

fn listen(socket: TcpSocket, address: SocketAddr) -> io::Result<TcpListener> {
    // Loopback has no congestion, and BBR's pacing would slow it. Reno is always allowed.
    let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// The proxy runs until [`stop`](Self::stop), or until the last clone is dropped.
#[derive(Clone)]
pub struct Proxy(Arc<Running>);

struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Proxy {
    pub(crate) fn start(
        egress: ProxySetup,
        network: Network,
        feed: Option<OwnedFd>,
        sink: Sender<Decision>,
        runtime: &Handle,
    ) -> Result<Self> {
        let _context = runtime.enter();
        let has_key_store = egress.has_key_store();
        let ProxySetup { policy, dialer, secrets, trust, site, asker, .. } = egress;
        let feed =
            feed.ok_or_else(|| Error::failed("the sandbox was made without the proxy's mounts"))?;
        // Every connection takes two. The command has its own copy of the old limit.
        let open_files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });

        let shared = Arc::new(Shared {
            gate: Gate::new(Arc::clone(&policy), Sink::new(sink), network.clone()),
            secrets,
            refused: if site == Site::Native { Refused::new(&network) } else { Refused::default() },
            asker,
            network,
            site,
            sessions: Sessions::new(runtime.clone()),
            listeners: Tasks::new(runtime.clone()),
            stand_ins: Mutex::default(),
            published: Mutex::default(),
            dialer,
            trust,
            changing: tokio::sync::Mutex::new(()),
        });
        let proxy = Self(Arc::new(Running(Arc::clone(&shared))));
        shared.trust.write(&feed, has_key_store)?;

        let listener =
            shared.listen_inside(site.proxy().into()).cannot(|| "open the sandbox's proxy")?;
        if !site.has_network() {
            let names = shared.network.socket(SocketKind::Udp).and_then(|socket| {
                // Of the runs in a container, the newest answers.
                rustix::net::sockopt::set_socket_reuseaddr(&socket, site != Site::Native)?;
                rustix::net::bind(&socket, &NAME_SERVER)?;
                UdpSocket::from_std(socket.into())
            });
            let names = names.cannot(|| "open the sandbox's name server")?;
            shared.listeners.spawn(dns::serve(Arc::clone(&shared), names));
        }
        shared.stand_ins.lock().follow(&shared, &policy);
        Refused::watch(&shared);
        let (listeners, sessions) = (shared.listeners.clone(), shared.sessions.clone());
        listeners.spawn(sessions.accept(listener, move |session, client| {
            entrance::proxy(Arc::clone(&shared), session, client)
        }));
        Ok(proxy)
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    /// Returns once `policy` decides everything new, and what it does not allow has been closed.
    ///
    /// A secret that the first policy did not have comes with the next run.
    pub async fn set_policy(&self, policy: Arc<Policy>) {
        let shared = self.shared();
        let _turn = shared.changing.lock().await;

        shared.gate.swap(Arc::clone(&policy)).await;
        let unwanted = shared.stand_ins.lock().follow(shared, &policy);
        for listener in unwanted {
            listener.ended().await;
        }
    }

    /// Offers a port of the sandbox on the host's loopback, and returns the address there.
    pub fn publish(&self, Publish { host_port, port }: Publish) -> Result<SocketAddr> {
        let shared = Arc::clone(self.shared());
        let (listeners, sessions) = (shared.listeners.clone(), shared.sessions.clone());
        let _context = listeners.runtime.enter();
        let wanted = SocketAddrV4::new(Ipv4Addr::LOCALHOST, host_port.unwrap_or(0));
        let listener = TcpSocket::new_v4().and_then(|socket| listen(socket, wanted.into()));
        let listener = listener.map_err(|cause| {
            Error::io(format!("publish port {port} at {wanted}"), cause)
                .hint(format!("choose another port of the host with `--publish HOSTPORT:{port}`"))
        })?;
        let address = listener.local_addr().cannot(|| format!("publish port {port}"))?;
        listeners.spawn(sessions.accept(listener, move |_, visitor| {
            let shared = Arc::clone(&shared);
            async move {
                match shared.connect_inside(port).await {
                    Ok(server) => tunnel::relay(Wire::new(visitor), Wire::new(server)).await,
                    Err(_) => drop(visitor.set_zero_linger()),
                }
            }
        }));
        self.shared().published.lock().push((port, address));
        Ok(address)
    }

    /// Connects to a server inside.
    pub async fn connect_inside(&self, port: u16) -> std::io::Result<tokio::net::TcpStream> {
        self.shared().connect_inside(port).await
    }

    /// Each port that was published, with its address on the host.
    pub fn published(&self) -> Vec<(u16, SocketAddr)> {
        self.shared().published.lock().clone()
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.shared().gate.policy()
    }

    /// Whether anything has been let out.
    pub fn has_admitted_any(&self) -> bool {
        self.0.0.gate.has_admitted_any()
    }

    /// How many attempts were refused, or went unrecorded, while the sink was full.
    pub fn unrecorded(&self) -> u64 {
        self.shared().gate.sink.lost()
    }

    /// Call it when the run has ended. It closes every socket, and then the sink.
    pub async fn stop(&self) {
        let shared = self.shared();
        Refused::read(shared);
        shared.listeners.cancel();
        let _ = tokio::time::timeout(LAST_BYTES, shared.sessions.tasks.ended()).await;
        // One may be recording a refusal.
        shared.listeners.ended().await;
        shared.cancel();
        shared.sessions.tasks.ended().await;
    }
}
