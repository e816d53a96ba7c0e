//! How much disk a sandbox takes. Only root can set a filesystem's quotas, so its directories are measured.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytesize::ByteSize;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::MeasureDisk;
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_types::{Error, Result};

use crate::Runtime;

/// Those of a sandbox's private directory that its runs write.
const WRITTEN: [&str; 5] = ["caches", "home", "tmp", "tools", "var-tmp"];

/// No link is followed. What lies too deep to be measured counts as more than any limit.
fn bytes_beneath(mut pending: Vec<PathBuf>) -> u64 {
    let (mut linked, mut total) = (HashSet::new(), 0);
    while let Some(directory) = pending.pop() {
        let entries = match fs::read_dir(directory) {
            Err(cause) if cause.kind() == ErrorKind::InvalidFilename => return u64::MAX,
            entries => entries.into_iter().flatten().flatten(),
        };
        for entry in entries {
            let Ok(found) = entry.metadata() else { continue };
            if found.is_dir() {
                pending.push(entry.path());
            } else if found.nlink() > 1 && !linked.insert(found.ino()) {
                continue;
            }
            total += found.blocks() * 512;
        }
    }
    total
}

impl Runtime {
    pub async fn measure_disk(self: Arc<Self>, _: Link, call: MeasureDisk) -> Result<u64> {
        self.disk_used(call).await
    }

    async fn disk_used(&self, MeasureDisk { workspace, sandbox }: MeasureDisk) -> Result<u64> {
        let private = sandbox
            .into_iter()
            .flat_map(|id| WRITTEN.map(|name| self.private_dir_of(id).join(name)));
        let directories = private.chain([workspace.to_path_buf()]).collect();
        blocking(move || Ok(bytes_beneath(directories))).await
    }

    /// A sandbox that is past its limit can still run a command that cleans up. But each short one could
    /// add a little before it is measured, so at twice the limit none starts.
    pub async fn require_disk_room(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(limit) = sandbox.settings.disk else { return Ok(()) };
        match self.disk_used(MeasureDisk::of(sandbox)).await? / 2 <= limit {
            true => Ok(()),
            false => Err(Error::refused(format!(
                "{} takes more than twice its disk limit of {}",
                sandbox.name,
                ByteSize(limit)
            ))
            .hint("undo the steps that filled it, or destroy it")),
        }
    }
}
