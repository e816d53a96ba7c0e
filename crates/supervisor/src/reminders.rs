//! Telling the model that a file which it has written waits for the user's `accept`.
//!
//! The paths are known before a call. The note follows it, since only then do all agents take one.

use std::collections::HashMap;

use sandkeep_agents::{PathUse, ToolCall};
use sandkeep_protect::{PathVerdict, ProtectionRules, Shape};
use sandkeep_types::{HostPath, RelPath, some_of};
use tokio::sync::Mutex;

/// A call that never ends leaves its note behind.
const MAX_PENDING: usize = 256;

pub struct Reminders {
    rules: ProtectionRules,
    by_call: Mutex<HashMap<String, String>>,
}

impl Reminders {
    pub fn new(rules: ProtectionRules) -> Self {
        Self { rules, by_call: Mutex::default() }
    }

    pub async fn before(&self, call: &ToolCall, workspace: &HostPath) {
        let Some(note) = self.note(call, workspace) else { return };
        let mut pending = self.by_call.lock().await;
        if pending.len() >= MAX_PENDING {
            pending.clear();
        }
        pending.insert(call.key.clone(), note);
    }

    pub async fn after(&self, key: &str) -> Option<String> {
        self.by_call.lock().await.remove(key)
    }

    fn note(&self, call: &ToolCall, workspace: &HostPath) -> Option<String> {
        let exists = |path: &RelPath| path.under(workspace).symlink_metadata().is_ok();
        let verdict = |path: &RelPath, shape| self.rules.verdict(path, shape, &exists);
        let (mut paths, mut is_certain) = (Vec::new(), true);
        for target in call.targets.iter().filter(|target| target.access == PathUse::Write) {
            let Some(path) = RelPath::within(&target.real, workspace) else { continue };
            // A call that enters a worktree names a directory.
            let shape = if target.real.is_dir() { Shape::Directory } else { Shape::File };
            match verdict(&path, shape) {
                PathVerdict::Ordinary => continue,
                PathVerdict::Held { .. } => {}
                PathVerdict::Judged => is_certain = false,
            }
            paths.push(path);
        }
        paths.dedup();
        let condition = if is_certain { "" } else { ", unless the change is a harmless one," };
        (!paths.is_empty()).then(|| {
            format!(
                "Sandkeep protects {}. This session sees the change, but{condition} it reaches the \
                 user's own copy only when they run `sandkeep accept` after the session. Tell them \
                 so; nothing else is needed.",
                some_of(&paths)
            )
        })
    }
}
