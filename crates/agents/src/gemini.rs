//! Gemini CLI.

use sandkeep_types::Result;

use crate::hook::Reading;
use crate::{Access, Effect};

pub(crate) fn describe(tool: &str, call: &mut Reading) -> Result<()> {
    match tool {
        "read_file" => call.file(Access::Read, "file_path")?,
        "write_file" | "replace" => call.file(Access::Write, "file_path")?,
        "list_directory" => call.file(Access::Read, "dir_path")?,
        "glob" => {
            call.glob(Access::Read, call.optional("dir_path")?, Some(call.text("pattern")?))?
        }
        "grep_search" => {
            call.glob(
                Access::Search,
                call.optional("dir_path")?,
                call.optional("include_pattern")?,
            )?;
        }
        "read_many_files" => {
            for pattern in call.input()["include"].as_array().into_iter().flatten() {
                call.glob(Access::Search, None, pattern.as_str())?;
            }
        }
        "run_shell_command" => {
            call.shell("command")?;
            call.directory(call.optional("dir_path")?)?;
        }
        "web_fetch" => {
            let text = [call.optional("prompt")?, call.optional("url")?].into_iter().flatten();
            text.flat_map(str::split_whitespace)
                .filter_map(url_in)
                .try_for_each(|url| call.url(url))?;
        }
        "google_web_search" | "write_todos" => {}
        "invoke_agent" => call.set_effect(Effect::Delegated),
        _ => call.set_effect(Effect::Anything),
    }
    Ok(())
}

/// Without the punctuation of the sentence around it.
fn url_in(word: &str) -> Option<&str> {
    let before = word[..word.find("://")?].trim_end_matches(|c: char| c.is_ascii_alphabetic());
    Some(word[before.len()..].trim_end_matches(['.', ',', ';', ':', '!', ')', '>', '"', '\'']))
}
