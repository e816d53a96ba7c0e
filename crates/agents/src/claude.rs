//! Claude Code.

use sandkeep_types::Result;

use crate::hook::Reading;
use crate::{Access, Effect};

pub(crate) fn describe(tool: &str, call: &mut Reading) -> Result<()> {
    match tool {
        "Read" => call.file(Access::Read, "file_path")?,
        "Write" | "Edit" | "MultiEdit" => call.file(Access::Write, "file_path")?,
        "NotebookEdit" => call.file(Access::Write, "notebook_path")?,
        "Glob" => call.glob(Access::Read, call.optional("path")?, Some(call.text("pattern")?))?,
        "Grep" => call.glob(Access::Search, call.optional("path")?, call.optional("glob")?)?,
        "Bash" | "Monitor" => call.shell("command")?,
        "WebFetch" => call.url(call.text("url")?)?,
        "WebSearch" | "ToolSearch" | "TodoWrite" | "AskUserQuestion" => {}
        "Agent" | "Task" => call.set_effect(Effect::Delegated),
        "EnterWorktree" => {
            call.optional("path")?.map(|path| call.path(Access::Write, path)).transpose()?;
            call.set_effect(Effect::Anything);
        }
        _ => call.set_effect(Effect::Anything),
    }
    Ok(())
}
