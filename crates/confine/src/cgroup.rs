//! Gives a run with limits a cgroup v2 of its own, where the user has been delegated one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, OFlags, openat};
use sandkeep_types::{Error, IoContext, Result};

use crate::process::Stat;
use crate::{Limits, probe};

/// What gives `--memory` and `--pids` a cgroup.
pub const CURE: &str = "run it in a delegated cgroup v2, for example under `systemd-run \
    --user --scope`";
const PREFIX: &str = "sandkeep-";

pub(crate) struct Cgroup {
    path: PathBuf,
    directory: File,
}

impl Cgroup {
    /// `None` if no limit needs one, or if pid 1 can enforce them all without.
    pub fn for_limits(limits: &Limits) -> Result<Option<Self>> {
        if limits.memory == Some(0) || limits.pids == Some(0) {
            return Err(Error::usage("a limit of 0 leaves no room for the command"));
        }
        let needed = [("memory", limits.memory), ("pids", limits.pids)];
        let needed: Vec<_> = needed.iter().filter_map(|(name, max)| max.map(|_| *name)).collect();
        if needed.is_empty() {
            return Ok(None);
        }
        let cause = match delegated(&needed).map(|parent| Self::create(&parent, limits)) {
            Some(Ok(cgroup)) => return Ok(Some(cgroup)),
            Some(Err(error)) => error.message,
            None => "there is no cgroup to use".to_owned(),
        };
        match probe::why_no_process_rlimit() {
            Some(why) if limits.pids.is_some() => {
                Err(Error::refused(format!("cannot enforce `--pids`: {cause}, and {why}"))
                    .hint(format!("{CURE}, or as an ordinary user on Linux 5.14 or newer")))
            }
            _ => Ok(None),
        }
    }

    fn create(parent: &Path, limits: &Limits) -> Result<Self> {
        sweep(parent);
        let pid = std::process::id();
        let started = Stat::of(pid).cannot(|| "read /proc/self/stat")?.started;
        let path = parent.join(format!("{PREFIX}{pid}-{started}"));
        let directory = fs::create_dir(&path)
            .and_then(|()| File::open(&path))
            .cannot(|| format!("create the cgroup {}", path.display()))?;
        let cgroup = Self { path, directory };
        set_limits(&cgroup, limits)
            .cannot(|| format!("set the limits of {}", cgroup.path.display()))?;
        Ok(cgroup)
    }
}

/// Fails if the cgroup's parent does not give it the controllers.
pub(crate) fn set_limits(cgroup: impl AsFd, limits: &Limits) -> io::Result<()> {
    let set = |name, value: u64| write_control(&cgroup, name, &value.to_string());
    if let Some(bytes) = limits.memory {
        set("memory.max", bytes)?;
        set("memory.oom.group", 1)?;
        // Absent where swap is not accounted.
        let _ = set("memory.swap.max", 0);
    }
    limits.pids.map_or(Ok(()), |pids| set("pids.max", pids))
}

pub(crate) fn read_control(cgroup: impl AsFd, name: &str) -> io::Result<String> {
    let file = openat(cgroup, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    io::read_to_string(File::from(file))
}

pub(crate) fn write_control(cgroup: impl AsFd, name: &str, value: &str) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
    File::from(openat(cgroup, name, flags, Mode::RUSR | Mode::WUSR)?).write_all(value.as_bytes())
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// Removes the cgroups of supervisors that were killed.
fn sweep(parent: &Path) {
    let is_abandoned = |name: &str| {
        let (pid, started) = name.strip_prefix(PREFIX)?.split_once('-')?;
        let (pid, started) = (pid.parse().ok()?, started.parse::<u64>().ok()?);
        Some(!Stat::of(pid).is_ok_and(|stat| stat.started == started && !stat.is_dead()))
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_str().and_then(is_abandoned) == Some(true) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// The cgroup in which we may make one that has these controllers.
pub(crate) fn delegated(controllers: &[&str]) -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    delegated_in(Path::new("/sys/fs/cgroup"), &membership, controllers)
}

fn delegated_in(mount: &Path, membership: &str, controllers: &[&str]) -> Option<PathBuf> {
    let own = Path::new(membership.lines().find_map(|line| line.strip_prefix("0::/"))?);
    // A cgroup that holds processes, as ours does, cannot give controllers to children. The root
    // is the exception.
    let parent = mount.join(own.parent().unwrap_or(own));
    let enabled = fs::read_to_string(parent.join("cgroup.subtree_control")).ok()?;
    let writable = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    let usable = controllers.iter().all(|name| enabled.split_whitespace().any(|on| on == *name))
        && writable(&parent)
        && writable(&parent.join("cgroup.procs"));
    usable.then_some(parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_goes_beside_our_cgroup_if_the_parent_hands_down_the_controllers() {
        let mount = tempfile::tempdir().unwrap();
        let slice = mount.path().join("app.slice");
        fs::create_dir(&slice).unwrap();
        fs::write(slice.join("cgroup.procs"), "").unwrap();
        fs::write(slice.join("cgroup.subtree_control"), "cpu memory\n").unwrap();
        let find = |own, needed| delegated_in(mount.path(), own, &[needed]);
        assert_eq!(find("0::/app.slice/shell.scope\n", "memory"), Some(slice));
        assert_eq!(find("0::/app.slice/shell.scope\n", "pids"), None);
        assert_eq!(find("4:memory:/app.slice/x\n0::/\n", "memory"), None);
    }

    #[test]
    fn a_new_cgroup_gets_its_limits_and_sweeps_only_those_of_dead_supervisors() {
        let parent = tempfile::tempdir().unwrap();
        let live = format!("{PREFIX}1-{}", Stat::of(1).unwrap().started);
        let names = [live.as_str(), "other.scope", "sandkeep-1-999999999999"];
        names.iter().for_each(|name| fs::create_dir(parent.path().join(name)).unwrap());
        let limits = Limits { memory: Some(4096), pids: Some(7), ..Limits::default() };
        let cgroup = Cgroup::create(parent.path(), &limits).unwrap();
        assert_eq!(names.map(|name| parent.path().join(name).exists()), [true, true, false]);
        assert_eq!(fs::read_to_string(cgroup.path.join("memory.max")).unwrap(), "4096");
        assert_eq!(fs::read_to_string(cgroup.path.join("pids.max")).unwrap(), "7");
    }
}
