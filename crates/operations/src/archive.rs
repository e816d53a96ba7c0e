//! Files to a tar stream and back, without ever passing through a link.
//!
//! A run can plant a link in a workspace at any moment, and an archive can come from anywhere. So
//! each name is opened relative to its directory's descriptor, and none is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sandkeep_types::{Error, HostPath, IoContext, MAX_DEPTH, RelPath, Result, RunId, printable};
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

const BUFFER: usize = 256 << 10;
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
    fn shown(&self) -> String {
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
pub fn pack(from: &Location, name: Option<&OsStr>, to: impl Write) -> Result<Copied> {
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
    };
    packer.add(&parent, own_name, &RelPath::new(name.unwrap_or_default().as_bytes())?)?;
    packer.tar.into_inner().and_then(|mut to| to.flush()).cannot(|| "write the archive")?;
    Ok(packer.copied)
}

struct Packer<W: Write> {
    tar: Builder<W>,
    copied: Copied,
}

/// A file's first `left` bytes. It is an error if there are fewer, since a header has promised them.
struct Exactly<R> {
    from: R,
    left: u64,
}

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (&mut self.from).take(self.left).read(buffer)?;
        self.left -= length as u64;
        match length == 0 && self.left > 0 && !buffer.is_empty() {
            true => Err(io::Error::other("it ended early")),
            false => Ok(length),
        }
    }
}

impl<W: Write> Packer<W> {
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
        for entry in at::Dir::read_from(&directory).cannot(|| format!("list {path}"))? {
            let entry = entry.cannot(|| format!("list {path}"))?;
            let name = entry.file_name().to_bytes();
            if RelPath::is_name(name) {
                self.add(&directory, name, &path.join(name))?;
            }
        }
        Ok(())
    }

    /// Returns it if it is a directory.
    fn add_entry(
        &mut self,
        parent: &OwnedFd,
        name: &[u8],
        path: &RelPath,
    ) -> io::Result<Option<OwnedFd>> {
        let stat = match at::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            // It has gone since its directory was listed.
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

/// With `name`, the archive holds that one file or directory. As with `cp`, it goes into `to` if
/// that is a directory, and else becomes `to`. Without, all that it holds goes into `to`.
pub fn unpack(from: impl Read, to: &Location, name: Option<&OsStr>) -> Result<Copied> {
    let (parent, own_name) = to.open_parent(None)?;
    let kind = at::statat(&parent, own_name, AtFlags::SYMLINK_NOFOLLOW)
        .map(|it| FileType::from_raw_mode(it.st_mode));
    let top = RelPath::new(name.unwrap_or_default().as_bytes())?;
    let target =
        if kind == Ok(FileType::Directory) { to.path.join_all(&top) } else { to.path.clone() };
    let place = |bytes: &[u8]| {
        let names: Vec<_> =
            bytes.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
        let path = RelPath::new(names.join(&b'/'))
            .ok()
            .filter(|path| !bytes.starts_with(b"/") && path.starts_with(&top));
        path.map(|path| to.at(target.join_all(&path.after(&top)))).ok_or_else(|| {
            Error::refused(format!(
                "the archive names {:.200}, which is outside the place that it goes to",
                printable(bytes)
            ))
            .hint("make it again with relative names that have no `..`")
        })
    };
    let (mut archive, mut copied) =
        (Archive::new(BufReader::with_capacity(BUFFER, from)), Copied::default());
    let unreadable = |cause: io::Error| {
        Error::failed(format!("cannot read the archive: {:.200}", printable(cause.to_string())))
            .hint("it must be a whole tar file, not compressed")
    };
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let (kind, mode) =
            (entry.header().entry_type(), entry.header().mode().unwrap_or(0o644) & 0o777);
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        let (location, link) =
            (place(&entry.path_bytes())?, entry.link_name_bytes().unwrap_or_default().into_owned());
        let (parent, name) = location.open_parent(Some(&target))?;
        // Each is made under another name and then renamed, which replaces a link in its place.
        let draft = format!(".sandkeep-cp-{}", RunId::random()?);
        let made = match kind {
            EntryType::Directory => {
                let _ = at::mkdirat(&parent, name, Mode::from(mode | 0o700));
                location.open_directory(Some(&target))?;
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
                write_new(&parent, &draft, mode, Exactly { left: entry.size(), from: &mut entry })
            }
            _ => {
                copied.skip(&location.path);
                continue;
            }
        };
        let placed = made.and_then(|()| Ok(at::renameat(&parent, &draft, &parent, name)?));
        let _ = at::unlinkat(&parent, &draft, AtFlags::empty());
        placed.cannot(|| format!("write {}", location.shown()))?;
        copied.files += 1;
    }
    // The writer may still have padding to get rid of.
    let _ = io::copy(&mut archive.into_inner().take(BUFFER as u64), &mut io::sink());
    Ok(copied)
}

fn write_new(
    parent: &OwnedFd,
    name: &str,
    mode: u32,
    mut content: Exactly<impl Read>,
) -> io::Result<()> {
    let file = at::openat(
        parent,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_FOLLOW,
        Mode::from(mode),
    )?;
    let mut file = BufWriter::with_capacity(BUFFER.min(content.left as usize), File::from(file));
    io::copy(&mut content, &mut file).and_then(|_| file.flush())
}
