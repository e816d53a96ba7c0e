use clap::Subcommand;
use sandkeep_client::environment;
use sandkeep_operations::{block_on, daemon};
use sandkeep_types::Result;

use crate::Global;
use crate::output::answer;

/// Check or stop the background daemon, which starts by itself and exits when idle
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sandkeep daemon status")]
#[command(defer = true)]
pub enum Daemon {
    /// Say whether the daemon is running
    #[command(after_help = "Example:\n  sandkeep daemon status --json")]
    Status,
    /// Have the daemon finish its work and exit. Live runs are not affected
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
            let status = if is_stop {
                daemon::stop(&environment).await
            } else {
                daemon::status(&environment).await
            }?;
            let text = match (status.pid, is_stop) {
                (None, _) => "No daemon is running".to_owned(),
                (Some(pid), true) => format!("Stopped the daemon, process {pid}"),
                (Some(pid), false) => {
                    format!("The daemon is process {pid}, with its state in {}", status.state_dir)
                }
            };
            answer(global.json, &status, text)
        })
    }
}
