//! The init process: a container's pid 1. It has one thread, and forks a session for each command.

mod area;
mod limits;
mod mappings;
mod session;
mod user;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, set_dumpable_behavior, wait};
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, Timestamp};

use self::area::{Area, Owner};
use super::freezer::Freezer;
use super::network::{self, SocketServer};
use crate::channel::Channel;
use crate::container_init::{CONTROL_DIR, ControlRequest, InitSettings, Marks, OWN_DIRECTORY};
use crate::process::{Stat, descendants};
use crate::signals::{Blocked, Inbox};
use crate::sys;

struct ContainerInit<'a> {
    init_settings: &'a InitSettings,
    blocked: Blocked,
    boot: RunId,
    control_dir: PathBuf,
    owner: Owner,
    /// The sockets in the control directory that have been connected to.
    answered: HashSet<OsString>,
    areas: Vec<Area>,
    freezer: Freezer,
    holds: Vec<Channel>,
    socket_servers: Vec<SocketServer>,
    sessions: HashSet<Pid>,
}

/// Returns when the container is to stop.
pub fn keep(init_settings: &InitSettings) -> Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(Error::usage("this command is only for a container's first process"));
    }
    // Root inside can then neither trace it nor reach its descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot(|| "hide pid 1's memory")?;
    let blocked = Blocked::all();
    let inbox = Inbox::open().cannot(|| "create a descriptor for signals")?;
    let control_dir = Path::new(OWN_DIRECTORY).join(CONTROL_DIR);
    let watch = || -> std::io::Result<(OwnedFd, fs::Metadata, File)> {
        let lock = File::open(&control_dir)?;
        lock.lock_shared()?;
        let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(&changes, &control_dir, WatchFlags::MOVED_TO)?;
        Ok((changes, control_dir.metadata()?, lock))
    };
    let (changes, found, _sign_of_life) =
        watch().cannot(|| format!("watch {}", control_dir.display()))?;
    let owner = Owner { uid: found.uid(), gid: found.gid() };
    if !init_settings.shed.is_empty() {
        let _ = network::add_second_address();
    }
    let root = HostPath::new("/")?;
    let counted = [&root].into_iter().chain(&init_settings.counted).map(|place| (place, None));
    let places = counted.chain(init_settings.handed_over.iter().map(|place| (place, Some(owner))));
    let areas = places.map(|(place, owner)| Area::open(place, owner, init_settings));
    let workspace = init_settings.handed_over.last().and_then(|place| place.metadata().ok());
    let owner_inside = workspace.map_or(owner, |found| owner.or_owner_of(&found));
    let (boot, areas) = (RunId::random()?, areas.collect::<Result<_>>()?);
    let owner = owner_inside;
    ContainerInit {
        init_settings,
        blocked,
        boot,
        control_dir,
        owner,
        answered: Default::default(),
        areas,
        freezer: Default::default(),
        holds: Default::default(),
        socket_servers: Default::default(),
        sessions: Default::default(),
    }
    .serve(&inbox, &changes)
}

impl ContainerInit<'_> {
    fn serve(mut self, inbox: &Inbox, changes: &OwnedFd) -> Result<()> {
        self.accept_connections()?;
        loop {
            self.socket_servers.retain(|socket_server| socket_server.requests().is_some());
            let others = self.socket_servers.iter().filter_map(SocketServer::requests);
            let fds = [inbox.as_fd(), changes.as_fd()].into_iter().chain(others);
            let fds = fds.chain(self.holds.iter().map(AsFd::as_fd));
            let mut fds: Vec<_> =
                fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut fds, None);
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut ready = ready.into_iter().skip(2);
            for (socket_server, _) in
                self.socket_servers.iter_mut().zip(&mut ready).filter(|(_, ready)| *ready)
            {
                socket_server.answer();
            }
            self.holds.retain(|_| ready.next() != Some(true));
            if self.holds.is_empty() {
                self.freezer.resume()?;
            }
            let mut signals = std::iter::from_fn(|| inbox.next()).take(32);
            if signals.any(|one| one.from_outside && one.signal == Some(Signal::TERM)) {
                return Ok(());
            }
            self.reap()?;
            while rustix::io::read(changes, &mut [0; 4096]).is_ok() {}
            self.accept_connections()?;
        }
    }

    /// A session that was killed or stopped cannot end its run's processes. Our end is theirs too.
    fn reap(&mut self) -> Result<()> {
        let mut options = WaitOptions::NOHANG;
        options.set(WaitOptions::UNTRACED, self.holds.is_empty());
        while let Ok(Some((pid, status))) = wait(options) {
            if self.sessions.remove(&pid) && status.exit_status() != Some(0) {
                return Err(Error::failed("a run's first process was killed or stopped"));
            }
        }
        Ok(())
    }

    fn accept_connections(&mut self) -> Result<()> {
        let entries = fs::read_dir(&self.control_dir).cannot(|| "list the control directory")?;
        let names: HashSet<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        self.answered.retain(|name| names.contains(name));
        for name in names {
            let is_due = |control_request: &ControlRequest| {
                *control_request != ControlRequest::ContainerCommand || self.holds.is_empty()
            };
            let Some(control_request) = ControlRequest::of(&name).filter(is_due) else { continue };
            let path = self.control_dir.join(&name);
            if self.answered.insert(name)
                && let Ok(stream) = UnixStream::connect(path)
            {
                self.serve_request(control_request, stream.into())?;
            }
        }
        Ok(())
    }

    fn serve_request(&mut self, control_request: ControlRequest, channel: Channel) -> Result<()> {
        match control_request {
            ControlRequest::Survey => drop(channel.send(&self.marks(), &[])),
            ControlRequest::Hold => {
                self.freezer.pause()?;
                let _ = channel.send(&self.marks(), &[]);
                self.holds.push(channel);
            }
            ControlRequest::Network => {
                let mut socket_server = SocketServer::new(channel);
                socket_server.open(File::open("/proc").cannot(|| "open /proc")?.into());
                self.socket_servers.push(socket_server);
            }
            ControlRequest::ContainerCommand => {
                let now = Timestamp::now();
                self.areas.iter_mut().for_each(|area| area.since = area.since.or(Some(now)));
                let session =
                    || session::main(&channel, self.init_settings, self.owner, &self.blocked);
                // SAFETY: the init process has one thread.
                let forked = unsafe { sys::fork(0, session) };
                self.sessions.extend(forked);
            }
        }
        Ok(())
    }

    fn marks(&mut self) -> Marks {
        let all = sys::numbered_entries("/proc").into_iter();
        let all: HashMap<_, _> = all.filter_map(|pid| Some((pid, Stat::of(pid).ok()?))).collect();
        let is_ours = |pid: u32| self.sessions.iter().any(|one| one.as_raw_pid() == pid as i32);
        let counts_as_alive =
            |pid: &u32| *pid != 1 && !is_ours(*pid) && all.get(pid).is_some_and(|p| !p.is_dead());
        let (busy, stayed) =
            (all.keys().any(counts_as_alive), descendants(1).iter().any(counts_as_alive));
        let is_idle = !busy && self.sessions.is_empty();
        let mapped = all.keys().copied().filter(counts_as_alive).flat_map(mappings::of);
        for file in mapped.collect::<HashSet<_>>() {
            self.areas.iter_mut().for_each(|area| area.note_mapping(&file));
        }
        let counts = self.areas.iter_mut().filter_map(Area::look).collect();
        if is_idle {
            self.areas.iter_mut().for_each(|area| area.since = None);
        }
        Marks { boot: self.boot, counts, busy, stayed }
    }
}
