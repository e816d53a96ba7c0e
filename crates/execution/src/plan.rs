//! What a confined command sees, as plain data.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use sandkeep_types::{HostPath, RelPath, printable};
use serde::{Deserialize, Serialize};

/// A command and its whole world.
///
/// The root starts as a read-only directory that holds a fresh `/proc`, a minimal `/dev` with its
/// own terminals and `/dev/shm`, and a read-only `/sys`. No path in a plan may pass through a
/// symlink: one that does is an error, since the link may have been planted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfinementPlan {
    /// Made in this order, so a parent goes before what lies beneath it.
    pub mounts: Vec<Mount>,
    /// Put in place after the mounts. The order does not matter.
    #[serde(default)]
    pub guards: Vec<MountGuard>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: HostPath,
    pub argv: Vec<OsString>,
    #[serde(default)]
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub target: HostPath,
    pub kind: MountKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountKind {
    /// A file or directory of the host. Nothing is ever created in it, so the targets of mounts
    /// beneath it must exist.
    Bind {
        source: HostPath,
        access: MountAccess,
    },
    /// A file of the host, read-only. If the host renames another onto it, that one shows instead.
    Followed {
        source: HostPath,
    },
    /// A writable host directory that belongs to the sandbox. Mount points are made in it, and
    /// whatever stands in their way is renamed.
    Private {
        source: HostPath,
    },
    /// Empty, writable, and gone with the run.
    Tmpfs,
    /// A tmpfs that is read-only inside, and that the supervisor writes through
    /// a descriptor while the run lasts. The run may connect to sockets there.
    Feed,
    /// A file of an earlier feed, by its path there. It is empty until the supervisor writes it.
    FeedFile {
        source: HostPath,
    },
    /// Shows `part` of `lower`; changes go to that part of `upper`, which must exist. `work` is the
    /// kernel's, on the same filesystem. No two live runs may share either, but mounts of one plan
    /// may share all three, which is much quicker than an overlay each.
    Overlay {
        lower: HostPath,
        upper: HostPath,
        work: HostPath,
        part: RelPath,
        fallback: Fallback,
    },
    /// Hides what is there, if anything is. Later mounts may lie beneath a masked directory.
    Mask,
    Symlink {
        to: OsString,
    },
    /// A small read-only file.
    File {
        #[serde(with = "serde_bytes")]
        content: Vec<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountAccess {
    Read,
    Write,
    /// A Unix socket that may be connected to.
    Socket,
    /// A device, or a directory of them.
    Device,
}

/// What stands in for an overlay that the kernel refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fallback {
    /// A private directory, without the host's content.
    Empty,
    /// The host's content, read-only.
    ReadOnly,
}

/// A rule for an existing path beneath a bind. It is put back if the host replaces the path, and
/// the path's parents cannot be renamed or removed. A guard whose path is absent is skipped; where
/// a parent is a symlink, that link is made read-only instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountGuard {
    pub path: HostPath,
    pub kind: MountGuardKind,
    /// What `stat` is to show of a hidden file. Without it, the file seems empty.
    #[serde(default)]
    pub shown: Option<ShownStat>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShownStat {
    pub size: u32,
    /// Seconds and nanoseconds.
    pub modified: (u32, u32),
    pub is_executable: bool,
}

/// Of two guards on one path, the later in this list holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountGuardKind {
    /// Opens a path beneath a read-only guard again.
    Writable,
    ReadOnly,
    /// It cannot be opened, listed or passed through.
    Hidden,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Bytes, over all processes and temporary files.
    pub memory: Option<u64>,
    /// Processes and threads at one time.
    pub pids: Option<u64>,
    pub timeout: Option<Duration>,
    /// How many processors it may run on.
    pub cpus: Option<u32>,
    /// Bytes, over the sandbox's directories. No one file can be larger.
    pub disk: Option<u64>,
}

/// What a part of the supervisor, such as the proxy, needs to have placed in a plan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlanAdditions {
    pub env: Vec<(OsString, OsString)>,
    /// Each stands in for the host's file at that path, which may be a link.
    pub files: Vec<(HostPath, Vec<u8>)>,
    /// The targets of [`MountKind::Feed`]s.
    pub feeds: Vec<HostPath>,
    /// As `files`, with a [`MountKind::FeedFile`] for each.
    pub feed_files: Vec<(HostPath, HostPath)>,
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, source) = match &self.kind {
            MountKind::Bind { source, access } => {
                let kind = match access {
                    MountAccess::Read => "read",
                    MountAccess::Write => "write",
                    MountAccess::Socket => "socket",
                    MountAccess::Device => "device",
                };
                (kind, Some(source.clone()))
            }
            MountKind::Followed { source } => ("read", Some(source.clone())),
            MountKind::Private { source } => ("private", Some(source.clone())),
            MountKind::Tmpfs => ("tmpfs", None),

            MountKind::Feed => ("feed", None),
            MountKind::Overlay { lower, part, .. } => {
                ("overlay", HostPath::new(part.under(lower)).ok())
            }
            MountKind::Mask => ("mask", None),
            MountKind::File { .. } | MountKind::FeedFile { .. } => ("file", None),
            MountKind::Symlink { to } => {
                return write!(f, "symlink  {} -> {}", self.target, printable(to.as_bytes()));
            }
        };
        write!(f, "{kind:8} {}", self.target)?;
        match source {
            Some(source) if source != self.target => write!(f, " from {source}"),
            _ => Ok(()),
        }
    }
}

/// One line for each mount and guard. Of the environment it shows only the names.
impl fmt::Display for ConfinementPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for mount in &self.mounts {
            writeln!(f, "{mount}")?;
        }
        for MountGuard { path, kind, .. } in &self.guards {
            let kind = match kind {
                MountGuardKind::Writable => "writable",

                MountGuardKind::ReadOnly => "read-only",
                MountGuardKind::Hidden => "hidden",
            };
            writeln!(f, "guard    {path} {kind}")?;
        }
        let names: Vec<_> = self.env.iter().map(|(name, _)| printable(name.as_bytes())).collect();
        let words: Vec<_> = self.argv.iter().map(|word| printable(word.as_bytes())).collect();
        writeln!(f, "env      {}", names.join(" "))?;
        writeln!(f, "cwd      {}", self.cwd)?;
        writeln!(f, "run      {}", words.join(" "))
    }
}
