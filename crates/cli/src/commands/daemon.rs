use clap::Subcommand;
use sandkeep_client::{daemon_greeting, environment, stop_daemon};
use sandkeep_types::Result;
use serde_json::json;

use super::block_on;
use crate::Global;
use crate::output::answer;

/// Look at the daemon, which starts by itself and exits when idle
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sandkeep daemon status")]
#[command(defer = true)]
pub enum Daemon {
    /// Say whether it is running
    #[command(after_help = "Example:\n  sandkeep daemon status --json")]
    Status,
    /// Let it finish its work and exit. Runs go on
    #[command(after_help = "Example:\n  sandkeep daemon stop")]
    Stop,
    #[command(hide = true)]
    Serve,
}

impl Daemon {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let is_stop = match self {
            Self::Serve => return sandkeep_daemon::serve().map(|()| 0),
            Self::Status => false,
            Self::Stop => true,
        };
        block_on(async {
            let environment = environment()?;
            let greeting = match is_stop {
                true => stop_daemon(&environment).await?,
                false => daemon_greeting(&environment).await?,
            };
            let pid = greeting.as_ref().map(|greeting| greeting.process.pid());
            let text = match (pid, is_stop) {
                (None, _) => "No daemon is running".to_owned(),
                (Some(pid), true) => format!("Stopped the daemon, process {pid}"),
                (Some(pid), false) => {
                    format!(
                        "The daemon is process {pid}, with its state in {}",
                        environment.state_dir
                    )
                }
            };
            let value = json!({
                "pid": pid,
                "running": pid.is_some() && !is_stop,
                "version": greeting.map(|greeting| greeting.version),
                "state_dir": environment.state_dir,
            });
            answer(global.json, &value, text)
        })
    }
}
