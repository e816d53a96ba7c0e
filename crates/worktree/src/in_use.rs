//! Files that a process is writing. To replace one would send its later writes to a deleted file.

use std::collections::HashMap;
use std::os::fd::AsFd;

use rustix::fs::fstat;
use sandkeep_confine::{FileId, has_writer, writers_of};
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, some_of};

use crate::fsutil::{open_beneath, open_file, open_workspace};

/// Fails, and names the process, if one has any of `files` open or mapped for writing.
pub fn refuse_files_in_use(workspace: &HostPath, files: &[RelPath]) -> Result<()> {
    let root = open_workspace(workspace).cannot(|| format!("open the workspace {workspace}"))?;
    let (mut suspects, mut busy) = (HashMap::new(), Vec::new());
    for siblings in files.chunk_by(|a, b| a.parent() == b.parent()) {
        // What cannot be opened has changed since the scan, which the write-back finds.
        let Ok(dir) = open_beneath(root.as_fd(), &siblings[0].parent().unwrap_or_default()) else {
            continue;
        };
        for path in siblings {
            let Ok(file) = open_file(&dir, path.name()) else { continue };
            let answer = has_writer(file.as_fd());
            if answer != Some(false)
                && let Ok(stat) = fstat(&file)
            {
                suspects.insert(FileId { device: stat.st_dev, inode: stat.st_ino }, path);
                busy.extend(answer.map(|_| path));
            }
        }
    }
    if suspects.is_empty() {
        return Ok(());
    }
    let writers =
        writers_of(suspects.keys().copied().collect()).cannot(|| "look for files in use")?;
    let named = writers.iter().filter_map(|writer| {
        let (program, pid, path) = (&writer.program, writer.pid, suspects.get(&writer.file)?);
        Some(format!("{program} (process {pid}) has {path} open for writing"))
    });
    let message = match (&*named.collect::<Vec<_>>(), &*busy) {
        ([], []) => return Ok(()),
        ([], paths) => format!("another user's process has {} open for writing", some_of(paths)),
        (named, _) => some_of(named),
    };
    Err(Error::conflict(format!("nothing was changed: {message}")).hint(
        "what it wrote from now on would be lost, so stop it and try again; or, for an undo, name the other paths after `--`",
    ))
}
