//! What an agent's CLI needs in a sandbox: its hosts, its key, its hooks and the user's settings.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkeep_types::{Error, Result};
use serde_json::Value;

use crate::{Agent, ProviderAccess, claude, codex, gemini};

/// For the checkpoint that follows an approval, which on a large tree can be a full scan.
const CHECKPOINT: Duration = Duration::from_secs(120);
/// Between the hook's own deadline and the vendor's, after which the call would run.
const MARGIN: Duration = Duration::from_secs(30);

pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The facts about one CLI.
pub struct Vendor {
    pub package: &'static str,
    /// Each holds a key or a token. The first that is set is the one in use.
    pub keys: &'static [&'static str],
    pub base_url: &'static str,
    pub api_host: &'static str,
    pub login_hosts: &'static [&'static str],
    /// Its directory in the home.
    pub directory: &'static str,
    /// The variable that moves that directory, and what the CLI adds to its value.
    pub moved_by: (&'static str, &'static str),
    /// What the user wrote or installed there. `NAME/*` leaves the directory itself writable.
    pub belongings: &'static [&'static str],
    /// What else there makes the CLI run programs. A sandbox is not shown these as they are.
    pub settings: &'static [&'static str],
    /// The arguments that log in, and the file in its directory that then holds the login.
    pub login: (&'static [&'static str], &'static str),
    /// The arguments that go on with the newest conversation.
    pub resume: &'static str,
    /// Where its design leaves a way to switch the hooks off.
    pub weakness: &'static str,
}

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
    /// Those after the program.
    pub arguments: &'a [OsString],
    pub variables: Variables<'a>,
    /// The content of a file of the host, if the sandbox may know it.
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// The real path of a regular file of the host that no run can have written. Only such a file may name others.
    pub own_file: &'a dyn Fn(&Path) -> Option<PathBuf>,
    /// Whether a path could lead to a file, even one that cannot be `read`.
    pub is_there: &'a dyn Fn(&Path) -> bool,
    pub home: &'a Path,
    /// `HOME` is another directory. Then this is one for the CLI's temporary files.
    pub apart: Option<&'a Path>,
    pub workspace: &'a Path,
    pub cwd: &'a Path,
    pub provider: &'a ProviderAccess,
    /// Whether the user passes this variable into the sandbox themselves.
    pub is_passed: &'a dyn Fn(&str) -> bool,
    /// What the sandbox has in place of the vendor's key.
    pub placeholder: Option<&'a str>,
    /// There is no key, and the user has logged in.
    pub has_login: bool,
    pub hooks: Option<Hooks<'a>>,
}

/// What to add to a run. Paths are as the sandbox sees them.
#[derive(Debug, Default)]
pub struct AgentSetup {
    /// They go before the user's own.
    pub arguments: Vec<&'static str>,
    pub env: Vec<(&'static str, OsString)>,
    /// Read-only.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Files of the host that the user's settings name. They are read-only too.
    pub shared: Vec<PathBuf>,
    /// What of the user's set-up the agent does without.
    pub left_out: Vec<String>,
    /// JSON files of the CLI's own, relative to the home, and what to [`amend`](crate::amend) in each.
    pub state: Vec<(&'static str, Value)>,
    pub login: Option<SharedLogin>,
}

/// Where the CLI is to find the user's login, which it rewrites when it renews a token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SharedLogin {
    File(PathBuf),
    Directory(PathBuf),
}

impl Agent {
    pub fn vendor(self) -> &'static Vendor {
        match self {
            Self::Claude => &claude::VENDOR,
            Self::Codex => &codex::VENDOR,
            Self::Gemini => &gemini::VENDOR,
        }
    }

    /// A host that it tries once at each start, with no setting to stop it, and does without.
    pub fn futile_host(self, arguments: &[OsString]) -> Option<&'static str> {
        (self == Self::Codex).then(|| codex::futile_host(arguments)).flatten()
    }

    pub fn not_installed(self) -> Error {
        Error::not_found(format!("`{self}` is not installed, or not on PATH"))
            .hint(format!("install it with `npm install -g {}`", self.vendor().package))
    }

    /// Where the user's own files for this CLI are on the host.
    pub fn host_directory(self, variables: Variables, home: &Path) -> PathBuf {
        let Vendor { directory, moved_by: (variable, tail), .. } = self.vendor();
        let moved = variables(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        moved.map_or_else(|| home.join(directory), |path| path.join(tail))
    }

    pub fn agent_setup(self, situation: &Situation) -> Result<AgentSetup> {
        let mut agent_setup = match self {
            Self::Claude => claude::agent_setup(situation),
            Self::Codex => codex::agent_setup(situation),
            Self::Gemini => gemini::agent_setup(situation),
        }?;

        if situation.apart.is_some() {
            let Vendor { directory, moved_by: (variable, tail), .. } = self.vendor();
            let place = if tail.is_empty() {
                situation.home.join(directory)
            } else {
                situation.home.into()
            };
            agent_setup.env.push((variable, place.into()));
        }
        agent_setup.login.take_if(|_| !situation.has_login);
        Ok(agent_setup)
    }
}

impl Hooks<'_> {
    /// Every vendor runs the tool when a hook crashes or is missing, but not after status 2.
    pub(crate) fn command(self, agent: Agent) -> String {
        let start = self.start(agent);
        format!(
            "{start} || {{ echo 'Sandkeep blocked this call, since its hook failed.' >&2; exit 2; }}"
        )
    }

    pub(crate) fn start(self, agent: Agent) -> String {
        let (program, guard, deadline) = (self.program, self.guard, self.deadline().as_secs());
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
    pub(crate) fn users_file(&self, agent: Agent, name: &str) -> PathBuf {
        agent.host_directory(self.variables, self.home).join(name)
    }

    /// Where `text` leads from a settings file in `directory`.
    pub(crate) fn named(&self, text: &str, directory: &Path) -> PathBuf {
        let in_home =
            ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| text.strip_prefix(start));
        in_home.map_or_else(|| directory.join(text), |rest| self.home.join(rest))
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
