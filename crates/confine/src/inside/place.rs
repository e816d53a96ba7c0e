//! Makes a path in a directory that the adversary may have written, or is writing now.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{FileType, Mode, chmod, fstat, mkdirat, mknodat, readlinkat, renameat, symlinkat};
use rustix::io::Errno;

use super::mount::{open_entry, type_of};
use crate::sys;

/// Only a concurrent run that keeps undoing our work can use these up.
const ATTEMPTS: u32 = 16;

#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Directory,
    File,
    Symlink(&'a OsStr),
}

/// Opens `name` in `parent`, first making it if it is missing or has another shape. What was in the
/// way is renamed, since it may be someone's work.
pub fn ensure(parent: BorrowedFd<'_>, name: &OsStr, shape: Shape<'_>) -> io::Result<OwnedFd> {
    for _ in 0..ATTEMPTS {
        let step = match open_entry(parent, name) {
            Ok(entry) if has_shape(&entry, shape)? => return Ok(entry),
            Ok(obstacle) => {
                // No other entry has this inode, so an earlier obstacle is not replaced.
                let mut aside = OsString::from(name);
                aside.push(format!(".displaced-{}", fstat(obstacle)?.st_ino));
                renameat(parent, name, parent, aside)
            }
            Err(Errno::NOENT) => match shape {
                Shape::Directory => mkdirat(parent, name, Mode::from_raw_mode(0o755)),
                Shape::File => {
                    mknodat(parent, name, FileType::RegularFile, Mode::RUSR | Mode::WUSR, 0)
                }
                Shape::Symlink(to) => symlinkat(to, parent, name),
            },
            Err(error) => Err(error),
        };
        match step {
            Ok(()) | Err(Errno::EXIST | Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::Error::other("another run of this sandbox keeps changing it"))
}

fn has_shape(entry: &OwnedFd, shape: Shape<'_>) -> io::Result<bool> {
    Ok(match (shape, type_of(entry)?) {
        (Shape::Directory, FileType::Directory) => {
            make_usable(entry)?;
            true
        }
        (Shape::File, FileType::RegularFile) => true,
        (Shape::Symlink(to), FileType::Symlink) => {
            readlinkat(entry, c"", Vec::new())?.as_bytes() == to.as_bytes()
        }
        _ => false,
    })
}

/// Pid 1 passes any mode, but the command does not: one `chmod 0` must not lock out later runs.
pub fn make_usable(directory: &OwnedFd) -> io::Result<()> {
    let mode = Mode::from_raw_mode(fstat(directory)?.st_mode);
    if !mode.contains(Mode::RWXU) {
        chmod(sys::path_of(directory), mode | Mode::RWXU)?;
    }
    Ok(())
}
