//! Hosts, parsed once so that every spelling gets one verdict, and patterns for them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use idna::AsciiDenyList;
use sandkeep_types::{Error, Result};

use crate::glob::Glob;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
/// What OpenShell calls the machine outside the sandbox.
const OPENSHELL_HOST: &str = "host.openshell.internal";

/// A name in lower-case ASCII with no final dot, or an address in its plainest form.
///
/// It prints without brackets; [`authority`](Self::authority) has them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(Form);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    Name(String),
    Ip(IpAddr),
}

impl Host {
    /// Parses `HOST[:PORT]`, as a `CONNECT` line or a `Host` header has it.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>)> {
        let (host, port) = split_port(text)?;
        Ok((host.parse()?, port))
    }

    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Form::Name(name) => Some(name),
            Form::Ip(_) => None,
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self.0 {
            Form::Name(_) => None,
            Form::Ip(ip) => Some(ip),
        }
    }

    /// Whether it means the machine outside the sandbox: `localhost`, `host.openshell.internal`,
    /// `127.0.0.1` or `::1`. A rule for one holds for all. Dial loopback, and look nothing up.
    pub fn is_local(&self) -> bool {
        match &self.0 {
            Form::Name(name) => name == "localhost" || name == OPENSHELL_HOST,
            Form::Ip(ip) => *ip == Ipv4Addr::LOCALHOST || *ip == Ipv6Addr::LOCALHOST,
        }
    }

    /// `example.com:443` or `[::1]:443`.
    pub fn authority(&self, port: u16) -> String {
        match self.0 {
            Form::Ip(IpAddr::V6(ip)) => format!("[{ip}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self(Form::Ip(ip.to_canonical()))
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        if let Ok(ip) = bare.parse::<Ipv6Addr>() {
            return Ok(IpAddr::V6(ip).into());
        }
        let name = ascii_name(text)?;
        if name.contains('*') {
            return Err(bad_host(text, "it has a wildcard"));
        }
        if !ends_in_number(&name) {
            return Ok(Self(Form::Name(name)));
        }
        let ip = numeric(&name).ok_or_else(|| bad_host(text, "it is not an IPv4 address"))?;
        Ok(IpAddr::V4(ip).into())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Name(name) => f.pad(name),
            Form::Ip(ip) => ip.fmt(f),
        }
    }
}

crate::serde_as_text!(Host);

fn bad_host(text: &str, why: &str) -> Error {
    let shown: String = text.chars().take(MAX_NAME).collect();
    let error = Error::usage(format!("{shown:?} is not a valid host: {why}"));
    if text.contains(['/', ':']) {
        error.hint("write the host alone, with no scheme, port or path")
    } else {
        error
    }
}

/// The name as DNS has it. A `*` passes, for patterns.
fn ascii_name(text: &str) -> Result<String> {
    let bad = |why| bad_host(text, why);
    let mut name = if text.is_ascii() {
        text.to_ascii_lowercase()
    } else if text.len() > 4 * MAX_NAME {
        return Err(bad("it is too long"));
    } else {
        idna::domain_to_ascii_cow(text.as_bytes(), AsciiDenyList::EMPTY)
            .map_err(|_| bad("it is not an international domain name"))?
            .into_owned()
    };
    if name.ends_with('.') {
        name.pop();
    }
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.*".contains(&byte)) {
        Err(bad("a name has only letters, digits, `-`, `_` and `.`"))
    } else if name.split('.').any(str::is_empty) {
        Err(bad("it has an empty part").hint("write `**.example.com` for every subdomain"))
    } else if name.len() > MAX_NAME || name.split('.').any(|label| label.len() > MAX_LABEL) {
        Err(bad("it is too long"))
    } else {
        Ok(name)
    }
}

/// Resolvers take such a name for an address, so it is never treated as a name.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

/// Every form that `inet_aton` takes, such as `127.1`, `0x7f.0.0.1` and `2130706433`.
fn numeric(name: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match part.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => u32::from_str_radix(part, if part.starts_with('0') { 8 } else { 10 }).ok(),
    };
    let parts = name.split('.').map(number).collect::<Option<Vec<u32>>>()?;
    let (last, leading) = parts.split_last().filter(|(_, leading)| leading.len() < 4)?;
    let mut octets = last.to_be_bytes();
    for (octet, part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(*part).ok().filter(|_| *octet == 0)?;
    }
    Some(octets.into())
}

/// Parses a port's number.
pub fn parse_port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'));
    port.ok_or_else(|| Error::usage(format!("{text:?} is not a port from 1 to 65535")))
}

fn split_port(text: &str) -> Result<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        _ if text.contains('/') => Err(Error::usage(format!("{text:?} is not HOST[:PORT]"))
            .hint("leave out the scheme and the path, as in example.com:443")),
        _ if text.ends_with(']') => Ok((text, None)),
        Some((host, _)) if host.contains(':') && !host.ends_with(']') => {
            Err(Error::usage(format!("{text:?} is not HOST[:PORT]"))
                .hint("put an IPv6 address in brackets, as in [2001:db8::1]:443"))
        }
        Some((host, port)) => Ok((host, Some(parse_port(port)?))),
        None => Ok((text, None)),
    }
}

/// One host, or names with wildcards.
///
/// `*` is one label or part of the first, and `**` as the first label is one or more. Neither
/// matches the bare domain or an address. `*` alone is every host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern(Shape);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Any,
    Exact(Host),
    Names(String, Glob),
}

impl HostPattern {
    pub const ANY: Self = Self(Shape::Any);

    pub fn matches(&self, host: &Host) -> bool {
        match &self.0 {
            Shape::Any => true,
            Shape::Exact(exact) => exact == host || (exact.is_local() && host.is_local()),
            Shape::Names(_, glob) => host.name().is_some_and(|name| glob.matches(name.as_bytes())),
        }
    }

    /// The host, if there is no wildcard.
    pub fn exact(&self) -> Option<&Host> {
        match &self.0 {
            Shape::Exact(host) => Some(host),
            _ => None,
        }
    }

    /// Whether it is OpenShell's name for the host, whose address there is a container gateway's.
    pub fn is_openshell_host(&self) -> bool {
        self.exact().and_then(Host::name) == Some(OPENSHELL_HOST)
    }

    /// Whether it is sure to match all that `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Shape::Any, _) => true,
            (_, Shape::Exact(host)) => self.matches(host),
            (Shape::Names(outer, glob), Shape::Names(inner, _)) if outer.starts_with("**") => {
                glob.matches(inner.as_bytes())
            }
            _ => self == other,
        }
    }
}

impl From<Host> for HostPattern {
    fn from(host: Host) -> Self {
        Self(Shape::Exact(host))
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if matches!(text, "*" | "**") {
            return Ok(Self::ANY);
        }
        if !text.contains('*') {
            return text.parse::<Host>().map(Self::from);
        }
        let name = ascii_name(text)?;
        let (first, rest) = name.split_once('.').unwrap_or((&name, "*"));
        if (first.contains("**") && first != "**")
            || (first.contains('*') && first.starts_with("xn--"))
            || rest.split('.').any(|label| label.contains('*') && label != "*")
            || rest.ends_with('*')
            || ends_in_number(rest)
        {
            return Err(bad_host(text, "a wildcard cannot stand there").hint(
                "`*` is one label or part of the first, `**` as the first label is one or more, \
                 and a range of addresses is written as in 10.0.0.0/8",
            ));
        }
        let pattern = if first == "**" { format!("*.{name}") } else { name.clone() };
        Ok(Self(Shape::Names(name, Glob::new(&pattern, Some('.'))?)))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Shape::Any => f.pad("*"),
            Shape::Exact(Host(Form::Ip(IpAddr::V6(ip)))) => write!(f, "[{ip}]"),
            Shape::Exact(host) => host.fmt(f),
            Shape::Names(text, _) => f.pad(text),
        }
    }
}

crate::serde_as_text!(HostPattern);

/// `HOST[:PORT]`, where the host may have wildcards. Without a port it matches every port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub host: HostPattern,
    pub port: Option<u16>,
}

impl Destination {
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.host.matches(host)
    }

    /// With port 443 unless it has one.
    #[must_use]
    pub fn or_https(self) -> Self {
        Self { port: self.port.or(Some(443)), ..self }
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        (self.port.is_none() || self.port == other.port) && self.host.covers(&other.host)
    }
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

crate::serde_as_text!(Destination);
