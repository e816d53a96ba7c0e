//! Keeping one login to an agent's account for every sandbox.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandkeep_agents::Agent;
use sandkeep_client::environment;
use sandkeep_supervisor::{find_program, login_directory};
use sandkeep_types::{Error, IoContext, Result};
use serde::Serialize;

use crate::Observer;
use crate::paths::cwd;

#[derive(Serialize)]
pub struct Login {
    agent: Agent,
    logged_in: bool,
}

/// Where the login is kept, and where the vendor's program makes a new one. Sandboxes write the first,
/// so that program never starts there.
fn directories(agent: Agent) -> Result<[PathBuf; 2]> {
    let kept = login_directory(&environment()?.state_dir, agent);
    let fresh = kept.with_extension("new");
    remove(&fresh).map(|()| [kept, fresh])
}

pub fn forget(agent: Agent) -> Result<Login> {
    let [kept, _] = directories(agent)?;
    remove(&kept).map(|()| Login { agent, logged_in: false })
}

/// Runs the vendor's own login, with `arguments` and on this process's terminal.
pub fn log_in(
    agent: Agent,
    arguments: &[String],
    stdout: Stdio,
    observer: &dyn Observer,
) -> Result<Login> {
    let ([kept, fresh], vendor) = (directories(agent)?, agent.vendor());
    let program = find_program(agent.name().as_ref(), &cwd()?);
    let mut command = Command::new(program.ok_or_else(|| agent.not_installed())?);
    for directory in [&kept, &fresh] {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        made.cannot(|| format!("create {}", directory.display()))?;
    }
    let (variable, tail) = vendor.moved_by;
    command.args(vendor.login.0).args(arguments).current_dir(&fresh).env(variable, &fresh);
    // Gemini would ask whether to trust that directory, which is empty.
    command.env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    for name in vendor.keys.iter().chain([&"CLAUDE_SECURESTORAGE_CONFIG_DIR"]) {
        command.env_remove(name);
    }
    command.stdout(stdout);
    if vendor.login.0.is_empty() {
        observer.note(&format!(
            "{agent} has no command for this: sign in at its prompt, then type /quit"
        ));
    }
    let status = command.status().cannot(|| format!("start {agent}"));
    let made = fresh.join(tail).join(vendor.login.1);
    let moved = fs::set_permissions(&made, fs::Permissions::from_mode(0o600))
        .and_then(|()| fs::rename(&made, kept.join(vendor.login.1)));
    remove(&fresh)?;
    let status = status?;
    moved.map_err(|cause| {
        Error::failed(format!("{agent} ended ({status}) and left no login to keep: {cause}"))
            .hint(format!("run `sandkeep login {agent}` again, and finish signing in"))
    })?;
    Ok(Login { agent, logged_in: true })
}

fn remove(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.cannot(|| format!("delete {}", directory.display())),
    }
}
