//! Network decisions, in the order in which a proxy learns the facts.
//!
//! 1. [`Policy::resolve`]: may the name be looked up at all?
//! 2. [`Policy::connect`]: may this client reach `host:port`?
//! 3. [`Connection::dial`]: may it be reached at this address, and must it be inspected?
//! 4. [`Route::request`]: may this request, or a WebSocket's text, pass?
//!
//! Each stage keeps only the endpoints that passed it, so one endpoint must allow a request from
//! end to end: the address of one cannot be combined with the methods of another. A stage's result
//! borrows nothing. After a change of policy, go through the stages again.

mod connection;
mod route;
mod rules;

pub use connection::Connection;
pub use route::{Mode, Route};
pub use rules::{
    Blocked, Endpoint, HttpRules, NetworkRules, Ports, Protocol, RequestRule, RuleEnforcement,
    Traffic, UrlPattern,
};

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::policy::Member;
use crate::summary::programs;
use crate::verdict::quoted;
use crate::{
    Address, Denial, Destination, Host, HostPattern, IpRange, Method, PathPattern, Policy, Role,
    Roots, RuleRef, Url, Verdict,
};

/// The program behind a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Requester {
    /// Its executable, then those of its ancestors. Where a literal among [`Policy::binaries`] is a
    /// link to one of them, as `/usr/bin/python3` is, add that name too.
    Known(Vec<PathBuf>),
    /// It was not identified. No grant with `binaries` holds for it, and every deny does.
    Unknown,
    /// Whichever program a rule wants, for a question that names none. Never for real traffic.
    Any,
}

impl Requester {
    /// `None` if that cannot be told.
    fn is_among(&self, binaries: Option<&[PathPattern]>) -> Option<bool> {
        let Some(binaries) = binaries else { return Some(true) };
        let top = Path::new("/");
        let listed = |path: &Path| {
            binaries.iter().any(|binary| binary.matches(path, Roots { home: top, workspace: top }))
        };
        match self {
            _ if listed(top) => Some(true),
            _ if binaries.is_empty() => Some(false),
            Self::Known(paths) => Some(paths.iter().any(|path| listed(path))),
            Self::Unknown => None,
            Self::Any => Some(true),
        }
    }
}

/// An endpoint, with the layer that it came from.
#[derive(Debug)]
struct Placed {
    /// Names may repeat, so this is what tells layers apart.
    layer: usize,
    role: Role,
    rule: RuleRef,
    endpoint: Endpoint,
}

#[derive(Debug)]
struct Block {
    role: Role,
    rule: RuleRef,
    blocked: Blocked,
}

/// The network rules of all layers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Network {
    grants: Vec<Arc<Placed>>,
    /// Absent if the ceiling does not bound the network.
    ceiling: Option<Vec<Arc<Placed>>>,
    /// The endpoints with `deny_rules`, from layers of every role.
    deniers: Vec<Arc<Placed>>,
    blocks: Arc<[Block]>,
    /// For a hosted sandbox: the only addresses beside public ones.
    pub(crate) only_private: Option<Arc<[IpRange]>>,
}

impl Network {
    pub(crate) fn new(members: &[Member]) -> Self {
        let mut network = Self::default();
        let mut blocks = Vec::new();
        for (layer, member) in members.iter().enumerate() {
            let Member { role, ref rules, .. } = *member;
            if role == Role::Ceiling && rules.stated.network {
                network.ceiling.get_or_insert_default();
            }
            for endpoint in rules.network.endpoints.iter().cloned() {
                let rule = member.rule(&endpoint.rule);
                let placed = Arc::new(Placed { layer, role, rule, endpoint });
                if placed.endpoint.http().is_some_and(|http| !http.deny.is_empty()) {
                    network.deniers.push(Arc::clone(&placed));
                }
                match role {
                    Role::Base | Role::Applied => network.grants.push(placed),
                    Role::Ceiling => network.ceiling.get_or_insert_default().push(placed),
                    Role::Untrusted => {}
                }
            }
            blocks.extend(rules.network.deny.iter().map(|blocked| Block {
                role,
                rule: member.rule(format_args!("deny: {blocked}")),
                blocked: blocked.clone(),
            }));
        }
        Self { blocks: blocks.into(), ..network }
    }

    fn check_blocks(&self, host: &Host, port: Option<u16>) -> Result<(), Denial> {
        let block = self.blocks.iter().find(|block| block.blocked.blocks_host(host, port));
        block.map_or(Ok(()), |block| {
            let what = port.map_or_else(|| host.to_string(), |port| host.authority(port));
            Err(Denial::by(block.rule.clone(), block.role, what))
        })
    }

    /// The ports of `host` that `granted` and the ceiling share, less those that are denied.
    fn usable(&self, host: &Host, granted: Ports) -> Ports {
        let bound = self.ceiling.as_ref().map_or(Ports::Any, |list| ports_of(list.iter(), host));
        let mut ports = granted.intersection(bound);
        if let Ports::Only(ports) = &mut ports {
            ports.retain(|port| self.check_blocks(host, Some(*port)).is_ok());
        }
        ports
    }
}

fn ports_of<'a>(list: impl Iterator<Item = &'a Arc<Placed>>, host: &Host) -> Ports {
    list.filter(|placed| placed.endpoint.host.matches(host))
        .fold(Ports::NONE, |ports, placed| ports.union(&placed.endpoint.ports))
}

fn at<'a>(
    list: &'a [Arc<Placed>],
    host: &'a Host,
    port: u16,
) -> impl Iterator<Item = &'a Arc<Placed>> {
    list.iter().filter(move |x| x.endpoint.ports.contains(port) && x.endpoint.host.matches(host))
}

fn no_rule(what: &str) -> Denial {
    let hint = format!("allow it with `sandkeep policy allow {}`", quoted(what));
    Denial::ungranted(None, format!("no rule allows {what}"), hint)
}

/// The endpoints of `list` that let `client` reach `host:port`, of which there is at least one.
fn admitted(
    list: &[Arc<Placed>],
    host: &Host,
    port: u16,
    client: &Requester,
) -> Result<Vec<Arc<Placed>>, Denial> {
    let admitted: Vec<_> = at(list, host, port)
        .filter(|placed| client.is_among(placed.endpoint.binaries.as_deref()) == Some(true))
        .cloned()
        .collect();
    if !admitted.is_empty() {
        return Ok(admitted);
    }
    let authority = host.authority(port);
    let Some(near) = at(list, host, port).next() else { return Err(no_rule(&authority)) };
    let listed = match near.endpoint.binaries.as_deref() {
        Some([]) | None => "no program".to_owned(),
        Some(binaries) => format!("only {}", programs(binaries)),
    };
    let program = match client {
        Requester::Known(paths) if let Some(path) = paths.first() => {
            format!("this is {}", sandkeep_types::printable(path.as_os_str().as_encoded_bytes()))
        }
        _ => "this one is not known".to_owned(),
    };
    Err(Denial::ungranted(
        Some(&near.rule),
        format!("{} lets {listed} reach {authority}, and {program}", near.rule),
        format!(
            "add the program to that rule's `binaries`, or let any reach it with `sandkeep policy \
             allow {}`",
            quoted(&authority)
        ),
    ))
}

impl Policy {
    /// Whether any layer grants any network at all.
    pub fn has_network(&self) -> bool {
        !self.network.grants.is_empty()
    }

    /// Each host that a grant names in full.
    pub fn named_hosts(&self) -> impl Iterator<Item = &Host> {
        self.network.grants.iter().filter_map(|placed| placed.endpoint.host.exact())
    }

    /// The hosts that the grants name, less those named in full that a deny or the ceiling closes.
    pub fn granted_hosts(&self) -> impl Iterator<Item = HostPattern> {
        let all = self.network.grants.iter().map(|placed| &placed.endpoint.host);
        let open = all.filter(|it| it.exact().is_none_or(|host| self.resolve(host).is_ok()));
        // An alias of the user's SSH config is in no network rule.
        open.cloned().chain(self.keys().ssh.into_iter().map(|granted| granted.host))
    }

    /// The ports on which some client may reach `host`. A name that is denied here must not be
    /// looked up, since the lookup itself carries data out.
    pub fn resolve(&self, host: &Host) -> Result<Ports, Denial> {
        let network = &self.network;
        network.check_blocks(host, None)?;
        let granted = ports_of(network.grants.iter(), host);
        let sample = match &granted {
            Ports::Any => None,
            Ports::Only(ports) => ports.first().copied(),
        };
        let ports = network.usable(host, granted);
        if ports != Ports::NONE {
            return Ok(ports);
        }
        let denial = no_rule(&host.to_string());
        Err(match (sample, &network.ceiling) {
            (Some(port), _) => self.connect(host, port, &Requester::Any).err().unwrap_or(denial),
            (None, Some(list)) if ports_of(list.iter(), host) == Ports::NONE => denial.at_ceiling(),
            (None, _) => denial,
        })
    }

    /// The ports of the machine outside that a rule names, to be offered on loopback inside.
    pub fn local_ports(&self) -> Ports {
        let host = Host::from(std::net::IpAddr::from([127, 0, 0, 1]));
        if self.network.check_blocks(&host, None).is_err() {
            return Ports::NONE;
        }
        let named = self.network.grants.iter().filter(|x| x.endpoint.host.exact().is_some());
        self.network.usable(&host, ports_of(named, &host))
    }

    /// Whether the verdict depends on the client. If not, [`Requester::Unknown`] saves finding it.
    pub fn needs_client(&self, host: &Host, port: u16) -> bool {
        let Network { grants, ceiling, deniers, .. } = &self.network;
        let mut all = [grants, deniers].into_iter().chain(ceiling).flat_map(|x| at(x, host, port));
        all.any(|placed| Requester::Unknown.is_among(placed.endpoint.binaries.as_deref()).is_none())
    }

    /// Every pattern in a `binaries` list.
    pub fn binaries(&self) -> Vec<&PathPattern> {
        let mut all: Vec<_> = self.members.iter().flat_map(|x| x.rules.binaries()).collect();
        all.sort_by_key(|binary| binary.as_str());
        all.dedup();
        all
    }

    /// Whether a layer names any host of `to` at its port, for whichever client and requests.
    pub fn grants(&self, to: &Destination) -> bool {
        self.network.grants.iter().map(|placed| &placed.endpoint).any(|endpoint| {
            to.port.is_none_or(|port| endpoint.ports.contains(port))
                && endpoint.host != HostPattern::ANY
                && (endpoint.host.covers(&to.host) || to.host.covers(&endpoint.host))
        })
    }

    /// May `client` reach `host:port`? Nothing may be dialled before [`Connection::dial`].
    pub fn connect(
        &self,
        host: &Host,
        port: u16,
        client: &Requester,
    ) -> Result<Connection, Denial> {
        let network = &self.network;
        network.check_blocks(host, Some(port))?;
        let ceiling = network.ceiling.as_ref().map(|list| admitted(list, host, port, client));
        let ceiling = ceiling.transpose().map_err(Denial::at_ceiling)?;
        let grants = admitted(&network.grants, host, port, client)?;
        let deniers = at(&network.deniers, host, port)
            .filter(|placed| client.is_among(placed.endpoint.binaries.as_deref()) != Some(false));
        let bound = self.credentials().iter().filter(|x| x.is_bound_to(host, port));
        Ok(Connection {
            host: host.clone(),
            port,
            grants,
            ceiling,
            deniers: deniers.cloned().collect(),
            blocks: Arc::clone(&network.blocks),
            only_private: network.only_private.clone(),
            credentials: bound.map(|credential| credential.variable.clone()).collect(),
        })
    }

    /// All stages at once, for `policy check` and for a tool that fetches.
    ///
    /// With no `address`, a name is taken to lead where its rules want it to. Pass one where
    /// [`Connection::depends_on_address`].
    pub fn check_url(
        &self,
        url: &Url,
        method: Method,
        client: &Requester,
        address: Option<Address>,
    ) -> Verdict {
        let route = self.connect(&url.host, url.port, client).and_then(|connection| match address
            .or(connection.own_address())
        {
            Some(address) => connection.dial(address),
            None => Ok(Route::new(connection)),
        });
        route.map_or_else(Verdict::Deny, |route| route.request(&url.request(method)))
    }
}
