//! Writing the files of a tar stream.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{self as at, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid, XattrFlags};
use sandkeep_types::{Error, IoContext, RelPath, Result, RunId, printable};
use serde::{Deserialize, Serialize};
use tar::{Archive, Entry, EntryType};

use super::{BUFFER, Copied, Exactly, GIT, Location, NO_FOLLOW};

const ELSEWHERE: &str = "copy to another name, or remove it first";
const ACL: &str = "system.posix_acl_access";
const MAX_HEADERS: u64 = 4 << 20;
/// The least that a file or directory takes.
const BLOCK: u64 = 4096;
/// The kernel's limit for an attribute.
const MAX_ACL: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct Target {
    pub place: Location,
    /// The archive holds this one file or directory. As with `cp`, it goes into `place` if that is a
    /// directory, and else becomes it. With no name, `place` is a directory, made if it is missing.
    pub name: Option<OsString>,
    /// Files get their times from the archive.
    pub keeps_times: bool,
}

/// The tar crate reads an entry's long name and attributes into memory, however large they say they are.
struct Allowed<'a, R> {
    from: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Allowed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.from.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's headers are too large"))?);
        Ok(length)
    }
}

fn unreadable(cause: io::Error) -> Error {
    Error::failed(format!("cannot read the archive: {:.200}", printable(cause.to_string())))
        .hint("it must be a whole tar file, not compressed")
}

fn look(parent: &OwnedFd, name: &[u8]) -> Option<(FileType, Stat)> {
    let stat = at::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    Some((FileType::from_raw_mode(stat.st_mode), stat))
}

/// The files may take `room` bytes.
pub fn unpack(from: impl Read, target: &Target, mut room: Option<u64>) -> Result<Copied> {
    let Target { place: to, name, keeps_times } = target;
    let existing = to.open_parent(None).ok().and_then(|(parent, name)| look(&parent, name));
    let is_directory = matches!(existing, Some((FileType::Directory, _)));
    if name.is_none() && is_directory {
        check_replaceable(to, EntryType::Directory, Some(FileType::Directory))?;
    }
    let top = RelPath::new(name.as_deref().unwrap_or_default().as_bytes())?;
    let start = if is_directory { to.path.join_all(&top) } else { to.path.clone() };
    let made_below = &if name.is_some() { start.clone() } else { RelPath::root() };
    let place = |bytes: &[u8]| {
        let names: Vec<_> =
            bytes.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
        let path = RelPath::new(names.join(&b'/'))
            .ok()
            .filter(|path| !bytes.starts_with(b"/") && path.starts_with(&top));
        path.map(|path| to.at(start.join_all(&path.after(&top)))).ok_or_else(|| {
            Error::refused(format!(
                "the archive names {:.200}, which is outside the place that it goes to",
                printable(bytes)
            ))
            .hint("make it again with relative names that have no `..`")
        })
    };
    // A whole archive has an end marker, so the stream's own end is never reached before that.
    let from = Exactly { from: BufReader::with_capacity(BUFFER, from), left: u64::MAX };
    let allowance = Cell::new(MAX_HEADERS);
    let (mut archive, mut copied) =
        (Archive::new(Allowed { from, allowance: &allowance }), Copied::default());
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        allowance.set(entry.size().saturating_add(MAX_HEADERS));
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        if let Some(room) = &mut room {
            *room = room.checked_sub(entry.size().max(BLOCK)).ok_or_else(|| {
                Error::refused("the copy would pass the sandbox's disk limit")
                    .hint("copy less, or delete some files first")
            })?;
        }
        let location = place(&entry.path_bytes())?;
        let link = entry.link_name_bytes().unwrap_or_default().into_owned();
        let (parent, name) = location.open_parent(Some(made_below))?;
        let old = look(&parent, name);
        check_replaceable(&location, kind, old.map(|(kind, _)| kind))?;
        // Each is made under another name and then renamed.
        let draft = format!(".sandkeep-cp-{}", RunId::random()?);
        let made = match kind {
            EntryType::Directory => {
                let _ = at::mkdirat(&parent, name, mode_of(&entry) | Mode::RWXU);
                location.open_directory(Some(made_below))?;
                continue;
            }
            EntryType::Symlink => at::symlinkat(&*link, &parent, &draft).map_err(Into::into),
            EntryType::Link => {
                let first = place(&link)?;
                let (first_parent, first_name) = first.open_parent(None)?;
                at::linkat(&first_parent, first_name, &parent, &draft, AtFlags::empty())
                    .map_err(Into::into)
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                copied.bytes += entry.size();
                let old = old.map(|(_, stat)| (name, stat));
                let written = write_draft(&parent, &draft, &mut entry, old, *keeps_times);
                // The holes of a sparse file were allowed for, and never read.
                allowance.set(MAX_HEADERS);
                written
            }
            _ => {
                copied.skip(&location.path);
                continue;
            }
        };
        let placed = made.and_then(|()| Ok(at::renameat(&parent, &draft, &parent, name)?));
        let _ = at::unlinkat(&parent, &draft, AtFlags::empty());
        match placed {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(unreadable(cause)),
            placed => placed.cannot(|| format!("write {}", location.shown())),
        }?;
        copied.files += 1;
        copied.replaced += u64::from(old.is_some());
    }
    // The writer may still have padding to get rid of.
    let _ = io::copy(&mut archive.into_inner().take(BUFFER as u64), &mut io::sink());
    Ok(copied)
}

fn check_replaceable(location: &Location, new: EntryType, old: Option<FileType>) -> Result<()> {
    let shown = location.shown();
    match old {
        // The refs of the one would replace those of the other, and its commits would be lost.
        Some(_) if location.path.name() == GIT => {
            Err(Error::refused(format!("{shown} exists, and two repositories cannot be merged by a copy"))
                .hint("copy to a new directory, or name only the files; `sandkeep help cp` shows how to move commits"))
        }
        Some(FileType::Symlink) if new == EntryType::Symlink => Ok(()),
        Some(FileType::Symlink) => Err(Error::refused(format!("{shown} is a link"))
            .hint("`cp` follows no link there; name the real path, or remove the link")),
        Some(FileType::RegularFile) if new == EntryType::Directory => {
            Err(Error::refused(format!("{shown} is a file, not a directory")).hint(ELSEWHERE))
        }
        None | Some(FileType::RegularFile | FileType::Directory) => Ok(()),
        Some(_) => Err(Error::refused(format!("{shown} is a device, socket or FIFO")).hint(ELSEWHERE)),
    }
}

fn mode_of(entry: &Entry<impl Read>) -> Mode {
    Mode::from(entry.header().mode().unwrap_or(0o644) & 0o777)
}

/// `old` is the file that it will replace.
fn write_draft(
    parent: &OwnedFd,
    draft: &str,
    entry: &mut Entry<impl Read>,
    old: Option<(&[u8], Stat)>,
    keeps_time: bool,
) -> io::Result<()> {
    let mode = if old.is_some() { Mode::RUSR | Mode::WUSR } else { mode_of(entry) };
    let open = |name, flags| at::openat(parent, name, flags | OFlags::WRONLY | NO_FOLLOW, mode);
    // Where the filesystem can, it has no name until it is whole, so an interrupt leaves nothing.
    let unnamed = open(".", OFlags::TMPFILE);
    let is_unnamed = unnamed.is_ok();
    let file = File::from(unnamed.or_else(|_| open(draft, OFlags::CREATE | OFlags::EXCL))?);
    let mut writer = BufWriter::with_capacity(BUFFER.min(entry.size() as usize), &file);
    io::copy(entry, &mut writer).and_then(|_| writer.flush())?;
    if let Some((name, stat)) = old {
        copy_access(parent, name, &stat, &file)?;
    }
    if keeps_time
        && let Some(time) = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?))
    {
        file.set_modified(time)?;
    }
    if is_unnamed {
        let own = format!("/proc/self/fd/{}", file.as_raw_fd());
        at::linkat(at::CWD, own, parent, draft, AtFlags::SYMLINK_FOLLOW)?;
    }
    Ok(())
}

/// Nobody gets to read `new` who could not read the file `name`.
fn copy_access(parent: &OwnedFd, name: &[u8], old: &Stat, new: &File) -> io::Result<()> {
    let _ = at::fchown(new, Some(Uid::from_raw(old.st_uid)), None);
    let has_group = at::fchown(new, None, Some(Gid::from_raw(old.st_gid))).is_ok();
    let path = [format!("/proc/self/fd/{}/", parent.as_raw_fd()).as_bytes(), name].concat();
    let mut acl = vec![0; MAX_ACL];
    match at::lgetxattr(path, ACL, &mut acl[..]) {
        Ok(length) => at::fsetxattr(new, ACL, &acl[..length], XattrFlags::empty())?,
        // It may have got one from its directory.
        Err(_) => _ = at::fremovexattr(new, ACL),
    }
    Ok(at::fchmod(new, Mode::from(old.st_mode & if has_group { 0o777 } else { 0o707 }))?)
}
