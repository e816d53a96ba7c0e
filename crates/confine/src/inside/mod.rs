//! The sandbox's pid 1: builds the sandbox, starts the command, and looks after it.
//!
//! It keeps its capabilities in the user namespace and stays outside Landlock, because it has to
//! mount again when the host replaces a guarded file. That also puts it out of the command's reach.

mod broker;
mod command;
pub(crate) mod container;
mod followed;
mod freezer;
mod guards;
mod job;
pub(crate) mod landlock;
mod limits;

pub(crate) mod mount;
mod network;
mod overlay;
mod place;
mod pseudo;
mod root;
pub(crate) mod seccomp;
mod streams;

use std::collections::VecDeque;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, Signal, WaitOptions, getrlimit, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit, setsid, wait,
};
use sandkeep_types::{Error, IoContext, Result};

use self::broker::{Broker, Records};
use self::command::Command;
use self::freezer::Freezer;
use self::guards::Guards;
use self::job::Job;
use self::landlock::{FIRST_USABLE_ABI, Rules, Subject};
use self::limits::Watchdog;
use self::network::SocketServer;
use self::root::Root;
use self::streams::Streams;
use crate::channel::{Channel, Order, Report};
use crate::pause::{PAUSE, RESUME, RUNNING_NAME};
use crate::process::descendants;
use crate::signals::{Blocked, Inbox};
use crate::userns::{self, IdMaps};
use crate::{End, Outcome, signals, sys};

pub(crate) fn main(
    [channel, network]: [Channel; 2],
    maps: &IdMaps,
    abi: u32,
    blocked: &Blocked,
) -> i32 {
    // The supervisor's descriptors, its terminal among them, stay outside.
    sys::close_all_but(0, [channel.as_fd(), network.as_fd()]);
    // The guards outlive the report, because closing their watches takes milliseconds.
    let mut live = None;
    // Runtime takes the closing of the broker's socket to mean that the journal is complete.
    let mut broker = None;
    let ended = enter(maps).and_then(|()| {
        let mut init = Init::new(&channel, SocketServer::new(network))?;
        let end = init.run(abi, blocked, &mut live);
        broker = init.broker;
        end
    });
    signal_all(Signal::KILL);
    while !matches!(wait(WaitOptions::empty()), Err(Errno::CHILD)) {}
    let mut refused_beside = Vec::new();
    if let Some((broker, socket)) = broker {
        broker.finish();
        refused_beside = broker.beside.refused();
        drop(socket);
    }
    let refused_rewrites = live.as_mut().map(Guards::refused_rewrites).unwrap_or_default();
    let report = match ended {
        Ok(end) => Report::Finished(Outcome { end, refused_rewrites, refused_beside }),
        Err(error) => Report::Failed(error),
    };
    i32::from(channel.send(&report, &[]).is_err())
}

/// All that needs no plan, done while the supervisor is busy with other things.
fn enter(maps: &IdMaps) -> Result<()> {
    // If the supervisor is dead already, the closed channel says so.
    set_parent_process_death_signal(Some(Signal::KILL)).cannot(|| "tie the run to its starter")?;
    // Leave the user's terminal and its signals behind.
    setsid().cannot(|| "start a session")?;
    // With the low numbers taken, no descriptor of ours is overwritten by the command's streams.
    for _ in 0..3 {
        std::mem::forget(fs::File::open("/dev/null").cannot(|| "open /dev/null")?);
    }
    signals::set_default(Signal::CHILD);
    maps.write().map_err(userns::refusal)?;
    // Our memory is a copy of the supervisor's, with the host's environment. This comes after the
    // maps, since it also takes our own /proc files away from an ordinary user.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot(|| "hide pid 1's memory")?;
    rustix::thread::set_name(RUNNING_NAME).cannot(|| "name pid 1")?;
    sys::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | libc::CLONE_NEWNET)
        .map_err(userns::refusal)?;
    network::raise_loopback().map_err(userns::refusal)
}

/// Signals every other process in the sandbox at one stroke, so that none escapes by forking. A
/// session in a container has only its descendants, and must repeat a kill.
fn signal_all(signal: Signal) {
    // Anywhere but in pid 1 of our own namespace, this would reach the user's other processes.
    if rustix::process::getpid().is_init() {
        // SAFETY: takes no pointer.
        unsafe { libc::kill(-1, signal.as_raw()) };
    } else {
        freezer::signal_each(&descendants(std::process::id()), signal);
    }
}

struct Init<'a> {
    channel: &'a Channel,
    inbox: Inbox,
    freezer: Freezer,
    broker: Option<(&'static Broker, UnixListener)>,
    socket_server: SocketServer,
    /// Orders that would set the command going, kept until a pause is over.
    held: VecDeque<Order>,
}

/// What woke pid 1.
#[derive(Default)]
struct Wake {
    order: Option<(Order, Vec<OwnedFd>)>,
    children_changed: bool,
    resized: bool,
    guards_changed: bool,
    followed_changed: bool,
}

impl<'a> Init<'a> {
    fn new(channel: &'a Channel, socket_server: SocketServer) -> Result<Self> {
        let inbox = Inbox::open().cannot(|| "create a descriptor for signals")?;
        Ok(Self {
            channel,
            inbox,
            freezer: Freezer::default(),
            broker: None,
            socket_server,
            held: VecDeque::new(),
        })
    }

    fn run(&mut self, abi: u32, blocked: &Blocked, live: &mut Option<Guards>) -> Result<End> {
        // Each mount and pinned directory holds a descriptor.
        let open_files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
        let mut root = Root::new()?;
        self.socket_server
            .open(root.open("proc", OFlags::RDONLY).cannot(|| "open the sandbox's /proc")?);

        let (Order::Prepare { plan, is_terminal, recording }, fds) = self.next_order()? else {
            return Err(out_of_turn());
        };
        let mut fds = fds.into_iter();
        let mut streams = Streams::new(is_terminal, &mut fds, &root)?;
        let open = |recording| {
            let sockets = fds.next().zip(fds.next()).ok_or_else(out_of_turn)?;
            Records::open(recording, sockets.into(), &mut root.hidden_tmpfs)
        };
        let records = recording.map(open).transpose()?;
        let cgroup = fds.next();
        root.build(&plan)?;
        let guards = live.insert(Guards::default());
        guards.place(&plan.guards, &mut root)?;
        root.enter()?;
        let (Order::Guard { guards: more, protection }, _) = self.next_order()? else {
            return Err(out_of_turn());
        };
        guards.place(&more, &mut root)?;
        let rules_for = |subject| Rules::new(abi, &root, &streams, subject);
        let subject = if records.is_some() { Subject::BrokeredCommand } else { Subject::Command };
        let rules = (abi >= FIRST_USABLE_ABI).then(|| rules_for(subject)).transpose()?;
        let mut brokered = None;
        if let Some(records) = &records {
            let broker = Broker::new(records, *protection)?;
            brokered = Some((broker, rules_for(Subject::Broker(records.directory.as_fd()))?));
        }
        self.broker =
            brokered.as_ref().zip(records).map(|((broker, _), records)| (*broker, records.socket));
        let watchdog = Watchdog::new(plan.limits, cgroup, &root)?;
        self.freezer.use_cgroup(watchdog.cgroup())?;
        for (target, directory) in root.feeds() {
            let directory = fs::File::open(sys::path_of(directory))
                .cannot(|| format!("open the directory at {target}"))?;
            self.report(&Report::Feed(target.clone()), &[directory.as_fd()])?;
        }
        let master = streams.take_master();
        let notes = std::mem::take(&mut root.notes);
        self.report(&Report::Ready { notes }, master.as_ref().map(AsFd::as_fd).as_slice())?;
        drop(master);

        // The command's process confines itself while the supervisor opens the proxy.
        let forked = command::gate().and_then(|(gate, opener)| {
            let command = Command {
                plan: &plan,
                rules,
                watchdog: &watchdog,
                blocked,
                open_files,
                gate,
                broker: None,
            };
            let job = match brokered {
                Some((broker, rules)) => command.start_brokered(streams, broker, rules),
                None => command.start(streams),
            };
            Ok((job?, opener))
        });
        let (Order::Start { foreground }, _) = self.next_order()? else {
            return Err(out_of_turn());
        };
        // Only now does the supervisor listen for a failure.
        let (mut job, opener) = forked?;
        // The host may have replaced something since.
        guards.refresh(&mut root.hidden_tmpfs)?;
        job.limit(plan.limits.timeout);
        opener.open(foreground);
        self.tend(&mut job, guards, &mut root, watchdog)
    }

    fn tend(
        &mut self,
        job: &mut Job,
        guards: &mut Guards,
        root: &mut Root,
        mut watchdog: Watchdog,
    ) -> Result<End> {
        // At once, since the process may have died before its start.
        let mut deadline = Some(Instant::now());
        loop {
            let wake = self.wait([guards.events(), root.followed.events()], deadline)?;
            if wake.followed_changed {
                root.followed.refresh();
            }
            if wake.guards_changed {
                guards.refresh(&mut root.hidden_tmpfs)?;
            }
            // Before the dead are reaped, so that a command which gave up at the limit is counted.
            if let Some(end) = watchdog.check(wake.children_changed) {
                return Ok(end);
            }
            if let Some((order, _)) = wake.order {
                job.obey(&order);
            }
            if wake.resized {
                job.resized();
            }
            job.keep_time();
            match job.reap(self.freezer.is_paused()) {
                Some(job::Change::Ended(end)) => return end,
                Some(job::Change::Stopped(signal)) => self.report(&Report::Stopped(signal), &[])?,
                None => {}
            }
            deadline = job.deadline().into_iter().chain(watchdog.deadline()).min();
        }
    }

    fn report(&self, report: &Report, fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.channel.send(report, fds).cannot(|| "reach the supervisor")
    }

    fn next_order(&mut self) -> Result<(Order, Vec<OwnedFd>)> {
        loop {
            if let Some(order) = self.wait([None; 2], None)?.order {
                return Ok(order);
            }
        }
    }

    /// Serves requests to pause and resume, in whatever phase they come.
    fn wait(
        &mut self,
        [guards, followed]: [Option<BorrowedFd<'_>>; 2],
        deadline: Option<Instant>,
    ) -> Result<Wake> {
        let mut wake = Wake::default();
        if !self.freezer.is_paused()
            && let Some(order) = self.held.pop_front()
        {
            return Ok(Wake { order: Some((order, Vec::new())), ..wake });
        }
        let sources = [
            Some(self.inbox.as_fd()),
            Some(self.channel.as_fd()),
            guards,
            followed,
            self.broker.as_ref().map(|(_, socket)| socket.as_fd()),
            self.socket_server.requests(),
        ];
        let [_, orders, guards, followed, for_broker, requests] =
            sys::poll(sources.map(|fd| fd.map(|fd| (fd, PollFlags::IN))), deadline)?;
        (wake.guards_changed, wake.followed_changed) = (!guards.is_empty(), !followed.is_empty());
        if let Some((broker, socket)) = self.broker.as_ref().filter(|_| !for_broker.is_empty()) {
            broker.accept(socket);
        }
        if !requests.is_empty() {
            self.socket_server.answer();
        }
        // Bounded, so that a flood of signals cannot keep us from the guards and the limits.
        for received in std::iter::from_fn(|| self.inbox.next()).take(32) {
            match received.signal {
                Some(PAUSE) if received.from_outside => self.freezer.pause()?,
                Some(RESUME) if received.from_outside => self.freezer.resume()?,
                Some(Signal::CHILD) => wake.children_changed = true,
                Some(Signal::WINCH) => wake.resized = true,
                _ => {}
            }
        }
        if !orders.is_empty() {
            let (order, fds) = self.channel.receive().cannot(|| "hear from the supervisor")?;
            let starts = matches!(order, Order::Start { .. } | Order::Continue { .. });
            if starts && self.freezer.is_paused()
                || matches!(self.held.front(), Some(Order::Start { .. }))
            {
                self.held.push_back(order);
            } else {
                wake.order = Some((order, fds));
            }
        }
        Ok(wake)
    }
}

fn out_of_turn() -> Error {
    Error::failed("the supervisor gave an order out of turn")
}
