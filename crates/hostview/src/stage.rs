//! Puts on the host's disk what a container's plan names, since an engine mounts only by path.
//!
//! ```text
//! container/            Sandkeep's own directory inside, with the mount points in it
//! container/runs/SLOT/  what belongs to one run, and so must not take a mount
//! files/DIGEST          a file that is mounted elsewhere
//! seats/SLOT/lock       held by the run in that slot
//! ```

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags, mkdirat, openat};
use sandkeep_confine::container_init::{
    self, CONTROL_DIR, HOME, MAX_SLOTS, OWN_DIRECTORY, OWN_ON_HOST,
};
use sandkeep_confine::{Mount, MountAccess, MountKind};
use sandkeep_types::{Digest, HostPath, IoContext, Result};

use crate::container::moved;
use crate::host::entries;
use crate::private::{self, open_parent};
use crate::shown;

/// A file that no run has wanted for this long is removed.
const STALE: Duration = Duration::from_secs(24 * 60 * 60);

/// A number that no other live run has, for as long as the file is kept.
pub fn take_slot(directory: &Path) -> Result<(u8, File)> {
    let (number, lock) = private::take_number(&directory.join("seats"), MAX_SLOTS.into())?;
    Ok((number as u8, lock))
}

pub struct Staged {
    /// Only binds and tmpfs.
    pub mounts: Vec<Mount>,
    pub control_dir: PathBuf,
    /// The directory of the plan's feed.
    pub feed: Option<OwnedFd>,
}

/// Adds Sandkeep's own directory and program.
pub fn stage(private: &Path, slot: u8, mounts: &[Mount]) -> Result<Staged> {
    private::make_directory(private)?;
    let private = &private.canonicalize().cannot(|| format!("look up {}", shown(private)))?;
    let own = private.join(OWN_ON_HOST);
    let on_host = |path: &Path| moved(path, OWN_DIRECTORY.as_ref(), &own);
    let slot = container_init::slot_directory(slot);
    let _ = on_host(&slot).map(fs::remove_dir_all);
    make_public(&own).cannot(|| format!("create {}", shown(&own)))?;
    private::make_directory(&own.join(CONTROL_DIR))?;

    let bind = |source: PathBuf, access| -> Result<_> {
        Ok(MountKind::Bind { source: HostPath::new(source)?, access })
    };
    let mut all = vec![Mount {
        target: HostPath::new(OWN_DIRECTORY)?,
        kind: bind(own.clone(), MountAccess::Read)?,
    }];
    let mut feed = None;
    for Mount { target, kind } in container_init::Program::find()?.mounts.iter().chain(mounts) {
        let action = || format!("prepare {target} for the container");
        let kind = match (kind, on_host(target).filter(|_| target.starts_with(&slot))) {
            (MountKind::File { content }, Some(path)) => {
                write_public(&path, content).cannot(action)?;
                continue;
            }
            (MountKind::Symlink { to }, Some(path)) => {
                link(to, &path).cannot(action)?;
                continue;
            }
            (MountKind::Feed, Some(path)) => {
                feed = Some(
                    make_public(&path).and_then(|()| File::open(&path)).cannot(action)?.into(),
                );
                continue;
            }
            (MountKind::File { content }, None) => {
                bind(keep(&private.join("files"), content).cannot(action)?, MountAccess::Read)?
            }
            (MountKind::Private { source }, _) => bind(source.to_path_buf(), MountAccess::Write)?,
            (kind, _) => kind.clone(),
        };
        // The engine can make none in a read-only directory, and would make one in the home as root.
        let is_file = matches!(&kind, MountKind::Bind { source, .. } if !source.is_dir());
        match (
            target.strip_prefix(HOME).ok().filter(|rest| rest.parent().is_some()),
            on_host(target),
        ) {
            (Some(rest), _) => drop(make_in_home(&private.join(private::HOME), rest, is_file)),
            (None, Some(path)) if path.exists() => {}
            (None, Some(path)) if is_file => write_public(&path, b"").cannot(action)?,
            (None, Some(path)) => make_public(&path).cannot(action)?,
            (None, None) => {}
        }
        all.push(Mount { target: target.clone(), kind });
    }
    Ok(Staged { mounts: all, control_dir: own.join(CONTROL_DIR), feed })
}

/// For any user of the container, whatever the umask. The sandbox's directory keeps the host's out.
fn make_public(directory: &Path) -> io::Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    directory.parent().map(make_public).transpose()?;
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o755))
}

fn write_public(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map(make_public).transpose()?;
    fs::write(path, content)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

fn link(to: &OsString, path: &Path) -> io::Result<()> {
    path.parent().map(make_public).transpose()?;
    symlink(to, path)
}

/// The same content is always the same file, so the container need not be made again for it.
fn keep(files: &Path, content: &[u8]) -> io::Result<PathBuf> {
    let path = files.join(format!("{:.32}", Digest::of(content)));
    if let Ok(file) = File::open(&path) {
        return file.set_modified(std::time::SystemTime::now()).map(|()| path);
    }
    for (old, _) in entries(files) {
        let age = old.metadata().and_then(|found| found.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age > STALE) {
            let _ = fs::remove_file(old);
        }
    }
    let staged = files.join(format!(".{}", std::process::id()));
    write_public(&staged, content)?;
    if content.starts_with(b"#!") {
        fs::set_permissions(&staged, fs::Permissions::from_mode(0o755))?;
    }
    // Not by renaming, which would take the file from under a run that was a moment quicker.
    let linked = fs::hard_link(&staged, &path);
    fs::remove_file(staged)?;
    if path.exists() { Ok(path) } else { linked.map(|()| path) }
}

fn make_in_home(home: &Path, path: &Path, is_file: bool) -> io::Result<()> {
    let (directory, name) = open_parent(home, path)?;
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(match is_file {
        true => openat(directory, name, flags, Mode::RUSR | Mode::WUSR).map(drop),
        false => mkdirat(directory, name, Mode::RWXU),
    }?)
}
