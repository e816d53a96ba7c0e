//! The manual, from the definition of the command line: `manual DIRECTORY` writes the man pages
//! there, and the test holds `docs/commands.md` to it.

mod man;
#[cfg(test)]
mod reference;

use std::path::PathBuf;
use std::{env, fs, io};

use clap::Command;

/// `command` and all beneath it that a user is meant to see, each before its subcommands.
fn visible(command: &Command) -> Vec<&Command> {
    let below = command.get_subcommands().filter(|one| is_listed(one)).flat_map(visible);
    [command].into_iter().chain(below).collect()
}

fn is_listed(command: &Command) -> bool {
    !command.is_hide_set() && command.get_name() != "help"
}

/// Their heading without its colon, and their lines.
fn examples(command: &Command) -> (String, Vec<String>) {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut lines = text.lines();
    let heading = lines.next().unwrap_or_default().trim_end_matches(':').to_owned();
    (heading, lines.map(|line| line.strip_prefix("  ").unwrap_or(line).to_owned()).collect())
}

fn main() -> io::Result<()> {
    let directory = env::args_os().nth(1).map(PathBuf::from);
    let directory = directory.ok_or_else(|| io::Error::other("usage: manual DIRECTORY"))?;
    fs::create_dir_all(&directory)?;
    visible(&sandkeep::definition()).into_iter().try_for_each(|one| man::write(one, &directory))
}
