//! Writing new entries under their temporary names.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, fstat, fsync, futimens,
    linkat, mkdirat, mknodat, openat, symlinkat, syncfs,
};
use sandkeep_fault::point;
use sandkeep_tree::{File, Node, ObjectSource, chunks, read_dir};
use sandkeep_types::{Error, IoContext, RelPath, Result};

use super::plan::{Group, group};
use super::reflink::Template;
use super::swap::Swap;
use super::{FEW, How, Times, Written, set_metadata, sync_filesystems};
use crate::fsutil::{open_beneath, open_dir, open_file};
use crate::{Totals, WorkProgress, pool};

/// Longer pauses make larger bursts, behind which the threads that make files wait for their inodes.
const SYNC_EVERY: Duration = Duration::from_millis(50);

pub struct Stage<'a> {
    source: &'a dyn ObjectSource,
    root: BorrowedFd<'a>,
    times: Times,
    template: Template,
    written: Mutex<Written>,
    links: Mutex<HashMap<Group, RelPath>>,
    progress: WorkProgress<'a>,
    done: Mutex<Totals>,
    /// What must be synced; `None` once that is too much to do one by one.
    unsynced: Mutex<Option<Vec<OwnedFd>>>,
}

/// A name being made: where it is now, and where the user will know it.
struct Place<'a> {
    parent: BorrowedFd<'a>,
    actual: RelPath,
    shown: RelPath,
}

fn each<T: Sync>(
    items: &[T],
    is_wide: bool,
    work: impl Fn(&T) -> Result<()> + Send + Sync,
) -> Result<()> {
    match is_wide {
        true => pool::shared(|| items.par_iter().try_for_each(work)),
        false => items.iter().try_for_each(work),
    }
}

impl<'a> Stage<'a> {
    pub fn new(
        source: &'a dyn ObjectSource,
        root: BorrowedFd<'a>,
        How { times, like }: How,
        links: HashMap<Group, RelPath>,
        progress: WorkProgress<'a>,
    ) -> Self {
        let (done, unsynced) = (Mutex::default(), Mutex::new(Some(Vec::new())));
        let (template, written) = (Template::at(like), Mutex::default());
        Self {
            source,
            root,
            times,
            template,
            written,
            links: Mutex::new(links),
            progress,
            done,
            unsynced,
        }
    }

    pub fn swaps(&self, swaps: &[Swap]) -> Result<()> {
        let is_wide = swaps.len() > pool::NOT_WORTH_SHARING;
        let stage = || each(swaps, is_wide, |swap| self.swap(swap));
        let is_dir = |swap: &Swap| matches!(swap.new, Some(Node::Dir(_)));
        if is_wide || swaps.iter().any(is_dir) { self.syncing_meanwhile(stage) } else { stage() }
    }

    /// Keeps the disk at work, so that the last sync has little left to do.
    fn syncing_meanwhile(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let syncing = thread::Builder::new().spawn_scoped(scope, move || {
                while ended.recv_timeout(SYNC_EVERY) == Err(RecvTimeoutError::Timeout) {
                    syncfs(self.root).cannot(|| "sync the workspace")?;
                }
                Ok(())
            });
            let (syncing, worked) = (syncing.cannot(|| "start a thread")?, work());
            drop(working);
            // The kernel reports a failed write only once.
            worked.and(syncing.join().unwrap_or_else(|_| Err(Error::failed("a thread stopped"))))
        })
    }

    fn swap(&self, swap: &Swap) -> Result<()> {
        let Some(new) = &swap.new else { return Ok(()) };
        let parent = swap.open_parent(self.root)?;
        let (actual, shown) = (swap.dir.join(&swap.temporary), swap.path());
        self.node(&Place { parent: parent.as_fd(), actual, shown }, new)
    }

    /// A rename must not reach the disk before the content that it brings in.
    pub fn sync(&self, swaps: &[Swap]) -> Result<()> {
        point("sync what is staged").cannot(|| "sync the workspace")?;
        match self.unsynced.lock().take() {
            Some(few) => few.iter().try_for_each(fsync),
            None => sync_filesystems(self.root, swaps),
        }
        .cannot(|| "sync the workspace")
    }

    fn node(&self, place: &Place, node: &Node) -> Result<()> {
        let (parent, name) = (place.parent, place.actual.name());
        let write = || format!("write {}", place.shown);
        point("stage an entry").cannot(write)?;
        match node {
            Node::File(file) => self.file(place, file)?,
            Node::Dir(dir) => {
                mkdirat(parent, name, Mode::RWXU).cannot(write)?;
                let fd = open_dir(parent, name).cannot(write)?;
                each(&read_dir(self.source, dir)?, true, |entry| {
                    if *entry.name == *RelPath::HOST {
                        return Err(Error::damaged(format!(
                            "the listing of {} leads out of it",
                            place.shown
                        )));
                    }
                    let (actual, shown) =
                        (place.actual.join(&entry.name), place.shown.join(&entry.name));
                    self.node(&Place { parent: fd.as_fd(), actual, shown }, &entry.node)
                })?;
                set_metadata(self.source, fd.as_fd(), &place.shown, dir.metadata())?;
                self.must_sync(fd);
            }
            Node::Symlink(target) => symlinkat(&**target, parent, name).cannot(write)?,
            &Node::Fifo { mode, attributes } => {
                mknodat(parent, name, FileType::Fifo, Mode::RUSR, 0).cannot(write)?;
                let fifo = open_file(parent, name).cannot(write)?;
                set_metadata(
                    self.source,
                    fifo.as_fd(),
                    &place.shown,
                    sandkeep_tree::Metadata { mode, attributes },
                )?;
            }
            Node::Skipped(_) => {}
        }
        let mut done = self.done.lock();
        done.entries += 1;
        done.bytes += node.as_file().map_or(0, |file| file.size);
        (self.progress)(*done);
        Ok(())
    }

    fn file(&self, place: &Place, file: &File) -> Result<()> {
        let name = place.actual.name();
        // Held to the end, so that the next name of this file finds it written.
        let mut links = group(file).map(|group| (group, self.links.lock()));
        // Where the file system refuses the link, a copy still has the content.
        if let Some(other) = links.as_ref().and_then(|(group, links)| links.get(group))
            && let Ok(dir) = open_beneath(self.root, &other.parent().unwrap_or_default())
            && linkat(dir, other.name(), place.parent, name, AtFlags::empty()).is_ok()
        {
            return Ok(());
        }
        let write = || format!("write {}", place.shown);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let out = fs::File::from(
            openat(place.parent, name, flags, Mode::RUSR | Mode::WUSR).cannot(write)?,
        );
        if !self.template.share(&place.shown, file, out.as_fd()).cannot(write)? {
            self.fill(place, file, &out)?;
        }
        set_metadata(self.source, out.as_fd(), &place.shown, file.metadata())?;
        if self.times == Times::Recorded {
            let times = Timestamps {
                last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                last_modification: Timespec {
                    tv_sec: file.mtime.secs,
                    tv_nsec: file.mtime.nanos.into(),
                },
            };
            futimens(&out, &times).cannot(write)?;
        }
        if let Some((group, links)) = &mut links {
            links.insert(*group, place.actual.clone());
        }
        let stat = fstat(&out).cannot(write)?;
        self.written.lock().add(&stat, file.content);
        self.must_sync(out.into());
        Ok(())
    }

    fn fill(&self, place: &Place, file: &File, out: &fs::File) -> Result<()> {
        let write = || format!("write {}", place.shown);
        let (mut at, mut written) = (0, 0);
        for (chunk, times) in
            chunks(self.source, file).map_err(|error| error.context(&place.shown))?.0
        {
            let bytes = self.source.get(&chunk).map_err(|error| error.context(&place.shown))?;
            let end = (bytes.len() as u64).saturating_mul(times).saturating_add(at);
            // Chunks of zeros become holes, so that a sparse file stays sparse.
            if bytes.iter().any(|byte| *byte != 0) {
                point("write a chunk").cannot(write)?;
                (at..end)
                    .step_by(bytes.len())
                    .try_for_each(|at| out.write_all_at(&bytes, at))
                    .cannot(write)?;
                written = end;
            }
            at = end;
        }
        if written != at {
            out.set_len(at).cannot(write)?;
        }
        Ok(())
    }

    pub fn into_written(self) -> Written {
        self.written.into_inner().settled()
    }

    fn must_sync(&self, fd: OwnedFd) {
        let mut unsynced = self.unsynced.lock();
        unsynced.take_if(|few| few.len() == FEW);
        if let Some(few) = &mut *unsynced {
            few.push(fd);
        }
    }
}
