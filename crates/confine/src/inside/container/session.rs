//! One command: the process that stands to a command in a container as pid 1 does to a native one.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, chdir, getpid, set_child_subreaper, setsid, wait};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
};
use sandkeep_types::{IoContext, Result};

use super::area::Owner;
use super::user::User;
use crate::channel::{Channel, Order, Report};
use crate::container_init::{Entry, InitSettings, Stay};
use crate::inside::job::{Change, Job};
use crate::inside::streams::Streams;
use crate::inside::{command, out_of_turn, signal_all};
use crate::signals::{Blocked, Inbox};
use crate::{End, Outcome, sys};

pub fn main(
    channel: &Channel,
    init_settings: &InitSettings,
    owner: Owner,
    blocked: &Blocked,
) -> i32 {
    sys::close_all_but(3, [channel.as_fd()]);
    let Ok((Order::Enter { entry, streams }, _)) = channel.receive() else { return 0 };
    let serve = || {
        shed(&init_settings.shed).cannot(|| "give up capabilities")?;
        setsid().cannot(|| "start a session")?;
        if entry.stay == Stay::Run {
            set_child_subreaper(Some(getpid())).cannot(|| "keep the run's processes together")?;
        }
        let mut user = User::find(entry.user.as_deref())?;
        if entry.adopt_ids {
            user.adopt(owner, init_settings)?;
        }
        let (streams, ends) = Streams::made(streams, user.uid).cannot(|| "create the streams")?;
        let fds: Vec<_> = ends.iter().map(OwnedFd::as_fd).collect();
        channel
            .send(&Report::Ready { notes: Vec::new() }, &fds)
            .cannot(|| "reach the supervisor")?;
        drop(ends);
        let Ok((Order::Start { foreground }, _)) = channel.receive() else {
            return Err(out_of_turn());
        };
        let inbox = Inbox::open().cannot(|| "create a descriptor for signals")?;
        let breaches = super::limits::Breaches::so_far();
        let mut job = Job::start(streams, |streams, mut reporter| {
            let failure = enter(&entry, &user, streams, foreground, &reporter).map(|()| {
                blocked.restore();
                exec(&entry, &user)
            });
            let _ = reporter.write_all(&rmp_serde::to_vec(&failure).unwrap_or_default());
            125
        })?;
        job.limit(entry.timeout);
        tend(job, channel, &inbox).map(|end| breaches.explain(end))
    };
    let ended = serve();
    if entry.stay == Stay::Run || ended.is_err() {
        // The orphans of those that are killed come to us, so none is left when no child is.
        while !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
            signal_all(Signal::KILL);
            let _ = wait(WaitOptions::empty());
            while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        }
    }
    let outcome = |end| Outcome { refused_beside: Vec::new(), end, refused_rewrites: Vec::new() };
    let _ = channel.send(&ended.map(outcome).map_or_else(Report::Failed, Report::Finished), &[]);
    0
}

fn shed(numbers: &[u8]) -> rustix::io::Result<()> {
    let mut sets = capabilities(None)?;
    for number in numbers {
        let capability = CapabilitySet::from_bits_retain(1 << number);
        remove_capability_from_bounding_set(capability)?;
        sets.permitted.remove(capability);
    }
    (sets.effective, sets.inheritable) = (sets.permitted, CapabilitySet::empty());
    set_capabilities(None, sets)
}

fn tend(mut job: Job, channel: &Channel, inbox: &Inbox) -> Result<End> {
    loop {
        let interests = [inbox.as_fd(), channel.as_fd()].map(|fd| Some((fd, PollFlags::IN)));
        let [_, orders] = sys::poll(interests, job.deadline())?;
        for received in std::iter::from_fn(|| inbox.next()).take(32) {
            if received.signal == Some(Signal::WINCH) {
                job.resized();
            }
        }
        if !orders.is_empty() {
            job.obey(&channel.receive().cannot(|| "hear from the supervisor")?.0);
        }
        job.keep_time();
        match job.reap(false) {
            Some(Change::Ended(end)) => return end,
            Some(Change::Stopped(signal)) => drop(channel.send(&Report::Stopped(signal), &[])),
            None => {}
        }
    }
}

fn enter(
    entry: &Entry,
    user: &User,
    streams: &Streams,
    foreground: bool,
    reporter: &File,
) -> Result<()> {
    command::take_streams(streams, foreground)?;
    user.take_over()?;
    sys::close_all_but(3, [reporter.as_fd()]);
    chdir(&*entry.cwd).cannot(|| format!("enter {} in the container", entry.cwd))
}

/// Returns only if a command did not start.
fn exec(entry: &Entry, user: &User) -> End {
    let own = [("HOME", Some(&user.home)), ("USER", user.name.as_ref())].into_iter();
    let own = own.filter_map(|(name, value)| Some((name.into(), value?.into())));
    let env: Vec<_> = own.chain(entry.env.iter().cloned()).collect();
    if let ([only], false) = (&*entry.commands, entry.stay == Stay::Daemon) {
        return command::exec(only, &env);
    }
    let mut children = Vec::new();
    for argv in &entry.commands {
        match command::of(argv, &env).spawn() {
            Ok(child) => children.push(child),
            Err(cause) => return command::not_started(argv, cause),
        }
    }
    children.retain(|_| entry.stay != Stay::Daemon);
    let ends = children.iter_mut().filter_map(|child| child.wait().ok());
    let codes = ends.map(|end| end.code().or(end.signal().map(|signal| 128 + signal)).unwrap_or(1));
    End::Exited(codes.fold(0, |first, code| if first == 0 { code as u8 } else { first }))
}
