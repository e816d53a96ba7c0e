//! The user's own programs that give a credential. They run outside the sandbox.

use std::env;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use sandkeep_agents::KeySource;
use sandkeep_types::{Error, IoContext, Result};

use crate::{MARGIN, Proof};

/// What a helper gave is used for this long, as Claude Code does.
const KEPT: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 64 << 10;

/// Runs them so that they take no code from where a run can write.
#[derive(Clone, Default)]
pub struct Helpers {
    pub writable: Vec<PathBuf>,
    /// Other sandboxes' workspaces. A file there that a command names is protected, but no other is.
    pub other_workspaces: Vec<PathBuf>,
}

fn leads_into(path: &Path, tops: &[PathBuf]) -> bool {
    let ways = path.ancestors().filter_map(|up| up.canonicalize().ok());
    ways.chain([path.into()]).any(|real| tops.iter().any(|it| real.starts_with(it)))
}

impl Helpers {
    /// For another node, which must run no command that a caller names.
    pub fn resolve(&self, source: KeySource) -> Result<KeySource> {
        if !matches!(source, KeySource::Command(_) | KeySource::AwsProfile { .. }) {
            return Ok(source);
        }
        Ok(match self.run(source)?.0 {
            Proof::Aws { keys, region } => KeySource::Aws { keys, region },
            Proof::Token(token) | Proof::Google { token, .. } => KeySource::Text(token),
        })
    }

    /// With the time until which it may be used.
    pub(crate) fn run(&self, source: KeySource) -> Result<(Proof, SystemTime)> {
        let proof = match source {
            KeySource::Text(token) => Proof::Token(token),
            KeySource::Aws { keys, region } => Proof::Aws { keys, region },
            KeySource::Google(_) => return Err(Error::failed("no helper gives Google's tokens")),
            KeySource::Command(line) => {
                self.check(&line)?;
                let cure =
                    |error: Error| error.hint("run the command for your key by hand to see why");
                Proof::Token(
                    self.output("the command for your key", "/bin/sh", &["-c", &line])
                        .map_err(cure)?,
                )
            }
            KeySource::AwsProfile { profile, region } => {
                let cure =
                    format!("install the AWS CLI 2, and try `aws sso login --profile {profile}`");
                let arguments = [
                    "configure",
                    "export-credentials",
                    "--format=process",
                    &format!("--profile={profile}"),
                ];
                let what = "`aws configure export-credentials`";
                let json =
                    self.output(what, "aws", &arguments).map_err(|error| error.hint(&cure))?;
                let keys = serde_json::from_str(&json)
                    .map_err(|_| Error::refused(format!("{what} gave no keys")).hint(cure))?;
                Proof::Aws { keys, region }
            }
        };
        Ok((proof, SystemTime::now() + KEPT + MARGIN))
    }

    fn is_written_by_runs(&self, path: &Path) -> bool {
        leads_into(path, &self.writable) || leads_into(path, &self.other_workspaces)
    }

    /// The files that a shell command names.
    pub fn files_of(&self, line: &str) -> Vec<PathBuf> {
        let home = env::var("HOME").unwrap_or_default();
        let line = line
            .replace(['"', '\''], "")
            .replace("${HOME}", "~")
            .replace("$HOME", "~")
            .replace("~/", &format!("{home}/"));
        let found = |word: &str| match word.contains('/') {
            true => Some(PathBuf::from(word)),
            false => self.search_path().map(|it| it.join(word)).find(|it| it.exists()),
        };
        let words = line
            .split(|c: char| c.is_whitespace() || ";|&()<>=`".contains(c))
            .filter(|it| !it.is_empty());
        words.filter_map(found).filter(|path| path.is_absolute()).collect()
    }

    /// Refuses a command that names a file which a run can write.
    pub fn check(&self, line: &str) -> Result<()> {
        match self.files_of(line).into_iter().find(|path| leads_into(path, &self.writable)) {
            None => Ok(()),
            Some(path) => Err(Error::refused(format!(
                "the command for your key would run outside the sandbox, and the run can write {}",
                path.display()
            ))
            .hint("move that file out of the project")),
        }
    }

    fn search_path(&self) -> impl Iterator<Item = PathBuf> {
        let all = Vec::from_iter(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        all.into_iter().filter(|it| it.is_absolute() && !self.is_written_by_runs(it))
    }

    fn output(&self, what: &str, program: &str, arguments: &[&str]) -> Result<String> {
        let failed = |why: String| Error::refused(format!("{what} {why}"));
        let mut output = std::fs::File::from(
            memfd_create("output", MemfdFlags::CLOEXEC).cannot(|| "make a file")?,
        );
        let mut command = Command::new(program);
        // Such as PYTHONPATH, or an active virtual environment of the project's.
        for (name, value) in env::vars_os() {
            let is_writable = |it: PathBuf| it.is_absolute() && self.is_written_by_runs(&it);
            if name != "HOME" && env::split_paths(&value).any(is_writable) {
                command.env_remove(name);
            }
        }
        command.env("PATH", env::join_paths(self.search_path()).unwrap_or_default());
        command
            .args(arguments)
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        command.stdout(output.try_clone().cannot(|| "make a file")?);
        let mut child =
            command.spawn().map_err(|cause| failed(format!("cannot start: {cause}")))?;
        let began = Instant::now();
        let status = loop {
            match child.try_wait().cannot(|| format!("wait for {what}"))? {
                Some(status) => break status,
                None if began.elapsed() > PATIENCE => {
                    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                }
                None => {}
            }
            std::thread::sleep(Duration::from_millis(5));
        };
        let mut text = String::new();
        let _ = output.rewind().and_then(|()| output.take(MAX_OUTPUT).read_to_string(&mut text));
        match text.trim() {
            _ if !status.success() => Err(failed(format!("failed ({status})"))),
            "" => Err(failed("printed nothing".into())),
            text => Ok(text.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_runs_unless_it_names_a_file_that_a_run_can_write() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("project")).unwrap();
        std::fs::write(top.join("project/key.sh"), "echo ' the-key'").unwrap();
        std::os::unix::fs::symlink("project/key.sh", top.join("link.sh")).unwrap();
        let source = KeySource::Command(format!("sh '{}/link.sh'", top.display()));
        assert!(
            matches!(Helpers::default().resolve(source.clone()), Ok(KeySource::Text(key)) if key == "the-key")
        );
        let refused = Helpers { writable: vec![top.join("project")], ..Helpers::default() }
            .resolve(source)
            .err()
            .unwrap();
        assert!(refused.message.contains("the run can write"));
        assert!(Helpers::default().resolve(KeySource::Command("echo a; false".into())).is_err());
    }
}
