//! From a vendor's hook payload to a [`ToolCall`], and from a denial to the vendor's reply.

use std::path::{Component, Path, PathBuf};

use sandkeep_types::{AgentName, Digest, Error, HostPath, Result, printable};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::glob::{alternatives, reach};
use crate::{
    Agent, CallEffect, CallOutcome, CallTarget, Dialect, PathUse, Position, Prompt, Script,
    ToolCall,
};

pub const MAX_PAYLOAD: usize = 32 << 20;
/// This keeps a call within one message on the bus.
pub(crate) const MAX_NAMED_BYTES: usize = 128 << 10;
const MAX_ARGUMENT: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookEvent {
    /// The agent has begun a conversation, which shows that its hooks run.
    Started,
    /// One of the user's hooks that follow a call has begun, or has ended.
    Following {
        has_ended: bool,
    },
    /// The user has given `agent` a prompt.
    Prompt {
        agent: AgentName,
        prompt: Prompt,
    },
    Before(ToolCall),
    /// Another hook has put `call` in the place of the one that has the key `original`.
    Rewritten {
        original: String,
        call: ToolCall,
    },
    /// Another hook has stopped the call that has this key.
    Blocked {
        key: String,
    },
    After {
        key: String,
        /// Claude reports a call that failed with another event, which takes no [note](Agent::note).
        #[serde(default)]
        failed: bool,
        #[serde(default)]
        outcome: CallOutcome,
    },
}

/// What the hook can see and this crate cannot.
pub struct Surroundings<'a> {
    /// For a payload that names no directory.
    pub cwd: &'a Path,
    pub home: Option<&'a Path>,
    /// Follows every link in an absolute path, as the kernel would, as far as it exists.
    pub resolve: &'a dyn Fn(&Path) -> PathBuf,
    pub exists: &'a dyn Fn(&Path) -> bool,
}

#[derive(Deserialize)]
struct Payload {
    hook_event_name: Option<String>,
    #[serde(alias = "toolName")]
    tool_name: Option<String>,
    /// Copilot CLI's own form of payload names no event.
    #[serde(rename = "toolResult")]
    result: Option<IgnoredAny>,
    #[serde(default)]
    tool_input: Value,
    tool_use_id: Option<String>,
    agent_id: Option<String>,
    cwd: Option<PathBuf>,
    prompt: Option<String>,
    session_id: Option<String>,
    #[serde(alias = "turn_id")]
    prompt_id: Option<String>,
    transcript_path: Option<PathBuf>,
    #[serde(default)]
    is_interrupt: bool,
    /// It may not be JSON that we can read, as with half of a surrogate pair.
    tool_response: Option<Box<serde_json::value::RawValue>>,
}

impl Payload {
    /// Some agents have no event for a call that failed, and only say so in its result.
    fn outcome(&self, has_failed: bool) -> CallOutcome {
        let response = self
            .tool_response
            .as_ref()
            .and_then(|raw| serde_json::from_str::<Value>(raw.get()).ok())
            .unwrap_or_default();
        let text = response["llmContent"].as_str().or(response.as_str()).unwrap_or_default();
        let status = text.lines().rev().take(4).find_map(|line| line.strip_prefix("Exit Code: "));
        match () {
            () if self.is_interrupt
                || response["interrupted"] == true
                || text.starts_with("Command was cancelled by user")
                || text.contains("Output: Command was cancelled by user") =>
            {
                CallOutcome::Interrupted
            }
            () if has_failed
                || response["error"].is_object()
                || status.is_some_and(|it| it.starts_with(|c| ('1'..='9').contains(&c))) =>
            {
                CallOutcome::Failed
            }
            () => CallOutcome::Done,
        }
    }
}

/// A call while a vendor's module describes it.
pub(crate) struct Reading<'a> {
    input: &'a Value,
    cwd: PathBuf,
    surroundings: &'a Surroundings<'a>,
    call: ToolCall,
    shown: Vec<String>,
    named_bytes: usize,
}

impl Agent {
    pub fn read_hook(&self, payload: &[u8], surroundings: &Surroundings) -> Result<HookEvent> {
        if payload.len() > MAX_PAYLOAD {
            let limit = MAX_PAYLOAD >> 20;
            return Err(Error::refused(format!("the hook's payload is larger than {limit} MiB")));
        }
        let payload = payload.strip_prefix("\u{feff}".as_bytes()).unwrap_or(payload);
        let payload: Payload = serde_json::from_slice(payload)
            .map_err(|cause| Error::failed(format!("the hook's payload is malformed: {cause}")))?;
        let event = payload.hook_event_name.as_deref().or(payload.result.map(|_| "PostToolUse"));
        if event == Some("SessionStart") {
            return Ok(HookEvent::Started);
        }
        if matches!(event, Some("UserPromptSubmit" | "BeforeAgent")) {
            let [conversation, id] =
                [&payload.session_id, &payload.prompt_id].map(|id| id.as_ref()?.parse().ok());
            let position =
                Position { conversation, id, transcript: payload.transcript_path, end: None };
            let prompt = Prompt::new(&payload.prompt.unwrap_or_default(), position);
            // These are the agent's own: a subagent's task, Codex's request for a title, and Qwen's next round.
            let is_aside = payload.agent_id.is_some()
                || match self.dialect {
                    Dialect::Codex => prompt.position.transcript.is_none(),
                    Dialect::Command => prompt.text.is_empty(),
                    _ => false,
                };
            return Ok(match is_aside {
                true => HookEvent::Started,
                false => HookEvent::Prompt { agent: self.name.clone(), prompt },
            });
        }
        let name = payload.tool_name.clone().ok_or_else(|| {
            Error::failed("the hook's payload is malformed: it has no `tool_name`")
        })?;
        // Gemini gives a call no id, and its search may set `context` between the two hooks.
        let identity = match (&payload.tool_use_id, payload.tool_input.as_object()) {
            (Some(id), _) => json!([payload.agent_id, id]),
            (None, input) => {
                let fields = input.into_iter().flatten().filter(|(name, _)| *name != "context");
                json!([name, fields.collect::<Vec<_>>(), payload.tool_input.as_str()])
            }
        };
        let key = format!("{:.16}", Digest::of(identity.to_string().as_bytes()));
        if matches!(event, Some("PostToolUse" | "PostToolUseFailure" | "AfterTool")) {
            let failed = event == Some("PostToolUseFailure");
            return Ok(HookEvent::After { key, failed, outcome: payload.outcome(failed) });
        }
        let (agent, tool, effect) = (self.name.clone(), short(&name), CallEffect::Named);
        let mut reading = Reading {
            input: &payload.tool_input,
            cwd: surroundings.cwd.join(payload.cwd.unwrap_or_default()),
            surroundings,
            call: ToolCall {
                agent,
                tool,
                key,
                argument: Default::default(),
                effect,
                targets: Default::default(),
                urls: Default::default(),
                script: Default::default(),
            },
            shown: Vec::new(),
            named_bytes: 0,
        };
        match self.tools.get(&name) {
            Some(tool) => tool.describe(&mut reading, self.trims_paths)?,
            None => reading.set_effect(CallEffect::Anything),
        }
        Ok(HookEvent::Before(ToolCall {
            argument: short(&reading.shown.join(" ")),
            ..reading.call
        }))
    }

    /// What the hook prints, with exit status 0, to stop a call. To allow one it prints nothing.
    pub fn denial(&self, reason: &str) -> String {
        let denial = json!({ "permissionDecision": "deny", "permissionDecisionReason": reason });
        let mut reply = json!({ "hookSpecificOutput": denial });
        reply["hookSpecificOutput"]["hookEventName"] = "PreToolUse".into();
        match self.dialect {
            Dialect::Gemini => reply = json!({ "decision": "deny", "reason": reason }),
            // Some agents look for it at the top. Codex would ignore a reply with such keys.
            Dialect::Command => crate::settings::merge(&mut reply, denial),
            _ => {}
        }
        reply.to_string()
    }

    /// What the hook prints after a call or a prompt, to add `text` to what the model sees.
    pub fn note(&self, text: &str, is_for_prompt: bool) -> String {
        let event = match (self.dialect, is_for_prompt) {
            (Dialect::Gemini, true) => "BeforeAgent",
            (Dialect::Gemini, false) => "AfterTool",
            (_, true) => "UserPromptSubmit",
            (_, false) => "PostToolUse",
        };
        let mut reply =
            json!({ "hookSpecificOutput": { "hookEventName": event, "additionalContext": text } });
        if self.dialect == Dialect::Command {
            reply["additionalContext"] = text.into();
        }
        reply.to_string()
    }
}

pub(crate) fn short(text: &str) -> String {
    match text.char_indices().nth(MAX_ARGUMENT) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

impl<'a> Reading<'a> {
    pub fn input(&self) -> &'a Value {
        self.input
    }

    pub fn tool(&self) -> &str {
        &self.call.tool
    }

    pub fn set_effect(&mut self, effect: CallEffect) {
        self.call.effect = effect;
    }

    pub fn show(&mut self, text: &str) {
        self.shown.push(text.to_owned());
    }

    pub fn path(&mut self, access: PathUse, text: &str) -> Result<()> {
        let within = Path::new(text).strip_prefix(&self.cwd).ok().and_then(Path::to_str);
        self.show(within.filter(|rest| !rest.is_empty()).unwrap_or(text));
        self.target(access, &self.absolute(&self.cwd, text))?;
        // Some tools trim the path that the model gave.
        if text.trim() == text {
            Ok(())
        } else {
            self.target(access, &self.absolute(&self.cwd, text.trim()))
        }
    }

    /// Another path that the tool could take the same words for.
    pub fn also(&mut self, access: PathUse, text: &str) -> Result<()> {
        self.target(access, &self.absolute(&self.cwd, text))
    }

    /// For a tool that looks for a file of that name when a relative path leads nowhere.
    pub fn find_if_absent(&mut self, text: &str) -> Result<()> {
        if text.starts_with('/') || (self.surroundings.exists)(&self.absolute(&self.cwd, text)) {
            return Ok(());
        }
        self.set_effect(CallEffect::Anything);
        self.also(PathUse::Find, ".")
    }

    /// The directory where a shell command starts.
    pub fn directory(&mut self, text: Option<&str>) -> Result<()> {
        self.target(PathUse::Read, &self.absolute(&self.cwd, text.unwrap_or(".")))
    }

    /// All that `pattern` could match, from `directory` on.
    pub fn glob(
        &mut self,
        access: PathUse,
        directory: Option<&str>,
        pattern: Option<&str>,
    ) -> Result<()> {
        self.shown.extend(pattern.into_iter().chain(directory).map(String::from));
        let directory = self.absolute(&self.cwd, directory.unwrap_or(".").trim());
        for pattern in alternatives(pattern.unwrap_or("*"))? {
            self.target(access, &self.absolute(&directory, &reach(&pattern)))?;
        }
        Ok(())
    }

    pub fn url(&mut self, url: &str) -> Result<()> {
        self.count(url.len())?;
        let (scheme, rest) = url.split_once("://").unwrap_or(("", url));
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let login = rest.split('/').next().and_then(|authority| authority.rfind('@'));
        self.show(&format!("{scheme}://{}", &rest[login.map_or(0, |at| at + 1)..]));
        self.call.urls.push(url.to_owned());
        Ok(())
    }

    pub fn shell(&mut self, command: &str) {
        self.show(command);
        self.call.script = Some(Script::parse(command));
        self.set_effect(CallEffect::Anything);
    }

    fn absolute(&self, from: &Path, text: &str) -> PathBuf {
        match (Path::new(text).strip_prefix("~"), self.surroundings.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => from.join(text),
        }
    }

    /// After a link, `..` means one thing to the kernel and another to a tool that tidies the path
    /// first. Both are judged.
    fn target(&mut self, access: PathUse, path: &Path) -> Result<()> {
        let mut spelt = PathBuf::new();
        for part in path.components() {
            match part {
                Component::ParentDir => drop(spelt.pop()),
                part => spelt.push(part),
            }
        }
        self.count(path.as_os_str().len())?;
        for real in [&spelt, path].map(self.surroundings.resolve) {
            let target =
                CallTarget { access, spelt: HostPath::new(&spelt)?, real: HostPath::new(real)? };
            if !self.call.targets.contains(&target) {
                self.count(target.real.as_bytes().len())?;
                self.call.targets.push(target);
            }
        }
        Ok(())
    }

    fn count(&mut self, bytes: usize) -> Result<()> {
        self.named_bytes += bytes + 32;
        if self.named_bytes > MAX_NAMED_BYTES {
            return Err(Error::refused(format!(
                "this call names over {} KiB of paths and URLs",
                MAX_NAMED_BYTES >> 10
            ))
            .hint("split it"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `/w/link` leads to `/out/deep`.
    fn read(agent: &str, tool: &str, input: Value) -> Result<ToolCall> {
        let resolve = |path: &Path| {
            path.components().fold(PathBuf::new(), |at, part| match part {
                Component::ParentDir => at.parent().unwrap_or(&at).into(),
                part if at.join(part) == Path::new("/w/link") => "/out/deep".into(),
                part => at.join(part),
            })
        };
        let surroundings = Surroundings {
            cwd: "/w".as_ref(),
            home: Some("/h".as_ref()),
            resolve: &resolve,
            exists: &|_| false,
        };
        let payload = json!({ "tool_name": tool, "tool_input": input }).to_string();
        match Agent::built_in(agent)?.read_hook(payload.as_bytes(), &surroundings)? {
            HookEvent::Before(call) => Ok(call),
            after => panic!("{after:?}"),
        }
    }

    fn reals(agent: &str, tool: &str, input: Value) -> Vec<String> {
        read(agent, tool, input).unwrap().targets.iter().map(|one| one.real.to_string()).collect()
    }

    #[test]
    fn a_path_is_judged_wherever_a_tool_could_take_it() {
        let read = |path| reals("claude", "Read", json!({ "file_path": path }));
        assert_eq!(read("a/../../x"), ["/x"]);
        assert_eq!(read("~/.ssh/key"), ["/h/.ssh/key"]);
        assert_eq!(read("link/../x"), ["/w/x", "/out/x"]);
        assert_eq!(read(" /x"), ["/w/ /x", "/x"]);
    }

    #[test]
    fn a_path_that_gemini_would_tidy_is_judged_as_it_would_take_it() {
        let ways = ["@sec/k", "@/sec/k", "@\\sec/k", "%73ec/k", "file:///w/sec/k"];
        for path in ways {
            let reals = reals("gemini", "read_file", json!({ "file_path": path }));
            assert!(
                reals.contains(&"/w/sec/k".into()) && !reals.contains(&"/sec/k".into()),
                "{reals:?}"
            );
        }
        let short = read("gemini", "replace", json!({ "file_path": "absent" })).unwrap();
        assert_eq!((short.effect, short.targets[1].access), (CallEffect::Anything, PathUse::Find));
    }

    #[test]
    fn the_less_common_tools_are_read_too() {
        let search = json!({ "pattern": "x", "dir_path": "/out" });
        assert_eq!(reals("gemini", "search_file_content", search), ["/out"]);
        let files = json!({ "file_paths": ["a"], "file_path": "b", "out_dir": "/out" });
        assert_eq!(reals("claude", "Artifact", files), ["/w/a", "/w/b", "/out"]);
        let socket = read("claude", "Monitor", json!({ "ws": { "url": "wss://a.test/" } }));
        assert_eq!(socket.unwrap().urls, ["wss://a.test/"]);
        let key = |input| read("gemini", "grep_search", input).unwrap().key;
        assert_eq!(key(json!({ "pattern": "x" })), key(json!({ "pattern": "x", "context": 9 })));
        assert_ne!(key(json!({ "pattern": "x" })), key(json!({ "pattern": "y" })));
    }

    #[test]
    fn a_pattern_reaches_as_far_as_any_of_its_matches() {
        let glob = |pattern| reals("claude", "Glob", json!({ "pattern": pattern }));
        assert_eq!(glob("src/**/*.{rs,md}"), ["/w/src"]);
        assert_eq!(glob("/*"), ["/"]);
        assert_eq!(glob("{src,/etc}/*"), ["/etc", "/w/src"]);
        assert_eq!(glob("**/../x/*"), ["/"]);
        assert_eq!(glob("link/*"), ["/out/deep"]);
        assert!(read("claude", "Glob", json!({ "pattern": "{a,b}".repeat(30) })).is_err());
    }

    #[test]
    fn a_patch_writes_every_file_that_it_names() {
        let patch =
            "*** Begin Patch\n*** Update File: a\r\n *** Move to: ../b\n+*** Add File: no\n";
        assert_eq!(reals("codex", "apply_patch", json!({ "command": patch })), ["/w/a", "/b"]);
    }

    #[test]
    fn what_is_shown_of_a_url_has_no_login_or_query() {
        let prompt = json!({ "prompt": "see (https://me:pw@a.test/p?key=1), and HTTP://b.test." });
        let call = read("gemini", "web_fetch", prompt).unwrap();
        assert_eq!(call.urls, ["https://me:pw@a.test/p?key=1", "HTTP://b.test"]);
        assert_eq!(call.argument, "https://a.test/p HTTP://b.test");
    }

    #[test]
    fn an_unknown_tool_may_change_anything_and_a_known_one_needs_its_fields() {
        assert_eq!(read("claude", "mcp__x", json!(1)).unwrap().effect, CallEffect::Anything);
        assert!(read("claude", "Write", json!({})).unwrap_err().message.contains("file_path"));
        assert!(read("claude", "Grep", json!({ "path": {"a": "/etc"} })).is_err());
    }
}
