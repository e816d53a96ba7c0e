//! Listeners inside the sandbox that stand in for hosts, for programs that ignore the proxy.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use sandkeep_policy::{Host, Policy, Ports};

use crate::dial::LOOPBACK;
use crate::entrance;
use crate::proxy::Shared;
use crate::session::Tasks;

/// Names get the addresses of 127.64.0.0/10 in turn. Each slot has a /16 of it.
const FIRST: u32 = Ipv4Addr::new(127, 64, 0, 1).to_bits();
const SPAN: u32 = (1 << 16) - 2;
/// The name that was asked for longest ago gives way.
const MAX_NAMES: usize = 512;
const MAX_PORTS: usize = 64;
/// No socket listens on every port, so a rule without one gets these. The proxy takes any.
pub const USUAL_PORTS: [u16; 7] = [22, 80, 443, 3306, 5432, 6379, 8443];

struct StandIn {
    host: Host,
    ip: IpAddr,
    listeners: BTreeMap<u16, Tasks>,
}

#[derive(Default)]
pub struct StandIns {
    names: VecDeque<StandIn>,
    named: u32,
    /// For `localhost` and the addresses that rules name, each at that very address.
    addresses: BTreeMap<IpAddr, StandIn>,
}

impl StandIns {
    pub fn for_name(&mut self, shared: &Arc<Shared>, host: Host, ports: &Ports) -> IpAddr {
        let known = self.names.iter().position(|name| name.host == host);
        let mut name = known.and_then(|index| self.names.remove(index)).unwrap_or_else(|| {
            let ip =
                Ipv4Addr::from_bits(FIRST + (u32::from(shared.site.slot()) << 16) + self.named);
            self.named = (self.named + 1) % SPAN;
            StandIn { host, ip: ip.into(), listeners: BTreeMap::new() }
        });
        name.listen(shared, ports);
        if self.names.len() == MAX_NAMES {
            self.names
                .pop_front()
                .into_iter()
                .flat_map(|old| old.listeners.into_values())
                .for_each(|old| old.cancel());
        }
        let ip = name.ip;
        self.names.push_back(name);
        ip
    }

    pub fn name_at(&self, ip: IpAddr) -> Option<Host> {
        Some(self.names.iter().find(|name| name.ip == ip)?.host.clone())
    }

    /// For a rule that allows every port, once a program has tried this one.
    pub fn add_port(&mut self, shared: &Arc<Shared>, ip: IpAddr, port: u16) {
        if let Some(name) =
            self.names.iter_mut().find(|name| name.ip == ip && name.listeners.len() < MAX_PORTS)
        {
            name.listen(shared, &Ports::Only([port].into()));
        }
    }

    /// Returns the listeners that it has told to end.
    pub fn follow(&mut self, shared: &Arc<Shared>, policy: &Policy) -> Vec<Tasks> {
        // A name's old listeners stay, so that a client which remembers it is told of the denial.
        for name in &mut self.names {
            name.listen(shared, &policy.resolve(&name.host).unwrap_or(Ports::NONE));
        }
        for ip in named_addresses(policy).into_iter().filter(|_| !shared.site.has_network()) {
            self.addresses.entry(ip).or_insert_with(|| {
                if let IpAddr::V4(ip) = ip
                    && !ip.is_loopback()
                    && let Err(error) = shared.network.add_address(ip)
                {
                    tracing::warn!(%error, "{ip} can be reached only through the proxy");
                }
                let local = "localhost".parse().ok().filter(|_| LOOPBACK.contains(&ip));
                let host = local.unwrap_or_else(|| ip.into());
                StandIn { host, ip, listeners: BTreeMap::new() }
            });
        }
        let mut ended = Vec::new();
        for address in self.addresses.values_mut() {
            let ports = match address.host.is_local() {
                true => policy.local_ports(),
                false => policy.resolve(&address.host).unwrap_or(Ports::NONE),
            };
            let unwanted = address.listeners.extract_if(.., |port, _| !ports.contains(*port));
            ended.extend(unwanted.map(|(_, listener)| listener).inspect(Tasks::cancel));
            address.listen(shared, &ports);
        }
        ended
    }
}

fn named_addresses(policy: &Policy) -> BTreeSet<IpAddr> {
    if !policy.has_network() {
        return BTreeSet::new();
    }
    let usable = policy.named_hosts().filter(|host| policy.resolve(host).is_ok());
    usable.filter_map(Host::ip).chain(LOOPBACK).collect()
}

impl StandIn {
    fn listen(&mut self, shared: &Arc<Shared>, ports: &Ports) {
        let ports = match ports {
            Ports::Any => USUAL_PORTS.into(),
            Ports::Only(ports) => ports.clone(),
        };
        for port in ports {
            if !self.listeners.contains_key(&port) {
                match self.open(shared, port) {
                    Ok(listener) => drop(self.listeners.insert(port, listener)),
                    // A server of the sandbox's own has that port.
                    Err(error) => {
                        tracing::debug!(%error, "cannot stand in for {}:{port}", self.host)
                    }
                }
            }
        }
    }

    fn open(&self, shared: &Arc<Shared>, port: u16) -> io::Result<Tasks> {
        let listener = shared.listen_inside((self.ip, port).into())?;
        let (tasks, sessions) = (shared.listeners.child(), shared.sessions.clone());
        let (shared, host) = (Arc::clone(shared), self.host.clone());
        tasks.spawn(sessions.accept(listener, move |session, client| {
            entrance::stand_in(Arc::clone(&shared), session, client, host.clone(), port)
        }));
        Ok(tasks)
    }
}
