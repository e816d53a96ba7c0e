//! Starting a worker, with a socket between the two processes beside the worker's standard streams.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::net::sockopt::socket_peercred;
use rustix::process::getppid;
use sandkeep_types::{Error, IoContext, Result, StreamId};
use tokio::process::{Child, Command};

/// The subcommand of `sandkeep` that is a worker. Its argument is the name of the socket.
pub const WORKER_COMMAND: &str = "worker";

/// `sandkeep` is that program, with its streams and variables.
pub async fn spawn_worker(mut sandkeep: Command) -> Result<(Child, tokio::net::UnixStream)> {
    let (name, action) = (format!("sandkeep-{}", StreamId::random()?), || "start a worker");
    let listen = || {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true).and_then(|()| tokio::net::UnixListener::from_std(listener))
    };
    let listener = listen().cannot(action)?;
    let mut worker = sandkeep
        .arg0("sandkeep")
        .args([WORKER_COMMAND, &name])
        .current_dir("/")
        .spawn()
        .cannot(action)?;
    // To wait for the process would close this.
    let stdin = worker.stdin.take();
    let pid = worker.id().map(u32::cast_signed);
    loop {
        let (socket, _) = tokio::select! {
            _ = worker.wait() => return Err(Error::failed("a worker died as it started")),
            accepted = listener.accept() => accepted.cannot(action)?,
        };
        // Anybody on the machine can connect to such a name.
        if socket.peer_cred().is_ok_and(|peer| peer.pid() == pid) {
            worker.stdin = stdin;
            return Ok((worker, socket));
        }
    }
}

/// The worker's side of [`spawn_worker`].
pub fn connect_to_parent(name: &str) -> io::Result<UnixStream> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    match Some(socket_peercred(&socket)?.pid) == getppid() {
        true => Ok(socket),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// As a shell would report it.
pub fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)
}
