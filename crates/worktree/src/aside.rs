//! Making something harmless that no snapshot holds, and that so may not be deleted.

use std::os::fd::AsFd;

use rustix::fs::renameat;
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
