//! Work on the whole of the large tree.

use std::time::{Duration, Instant};

use super::edits::Edit;
use super::lab::{Lab, Workdir, check, memory_of, text};
use super::peers::find;
use super::sample::{Pair, Side, turns};
use crate::Result;

/// Long enough for the daemon to finish what it does after a command.
const BECOME_IDLE: Duration = Duration::from_secs(2);

/// Without a journal, ext4 passes over each inode that was freed within a minute.
const INODES_FORGOTTEN: Duration = Duration::from_secs(61);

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

/// Times `ours` beside `cp -a` of `source`, which neither syncs its copy nor takes a checkpoint of it. `ours` gets
/// a new name each time, and returns its seconds and its copy.
pub fn beside_copy(
    lab: &Lab,
    source: &Workdir,
    rounds: u32,
    mut ours: impl FnMut(&str) -> Result<(f64, String)>,
) -> Result<Vec<Pair>> {
    // ext4 passes over inodes that were freed lately, so no copy goes before the end.
    let (mut pair, copies) = (Pair::default(), lab.directory()?);
    for (number, side) in turns(rounds).enumerate() {
        let name = format!("copy-{number}");
        lab.settle()?;
        let (seconds, copy) = match side {
            Side::Ours => ours(&name)?,
            Side::Theirs => {
                let copy = text(&copies.path().join(name))?.to_owned();
                (source.run(&["cp", "-aT", ".", &copy])?.seconds, copy)
            }
        };
        pair.push(side, seconds);
        source.run(&["diff", "--recursive", "--brief", "--no-dereference", ".", &copy])?;
    }
    Ok(vec![pair])
}

/// The directory of the sandbox with this name or id.
pub fn workspace_of(workdir: &Workdir, sandbox: &str) -> Result<String> {
    let all = workdir.json(&["sandkeep", "list", "--json"])?;
    let found = all
        .as_array()
        .into_iter()
        .flatten()
        .find(|one| one["name"] == sandbox || one["id"] == sandbox);
    Ok(found.and_then(|one| one["workspace"].as_str()).ok_or("the copy is not listed")?.into())
}

/// From the start of `sandkeep run` until its command has printed a line.
fn until_command(workdir: &Workdir, flags: &[&str]) -> Result<f64> {
    let start = Instant::now();
    let mut run =
        workdir.converse(&[&["sandkeep", "run"], flags, &["--", "echo", "started"]].concat())?;
    check(run.answer()? == "started", "the command ran")?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn fork(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let workdir = lab.large_tree().and_then(|tree| lab.workdir(&tree))?;
    workdir.run(&["sandkeep", "snapshot", "create"])?;
    beside_copy(lab, &workdir, rounds, |name| {
        Ok((until_command(&workdir, &["--fork", name])?, workspace_of(&workdir, name)?))
    })
}

/// The filesystem is a file on a loop device, which only root can mount.
pub fn forks_with_reflinks(lab: &mut Lab, _: u32) -> Result<Vec<Pair>> {
    const SCRIPT: &str = r#"
        truncate -s 20G image; "$2" -q image; mkdir disk; mount -o loop image disk; cd disk; export HOME=$PWD
        used() { sync -f .; df -B1 --output=used . | tail -n 1; }
        trap '"$0" daemon stop >&2' EXIT
        used; cp -a "$1" tree; used; cd tree; "$0" snapshot create >&2; used
        for n in $(seq 10); do "$0" snapshot restore --to fork-$n --workspace ~/fork-$n >&2; done
        used; diff --recursive --brief --no-dereference . ~/fork-10"#;
    let (tree, scratch, mkfs) =
        (lab.large_tree()?, lab.directory()?, find("mkfs.xfs").ok_or("no mkfs.xfs")?);
    let workdir = lab.workdir(scratch.path())?;
    let ran = workdir.run(&[
        "unshare",
        "--mount",
        "sh",
        "-ec",
        SCRIPT,
        workdir.binary()?,
        text(&tree)?,
        text(&mkfs)?,
    ])?;
    let used = ran
        .stdout
        .split_whitespace()
        .map(str::parse)
        .collect::<std::result::Result<Vec<f64>, _>>()?;
    let [empty, copied, stored, forked] = used[..] else { return Err("df gave no figure".into()) };
    Ok(vec![Pair { ours: vec![forked - stored], theirs: vec![copied - empty] }])
}

pub fn first_command(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (tree, mut pair) = (lab.large_tree()?, Pair::default());
    for side in turns(rounds) {
        let workdir = lab.workdir(&tree)?;
        lab.settle()?;
        pair.push(
            side,
            match side {
                Side::Ours => until_command(&workdir, &[])?,
                Side::Theirs => workdir.run(&["sandkeep", "snapshot", "create"])?.seconds,
            },
        );
    }
    Ok(vec![pair])
}

/// Each sample has a copy of its own. They are all removed first, and ext4 is given time to forget their inodes.
pub fn undo_removal(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (source, copies) =
        (lab.large_tree().and_then(|tree| lab.workdir(&tree))?, lab.directory()?);
    let mut emptied = Vec::new();
    for number in 0..rounds {
        let copy = copies.path().join(number.to_string());
        source.run(&["cp", "-aT", ".", text(&copy)?])?;
        emptied.push(lab.workdir(&copy)?);
    }
    for workdir in &emptied {
        workdir.run(&["sandkeep", "run", "--", "sh", "-c", "ls -A | xargs rm -rf"])?;
        check(workdir.directory.read_dir()?.next().is_none(), "the tree is gone")?;
    }
    lab.settle()?;
    std::thread::sleep(INODES_FORGOTTEN);
    beside_copy(lab, &source, rounds, |_| {
        let workdir = emptied.pop().ok_or("no copy is left")?;
        Ok((workdir.run(&["sandkeep", "undo"])?.seconds, text(&workdir.directory)?.into()))
    })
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
