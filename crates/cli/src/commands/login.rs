use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use clap::Args;
use sandkeep_agents::Agent;
use sandkeep_client::environment;
use sandkeep_supervisor::{find_program, login_directory};
use sandkeep_types::{Error, IoContext, Result};
use serde_json::json;

use crate::Global;
use crate::context::cwd;
use crate::output::{answer, say};

/// Log in to a subscription once, for every sandbox
///
/// It starts the vendor's own login with an empty directory of settings, so your login outside
/// Sandkeep stays as it is. An agent in a sandbox can read this login; an API key, which is used
/// instead when it is set, it cannot.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep login claude
  sandkeep login codex -- --device-auth")]
pub struct Login {
    /// claude, codex or gemini
    agent: Agent,
    /// Delete the login
    #[arg(long)]
    forget: bool,
    /// For the vendor's login command
    #[arg(last = true, value_name = "ARGUMENT", conflicts_with = "forget")]
    arguments: Vec<String>,
}

impl Login {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let (agent, vendor) = (self.agent, self.agent.vendor());
        let kept = login_directory(&environment()?.state_dir, agent);
        // Sandboxes write where the login is kept, so the vendor's program never starts there.
        let fresh = kept.with_extension("new");
        remove(&fresh)?;
        if self.forget {
            remove(&kept)?;
            let report = json!({ "agent": agent, "logged_in": false });
            return answer(global.json, &report, format!("No login to {agent} is kept"));
        }
        let program = find_program(agent.name().as_ref(), &cwd()?);
        let mut command = Command::new(program.ok_or_else(|| agent.not_installed())?);
        for directory in [&kept, &fresh] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
            made.cannot(|| format!("create {}", directory.display()))?;
        }
        let (variable, tail) = vendor.moved_by;
        command
            .args(vendor.login.0)
            .args(&self.arguments)
            .current_dir(&fresh)
            .env(variable, &fresh);
        // Gemini would ask whether to trust that directory, which is empty.
        command.env("GEMINI_CLI_TRUST_WORKSPACE", "true");
        for name in vendor.keys.iter().chain([&"CLAUDE_SECURESTORAGE_CONFIG_DIR"]) {
            command.env_remove(name);
        }
        if global.json {
            command.stdout(std::io::stderr());
        }
        if vendor.login.0.is_empty() {
            say(format!("{agent} has no command for this: sign in at its prompt, then type /quit"));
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
        let report = json!({ "agent": agent, "logged_in": true });
        answer(global.json, &report, format!("Logged in to {agent}, for every sandbox"))
    }
}

fn remove(directory: &Path) -> Result<()> {
    match fs::remove_dir_all(directory) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.cannot(|| format!("delete {}", directory.display())),
    }
}
