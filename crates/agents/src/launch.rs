//! What an agent's CLI needs in a sandbox: its hooks, its variables and the user's settings.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkeep_types::Result;
use serde_json::{Value, json};

use crate::settings::{as_json, is_secret_variable, looks_secret, merge};
use crate::{Agent, Dialect, McpServer, ProviderAccess, claude, codex, described, gemini};

/// For the checkpoint that follows an approval, which on a large tree can be a full scan.
const CHECKPOINT: Duration = Duration::from_secs(120);
/// Between the hook's own deadline and the vendor's, after which the call would run.
const MARGIN: Duration = Duration::from_secs(30);
/// Where a sandbox has the files that are written for its agents.
const OWN_DIRECTORY: &str = "/run/sandkeep-agent";
/// Skills that are not for one CLI alone.
const COMMON_SKILLS: &str = "~/.agents/skills/*";

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Set inside every run, to the address at which its supervisor answers hooks. A hook's command sets
/// it again, since an agent may clear it or let a project's settings replace it.
pub const GUARD_VARIABLE: &str = "SANDKEEP_GUARD";

/// How the hooks find the guard.
#[derive(Clone, Copy, Debug)]
pub struct Hooks<'a> {
    /// The start of a shell line that runs Sandkeep inside.
    pub program: &'a str,
    pub guard: SocketAddr,
    /// How long an ask may wait.
    pub approval: Duration,
}

pub struct Situation<'a> {
    pub agent: &'a Agent,
    /// Those after the program.
    pub arguments: &'a [OsString],
    pub variables: Variables<'a>,
    pub variable_names: &'a [String],
    /// The content of a file of the host, if the sandbox may know it.
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// The real path of a regular file of the host that no run can have written. Only such a file may name others.
    pub own_file: &'a dyn Fn(&Path) -> Option<PathBuf>,
    /// Whether a path could lead to a file, even one that cannot be `read`.
    pub is_there: &'a dyn Fn(&Path) -> bool,
    /// The entries of a directory of the host, by name.
    pub list: &'a dyn Fn(&Path) -> Vec<PathBuf>,
    pub home: &'a Path,
    /// `HOME` is another directory. Then this is one for the CLI's temporary files.
    pub apart: Option<&'a Path>,
    pub workspace: &'a Path,
    pub cwd: &'a Path,
    pub provider: &'a ProviderAccess,
    pub mcp_servers: &'a [McpServer],
    /// Whether the user passes this variable into the sandbox themselves.
    pub is_passed: &'a dyn Fn(&str) -> bool,
    /// What the sandbox has in place of the vendor's key.
    pub placeholder: Option<&'a str>,
    /// There is no key, and the user has logged in. This is the login's file as the sandbox has it.
    pub login: Option<&'a Value>,
    pub hooks: Option<Hooks<'a>>,
}

/// What to add to a run. Paths are as the sandbox sees them.
#[derive(Debug, Default)]
pub struct AgentSetup {
    /// They go before the user's own.
    pub arguments: Vec<String>,
    pub env: Vec<(String, OsString)>,
    /// Read-only.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// What the user wrote or installed for the agent, each with its place inside. A last `*` is each entry.
    pub belongings: Vec<(PathBuf, PathBuf)>,
    /// Files of the host that the user's settings name. They are read-only too.
    pub shared: Vec<PathBuf>,
    /// What of the user's set-up the agent does without.
    pub left_out: Vec<String>,
    /// JSON files of the CLI's own, relative to the home, and what to [`amend`](crate::amend) in each.
    pub state: Vec<(PathBuf, Value)>,
    /// How many of the user's and the project's hooks it has.
    pub user_hooks: usize,
    /// One of those runs after a call, and may change what that wrote.
    pub has_hook_after_call: bool,
}

impl Agent {
    /// A host that it tries once at each start, with no setting to stop it, and does without.
    pub fn futile_host(&self, arguments: &[OsString]) -> Option<&'static str> {
        (self.dialect == Dialect::Codex).then(|| codex::futile_host(arguments)).flatten()
    }

    pub fn holds_conversation(&self, arguments: &[OsString]) -> bool {
        arguments.first().is_none_or(|first| self.subcommands.iter().all(|it| first != &**it))
    }

    /// With one of these, the user has chosen about prompts for themselves.
    pub(crate) fn choosing_options(&self) -> impl Iterator<Item = &str> {
        let added = self.no_prompts.arguments.iter().filter(|it| it.starts_with('-'));
        added
            .filter_map(|it| it.split('=').next())
            .chain(self.no_prompts.unless.iter().map(String::as_str))
    }

    /// Where its hook reads its file, if it is not built in.
    fn file_inside(&self) -> Option<String> {
        self.source.as_ref().map(|_| format!("{OWN_DIRECTORY}/{}.yaml", self.name))
    }

    /// The source of the plugin that is its hook, with that file's name.
    fn plugin(&self) -> Option<(&'static str, &'static str)> {
        match self.dialect {
            Dialect::OpenCode => Some(("opencode.ts", include_str!("../plugins/opencode.ts"))),
            Dialect::Pi => Some(("pi.ts", include_str!("../plugins/pi.ts"))),
            _ => None,
        }
    }
}

impl Hooks<'_> {
    /// Every vendor runs the tool when a hook crashes or is missing, but not after status 2.
    pub(crate) fn command(self, agent: &Agent) -> String {
        let start = self.start(agent);
        format!(
            "{start} || {{ echo 'Sandkeep blocked this call, since its hook failed.' >&2; exit 2; }}"
        )
    }

    pub(crate) fn start(self, agent: &Agent) -> String {
        let (program, guard, deadline) = (self.program, self.guard, self.deadline().as_secs());
        let agent = agent.file_inside().unwrap_or(agent.name.to_string());
        format!(
            "{GUARD_VARIABLE}={guard} {program} guard hook --agent {agent} --deadline {deadline}s"
        )
    }

    fn deadline(self) -> Duration {
        // Node's timers fire at once when they are set for more than 24 days.
        self.approval.min(Duration::from_secs(20 * 24 * 60 * 60)) + CHECKPOINT
    }

    pub(crate) fn vendor_timeout(self) -> Duration {
        self.deadline() + MARGIN
    }
}

impl Situation<'_> {
    pub fn agent_setup(&self) -> Result<AgentSetup> {
        let agent = self.agent;
        let mut setup = match agent.dialect {
            Dialect::Claude => claude::agent_setup(self),
            Dialect::Codex => codex::agent_setup(self),
            Dialect::Gemini => gemini::agent_setup(self),
            _ => described::agent_setup(self),
        }?;
        let lacks = self.mcp_servers.iter().filter_map(McpServer::lack);
        setup.left_out.splice(..0, lacks.chain(self.provider.left_out.iter().cloned()));

        let has_chosen = has_option(self.arguments, &Vec::from_iter(agent.choosing_options()));
        if agent.holds_conversation(self.arguments) {
            let no_prompts = agent.no_prompts.arguments.iter().filter(|_| !has_chosen);
            let for_hooks = agent.hook_arguments.iter().filter(|_| self.hooks.is_some());
            setup.arguments = no_prompts.chain(for_hooks).map(|word| self.fill(word)).collect();
        }
        let env = self.env(has_chosen);
        setup.env.splice(..0, env.into_iter().map(|(name, value)| (name, value.into())));

        let shared = agent.shared.iter().map(String::as_str).chain([COMMON_SKILLS]);
        setup.belongings.splice(..0, shared.map(|name| (self.users_file(name), self.inside(name))));
        if let Some(name) = &agent.imports {
            setup.shared.extend(crate::imports::imports(self, name, &mut setup.left_out));
        }
        for (name, content) in &agent.state {
            let is_shared = |it: &String| {
                Path::new(name).starts_with(it) && (self.is_there)(&self.users_file(it))
            };
            if !agent.shared.iter().any(is_shared) {
                setup
                    .state
                    .push((agent.path(name, &|_| None, "".as_ref()), self.fill_all(content)));
            }
        }
        let login = agent.login.as_ref().zip(self.login);
        setup.files.extend(login.map(|(format, file)| (self.inside(&format.file), as_json(file))));
        if let Some(hooks) = self.hooks {
            let source = agent.file_inside().zip(agent.source.as_ref());
            setup.files.extend(source.map(|(path, (_, content))| (path.into(), content.clone())));
            if let Some(plugin) = agent.plugin() {
                for (name, code) in [plugin, ("hook.ts", include_str!("../plugins/hook.ts"))] {
                    setup.files.push((Path::new(OWN_DIRECTORY).join(name), code.into()));
                }
                setup.env.push(("SANDKEEP_HOOK".into(), hooks.command(agent).into()));
            }
        }
        // Of two values for one variable, the later holds.
        let mut names = std::collections::HashSet::new();
        setup.env.reverse();
        setup.env.retain(|(name, _)| names.insert(name.clone()));
        Ok(setup)
    }

    fn env(&self, has_chosen: bool) -> Vec<(String, String)> {
        let agent = self.agent;
        let fixed = agent.env.iter().chain(agent.no_prompts.env.iter().filter(|_| !has_chosen));
        let mut env =
            Vec::from_iter(fixed.map(|(name, value)| (name.to_string(), self.fill(value))));
        let matches = |pattern: &String, name: &str| {
            pattern.strip_suffix('*').map_or(pattern == name, |it| name.starts_with(it))
        };
        for name in self
            .variable_names
            .iter()
            .filter(|name| name.parse::<sandkeep_policy::EnvName>().is_ok())
        {
            let Some(pattern) = agent.pass.iter().find(|pattern| matches(pattern, name)) else {
                continue;
            };
            // A model's name can look like a token.
            let is_secret = |value: &String| {
                looks_secret(value)
                    || pattern != name
                        && is_secret_variable(name, if name.contains("MODEL") { "" } else { value })
            };
            env.extend(
                (self.variables)(name)
                    .filter(|it| !is_secret(it))
                    .map(|value| (name.clone(), value)),
            );
        }
        if let Some(moved_by) = agent.moved_by.as_ref().filter(|_| self.apart.is_some()) {
            let directory = self.home.join(&agent.directory);
            let place = directory.ancestors().nth(Path::new(&moved_by.adds).iter().count());
            env.extend(
                place.map(|place| (moved_by.variable.to_string(), place.display().to_string())),
            );
        }
        env.extend(self.provider.env.iter().cloned());
        env
    }

    /// Where the path `name` of the agent's file leads on the host.
    pub(crate) fn users_file(&self, name: &str) -> PathBuf {
        self.agent.path(name, self.variables, self.home)
    }

    /// And where it leads in the sandbox.
    pub(crate) fn inside(&self, name: &str) -> PathBuf {
        self.agent.path(name, &|_| None, self.home)
    }

    /// Where `text` leads from a settings file in `directory`.
    pub(crate) fn named(&self, text: &str, directory: &Path) -> PathBuf {
        let in_home =
            ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| text.strip_prefix(start));
        in_home.map_or_else(|| directory.join(text), |rest| self.home.join(rest))
    }

    /// Replaces the words in braces that an agent's file may use.
    pub(crate) fn fill(&self, text: &str) -> String {
        let plugin = self.agent.plugin().map_or("", |(name, _)| name);
        let hook = self.hooks.map(|hooks| hooks.command(self.agent)).unwrap_or_default();
        (text.replace("{hook}", &hook).replace("{plugin}", &format!("{OWN_DIRECTORY}/{plugin}")))
            .replace("{home}", &self.home.to_string_lossy())
            .replace("{workspace}", &self.workspace.to_string_lossy())
    }

    pub(crate) fn fill_all(&self, value: &Value) -> Value {
        let seconds = self.hooks.map_or(0, |hooks| hooks.vendor_timeout().as_secs());
        match value {
            Value::String(text) if text == "{hook_seconds}" => seconds.into(),
            Value::String(text) if text == "{hook_milliseconds}" => (seconds * 1000).into(),
            Value::String(text) => self.fill(text).into(),
            Value::Array(items) => items.iter().map(|item| self.fill_all(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, it)| (self.fill(key), self.fill_all(it))).collect()
            }
            other => other.clone(),
        }
    }

    /// Puts the granted servers of the agent's `file` into `settings`, in place of all that it had.
    pub(crate) fn add_mcp_servers(&self, file: &str, settings: &mut Value) {
        for (source, place) in self.agent.mcp.iter().enumerate().filter(|(_, it)| it.file == file) {
            let own = self.mcp_servers.iter().filter(|it| it.source == source && it.is_granted);
            let table = Value::from_iter(own.map(|it| (it.name.clone(), it.entry.clone())));
            let nested = |table| {
                place.at.iter().rev().fold(table, |inner, key| json!({ self.fill(key): inner }))
            };
            if place.at.first().is_some_and(|key| settings.get(key).is_some()) {
                merge(settings, nested(Value::Null));
            } else if table == json!({}) {
                continue;
            }
            merge(settings, nested(table));
        }
    }
}

/// The words before any `--`.
fn options(arguments: &[OsString]) -> impl Iterator<Item = &str> {
    arguments.iter().take_while(|word| *word != "--").map(|word| word.to_str().unwrap_or_default())
}

/// Whether the user gave one of these options, with or without `=VALUE`.
pub(crate) fn has_option(arguments: &[OsString], names: &[&str]) -> bool {
    options(arguments).filter_map(|word| word.split('=').next()).any(|it| names.contains(&it))
}

/// Each value of an option, given as `-n VALUE`, `-nVALUE`, `--name VALUE` or `--name=VALUE`.
pub(crate) fn option_values<'a>(arguments: &'a [OsString], names: &[&str]) -> Vec<&'a str> {
    let (mut words, mut values) = (options(arguments), Vec::new());
    while let Some(word) = words.next() {
        let joined = |name: &&str| {
            let rest = word.strip_prefix(name)?;
            rest.strip_prefix('=').or((name.len() == 2).then_some(rest))
        };
        values.extend(if names.contains(&word) {
            words.next()
        } else {
            names.iter().find_map(joined)
        });
    }
    values
}

#[cfg(test)]
mod tests;
