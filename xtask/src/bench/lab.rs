//! The scratch directory with its trees, and running commands there with an empty environment.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use sandkeep_testkit::{Docker, Engine};
use tempfile::TempDir;

use super::peers::find;
use crate::Result;

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub struct Lab {
    binary: PathBuf,
    source: PathBuf,
    /// Before the directory that it is in, so that it ends first.
    engine: Option<Engine>,
    top: TempDir,
}

/// A directory to work in, with a home of its own. A daemon started there ends with it.
pub struct Workdir {
    pub directory: PathBuf,
    pub home: PathBuf,
    binary: PathBuf,
    variables: Vec<(&'static str, OsString)>,
    owned_home: Option<TempDir>,
}

pub struct Ran {
    pub seconds: f64,
    pub stdout: String,
}

/// It ends when it is dropped.
pub struct Shell {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Runs `line`, which must print one line.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        writeln!(self.child.stdin.as_ref().ok_or("the shell has no stdin")?, "{line}")?;
        self.answer()
    }

    /// The next line that it prints.
    pub fn answer(&mut self) -> Result<String> {
        let mut answer = String::new();
        match self.output.read_line(&mut answer)? {
            0 => Err("the shell has ended".into()),
            _ => Ok(answer.trim_end().to_owned()),
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

/// In bytes. `field` is a line of the process's status, such as `VmRSS:`.
pub fn memory_of(process: impl Display, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)).ok_or(field)?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

pub fn check(holds: bool, claim: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("the work was not done: expected that {claim}").into()) }
}

/// `files` small files, spread over `directories`. The same numbers give the same tree.
pub fn plant(tree: &Path, files: u32, directories: u32) -> Result<()> {
    for number in 0..files {
        let place = number % directories;
        let directory = tree.join(format!("{}/{place}", place / 100));
        if number < directories {
            fs::create_dir_all(&directory)?;
        }
        fs::write(directory.join(number.to_string()), format!("line {number}\n").repeat(100))?;
    }
    Ok(())
}

impl Lab {
    pub fn new(binary: &Path, source: &Path, scratch: &Path) -> Result<Self> {
        let top = tempfile::Builder::new().prefix("sandkeep-bench-").tempdir_in(scratch)?;
        Ok(Self {
            binary: binary.to_owned(),
            source: std::path::absolute(source)?,
            engine: None,
            top,
        })
    }

    /// For commands that keep no state.
    pub fn anywhere(&self) -> Workdir {
        let (directory, home) = (self.top.path().to_owned(), self.top.path().to_owned());
        Workdir {
            directory,
            home,
            binary: self.binary.clone(),
            variables: Vec::new(),
            owned_home: None,
        }
    }

    /// With a new, empty home, and so with no snapshot, daemon or cache.
    pub fn workdir(&self, directory: &Path) -> Result<Workdir> {
        let (home, mut workdir) = (self.directory()?, self.anywhere());
        (workdir.directory, workdir.home) = (directory.to_owned(), home.path().to_owned());
        workdir.owned_home = Some(home);
        Ok(workdir)
    }

    /// An engine of the lab's own, which starts on first use.
    pub fn docker(&mut self) -> Result<Docker> {
        let engine = self.engine.take().map_or_else(|| Engine::start(self.top.path()), Ok)?;
        Ok(self.engine.insert(engine).docker())
    }

    /// 1,000 small files in 50 directories.
    pub fn small_tree(&mut self) -> Result<PathBuf> {
        let tree = self.top.path().join("small");
        plant(&tree, 1000, 50).map(|()| tree)
    }

    /// An empty directory, until it is dropped.
    pub fn directory(&self) -> Result<TempDir> {
        Ok(tempfile::tempdir_in(&self.top)?)
    }

    pub fn raise_loopback(&self) -> Result<()> {
        self.anywhere().run(&["ip", "link", "set", "lo", "up"]).map(drop)
    }

    /// Made on first use, which leaves it in the page cache.
    pub fn large_tree(&mut self) -> Result<PathBuf> {
        let tree = self.top.path().join("large");
        if !tree.exists() {
            eprintln!("unpacking {}", self.source.display());
            fs::create_dir(&tree)?;
            let source = text(&self.source)?;
            self.anywhere().run(&match self.source.is_dir() {
                true => vec!["cp", "-aT", source, "large"],
                false => {
                    vec!["tar", "-xf", source, "-Clarge", "--strip-components=1", "--no-same-owner"]
                }
            })?;
            self.settle()?;
        }
        Ok(tree)
    }

    /// Writes out what is dirty, so that the next side's sync does not pay for it.
    pub fn settle(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(fs::File::open(&self.top)?)?)
    }
}

pub fn text(path: &Path) -> Result<&str> {
    Ok(path.to_str().ok_or_else(|| format!("{} is not UTF-8", path.display()))?)
}

impl Workdir {
    pub fn with(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn binary(&self) -> Result<&str> {
        text(&self.binary)
    }

    fn command(&self, words: &[&str]) -> Result<Command> {
        let (name, arguments) = words.split_first().ok_or("no command")?;
        let program = if *name == "sandkeep" { Some(self.binary.clone()) } else { find(name) };
        let mut command = Command::new(program.ok_or_else(|| format!("{name} is not on PATH"))?);
        command.args(arguments).current_dir(&self.directory).stdin(Stdio::null());
        command.env_clear().env("PATH", PATH).env("HOME", &self.home).envs(self.variables.clone());
        Ok(command)
    }

    /// Starts bash, through the command that `prefix` begins.
    pub fn shell(&self, prefix: &[&str]) -> Result<Shell> {
        let mut shell = self.converse(&[prefix, &["bash", "--norc"]].concat())?;
        shell.ask("echo").map(|_| shell)
    }

    /// Any program that answers each line with one.
    pub fn converse(&self, words: &[&str]) -> Result<Shell> {
        let mut command = self.command(words)?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the shell has no stdout")?);
        Ok(Shell { child, output })
    }

    /// Times the whole process, which must succeed.
    pub fn run(&self, words: &[&str]) -> Result<Ran> {
        let mut command = self.command(words)?;
        let start = Instant::now();
        let output = command.output()?;
        let seconds = start.elapsed().as_secs_f64();
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(format!("`{}` failed, {}: {said}", words.join(" "), output.status).into());
        }
        Ok(Ran { seconds, stdout: String::from_utf8_lossy(&output.stdout).into_owned() })
    }

    pub fn json(&self, words: &[&str]) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.run(words)?.stdout)?)
    }

    /// Times a command until it has printed `lines` lines, as `head` would see it.
    pub fn head(&self, words: &[&str], lines: usize) -> Result<Ran> {
        let mut command = self.command(words)?;
        let start = Instant::now();
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("it has no stdout")?);
        let lines = output.lines().take(lines).collect::<std::io::Result<Vec<_>>>()?;
        let seconds = start.elapsed().as_secs_f64();
        child.kill().and_then(|()| child.wait())?;
        Ok(Ran { seconds, stdout: lines.join("\n") })
    }

    /// The daemon's process id.
    pub fn daemon(&self) -> Result<u64> {
        let status = self.json(&["sandkeep", "daemon", "status", "--json"])?;
        Ok(status["pid"].as_u64().ok_or("no daemon is running")?)
    }

    /// How many bytes of the workspace a snapshot holds.
    pub fn covered(&self) -> Result<Option<u64>> {
        Ok(self.json(&["sandkeep", "status", "--json"])?["covered"]["bytes"].as_u64())
    }

    /// The files of the newest step.
    pub fn last_changes(&self) -> Result<usize> {
        let log = self.json(&["sandkeep", "log", "--json"])?;
        let files = log.as_array().and_then(|steps| steps.last()?["files"].as_array());
        Ok(files.map_or(0, Vec::len))
    }

    /// The blocks that the home takes, with all state, indexes and caches.
    pub fn bytes_on_disk(&self) -> Result<f64> {
        Ok(self.run(&["sh", "-c", "du -sB1 ~ | cut -f1"])?.stdout.trim().parse()?)
    }
}

impl Drop for Workdir {
    fn drop(&mut self) {
        if self.owned_home.is_some() {
            let _ = self.run(&["sandkeep", "daemon", "stop"]);
        }
    }
}
