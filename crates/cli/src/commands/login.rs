use std::io;
use std::process::Stdio;

use clap::Args;
use sandkeep_operations::login;
use sandkeep_types::{AgentName, Result};

use crate::Global;
use crate::output::answer;
use crate::printer::Printer;

/// Log in to a subscription once, for every sandbox
///
/// It starts the vendor's own login with an empty directory of settings, so your login outside
/// Sandkeep stays as it is. The agent gets placeholders, and Sandkeep renews the tokens.
/// If you set an API key, that is used instead.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep login claude
  sandkeep login codex -- --device-auth")]
pub struct Login {
    /// claude, codex or gemini
    agent: AgentName,
    /// Delete the login
    #[arg(long)]
    forget: bool,
    /// Arguments for the vendor's own login command
    #[arg(last = true, value_name = "ARGUMENT", conflicts_with = "forget")]
    arguments: Vec<String>,
}

impl Login {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let agent = &self.agent;
        if self.forget {
            return answer(
                global.json,
                &login::forget(agent)?,
                format!("No login to {agent} is kept"),
            );
        }
        let stdout = if global.json { io::stderr().into() } else { Stdio::inherit() };
        let login = login::log_in(agent, &self.arguments, stdout, &Printer { json: global.json })?;
        answer(global.json, &login, format!("Logged in to {agent}, for every sandbox"))
    }
}
