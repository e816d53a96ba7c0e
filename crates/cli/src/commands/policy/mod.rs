//! The policy's commands.

mod change;
mod check;
pub mod denials;
mod show;
mod trust;

use clap::Subcommand;
use sandkeep_types::Result;

pub use self::change::{print_difference, report_enforced, warn_about};
pub use self::trust::Trust;
use crate::context::Context;

/// Decide what the sandbox may reach
///
/// A policy is a set of layers: the base, and the presets that you add. Grants add up, and a deny
/// beats them all.
#[derive(Subcommand)]
#[command(after_help = "\
Examples:
  sandkeep policy add npm github
  sandkeep policy allow api.example.com
  sandkeep policy check https://registry.npmjs.org/left-pad")]
pub enum Policy {
    Add(change::Add),
    Allow(change::Allow),
    Remove(change::Remove),
    List(show::List),
    Show(show::Show),
    Check(check::Check),
    Suggest(denials::Suggest),
}

impl Policy {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        match self {
            Self::Add(command) => command.execute(context).await,
            Self::Allow(command) => command.execute(context).await,
            Self::Remove(command) => command.execute(context).await,
            Self::List(command) => command.execute(context).await,
            Self::Show(command) => command.execute(context).await,
            Self::Check(command) => command.execute(context).await,
            Self::Suggest(command) => command.execute(context).await,
        }
    }
}
