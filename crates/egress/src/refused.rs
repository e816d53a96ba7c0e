//! Putting on record the connections that never reach the proxy, because nothing listens for them.

use std::collections::HashSet;
use std::net::SocketAddr;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::{RecvFlags, recvfrom};
use sandkeep_confine::{Network, SocketKind};
use sandkeep_policy::{Host, Requester, Verdict};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use crate::dns::ssh_hint;
use crate::proxy::Shared;
use crate::{Decision, peer};

/// Programs try both address families, and try again. Within this time that is recorded once.
const ONE_ATTEMPT: Duration = Duration::from_secs(1);
const BATCH: usize = 1024;

#[derive(Default)]
pub struct Refused {
    /// Each with where the TCP header starts in what it receives. They are raw sockets, which read like these.
    sockets: Vec<(UdpSocket, usize)>,
    recent: Mutex<Recent>,
}

#[derive(Default)]
struct Recent {
    since: Option<Instant>,
    seen: HashSet<(Host, u16)>,
    /// The ports at which the machine's own loopback has a server.
    served: Option<HashSet<u16>>,
}

impl Refused {
    /// Without a socket, connections are refused all the same.
    pub fn new(network: &Network) -> Self {
        let open = |(kind, header)| {
            Some((UdpSocket::from_std(network.socket(kind).ok()?.into()).ok()?, header))
        };
        let sockets =
            [(SocketKind::Refusals, 20), (SocketKind::Refusals6, 0)].into_iter().filter_map(open);
        Self { sockets: sockets.collect(), recent: Mutex::default() }
    }

    pub fn watch(shared: &Arc<Shared>) {
        for number in 0..shared.refused.sockets.len() {
            let (listeners, shared) = (&shared.listeners, Arc::clone(shared));
            listeners.spawn(async move {
                let read = || {
                    if Self::read(&shared) {
                        Err(std::io::ErrorKind::WouldBlock.into())
                    } else {
                        Ok(())
                    }
                };
                while shared.refused.sockets[number]
                    .0
                    .async_io(Interest::READABLE, read)
                    .await
                    .is_ok()
                {
                    tokio::task::yield_now().await;
                }
            });
        }
    }

    /// Returns whether it has read all that there is.
    pub fn read(shared: &Arc<Shared>) -> bool {
        let mut is_all = true;
        for (socket, header) in &shared.refused.sockets {
            let next = || {
                let mut packet = [0; 64];
                let from = SocketAddr::try_from(
                    recvfrom(socket, &mut packet, RecvFlags::DONTWAIT).ok()?.2?,
                )
                .ok()?;
                Some(SocketAddr::new(
                    from.ip(),
                    u16::from_be_bytes([packet[*header], packet[header + 1]]),
                ))
            };
            is_all &=
                std::iter::from_fn(next).take(BATCH).map(|address| record(shared, address)).count()
                    < BATCH;
        }
        is_all
    }
}

fn record(shared: &Arc<Shared>, address: SocketAddr) {
    let (ip, port) = (address.ip(), address.port());
    let named = shared.stand_ins.lock().name_at(ip);
    let host = match named {
        Some(name) => name,
        None if ip.is_loopback() => "localhost".parse().unwrap_or(ip.into()),
        None => ip.into(),
    };
    let mut recent = shared.refused.recent.lock();
    if recent.since.is_none_or(|since| since.elapsed() > ONE_ATTEMPT) {
        *recent = Recent { since: Some(Instant::now()), ..Recent::default() };
    }
    // With no server there, it would have been refused outside too, as when a test waits for its own.
    if host.is_local() && !recent.served.get_or_insert_with(peer::local_servers).contains(&port)
        || !recent.seen.insert((host.clone(), port))
    {
        return;
    }
    match shared.gate.policy().connect(&host, port, &Requester::Any) {
        Ok(_) => shared.stand_ins.lock().add_port(shared, ip, port),
        Err(mut denial) => {
            // The program may have ended by now, so its port must tell. To allow that alone would give ssh no key.
            let may_be_ssh = matches!(port, 22 | 2222);
            if denial.grantable && may_be_ssh {
                denial.hint += &format!("; for SSH, {}", ssh_hint(&host, Some(port)));
            }
            // This attempt has failed, but most programs make another.
            if host.is_local()
                && !may_be_ssh
                && let Some(asker) = shared.asker.as_ref().filter(|it| it.would_ask(&denial))
            {
                drop(asker.ask(host.clone(), port));
            }
            _ = shared.gate.sink.record(Decision::on_host(host, Some(port), Verdict::Deny(denial)))
        }
    }
}
