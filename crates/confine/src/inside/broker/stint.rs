//! A series of the run's writes to one path, and the state in which it leaves that.

use std::os::fd::AsFd;

use rustix::fs::{FileType, OFlags, Stat};
use sandkeep_journal::{CallNumber, Content, JournalRecord, PathState, StintId};
use sandkeep_types::{Attributes, RelPath};

use super::contents::{Contents, Stamp};
use super::entry::{Found, Inode, kind_of};
use super::rights;

pub struct Stint {
    pub call: Option<CallNumber>,
    pub began_absent: bool,
    /// From before it, if they are known.
    pub attributes: Option<Attributes>,
    /// The file that had those.
    pub inode: Option<Inode>,
    /// The largest content that is worth keeping at its end, and whether that must be text.
    pub keeps: Option<(u64, bool)>,
    pub now: Now,
    /// The file as it last was with its content to be had.
    pub kept: Option<(Stamp, Content)>,
    /// That copy is not the one from before the stint.
    pub owns_copy: bool,
    pub closes: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Now {
    Absent,
    Directory,
    Open(Inode),
    Closed(Stamp),
}

impl Stint {
    pub fn ending(
        &mut self,
        stint: StintId,
        found: Option<&Found>,
        contents: &Contents,
        may_copy: bool,
    ) -> JournalRecord {
        // Other users have no ids here, so another file's ACL can look the same and name somebody else.
        let is_other_file = found.map(Found::inode) != self.inode;
        self.attributes.take_if(|before| is_other_file && !before.is_empty());
        let is_same = |before| found.and_then(attributes_of).as_ref() == Some(before);
        let has_same_attributes =
            self.began_absent || self.attributes.as_ref().is_some_and(is_same);
        JournalRecord::Ended {
            stint,
            after: self.end(found, contents, may_copy),
            has_same_attributes,
        }
    }

    fn end(&mut self, found: Option<&Found>, contents: &Contents, may_copy: bool) -> PathState {
        let was_directory = self.now == Now::Directory;
        self.now = match found {
            // A stint that had to do with a directory is never continued, so that it keeps its
            // place among the stints of that directory's entries.
            _ if was_directory || found.is_some_and(Found::is_directory) => Now::Directory,
            Some(found) => Now::Closed(Stamp::of(&found.stat)),
            None => Now::Absent,
        };
        let Some(file) = found.filter(|found| found.kind() == FileType::RegularFile) else {
            return state_of(found);
        };
        let stamp = Stamp::of(&file.stat);
        match self.kept {
            // A write within one tick of the last can leave the size and the time as they were.
            Some((kept, content)) if kept.has_content_of(stamp) && self.closes == 0 => {
                return PathState::File(stamp.with(content));
            }
            Some((kept, Content::Copied { offset })) if self.owns_copy => {
                contents.free(offset, kept.size);
            }
            _ => {}
        }
        let is_wanted = |(most, must_be_text): (u64, bool)| {
            may_copy && stamp.size <= most && (!must_be_text || is_text(file))
        };
        let copy =
            self.keeps.filter(|keeps| is_wanted(*keeps)).and_then(|_| contents.keep(file).ok());
        (self.kept, self.owns_copy) =
            (copy.map(|offset| (stamp, Content::Copied { offset })), true);
        PathState::File(stamp.with(self.kept.map_or(Content::NotKept, |(_, content)| content)))
    }
}

pub fn may_hold_refs(path: &RelPath) -> bool {
    let in_refs =
        || path.names().any(|name| name == b"refs") && !path.names().any(|name| name == b"logs");
    matches!(path.name(), b"packed-refs" | b"stash")
        || !path.name().ends_with(b".lock") && in_refs()
}

pub fn attributes_of(found: &Found) -> Option<Attributes> {
    let read = || {
        crate::attributes::as_seen(found.fd.as_fd(), &found.stat)
            .map_err(|error| super::errno_of(&error))
    };
    rights::as_owner_if_need_be(read).ok()
}

fn is_text(file: &Found) -> bool {
    let mut start = [0; 8000];
    let reader = rights::as_owner_if_need_be(|| file.reopen(OFlags::RDONLY | OFlags::NONBLOCK));
    let length = reader.and_then(|reader| rustix::io::read(reader, &mut start));
    length.is_ok_and(|length| !start[..length].contains(&0))
}

/// Of anything but a regular file.
pub fn state_of(found: Option<&Found>) -> PathState {
    let mode = |stat: &Stat| Stamp::of(stat).mode;
    match found.map(|found| (kind_of(&found.stat), found)) {
        Some((FileType::Directory, found)) => PathState::Directory { mode: mode(&found.stat) },
        Some((FileType::Fifo, found)) => PathState::Fifo { mode: mode(&found.stat) },
        Some((FileType::Symlink, found)) => found
            .link_target()
            .map_or(PathState::Absent, |target| PathState::Symlink(target.into())),
        _ => PathState::Absent,
    }
}
