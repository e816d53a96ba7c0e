//! Looks names up and connects, directly or through the caller's own proxy.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::upgrade::Upgraded;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use sandkeep_policy::{Address, Host};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Pin;
use crate::gate::Target;
use crate::refusal::Refusal;

/// For an address that is not the last to try. IPv6 often fails by silence.
const PATIENCE: Duration = Duration::from_secs(4);
const LAST_PATIENCE: Duration = Duration::from_secs(30);
pub const LOOPBACK: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// A connection, and what was read from it too soon.
pub struct Wire {
    pub stream: TcpStream,
    pub early: Bytes,
}

impl Wire {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, early: Bytes::new() }
    }

    pub fn after_connect(upgraded: Upgraded) -> io::Result<Self> {
        let parts =
            upgraded.downcast::<TokioIo<TcpStream>>().or(Err(io::ErrorKind::Unsupported))?;
        Ok(Self { stream: parts.io.into_inner(), early: parts.read_buf })
    }
}

/// An upstream proxy.
#[derive(Clone)]
pub struct Via {
    host: String,
    port: u16,
    pub login: Option<HeaderValue>,
}

pub struct Dialer {
    pins: HashMap<Host, Vec<Address>>,
    proxies: Matcher,
}

impl Dialer {
    /// `var` gives a variable of the caller.
    pub fn new(pins: &[Pin], var: impl Fn(&str) -> Option<String>) -> Self {
        let mut pinned: HashMap<_, Vec<_>> = HashMap::new();
        for Pin { host, ip } in pins {
            pinned.entry(host.clone()).or_default().push(Address::Pinned(*ip));
        }
        let either =
            |name: &str| var(name).or_else(|| var(&name.to_uppercase())).unwrap_or_default();
        let proxies = Matcher::builder()
            .all(either("all_proxy"))
            .http(either("http_proxy"))
            .https(either("https_proxy"))
            .no(either("no_proxy"));
        Self { pins: pinned, proxies: proxies.build() }
    }

    /// The upstream proxy for `host`. A tunnel goes the way of HTTPS.
    pub fn via(&self, host: &Host, is_plain_http: bool) -> Result<Option<Via>, Refusal> {
        let is_here = host.is_local() || host.ip().is_some_and(|ip| ip.is_loopback());
        if is_here || self.pins.contains_key(host) {
            return Ok(None);
        }
        let scheme = if is_plain_http { "http" } else { "https" };
        let url =
            format!("{scheme}://{}/", host.authority(1)).parse().map_err(Refusal::malformed)?;
        let Some(proxy) = self.proxies.intercept(&url) else { return Ok(None) };
        match (proxy.uri().scheme_str(), proxy.uri().host()) {
            (Some("http"), Some(name)) => Ok(Some(Via {
                host: name.trim_matches(['[', ']']).to_owned(),
                port: proxy.uri().port_u16().unwrap_or(80),
                login: proxy.basic_auth().cloned(),
            })),
            _ => Err(Refusal::Failed(format!(
                "the upstream proxy for {host} is not an http:// one; set {}_PROXY to one that is, \
                 or name the host in NO_PROXY",
                scheme.to_uppercase()
            ))),
        }
    }

    /// Never empty. `is_delegated`: an upstream proxy may look the name up.
    pub async fn addresses(
        &self,
        host: &Host,
        is_delegated: bool,
    ) -> Result<Vec<Address>, Refusal> {
        if let Some(pinned) = self.pins.get(host) {
            return Ok(pinned.clone());
        }
        let mut ips = match host.ip() {
            _ if host.is_local() => LOOPBACK.to_vec(),
            Some(ip) => vec![ip],
            None if is_delegated => return Ok(vec![Address::Unknown]),
            None => {
                let found = tokio::net::lookup_host((host.to_string(), 0)).await;
                let found =
                    found.map_err(|cause| Refusal::failed(format!("look up {host}"), &cause));
                found?.map(|address| address.ip()).collect()
            }
        };
        // A machine with a broken IPv6 route is commoner than one without IPv4, which fails at once.
        ips.sort_by_key(IpAddr::is_ipv6);
        if ips.is_empty() {
            return Err(Refusal::Failed(format!("{host} has no address")));
        }
        Ok(ips.into_iter().map(Address::Resolved).collect())
    }
}

pub fn ip_of(address: &Address) -> Option<IpAddr> {
    match address {
        Address::Resolved(ip) | Address::Pinned(ip) => Some(*ip),
        Address::Unknown => None,
    }
}

/// A stream of bytes to the target itself.
pub async fn connect(target: &Target) -> io::Result<Wire> {
    let mut ips = target.addresses.iter().filter_map(ip_of);
    let Some(via) = &target.via else {
        return first_to_answer(ips.map(|ip| (ip, target.port).into()).collect())
            .await
            .map(Wire::new);
    };
    let checked = ips.next().map_or_else(|| target.host.clone(), Host::from);
    timeout(LAST_PATIENCE, via.tunnel(checked.authority(target.port))).await?
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut first_error = None;
    for (index, address) in addresses.iter().enumerate() {
        let patience = if index + 1 == addresses.len() { LAST_PATIENCE } else { PATIENCE };
        match timeout(patience, TcpStream::connect(address))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}

impl Via {
    pub async fn connect(&self) -> io::Result<TcpStream> {
        let connect = async {
            first_to_answer(tokio::net::lookup_host((&*self.host, self.port)).await?.collect())
                .await
        };
        connect.await.map_err(|cause| self.failure(format!("cannot be reached: {cause}")))
    }

    async fn tunnel(&self, authority: String) -> io::Result<Wire> {
        let mut request = hyper::Request::connect(&authority).header(HOST, &authority);
        if let Some(login) = &self.login {
            request = request.header(PROXY_AUTHORIZATION, login);
        }
        let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
        let broken = |cause: hyper::Error| self.failure(format!("failed: {cause}"));
        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, link) =
            hyper::client::conn::http1::handshake(stream).await.map_err(broken)?;
        let exchange = async move {
            let response = sender.send_request(request).await.map_err(broken)?;
            if !response.status().is_success() {
                return Err(self.failure(format!("answered {}", response.status())));
            }
            Wire::after_connect(hyper::upgrade::on(response).await.map_err(broken)?)
        };
        let drive = async {
            let _ = link.with_upgrades().await;
            std::future::pending().await
        };
        tokio::select! { wire = exchange => wire, never = drive => never }
    }

    fn failure(&self, what: String) -> io::Error {
        io::Error::other(format!("the upstream proxy {}:{} {what}", self.host, self.port))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_proxy_is_used_but_for_what_is_pinned_local_or_excepted() {
        let var = |name: &str| match name {
            "HTTPS_PROXY" => Some("http://u:p@corp.test:3128".to_owned()),
            "http_proxy" => Some("socks5://corp.test".to_owned()),
            "NO_PROXY" => Some(".inner.test,10.0.0.0/8".to_owned()),
            _ => None,
        };
        let dialer = Dialer::new(&["pinned.test=10.1.1.1".parse().unwrap()], var);
        let via = |host: &str, is_plain| dialer.via(&host.parse().unwrap(), is_plain);
        assert!(
            via("a.test", false)
                .unwrap()
                .is_some_and(|via| via.port == 3128 && via.login.is_some())
        );
        for direct in ["pinned.test", "localhost", "127.0.0.9", "a.inner.test", "10.2.3.4"] {
            assert!(via(direct, false).unwrap().is_none(), "{direct}");
        }
        assert!(via("a.test", true).is_err());
    }
}
