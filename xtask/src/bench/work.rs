//! The work of each job. Outside the timed part, each checks that both sides really did it.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::lab::{Desk, Lab, memory_of};
use super::sample::{Pair, Side, Summary, turns};
use crate::Result;

/// Long enough for the daemon to finish what it does after a command.
const BECOME_IDLE: Duration = Duration::from_secs(2);

pub fn check(holds: bool, claim: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("the work was not done: expected that {claim}").into()) }
}

pub fn empty_run(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.small_tree()?;
    let desk = lab.desk(&tree)?;
    let tree = tree.to_str().ok_or("the scratch path is not UTF-8")?;
    let mounts = ["--ro-bind", "/", "/", "--bind", tree, tree, "--dev", "/dev", "--proc", "/proc"];
    let bwrap = [&["bwrap", "--unshare-all"], &mounts[..], &["--"]].concat();
    let inside = |side, command: &[&str]| match side {
        Side::Ours => desk.run(&[&["sandkeep", "run", "--"], command].concat()),
        Side::Theirs => desk.run(&[&bwrap, command].concat()),
    };
    let namespace = ["readlink", "/proc/self/ns/pid"];
    for side in turns(1) {
        let is_confined = inside(side, &namespace)?.stdout != desk.run(&namespace)?.stdout;
        check(is_confined, "the command has namespaces of its own")?;
    }
    lab.settle()?;

    let (mut pair, mut bare) = (Pair::default(), Vec::new());
    for side in turns(rounds) {
        pair.push(side, inside(side, &["true"])?.seconds);
        bare.push(desk.run(&["true"])?.seconds);
    }
    let checkpoints = desk.json(&["sandkeep", "snapshot", "list", "--json"])?;
    let checkpoints = checkpoints.as_array().map_or(0, Vec::len);
    check(checkpoints > 2 * rounds as usize, "each run took two checkpoints")?;
    let spawning = Summary::of(&bare).map_or(0.0, |bare| bare.median);
    pair.ours.iter_mut().chain(&mut pair.theirs).for_each(|seconds| *seconds -= spawning);
    Ok(vec![pair])
}

pub fn first_snapshot(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let sizes = lab.desk(&tree)?.run(&["find", ".", "-type", "f", "-printf", "%s\n"])?.stdout;
    let bytes: u64 = sizes.lines().map(str::parse::<u64>).sum::<std::result::Result<_, _>>()?;
    let (mut time, mut size) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        let desk = lab.desk(&tree)?;
        let repository = desk.home.join("restic");
        let desk = desk.with("RESTIC_REPOSITORY", repository).with("RESTIC_PASSWORD", "dummy");
        lab.settle()?;
        let (seconds, stored) = match side {
            Side::Ours => {
                let seconds = desk.run(&["sandkeep", "snapshot", "create"])?.seconds;
                desk.run(&["sandkeep", "snapshot", "verify"])?;
                (
                    seconds,
                    desk.json(&["sandkeep", "status", "--json"])?["covered"]["bytes"].as_u64(),
                )
            }
            Side::Theirs => {
                desk.run(&["restic", "init", "--no-cache"])?;
                let seconds =
                    desk.run(&["restic", "backup", "--no-cache", "--quiet", "."])?.seconds;
                let stats = desk.json(&["restic", "stats", "--no-cache", "--quiet", "--json"])?;
                (seconds, stats["total_size"].as_u64())
            }
        };
        check(stored == Some(bytes), &format!("a snapshot of {stored:?} bytes has all {bytes}"))?;
        time.push(side, seconds);
        size.push(side, desk.bytes_on_disk()?);
    }
    Ok(vec![time, size])
}

/// One file of the large tree, and the command that changes it.
struct Edit {
    name: String,
    path: PathBuf,
    original: Vec<u8>,
}

impl Edit {
    /// Of the middle file in the order of names, whatever the tree.
    fn choose(desk: &Desk) -> Result<Self> {
        let listing =
            desk.run(&["find", ".", "-name", ".?*", "-prune", "-o", "-type", "f", "-print"])?;
        let mut names: Vec<_> = listing.stdout.lines().collect();
        names.sort_unstable();
        let name = names.get(names.len() / 2).ok_or("the tree has no file")?.to_string();
        let path = desk.directory.join(&name);
        Ok(Self { original: fs::read(&path)?, name, path })
    }

    /// The line differs each time, so that no side has the result stored already.
    fn make(&self, desk: &Desk, prefix: &[&str]) -> Result<f64> {
        let line = format!("{:?}", std::time::SystemTime::now());
        let append = ["sh", "-c", r#"echo "$1" >> "$0""#, &self.name, &line];
        let seconds = desk.run(&[prefix, &append].concat())?.seconds;
        check(fs::read(&self.path)? != self.original, "the file is edited")?;
        Ok(seconds)
    }

    fn check_reverted(&self) -> Result<()> {
        check(fs::read(&self.path)? == self.original, "the file is as it was")
    }

    fn run_and_undo(&self, desk: &Desk) -> Result<[f64; 2]> {
        let edit = self.make(desk, &["sandkeep", "run", "--"])?;
        let undo = desk.run(&["sandkeep", "undo"])?.seconds;
        self.check_reverted().map(|()| [edit, undo])
    }
}

/// A git directory outside the tree, as several agents keep for their checkpoints.
struct ShadowGit(Desk);

impl ShadowGit {
    fn new(desk: Desk) -> Result<Self> {
        let config = "[user]\nname = bench\nemail = bench@bench.test\n[gc]\nauto = 0\n";
        fs::write(desk.home.join(".gitconfig"), config)?;
        let (git_dir, tree) = (desk.home.join("shadow"), desk.directory.clone());
        let desk = desk.with("GIT_DIR", git_dir).with("GIT_WORK_TREE", tree);
        let shadow = Self(desk.with("GIT_CONFIG_NOSYSTEM", "1"));
        shadow.0.run(&["git", "init", "-q"])?;
        shadow.commit().map(|_| shadow)
    }

    /// It fails if nothing has changed.
    fn commit(&self) -> Result<f64> {
        let add = self.0.run(&["git", "add", "-A", "-f"])?.seconds;
        Ok(add + self.0.run(&["git", "commit", "-qm", "checkpoint"])?.seconds)
    }

    fn reset(&self) -> Result<f64> {
        let reset = self.0.run(&["git", "reset", "-q", "--hard", "HEAD~"])?.seconds;
        Ok(reset + self.0.run(&["git", "clean", "-qfdx"])?.seconds)
    }
}

pub fn edit_and_undo(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (desk, shadow) = (lab.desk(&tree)?, ShadowGit::new(lab.desk(&tree)?)?);
    let edit = Edit::choose(&desk)?;
    edit.run_and_undo(&desk)?;
    lab.settle()?;
    let (mut edits, mut undos) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        let [forward, back] = match side {
            Side::Ours => edit.run_and_undo(&desk)?,
            Side::Theirs => {
                edit.make(&shadow.0, &[])?;
                let times = [shadow.commit()?, shadow.reset()?];
                edit.check_reverted().map(|()| times)?
            }
        };
        edits.push(side, forward);
        undos.push(side, back);
    }
    Ok(vec![edits, undos])
}

/// The hooks before and after an edit, as an agent calls them within one long run.
pub fn tool_call(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (desk, shadow) = (lab.desk(&tree)?, ShadowGit::new(lab.desk(&tree)?)?);
    let (edit, binary) = (Edit::choose(&desk)?, desk.binary()?);
    let mut run = desk.shell(&[
        "sandkeep",
        "run",
        "--read",
        binary,
        "--env",
        &format!("HOOK={binary}"),
        "--env",
        &format!("FILE={}", edit.name),
        "--",
    ])?;
    let hook = |event| {
        let payload = format!(
            r#"{{"hook_event_name":"{event}","tool_name":"Edit","tool_input":{{"file_path":"'"$FILE"'"}}}}"#
        );
        format!(r#""$HOOK" guard hook --agent claude <<< '{payload}'"#)
    };
    let call = format!(
        r#"{}; echo $EPOCHREALTIME >> "$FILE"; {}; echo"#,
        hook("PreToolUse"),
        hook("PostToolUse")
    );
    lab.settle()?;
    let mut pair = Pair::default();
    for side in turns(rounds) {
        let start = Instant::now();
        let seconds = match side {
            Side::Ours => check(run.ask(&call)?.is_empty(), "the call is allowed")
                .map(|()| start.elapsed().as_secs_f64())?,
            Side::Theirs => edit.make(&shadow.0, &[]).and_then(|_| shadow.commit())?,
        };
        pair.push(side, seconds);
    }
    drop(run);
    let log = desk.json(&["sandkeep", "log", "--json"])?;
    let is_edit =
        |step: &&serde_json::Value| step["tool"] == "Edit" && step["files"][0].is_string();
    let edits = log.as_array().into_iter().flatten().filter(is_edit).count();
    check(edits == rounds as usize, "each call is a step with its file")?;
    fs::write(&edit.path, &edit.original)?;
    Ok(vec![pair])
}

/// Of a daemon that has taken the first snapshot, scanned again, and served runs and undos.
pub fn memory(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (mut idle, mut peak) = (Pair::default(), Pair::default());
    for _ in 0..rounds {
        let desk = lab.desk(&tree)?;
        let edit = Edit::choose(&desk)?;
        for _ in 0..10 {
            edit.run_and_undo(&desk)?;
        }
        desk.run(&["sandkeep", "snapshot", "create"])?;
        let daemon = &desk.json(&["sandkeep", "daemon", "status", "--json"])?["pid"];
        std::thread::sleep(BECOME_IDLE);
        idle.ours.push(memory_of(daemon, "VmRSS:")?);
        peak.ours.push(memory_of(daemon, "VmHWM:")?);
    }
    Ok(vec![idle, peak])
}
