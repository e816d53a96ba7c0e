//! The suite of every transport, in process and through the socket.

#![cfg(test)]

use sandkeep_bus::Bytes;
use sandkeep_bus::conformance::{Fixture, Remote};
use sandkeep_bus_local::{LocalBus, Server, SocketBus};
use tempfile::TempDir;

struct InProcess {
    bus: LocalBus,
    _directory: TempDir,
}

impl Fixture for InProcess {
    type Bus = LocalBus;

    fn start() -> Option<Self> {
        let directory = tempfile::tempdir().unwrap();
        Some(Self {
            bus: LocalBus::open(&directory.path().join("log")).unwrap(),
            _directory: directory,
        })
    }

    fn connect(&self) -> impl Future<Output = LocalBus> + Send + 'static {
        std::future::ready(self.bus.clone())
    }
}

struct Daemon {
    server: Option<Server>,
    directory: TempDir,
}

impl Fixture for Daemon {
    type Bus = SocketBus;

    fn start() -> Option<Self> {
        let mut daemon = Self { server: None, directory: tempfile::tempdir().unwrap() };
        daemon.resume();
        Some(daemon)
    }

    fn connect(&self) -> impl Future<Output = SocketBus> + Send + 'static {
        let socket = self.directory.path().join("socket");
        async move { SocketBus::connect(&socket, None).await.unwrap() }
    }
}

impl Remote for Daemon {
    async fn stop(&mut self) {
        self.server.take().unwrap().close().await;
    }

    fn resume(&mut self) {
        let directory = self.directory.path();
        let bus = LocalBus::open(&directory.join("log")).unwrap();
        self.server = Some(Server::bind(bus, &directory.join("socket"), Bytes::new()).unwrap());
    }

    fn resume_empty(&mut self) {
        std::fs::remove_file(self.directory.path().join("log")).unwrap();
        self.resume();
    }
}

mod in_process {
    sandkeep_bus::conformance_tests!(super::InProcess);
}

mod socket {
    sandkeep_bus::conformance_tests!(super::Daemon);
    sandkeep_bus::outage_tests!(super::Daemon);
}
