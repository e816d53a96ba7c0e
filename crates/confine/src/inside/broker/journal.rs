//! Puts each of the run's writes in the workspace on record, with the content that it replaces.
//!
//! [`sandkeep_journal`] says what the records mean.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::Result;
use sandkeep_journal::{CallNumber, Directory, JournalRecord, PathState, StintId, write_frame};
use sandkeep_types::{Attributes, MAX_TEXT, RelPath};

use super::author::Author;
use super::contents::Stamp;
use super::entry::{Found, Inode};
use super::locate::{Locator, Named, moved, take_beneath};
use super::originals::Originals;
use super::stint::{Now, Stint, attributes_of, may_hold_refs, state_of};
use super::writers::{News, Writers};
use super::{Attempt, rights};
use crate::recording::FileTime;

/// Of git's index or refs.
const MAX_GIT_FILE: u64 = 32 << 20;
/// A file that is closed more often in one stint, such as a log, is copied only when it is quiet.
const PROMPT_COPIES: u32 = 8;
/// Each costs a descriptor and a watch.
const MAX_UNATTENDED_FILES: usize = 512;

pub struct Journal {
    file: OwnedFd,
    length: u64,
    /// Records that are not in the file yet.
    unwritten: Vec<u8>,
    locator: &'static Locator,
    pub originals: Originals,
    pub writers: Writers,
    next: u64,
    stints: HashMap<StintId, Stint>,
    by_path: BTreeMap<RelPath, StintId>,
    /// The stints of each file that `writers` watches.
    by_inode: HashMap<Inode, Vec<StintId>>,
}

impl Journal {
    pub fn open(
        directory: BorrowedFd<'_>,
        locator: &'static Locator,
        originals: Originals,
    ) -> Result<Self> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        Ok(Self {
            file: fs::openat(directory, Directory::JOURNAL, flags, Mode::empty())?,
            length: 0,
            unwritten: Vec::new(),
            locator,
            originals,
            writers: Writers::new(&locator.workspace)?,
            next: 0,
            stints: HashMap::new(),
            by_path: BTreeMap::new(),
            by_inode: HashMap::new(),
        })
    }

    /// Does `act`, which may change each of `names`, and nothing if it cannot go on record.
    pub fn record<T>(
        &mut self,
        author: &Author,
        names: &[&Named],
        act: impl FnOnce(&mut Writers) -> Attempt<T>,
    ) -> Attempt<T> {
        // Another name of the file may be in a directory that is closed to the caller.
        let find = |at: &Named| rights::as_owner_if_need_be(|| at.entry.find());
        let mut stints = Vec::with_capacity(names.len());
        let begun = names.iter().try_for_each(|at| {
            let found = find(at)?;
            stints.push(self.begin(author, &at.path, found)?);
            Attempt::Ok(())
        });
        let result = begun.and_then(|()| Ok(self.flush()?)).and_then(|()| act(&mut self.writers));
        for (id, at) in stints.into_iter().zip(names) {
            let stat = rights::as_owner_if_need_be(|| at.entry.stat());
            if let Ok(Some(stat)) = &stat
                && self.stints.get(&id).is_some_and(|stint| stint.began_absent)
            {
                self.originals.note_new(&at.path, Stamp::of(stat));
            }
            match stat {
                Ok(Some(stat)) if self.writers.is_open(Inode::of(&stat)) => {
                    self.stay_open(id, Inode::of(&stat));
                }
                // Nobody watches for its close, and its directory may yet prove to be no cache.
                Ok(Some(stat))
                    if super::entry::kind_of(&stat) == FileType::RegularFile
                        && self.originals.is_left_out(&at.path) => {}
                Ok(Some(_)) => self.end_as_found(id, find(at).ok().flatten().as_ref()),
                _ => self.end_as_found(id, None),
            }
            if self
                .stints
                .get(&id)
                .is_some_and(|stint| stint.began_absent && stint.now == Now::Absent)
            {
                self.drop_stints_beneath(&at.path);
            }
        }
        result
    }

    /// For a file that the broker has filled in place of an empty mount point.
    pub fn record_new(&mut self, author: &Author, path: &RelPath, file: &Found) {
        let id = self.start(author.tool_call(path), path, PathState::Absent, None);
        self.end_as_found(id, Some(file));
    }

    /// Does `rename` to a directory. `replaced` is the empty one that gives way to it.
    pub fn record_move(
        &mut self,
        author: &Author,
        [from, to]: [&RelPath; 2],
        replaced: Option<&Found>,
        exchanged: bool,
        rename: impl FnOnce() -> Result<()>,
    ) -> Attempt<()> {
        self.flush()?;
        rename()?;
        self.locator.note_move();
        let call = author.tool_call(to);
        if let Some(replaced) = replaced.filter(|_| !exchanged) {
            let id = self.start(call, to, state_of(Some(replaced)), attributes_of(replaced));
            self.end_as_found(id, None);
        }
        if !exchanged {
            self.drop_stints_beneath(to);
        }
        let [forth, back] = [from, to].map(|top| take_beneath(&mut self.by_path, top));
        for (stints, old, new) in [(forth, from, to), (back, to, from)] {
            self.by_path.extend(stints.into_iter().map(|(path, id)| (moved(&path, old, new), id)));
        }
        self.originals.follow_move(from, to);
        self.push(&JournalRecord::Moved { call, from: from.clone(), to: to.clone(), exchanged });
        // It has been done. The next call reports a full disk.
        let _ = self.flush();
        Ok(())
    }

    /// A tag keeps a directory out of snapshots only if none has covered it.
    pub fn note_cache_tag(&mut self, directory: &RelPath) {
        let stint = self.by_path.get(directory).and_then(|id| self.stints.get(id));
        if stint.is_some_and(|stint| stint.began_absent && stint.now == Now::Directory) {
            self.originals.left_out.insert(directory.clone());
        }
    }

    pub fn note_removal_of(&mut self, directory: &RelPath) {
        self.drop_stints_beneath(directory);
        self.originals.left_out.remove(directory);
    }

    fn begin(&mut self, author: &Author, path: &RelPath, found: Option<Found>) -> Attempt<StintId> {
        found.iter().try_for_each(|found| self.originals.require_within_reach(path, found))?;
        let stamp = found.as_ref().map(|found| Stamp::of(&found.stat));
        let is_watched = stamp.is_some_and(|stamp| self.writers.is_watched(stamp.inode));
        if is_watched || self.writers.count() > MAX_UNATTENDED_FILES {
            self.hear_writers();
        }
        stamp.inspect(|stamp| self.forget_if_closed(stamp.inode));
        let call = author.tool_call(path);
        if let Some((&id, stint)) =
            self.by_path.get(path).and_then(|id| Some((id, self.stints.get(id)?)))
        {
            match (stint.now, stamp) {
                // The calls that have one file open share its stint.
                (Now::Open(inode), Some(stamp)) if inode == stamp.inode => return Ok(id),
                (Now::Open(inode), _) => self.end_as_watched(id, inode, true),
                (now, _) if stint.call == call && now == stamp.map_or(Now::Absent, Now::Closed) => {
                    self.push(&JournalRecord::Resumed { stint: id });
                    return Ok(id);
                }
                _ => {}
            }
        }
        let attributes = found.as_ref().and_then(attributes_of);
        let before = match found {
            Some(file) if file.kind() == FileType::RegularFile => {
                let is_open = self.writers.is_open(file.inode());
                PathState::File(
                    Stamp::of(&file.stat).with(self.originals.keep(author, path, file, is_open)?),
                )
            }
            found => state_of(found.as_ref()),
        };
        let kept =
            stamp.zip(if let PathState::File(file) = before { Some(file.content) } else { None });
        let id = self.start(call, path, before, attributes);
        self.stints
            .entry(id)
            .and_modify(|stint| (stint.kept, stint.inode) = (kept, stamp.map(|it| it.inode)));
        Ok(id)
    }

    fn start(
        &mut self,
        call: Option<CallNumber>,
        path: &RelPath,
        before: PathState,
        attributes: Option<Attributes>,
    ) -> StintId {
        let id = StintId(self.next);
        self.next += 1;
        let keeps = match before {
            // An editor refreshes git's index all the time, which only its content shows.
            _ if path.name() == b"index" => Some((MAX_GIT_FILE, false)),
            // A ref is followed by its value when somebody packs it.
            _ if may_hold_refs(path) => Some((MAX_GIT_FILE, true)),
            PathState::File(_) | PathState::Checkpointed => Some((MAX_TEXT, true)),
            _ => None,
        };
        let stint = Stint {
            call,
            began_absent: before == PathState::Absent,
            attributes: attributes.clone(),
            inode: None,
            keeps: keeps.filter(|_| !self.originals.is_left_out(path)),
            now: if let PathState::Directory { .. } = before {
                Now::Directory
            } else {
                Now::Absent
            },
            kept: None,
            owns_copy: false,
            closes: 0,
        };
        self.stints.insert(id, stint);
        if let Some(earlier) = self.by_path.insert(path.clone(), id) {
            self.stints.remove(&earlier);
        }
        let attributes = attributes.unwrap_or_default();
        self.push(&JournalRecord::Began {
            stint: id,
            call,
            path: path.clone(),
            before,
            attributes,
        });
        id
    }

    fn stay_open(&mut self, id: StintId, inode: Inode) {
        self.stints.entry(id).and_modify(|stint| stint.now = Now::Open(inode));
        let stints = self.by_inode.entry(inode).or_default();
        if !stints.contains(&id) {
            stints.push(id);
        }
    }

    fn end_as_found(&mut self, id: StintId, found: Option<&Found>) {
        if let Some(stint) = self.stints.get_mut(&id) {
            let ended = stint.ending(id, found, self.originals.contents, true);
            self.push(&ended);
        }
    }

    fn end_as_watched(&mut self, id: StintId, inode: Inode, may_copy: bool) {
        if let (Some(stint), Some(file)) = (self.stints.get_mut(&id), self.writers.file(inode)) {
            let ended = stint.ending(id, Some(file), self.originals.contents, may_copy);
            self.push(&ended);
        }
    }

    /// No later write continues them.
    fn drop_stints_beneath(&mut self, top: &RelPath) {
        for (_, id) in take_beneath(&mut self.by_path, top) {
            self.stints.remove(&id);
        }
    }

    /// The broker's own changes must not look like somebody else's.
    fn forget_if_closed(&mut self, inode: Inode) {
        if !self.writers.is_open(inode) {
            self.writers.forget(inode);
            self.by_inode.remove(&inode);
        }
    }

    pub fn hear_writers(&mut self) {
        while let all @ [_, ..] = &*self.writers.news() {
            all.iter().for_each(|news| self.hear(*news));
        }
    }

    fn hear(&mut self, news: News) {
        let (News::Closed(inode)
        | News::Shared(inode)
        | News::Followed(inode)
        | News::Quiet(inode)) = news;
        for id in self.by_inode.get(&inode).cloned().unwrap_or_default() {
            let Some(stint) = self.stints.get_mut(&id) else { continue };
            let has_it_closed = matches!(stint.now, Now::Closed(stamp) if stamp.inode == inode);
            match news {
                _ if !has_it_closed && stint.now != Now::Open(inode) => {}
                News::Closed(_) => {
                    stint.closes += 1;
                    let is_prompt = stint.closes <= PROMPT_COPIES;
                    self.end_as_watched(id, inode, is_prompt);
                }
                News::Quiet(_) if stint.closes > PROMPT_COPIES => {
                    let now =
                        self.writers.file(inode).map(|file| Now::Closed(Stamp::of(&file.stat)));
                    if now == Some(stint.now) {
                        self.end_as_watched(id, inode, true);
                    }
                }
                News::Quiet(_) => {}
                News::Shared(_) => self.push(&JournalRecord::Shared { stint: id }),
                News::Followed(_) => {
                    self.stints.remove(&id);
                    self.push(&JournalRecord::Followed { stint: id });
                }
            }
        }
        if let News::Followed(_) | News::Quiet(_) = news {
            self.forget_if_closed(inode);
        }
    }

    fn push(&mut self, record: &JournalRecord) {
        // It fails only for a path of megabytes, which no snapshot holds.
        let _ = write_frame(&mut self.unwritten, record);
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn flush(&mut self) -> Result<()> {
        while self.has_unwritten() {
            let written = rustix::io::write(&self.file, &self.unwritten)?;
            self.unwritten.drain(..written);
            self.length += written as u64;
        }
        Ok(())
    }

    /// Brings the records up to this moment, and returns their length.
    pub fn complete(&mut self) -> Result<u64> {
        self.hear_writers();
        while self.writers.is_undecided() {
            std::thread::sleep(Duration::from_millis(1));
            self.hear_writers();
        }
        for (path, id, inode) in self.open_stints() {
            // The user has put another file there, so the run writes on into one with no name.
            if self.locator.stat(&path).is_none_or(|stat| Inode::of(&stat) != inode) {
                self.end_as_watched(id, inode, true);
            }
        }
        self.flush().map(|()| self.length)
    }

    fn open_stints(&self) -> Vec<(RelPath, StintId, Inode)> {
        let open = |(path, id): (&RelPath, &StintId)| match self.stints.get(id)?.now {
            Now::Open(inode) => Some((path.clone(), *id, inode)),
            _ => None,
        };
        self.by_path.iter().filter_map(open).collect()
    }

    /// Ends every stint, and begins another for each file that is still open. With `committed`, a
    /// checkpoint has all the records so far, and all files that last changed before then.
    pub fn pass_checkpoint(&mut self, committed: Option<FileTime>) {
        if let Some(since) = committed {
            self.originals.pass_checkpoint(since);
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(&self.file, flags, 0, self.length);
        }
        for (path, stint) in
            self.by_path.iter().filter_map(|(path, id)| Some((path, self.stints.get(id)?)))
        {
            if let (Now::Closed(stamp), true) = (stint.now, stint.began_absent) {
                self.originals.note_new(path, stamp);
            }
        }
        let (open, stints) = (self.open_stints(), std::mem::take(&mut self.stints));
        (self.by_path, self.by_inode) = Default::default();
        for (path, id, inode) in open {
            let id = self.start(
                stints.get(&id).and_then(|stint| stint.call),
                &path,
                PathState::Checkpointed,
                None,
            );
            self.stay_open(id, inode);
        }
        let _ = self.flush();
    }
}
