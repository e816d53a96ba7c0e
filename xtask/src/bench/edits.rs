//! Changing one file, and taking that back.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use super::lab::{Lab, Shell, Workdir, check};
use super::sample::{Pair, Side, turns};
use crate::Result;

const HOOK: &str = r#""$HOOK""#;

/// One file of a tree, and the command that changes it.
pub struct Edit {
    name: String,
    path: PathBuf,
    original: Vec<u8>,
}

impl Edit {
    /// Of the middle file in the order of names, whatever the tree.
    pub fn choose(workdir: &Workdir) -> Result<Self> {
        let listing =
            workdir.run(&["find", ".", "-name", ".?*", "-prune", "-o", "-type", "f", "-print"])?;
        let mut names: Vec<_> = listing.stdout.lines().collect();
        names.sort_unstable();
        let name = names.get(names.len() / 2).ok_or("the tree has no file")?.to_string();
        let path = workdir.directory.join(&name);
        Ok(Self { original: fs::read(&path)?, name, path })
    }

    /// The line differs each time, so that no side has the result stored already.
    pub fn make(&self, workdir: &Workdir, prefix: &[&str]) -> Result<f64> {
        let line = format!("{:?}", std::time::SystemTime::now());
        let append = ["sh", "-c", r#"echo "$1" >> "$0""#, &self.name, &line];
        let before = self.content()?;
        let seconds = workdir.run(&[prefix, &append].concat())?.seconds;
        check(self.content()? != before, "the file is edited")?;
        Ok(seconds)
    }

    pub fn content(&self) -> Result<Vec<u8>> {
        Ok(fs::read(&self.path)?)
    }

    fn check_reverted(&self) -> Result<()> {
        check(self.content()? == self.original, "the file is as it was")
    }

    pub fn run_and_undo(&self, workdir: &Workdir) -> Result<[f64; 2]> {
        let edit = self.make(workdir, &["sandkeep", "run", "--"])?;
        let undo = workdir.run(&["sandkeep", "undo"])?.seconds;
        self.check_reverted().map(|()| [edit, undo])
    }
}

/// A git directory outside the tree, as several agents keep for their checkpoints.
struct ShadowGit(Workdir);

impl ShadowGit {
    fn new(workdir: Workdir) -> Result<Self> {
        let config = "[user]\nname = bench\nemail = bench@bench.test\n[gc]\nauto = 0\n";
        fs::write(workdir.home.join(".gitconfig"), config)?;
        let (git_dir, tree) = (workdir.home.join("shadow"), workdir.directory.clone());
        let workdir = workdir.with("GIT_DIR", git_dir).with("GIT_WORK_TREE", tree);
        let shadow = Self(workdir.with("GIT_CONFIG_NOSYSTEM", "1"));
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
    let (workdir, shadow) = (lab.workdir(&tree)?, ShadowGit::new(lab.workdir(&tree)?)?);
    let edit = Edit::choose(&workdir)?;
    edit.run_and_undo(&workdir)?;
    lab.settle()?;
    let (mut edits, mut undos) = (Pair::default(), Pair::default());
    for side in turns(rounds) {
        let [forward, back] = match side {
            Side::Ours => edit.run_and_undo(&workdir)?,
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

/// One long run, in which a shell calls the hooks as an agent does.
pub struct Agent(Shell);

impl Agent {
    pub fn start(workdir: &Workdir, edit: &Edit) -> Result<Self> {
        let binary = workdir.binary()?;
        let (hook, file) = (format!("HOOK={binary}"), format!("FILE={}", edit.name));
        workdir
            .shell(&["sandkeep", "run", "--read", binary, "--env", &hook, "--env", &file, "--"])
            .map(Self)
    }

    fn hook(program: &str, event: &str, fields: &str) -> String {
        format!(
            r#"{program} guard hook --agent claude <<< '{{"hook_event_name":"{event}",{fields}}}'"#
        )
    }

    fn time(&mut self, line: &str) -> Result<f64> {
        let start = Instant::now();
        check(self.0.ask(&format!("{line}; echo"))?.is_empty(), "the hooks have no objection")?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// `program` is each hook, and `work` what the tool does between them.
    fn call(&mut self, program: &str, tool: &str, work: &str) -> Result<f64> {
        let fields = format!(r#""tool_name":"{tool}","tool_input":{{"file_path":"'"$FILE"'"}}"#);
        let [before, after] =
            ["PreToolUse", "PostToolUse"].map(|event| Self::hook(program, event, &fields));
        self.time(&format!("{before}; {work}; {after}"))
    }

    pub fn edit(&mut self) -> Result<f64> {
        self.call(HOOK, "Edit", r#"echo $EPOCHREALTIME >> "$FILE""#)
    }

    pub fn prompt(&mut self) -> Result<f64> {
        self.time(&Self::hook(HOOK, "UserPromptSubmit", r#""session_id":"one","prompt":"Go on""#))
    }
}

/// The rows are a call that edits, and one that reads.
pub fn tool_call(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let tree = lab.large_tree()?;
    let (workdir, shadow) = (lab.workdir(&tree)?, ShadowGit::new(lab.workdir(&tree)?)?);
    let edit = Edit::choose(&workdir)?;
    let mut run = Agent::start(&workdir, &edit)?;
    lab.settle()?;
    let mut pair = Pair::default();
    for side in turns(rounds) {
        let seconds = match side {
            Side::Ours => run.edit()?,
            Side::Theirs => edit.make(&shadow.0, &[]).and_then(|_| shadow.commit())?,
        };
        pair.push(side, seconds);
        // It waits for the step's events, which must not fall in the peer's turn.
        workdir.last_changes()?;
    }
    let mut reads = Pair::default();
    for side in turns(rounds) {
        let program = if let Side::Ours = side { HOOK } else { "/bin/true" };
        reads.push(side, run.call(program, "Read", r#"read -r _ < "$FILE""#)?);
        workdir.last_changes()?;
    }
    drop(run);
    let log = workdir.json(&["sandkeep", "log", "--json"])?;
    let is_edit =
        |step: &&serde_json::Value| step["tool"] == "Edit" && step["files"][0].is_string();
    let edits = log.as_array().into_iter().flatten().filter(is_edit).count();
    check(edits == rounds as usize, "each call is a step with its file")?;
    let allowed = workdir.run(&["sandkeep", "events", "--type", "tool.allowed"])?.stdout;
    check(allowed.lines().count() == 2 * rounds as usize, "each call's verdict is on record")?;
    fs::write(&edit.path, &edit.original)?;
    Ok(vec![pair, reads])
}
