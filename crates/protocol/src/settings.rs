//! What is said of a sandbox beside its files and policy: labels, limits and a time to live.

use std::collections::BTreeMap;

use sandkeep_types::{Error, HostPath, Result, SandboxId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::runtime::Sandbox;
use crate::{calls, messages};

const MAX_LABEL_BYTES: usize = 16 << 10;

/// How a sandbox stops. Its runs are stopped first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// It starts no run until it is resumed.
    Pause,
    /// Its snapshots go too, unless one was taken by hand.
    Discard,
    #[default]
    #[serde(other)]
    Destroy,
}

/// Who may reach a hosted sandbox's ports through a gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortAccess {
    /// Whoever knows the sandbox's id.
    Public,
    /// Whoever has its traffic token, in the host name or in a header.
    #[default]
    Link,
    /// The same, in a header only.
    #[serde(other)]
    Header,
}

messages! {
    #[derive(Default, PartialEq, Eq)]
    Settings {
        #[serde(default)]
        labels: BTreeMap<String, String>,
        #[serde(default)]
        expires_at: Option<Timestamp>,
        /// `destroy`, `pause`, or `discard`, which also deletes its snapshots unless one was taken by hand.
        #[serde(default)]
        on_expiry: Ending,
        #[serde(default)]
        paused: bool,
        /// A request through a gateway resumes it.
        #[serde(default)]
        resumes: bool,
        /// These two bound each of its runs.
        #[serde(default)]
        cpus: Option<u32>,
        #[serde(default)]
        memory: Option<u64>,
        /// Bytes, over its workspace and its private directories.
        #[serde(default)]
        disk: Option<u64>,
        /// What a gateway made it from.
        #[serde(default)]
        template: Option<String>,
        /// `link`, `header` or `public`.
        #[serde(default)]
        port_access: PortAccess,
    }

    /// Sets when the sandbox ends, and resumes it if it is paused.
    Prolong { sandbox: SandboxId, expires_at: Option<Timestamp> }

    /// The bytes that a workspace takes, with the private directories of its sandbox.
    MeasureDisk { workspace: HostPath, sandbox: Option<SandboxId> }

    /// Stops its runs, and then ends it.
    EndSandbox { sandbox: SandboxId, ending: Ending }
}

impl MeasureDisk {
    pub fn of(sandbox: &Sandbox) -> Self {
        Self { workspace: sandbox.workspace.clone(), sandbox: Some(sandbox.id) }
    }
}

impl Settings {
    pub fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|at| at <= Timestamp::now())
    }

    pub fn can_run(&self) -> bool {
        !self.paused && !self.has_expired()
    }

    pub fn check(&self) -> Result<()> {
        let labels = self.labels.iter().map(|(key, value)| key.len() + value.len() + 8);
        if labels.sum::<usize>() + self.template.as_ref().map_or(0, String::len) > MAX_LABEL_BYTES {
            let limit = MAX_LABEL_BYTES >> 10;
            return Err(Error::usage(format!("a sandbox's labels may take {limit} KiB together")));
        }
        match [self.cpus.map(u64::from), self.memory, self.disk].contains(&Some(0)) {
            true => Err(Error::usage("a limit of 0 leaves no room for a command")),
            false => Ok(()),
        }
    }
}

calls! { Runtime:
    Prolong = "prolong" -> Sandbox;
    MeasureDisk = "measure_disk" -> u64;
    EndSandbox =  "end_sandbox" -> ();
}
