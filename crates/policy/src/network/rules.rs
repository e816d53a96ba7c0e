//! What a layer can say about the network.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use sandkeep_types::{Error, Result, printable};

use crate::address::Class;
use crate::glob::{Glob, escape};
use crate::request::decode;
use crate::{
    Address, Destination, Host, HostPattern, HttpRequest, IpRange, Method, PathPattern,
    WordPattern, joined,
};

#[derive(Clone, Debug, Default)]
pub struct NetworkRules {
    pub endpoints: Vec<Endpoint>,
    pub deny: Vec<Blocked>,
}

/// A place that may be reached, by whom, and with which requests.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// Its key in `network_policies`, which only names it.
    pub rule: Arc<str>,
    pub host: HostPattern,
    pub ports: Ports,
    /// Absent for any program. An empty list allows none.
    pub binaries: Option<Arc<[PathPattern]>>,
    /// Absent for any public address.
    pub allowed_ips: Option<Vec<IpRange>>,
    pub traffic: Traffic,
}

#[derive(Clone, Debug)]
pub enum Traffic {
    /// Anything, inspected only where a credential or a deny needs it.
    Any,
    /// Anything, and no credential is added: `tls: skip`.
    Raw,
    Http(HttpRules),
}

#[derive(Clone, Debug)]
pub struct HttpRules {
    pub protocol: Protocol,
    /// Among one layer's endpoints for a host and port, the most specific match decides.
    pub path: Option<UrlPattern>,
    pub allow: Vec<RequestRule>,
    pub deny: Vec<RequestRule>,
    pub enforcement: RuleEnforcement,
    pub allow_encoded_slash: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// A rule for `POST` also holds for WebSocket text, which is as much a write.
    Rest,
    Websocket,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleEnforcement {
    Enforce,
    Audit,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ports {
    Any,
    Only(BTreeSet<u16>),
}

impl Ports {
    pub const NONE: Self = Self::Only(BTreeSet::new());

    pub fn contains(&self, port: u16) -> bool {
        match self {
            Self::Any => true,
            Self::Only(ports) => ports.contains(&port),
        }
    }

    pub(super) fn union(self, other: &Self) -> Self {
        match (self, other) {
            (Self::Only(mut ports), Self::Only(more)) => {
                ports.extend(more);
                Self::Only(ports)
            }
            _ => Self::Any,
        }
    }

    pub(super) fn intersection(self, other: Self) -> Self {
        match self {
            Self::Any => other,
            Self::Only(ports) => {
                Self::Only(ports.into_iter().filter(|port| other.contains(*port)).collect())
            }
        }
    }
}

impl Endpoint {
    /// Any traffic from any program to `to`.
    pub fn open(rule: &str, to: Destination) -> Self {
        Self {
            rule: rule.into(),
            host: to.host,
            ports: to.port.map_or(Ports::Any, |port| Ports::Only([port].into())),
            binaries: None,
            allowed_ips: None,
            traffic: Traffic::Any,
        }
    }

    pub fn http(&self) -> Option<&HttpRules> {
        match &self.traffic {
            Traffic::Http(rules) => Some(rules),
            _ => None,
        }
    }

    pub(super) fn opens(&self, address: Address) -> bool {
        let (Address::Resolved(ip) | Address::Pinned(ip)) = address else {
            return self.allowed_ips.is_none();
        };
        let is_pinned = matches!(address, Address::Pinned(_));
        match (&self.allowed_ips, self.host.exact()) {
            (Some(ranges), _) if is_pinned => ranges.iter().any(|range| range.contains(ip)),
            (Some(ranges), _) => ranges.iter().any(|range| range.opens(ip)),
            (None, _) if is_pinned => true,
            (None, Some(host)) if host.is_local() => ip.to_canonical().is_loopback(),
            (None, Some(host)) if host.ip().is_some() => *host == Host::from(ip),
            (None, _) => Class::of(ip) == Class::Public,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.host)?;
        if let Ports::Only(ports) = &self.ports {
            write!(f, ":{}", joined(ports, ","))?;
        }
        self.http().and_then(|http| http.path.as_ref()).map_or(Ok(()), |path| path.fmt(f))
    }
}

/// A place that nothing may reach.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// One that is an address also holds for the names that lead to it.
    Destination(Destination),
    Range(IpRange),
}

impl Blocked {
    /// With no port: whether it blocks them all.
    pub(super) fn blocks_host(&self, host: &Host, port: Option<u16>) -> bool {
        match self {
            Self::Destination(to) => {
                (to.port.is_none() || to.port == port) && to.host.matches(host)
            }
            Self::Range(range) => host.ip().is_some_and(|ip| range.contains(ip)),
        }
    }

    pub(super) fn blocks_ip(&self, ip: IpAddr, port: u16) -> bool {
        match self {
            Self::Destination(to) => {
                to.host.exact().and_then(Host::ip).is_some() && to.matches(&ip.into(), port)
            }
            Self::Range(range) => range.contains(ip),
        }
    }
}

impl FromStr for Blocked {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('/') {
            Some((ip, _)) if ip.parse::<IpAddr>().is_ok() => text.parse().map(Self::Range),
            _ => text.parse().map(Self::Destination),
        }
    }
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Destination(to) => to.fmt(f),
            Self::Range(range) => range.fmt(f),
        }
    }
}

/// A pattern for a request's whole path, where `*` stays in one segment and `**` crosses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UrlPattern {
    text: String,
    glob: Glob,
}

impl UrlPattern {
    pub(super) fn matches(&self, decoded: &[u8]) -> bool {
        self.glob.matches(decoded)
    }

    pub(super) fn specificity(&self) -> usize {
        self.text.chars().filter(|c| *c != '*').count()
    }
}

impl FromStr for UrlPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let never = |why: &str| Error::usage(format!("the path {text:?} would never match: {why}"));
        if !text.starts_with('/') && !text.starts_with("**") {
            return Err(never("it does not start with `/`").hint("write `/**` for every path"));
        }
        if text.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
            return Err(never("it has a query").hint("put parameters under `query`"));
        }
        if text.contains("//") || text.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err(never("paths are checked without `//`, `.` and `..`"));
        }
        // What an escape stands for is plain text, even where it is a wildcard.
        let mut pattern = String::from_utf8_lossy(&decode(text, b"/%*?[{\\")).into_owned();
        for (escaped, c) in [("%2A", "*"), ("%3F", "?"), ("%5B", "["), ("%7B", "{"), ("%5C", "\\")]
        {
            if pattern.contains(escaped) {
                pattern = pattern.replace(escaped, &escape(c));
            }
        }
        Ok(Self { text: printable(text), glob: Glob::new(&pattern, Some('/'))? })
    }
}

impl fmt::Display for UrlPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// A part that is absent matches everything.
#[derive(Clone, Debug, Default)]
pub struct RequestRule {
    pub method: Option<Method>,
    pub path: Option<UrlPattern>,
    /// Parameters that must be there, each with the patterns for its values.
    pub query: Vec<(String, Vec<WordPattern>)>,
}

/// Some servers also end a parameter at a `;`.
const SEPARATORS: [&[char]; 2] = [&['&'], &['&', ';']];

impl RequestRule {
    fn matches_method(&self, method: &Method, protocol: Protocol) -> bool {
        self.method.as_ref().is_none_or(|own| match own.as_str() {
            _ if own == method => true,
            "GET" => method.as_str() == "HEAD",
            "POST" => protocol == Protocol::Rest && method.is_websocket_text(),
            _ => false,
        })
    }

    /// Every value of a repeated parameter must match, whichever the server picks.
    pub(super) fn allows(&self, request: &HttpRequest, decoded: &[u8], protocol: Protocol) -> bool {
        self.matches_method(&request.method, protocol)
            && self.path.as_ref().is_none_or(|path| path.matches(decoded))
            && self.query.iter().all(|(name, patterns)| {
                SEPARATORS.into_iter().all(|separators| {
                    let mut values = request.query.values(name, separators).peekable();
                    values.peek().is_some()
                        && values.all(|value| patterns.iter().any(|x| x.matches(&value)))
                })
            })
    }

    /// One reading of the path, and one value of a repeated parameter, is enough.
    pub(super) fn denies(
        &self,
        request: &HttpRequest,
        paths: &[Vec<u8>],
        protocol: Protocol,
    ) -> bool {
        self.matches_method(&request.method, protocol)
            && self.path.as_ref().is_none_or(|own| paths.iter().any(|path| own.matches(path)))
            && self.query.iter().all(|(name, patterns)| {
                let mut values = SEPARATORS.into_iter().flat_map(|x| request.query.values(name, x));
                values.any(|value| patterns.iter().any(|pattern| pattern.matches(&value)))
            })
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.method.as_ref().map_or("*", Method::as_str))?;
        write!(f, " {}", self.path.as_ref().map_or("/**", |path| &path.text))?;
        for (index, (name, patterns)) in self.query.iter().enumerate() {
            let mark = if index == 0 { '?' } else { '&' };
            write!(f, "{mark}{}={}", printable(name), joined(patterns, "|"))?;
        }
        Ok(())
    }
}
