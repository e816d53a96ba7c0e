//! The kernel and the disk.

use std::io::Write;

use bytesize::ByteSize;
use sandkeep_client::read_config;
use sandkeep_config::Environment;
use sandkeep_confine::{self as confine, CGROUP_CURE, Enforcement, MORE_WATCHES};
use sandkeep_types::{IoContext, Result};

use super::finding::{Finding, State};

/// One project's `node_modules` can have half as many directories.
const ENOUGH_WATCHES: u64 = 32_768;
const ENOUGH_SPACE: u64 = 1 << 30;

/// What confines a command. Call it with one thread.
pub fn confinement() -> [Finding; 3] {
    [
        ("namespaces", confine::try_user_namespace().map(|()| "made a user namespace".to_owned())),
        ("landlock", confine::landlock_abi().map(|abi| format!("the kernel has ABI {abi}"))),
        ("seccomp", confine::try_seccomp().map(|()| "installed a run's filter".to_owned())),
    ]
    .map(|(name, outcome)| Finding::needed(name, outcome))
}

pub fn cgroups() -> Finding {
    let confine::Support { memory_limit, process_limit, .. } = confine::probe();
    let detail = format!("--memory is {memory_limit}; --pids is {process_limit}");
    match (memory_limit, process_limit) {
        (Enforcement::Cgroup, Enforcement::Cgroup) => Finding::new("cgroups", State::Ok, detail),
        _ => Finding::new("cgroups", State::Absent, detail).cure(CGROUP_CURE),
    }
}

/// With none to be had, a run cannot keep its protected files in place.
pub fn watches() -> Finding {
    let name = "watches";
    match confine::try_watch() {
        Ok(Some(limit)) if limit < ENOUGH_WATCHES => {
            let detail = format!("only {limit} directories; past that, each checkpoint scans all");
            Finding::new(name, State::Warning, detail).cure(MORE_WATCHES)
        }
        Ok(Some(limit)) => Finding::new(name, State::Ok, format!("up to {limit} directories")),
        watched => Finding::needed(name, watched.map(|_| "watched a directory")),
    }
}

pub fn disk(Environment { state_dir, .. }: &Environment) -> Finding {
    let free = || -> Result<u64> {
        let there = state_dir.ancestors().find(|path| path.exists()).unwrap_or(state_dir);
        let write = || {
            let mut file = tempfile::tempfile_in(there)?;
            file.write_all(&[0; 4096]).and_then(|()| file.sync_data())?;
            std::io::Result::Ok(rustix::fs::fstatvfs(file)?)
        };
        let disk = write().cannot(|| format!("write in {state_dir}"))?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    };
    let elsewhere = "set SANDKEEP_HOME to a directory of yours on a disk with room";
    match free() {
        Ok(free) if free < ENOUGH_SPACE => {
            let detail = format!(
                "only {} free for snapshots in {state_dir}",
                ByteSize(free).display().iec()
            );
            Finding::new("disk", State::Warning, detail).cure(format!(
                "`sandkeep snapshot prune` drops expired checkpoints; or {elsewhere}"
            ))
        }
        Ok(free) => Finding::new(
            "disk",
            State::Ok,
            format!("{} free in {state_dir}", ByteSize(free).display().iec()),
        ),
        Err(error) if error.hint.is_some() => Finding::of_error("disk", State::Failed, error),
        Err(error) => Finding::of_error("disk", State::Failed, error).cure(elsewhere),
    }
}

pub fn settings(environment: &Environment) -> Finding {
    let detail = match environment.config_file().exists() {
        true => format!("read config.yaml in {}", environment.config_dir),
        false => "the defaults, since there is no config.yaml".to_owned(),
    };
    Finding::needed("settings", read_config(environment).map(|_| detail))
}
