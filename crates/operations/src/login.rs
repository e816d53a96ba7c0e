//! Keeping one login to an agent's account for every sandbox.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::{Command, Stdio};

use sandkeep_agents::Agent;
use sandkeep_client::environment;
use sandkeep_credentials::StoredLogin;
use sandkeep_supervisor::{find_agent, find_program};
use sandkeep_types::{AgentName, Error, IoContext, Result};
use serde::Serialize;

use crate::paths::cwd;
use crate::{Observer, block_on};

#[derive(Serialize)]
pub struct Login {
    pub agent: AgentName,
    logged_in: bool,
}

fn stored(name: &AgentName) -> Result<(&'static Agent, StoredLogin)> {
    let agent = find_agent(name.as_str())?;
    let none = || {
        Error::usage(format!("Sandkeep keeps no login for {name}"))
            .hint(format!("give it a key instead; `sandkeep agents {name}` lists the variables"))
    };
    Ok((agent, StoredLogin::of(agent, &environment()?.state_dir).ok_or_else(none)?))
}

pub fn forget(name: &AgentName) -> Result<Login> {
    let (agent, login) = stored(name)?;
    remove(&login.beside("new"))?;
    block_on(login.forget()).map(|()| Login { agent: agent.name.clone(), logged_in: false })
}

/// Runs the vendor's own login, with `arguments` and on this process's terminal. It starts in an empty
/// directory of settings, so the user's login outside Sandkeep stays as it is.
pub fn log_in(
    name: &AgentName,
    arguments: &[String],
    stdout: Stdio,
    observer: &dyn Observer,
) -> Result<Login> {
    let (agent, login) = stored(name)?;
    let (format, fresh) = (login.format(), login.beside("new"));
    let program = find_program(agent.program().as_ref(), &cwd()?);
    let mut command = Command::new(program.ok_or_else(|| agent.not_installed())?);
    remove(&fresh)?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&fresh);
    made.cannot(|| format!("create {}", fresh.display()))?;
    let (variable, within) = agent
        .moved_by
        .as_ref()
        .map_or(("HOME", &agent.directory), |it| (it.variable.as_str(), &it.adds));
    command.args(&format.arguments).args(arguments).current_dir(&fresh).env(variable, &fresh);
    // Gemini would ask whether to trust that directory, which is empty.
    command.env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    for name in agent.keys().map(|key| key.as_str()).chain(["CLAUDE_SECURESTORAGE_CONFIG_DIR"]) {
        command.env_remove(name);
    }
    format.note.iter().for_each(|note| observer.note(note));
    let status = command.stdout(stdout).status().cannot(|| format!("start {name}"));
    let made = fresh.join(within).join(&format.file);
    let content = fs::read(&made).ok().and_then(|it| serde_json::from_slice(&it).ok());
    let is_login = content.is_some_and(|it| format.token(&it).is_some());
    if is_login {
        block_on(login.replace(&made))?;
    }
    remove(&fresh)?;
    let status = status?;
    is_login.then(|| Login { agent: agent.name.clone(), logged_in: true }).ok_or_else(|| {
        Error::failed(format!("{name} ended ({status}) and left no login to keep"))
            .hint(format!("run `sandkeep login {name}` again, and finish signing in"))
    })
}

fn remove(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.cannot(|| format!("delete {}", directory.display())),
    }
}
