//! What a run takes from whoever starts it: variables, secrets, presets and a git identity.
//!
//! On this machine a supervisor has all that anyway. For another node it is gathered here, and
//! travels sealed with the run's request.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Stdio;
use std::str::FromStr;

use sandkeep_agents::{Agent, KeySource, ProviderAccess};
use sandkeep_client::Client;
use sandkeep_credentials::Helpers;
use sandkeep_policy::{Credential, Layer};
use sandkeep_policy_formats::{builtin, compile};
use sandkeep_supervisor::{Job, chosen_provider};
use sandkeep_types::{AgentName, Error, Result, printable};
use serde::{Deserialize, Serialize};

use crate::{Session, on_node, presets};

/// These describe the caller's terminal.
const TERMINAL: [&str; 4] = ["TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR"];
const LOCALE: [&str; 3] = ["LANG", "LC_ALL", "LC_CTYPE"];
const GIT_USER: [&str; 4] =
    ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"];

/// Each replaces or unsets a variable of the node's.
pub type Overrides = Vec<(OsString, Option<OsString>)>;

/// Something of the caller's, or with the prefix `node:` of the node's.
#[derive(Clone, Debug)]
pub struct Whose<T> {
    pub value: T,
    pub is_nodes: bool,
}

pub const NODE_PREFIX: &str = "node:";

impl<T: FromStr> FromStr for Whose<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let rest = text.strip_prefix(NODE_PREFIX);
        Ok(Self { value: rest.unwrap_or(text).parse()?, is_nodes: rest.is_some() })
    }
}

/// What a command names with `--env`, `--secret` and `--preset`.
pub struct NamedGrants {
    pub env: Vec<Whose<(OsString, Option<OsString>)>>,
    pub secrets: Vec<Whose<Credential>>,
    /// A name with a `/` or a `.` in it is a file's.
    pub presets: Vec<Whose<String>>,
}

/// The same, looked up. These go into the [`Job`].
#[derive(Default)]
pub struct Gathered {
    pub env: Overrides,
    pub secrets: Vec<Credential>,
    pub layers: Vec<Layer>,
    pub variables: Overrides,
}

fn own(name: impl AsRef<OsStr>) -> (OsString, Option<OsString>) {
    (name.as_ref().into(), env::var_os(name))
}

fn require(option: &str, name: &OsStr) -> Result<OsString> {
    let shown = printable(name.as_encoded_bytes());
    env::var_os(name).ok_or_else(|| {
        Error::not_found(format!("{option} {shown}: that variable is not set"))
            .hint(format!("export it; or put `{NODE_PREFIX}` before its name, for the node's own"))
    })
}

impl NamedGrants {
    pub async fn gather(self, session: Session<'_>) -> Result<Gathered> {
        let mut gathered = Gathered::default();
        let is_sent = |is_nodes: bool| !is_nodes && session.client.is_remote();
        for Whose { value: name, is_nodes } in self.presets {
            let layer = match (name.contains(['/', '.']), is_nodes) {
                (false, _) => builtin(&name)?,
                (true, false) => presets::read_here(session, name.into()).await?,
                (true, true) => on_node::read_preset(session, name.into()).await?,
            };
            if is_sent(is_nodes) {
                let policy = compile(std::slice::from_ref(&layer))?;
                let passed =
                    env::vars_os().map(|(name, _)| name).filter(|name| policy.allows_env(name));
                let secret = policy.credentials().iter().map(|one| own(one.variable.as_str()));
                gathered.variables.extend(passed.map(own).chain(secret));
            }
            gathered.layers.push(layer);
        }
        for Whose { value: (name, mut value), is_nodes } in self.env {
            if value.is_none() && is_sent(is_nodes) {
                value = Some(require("--env", &name)?);
            }
            gathered.env.push((name, value));
        }
        for Whose { value: secret, is_nodes } in self.secrets {
            let name = OsStr::new(secret.variable.as_str());
            gathered.variables.retain(|(known, _)| known != name);
            if is_sent(is_nodes) {
                gathered.variables.push((name.into(), Some(require("--secret", name)?)));
            }
            gathered.secrets.push(secret);
        }
        Ok(gathered)
    }
}

/// What a run on another node gets without being told to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Caller {
    /// The terminal's type, the locale, and git's variables for who commits.
    common: Overrides,
    git_user: Vec<(String, String)>,
    names: Vec<OsString>,
    /// For each agent that the caller has a key or a provider of their own for.
    providers: Vec<(AgentName, Result<ProviderAccess>)>,
}

impl Caller {
    /// It has the providers of `agents` alone, as `job` would choose them here.
    pub fn here(agents: impl IntoIterator<Item = &'static Agent>, job: Option<&Job>) -> Self {
        let helpers = Helpers {
            writable: Vec::from_iter(
                crate::paths::cwd()
                    .and_then(|cwd| Client::default_workspace(&cwd))
                    .map(|it| it.path.to_path_buf()),
            ),
            other_workspaces: Vec::new(),
        };
        let resolved = |agent| {
            let mut provider = chosen_provider(agent, job)?;
            for key in &mut provider.keys {
                key.source = helpers.resolve(key.source.clone())?;
            }
            Ok(provider)
        };
        let providers = agents.into_iter().map(|agent| (agent.name.clone(), resolved(agent)));
        let is_unchosen = |it: &ProviderAccess| it.keys.is_empty() && !it.is_custom;
        let providers = providers.filter(|(_, it)| !it.as_ref().is_ok_and(is_unchosen));
        let git_user = git_user();
        // What the caller lacks stays the node's.
        let locale = LOCALE.into_iter().map(own).filter(|(_, value)| value.is_some());
        let git = GIT_USER
            .into_iter()
            .map(own)
            .filter(|(_, value)| value.is_some() || !git_user.is_empty());
        Self {
            common: TERMINAL.into_iter().map(own).chain(locale).chain(git).collect(),
            git_user,
            names: env::vars_os().map(|(name, _)| name).collect(),
            providers: providers.collect(),
        }
    }

    /// Gives `job` the common variables, and its agents' providers unless it names a key as the node's.
    pub fn add_to(&self, job: &mut Job) -> Result<()> {
        let is_nodes = |name: &&str| {
            job.secrets.iter().any(|it| *name == it.variable.as_str())
                && job.variables.iter().all(|(sent, _)| sent != name)
        };
        let mut agents = job.granted_agents()?;
        agents.retain(|agent| !agent.keys().any(|key| is_nodes(&key.as_str())));
        for (name, provider) in
            self.providers.iter().filter(|(name, _)| agents.iter().any(|it| it.name == *name))
        {
            job.providers.push((name.clone(), provider.clone()?));
        }
        let keys =
            job.providers.iter().flat_map(|(_, it)| &it.keys).filter_map(|key| match &key.source {
                KeySource::Text(value) => Some((key.variable.as_str().into(), Some(value.into()))),
                _ => None,
            });
        job.variables.splice(..0, Vec::from_iter(keys.chain(self.common.iter().cloned())));
        job.git_user.clone_from(&self.git_user);
        job.callers_names.clone_from(&self.names);
        Ok(())
    }
}

/// From the caller's global config. A repository's own comes with the workspace, and overrides it.
fn git_user() -> Vec<(String, String)> {
    let mut git = std::process::Command::new("git");
    git.args(["config", "--global", "--includes", "--get-regexp", r"^user\.(name|email)$"]);
    let listing = git.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let pairs = listing.lines().filter_map(|line| line.strip_prefix("user.")?.split_once(' '));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}
