//! The host's side of the *init process*, which is Sandkeep's own program as a container's pid 1.
//!
//! The init process starts each command, makes sockets in the container's network, stops its processes,
//! and says what has changed. It listens to nothing: the host leaves a socket in a directory that is
//! read-only inside, the *control directory*, and the init process connects to it.

pub use crate::container_command::{ContainerCommand, Stopper};
pub use crate::inside::container::keep;
pub use crate::program::Program;
pub use sandkeep_execution::Marks;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net::sockopt::socket_peercred;
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::{Network, sys};

/// Sandkeep's own directory inside, which is read-only.
pub const OWN_DIRECTORY: &str = "/.sandkeep";
/// Its name on the host, in the sandbox's private directory.
pub const OWN_ON_HOST: &str = "container";
/// The private home, where agents keep their state so that undo does not take it from under them.
pub const HOME: &str = "/.sandkeep/home";
/// A tmpfs, for the same reason.
pub const TEMPORARY: &str = "/.sandkeep/tmp";
pub const HOSTNAME: &str = "sandkeep";
/// As many runs can be live in one container.
pub const MAX_SLOTS: u8 = 64;
/// The hidden command of `sandkeep` that takes a [`InitSettings`] as JSON.
pub const COMMAND: &str = "keep-container";
/// Within Sandkeep's own directory.
pub const CONTROL_DIR: &str = "door";
/// The init process first walks the root filesystem and the workspace.
const PATIENCE: Duration = Duration::from_secs(300);
const STARTING: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// Where the run in this slot has its own files.
pub fn slot_directory(slot: u8) -> PathBuf {
    format!("{OWN_DIRECTORY}/runs/{slot}").into()
}

/// What the init process is told at its start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InitSettings {
    /// Volumes, whose changes are counted as those of `/` are.
    pub counted: Vec<HostPath>,
    /// What is written beneath these is given to the control directory's owner; if that is root, to each one's own.
    /// The last is the workspace.
    pub handed_over: Vec<HostPath>,
    /// Other mounts, which no walk enters.
    pub foreign: Vec<HostPath>,
    /// What has changed since then is handed over at the start, for a container that is gone.
    pub since: Option<Timestamp>,
    /// The numbers of the capabilities that no command gets.
    pub shed: Vec<u8>,
}

/// Commands to run side by side in the container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub commands: Vec<Vec<OsString>>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: HostPath,
    /// `NAME`, `UID` or either with `:GROUP`.
    pub user: Option<String>,
    /// First give that user the ids of the control directory's owner.
    pub adopt_ids: bool,
    pub timeout: Option<Duration>,
    pub stay: Stay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stay {
    /// It has the caller's streams and terminal, and all that it starts ends with it.
    Run,
    /// It writes to the caller's stderr, and what it starts may stay.
    Prelude,
    /// It has no streams and is not waited for.
    Daemon,
}

/// The first letter of a socket's name.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum ControlRequest {
    Survey = b's',
    Hold = b'h',
    Network = b'n',
    ContainerCommand = b'v',
}

#[derive(Clone)]
pub struct ControlDir {
    /// On the host.
    pub directory: PathBuf,
    /// Its pid, as the engine has it. Whoever else connects is turned away.
    pub container_init: u32,
}

/// Every process in the container is stopped until this is dropped, or its owner dies.
pub struct Hold(#[expect(dead_code, reason = "held for its closing")] Channel);

impl ControlRequest {
    pub fn of(name: &OsStr) -> Option<Self> {
        let all = [Self::Survey, Self::Hold, Self::Network, Self::ContainerCommand];
        all.into_iter()
            .find(|control_request| name.as_bytes().first() == Some(&(*control_request as u8)))
    }
}

impl ControlDir {
    /// First hands over what was written.
    pub fn survey(&self) -> Result<Marks> {
        marks(&self.connect(ControlRequest::Survey)?)
    }

    pub fn hold(&self) -> Result<(Hold, Marks)> {
        let channel = self.connect(ControlRequest::Hold)?;
        marks(&channel).map(|marks| (Hold(channel), marks))
    }

    pub fn network(&self) -> Result<Network> {
        self.connect(ControlRequest::Network).map(Network::new)
    }

    /// The commands do not start yet.
    pub fn prepare(&self, entry: Entry) -> Result<ContainerCommand> {
        ContainerCommand::prepare(self.connect(ControlRequest::ContainerCommand)?, entry)
    }

    fn connect(&self, control_request: ControlRequest) -> Result<Channel> {
        let action = || "call the container's first process";
        let directory = File::open(&self.directory).cannot(action)?;
        let name = format!("{}{}", control_request as u8 as char, RunId::random()?);
        // A socket's path is short, and it must not be seen before it listens.
        let [early, path] =
            [".", ""].map(|dot| format!("{}/{dot}{name}", sys::path_of(&directory)));
        let listener = UnixListener::bind(&early).cannot(action)?;
        fs::rename(&early, &path).cannot(action)?;
        let answered = self.wait(&listener, &directory);
        let _ = fs::remove_file(path);
        answered
    }

    /// The init process holds a lock on the control directory for as long as it lives.
    fn wait(&self, listener: &UnixListener, directory: &File) -> Result<Channel> {
        let [start, mut last_alive] = [Instant::now(); 2];
        while start.elapsed() < PATIENCE && last_alive.elapsed() < STARTING {
            let interest = Some((listener.as_fd(), PollFlags::IN));
            if sys::poll([interest], Some(Instant::now() + LOOK_AGAIN))? != [PollFlags::empty()]
                && let Ok((stream, _)) = listener.accept()
                && socket_peercred(&stream)
                    .is_ok_and(|peer| self.is_container_init(peer.pid.as_raw_pid()))
            {
                return Ok(stream.into());
            }
            if directory.try_lock().map(|()| directory.unlock()).is_err() {
                last_alive = Instant::now();
            }
        }
        Err(gone())
    }

    /// The engine may count pids in a namespace of its own, and `/proc` may hide root's processes.
    fn is_container_init(&self, pid: i32) -> bool {
        match fs::read_to_string(format!("/proc/{pid}/status")) {
            Ok(status) => {
                status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
            }
            Err(_) => pid.cast_unsigned() == self.container_init,
        }
    }
}

fn gone() -> Error {
    Error::failed("the container's first process does not answer")
        .hint("run the command again; the engine must be on this machine, and must not remap users")
}

fn marks(channel: &Channel) -> Result<Marks> {
    channel.receive().map(|(marks, _)| marks).map_err(|_| gone())
}
