//! The `sandkeep` binary: it parses, calls the client, and prints. It is also the daemon's entry.
//!
//! It must not decide anything that another program on the client crate would have to repeat.

mod commands;
mod context;
mod forward;
mod output;
mod paths;
mod progress;

use std::process::ExitCode;

use clap::{Args, Parser};
use sandkeep_types::{ErrorKind, NodeName, SandboxName};

use crate::commands::Command;

/// Run a command confined to this project, see what it changed, and undo it.
#[derive(Parser)]
#[command(
    name = "sandkeep",
    version,
    after_help = "\
Example:
  sandkeep run -- make    # it can change only this project
  sandkeep diff           # what it changed
  sandkeep undo           # take that back, and keep your own edits"
)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// Act on this sandbox, not on the current directory's
    #[arg(short, long, global = true, value_name = "NAME")]
    name: Option<SandboxName>,
    /// Act on this node of a cluster, not on this machine's
    #[arg(long, global = true)]
    node: Option<NodeName>,
    /// Print JSON on stdout
    #[arg(long, global = true)]
    json: bool,
}

fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    forward::end_with_the_node();
    let (failure, json) = (command.failure_status(), global.json);
    ExitCode::from(command.execute(global).unwrap_or_else(|error| {
        output::fail(&error, json);
        if error.kind == ErrorKind::Usage { 2 } else { failure }
    }))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_has_help_with_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Example") && help.contains("sandkeep "), "{command}");
            let ours = |sub: &&clap::Command| !sub.is_hide_set() && sub.get_name() != "help";
            command.get_subcommands().filter(ours).for_each(check);
        }
        let mut command = super::Cli::command();
        command.build();
        check(&command);
    }
}
