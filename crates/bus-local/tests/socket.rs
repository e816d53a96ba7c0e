//! What only the socket has: its file, the greeting, the count of clients and starting a daemon.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use sandkeep_bus::conformance::append;
use sandkeep_bus::{Bus, Filter, Seq, Subject, is_no_responder};
use sandkeep_bus_local::{LocalBus, Server, SocketBus, Starter};
use sandkeep_testkit::DEADLINE;
use sandkeep_types::{Error, ErrorKind, Result};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

struct Place {
    bus: LocalBus,
    socket: PathBuf,
    directory: TempDir,
}

impl Place {
    fn new(socket: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let bus = LocalBus::open(&directory.path().join("log")).unwrap();
        Self { bus, socket: directory.path().join(socket), directory }
    }

    fn bind(&self, greeting: &'static str) -> Result<Server> {
        Server::bind(self.bus.clone(), &self.socket, greeting.into())
    }

    async fn connect(&self) -> Result<SocketBus> {
        SocketBus::connect(&self.socket, None).await
    }
}

async fn until_clients(server: &Server, expected: usize) {
    let mut clients = server.clients();
    timeout(DEADLINE, clients.wait_for(|count| *count == expected)).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_path_too_long_for_a_socket_address_works() {
    let place = Place::new(&format!("{}/socket", "d".repeat(200)));
    let _server = place.bind("").unwrap();
    assert_eq!(append(&place.connect().await.unwrap(), "evt.a").await, Seq::FIRST);
}

#[tokio::test]
async fn the_directory_is_made_private_and_a_shared_one_is_refused() {
    let place = Place::new("socket");
    let directory = place.directory.path();
    fs::set_permissions(directory, fs::Permissions::from_mode(0o1777)).unwrap();
    assert_eq!(place.bind("").err().unwrap().kind, ErrorKind::Refused);
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).unwrap();
    place.bind("").unwrap();
    assert_eq!(fs::metadata(directory).unwrap().permissions().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn a_dead_servers_socket_is_replaced_and_a_live_one_is_not() {
    let place = Place::new("socket");
    drop(UnixListener::bind(&place.socket).unwrap());
    assert_eq!(place.connect().await.err().unwrap().kind, ErrorKind::Unavailable);
    let server = place.bind("first").unwrap();
    assert_eq!(place.bind("second").err().unwrap().kind, ErrorKind::Conflict);
    assert_eq!(place.connect().await.unwrap().greeting(), "first");
    drop(server);
    assert!(!place.socket.exists());
}

#[tokio::test]
async fn a_client_is_counted_until_its_last_clone_is_gone() {
    let place = Place::new("socket");
    let server = place.bind("").unwrap();
    let (one, other) = (place.connect().await.unwrap(), place.connect().await.unwrap());
    assert_eq!(*server.clients().borrow(), 2);
    let clone = one.clone();
    drop((one, other));
    until_clients(&server, 1).await;
    drop(clone);
    until_clients(&server, 0).await;
}

#[tokio::test]
async fn a_client_stays_with_a_retired_server_until_it_reconnects() {
    let place = Place::new("socket");
    let mut old = place.bind("old").unwrap();
    let bus = place.connect().await.unwrap();
    old.stop_accepting().await;
    let _new = place.bind("new").unwrap();
    append(&bus, "evt.a").await;
    assert_eq!(bus.greeting(), "old");
    bus.reconnect().await.unwrap();
    assert_eq!(bus.greeting(), "new");
    until_clients(&old, 0).await;
}

#[tokio::test]
async fn calls_that_find_no_daemon_start_one_between_them() {
    let place = Arc::new(Place::new("socket"));
    let servers = Arc::new(Mutex::new(Vec::new()));
    let (at, started) = (place.clone(), servers.clone());
    let start: Starter = Arc::new(move || {
        std::future::ready(at.bind("").map(|server| started.lock().push(server))).boxed()
    });
    let bus = SocketBus::connect(&place.socket, Some(start)).await.unwrap();
    let first = servers.lock().pop().unwrap();
    first.close().await;
    assert!(servers.lock().is_empty());
    join_all((0..8).map(|_| append(&bus, "evt.a"))).await;
    assert_eq!(servers.lock().len(), 1);
}

#[tokio::test]
async fn a_call_that_meets_a_closing_daemon_is_made_once_by_the_next() {
    let place = Arc::new(Place::new("socket"));
    let servers = Arc::new(Mutex::new(Vec::new()));
    let (at, started) = (place.clone(), servers.clone());
    let start: Starter = Arc::new(move || {
        std::future::ready(at.bind("").map(|server| started.lock().push(server))).boxed()
    });
    let bus = SocketBus::connect(&place.socket, Some(start)).await.unwrap();
    for round in 0..50 {
        assert_eq!(append(&bus, "evt.a").await, Seq(2 * round + 1));
        let leaving = servers.lock().pop().unwrap();
        let close = async {
            for _ in 0..round % 5 {
                tokio::task::yield_now().await;
            }
            leaving.close().await;
        };
        assert_eq!(tokio::join!(append(&bus, "evt.a"), close).0, Seq(2 * round + 2));
    }
}

#[tokio::test]
async fn a_request_that_a_leaving_service_never_took_has_reached_nobody() {
    let (bus, subject) = (Place::new("socket").bus, Subject::new("rpc.a").unwrap());
    let requests = bus.serve(&Filter::new("rpc.*").unwrap(), "group").await.unwrap();
    let (reply, ()) =
        tokio::join!(biased; bus.request(&subject, "".into(), None), async { drop(requests) });
    assert!(is_no_responder(&reply.unwrap_err()));
}

#[tokio::test]
async fn the_error_of_a_starter_reaches_the_caller() {
    let start: Starter = Arc::new(|| async { Err(Error::failed("no luck")) }.boxed());
    let error = SocketBus::connect(&Place::new("socket").socket, Some(start)).await.err();
    assert_eq!(error, Some(Error::failed("no luck")));
}

#[tokio::test]
async fn a_daemon_of_another_wire_version_is_heard_but_not_called() {
    let place = Place::new("socket");
    let listener = UnixListener::bind(&place.socket).unwrap();
    let greet = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.write_all(b"sandkeep\0\0\0\x63\0\0\0\x05hello").await.unwrap();
        stream
    };
    let (bus, _stream) = tokio::join!(place.connect(), greet);
    let bus = bus.unwrap();
    assert_eq!((bus.greeting(), bus.is_compatible()), ("hello".into(), false));
    let error = bus.log_id().await.unwrap_err();
    assert!(error.kind == ErrorKind::Refused && error.message.contains("version 99"), "{error}");
}

#[tokio::test]
async fn a_bad_frame_ends_only_its_own_connection() {
    let place = Place::new("socket");
    let _server = place.bind("").unwrap();
    let bus = place.connect().await.unwrap();
    for frame in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x03abc"] {
        let mut stream = UnixStream::connect(&place.socket).await.unwrap();
        stream.write_all(frame).await.unwrap();
        timeout(DEADLINE, stream.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    }
    assert_eq!(append(&bus, "evt.a").await, Seq::FIRST);
}

#[tokio::test]
async fn another_programs_socket_is_not_taken_for_a_daemon() {
    let place = Place::new("socket");
    let listener = UnixListener::bind(&place.socket).unwrap();
    let greet = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        stream.write_all(b"SSH-2.0-OpenSSH\r\n").await.unwrap();
        stream
    };
    let error = tokio::join!(place.connect(), greet).0.err().unwrap();
    assert!(error.message.contains("is not a Sandkeep daemon"), "{error}");
}

#[tokio::test]
async fn a_greeting_that_no_client_would_read_is_refused() {
    let place = Place::new("socket");
    let error =
        Server::bind(place.bus.clone(), &place.socket, vec![0; 16 << 20].into()).err().unwrap();
    assert!(error.message.starts_with("a greeting has at most"), "{error}");
    assert!(!place.socket.exists());
}
