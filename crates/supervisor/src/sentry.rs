//! A mask goes with its file when the host replaces that, and in a container nobody can mount
//! another. So the run ends.

use std::os::unix::fs::MetadataExt;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use sandkeep_confine::Outcome;
use sandkeep_confine::keeper::Visit;
use sandkeep_types::{Error, HostPath, IoContext, Result};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;

/// Runs the visit for as long as each of `hidden` is the file that it is now.
pub fn watch_over(visit: Visit, hidden: &[HostPath]) -> Result<Outcome> {
    if hidden.is_empty() {
        return visit.run();
    }
    let (mut bell, stopper) =
        (watch(hidden).cannot(|| "watch the denied paths")?, visit.stopper()?);
    let mut known: Vec<_> = hidden.iter().map(|path| (path.clone(), identity(path))).collect();
    let (tell, mut told) = oneshot::channel();
    let sentry = tokio::spawn(async move {
        while bell.read(&mut [0; 4096]).await.is_ok() {
            for (path, was) in &mut known {
                let before = std::mem::replace(was, identity(path));
                if was.is_some() && *was != before {
                    let _ = tell.send(path.clone());
                    return stopper.stop();
                }
            }
        }
    });
    let outcome = visit.run();
    sentry.abort();
    let Ok(path) = told.try_recv() else { return outcome };
    Err(Error::conflict(format!("ended the run, since the denied {path} was replaced outside"))
        .hint("start it again, which hides the new one"))
}

/// An inode's number can come again, but not with the same time of birth.
fn identity(path: &HostPath) -> Option<(u64, Option<std::time::SystemTime>)> {
    path.symlink_metadata().ok().map(|found| (found.ino(), found.created().ok()))
}

fn watch(paths: &[HostPath]) -> std::io::Result<Receiver> {
    let bell = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    for directory in paths.iter().flat_map(|path| path.ancestors().skip(1)) {
        // One that cannot be read is not the user's to change either.
        let _ = inotify::add_watch(&bell, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO);
    }
    Receiver::from_owned_fd_unchecked(bell)
}
