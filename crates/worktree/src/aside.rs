//! Changes to entries that no snapshot holds, made so that no content is lost.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, renameat, statat, unlinkat};
use rustix::io::Errno;
use sandkeep_fault::point;
use sandkeep_types::{HostPath, IoContext, RelPath, RestoreId, Result};

use crate::fsutil::{open_beneath, open_workspace};

/// Renames `path` and returns its new path, unless it is not there. A `.git` stays in its directory.
/// Anything else goes to the top, since among hooks any name would be one.
pub fn rename_aside(workspace: &HostPath, path: &RelPath) -> Result<Option<RelPath>> {
    let parent = path.parent().unwrap_or_default();
    let stem = path.name().get(..200).unwrap_or(path.name());
    let name = [stem, format!(".set-aside-{:.8}", RestoreId::random()?).as_bytes()].concat();
    let place = if path.name() == b".git" { parent.clone() } else { RelPath::root() };
    let rename = || {
        let root = open_workspace(workspace)?;
        let [from, to] = [&parent, &place].map(|dir| open_beneath(root.as_fd(), dir));
        point("rename aside")?;
        renameat(from?, path.name(), to?, &*name)
    };
    match rename() {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        renamed => {
            renamed.cannot(|| format!("move {path} aside")).map(|()| Some(place.join(&name)))
        }
    }
}

/// Removes `path` if it is an empty file or directory.
pub fn remove_if_empty(workspace: &HostPath, path: &RelPath) -> Result<()> {
    let remove = || {
        let root = open_workspace(workspace)?;
        let parent = open_beneath(root.as_fd(), &path.parent().unwrap_or_default())?;
        let stat = statat(&parent, path.name(), AtFlags::SYMLINK_NOFOLLOW)?;
        point("remove a mount point")?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => unlinkat(&parent, path.name(), AtFlags::REMOVEDIR),
            FileType::RegularFile if stat.st_size == 0 => {
                unlinkat(&parent, path.name(), AtFlags::empty())
            }
            _ => Ok(()),
        }
    };
    match remove() {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NOTEMPTY) => Ok(()),
        removed => removed.cannot(|| format!("remove the empty {path}")),
    }
}
