//! Where a live run's records are kept.

use std::path::{Path, PathBuf};

use sandkeep_types::RunId;

/// One run's directory, which no sandbox can see.
#[derive(Clone, Debug)]
pub struct Directory(pub PathBuf);

/// The files of one protected path that the run has written to.
#[derive(Clone, Debug)]
pub struct HeldFiles(pub PathBuf);

impl Directory {
    pub const JOURNAL: &str = "journal";
    pub const CONTENTS: &str = "contents";
    pub const SOCKET: &str = "socket";
    pub const HELD: &str = "held";

    /// `private` is the sandbox's private directory.
    pub fn of(private: &Path, run: RunId) -> Self {
        Self(private.join("writes").join(run.to_string()))
    }

    /// Frames of [`crate::Record`]. What a committed checkpoint has taken reads as zeros.
    pub fn journal(&self) -> PathBuf {
        self.0.join(Self::JOURNAL)
    }

    pub fn contents(&self) -> PathBuf {
        self.0.join(Self::CONTENTS)
    }

    /// Each of its entries is a [`HeldFiles`].
    pub fn held(&self) -> PathBuf {
        self.0.join(Self::HELD)
    }
}

impl HeldFiles {
    /// A file that holds the protected path, relative to the workspace. Until it is there, the run
    /// has written nothing.
    pub const PATH: &str = "path";
    /// What the user had there when the run first wrote: a file, link or directory, or nothing.
    pub const BASE: &str = "base";
    /// The run's version. If it is not there, the run has deleted the path.
    pub const OWN: &str = "own";
    /// It is there while the workspace has an empty file or directory at the path, only as a mount
    /// point. A broker that ends in good order removes both.
    pub const MOUNT_POINT: &str = "mount-point";
}
