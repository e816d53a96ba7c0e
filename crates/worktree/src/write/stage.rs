//! Writing new entries under their temporary names.

use std::collections::HashMap;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, fchmod, fsync, futimens,
    linkat, mkdirat, mknodat, openat, symlinkat, syncfs,
};
use sandkeep_tree::{File, Node, Source, chunks, read_dir};
use sandkeep_types::{IoContext, RelPath, Result};

use super::plan::{Group, group};
use super::swap::Swap;
use super::{FEW, Times};
use crate::fsutil::{open_beneath, open_dir, open_file};
use crate::{Progress, Totals};

pub struct Stage<'a> {
    source: &'a dyn Source,
    root: BorrowedFd<'a>,
    times: Times,
    links: HashMap<Group, RelPath>,
    progress: Progress<'a>,
    done: Totals,
    /// What must be synced; `None` once that is too much to do one by one.
    unsynced: Option<Vec<OwnedFd>>,
}

/// A name being made: where it is now, and where the user will know it.
struct Place<'a> {
    parent: BorrowedFd<'a>,
    actual: RelPath,
    shown: RelPath,
}

fn mode(bits: u16) -> Mode {
    Mode::from_raw_mode(bits.into())
}

impl<'a> Stage<'a> {
    pub fn new(
        source: &'a dyn Source,
        root: BorrowedFd<'a>,
        times: Times,
        links: HashMap<Group, RelPath>,
        progress: Progress<'a>,
    ) -> Self {
        let (done, unsynced) = (Totals::default(), Some(Vec::new()));
        Self { source, root, times, links, progress, done, unsynced }
    }

    pub fn swap(&mut self, swap: &Swap) -> Result<()> {
        let Some(new) = &swap.new else { return Ok(()) };
        let parent = swap.open_parent(self.root)?;
        let (actual, shown) = (swap.dir.join(&swap.temporary), swap.path());
        self.node(&Place { parent: parent.as_fd(), actual, shown }, new)
    }

    /// A rename must not reach the disk before the content that it brings in.
    pub fn sync(&mut self) -> Result<()> {
        match self.unsynced.take() {
            Some(few) => few.iter().try_for_each(fsync),
            None => syncfs(self.root),
        }
        .cannot(|| "sync the workspace")
    }

    fn node(&mut self, place: &Place, node: &Node) -> Result<()> {
        let (parent, name) = (place.parent, place.actual.name());
        let write = || format!("write {}", place.shown);
        match node {
            Node::File(file) => self.file(place, file)?,
            Node::Dir(dir) => {
                mkdirat(parent, name, Mode::RWXU).cannot(write)?;
                let fd = open_dir(parent, name).cannot(write)?;
                for entry in read_dir(self.source, dir)? {
                    let (actual, shown) =
                        (place.actual.join(&entry.name), place.shown.join(&entry.name));
                    self.node(&Place { parent: fd.as_fd(), actual, shown }, &entry.node)?;
                }
                fchmod(&fd, mode(dir.mode)).cannot(write)?;
                self.must_sync(fd);
            }
            Node::Symlink(target) => symlinkat(&**target, parent, name).cannot(write)?,
            Node::Fifo { mode: bits } => {
                mknodat(parent, name, FileType::Fifo, Mode::RUSR, 0).cannot(write)?;
                open_file(parent, name).and_then(|fifo| fchmod(fifo, mode(*bits))).cannot(write)?;
            }
            Node::Skipped(_) => {}
        }
        self.done.entries += 1;
        (self.progress)(self.done);
        Ok(())
    }

    fn file(&mut self, place: &Place, file: &File) -> Result<()> {
        let name = place.actual.name();
        // Where the file system refuses the link, a copy still has the content.
        if let Some(other) = group(file).and_then(|group| self.links.get(&group))
            && let Ok(dir) = open_beneath(self.root, &other.parent().unwrap_or_default())
            && linkat(dir, other.name(), place.parent, name, AtFlags::empty()).is_ok()
        {
            return Ok(());
        }
        let write = || format!("write {}", place.shown);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let out = fs::File::from(openat(place.parent, name, flags, Mode::RUSR).cannot(write)?);
        let (mut at, mut written) = (0, 0);
        for chunk in chunks(self.source, file).map_err(|error| error.context(&place.shown))? {
            let bytes = self.source.get(&chunk).map_err(|error| error.context(&place.shown))?;
            let end = at + bytes.len() as u64;
            // Chunks of zeros become holes, so that a sparse file stays sparse.
            if bytes.iter().any(|byte| *byte != 0) {
                out.write_all_at(&bytes, at).cannot(write)?;
                written = end;
            }
            at = end;
        }
        if written != at {
            out.set_len(at).cannot(write)?;
        }
        fchmod(&out, mode(file.mode)).cannot(write)?;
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
        self.links.extend(group(file).map(|group| (group, place.actual.clone())));
        self.done.bytes += at;
        self.must_sync(out.into());
        Ok(())
    }

    fn must_sync(&mut self, fd: OwnedFd) {
        self.unsynced = self.unsynced.take().filter(|few| few.len() < FEW);
        if let Some(few) = &mut self.unsynced {
            few.push(fd);
        }
    }
}
