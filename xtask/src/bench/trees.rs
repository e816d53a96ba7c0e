//! Work on the whole of the large tree.

use std::time::Duration;

use super::edits::Edit;
use super::lab::{Lab, check, memory_of, text};
use super::sample::{Pair, Side, turns};
use crate::Result;

/// Long enough for the daemon to finish what it does after a command.
const BECOME_IDLE: Duration = Duration::from_secs(2);

pub fn first_snapshot(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let sizes = lab.workdir(&tree)?.run(&["find", ".", "-type", "f", "-printf", "%s\n"])?.stdout;
    let bytes: u64 = sizes.lines().map(str::parse::<u64>).sum::<std::result::Result<_, _>>()?;
    let (mut time, mut size) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        let workdir = lab.workdir(&tree)?;
        let repository = workdir.home.join("restic");
        let workdir =
            workdir.with("RESTIC_REPOSITORY", repository).with("RESTIC_PASSWORD", "dummy");
        lab.settle()?;
        let (seconds, stored) = match side {
            Side::Ours => {
                let seconds = workdir.run(&["sandkeep", "snapshot", "create"])?.seconds;
                workdir.run(&["sandkeep", "snapshot", "verify"])?;
                (seconds, workdir.covered()?)
            }
            Side::Theirs => {
                workdir.run(&["restic", "init", "--no-cache"])?;
                let seconds =
                    workdir.run(&["restic", "backup", "--no-cache", "--quiet", "."])?.seconds;
                let stats =
                    workdir.json(&["restic", "stats", "--no-cache", "--quiet", "--json"])?;
                (seconds, stats["total_size"].as_u64())
            }
        };
        check(stored == Some(bytes), &format!("a snapshot of {stored:?} bytes has all {bytes}"))?;
        time.push(side, seconds);
        size.push(side, workdir.bytes_on_disk()?);
    }
    Ok(vec![time, size])
}

/// The fork's time includes syncing it and its first checkpoint. `cp` does neither.
pub fn fork(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (workdir, mut pair) = (lab.workdir(&tree)?, Pair::default());
    workdir.run(&["sandkeep", "snapshot", "create"])?;
    // ext4 passes over inodes that were freed lately, so no copy goes before the end.
    let mut copies = Vec::new();
    for (number, side) in turns(rounds).enumerate() {
        let (directory, name) = (lab.directory()?, format!("fork-{number}"));
        let copy = text(directory.path())?;
        lab.settle()?;
        let ran = workdir.run(&match side {
            Side::Ours => {
                vec!["sandkeep", "snapshot", "restore", "--to", &name, "--workspace", copy]
            }
            Side::Theirs => vec!["cp", "-aT", ".", copy],
        })?;
        pair.push(side, ran.seconds);
        workdir.run(&["diff", "--recursive", "--brief", "--no-dereference", ".", copy])?;
        copies.push(directory);
    }
    Ok(vec![pair])
}

/// Of a daemon that has taken the first snapshot, scanned again, and served runs and undos.
pub fn memory(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (mut idle, mut peak) = (Pair::default(), Pair::default());
    for _ in 0..rounds {
        let workdir = lab.workdir(&tree)?;
        let edit = Edit::choose(&workdir)?;
        for _ in 0..10 {
            edit.run_and_undo(&workdir)?;
        }
        workdir.run(&["sandkeep", "snapshot", "create"])?;
        let daemon = workdir.daemon()?;
        std::thread::sleep(BECOME_IDLE);
        idle.ours.push(memory_of(daemon, "VmRSS:")?);
        peak.ours.push(memory_of(daemon, "VmHWM:")?);
    }
    Ok(vec![idle, peak])
}
