//! The agents that this machine knows: the built-in ones, the user's and the administrator's.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::OFlags;
use sandkeep_agents::{Agent, unknown};
use sandkeep_client::environment;
use sandkeep_credentials::Helpers;
use sandkeep_types::{IoContext, Result};

use super::choice::{lookup, read_settings};
use crate::read_limited;
use crate::sources::list;

const ADMINISTRATORS: &str = "/etc/sandkeep/agents.d";

fn users_directory() -> Result<PathBuf> {
    Ok(environment()?.config_dir.join("agents"))
}

/// A file replaces an earlier agent of its name, so the administrator's have the last word.
pub fn known_agents() -> Result<&'static [Agent]> {
    static KNOWN: OnceLock<Result<Vec<Agent>>> = OnceLock::new();
    let read = || {
        let mut agents = Agent::all_built_in()?;
        for directory in [users_directory()?, ADMINISTRATORS.into()] {
            let paths = match list(&directory) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                listed => listed.cannot(|| format!("list {}", directory.display()))?,
            };
            for path in paths {
                let content = read_limited(&path, OFlags::NONBLOCK)
                    .cannot(|| format!("read {}", path.display()))?;
                let agent = Agent::parse(&path, content)?;
                agents.retain(|known| known.name != agent.name);
                agents.push(agent);
            }
        }
        Ok(agents)
    };
    KNOWN.get_or_init(read).as_deref().map_err(Clone::clone)
}

pub fn find_agent(name: &str) -> Result<&'static Agent> {
    let known = known_agents()?;
    let found = known.iter().find(|agent| agent.name.as_str().eq_ignore_ascii_case(name));
    found.ok_or_else(|| unknown(name, known.iter().map(|agent| agent.name.as_str())))
}

/// The user's files that an agent, or Sandkeep for an agent, obeys outside the sandbox.
pub fn obeyed_paths(env: &BTreeMap<OsString, OsString>, home: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(users_directory());
    for (variable, name) in
        [("AWS_CONFIG_FILE", ".aws/config"), ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")]
    {
        let path = lookup(env, variable).map_or(home.join(name), PathBuf::from);
        let content = read_settings(&path).unwrap_or_default();
        let text = String::from_utf8_lossy(&content);
        let commands =
            text.lines().filter_map(|line| line.trim().strip_prefix("credential_process"));
        paths.extend(
            commands.flat_map(|command| Helpers::default().files_of(command)).chain([path]),
        );
    }
    for agent in known_agents().unwrap_or_default() {
        let path = |name: &str| agent.path(name, &|name| lookup(env, name), home);
        let directory = path("");
        // Most users have few of the agents, and every run asks this.
        let is_there = directory.components().as_path().symlink_metadata().is_ok();
        let is_within = |name: &str| !name.starts_with(['~', '/']) && !name.starts_with("../");
        if is_there {
            let commands = agent.key_helpers(&|name| lookup(env, name), &read_settings, home);
            paths.extend(commands.iter().flat_map(|it| Helpers::default().files_of(it)));
        }
        paths.extend(agent.obeyed_names().filter(|name| is_there || !is_within(name)).map(path));
    }
    paths
}

/// The file that a shell in `cwd` would run for `name`.
pub fn find_program(name: &OsStr, cwd: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories: Vec<_> = match name.as_encoded_bytes().contains(&b'/') {
        true => vec![PathBuf::new()],
        false => env::split_paths(&path).collect(),
    };
    directories.into_iter().map(|directory| cwd.join(directory).join(name)).find(|path| {
        path.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    })
}
