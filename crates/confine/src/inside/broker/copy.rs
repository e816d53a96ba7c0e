//! Copies of files and directories, with their modes, times and attributes. No link is followed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};
use sandkeep_protect::ProtectionRules;

use super::call::{Change, New};
use super::entry::{Entry, Found};
use super::{errno_of, rights};
use crate::sys::path_of;

pub use sandkeep_types::MAX_DEPTH;
const MAX_JUDGED: u64 = ProtectionRules::MAX_JUDGED as u64;
const MAX_ATTRIBUTES: usize = 64 << 10;

/// `to` must not exist.
pub fn copy(from: &Found, to: &Entry) -> Result<()> {
    rights::as_owner(|| copy_at_depth(from, to, 0))
}

fn copy_at_depth(from: &Found, to: &Entry, depth: usize) -> Result<()> {
    match from.kind() {
        FileType::RegularFile => {
            let reader = File::from(from.reopen(OFlags::RDONLY)?);
            let writer = File::from(to.create(OFlags::WRONLY, Mode::RUSR | Mode::WUSR)?);
            copy_data(&reader, &writer, 0, from.stat.st_size.cast_unsigned())
                .map_err(|error| errno_of(&error))?;
            return copy_details(from, &Found::of(writer.into())?);
        }
        FileType::Symlink => return to.make(&New::Symlink(from.link_target()?)),
        FileType::Directory if depth > MAX_DEPTH => return Err(Errno::NAMETOOLONG),
        FileType::Directory => to.make(&New::Directory(Mode::RWXU))?,
        kind => to.make(&New::Node(kind, Mode::RUSR, 0))?,
    }
    let made = to.find()?.filter(|made| made.kind() == from.kind()).ok_or(Errno::NOENT)?;
    for name in if from.is_directory() { from.names()? } else { Vec::new() } {
        if let Some(inner) = Entry::new(&from.fd, &name)?.find()? {
            copy_at_depth(&inner, &Entry::new(&made.fd, &name)?, depth + 1)?;
        }
    }
    copy_details(from, &made)
}

/// Puts the first `size` bytes of `from` at `offset` in `to`, which has nothing there yet. Holes stay
/// holes, and so does whatever somebody has cut off meanwhile.
pub fn copy_data(mut from: &File, mut to: &File, offset: u64, size: u64) -> io::Result<()> {
    let mut at = 0;
    while at < size {
        let (start, end) = match fs::seek(from, fs::SeekFrom::Data(at)) {
            Ok(start) if start < size => {
                (start, fs::seek(from, fs::SeekFrom::Hole(start))?.min(size))
            }
            Ok(_) | Err(Errno::NXIO) => break,
            Err(_) => (at, size),
        };
        from.seek(SeekFrom::Start(start)).and_then(|_| to.seek(SeekFrom::Start(offset + start)))?;
        at = start + io::copy(&mut from.take(end - start), &mut to)?;
        if at < end || end == start {
            break;
        }
    }
    if at < size { to.write_all_at(&[0], offset + size - 1) } else { Ok(()) }
}

fn copy_details(from: &Found, to: &Found) -> Result<()> {
    with_details_of(from, |change| to.change(&change))
}

/// Has `apply` give a copy the attributes, mode and times of `from`.
pub fn with_details_of(from: &Found, apply: impl Fn(Change) -> Result<()>) -> Result<()> {
    let (mut names, mut value) = (vec![0; MAX_ATTRIBUTES], vec![0; MAX_ATTRIBUTES]);
    let length = fs::listxattr(path_of(&from.fd), &mut names).unwrap_or(0);
    // Another filesystem may take none, and some cannot be set from within a user namespace.
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = fs::getxattr(path_of(&from.fd), name, &mut value) {
            let (name, value) = (name.into(), value[..length].into());
            let _ = apply(Change::SetAttribute { name, value, flags: XattrFlags::empty() });
        }
    }
    if from.kind() != FileType::Symlink {
        apply(Change::Mode(from.mode()))?;
    }
    let time = |tv_sec, nanoseconds| Timespec { tv_sec, tv_nsec: nanoseconds as _ };
    apply(Change::Times(Timestamps {
        last_access: time(from.stat.st_atime, from.stat.st_atime_nsec),
        last_modification: time(from.stat.st_mtime, from.stat.st_mtime_nsec),
    }))
}

/// A name for an entry that is still being filled.
pub fn staging_name() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_nsec;
    format!(".sandkeep-{time}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Has `fill` make a new entry beside `to`, and renames that to `to`.
pub fn replace(
    to: &Entry,
    flags: RenameFlags,
    fill: impl FnOnce(&Entry) -> Result<()>,
) -> Result<()> {
    let staged = Entry::new(&to.dir, staging_name())?;
    fill(&staged).and_then(|()| staged.rename(to, flags)).inspect_err(|_| _ = staged.remove(false))
}

pub fn write_new(to: &Entry, content: &[u8], mode: Mode) -> Result<()> {
    let mut file = File::from(to.create(OFlags::WRONLY, Mode::RUSR | Mode::WUSR)?);
    file.write_all(content).map_err(|error| errno_of(&error))?;
    fs::fchmod(file, mode)
}

/// `None` if there is no file. It fails for anything but a small regular one.
pub fn read_small(file: Option<&Found>) -> Result<Option<Vec<u8>>> {
    let Some(file) = file else { return Ok(None) };
    if file.kind() != FileType::RegularFile {
        return Err(Errno::INVAL);
    }
    let (reader, mut content) = (rights::as_owner(|| file.reopen(OFlags::RDONLY))?, Vec::new());
    let read = File::from(reader).take(MAX_JUDGED + 1).read_to_end(&mut content);
    match read.map_err(|error| errno_of(&error))? as u64 {
        ..=MAX_JUDGED => Ok(Some(content)),
        _ => Err(Errno::FBIG),
    }
}
