//! What it costs to run a command that does nothing.

use std::fs;
use std::path::Path;
use std::time::Instant;

use super::lab::{Lab, Ran, Workdir, check, text};
use super::sample::{Pair, Side, Summary, turns};
use crate::Result;

const RUN: [&str; 3] = ["sandkeep", "run", "--"];

pub fn warm(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.small_tree()?;
    let (workdir, tree) = (lab.workdir(&tree)?, text(&tree)?);
    let mounts = ["--ro-bind", "/", "/", "--bind", tree, tree, "--dev", "/dev", "--proc", "/proc"];
    let bwrap = [&["bwrap", "--unshare-all"], &mounts[..], &["--"]].concat();
    compare(lab, &workdir, rounds, |side, command| match side {
        Side::Ours => workdir.run(&[&RUN, command].concat()),
        Side::Theirs => workdir.run(&[&bwrap, command].concat()),
    })
}

pub fn beside_sandlock(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.small_tree()?;
    let (workdir, tree) = (lab.workdir(&tree)?, text(&tree)?);
    let system =
        ["/usr", "/bin", "/lib", "/lib64", "/etc"].into_iter().filter(|it| Path::new(it).exists());
    let mut sandlock = vec!["sandlock", "run", "--workdir", tree, "-w", tree];
    sandlock.extend(system.flat_map(|path| ["-r", path]));
    workdir.run(&[&sandlock[..], &["--on-exit", "abort", "--", "touch", "dropped"]].concat())?;
    check(!workdir.directory.join("dropped").exists(), "Sandlock can take a write back")?;
    compare(lab, &workdir, rounds, |side, command| match side {
        Side::Ours => workdir.run(&[&RUN, command].concat()),
        Side::Theirs => workdir.run(&[&sandlock[..], &["--"], command].concat()),
    })
}

pub fn beside_nono(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.small_tree()?;
    let workdir = lab.workdir(&tree)?.with("NONO_NO_UPDATE_CHECK", "1");
    let nono = [
        "nono",
        "run",
        "--silent",
        "--block-net",
        "--allow",
        text(&tree)?,
        "--rollback",
        "--no-rollback-prompt",
        "--",
    ];
    workdir.run(&[&nono[..], &["touch", "made"]].concat())?;
    fs::remove_file(tree.join("made"))?;
    let sessions = workdir.json(&["nono", "rollback", "list", "--json"])?;
    check(sessions.as_array().is_some_and(|all| !all.is_empty()), "nono can take a write back")?;
    compare(lab, &workdir, rounds, |side, command| match side {
        Side::Ours => workdir.run(&[&RUN, command].concat()),
        Side::Theirs => workdir.run(&[&nono, command].concat()),
    })
}

/// The agent is a program that does nothing, since a real one's own start varies by more than is added.
pub fn agent(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (tree, home) = (lab.small_tree()?, lab.directory()?);
    let (settings, program) = (home.path().join(".claude"), home.path().join("claude"));
    for plugin in (0..100).map(|number| settings.join(format!("plugins/cache/shop/{number}/1.0.0")))
    {
        fs::create_dir_all(plugin.join("skills"))?;
        fs::write(plugin.join("plugin.json"), r#"{"description": "A plugin"}"#.repeat(40))?;
        (0..9).try_for_each(|skill| {
            fs::write(plugin.join(format!("skills/{skill}.md")), "A skill")
        })?;
    }
    fs::write(
        settings.join("settings.json"),
        r#"{"hooks": {"Stop": [{"hooks": [{"command": "true"}]}]}}"#,
    )?;
    fs::write(home.path().join(".claude.json"), r#"{"mcpServers": {"a": {"command": "true"}}}"#)?;
    fs::copy("/bin/true", &program)?;
    let workdir = lab.workdir(&tree)?.with("HOME", home.path()).with("ANTHROPIC_API_KEY", "dummy");
    let report = workdir.json(&["sandkeep", "agents", "claude", "--json"])?;
    check(report[0]["hooks"] == 1 && report[0]["mcp_servers"][0] == "a", "it has its set-up")?;
    let (command, mut pair) = ([&RUN[..], &[text(&program)?]].concat(), Pair::default());
    workdir.run(&command)?;
    lab.settle()?;
    for _ in 0..rounds {
        pair.ours.push(workdir.run(&command)?.seconds - workdir.run(&command[3..])?.seconds);
    }
    Ok(vec![pair])
}

/// From a key at `attach` until the program's answer to it is on that client's stdout.
pub fn echo(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let workdir = lab.small_tree().and_then(|tree| lab.workdir(&tree))?;
    let detach = ["sandkeep", "run", "--detach", "--terminal", "--"];
    let program = ["sh", "-c", "stty -echo; echo ready; exec sed -u /end/q"];
    workdir.run(&[&detach[..], &program].concat())?;
    while !workdir.run(&["sandkeep", "output"])?.stdout.contains("ready") {}
    let (mut client, mut pair) = (workdir.converse(&["sandkeep", "attach"])?, Pair::default());
    check(client.answer()? == "ready", "the scrollback came")?;
    for round in (0..rounds).map(|round| round.to_string()) {
        let start = Instant::now();
        let answer = client.ask(&round)?;
        pair.ours.push(start.elapsed().as_secs_f64());
        check(answer == round, "the keys came back")?;
    }
    client.ask("end").map(|_| vec![pair])
}

pub fn cold(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    lab.raise_loopback()?;
    let tree = lab.small_tree()?;
    let workdir = lab.workdir(&tree)?;
    compare(lab, &workdir, rounds, |side, command| {
        workdir.run(&["sandkeep", "daemon", "stop"])?;
        match side {
            Side::Ours => workdir.run(&[&RUN, command].concat()),
            Side::Theirs => workdir.run(&[&["srt"], command].concat()),
        }
    })
}

fn compare(
    lab: &Lab,
    workdir: &Workdir,
    rounds: u32,
    inside: impl Fn(Side, &[&str]) -> Result<Ran>,
) -> Result<Vec<Pair>> {
    let sentinel = workdir.home.join("sentinel");
    let write = ["sh", "-c", r#"touch "$0" 2> /dev/null; echo ran"#, text(&sentinel)?];
    for side in turns(1) {
        let has_run = inside(side, &write)?.stdout.contains("ran");
        check(has_run && !sentinel.exists(), "the command cannot write outside the project")?;
    }
    lab.settle()?;

    let (mut pair, mut bare) = (Pair::default(), Vec::new());
    for side in turns(rounds) {
        pair.push(side, inside(side, &["true"])?.seconds);
        bare.push(workdir.run(&["true"])?.seconds);
    }
    let checkpoints = workdir.json(&["sandkeep", "snapshot", "list", "--json"])?;
    let checkpoints = checkpoints.as_array().map_or(0, Vec::len);
    check(checkpoints > 2 * rounds as usize, "each run took two checkpoints")?;
    let spawning = Summary::of(&bare).map_or(0.0, |bare| bare.median);
    pair.ours.iter_mut().chain(&mut pair.theirs).for_each(|seconds| *seconds -= spawning);
    Ok(vec![pair])
}

/// The walk is `du`, which does nothing but list and stat.
pub fn after_exit(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (workdir, mut pair) = (lab.workdir(&tree)?, Pair::default());
    workdir.run(&["sandkeep", "snapshot", "create"])?;
    let covered = workdir.covered()?;
    lab.settle()?;
    for side in turns(rounds) {
        workdir.run(&["sandkeep", "daemon", "stop"])?;
        let ran = match side {
            Side::Ours => workdir.run(&[&RUN[..], &["true"]].concat())?,
            Side::Theirs => workdir.run(&["du", "-s"])?,
        };
        pair.push(side, ran.seconds);
    }
    check(workdir.covered()? == covered, "the whole tree is still covered")?;
    Ok(vec![pair])
}
