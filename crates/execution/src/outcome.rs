//! How a run ended.

use std::time::Duration;

use sandkeep_types::{Error, HostPath};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub end: End,
    /// Read-only guarded files beside which `NAME.lock` was made and then removed: the trace that
    /// git leaves when it fails to save one.
    #[serde(default)]
    pub refused_rewrites: Vec<HostPath>,
    /// The first paths beside the workspace that the run was not let create.
    #[serde(default)]
    pub refused_beside: Vec<HostPath>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Exited(u8),
    Signalled(u8),
    TimedOut(Duration),
    NotFound(Error),
    NotExecutable(Error),
    /// Killed for passing this many bytes.
    MemoryLimit(u64),
    /// Killed for passing this many processes and threads.
    ProcessLimit(u64),
    /// Stopped, since its sandbox takes more than this many bytes of disk.
    DiskLimit(u64),
}

impl End {
    /// The status that a shell, or `timeout`, would report.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Exited(code) => *code,
            Self::Signalled(signal) => signal.saturating_add(128),
            Self::TimedOut(_) => 124,
            Self::NotExecutable(_) => 126,
            Self::NotFound(_) => 127,
            Self::MemoryLimit(_) | Self::ProcessLimit(_) | Self::DiskLimit(_) => 137,
        }
    }

    /// What to tell the user, where the command could not speak for itself.
    pub fn explanation(&self) -> Option<Error> {
        let stopped = |why: String, option: &str| {
            Error::failed(format!("stopped the command: {why}"))
                .hint(format!("raise `{option}` if it needs more"))
        };
        match self {
            Self::Exited(_) | Self::Signalled(_) => None,
            Self::NotFound(error) | Self::NotExecutable(error) => Some(error.clone()),
            Self::TimedOut(limit) => {
                Some(stopped(format!("it timed out after {limit:?}"), "--timeout"))
            }
            Self::MemoryLimit(bytes) => {
                let mebibytes = (*bytes as f64 / 1024.0 / 102.4).round() / 10.0;
                Some(stopped(format!("it passed the memory limit of {mebibytes} MiB"), "--memory"))
            }
            Self::DiskLimit(bytes) => Some(
                Error::failed(format!(
                    "stopped the command: the sandbox passed its disk limit of {} MiB",
                    bytes >> 20
                ))
                .hint("delete some files; a command that adds none still runs"),
            ),
            Self::ProcessLimit(limit) => Some(stopped(
                format!("it passed the process limit of {limit}, which counts threads too"),
                "--pids",
            )),
        }
    }
}
