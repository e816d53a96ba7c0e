//! A guard's mount goes with its file when the host replaces that, as git and editors do. In a
//! container the runs are then paused until runtime has made the mount again.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use sandkeep_client::Client;
use sandkeep_confine::container_init::{ContainerCommand, ControlDir};
use sandkeep_confine::{MountGuard, MountGuardKind, Outcome, is_open_for_writing};
use sandkeep_protocol::container::RenewGuards;
use sandkeep_service::blocking;
use sandkeep_types::{Error, HostPath, IoContext, Result};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::{Mutex, oneshot};

/// An inode's number can come again, but not with the same time of birth.
type Identity = (u64, Option<SystemTime>);

#[derive(Clone)]
pub struct GuardWatcher {
    /// Each with the file that its mount covers.
    guarded: Arc<Mutex<Vec<(HostPath, Identity)>>>,
    client: Client,
    control_dir: ControlDir,
    renewal: RenewGuards,
}

impl GuardWatcher {
    pub fn over(
        guards: &[MountGuard],
        client: &Client,
        control_dir: ControlDir,
        renewal: RenewGuards,
    ) -> Self {
        let guards = guards.iter().filter(|guard| guard.kind != MountGuardKind::Writable);
        let guarded =
            guards.filter_map(|MountGuard { path, .. }| Some((path.clone(), identity(path)?)));
        let guarded = Arc::new(Mutex::new(guarded.collect()));
        Self { guarded, client: client.clone(), control_dir, renewal }
    }

    /// Runs the command for as long as every guarded path can be kept covered.
    pub fn watch_over(
        &self,
        container_command: ContainerCommand,
        questions: sandkeep_confine::Questions,
    ) -> Result<Outcome> {
        let ((tell, mut told), guard_watcher, stopper) =
            (oneshot::channel(), self.clone(), container_command.stopper()?);
        let watching = tokio::spawn(async move {
            if let Err(error) = guard_watcher.keep_covered().await {
                let _ = tell.send(error);
                stopper.stop();
            }
        });
        let outcome = container_command.run(questions);
        watching.abort();
        told.try_recv().map_or(outcome, |error| Err(error.hint("start it again")))
    }

    async fn keep_covered(&self) -> Result<()> {
        let mut guarded = self.guarded.lock().await;
        let is_replaced = |(path, was): &(_, _)| identity(path).is_some_and(|now| now != *was);
        while !guarded.is_empty() {
            // Anew each time, since a directory on the way may be another by now.
            let mut changes = watch(&guarded).cannot(|| "watch the protected paths")?;
            let path = loop {
                if let Some((path, _)) = guarded.iter().find(|one| is_replaced(one)) {
                    break path.clone();
                }
                changes.read(&mut [0; 4096]).await.cannot(|| "watch the protected paths")?;
            };
            self.renew(&mut guarded).await.map_err(|error| {
                error.context(format!("ended the run, since {path} was replaced outside"))
            })?;
        }
        Ok(())
    }

    async fn renew(&self, guarded: &mut [(HostPath, Identity)]) -> Result<()> {
        let control_dir = self.control_dir.clone();
        let _paused = blocking(move || control_dir.hold()).await?;
        let mut replaced = Vec::new();
        for (path, was) in guarded {
            if let Some(now) = identity(path).filter(|now| now != was) {
                *was = now;
                replaced.push(&*path);
            }
        }
        self.client.call(self.renewal.clone()).await?;
        // A mount does nothing about a descriptor that was opened before it.
        let is_exposed = |path: &&HostPath| {
            let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
            let file = File::options().read(true).custom_flags(flags).open(path);
            path.is_symlink() || file.is_ok_and(|file| is_open_for_writing(file.as_fd()))
        };
        match replaced.into_iter().find(is_exposed) {
            Some(path) => {
                Err(Error::conflict(format!("{path} is now a link, or open for writing")))
            }
            None => Ok(()),
        }
    }
}

fn watch(guarded: &[(HostPath, Identity)]) -> std::io::Result<Receiver> {
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    for directory in guarded.iter().flat_map(|(path, _)| path.ancestors().skip(1)) {
        match inotify::add_watch(&changes, directory, WatchFlags::CREATE | WatchFlags::MOVED_TO) {
            // One that cannot be read is not the user's to change either.
            Err(rustix::io::Errno::ACCESS | rustix::io::Errno::NOENT) => {}
            added => drop(added?),
        }
    }
    Receiver::from_owned_fd_unchecked(changes)
}

fn identity(path: &HostPath) -> Option<Identity> {
    path.symlink_metadata().ok().map(|found| (found.ino(), found.created().ok()))
}
