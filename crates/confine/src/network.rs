//! The supervisor's way into the sandbox's network, which has only loopback.
//!
//! A socket stays in the namespace where it was made. So pid 1 makes them on request, and the
//! supervisor binds and connects them without ever leaving the host's network.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::channel::Channel;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Socket(SocketKind),
    Processes,
    Address(Ipv4Addr),
}

/// An `errno`. Success carries the descriptor, if one was asked for.
pub(crate) type Answer = Result<(), i32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketKind {
    Tcp,
    Tcp6,
    Udp,
    /// Receives each answer that refuses a TCP connection, over IPv4. It starts with the IP header.
    Refusals,
    /// The same over IPv6. It starts with the TCP header.
    Refusals6,
}

/// Any thread may use it, also while the sandbox is paused. Each call waits for pid 1, which takes
/// microseconds once the sandbox is prepared, and fails once the run has ended.
#[derive(Clone)]
pub struct Network(Arc<Mutex<Channel>>);

impl Network {
    pub(crate) fn new(channel: Channel) -> Self {
        Self(Arc::new(Mutex::new(channel)))
    }

    /// A new non-blocking socket of the sandbox's network. It may be bound to any port.
    pub fn socket(&self, kind: SocketKind) -> io::Result<OwnedFd> {
        self.ask(&Request::Socket(kind))?.ok_or(io::ErrorKind::InvalidData.into())
    }

    /// The sandbox's own `/proc`, which lists its processes and no others.
    pub fn processes(&self) -> io::Result<OwnedFd> {
        self.ask(&Request::Processes)?.ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Makes `address` one of the sandbox's own, so that a socket can stand in for that host.
    pub fn add_address(&self, address: Ipv4Addr) -> io::Result<()> {
        self.ask(&Request::Address(address)).map(drop)
    }

    fn ask(&self, request: &Request) -> io::Result<Option<OwnedFd>> {
        let channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        channel.send(request, &[])?;
        let (answer, mut fds) = channel.receive::<Answer>()?;
        answer.map(|()| fds.pop()).map_err(io::Error::from_raw_os_error)
    }
}
