//! The values of `--add-host` and `--publish`.

use std::net::IpAddr;
use std::str::FromStr;

use sandkeep_policy::{Host, parse_port};
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};

/// `NAME=IP`: where the proxy finds a name. It allows nothing by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    pub host: Host,
    pub ip: IpAddr,
}

impl FromStr for Pin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = || {
            Error::usage(format!("{text:?} is not NAME=IP")).hint("for example db.test=10.0.0.7")
        };
        let (name, ip) = text.split_once('=').ok_or_else(bad)?;
        let host: Host = name.parse()?;
        if host.name().is_none() || host.is_local() {
            return Err(Error::usage(format!("{host} cannot be given another address")));
        }
        Ok(Self { host, ip: ip.trim_matches(['[', ']']).parse().map_err(|_| bad())? })
    }
}

/// `[HOSTPORT:]PORT`: a port of the sandbox, offered on the host's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// `None` takes a free port. The text `PORT` alone means the same port on both sides.
    pub host_port: Option<u16>,
    pub port: u16,
}

impl FromStr for Publish {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (outside, inside) = text.split_once(':').unwrap_or((text, text));
        Ok(Self { host_port: Some(parse_port(outside)?), port: parse_port(inside)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_read_or_refused() {
        assert_eq!("DB.test=[::1]".parse::<Pin>().unwrap().host.to_string(), "db.test");
        for bad in ["db.test", "db.test=name", "=10.0.0.1", "10.0.0.1=10.0.0.2", "localhost=::1"] {
            assert!(bad.parse::<Pin>().is_err(), "{bad}");
        }
        assert_eq!("81:80".parse(), Ok(Publish { host_port: Some(81), port: 80 }));
        assert_eq!("80".parse(), Ok(Publish { host_port: Some(80), port: 80 }));
        for bad in ["", "0", "1:2:3", "65536"] {
            assert!(bad.parse::<Publish>().is_err(), "{bad}");
        }
    }
}
