//! `--help`, and `sandkeep` alone.

use std::fs;

use sandkeep_tests::{World, cases, json, repository};

cases![
    the_help_fits_one_screen_and_has_every_command: EMBEDDED_ONLY,
    every_command_has_help_with_an_example: EMBEDDED_ONLY,
    alone_it_says_how_to_start_and_later_shows_the_status,
];

/// Such as `policy add`. They are the headings of the reference, which its own test keeps current.
fn commands() -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    let headings = page.lines().filter(|line| line.starts_with("##"));
    let names: Vec<_> = headings.filter_map(|line| line.split_once("# sandkeep ")).collect();
    assert!(names.len() > 40);
    names.into_iter().map(|(_, name)| name.to_owned()).collect()
}

fn the_help_fits_one_screen_and_has_every_command(w: &mut World) {
    let help = w.sandkeep("--help").ok();
    // The last row is the next prompt's.
    assert!(help.lines().count() < 24 && help.lines().all(|line| line.len() <= 80), "{help}");
    assert!(!help.contains('\x1b'));
    let rows = help.lines().filter(|line| line.starts_with(' '));
    let cells = rows.flat_map(|row| [Some(row), row.get(41..)]).flatten();
    let mut listed: Vec<_> = cells.filter_map(|cell| cell.split_whitespace().next()).collect();
    let headings = ["Live runs", "Files", "Agents", "For a team", "More", "COMMAND"];
    let on_one_line = help.lines().filter(|line| headings.iter().any(|one| line.starts_with(one)));
    let names = headings
        .iter()
        .fold(Vec::from_iter(on_one_line).join(" "), |text, one| text.replace(one, ""));
    listed.extend(names.split([' ', ',']).filter(|word| !word.is_empty()));
    let mut wanted = commands();
    wanted.retain(|name| !name.contains(' '));
    wanted.push("help".into());
    listed.sort_unstable();
    listed.dedup();
    wanted.sort();
    assert_eq!(listed, wanted);
    for same in ["-h", "help", "--json --help"] {
        assert_eq!(w.sandkeep(same).ok(), help);
    }
    w.sandkeep("udno").exits(2).says("undo");
    w.sandkeep("hepl").exits(2).says("exists: 'help'");
    w.sandkeep("lgo").exits(2).says("'log'");
    w.sandkeep("snapshot lst").exits(2).says("'list'");
    w.sandkeep("--version").exits(0).says(env!("CARGO_PKG_VERSION"));
}

fn every_command_has_help_with_an_example(w: &mut World) {
    for command in commands() {
        let usage = format!("Usage: sandkeep {command}");
        w.sandkeep(&format!("{command} --help"))
            .exits(0)
            .says(&usage)
            .says("Example")
            .says("--json");
    }
    assert_eq!(w.daemon(), None);
}

fn alone_it_says_how_to_start_and_later_shows_the_status(w: &mut World) {
    w.sandkeep("").exits(0).says("sandkeep run -- ");
    w.try_host("cd; sandkeep").exits(0).says("sandkeep run -- ");
    assert_eq!(w.json(""), json!(null));
    w.sandkeep("-n absent").exits(1).says("absent");
    assert_eq!(w.json("list"), json!([]));

    w.run("true");
    w.sandkeep("").exits(0).says("Enforced");
    assert_eq!(w.json("")["name"], "project");
    assert_eq!(w.try_host("cd; sandkeep -n project --json").json()["name"], "project");
}
