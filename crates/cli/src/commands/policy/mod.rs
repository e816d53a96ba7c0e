//! The policy's commands.

mod change;
mod check;
pub mod denials;
mod show;
mod trust;

use clap::Subcommand;
use sandkeep_types::Result;

use crate::context::Context;

pub use self::change::{print_difference, report_enforced};
pub use self::trust::Trust;
pub use self::trust::offer as offer_trust;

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
#[command(defer = true)]
pub enum Policy {
    /// Add built-in presets, or your own. All are added or none
    Add(change::Add),
    /// Allow any traffic to one host and port, until you remove that layer
    Allow(change::Allow),
    /// Remove layers. All are removed or none
    Remove(change::Remove),
    /// List the sandbox's layers
    List(show::List),
    /// Show the rules in force, or the text of one layer
    Show(show::Show),
    /// Say whether something is allowed, and which rule decides. Exits with 1 if it is not
    Check(check::Check),
    /// Print a preset that would allow what the last run was denied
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
