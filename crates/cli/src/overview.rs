//! `sandkeep --help`: every command on one screen of 80 by 24, grouped by task.

use crate::output::BOLD;

const NAME_WIDTH: usize = 13;
const COLUMN_WIDTH: usize = 41;

/// A heading, and a few words for each command under it.
type Group = (&'static str, &'static [(&'static str, &'static str)]);

/// Each two stand side by side.
const GROUPS: [[Group; 2]; 3] = [
    [
        (
            "Run",
            &[
                ("run", "a command, confined"),
                ("agent", "one prompt to an agent"),
                ("login", "to an agent's account"),
                ("publish", "a port of a live run"),
                ("plan", "steps, all or nothing"),
                ("mcp", "serve any MCP client"),
            ],
        ),
        (
            "Review and take back",
            &[
                ("log", "each step, and denials"),
                ("diff", "what a run changed"),
                ("undo", "revert, keep your edits"),
                ("rewind", "files and conversation"),
                ("redo", "reverse either"),
                ("ui", "browse it all, live"),
            ],
        ),
    ],
    [
        (
            "Allow and deny",
            &[
                ("status", "what is enforced"),
                ("init", "presets from lock files"),
                ("policy", "what a run may reach"),
                ("trust", "the project's own rules"),
                ("approvals", "tool calls that wait"),
                ("accept", "a file set aside"),
            ],
        ),
        (
            "Sandboxes",
            &[
                ("snapshot", "take, list, restore"),
                ("apply", "merge a fork back"),
                ("create", "by name, or a container"),
                ("list", "all sandboxes"),
                ("rebuild", "its caches or container"),
                ("destroy", "end one"),
            ],
        ),
    ],
    [
        ("Set up", &[("doctor", "check this machine"), ("completions", "for bash, zsh or fish")]),
        ("Operate", &[("events", "the audit log"), ("backup", "make one, or restore it")]),
    ],
];

/// With only the commands that `program` has.
pub fn of(program: &clap::Command) -> String {
    let column = |(_, commands): Group| -> Vec<_> {
        let shown = commands.iter().filter(|(name, _)| program.find_subcommand(name).is_some());
        shown.map(|(name, words)| format!("  {name:NAME_WIDTH$}{words}")).collect()
    };
    let mut lines = vec![
        program.get_about().map(ToString::to_string).unwrap_or_default(),
        format!(
            "{BOLD}Usage:{BOLD:#} sandkeep [--version] [-n NAME] [--node NODE] [--json] [COMMAND]"
        ),
        String::new(),
    ];
    for pair @ [(first, _), (second, _)] in GROUPS {
        lines.push(format!("{BOLD}{first:COLUMN_WIDTH$}{second}{BOLD:#}"));
        let [left, right] = pair.map(column);
        lines.extend((0..left.len().max(right.len())).map(|row| {
            let [left, right] = [&left, &right].map(|cells| cells.get(row).map_or("", |one| one));
            format!("{left:COLUMN_WIDTH$}{right}").trim_end().to_owned()
        }));
    }
    lines.push(format!(
        "{BOLD}Live runs{BOLD:#}  ps, attach, output, wait, stop  {BOLD}Files{BOLD:#}  cp  {BOLD}Agents{BOLD:#}  agents, acp, guard"
    ));
    lines.push(format!("{BOLD}For a team{BOLD:#}  serve, token, quota, nodes, move  {BOLD}More{BOLD:#}  daemon, help COMMAND"));
    lines.push(format!(
        "{BOLD}Example:{BOLD:#} sandkeep run -- claude; sandkeep diff; sandkeep undo"
    ));
    lines.join("\n")
}
