//! An engine that shares no network, process, mount or file with the machine's own.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::{Docker, SYSTEM_PATH, find};
use crate::{DEADLINE, ORDINARY_ID};

/// Each program, and the Debian package that has it.
const NEEDED: [(&str, &str); 6] = [
    ("dockerd", "docker.io"),
    ("containerd", "containerd"),
    ("docker", "docker.io"),
    ("busybox", "busybox-static"),
    ("ip", "iproute2"),
    ("unshare", "util-linux"),
];

/// A real `dockerd`, which root and [`ORDINARY_ID`] may use. It ends when dropped.
pub struct Engine {
    container_init: Child,
    directory: PathBuf,
}

impl Engine {
    /// What this machine lacks to start one, each with its cure.
    pub fn lacks() -> Vec<String> {
        let absent = NEEDED.iter().filter(|(program, _)| find(program).is_none());
        let mut cures: Vec<_> =
            absent.map(|(name, package)| format!("{name}: apt-get install {package}")).collect();
        if !fs::metadata("/proc/self").is_ok_and(|this| this.uid() == 0) {
            cures.push("root: only root can start a Docker engine".to_owned());
        }
        cures
    }

    /// Keeps its files in a new directory beneath `parent`.
    pub fn start(parent: &Path) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        let top = builder.prefix("sandkeep-engine-").tempdir_in(parent.canonicalize()?)?;
        // Whoever reaches the socket is as good as root.
        chown(&top, None, Some(ORDINARY_ID))?;
        fs::set_permissions(&top, fs::Permissions::from_mode(0o710))?;
        let log = fs::File::create(top.path().join("log"))?;
        let container_init = Command::new("/bin/sh")
            .args(["-c", include_str!("engine.sh"), "engine"])
            .arg(top.path())
            .arg(ORDINARY_ID.to_string())
            .current_dir(&top)
            .env_clear()
            .env("PATH", SYSTEM_PATH)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            // Out of the reach of Ctrl-C, which would keep it from cleaning up.
            .process_group(0)
            .spawn()?;
        let engine = Self { container_init, directory: top.keep() };
        engine.wait_until_ready().map(|()| engine)
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.join("socket")
    }

    pub fn docker(&self) -> Docker {
        Docker::at(&self.socket())
    }

    fn wait_until_ready(&self) -> io::Result<()> {
        let start = Instant::now();
        while !self.socket().exists() || self.docker().ask(&["version"]).is_err() {
            if self.directory.join("failed").exists() || start.elapsed() > DEADLINE {
                let log = fs::read_to_string(self.directory.join("log"))?;
                return Err(io::Error::other(format!("dockerd did not start:\n{log}")));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.container_init.wait();
    }
}
