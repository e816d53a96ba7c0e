//! Telling the model that a file which it has written waits for the user's `accept`, or has been put back.
//!
//! The paths are known before a call. The note follows it, since only then do all agents take one.

use std::collections::HashMap;

use sandkeep_agents::{PathUse, ToolCall};
use sandkeep_protect::{PathVerdict, ProtectionRules, Shape};
use sandkeep_types::{HostPath, RelPath, some_of};
use tokio::sync::Mutex;

/// A call that never ends leaves its note behind.
const MAX_PENDING: usize = 256;
const MAX_NAMED: usize = 40;

pub struct Reminders {
    rules: ProtectionRules,
    by_call: Mutex<HashMap<String, String>>,
    /// For whichever call next takes a note.
    pending: Mutex<Option<String>>,
}

pub fn put_back_note(paths: &[RelPath]) -> Option<String> {
    let named = Vec::from_iter(paths.iter().take(MAX_NAMED).map(ToString::to_string)).join(", ");
    let more = if paths.len() > MAX_NAMED { ", and more" } else { "" };
    (!paths.is_empty()).then(|| format!(
        "The user has used Sandkeep to undo or restore changes. These files were put back, so they are not as you last \
         left them: {named}{more}. Read them again before you rely on them, and do not redo that work unless you are asked to."
    ))
}

impl Reminders {
    pub fn new(rules: ProtectionRules) -> Self {
        Self { rules, by_call: Mutex::default(), pending: Mutex::default() }
    }

    pub async fn before(&self, call: &ToolCall, workspace: &HostPath) {
        let Some(note) = self.note(call, workspace) else { return };
        let mut pending = self.by_call.lock().await;
        if pending.len() >= MAX_PENDING {
            pending.clear();
        }
        pending.insert(call.key.clone(), note);
    }

    pub async fn keep_for_next_call(&self, note: Option<String>) {
        let mut pending = self.pending.lock().await;
        if let Some(note) =
            note.filter(|note| pending.as_ref().is_none_or(|kept| !kept.contains(note)))
        {
            *pending = Some(pending.take().unwrap_or_default() + &note + "\n");
        }
    }

    pub async fn after(&self, key: &str, takes_note: bool) -> Option<String> {
        let own = self.by_call.lock().await.remove(key);
        takes_note.then_some(())?;
        [self.pending.lock().await.take(), own]
            .into_iter()
            .flatten()
            .reduce(|first, second| first + &second)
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
