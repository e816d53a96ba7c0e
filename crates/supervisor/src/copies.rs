//! Protected directories, of which a run sees a copy.
//!
//! The copy's files are read-only and its directories are not. So writing into a hook fails, as it
//! would on a read-only mount, while a checkout that replaces a file completes. What differs at the
//! end is offered to the user, and reaches the workspace only through `accept`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use sandkeep_protocol::snapshot::Staged;
use sandkeep_types::{IoContext, RelPath, Result};

use crate::Audience;

/// The most that one run can offer, since it all goes in one message.
const MAX_OFFERED: usize = 512 << 10;
const BYTES_PER_ENTRY: usize = 64;
/// Runtime asks for a copy only of a directory that is well within these.
const MAX_FILE: u64 = 2 << 20;
const MAX_DEPTH: usize = 32;

pub struct Copy {
    path: RelPath,
    scratch: OwnedFd,
    /// Each entry as it was put there.
    given: HashMap<RelPath, Staged>,
}

impl Copy {
    pub fn fill(path: RelPath, original: &Path, scratch: OwnedFd) -> Result<Self> {
        let mut copy = Self { path, scratch, given: HashMap::new() };
        let (top, place) = (copy.path.clone(), copy.place());
        let mut put = |entry: Staged| -> io::Result<()> {
            let below = entry.path.names().skip(top.names().count());
            let target = below.fold(place.clone(), |at, name| at.join(OsStr::from_bytes(name)));
            target.parent().map(fs::create_dir_all).transpose()?;
            if entry.is_link {
                symlink(OsStr::from_bytes(&entry.content), &target)?;
            } else {
                fs::write(&target, &entry.content)?;
                let read_only = fs::Permissions::from_mode(without_write(entry.mode).into());
                fs::set_permissions(&target, read_only)?;
            }
            copy.given.insert(entry.path.clone(), entry);
            Ok(())
        };
        walk(original, &top, 0, &mut put).cannot(|| format!("copy {top} into the sandbox"))?;
        Ok(copy)
    }

    fn place(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.scratch.as_raw_fd()).into()
    }
}

/// The files that the run added or replaced. Its processes are dead, so nothing moves meanwhile.
pub fn changed(copies: &[Copy], audience: &dyn Audience) -> Vec<Staged> {
    let (mut staged, mut size) = (Vec::new(), 0);
    for copy in copies {
        let mut offer = |entry: Staged| {
            let is_as_given = copy.given.get(&entry.path).is_some_and(|given| {
                let look = |one: &Staged| (one.is_link, without_write(one.mode));
                look(given) == look(&entry) && given.content == entry.content
            });
            if !is_as_given {
                size += entry.content.len() + entry.path.as_bytes().len() + BYTES_PER_ENTRY;
                if size > MAX_OFFERED {
                    return Err(io::Error::other(format!("it passes {} KiB", MAX_OFFERED >> 10)));
                }
                staged.push(entry);
            }
            Ok(())
        };
        if let Err(cause) = walk(&copy.place(), &copy.path, 0, &mut offer) {
            let path = &copy.path;
            audience.note(&format!(
                "dropped some of what the run wrote in the protected {path}: {cause}"
            ));
        }
    }
    staged
}

fn without_write(mode: u16) -> u16 {
    mode & 0o555
}

/// Visits files and links, following none. Git's sample hooks would only slow every start.
fn walk(
    dir: &Path,
    path: &RelPath,
    depth: usize,
    visit: &mut dyn FnMut(Staged) -> io::Result<()>,
) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (name, kind) = (entry.file_name(), entry.file_type()?);
        if path.name() == b"hooks" && name.as_bytes().ends_with(b".sample") {
            continue;
        }
        let (path, mut content) = (path.join(name.as_bytes()), Vec::new());
        if kind.is_dir() && depth < MAX_DEPTH {
            walk(&entry.path(), &path, depth + 1, visit)?;
        } else if kind.is_symlink() {
            let content = fs::read_link(entry.path())?.into_os_string().into_vec().into();
            visit(Staged { path, mode: 0o777, is_link: true, content })?;
        } else if kind.is_file() {
            File::open(entry.path())?.take(MAX_FILE).read_to_end(&mut content)?;
            let mode = (entry.metadata()?.mode() & 0o777) as u16;
            visit(Staged { path, mode, is_link: false, content: content.into() })?;
        }
    }
    Ok(())
}
