//! The stage between a host and its address.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use super::{Block, Placed, Route};
use crate::address::Class;
use crate::{Address, Denial, EnvName, Host, IpRange, joined};

/// A client that may reach a host and port, at an address yet to be judged.
#[derive(Clone, Debug)]
pub struct Connection {
    pub(super) host: Host,
    pub(super) port: u16,
    /// Never empty, and neither is a ceiling that is there.
    pub(super) grants: Vec<Arc<Placed>>,
    pub(super) ceiling: Option<Vec<Arc<Placed>>>,
    pub(super) deniers: Vec<Arc<Placed>>,
    pub(super) blocks: Arc<[Block]>,
    pub(super) only_private: Option<Arc<[IpRange]>>,
    pub(super) credentials: Vec<EnvName>,
}

impl Connection {
    /// Whether a rule has `allowed_ips`, so that a public address may not be enough.
    pub fn depends_on_address(&self) -> bool {
        let mut all = self.grants.iter().chain(self.ceiling.iter().flatten());
        self.only_private.is_some() || all.any(|placed| placed.endpoint.allowed_ips.is_some())
    }

    /// The address of a host that needs no lookup.
    pub(super) fn own_address(&self) -> Option<Address> {
        let local = self.host.is_local().then_some(IpAddr::V4(Ipv4Addr::LOCALHOST));
        self.host.ip().or(local).map(Address::Resolved)
    }

    /// May the host be dialled at `address`? Ask for each one that a lookup gives, and dial only
    /// the one that was asked about.
    pub fn dial(&self, address: Address) -> Result<Route, Denial> {
        let address = match address {
            Address::Unknown => self.own_address().unwrap_or(address),
            known => known,
        };
        if let Address::Resolved(ip) | Address::Pinned(ip) = address {
            let what = || format!("{} at {ip}", self.host.authority(self.port));
            if let Some(block) = self.blocks.iter().find(|x| x.blocked.blocks_ip(ip, self.port)) {
                return Err(Denial::by(block.rule.clone(), block.role, what()));
            }
            let is_closed = |open: &[IpRange]| {
                Class::of(ip) != Class::Public && !open.iter().any(|range| range.opens(ip))
            };
            if self.only_private.as_deref().is_some_and(is_closed) {
                let reason = format!(
                    "{} is a {} address, which this node keeps from its users",
                    what(),
                    Class::of(ip).adjective()
                );
                let hint =
                    "its operator can list it under `hosted.networks` in config.yaml".to_owned();
                return Err(Denial { rule: None, reason, hint, grantable: false });
            }
            if Class::of(ip) == Class::Unusable {
                let reason = format!("{} is not the address of one machine", what());
                let hint = "for this machine, allow and use localhost:PORT".to_owned();
                return Err(Denial { rule: None, reason, hint, grantable: false });
            }
        }
        let ceiling = self.ceiling.as_ref().map(|list| self.opening(list, address));
        let ceiling = ceiling.transpose().map_err(Denial::at_ceiling)?;
        let grants = self.opening(&self.grants, address)?;
        Ok(Route::new(Self { grants, ceiling, ..self.clone() }))
    }

    fn opening(&self, list: &[Arc<Placed>], address: Address) -> Result<Vec<Arc<Placed>>, Denial> {
        let open: Vec<_> = list.iter().filter(|x| x.endpoint.opens(address)).cloned().collect();
        let Some(near) = list.first().filter(|_| open.is_empty()) else { return Ok(open) };
        let (host, rule) = (&self.host, &near.rule);
        let (reason, hint) = match (address, &near.endpoint.allowed_ips) {
            (Address::Unknown, _) => (
                format!("{rule} has `allowed_ips`, and only the upstream proxy knows {host}"),
                format!("give its address with `--add-host {host}=IP`"),
            ),
            (Address::Resolved(ip) | Address::Pinned(ip), Some(ranges)) => (
                format!(
                    "{host} is at the {} address {ip}, which {rule} does not name in \
                     `allowed_ips` ({})",
                    Class::of(ip).adjective(),
                    joined(ranges, ", ")
                ),
                format!("add {ip} to that list"),
            ),
            (Address::Resolved(ip) | Address::Pinned(ip), None) => (
                format!(
                    "{host} is at the {} address {ip}, which {rule} does not name",
                    Class::of(ip).adjective()
                ),
                match Class::of(ip) {
                    Class::Private => format!(
                        "allow it there with `sandkeep policy allow {} --at {ip}`",
                        crate::verdict::quoted(host.authority(self.port))
                    ),
                    _ => format!(
                        "give the endpoint `allowed_ips: [\"{ip}\"]`, or run with `--add-host {host}={ip}`"
                    ),
                },
            ),
        };
        Err(Denial::ungranted(Some(rule), reason, hint))
    }
}
