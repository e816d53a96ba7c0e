//! The everyday commands at ten times the usual size, beside the same at that size.

use std::fs::{self, File};
use std::io::Write;

use tempfile::TempDir;

use super::edits::{Agent, Edit};
use super::lab::{Lab, Workdir, check, plant};
use super::sample::{Pair, Side, turns};
use crate::Result;

const RUN: [&str; 3] = ["sandkeep", "run", "--"];
/// The lines of a terminal.
const PAGE: usize = 50;
const LARGE_FILE: u64 = 10_000_000_000;

struct Project {
    workdir: Workdir,
    edit: Edit,
    _tree: TempDir,
}

/// The larger project, and the usual one.
struct Sizes([Project; 2]);

impl Sizes {
    /// `fill` gets a new directory's workdir, and 10 or 1.
    fn of(lab: &Lab, fill: impl Fn(&Workdir, u32) -> Result<()>) -> Result<Self> {
        let project = |times| -> Result<_> {
            let tree = lab.directory()?;
            let workdir = lab.workdir(tree.path())?;
            fill(&workdir, times)?;
            let edit = Edit::choose(&workdir)?;
            edit.make(&workdir, &RUN)?;
            Ok(Project { workdir, edit, _tree: tree })
        };
        let both = Self([project(10)?, project(1)?]);
        lab.settle().map(|()| both)
    }

    fn of_side(&self, side: Side) -> &Project {
        &self.0[usize::from(matches!(side, Side::Theirs))]
    }

    fn compare(&self, rounds: u32, work: impl Fn(&Project) -> Result<f64>) -> Result<Pair> {
        let mut pair = Pair::default();
        for side in turns(rounds) {
            pair.push(side, work(self.of_side(side))?);
        }
        Ok(pair)
    }

    fn everyday(&self, rounds: u32) -> Result<Vec<Pair>> {
        let edits = self.compare(rounds, |Project { workdir, edit, .. }| {
            let seconds = edit.make(workdir, &RUN)?;
            let changed = workdir.json(&["sandkeep", "diff", "--stat", "--json"])?;
            check(changed["files"][0]["added"] == 1, "the checkpoint has the new line")?;
            Ok(seconds)
        })?;
        let runs = self
            .compare(rounds, |one| Ok(one.workdir.run(&[&RUN[..], &["true"]].concat())?.seconds))?;
        let logs = self.compare(rounds, |Project { workdir, edit, .. }| {
            // Nothing that was worked out for the last `log` may serve this one.
            edit.make(workdir, &RUN)?;
            let page = workdir.head(&["sandkeep", "log"], PAGE)?;
            check(page.stdout.contains("  M "), "the page has a step with its file")?;
            Ok(page.seconds)
        })?;
        Ok(vec![runs, edits, logs])
    }
}

pub fn many_files(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let sizes =
        Sizes::of(lab, |workdir, times| plant(&workdir.directory, 80_000 * times, 4000 * times))?;
    let mut pairs = sizes.everyday(rounds)?;
    let scan = |Project { workdir, edit, .. }: &Project| {
        let before = workdir.covered()?;
        edit.make(workdir, &[])?;
        let seconds = workdir.run(&["sandkeep", "snapshot", "create"])?.seconds;
        check(workdir.covered()? > before, "the whole tree is covered, with the edit")
            .map(|()| seconds)
    };
    pairs.push(sizes.compare(rounds.min(7), scan)?);
    Ok(pairs)
}

pub fn wide_directory(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    Sizes::of(lab, |workdir, times| plant(&workdir.directory, 5000 * times, 1))?.everyday(rounds)
}

pub fn many_rules(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let fill = |workdir: &Workdir, times| {
        plant(&workdir.directory, 1000, 50)?;
        let rule = |number| format!("      - {{host: host-{number}.test, port: 443}}\n");
        let rules: String = (0..100 * times).map(rule).collect();
        let preset =
            format!("preset: {{name: many}}\nnetwork_policies:\n  many:\n    endpoints:\n{rules}");
        fs::write(workdir.directory.join(".many.yaml"), preset)?;
        workdir.run(&["sandkeep", "policy", "add", "--from-file", ".many.yaml"]).map(drop)
    };
    Sizes::of(lab, fill)?.everyday(rounds)
}

/// Made by real runs, two checkpoints each, which takes minutes.
pub fn long_history(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let fill = |workdir: &Workdir, times| {
        plant(&workdir.directory, 1000, 50)?;
        // The first project's daemon must outlast the filling of the second.
        fs::create_dir_all(workdir.home.join(".config/sandkeep"))?;
        fs::write(workdir.home.join(".config/sandkeep/config.yaml"), "daemon: {idle: 1h}")?;
        for number in 0..5000 * times {
            let file = format!("0/{0}/{0}", number % 50);
            workdir.run(
                &[&RUN[..], &["sh", "-c", r#"echo "$1" > "$0""#, &file, &number.to_string()]]
                    .concat(),
            )?;
        }
        Ok(())
    };
    let sizes = Sizes::of(lab, fill)?;
    let mut pairs = sizes.everyday(rounds)?;
    pairs.push(sizes.compare(rounds, |Project { workdir, edit, .. }| {
        let before = edit.content()?;
        edit.make(workdir, &RUN)?;
        let seconds = workdir.run(&["sandkeep", "undo"])?.seconds;
        check(edit.content()? == before, "the file is as it was").map(|()| seconds)
    })?);
    Ok(pairs)
}

/// Each run makes its files in directories of a hundred, and is then undone.
pub fn many_claims(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let sizes = Sizes::of(lab, |workdir, times| {
        Ok(fs::write(workdir.directory.join("count"), format!("{}\n", 30 * times))?)
    })?;
    let make = "for d in $(seq $(head -n 1 count)); do mkdir $d; for f in $(seq 100); do echo $d $f >$d/$f; done; done";
    let (mut runs, mut undos) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        let workdir = &sizes.of_side(side).workdir;
        runs.push(side, workdir.run(&[&RUN[..], &["sh", "-ec", make]].concat())?.seconds);
        check(workdir.last_changes()? >= 3000, "the step has the files")?;
        undos.push(side, workdir.run(&["sandkeep", "undo"])?.seconds);
        check(workdir.directory.read_dir()?.count() == 1, "they are gone again")?;
    }
    Ok(vec![runs, undos])
}

pub fn many_roots(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let fill = |workdir: &Workdir, times| {
        (0..10 * times)
            .try_for_each(|number| plant(&workdir.home.join(format!("roots/{number}")), 10, 1))?;
        plant(&workdir.directory, 1000, 50)
    };
    let run = |Project { workdir, .. }: &Project| {
        let roots = workdir.home.join("roots").read_dir()?.flatten();
        let flags = Vec::from_iter(roots.map(|root| format!("--write={}", root.path().display())));
        let flags = Vec::from_iter(flags.iter().map(String::as_str));
        Ok(workdir.run(&[&RUN[..2], &flags, &["--", "true"]].concat())?.seconds)
    };
    Ok(vec![Sizes::of(lab, fill)?.compare(rounds, run)?])
}

pub fn many_turns(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let sizes = Sizes::of(lab, |workdir, _| plant(&workdir.directory, 1000, 50))?;
    let turn =
        |agent: &mut Agent| Ok::<_, Box<dyn std::error::Error>>(agent.prompt()? + agent.edit()?);
    let mut agents = Vec::new();
    for (Project { workdir, edit, .. }, count) in sizes.0.iter().zip([2000, 200]) {
        let agent = agents.push_mut(Agent::start(workdir, edit)?);
        (0..count).try_for_each(|_| turn(agent).map(drop))?;
    }
    let (mut calls, mut logs) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        calls.push(side, turn(&mut agents[usize::from(matches!(side, Side::Theirs))])?);
        let page = sizes.of_side(side).workdir.head(&["sandkeep", "log"], PAGE)?;
        check(page.stdout.contains("Go on"), "the page has a turn")?;
        logs.push(side, page.seconds);
    }
    Ok(vec![calls, logs])
}

pub fn many_forks(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let fork = |workdir: &Workdir, name: &str| {
        workdir.run(&["sandkeep", "run", "--fork", name, "--", "true"])
    };
    let sizes = Sizes::of(lab, |workdir, times| {
        plant(&workdir.directory, 1000, 50)?;
        (0..10 * times).try_for_each(|number| fork(workdir, &format!("fork-{number}")).map(drop))
    })?;
    let mut pairs = sizes.everyday(rounds)?;
    pairs.push(sizes.compare(rounds.min(7), |Project { workdir, .. }| {
        let seconds = fork(workdir, "another")?.seconds;
        workdir.run(&["sandkeep", "destroy", "--purge", "another"]).map(|_| seconds)
    })?);
    Ok(pairs)
}

/// No two blocks of the file are alike, and an eighth of each does not compress.
pub fn large_file(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.directory()?;
    let (workdir, mut file) = (lab.workdir(tree.path())?, File::create(tree.path().join("large"))?);
    let (mut random, mut blocks) = (fastrand::Rng::with_seed(1), vec![b'.'; 1_000_000]);
    for _ in 0..LARGE_FILE / blocks.len() as u64 {
        blocks.chunks_mut(4000).for_each(|block| random.fill(&mut block[..500]));
        file.write_all(&blocks)?;
    }
    drop(file);
    lab.settle()?;
    workdir.run(&["sandkeep", "snapshot", "create"])?;
    let daemon = workdir.daemon()?;
    let read = || -> Result<f64> {
        let counts = fs::read_to_string(format!("/proc/{daemon}/io"))?;
        Ok(counts
            .lines()
            .find_map(|line| line.strip_prefix("rchar: "))
            .ok_or("no rchar")?
            .parse()?)
    };
    let [mut time, mut reads, mut stored] = std::array::from_fn(|_| Pair::default());
    for (number, side) in turns(rounds).enumerate() {
        if let Side::Theirs = side {
            time.push(side, workdir.run(&["sh", "-c", "cat large > /dev/null"])?.seconds);
            // The write broker has the stored copy checked before the file is overwritten.
            reads.push(side, LARGE_FILE as f64 + workdir.bytes_on_disk()?);
            continue;
        }
        let (before, size) = (read()?, workdir.bytes_on_disk()?);
        let seek = format!("seek={}", 1_000_000 + number * 10_000);
        let change =
            ["dd", "if=/dev/urandom", "of=large", "bs=4096", "count=1", "conv=notrunc", &seek];
        time.push(side, workdir.run(&[&RUN[..], &change].concat())?.seconds);
        // The next checkpoint counts too, should it read the file again.
        workdir.run(&[&RUN[..], &["true"]].concat())?;
        reads.push(side, read()? - before);
        stored.push(side, workdir.bytes_on_disk()? - size);
    }
    let log = workdir.run(&["sandkeep", "log", "large"])?.stdout;
    check(log.matches("  M large").count() == rounds as usize, "each run changed the file")?;
    Ok(vec![time, reads, stored])
}
