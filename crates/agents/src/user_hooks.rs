//! The user's and the project's own hooks, which are copied to where Sandkeep's are.
//!
//! All three CLIs keep hooks as `{EVENT: [{matcher, hooks: [HANDLER]}]}`, and run those that match at
//! once. One that runs before a call can rewrite it, so it is started by `guard hook`, which has the
//! rewritten call judged too.

use std::path::{Path, PathBuf};

use sandkeep_types::printable;
use serde_json::{Value, json};

use crate::settings::{merge, without_tokens};
use crate::{Agent, Hooks, Situation};

const REWRITING: [&str; 3] = ["PreToolUse", "PermissionRequest", "BeforeTool"];
const SCRIPTS: [&str; 6] = ["sh", "py", "js", "mjs", "cjs", "ts"];

#[derive(Default)]
pub struct UserHooks {
    /// `null` while there is none.
    pub table: Value,
    pub shared: Vec<PathBuf>,
    pub left_out: Vec<String>,
}

impl UserHooks {
    /// Adds those of `settings`, the content of `path`.
    pub fn add(&mut self, agent: Agent, situation: &Situation, path: &Path, settings: &Value) {
        let is_projects = path.starts_with(situation.workspace);
        for (event, groups) in settings["hooks"].as_object().into_iter().flatten() {
            for mut group in groups.as_array().into_iter().flatten().cloned() {
                let Some(handlers) = group.get_mut("hooks").and_then(Value::as_array_mut) else {
                    continue;
                };
                handlers.retain_mut(|handler| {
                    self.shared.extend(scripts(situation, path, &handler["command"]));
                    // The sandbox can read the project's file anyway.
                    let has_token = !is_projects && without_tokens(handler.clone()) != *handler;
                    let ours = situation.hooks.filter(|_| REWRITING.contains(&&**event));
                    let is_kept =
                        !has_token && ours.is_none_or(|ours| wrap(agent, ours, handler).is_some());
                    let whose = if is_projects { "the project's" } else { "your" };
                    self.left_out.extend(
                        (!is_kept)
                            .then(|| format!("one of {whose} {:.40} hooks", printable(event))),
                    );
                    is_kept
                });
                if !handlers.is_empty() {
                    merge(&mut self.table, json!({ event: [group] }));
                }
            }
        }
    }

    /// With Sandkeep's own, which are in the same form.
    pub fn with(&self, ours: Value) -> Value {
        let mut all = self.table.clone();
        merge(&mut all, ours);
        all
    }
}

/// `None` for a handler that could rewrite a call unseen, such as one that posts to a URL.
fn wrap(agent: Agent, ours: Hooks, handler: &mut Value) -> Option<()> {
    match handler["type"].as_str().unwrap_or("command") {
        // A model answers these, and only with a yes or a no.
        "prompt" | "agent" => return Some(()),
        kind => (kind == "command").then_some(())?,
    }
    let (start, command) = (ours.start(agent), handler["command"].as_str()?.to_owned());
    if let Some(arguments) = handler.get_mut("args").and_then(Value::as_array_mut) {
        arguments
            .splice(..0, ["-c", &format!("{start} -- \"$@\""), "sh", &command].map(Into::into));
        handler["command"] = "/bin/sh".into();
    } else {
        // `$0` is the shell that the CLI has chosen for it.
        handler["command"] =
            format!("{start} -- \"$0\" -c '{}'", command.replace('\'', r"'\''")).into();
        // Gemini shows a hook by its name, and has the user's list of those to skip.
        if agent == Agent::Gemini && handler.get("name").is_none() {
            handler["name"] = command.into();
        }
    }
    Some(())
}

/// The scripts that a command in `settings` runs. Other files that it names may hold a token.
pub fn scripts(situation: &Situation, settings: &Path, command: &Value) -> Vec<PathBuf> {
    let command = command.as_str().filter(|_| (situation.own_file)(settings).is_some());
    let command = command.unwrap_or_default().replace(['"', '\''], "");
    let words = command.split([' ', '\t', ';', '|', '&', '(', ')']);
    let paths = words.map(|word| situation.named(word, "".as_ref())).filter(|it| it.is_absolute());
    let is_script = |path: &PathBuf| {
        path.extension().is_some_and(|kind| SCRIPTS.iter().any(|it| kind == *it))
            || (situation.read)(path).is_some_and(|content| content.starts_with(b"#!"))
    };
    paths.filter(|path| (situation.own_file)(path).is_some()).filter(is_script).collect()
}
