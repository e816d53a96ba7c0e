//! A sandbox's disk limit. Only root can set a filesystem's quotas, so the directories are measured.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sandkeep_service::blocking;

const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// What a run may add to a sandbox that was past its limit already, so that it can clean up.
const SLACK: u64 = 4 << 20;
/// Those of a sandbox's private directory that its runs write.
const WRITTEN: [&str; 5] = ["caches", "home", "tmp", "tools", "var-tmp"];

/// The bytes that the sandbox's files take. No link is followed.
pub fn disk_used(workspace: &Path, private: Option<&Path>) -> u64 {
    let private = private.iter().flat_map(|private| WRITTEN.map(|name| private.join(name)));
    let (mut pending, mut linked, mut total) =
        (Vec::from_iter(private.chain([workspace.into()])), HashSet::new(), 0);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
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

/// Returns once the run has taken the sandbox past `limit`.
pub async fn passed(workspace: PathBuf, private: PathBuf, limit: u64) {
    let (mut allowed, mut free) = (u64::MAX, None);
    loop {
        let began = Instant::now();
        let now = rustix::fs::statvfs(&workspace).ok().map(|disk| disk.f_bfree);
        if now.is_none() || std::mem::replace(&mut free, now) != now {
            let (workspace, private) = (workspace.clone(), private.clone());
            let used =
                blocking(move || Ok(disk_used(&workspace, Some(&private)))).await.unwrap_or(0);
            if used > allowed {
                return;
            }
            allowed = allowed.min(if used > limit { used + SLACK } else { limit });
        }
        tokio::time::sleep(LOOK_AGAIN.max(began.elapsed() * 10)).await;
    }
}
