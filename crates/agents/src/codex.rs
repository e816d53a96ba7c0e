//! Codex.

use sandkeep_types::Result;

use crate::hook::Reading;
use crate::{Access, Effect};

const PATCH_HEADINGS: [&str; 4] = ["Add File:", "Update File:", "Delete File:", "Move to:"];

pub(crate) fn describe(tool: &str, call: &mut Reading) -> Result<()> {
    match tool {
        "apply_patch" => {
            let marked = call.text("command")?.lines().filter_map(|l| l.trim().strip_prefix("***"));
            for line in marked.map(str::trim) {
                let path = PATCH_HEADINGS.iter().find_map(|heading| line.strip_prefix(heading));
                path.map(|path| call.path(Access::Write, path.trim())).transpose()?;
            }
        }
        "view_image" => call.file(Access::Read, "path")?,
        "Bash" => {
            call.shell("command")?;
            call.directory(None)?;
        }
        "update_plan" => {}
        "spawn_agent" | "wait_agent" => call.set_effect(Effect::Delegated),
        _ => call.set_effect(Effect::Anything),
    }
    Ok(())
}
