//! Where a proxy serves. The runs in one container share its network, and each has its own proxy.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use sandkeep_confine::container_init;

/// Above the ports that the kernel hands out, and none that a server is likely to want.
const FIRST_PORT: u16 = 61080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Native,
    Container {
        slot: u8,
        /// It was trusted with a network, so only programs that heed the variables come to us.
        has_network: bool,
    },
}

impl Site {
    pub(crate) fn slot(self) -> u8 {
        match self {
            Self::Native => 0,
            Self::Container { slot, .. } => slot,
        }
    }

    pub(crate) fn has_network(self) -> bool {
        matches!(self, Self::Container { has_network: true, .. })
    }

    pub fn proxy(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, FIRST_PORT + 2 * u16::from(self.slot()))
    }

    /// An address beside the proxy's, which is the supervisor's to use.
    pub fn spare(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, self.proxy().port() + 1)
    }

    /// The directory inside that has the certificates.
    pub fn feed(self) -> PathBuf {
        match self {
            Self::Native => "/.sandkeep/tls".into(),
            Self::Container { slot, .. } => container_init::slot_directory(slot).join("tls"),
        }
    }
}
