//! `docs/commands.md`.

use std::fmt::{self, Write};
use std::{env, fs};

use clap::builder::StyledStr;
use clap::{Arg, Command};

use crate::{examples, is_listed, visible};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands.md");
const INTRODUCTION: &str = "\
# Commands

Generated from `crates/cli` by `UPDATE=1 cargo test -p sandkeep --example manual`. The same text is in
`sandkeep help COMMAND` and in the man pages. Global options go before or after the command.
";

fn text(styled: Option<&StyledStr>) -> String {
    styled.map(ToString::to_string).unwrap_or_default()
}

fn row(page: &mut String, cells: [&str; 2]) -> fmt::Result {
    let [left, right] = cells.map(|cell| cell.trim().replace('|', r"\|").replace('\n', " "));
    writeln!(page, "| {left} | {right} |")
}

fn meaning(argument: &Arg) -> String {
    let mut meaning = text(argument.get_long_help().or(argument.get_help()));
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|one| one.get_name()).collect();
        if !choices.is_empty() {
            meaning += &format!(" [one of: {}]", choices.join(", "));
        }
        for default in argument.get_default_values() {
            meaning += &format!(" [default: {}]", default.display());
        }
    }
    meaning
}

fn section(page: &mut String, command: &Command, is_top: bool) -> fmt::Result {
    let name = command.get_bin_name().unwrap_or(command.get_name());
    let level = if name.split(' ').count() > 2 { "###" } else { "##" };
    let about = text(command.get_long_about().or(command.get_about()));
    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage: ");
    writeln!(page, "\n{level} {name}\n\n{about}\n\n```text\n{usage}\n```")?;

    let is_own = |one: &&Arg| is_top || !(one.is_global_set() || one.get_id() == "help");
    let arguments = command.get_arguments().filter(|one| !one.is_hide_set()).filter(is_own);
    for (number, argument) in arguments.enumerate() {
        if number == 0 {
            page.push_str("\n| Argument | Meaning |\n|---|---|\n");
        }
        let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
        row(page, [&format!("`{short}{argument}`"), &meaning(argument)])?;
    }
    for (number, below) in command.get_subcommands().filter(|one| is_listed(one)).enumerate() {
        if number == 0 {
            page.push_str("\n| Command | Does |\n|---|---|\n");
        }
        let link = format!("[{0}](#{1}-{0})", below.get_name(), name.replace(' ', "-"));
        row(page, [&link, &text(below.get_about())])?;
    }
    let (heading, lines) = examples(command);
    writeln!(page, "\n{heading}:\n\n```sh\n{}\n```", lines.join("\n"))
}

#[test]
fn the_reference_page_is_current() {
    let mut page = INTRODUCTION.to_owned();
    for (number, command) in visible(&sandkeep::definition()).into_iter().enumerate() {
        section(&mut page, command, number == 0).unwrap();
    }
    if env::var_os("UPDATE").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == page, "commands.md is stale: run with UPDATE=1");
}
