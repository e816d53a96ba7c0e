//! The `sandkeep` binary: it parses, calls the operations, and prints. It is also the entry of the daemon and of workers.
//!
//! It must not decide anything that another front end would have to repeat.

mod commands;
mod context;
mod deadline;
mod output;
mod overview;
mod printer;
mod progress;
mod question;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser};
use sandkeep_types::{ErrorKind, NodeName, SandboxName, nearest};

use crate::commands::Command;

/// Run a command confined to this project, see what it changed, and undo it.
///
/// Without a command, it shows the status of this directory's sandbox, or how to start.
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
    command: Option<Command>,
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

/// The command line with every subcommand's arguments, which parsing leaves until it needs them.
pub fn definition() -> clap::Command {
    let mut definition = Cli::command();
    definition.build();
    definition
}

/// Completions and the overview are made only once parsing has failed, so no command pays for them.
fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        commands::complete_if_asked();
        let described = Cli::command().override_help(overview::of(&Cli::command()));
        with_nearest_command(described.try_get_matches().err().unwrap_or(error)).exit()
    })
}

/// clap's own measure misses two swapped letters in a short word, as in `lgo`.
fn with_nearest_command(mut error: clap::Error) -> clap::Error {
    let definition = Cli::command();
    let names = definition.get_subcommands().filter(|one| !one.is_hide_set());
    if let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidSubcommand)
        && std::env::args_os().nth(1).is_some_and(|first| first == **word)
        && let Some(near) = match &**word {
            "restore" | "prune" | "verify" => Some(format!("snapshot {word}")),
            "revert" | "rollback" => Some("undo".into()),
            _ => nearest(word, names.map(clap::Command::get_name).chain(["help"])),
        }
    {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::String(near));
    }
    error
}

/// The whole program. Call it first thing, with one thread.
pub fn main() -> ExitCode {
    sandkeep_confine::keep_to_built_in_lookups();
    let Cli { global, command } = parse();

    let (failure, json) = (command.as_ref().map_or(1, Command::failure_status), global.json);
    let status = match command {
        Some(command) => command.execute(global),
        None => commands::welcome(global),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        output::fail(&error, json);
        if error.kind == ErrorKind::Usage { 2 } else { failure }
    }))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_has_help_with_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Example") && help.contains("sandkeep "), "{command}");
            command.get_arguments().filter(|one| !one.is_hide_set()).for_each(|one| {
                assert!(one.get_help().is_some(), "{command} {one}");
            });
            let ours = |sub: &&clap::Command| !sub.is_hide_set() && sub.get_name() != "help";
            command.get_subcommands().filter(ours).for_each(check);
        }
        check(&super::definition());
    }
}
