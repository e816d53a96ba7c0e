//! Which processes have some files open or mapped for writing.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use sandkeep_types::printable;
use serde::{Deserialize, Serialize};

use crate::helper::{self, Done, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Writer {
    pub file: FileId,
    pub pid: u32,
    /// Safe to print.
    pub program: String,
}

/// Among the processes that this user may look into, with one of its files for each.
pub fn writers_of(files: Vec<FileId>) -> io::Result<Vec<Writer>> {
    match helper::ask(&Task::FindWriters(files), None)? {
        Done::Found(writers) => Ok(writers),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

pub(crate) fn search(files: &[FileId]) -> Vec<Writer> {
    let files: HashSet<_> = files.iter().copied().collect();
    let writer = |process: fs::DirEntry| {
        let (pid, path) = (process.file_name().to_str()?.parse().ok()?, process.path());
        let file = opened(&path, &files).or_else(|| mapped(&path, &files))?;
        Some(Writer {
            file,
            pid,
            program: printable(fs::read(path.join("comm")).ok()?.trim_ascii_end()),
        })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(writer).collect()
}

fn id_of(path: impl AsRef<Path>) -> Option<FileId> {
    fs::metadata(path).ok().map(|about| FileId { device: about.dev(), inode: about.ino() })
}

fn opened(process: &Path, files: &HashSet<FileId>) -> Option<FileId> {
    // The mode of a descriptor's link says how it was opened.
    let is_for_writing =
        |link: &fs::DirEntry| link.metadata().is_ok_and(|it| it.mode() & 0o200 != 0);
    let links = fs::read_dir(process.join("fd")).ok()?.flatten().filter(is_for_writing);
    links.filter_map(|link| id_of(link.path())).find(|id| files.contains(id))
}

fn mapped(process: &Path, files: &HashSet<FileId>) -> Option<FileId> {
    let maps = fs::read(process.join("maps")).ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let [_, rights, _, _, _, path] = *Vec::from_iter(line.splitn(6, ' ')) else { return None };
        let is_shared_write = matches!(rights.as_bytes(), [_, b'w', _, b's']);
        is_shared_write.then(|| id_of(path.trim_start()))?.filter(|id| files.contains(id))
    })
}
