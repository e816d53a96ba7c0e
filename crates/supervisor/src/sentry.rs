//! A guard's mount goes with its file when the host replaces that, and in a container nobody can
//! mount another. So the run ends.

use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use sandkeep_confine::keeper::Visit;
use sandkeep_confine::{Guard, GuardKind, Outcome};
use sandkeep_types::{Error, HostPath, IoContext, Result};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;

/// An inode's number can come again, but not with the same time of birth.
type Identity = (u64, Option<SystemTime>);

#[derive(Clone)]
pub struct Sentry(Vec<(HostPath, Identity)>);

impl Sentry {
    pub fn over(guards: &[Guard]) -> Self {
        let guards = guards.iter().filter(|guard| guard.kind != GuardKind::Writable);
        Self(
            guards.filter_map(|Guard { path, .. }| Some((path.clone(), identity(path)?))).collect(),
        )
    }

    /// Runs the visit for as long as no guarded path has another file.
    pub fn watch_over(&self, visit: Visit) -> Result<Outcome> {
        if self.0.is_empty() {
            return visit.run();
        }
        let (mut bell, stopper) =
            (self.watch().cannot(|| "watch the protected paths")?, visit.stopper()?);
        let ((tell, mut told), sentry) = (oneshot::channel(), self.clone());
        let watching = tokio::spawn(async move {
            while sentry.replaced().is_none() && bell.read(&mut [0; 4096]).await.is_ok() {}
            if let Some(path) = sentry.replaced() {
                let _ = tell.send(path.clone());
                stopper.stop();
            }
        });
        let outcome = visit.run();
        watching.abort();
        let Ok(path) = told.try_recv() else { return outcome };
        Err(Error::conflict(format!(
            "ended the run, since {path} was replaced outside, and so lost its protection"
        ))
        .hint("start it again"))
    }

    fn replaced(&self) -> Option<&HostPath> {
        let is_other = |(path, was): &&(_, _)| identity(path).is_some_and(|now| now != *was);
        self.0.iter().find(is_other).map(|(path, _)| path)
    }

    fn watch(&self) -> std::io::Result<Receiver> {
        let bell = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        for directory in self.0.iter().flat_map(|(path, _)| path.ancestors().skip(1)) {
            match inotify::add_watch(&bell, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO) {
                // One that cannot be read is not the user's to change either.
                Err(rustix::io::Errno::ACCESS) => {}
                added => drop(added?),
            }
        }
        Receiver::from_owned_fd_unchecked(bell)
    }
}

fn identity(path: &HostPath) -> Option<Identity> {
    path.symlink_metadata().ok().map(|found| (found.ino(), found.created().ok()))
}
