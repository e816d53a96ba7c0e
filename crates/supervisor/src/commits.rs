//! Telling whether a run made a commit, by what it added to the log of `HEAD`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

const MAX_READ: u64 = 1 << 20;

pub struct HeadLog {
    git_directory: PathBuf,
    length: u64,
}

impl HeadLog {
    /// As it is before the run.
    pub fn of(workspace: &Path) -> Self {
        let git_directory = workspace.join(".git");
        let length = git_directory.join("logs/HEAD").metadata().map_or(0, |it| it.len());
        Self { git_directory, length }
    }

    /// True also where there is no such log to tell by, as in a linked worktree.
    pub fn may_have_new_commit(&self) -> bool {
        let added = || {
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let path = self.git_directory.join("logs/HEAD");
            let (mut file, mut added) =
                (File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?), Vec::new());
            file.seek(SeekFrom::Start(self.length)).ok()?;
            file.take(MAX_READ).read_to_end(&mut added).ok().map(|_| added)
        };
        let only_moves = |line: &str| {
            let reason = line.split_once('\t').map_or("", |(_, reason)| reason);
            reason.ends_with(": Fast-forward")
                || ["clone:", "checkout:", "reset:"].iter().any(|it| reason.starts_with(it))
        };
        match added() {
            Some(added) => !String::from_utf8_lossy(&added).lines().all(only_moves),
            None => self.git_directory.exists(),
        }
    }
}
