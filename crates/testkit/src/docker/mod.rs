//! The Docker engine that tests may use, and the images for it.

mod engine;
mod images;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

pub use engine::Engine;
pub use images::Image;

use crate::missing;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A client of one engine, which is never the machine's usual one by default.
#[derive(Clone)]
pub struct Docker {
    host: String,
}

impl Docker {
    /// Names the socket of the engine for tests. `cargo xtask test` sets it.
    pub const VARIABLE: &str = "SANDKEEP_TEST_DOCKER";

    pub fn at(socket: &Path) -> Self {
        Self { host: format!("unix://{}", socket.display()) }
    }

    /// The engine that [`Docker::VARIABLE`] names, if any.
    pub fn given() -> Option<Self> {
        let socket = env::var(Self::VARIABLE).ok().filter(|socket| !socket.is_empty())?;
        Some(Self::at(socket.trim_start_matches("unix://").as_ref()))
    }

    /// The same with `image` in it. `None`, after [`missing`], if either cannot be had.
    pub fn with(image: Image) -> Option<Self> {
        let Some(docker) = Self::given() else {
            missing("a Docker engine (`cargo xtask test` starts one, as root)");
            return None;
        };
        match docker.import(image) {
            Ok(_) => return Some(docker),
            Err(error) if error.kind() == io::ErrorKind::NotFound => missing(&error.to_string()),
            Err(error) => panic!("cannot make {}: {error}", image.name()),
        }
        None
    }

    /// The value for `DOCKER_HOST`.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// What `docker ARGUMENTS` prints.
    pub fn ask(&self, arguments: &[&str]) -> io::Result<String> {
        output(self.command("docker").args(arguments))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", SYSTEM_PATH).env("DOCKER_HOST", &self.host);
        // Not the user's own settings, which may hold credentials.
        command.env("DOCKER_CONFIG", "/nonexistent").stdin(Stdio::null());
        command
    }
}

fn output(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr))),
    }
}

/// In the system's directories, or else on `PATH`.
fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(SYSTEM_PATH).chain(env::split_paths(&path));
    directories.map(|directory| directory.join(program)).find(|file| file.is_file())
}
