//! The one thread of the broker that may mount. Landlock forbids that to the others.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::fs::fstat;
use rustix::io::{Errno, Result};
use rustix::mount::{UnmountFlags, unmount};

use super::entry::Entry;
use super::errno_of;
use crate::inside::mount::{self, READ_ONLY, WRITABLE};
use crate::sys;

/// The kernel takes a namespace down in the background, within some milliseconds.
const TEARDOWN: Duration = Duration::from_secs(2);

pub enum Order {
    Mount {
        source: OwnedFd,
        point: OwnedFd,
    },
    /// Makes a file seem not to exist, though its directory still lists it.
    MountAbsence {
        point: OwnedFd,
    },
    Unmount(Entry),
}

pub struct Mounter(Sender<(Order, Sender<io::Result<()>>)>);

pub fn start() -> io::Result<Mounter> {
    let (orders, queue) = mpsc::channel::<(Order, Sender<_>)>();
    super::spawn(move || queue.iter().for_each(|(order, answer)| drop(answer.send(obey(order)))))?;
    Ok(Mounter(orders))
}

impl Mounter {
    pub fn ask(&self, order: Order) -> Result<()> {
        let (answer, answered) = mpsc::channel();
        self.0.send((order, answer)).map_err(|_| Errno::IO)?;
        answered.recv().map_err(|_| Errno::IO)?.map_err(|error| errno_of(&error))
    }
}

fn obey(order: Order) -> io::Result<()> {
    match order {
        Order::Mount { source, point } => mount::attach(mount::bind(source, WRITABLE)?, point),
        Order::MountAbsence { point } => mount_absence(&point),
        Order::Unmount(Entry { dir, name, .. }) => {
            let path = Path::new(&sys::path_of(&dir)).join(OsStr::from_bytes(&name));
            Ok(unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?)
        }
    }
}

/// A setting in `/proc/sys` whose namespace is gone is the one kind of file for which `stat` and
/// `open` both give `ENOENT`. So this mounts one, from a namespace that ends with its thread.
fn mount_absence(point: &OwnedFd) -> io::Result<()> {
    let mount_setting = || -> io::Result<OwnedFd> {
        sys::unshare(libc::CLONE_NEWIPC)?;
        let setting =
            mount::bind(mount::open_source("/proc/sys/kernel/shmmni".as_ref())?, READ_ONLY)?;
        mount::attach(&setting, point).map(|()| setting)
    };
    let setting = thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, mount_setting)?.join().map_err(|_| Errno::IO)?
    })?;
    let start = Instant::now();
    while fstat(&setting).is_ok() && start.elapsed() < TEARDOWN {
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}
