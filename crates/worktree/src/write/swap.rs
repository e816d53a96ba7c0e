//! Putting one staged entry in its place, and taking that back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    AtFlags, FileType, RenameFlags, Stat, readlinkat, renameat, renameat_with, statat, unlinkat,
};
use rustix::io::Errno;
use sandkeep_fault::point;
use sandkeep_tree::{Discard, Node, ObjectSource, read_dir, write_sparse};
use sandkeep_types::{Error, IoContext, RelPath, Result};

use crate::FileRange;
use crate::fsutil::{self, open_beneath, open_dir, open_file};

/// Before it, `old` is at `name` and `new` at `temporary`; after it, the other way round.
pub struct Swap {
    pub dir: RelPath,
    pub name: Box<[u8]>,
    pub temporary: Box<[u8]>,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

fn changed(path: &RelPath) -> Error {
    Error::conflict(format!("{path} changed while it was being restored"))
        .hint("stop the program that is writing it, and try again")
}

fn failed(path: &RelPath, action: &str, cause: Errno) -> Error {
    match cause {
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::EXIST | Errno::NOTEMPTY => {
            changed(path)
        }
        _ => Error::io(format!("{action} {path}"), cause),
    }
}

impl Swap {
    pub fn path(&self) -> RelPath {
        self.dir.join(&self.name)
    }

    pub fn open_parent(&self, root: BorrowedFd) -> Result<OwnedFd> {
        open_beneath(root, &self.dir).map_err(|cause| failed(&self.dir, "open", cause))
    }

    /// A quick look, so that a file which plainly changed is not moved at all.
    pub fn check_in_place(&self, root: BorrowedFd) -> Result<()> {
        let Some(old) = &self.old else { return Ok(()) };
        check_stat(self.open_parent(root)?.as_fd(), &self.name, &self.path(), old)
    }

    /// The full check. It comes after the swap, when nobody can open the old entry by its name.
    pub fn check_displaced(&self, source: &dyn ObjectSource, root: BorrowedFd) -> Result<()> {
        let Some(old) = &self.old else { return Ok(()) };
        check(source, self.open_parent(root)?.as_fd(), &self.temporary, &self.path(), old)
    }

    pub fn forward(&self, root: BorrowedFd) -> Result<()> {
        self.exchange(root, [self.old.is_some(), self.new.is_some()])
    }

    pub fn backward(&self, root: BorrowedFd) -> Result<()> {
        self.exchange(root, [self.new.is_some(), self.old.is_some()])
    }

    fn exchange(&self, root: BorrowedFd, [at_name, at_temporary]: [bool; 2]) -> Result<()> {
        let dir = self.open_parent(root)?;
        let (dir, name, temporary) = (dir.as_fd(), &*self.name, &*self.temporary);
        let swap = |()| match (at_name, at_temporary) {
            (true, true) => exchange(dir, name, temporary),
            (true, false) => rename_to_free(dir, name, temporary),
            (false, _) => rename_to_free(dir, temporary, name),
        };
        point("swap an entry")
            .and_then(swap)
            .map_err(|cause| failed(&self.path(), "replace", cause))
    }

    /// Removes what `node` describes from under the temporary name, and nothing else.
    pub fn remove_temporary(
        &self,
        source: &dyn ObjectSource,
        root: BorrowedFd,
        node: Option<&Node>,
    ) -> Result<()> {
        let Some(node) = node else { return Ok(()) };
        match open_beneath(root, &self.dir) {
            Ok(dir) => remove(source, dir.as_fd(), &self.dir.join(&self.temporary), node),
            // Someone took the directory away, and whatever was staged in it.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(()),
            Err(cause) => Err(failed(&self.dir, "open", cause)),
        }
    }
}

/// NFS and some others take no rename flags, and answer `EINVAL`.
fn exchange(dir: BorrowedFd, a: &[u8], b: &[u8]) -> rustix::io::Result<()> {
    match renameat_with(dir, a, dir, b, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL) => {
            let aside = [b, b"-old"].concat();
            renameat(dir, a, dir, &*aside)?;
            if let Err(cause) = renameat(dir, b, dir, a) {
                renameat(dir, &*aside, dir, a)?;
                return Err(cause);
            }
            renameat(dir, &*aside, dir, b)
        }
        done => done,
    }
}

fn rename_to_free(dir: BorrowedFd, from: &[u8], to: &[u8]) -> rustix::io::Result<()> {
    match renameat_with(dir, from, dir, to, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL) => match statat(dir, to, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => renameat(dir, from, dir, to),
            found => found.and(Err(Errno::EXIST)),
        },
        done => done,
    }
}

fn matches(stat: &Stat, node: &Node) -> bool {
    let mode = fsutil::permissions(stat);
    match (FileType::from_raw_mode(stat.st_mode), node) {
        (FileType::RegularFile, Node::File(file)) => {
            (mode, stat.st_size as u64) == (file.mode, file.size)
        }
        (FileType::Directory, Node::Dir(dir)) => mode == dir.mode,
        (FileType::Fifo, Node::Fifo { mode: recorded, .. }) => mode == *recorded,
        (FileType::Symlink, Node::Symlink(_)) => true,
        (
            FileType::Socket | FileType::CharacterDevice | FileType::BlockDevice,
            Node::Skipped(_),
        ) => true,
        _ => false,
    }
}

fn check_stat(parent: BorrowedFd, name: &[u8], path: &RelPath, node: &Node) -> Result<()> {
    let stat = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
    if matches(&stat.map_err(|cause| failed(path, "check", cause))?, node) {
        Ok(())
    } else {
        Err(changed(path))
    }
}

/// Reads every byte rather than trust the times: this is the last chance to save it.
fn check(
    source: &dyn ObjectSource,
    parent: BorrowedFd,
    name: &[u8],
    path: &RelPath,
    node: &Node,
) -> Result<()> {
    check_stat(parent, name, path, node)?;
    let fail = |cause| failed(path, "check", cause);
    let same = match node {
        Node::File(file) => {
            let opened = open_file(parent, name).map_err(fail)?;
            let content = FileRange::new(opened.as_fd(), 0, file.size + 1);
            write_sparse(&Discard, content, file.size).map_err(|error| error.context(path))?
                == (file.content, file.size)
        }
        Node::Dir(dir) => {
            let fd = open_dir(parent, name).map_err(fail)?;
            let entries = read_dir(source, dir)?;
            for entry in &entries {
                check(source, fd.as_fd(), &entry.name, &path.join(&entry.name), &entry.node)?;
            }
            fsutil::list(fd.as_fd()).map_err(fail)?.iter().eq(entries.iter().map(|e| &e.name))
        }
        Node::Symlink(target) => {
            readlinkat(parent, name, Vec::new()).map_err(fail)?.as_bytes() == &**target
        }
        Node::Fifo { .. } | Node::Skipped(_) => true,
    };
    if same { Ok(()) } else { Err(changed(path)) }
}

fn remove(
    source: &dyn ObjectSource,
    parent: BorrowedFd,
    path: &RelPath,
    node: &Node,
) -> Result<()> {
    point("remove an entry").cannot(|| format!("remove {path}"))?;
    let removed = match node {
        Node::Dir(dir) => match open_dir(parent, path.name()) {
            Ok(fd) => {
                for entry in read_dir(source, dir)? {
                    remove(source, fd.as_fd(), &path.join(&entry.name), &entry.node)?;
                }
                unlinkat(parent, path.name(), AtFlags::REMOVEDIR)
            }
            Err(cause) => Err(cause),
        },
        _ => unlinkat(parent, path.name(), AtFlags::empty()),
    };
    // Staging may have stopped before it came this far.
    if removed == Err(Errno::NOENT) { Ok(()) } else { removed.cannot(|| format!("remove {path}")) }
}
