//! Storing one regular file.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, Stat, fstat};

use sandkeep_confine::{is_open_for_writing, read_attributes};
use sandkeep_tree::{Class, File, Node, Sink, Skip, write_changed};
use sandkeep_types::{Digest, IoContext, RelPath, Result};

use super::earlier::Earlier;
use super::{At, Miss, Scan, Totals};
use crate::FileRange;
use crate::cache::{Detail, Stamp, Trust};
use crate::fsutil::{self, coarse_time, open_file, tick_past};
use crate::watcher::Touch;

/// A file that is read in the tick of its last change must be read again, unless it is waited out.
const WORTH_A_TICK: i64 = 16 << 20;

impl Scan<'_> {
    pub(super) fn file(
        &self,
        at: At,
        name: &[u8],
        stat: &Stat,
        old: (Option<&Node>, Detail),
        touch: Touch,
    ) -> Result<(Node, Detail), Miss> {
        let old = match old {
            (Some(Node::File(file)), Detail::File(stamp)) => Some((*file, stamp)),
            // It is not read again until it has changed, or the room has grown.
            (_, known @ Detail::Unstored { ctime, room })
                if ctime == fsutil::ctime(stat) && self.room_left() <= room + room / 4 =>
            {
                return Ok((Node::Skipped(Skip::NoRoom), known));
            }
            _ => None,
        };
        let unchanged = old.filter(|(file, stamp)| {
            touch <= Touch::Opened
                && stamp.trust == Trust::Settled
                && (stamp.inode, stamp.ctime) == (stat.st_ino, fsutil::ctime(stat))
                && *file == describe(stat, (file.content, stat.st_size as u64), file.attributes)
                && self.store.contains(&file.content)
        });
        let found = |(file, stamp)| (Node::File(file), Detail::File(stamp));
        if let (Some(known), Touch::None) = (unchanged, touch) {
            return Ok(found(known));
        }

        if let Some((watcher, watch)) = self.watcher.zip(at.watch) {
            watcher.expect_open(watch, name);
        }
        let now = match stat.st_size > WORTH_A_TICK {
            true => tick_past(fsutil::ctime(stat)),
            false => coarse_time(),
        };
        let fd = open_file(at.fd, name).map_err(|cause| at.miss(name, cause))?;
        let busy = is_open_for_writing(fd.as_fd());
        if let (Some(known), false) = (unchanged, busy) {
            return Ok(found(known));
        }

        let stat = fstat(&fd).map_err(|cause| at.miss(name, cause))?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Miss::Swapped);
        }
        let (path, ctime) = (at.path.join(name), fsutil::ctime(&stat));
        let content =
            match self.written.content_of(&stat).filter(|it| !busy && self.store.contains(it)) {
                Some(content) => Some((content, stat.st_size as u64)),
                None => self
                    .content(fd.as_fd(), &stat, old.map(|(file, _)| file))
                    .map_err(|error| error.context(&path))?,
            };
        let Some(content) = content else {
            return Ok((
                Node::Skipped(Skip::NoRoom),
                Detail::Unstored { ctime, room: self.room_left() },
            ));
        };
        let file = describe(&stat, content, self.attributes(fd.as_fd(), &stat, &path)?);
        if file.link.is_some() && old.is_none_or(|(old, _)| old.link != file.link) {
            self.findings.new_links.store(true, Relaxed);
        }
        self.findings.files_read.fetch_add(1, Relaxed);

        let trust = match (busy, fsutil::is_settled(ctime, now)) {
            (true, _) => Trust::Busy,
            (false, true) => Trust::Settled,
            (false, false) => Trust::Recent,
        };
        Ok(found((file, Stamp { inode: stat.st_ino, ctime, trust })))
    }

    pub(super) fn attributes(
        &self,
        fd: BorrowedFd,
        stat: &Stat,
        path: &RelPath,
    ) -> Result<Option<Digest>> {
        let all = read_attributes(fd, stat).cannot(|| format!("read the attributes of {path}"))?;
        (!all.is_empty()).then(|| self.batch.put(Class::Listing, all.as_bytes())).transpose()
    }

    fn room_left(&self) -> u64 {
        self.findings.room.left(self.store, self.batch)
    }

    /// Its digest and size. `None` if there is no room for it, and then none of it was stored.
    fn content(
        &self,
        fd: BorrowedFd,
        stat: &Stat,
        old: Option<File>,
    ) -> Result<Option<(Digest, u64)>> {
        let on_read = |length| {
            let bytes = self.findings.bytes_read.fetch_add(length, Relaxed) + length;
            (self.progress)(Totals { entries: self.findings.files_read.load(Relaxed) + 1, bytes });
            match (self.rules.is_abandoned)() {
                true => Err(io::Error::other("nobody waits for this snapshot any more")),
                false => Ok(()),
            }
        };
        // No further than its size now, or a file that keeps growing would never end.
        let size = stat.st_size as u64;
        let earlier = Earlier::of(self.store, old);
        let known = |offset, last| earlier.after(last, (fd, size), offset, &on_read);
        let write = |sink: &dyn Sink| {
            write_changed(sink, FileRange::new(fd, 0, size).reporting(&on_read), size, &known)
        };
        let claim = |bytes| self.findings.room.claim(self.store, self.batch, bytes);
        let claim = match claim(size) {
            // It may have holes, compress well, or be stored for the most part.
            None => {
                let estimate = self.store.estimate(self.room_left());
                match write(&estimate) {
                    Err(_) if estimate.is_past_limit() => None,
                    estimated => estimated.map(|_| claim(estimate.bytes()))?,
                }
            }
            claimed => claimed,
        };
        claim.map(|_claim| write(self.batch)).transpose()
    }
}

fn describe(stat: &Stat, (content, size): (Digest, u64), attributes: Option<Digest>) -> File {
    let link = NonZeroU64::new(stat.st_ino).filter(|_| stat.st_nlink > 1);
    File {
        mode: fsutil::permissions(stat),
        size,
        mtime: fsutil::mtime(stat),
        content,
        link,
        attributes,
    }
}
