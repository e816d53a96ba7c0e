//! What a run of an agent would get of the user's set-up, and what it would lack.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use sandkeep_agents::{Agent, Dialect, Hooks};
use sandkeep_hostview::Seen;
use sandkeep_types::{AgentName, Result, printable};
use serde::{Deserialize, Serialize};

use super::choice::{AgentChoice, own_home, read_settings};
use super::files::Place;
use crate::Sources;

/// An item of `sandkeep agents`.
#[derive(Serialize, Deserialize)]
pub struct AgentReport {
    pub name: AgentName,
    /// Absent if it is not installed.
    pub program: Option<String>,
    pub install: Option<String>,
    /// Absent for a built-in one.
    pub file: Option<String>,
    /// Each tool call is a step. Otherwise the whole run is one.
    pub has_hooks: bool,
    /// The variables that it could take a key from.
    pub key_variables: Vec<String>,
    #[serde(flatten)]
    pub setup: SetupReport,
    /// Why a run of it would be refused.
    pub error: Option<String>,
    pub weakness: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SetupReport {
    /// The traffic that is allowed for its provider.
    pub hosts: Vec<String>,
    /// The variables that it gets placeholders in.
    pub secrets: Vec<String>,
    pub logged_in: bool,
    /// The user's files that it gets.
    pub files: Vec<String>,
    /// How many of the user's and the project's hooks it runs.
    pub hooks: usize,
    pub mcp_servers: Vec<String>,
    pub left_out: Vec<String>,
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

/// `sources` are the sandbox's, if there is one yet.
pub fn describe_agent(
    agent: &'static Agent,
    workspace: &Path,
    sources: Option<&Sources>,
    state_dir: &Path,
) -> AgentReport {
    let setup = describe_setup(agent, workspace, sources, state_dir);
    let error = setup
        .as_ref()
        .err()
        .map(|it| format!("{it}; {}", it.hint.as_deref().unwrap_or("correct that")));
    AgentReport {
        name: agent.name.clone(),
        program: AgentChoice::without_provider(agent, None).program.as_deref().map(shown),
        install: agent.install.as_ref().map(printable),
        file: agent.source.as_ref().map(|(path, _)| shown(path)),
        has_hooks: agent.dialect != Dialect::None,
        key_variables: agent.keys().map(ToString::to_string).collect(),
        setup: setup.unwrap_or_default(),
        error,
        weakness: agent.weakness.as_ref().map(printable),
    }
}

fn describe_setup(
    agent: &'static Agent,
    workspace: &Path,
    sources: Option<&Sources>,
    state_dir: &Path,
) -> Result<SetupReport> {
    let mut choice = AgentChoice::of(agent, None, Some(state_dir))?;
    choice.read_mcp_servers(sources, workspace)?;
    let is_denied = sources.map(Sources::denies_reading).transpose()?;
    let real = |path: &Path| {
        path.canonicalize()
            .ok()
            .filter(|it| is_denied.as_ref().is_none_or(|is_denied| !is_denied(it)))
    };
    let (home, variables) =
        (&own_home(), &|name: &str| super::choice::lookup(&choice.variables, name));
    let seen = &Seen {
        home,
        workspace,
        cwd: workspace,
        on_host: &Path::to_path_buf,
        read: &|path| read_settings(&real(path)?),
        own_file: &|path| {
            real(path).filter(|it| {
                it.is_file() && (!it.starts_with(workspace) || home.starts_with(workspace))
            })
        },
    };
    let hooks = Hooks {
        program: "sandkeep",
        guard: (Ipv4Addr::LOCALHOST, 0).into(),
        approval: Duration::ZERO,
    };
    let (mut setup, files) =
        choice.files(&Place { seen, apart: None, hooks: Some(hooks), placeholder: None })?;
    let settings = agent.obeyed_names().map(|name| agent.path(name, variables, home));
    let is_copied = |path: &Path| {
        files
            .files
            .iter()
            .any(|(inside, _)| inside.file_name() == path.file_name() && inside.starts_with(home))
    };
    let settings = settings.filter(|path| path.is_file() && is_copied(path));
    let mut paths = Vec::from_iter(
        settings
            .chain(files.shared.iter().map(|it| it.0.clone()))
            .filter(|it| real(it).is_some())
            .map(|it| shown(&it)),
    );
    paths.sort();
    paths.dedup();
    let no_key =
        choice.how_to_get_key().and_then(|it| Some(format!("a key ({})", it.split_once(": ")?.1)));
    setup.left_out.splice(..0, no_key);
    Ok(SetupReport {
        hosts: choice.provider.traffic.iter().map(ToString::to_string).collect(),
        secrets: choice.provider.keys.iter().map(|key| key.variable.to_string()).collect(),
        logged_in: choice.login.is_some(),
        files: paths,
        hooks: setup.user_hooks,
        mcp_servers: choice
            .mcp_servers
            .iter()
            .filter(|it| it.is_granted)
            .map(|it| printable(&it.name))
            .collect(),
        left_out: setup.left_out,
    })
}
