//! Which addresses are public, and ranges of them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use sandkeep_types::{Error, Result};

/// Where a host would be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// What the lookup gave, or the address that the client asked for.
    Resolved(IpAddr),
    /// What `--add-host` says. It may be private, but `allowed_ips` and denied ranges hold.
    Pinned(IpAddr),
    /// An upstream proxy will look it up. No endpoint with `allowed_ips` can be used.
    Unknown,
}

impl Address {
    /// That of a private network, where a company's own servers are.
    pub fn private(self) -> Option<IpAddr> {
        match self {
            Self::Resolved(ip) | Self::Pinned(ip) => {
                (Class::of(ip) == Class::Private).then_some(ip)
            }
            Self::Unknown => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Public,
    /// Any range that holds it opens it.
    Private,
    Loopback,
    /// Link-local, and the addresses elsewhere at which clouds hand out credentials.
    LinkLocal,
    /// Not the address of one machine.
    Unusable,
}

impl Class {
    pub(crate) fn of(ip: IpAddr) -> Self {
        match carried(ip) {
            IpAddr::V4(ip) => match ip.octets() {
                [0 | 224.., ..] => Self::Unusable,
                [127, ..] => Self::Loopback,
                [169, 254, ..] | [100, 100, 100, 200] | [168, 63, 129, 16] | [192, 0, 0, 192] => {
                    Self::LinkLocal
                }
                [10, ..] | [172, 16..=31, ..] | [192, 168, ..] => Self::Private,
                [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18 | 19, ..] => Self::Private,
                _ => Self::Public,
            },
            IpAddr::V6(ip) => match ip.segments() {
                _ if ip.is_loopback() => Self::Loopback,
                [0 | 0xff00.., ..] => Self::Unusable,
                [0xfe80..=0xfebf, ..] | [0xfd00, 0xec2, ..] | [0xfd20, 0xce, ..] => Self::LinkLocal,
                // Teredo hides an IPv4 address.
                [0x2001, 0, ..] => Self::Private,
                [0x2000..=0x3fff, ..] => Self::Public,
                _ => Self::Private,
            },
        }
    }

    pub(crate) fn adjective(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link-local or metadata",
            Self::Unusable => "multicast or reserved",
        }
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to, or else the address itself.
fn carried(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = ip else { return ip };
    match v6.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => ip.to_canonical(),
    }
}

/// `10.0.0.0/8`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpRange(IpNet);

impl IpRange {
    pub fn contains(self, ip: IpAddr) -> bool {
        self.0.contains(&ip.to_canonical()) || self.0.contains(&carried(ip))
    }

    /// Whether it allows `ip`. A wide range such as `0.0.0.0/0` holds loopback and link-local
    /// addresses only by the way, and does not name them.
    pub(crate) fn opens(self, ip: IpAddr) -> bool {
        let class = Class::of(ip);
        let ends = [self.0.network(), self.0.broadcast()];
        self.contains(ip)
            && (matches!(class, Class::Public | Class::Private)
                || ends.into_iter().all(|end| Class::of(end) == class))
    }
}

impl FromStr for IpRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (ip, bits) = text.split_once('/').map_or((text, None), |(ip, bits)| (ip, Some(bits)));
        let range = ip.parse::<IpAddr>().ok().and_then(|ip| match bits {
            Some(bits) => IpNet::new(ip, bits.parse().ok()?).ok(),
            None => Some(ip.into()),
        });
        let range = range.ok_or_else(|| {
            Error::usage(format!("{text:?} is not an address or a range such as 10.0.0.0/8"))
        })?;
        let mapped = match range {
            IpNet::V6(net) => net.addr().to_ipv4_mapped().zip(net.prefix_len().checked_sub(96)),
            IpNet::V4(_) => None,
        };
        let mapped = mapped.and_then(|(ip, bits)| Ipv4Net::new(ip, bits).ok());
        Ok(Self(mapped.map_or(range, IpNet::V4).trunc()))
    }
}

sandkeep_types::serde_as_text!(IpRange);

impl fmt::Display for IpRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
