//! Files to a tar stream and back, without ever passing through a link.
//!
//! A run can plant a link in a workspace at any moment, and an archive can come from anywhere. So
//! each name is opened relative to its directory's descriptor, and none is followed.

mod unpack;
pub mod volume;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sandkeep_types::{Error, HostPath, IoContext, MAX_DEPTH, RelPath, Result, printable};
use serde::{Deserialize, Serialize};
use tar::{Builder, EntryType, Header};

pub use self::unpack::{Target, unpack};

const BUFFER: usize = 256 << 10;
const GIT: &[u8] = b".git";
const NO_FOLLOW: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

/// A place beneath `top`. Links are followed on the way to `top`, and no further.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    pub top: HostPath,
    pub path: RelPath,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Copied {
    pub files: u64,
    pub bytes: u64,
    /// How many of the files took the place of one.
    pub replaced: u64,
    /// The first of what is no file, directory or link.
    pub skipped: Vec<RelPath>,
}

impl Copied {
    fn skip(&mut self, path: &RelPath) {
        self.skipped.extend((self.skipped.len() < 100).then(|| path.clone()));
    }
}

/// One of this process's standard streams, without the buffering by line.
pub fn standard(stream: impl AsFd) -> Result<File> {
    stream.as_fd().try_clone_to_owned().map(Into::into).cannot(|| "copy a descriptor")
}

impl Location {
    pub fn shown(&self) -> String {
        printable(self.path.under(&self.top).as_os_str().as_bytes())
    }

    fn at(&self, path: RelPath) -> Self {
        Self { top: self.top.clone(), path }
    }

    /// Directories beneath `made_below` are made if they are missing.
    fn open_directory(&self, made_below: Option<&RelPath>) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut directory =
            at::open(&*self.top, flags, Mode::empty()).cannot(|| format!("open {}", self.top))?;
        let mut reached = self.at(RelPath::root());
        for name in self.path.names() {
            reached.path = reached.path.join(name);
            if made_below.is_some_and(|top| reached.path.starts_with(top)) {
                let _ = at::mkdirat(&directory, name, Mode::from(0o777));
            }
            directory = at::openat(&directory, name, flags | NO_FOLLOW, Mode::empty()).map_err(
                |cause| match cause {
                    Errno::NOTDIR | Errno::LOOP => Error::refused(format!(
                        "{} is a link or a file, not a directory",
                        reached.shown()
                    ))
                    .hint("`cp` follows no link there; name the real path"),
                    cause => Error::io(format!("open {}", reached.shown()), cause),
                },
            )?;
        }
        Ok(directory)
    }

    /// Its directory, and its name there.
    fn open_parent(&self, made_below: Option<&RelPath>) -> Result<(OwnedFd, &[u8])> {
        let name = if self.path.is_root() { b"." } else { self.path.name() };
        Ok((self.at(self.path.parent().unwrap_or_default()).open_directory(made_below)?, name))
    }
}

/// Writes `from` as `name`. Without a name, it writes only what that directory holds.
/// `is_wanted` gets each path within the archive.
pub fn pack(
    from: &Location,
    name: Option<&OsStr>,
    is_wanted: &mut dyn FnMut(&RelPath) -> bool,
    to: impl Write,
) -> Result<Copied> {
    let (parent, own_name) = from.open_parent(None)?;
    let kind = at::statat(&parent, own_name, AtFlags::SYMLINK_NOFOLLOW)
        .map(|it| FileType::from_raw_mode(it.st_mode));
    match kind.cannot(|| format!("read {}", from.shown()))? {
        FileType::Directory => {}
        FileType::RegularFile if name.is_some() => {}
        FileType::Symlink => {
            let target = at::readlinkat(&parent, own_name, Vec::new()).unwrap_or_default();
            return Err(Error::refused(format!(
                "{} is a link to {}",
                from.shown(),
                printable(target.as_bytes())
            ))
            .hint("a run may have made it, so `cp` does not follow it; name the real path"));
        }
        _ => {
            return Err(Error::refused(format!(
                "{} is not a directory or a regular file",
                from.shown()
            )));
        }
    }
    let mut packer = Packer {
        tar: Builder::new(BufWriter::with_capacity(BUFFER, to)),
        copied: Copied::default(),
        is_wanted,
    };
    packer.add(&parent, own_name, &RelPath::new(name.unwrap_or_default().as_bytes())?)?;
    packer.tar.into_inner().and_then(|mut to| to.flush()).cannot(|| "write the archive")?;
    Ok(packer.copied)
}

struct Packer<'a, W: Write> {
    tar: Builder<W>,
    is_wanted: &'a mut dyn FnMut(&RelPath) -> bool,
    copied: Copied,
}

/// The first `left` bytes. It is an error if there are fewer.
struct Exactly<R> {
    from: R,
    left: u64,
}

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (&mut self.from).take(self.left).read(buffer)?;
        self.left -= length as u64;
        match length == 0 && self.left > 0 && !buffer.is_empty() {
            true => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it ended early")),
            false => Ok(length),
        }
    }
}

impl<W: Write> Packer<'_, W> {
    fn add(&mut self, parent: &OwnedFd, name: &[u8], path: &RelPath) -> Result<()> {
        let Some(directory) =
            self.add_entry(parent, name, path).cannot(|| format!("copy {path}"))?
        else {
            return Ok(());
        };
        if path.names().count() >= MAX_DEPTH {
            return Err(Error::refused(format!(
                "{path} is nested more than {MAX_DEPTH} directories deep"
            )));
        }
        // A repository goes first, so that a receiver which refuses it has overwritten nothing yet.
        self.add_if_wanted(&directory, GIT, path)?;
        for entry in at::Dir::read_from(&directory).cannot(|| format!("list {path}"))? {
            let entry = entry.cannot(|| format!("list {path}"))?;
            let name = entry.file_name().to_bytes();
            if RelPath::is_name(name) && name != GIT {
                self.add_if_wanted(&directory, name, path)?;
            }
        }
        Ok(())
    }

    fn add_if_wanted(&mut self, parent: &OwnedFd, name: &[u8], within: &RelPath) -> Result<()> {
        let path = within.join(name);
        if (self.is_wanted)(&path) { self.add(parent, name, &path) } else { Ok(()) }
    }

    /// Returns it if it is a directory.
    fn add_entry(
        &mut self,
        parent: &OwnedFd,
        name: &[u8],
        path: &RelPath,
    ) -> io::Result<Option<OwnedFd>> {
        let stat = match at::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            // It has gone since its directory was listed, or that is no repository.
            Err(Errno::NOENT) => return Ok(None),
            stat => stat?,
        };
        let open = || {
            at::openat(parent, name, OFlags::RDONLY | OFlags::NONBLOCK | NO_FOLLOW, Mode::empty())
        };
        let (mut header, name_in_archive) = (Header::new_gnu(), OsStr::from_bytes(path.as_bytes()));
        header.set_mode(stat.st_mode & 0o777);
        header.set_mtime(stat.st_mtime.try_into().unwrap_or(0));
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                header.set_entry_type(EntryType::Directory);
                if !path.is_root() {
                    self.tar.append_data(&mut header, name_in_archive, io::empty())?;
                }
                return Ok(Some(open()?));
            }
            FileType::Symlink => {
                header.set_entry_type(EntryType::Symlink);
                let target = at::readlinkat(parent, name, Vec::new())?;
                self.tar.append_link(
                    &mut header,
                    name_in_archive,
                    OsStr::from_bytes(target.as_bytes()),
                )?;
            }
            FileType::RegularFile => {
                let file = File::from(open()?);
                let left = file.metadata()?.len();
                header.set_size(left);
                let from = BufReader::with_capacity(BUFFER.min(left as usize), file);
                self.tar.append_data(&mut header, name_in_archive, Exactly { from, left })?;
                self.copied.bytes += left;
            }
            _ => {
                self.copied.skip(path);
                return Ok(None);
            }
        }
        self.copied.files += 1;
        Ok(None)
    }
}
