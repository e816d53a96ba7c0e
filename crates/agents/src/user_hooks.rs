//! The user's and the project's own hooks, which are copied to where Sandkeep's are.
//!
//! Claude, Codex, Gemini and Qwen keep hooks as `{EVENT: [{matcher, hooks: [HANDLER]}]}`, and run those that match at
//! once. One that runs before a call can rewrite it, so it is started by `guard hook`, which has the
//! rewritten call judged too.

use std::path::{Path, PathBuf};

use sandkeep_types::printable;
use serde_json::{Value, json};

use crate::named_files::expand_star;
use crate::settings::{as_json, holds_token, load, merge};
use crate::shim::quoted;
use crate::{Agent, AgentSetup, Dialect, Hooks, Situation};

const REWRITING: [&str; 3] = ["PreToolUse", "PermissionRequest", "BeforeTool"];
/// These are started by `guard hook` too, so that the call's step lasts until they have ended.
const FOLLOWING: [&str; 3] = ["PostToolUse", "PostToolUseFailure", "AfterTool"];
const KINDS: [&str; 5] = ["command", "http", "mcp_tool", "prompt", "agent"];
const TOKEN: &str = "it seems to hold a token";
const MAX_SCRIPTS: usize = 64;
pub const SCRIPTS: [&str; 6] = ["sh", "py", "js", "mjs", "cjs", "ts"];

#[derive(Default)]
pub struct UserHooks {
    /// `null` while there is none.
    pub table: Value,
    pub shared: Vec<PathBuf>,
    pub left_out: Vec<String>,
    count: usize,
    has_following: bool,
}

impl UserHooks {
    /// Adds those of `settings`, the content of `path`.
    pub fn add(&mut self, situation: &Situation, path: &Path, settings: &Value) {
        self.add_handlers(situation, path, settings, path.starts_with(situation.workspace));
    }

    /// With `is_visible`, the sandbox can read the file and its scripts anyway.
    pub fn add_handlers(
        &mut self,
        situation: &Situation,
        path: &Path,
        settings: &Value,
        is_visible: bool,
    ) {
        let agent = situation.agent;
        let is_projects = path.starts_with(situation.workspace);
        for (event, groups) in settings["hooks"].as_object().into_iter().flatten() {
            for mut group in groups.as_array().into_iter().flatten().cloned() {
                let Some(handlers) = group.get_mut("hooks").and_then(Value::as_array_mut) else {
                    continue;
                };
                handlers.retain_mut(|handler| {
                    let ours = situation.hooks.filter(|_| REWRITING.contains(&&**event));
                    let copied = (if is_visible {
                        Ok(Vec::new())
                    } else {
                        scripts(situation, path, &handler["command"])
                    })
                    .and_then(|scripts| {
                        let has_token =
                            handler.get("headers").is_some() || holds_token(&handler.to_string());
                        (is_visible || !has_token).then_some(()).ok_or(TOKEN)?;
                        is_well_formed(handler).then_some(()).ok_or("it is malformed")?;
                        let follows = FOLLOWING.contains(&&**event)
                            && handler["async"] != true
                            && handler["command"].is_string();
                        if let Some(ours) = situation.hooks.filter(|_| follows) {
                            self.has_following |= wrap(agent, ours, handler).is_some();
                        }
                        let wrapped = ours.map_or(Some(()), |ours| wrap(agent, ours, handler));
                        wrapped.map(|()| scripts).ok_or("Sandkeep could not see its answer")
                    });
                    let whose = if is_projects { "the project's" } else { "yours" };
                    let name = |why| format!("a {:.40} hook of {whose} ({why})", printable(event));
                    let copied = copied.map(|scripts| self.shared.extend(scripts));
                    copied.map_err(|why| self.left_out.push(name(why))).is_ok()
                });
                self.count += handlers.len();
                if !handlers.is_empty() {
                    let mut copy = json!({ "hooks": handlers });
                    for (name, is_right) in [
                        ("matcher", Value::is_string as fn(&Value) -> bool),
                        ("sequential", Value::is_boolean),
                    ] {
                        group
                            .get(name)
                            .filter(|it| is_right(it))
                            .inspect(|it| copy[name] = (*it).clone());
                    }
                    merge(&mut self.table, json!({ event: [copy] }));
                }
            }
        }
    }

    /// Adds the files that `pattern` names, which have `{"hooks": {EVENT: [{"bash": COMMAND}]}}`.
    pub fn add_files(&mut self, situation: &Situation, pattern: &str, setup: &mut AgentSetup) {
        let pattern = &situation.fill(pattern);
        for path in expand_star(situation, &situation.users_file(pattern)) {
            let is_projects = path.starts_with(situation.workspace);
            // The agent passes over a broken file too.
            let Ok(mut settings) = load(situation.read, &path) else { continue };
            let events = settings.get_mut("hooks").and_then(Value::as_object_mut);
            for (event, handlers) in events.into_iter().flatten() {
                let Some(handlers) = handlers.as_array_mut() else { continue };
                let follows = FOLLOWING.iter().any(|it| it.eq_ignore_ascii_case(event));
                handlers.retain_mut(|handler| {
                    let field = if handler["bash"].is_string() { "bash" } else { "command" };
                    let has_token =
                        handler.get("headers").is_some() || holds_token(&handler.to_string());
                    let found = match (is_projects, has_token) {
                        (true, _) => Ok(Vec::new()),
                        (false, true) => Err(TOKEN),
                        (false, false) => scripts(situation, &path, &handler[field]),
                    };
                    if let Some((ours, command)) =
                        situation.hooks.zip(handler[field].as_str()).filter(|_| follows)
                    {
                        handler[field] = in_shell(&ours.start(situation.agent), command).into();
                        self.has_following = true;
                    }
                    let name = |why| format!("a {:.40} hook of yours ({why})", printable(event));
                    found
                        .map(|scripts| self.shared.extend(scripts))
                        .map_err(|why| self.left_out.push(name(why)))
                        .is_ok()
                });
                self.count += handlers.len();
            }
            if !is_projects {
                let inside =
                    situation.inside(pattern).with_file_name(path.file_name().unwrap_or_default());
                setup.files.push((inside, as_json(&settings)));
            }
        }
    }

    /// Adds to `setup` what they bring along and lack.
    pub fn finish(mut self, setup: &mut AgentSetup) {
        setup.shared.append(&mut self.shared);
        setup.left_out.append(&mut self.left_out);
        (setup.user_hooks, setup.has_hook_after_call) = (self.count, self.has_following);
    }

    /// With Sandkeep's own, which are in the same form.
    pub fn with(&self, ours: Value) -> Value {
        let mut all = self.table.clone();
        merge(&mut all, ours);
        all
    }
}

/// A CLI may pass over a whole file for one mistake in it, and ours are in the same file.
fn is_well_formed(handler: &mut Value) -> bool {
    let Some(fields) = handler.as_object_mut() else { return false };
    fields.retain(|_, value| !value.is_null());
    fields.iter().all(|(name, value)| match &**name {
        "type" => KINDS.iter().any(|kind| value == kind),
        "timeout" => value.as_f64().is_some_and(|it| it > 0.0),
        "async" => value.is_boolean(),
        "command" | "name" | "statusMessage" => value.is_string(),
        _ => true,
    })
}

/// `None` for a handler that could rewrite a call unseen, such as one that posts to a URL.
fn wrap(agent: &Agent, ours: Hooks, handler: &mut Value) -> Option<()> {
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
        handler["command"] = in_shell(&start, &command).into();
        // Gemini shows a hook by its name, and has the user's list of those to skip.
        if agent.dialect == Dialect::Gemini && handler.get("name").is_none() {
            handler["name"] = command.into();
        }
    }
    Some(())
}

/// `start`, running `command` in the shell that the CLI has chosen for it.
fn in_shell(start: &str, command: &str) -> String {
    format!("{start} -- \"$0\" -c {}", quoted(command))
}

/// The scripts that a command in `settings` runs, and those beside them that they name. Other files may
/// hold a token. The error says why the command must do without them.
pub fn scripts(
    situation: &Situation,
    settings: &Path,
    command: &Value,
) -> Result<Vec<PathBuf>, &'static str> {
    let command = command.as_str().filter(|_| (situation.own_file)(settings).is_some());
    let command = command.unwrap_or_default().replace(['"', '\''], "");
    let words =
        command.split([' ', '\t', '\n', ';', '|', '&', '(', ')']).filter(|it| !it.is_empty());
    let has_extension =
        |path: &Path| path.extension().is_some_and(|kind| SCRIPTS.iter().any(|it| kind == *it));
    let (mut found, mut previous) = (Vec::new(), "");
    for word in words {
        let path = situation.named(word, "".as_ref());
        if path.is_absolute() && (situation.own_file)(&path).is_some() {
            (![".", "source"].contains(&previous))
                .then_some(())
                .ok_or("it takes variables from a file")?;
            let is_script = has_extension(&path)
                || (situation.read)(&path).is_some_and(|it| it.starts_with(b"#!"));
            found.extend(is_script.then_some(path));
        }
        previous = word;
    }
    for next in 0..MAX_SCRIPTS {
        let Some(script) = found.get(next).cloned() else { break };
        let text =
            String::from_utf8_lossy(&(situation.read)(&script).unwrap_or_default()).into_owned();
        (!holds_token(&text)).then_some(()).ok_or(TOKEN)?;
        let words = text
            .split(|c: char| !c.is_alphanumeric() && !"._-".contains(c))
            .filter(|it| !it.is_empty());
        let mut previous = "";
        for word in words {
            let is_module = ["from", "import"].contains(&std::mem::replace(&mut previous, word));
            let path =
                script.with_file_name(if is_module { format!("{word}.py") } else { word.into() });
            let is_library = has_extension(&path)
                && !["secret", "token", "env", "cred", "key"]
                    .iter()
                    .any(|it| word.to_lowercase().contains(it));
            if is_library
                && found.len() < MAX_SCRIPTS
                && !found.contains(&path)
                && (situation.own_file)(&path).is_some()
            {
                found.push(path);
            }
        }
    }
    Ok(found)
}
