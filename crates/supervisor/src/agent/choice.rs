//! What the user has chosen for one agent: its provider, its login and its MCP servers.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;
use sandkeep_agents::{Agent, KeySource, McpServer, McpSettings, ProviderAccess, UserChoices};
use sandkeep_client::home;
use sandkeep_credentials::{Renewable, Source, StoredLogin};
use sandkeep_policy::{Destination, EnvName, Policy, Roots};
use sandkeep_types::{Error, Result};

use super::find_program;
use crate::{Job, Sources};

/// Claude's state, which has its MCP servers, grows with use.
const MAX_SETTINGS: u64 = 64 << 20;

pub struct AgentChoice {
    pub agent: &'static Agent,
    pub program: Option<PathBuf>,
    /// Those after the program, if it is the run's command.
    pub arguments: Vec<OsString>,
    pub variables: BTreeMap<OsString, OsString>,
    /// The names of those that the agent's own files set.
    pub saved: Vec<OsString>,
    /// The variables that the user passes into the sandbox themselves.
    pub passed: Vec<OsString>,
    pub provider: ProviderAccess,
    pub login: Option<Login>,
    pub mcp_servers: Vec<McpServer>,
}

/// The user's login, for a run that has no key.
pub struct Login {
    /// It names the placeholder.
    pub variable: EnvName,
    pub to: Vec<Destination>,
    pub renewable: Arc<Renewable>,
    /// The login's file as the sandbox has it.
    pub file: serde_json::Value,
}

pub fn lookup(variables: &BTreeMap<OsString, OsString>, name: &str) -> Option<String> {
    let value = variables.get(OsStr::new(name))?.to_str()?.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

pub fn read_settings(path: &Path) -> Option<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path);
    let mut content = Vec::new();
    file.ok()?.take(MAX_SETTINGS).read_to_end(&mut content).ok().map(|_| content)
}

pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(
        directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()),
    );
    paths.sort();
    paths
}

pub fn own_home() -> PathBuf {
    home().map_or("/nonexistent".into(), |home| home.canonicalize().unwrap_or(home.to_path_buf()))
}

/// What the agent's `.env` files set. They cannot move its directory.
fn saved_variables(
    agent: &Agent,
    callers: &BTreeMap<OsString, OsString>,
) -> BTreeMap<OsString, OsString> {
    let mut saved = BTreeMap::new();
    for name in agent.env_files.iter().rev() {
        let content = read_settings(&agent.path(name, &|name| lookup(callers, name), &own_home()))
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&content).replace("\r\n", "\n");
        let lines = dotenvy::from_read_iter(text.trim_start_matches('\u{feff}').as_bytes());
        saved.extend(lines.flatten().map(|(name, value)| (name.into(), value.into())));
    }
    saved.retain(|name: &OsString, _| {
        agent.moved_by.as_ref().is_none_or(|it| name != it.variable.as_str())
    });
    saved
}

/// By the variables and settings of this machine. With no job, by this process's variables alone.
pub fn chosen_provider(agent: &'static Agent, job: Option<&Job>) -> Result<ProviderAccess> {
    AgentChoice::without_provider(agent, job).read_provider()
}

/// The user's and the project's servers for `agent`, none of them granted.
pub fn mcp_servers(agent: &'static Agent, workspace: &Path) -> Result<Vec<McpServer>> {
    let mut choice = AgentChoice::without_provider(agent, None);
    choice.read_mcp_servers(None, workspace).map(|()| choice.mcp_servers)
}

impl AgentChoice {
    /// Its variables are those of its own files, over them the caller's, then those that `--env` sets, and last those of `env`.
    pub fn without_provider(agent: &'static Agent, job: Option<&Job>) -> Self {
        let callers = job.map_or_else(|| std::env::vars_os().collect(), Job::environment);
        let saved = saved_variables(agent, &callers);
        let started =
            job.and_then(|job| Some((job, job.agent().filter(|it| it.agent.name == agent.name)?)));
        let typed = started.iter().flat_map(|(_, it)| &it.variables);
        let typed = typed
            .map(|(name, value)| (name.into(), Some(value.clone().unwrap_or_default().into())));
        let given = Vec::from_iter(job.iter().flat_map(|job| job.grants.env.clone()).chain(typed));
        // Settings in another directory than the usual one are not protected from runs, so they choose nothing.
        let is_move = |name: &OsString| {
            agent.moved_by.as_ref().is_some_and(|it| name == it.variable.as_str())
        };
        let set = given
            .iter()
            .filter(|(name, _)| !is_move(name))
            .filter_map(|(name, to)| Some((name.clone(), to.clone()?)));
        let program = started
            .as_ref()
            .map_or(agent.program().as_ref(), |(job, it)| job.argv[it.program].as_os_str());
        Self {
            agent,
            program: find_program(program, job.map_or("/".as_ref(), |job| &job.cwd)),
            arguments: started
                .as_ref()
                .map(|(job, it)| job.argv[it.arguments..].to_vec())
                .unwrap_or_default(),
            saved: saved.keys().cloned().collect(),
            variables: saved.into_iter().chain(callers).chain(set).collect(),
            passed: given.into_iter().map(|(name, _)| name).collect(),
            provider: ProviderAccess::default(),
            login: None,
            mcp_servers: Vec::new(),
        }
    }

    pub fn variable_names(&self) -> Vec<String> {
        self.variables.keys().filter_map(|name| name.to_str().map(Into::into)).collect()
    }

    pub fn is_passed(&self, name: &str) -> bool {
        self.passed.iter().any(|given| given == name)
    }

    fn read_provider(&self) -> Result<ProviderAccess> {
        let choices = UserChoices {
            agent: self.agent,
            arguments: &self.arguments,
            variables: &|name| lookup(&self.variables, name),
            variable_names: &self.variable_names(),
            is_passed: &|name| self.is_passed(name),
            read: &read_settings,
            list: &entries,
            home: &own_home(),
        };
        choices.provider()
    }

    /// With no `state_dir` it gets no login.
    pub fn of(agent: &'static Agent, job: Option<&Job>, state_dir: Option<&Path>) -> Result<Self> {
        let mut choice = Self::without_provider(agent, job);
        let callers =
            job.and_then(|job| job.providers.iter().find(|(name, _)| *name == agent.name));
        choice.provider =
            callers.map_or_else(|| choice.read_provider(), |(_, it)| Ok(it.clone()))?;
        let typed = job.and_then(Job::agent).map(|it| it.variables).unwrap_or_default();
        for key in &choice.provider.keys {
            let name = &key.variable;
            if typed.iter().any(|(given, _)| given == name.as_str()) {
                return Err(Error::refused(format!(
                    "the sandbox would see the value that `env` gives {name}"
                ))
                .hint(format!("put `{name}=…` before `sandkeep`, and it stays outside")));
            } else if callers.is_some()
                && matches!(key.source, KeySource::Command(_) | KeySource::AwsProfile { .. })
            {
                return Err(Error::refused("a node runs no helper that a caller names")
                    .hint("send its result instead"));
            }
        }
        // This node's login is not for a provider that a caller elsewhere has chosen.
        let state_dir = state_dir.filter(|_| callers.is_none() && choice.provider.lacks_key(agent));
        if let Some(mut login) = state_dir.and_then(|state_dir| StoredLogin::of(agent, state_dir))
            && let Some(stored) = login.read()?
        {
            let variable: EnvName = format!("SANDKEEP_LOGIN_{}", agent.name)
                .replace(['-', '.'], "_")
                .to_uppercase()
                .parse()?;
            let file = login.format().for_sandbox(&stored, &variable.placeholder());
            login.program = find_program(agent.program().as_ref(), "/".as_ref());
            let (to, renewable) =
                (choice.provider.use_login(agent), Renewable::new(Source::Login(login)));
            choice.login = Some(Login { variable, to, renewable, file });
        }
        Ok(choice)
    }

    /// `None` if it needs none, or has one.
    pub fn how_to_get_key(&self) -> Option<String> {
        let (name, first) =
            (&self.agent.name, self.agent.providers.iter().find(|it| it.url.is_some()));
        let variables = match first {
            Some(provider) => provider.keys.first()?.to_string(),
            None => self.agent.providers.first().and_then(|it| {
                Some(format!("{} and {}", it.keys.first()?, it.url_variables.first()?))
            })?,
        };
        let other = match (&self.agent.login, self.agent.providers.len()) {
            (Some(_), _) => format!(", or run `sandkeep login {name}` once"),
            (None, 1) => String::new(),
            (None, _) => format!(", or another key that `sandkeep agents {name}` lists"),
        };
        let lacks_key = self.login.is_none() && self.provider.lacks_key(self.agent);
        lacks_key.then(|| format!("{name} has no key here: export {variables}{other}"))
    }

    /// With no `sources`, only those that need nothing are granted.
    pub fn read_mcp_servers(&mut self, sources: Option<&Sources>, workspace: &Path) -> Result<()> {
        let (home, is_denied) = (&own_home(), sources.map(Sources::denies_reading).transpose()?);
        let is_denied = |path: &Path| {
            is_denied
                .as_ref()
                .is_some_and(|it| it(path) || path.canonicalize().is_ok_and(|real| it(&real)))
        };
        self.mcp_servers = self.agent.mcp_servers(&McpSettings {
            variables: &|name| lookup(&self.variables, name),
            read: &|path| read_settings(path).filter(|_| !is_denied(path)),
            exists: &Path::exists,
            home,
            workspace,
        })?;
        let policy =
            sources.filter(|_| !self.mcp_servers.is_empty()).map(Sources::compile).transpose()?;
        for server in &mut self.mcp_servers {
            let needs_nothing = server.hosts.len() + server.secrets.len() + server.paths.len() == 0
                && server.registry.is_none();
            let is_covered =
                policy.as_ref().is_some_and(|it| covers(it, server, Roots { workspace, home }));
            server.is_granted = server.obstacle.is_none() && (needs_nothing || is_covered);
        }
        Ok(())
    }
}

fn covers(policy: &Policy, server: &McpServer, roots: Roots) -> bool {
    // A secret must be bound to the hosts that the server has now, not those that it had when it was granted.
    let is_bound = |(variable, _): &(EnvName, _)| {
        let mut bound = policy.credentials().iter().filter(|it| it.variable == *variable);
        bound.any(|it| server.hosts.iter().all(|host| it.endpoints.contains(host)))
    };
    let rules = policy.filesystem();
    let registry = server.registry.and_then(|(_, host)| host.parse().ok());
    server.hosts.iter().chain(&registry).all(|host| policy.grants(host))
        && server.secrets.iter().all(is_bound)
        && server
            .paths
            .iter()
            .all(|path| rules.read.iter().chain(&rules.write).any(|it| it.matches(path, roots)))
}
