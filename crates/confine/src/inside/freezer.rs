//! Stops every process in the sandbox, and starts them again, without a shell inside noticing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};
use sandkeep_types::{IoContext, Result};

use super::limits::others;
use super::signal_all;
use crate::cgroup::{read_control, write_control};
use crate::pause::{PAUSED_NAME, RUNNING_NAME};
use crate::process::{Stat, field, to_pid};
use crate::sys;

/// A process that has not stopped by then is stuck in the kernel, as the parent of a stopped
/// `vfork` child is. It will stop before it runs another instruction of its own.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Freezer {
    cgroup: Option<OwnedFd>,
    /// While paused: the processes that were stopped before, and so must stay stopped after.
    stopped_before: Option<HashSet<u32>>,
}

impl Freezer {
    pub fn use_cgroup(&mut self, cgroup: Option<&OwnedFd>) -> Result<()> {
        self.cgroup = cgroup.map(OwnedFd::try_clone).transpose().cannot(|| "keep the cgroup")?;
        Ok(())
    }

    pub fn is_paused(&self) -> bool {
        self.stopped_before.is_some()
    }

    pub fn pause(&mut self) -> Result<()> {
        if self.is_paused() {
            return Ok(());
        }
        let deadline = Instant::now() + PATIENCE;
        let mut stopped_before = HashSet::new();
        if let Some(cgroup) = &self.cgroup {
            write_control(cgroup, "cgroup.freeze", "1").cannot(|| "freeze the run's cgroup")?;
            wait_until(deadline, || {
                read_control(cgroup, "cgroup.events")
                    .is_ok_and(|is| field(&is, "frozen") == Some("1"))
            });
        } else {
            // Parents first: a shell that saw its job stop would take the terminal from it.
            for mut generation in generations() {
                stopped_before.extend(generation.extract_if(.., |pid| is_still(*pid)));
                signal_each(&generation, Signal::STOP);
                wait_until(deadline, || generation.iter().all(|pid| is_still(*pid)));
            }
            // Those that were forked meanwhile.
            if !others().all(is_still) {
                signal_all(Signal::STOP);
                wait_until(deadline, || others().all(is_still));
            }
        }
        self.stopped_before = Some(stopped_before);
        rustix::thread::set_name(PAUSED_NAME).cannot(|| "confirm the pause")
    }

    pub fn resume(&mut self) -> Result<()> {
        let Some(stopped_before) = self.stopped_before.take() else { return Ok(()) };
        if let Some(cgroup) = &self.cgroup {
            write_control(cgroup, "cgroup.freeze", "0").cannot(|| "thaw the run's cgroup")?;
        } else {
            // Children first, so that no parent wakes to find one stopped.
            for mut generation in generations().rev() {
                generation.retain(|pid| !stopped_before.contains(pid));
                signal_each(&generation, Signal::CONT);
            }
        }
        rustix::thread::set_name(RUNNING_NAME).cannot(|| "confirm the end of the pause")
    }
}

/// The sandbox's processes, grouped by their distance from pid 1.
fn generations() -> impl DoubleEndedIterator<Item = Vec<u32>> {
    let parents: HashMap<_, _> =
        others().filter_map(|pid| Some((pid, Stat::of(pid).ok()?.parent))).collect();
    let mut generations = BTreeMap::<_, Vec<_>>::new();
    for pid in parents.keys() {
        let ancestors = std::iter::successors(Some(pid), |pid| parents.get(pid));
        generations.entry(ancestors.take(parents.len() + 1).count()).or_default().push(*pid);
    }
    generations.into_values()
}

pub fn signal_each(pids: &[u32], signal: Signal) {
    for pid in pids.iter().filter_map(|pid| to_pid(*pid)) {
        let _ = kill_process(pid, signal);
    }
}

/// Whether each of its threads is stopped or dead.
fn is_still(pid: u32) -> bool {
    sys::numbered_entries(&format!("/proc/{pid}/task")).into_iter().all(|task| {
        let stat = Stat::read(&format!("/proc/{pid}/task/{task}/stat")).ok();
        stat.is_none_or(|stat| matches!(stat.state, 'T' | 't' | 'Z' | 'X'))
    })
}

fn wait_until(deadline: Instant, is_done: impl Fn() -> bool) {
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
    }
}
