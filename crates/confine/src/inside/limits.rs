//! Holds the run to its memory and process limits, and names the one that it passed.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{Mode, OFlags, fstatvfs, openat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use sandkeep_types::{IoContext, Result};

use super::broker::USUAL_THREADS;
use super::root::{Role, Root};
use super::seccomp;
use crate::cgroup::{self, read_control};
use crate::process::{Stat, field};
use crate::{End, Limits, sys};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(50);
/// About as fast as a process can touch new memory.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;

pub struct Watchdog {
    limits: Limits,
    cgroup: Option<OwnedFd>,
    /// Its `cgroup.procs`, opened before Landlock could object.
    members: Option<OwnedFd>,
    /// Their files are memory too.
    temporary: Vec<OwnedFd>,
    next_check: Option<Instant>,
}

impl Watchdog {
    pub fn new(limits: Limits, cgroup: Option<OwnedFd>, root: &Root) -> Result<Self> {
        let temporary = (root.placed().iter())
            .filter_map(|placed| (placed.role == Role::Temporary).then_some(&placed.mount))
            .map(OwnedFd::try_clone)
            .collect::<io::Result<_>>()
            .cannot(|| "keep track of the temporary directories")?;
        let next_check = limits.memory.or(limits.pids).map(|_| Instant::now());
        let open = |cgroup| {
            openat(cgroup, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
        };
        let members = cgroup.as_ref().map(open).transpose().cannot(|| "open the run's cgroup")?;
        Ok(Self { limits, cgroup, members, temporary, next_check })
    }

    pub fn cgroup(&self) -> Option<&OwnedFd> {
        self.cgroup.as_ref()
    }

    /// Puts the calling process under the limits. Pid 1 stays outside, to outlive what they kill.
    pub fn join(&self) -> Result<()> {
        if let Some(count) = self.limits.cpus {
            keep_to_processors(count).cannot(|| "set the limit of processors")?;
        }
        if let Some(bytes) = self.limits.disk {
            // fallocate could fill the disk between two measurements. Programs do without it, as on some filesystems.
            let limited = seccomp::refuse(libc::SYS_fallocate, libc::EOPNOTSUPP);
            lower(Resource::Fsize, bytes).cannot(|| "set the disk limit")?;
            limited.cannot(|| "set the disk limit")?;
        }
        if let Some(members) = &self.members {
            return rustix::io::write(members, b"0").map(drop).cannot(|| "join the run's cgroup");
        }
        if let Some(bytes) = self.limits.memory {
            // Only a backstop, since it counts memory that was never touched: the JVM asks for a
            // share of the machine's as it starts, and every thread for a stack.
            let machine = rustix::system::sysinfo();
            let slack = (1 << 30) + machine.totalram * u64::from(machine.mem_unit) / 32;
            lower(Resource::Data, bytes.saturating_mul(2).saturating_add(slack))
                .cannot(|| "set the memory limit")?;
        }
        if let Some(pids) = self.limits.pids {
            // Room for pid 1's threads, and to tell that the limit was passed.
            lower(Resource::Nproc, pids.saturating_add(2 + USUAL_THREADS))
                .cannot(|| "set the process limit")?;
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_check
    }

    /// Looks if it is time to, or if `now`. Returns the end that a passed limit calls for.
    pub fn check(&mut self, now: bool) -> Option<End> {
        let start = Instant::now();
        if self.next_check? > start && !now {
            return None;
        }
        let mut interval = LONGEST_INTERVAL;
        let Limits { memory, pids, .. } = self.limits;
        let (out_of_memory, out_of_pids) = if let Some(cgroup) = self.enforcing_cgroup() {
            let happened = |file, event| {
                let events = read_control(cgroup, file).unwrap_or_default();
                field(&events, event).is_some_and(|count| count != "0")
            };
            (happened("memory.events", "oom_kill"), happened("pids.events", "max"))
        } else {
            let processes: Vec<_> = others().collect();
            let room = memory.map(|limit| limit.checked_sub(self.memory_used(&processes, limit)));
            if let Some(Some(room)) = room {
                interval = interval.min(Duration::from_millis(room / BYTES_PER_MILLISECOND));
            }
            let threads = processes.iter().filter_map(|pid| Some(Stat::of(*pid).ok()?.threads));
            (room == Some(None), pids.is_some_and(|limit| threads.sum::<u64>() > limit))
        };
        // Watching many processes must not take the processor from them.
        let cost = (start.elapsed() * 4).min(LONGEST_INTERVAL);
        self.next_check = Some(Instant::now() + interval.max(SHORTEST_INTERVAL).max(cost));
        let memory = memory.filter(|_| out_of_memory).map(End::MemoryLimit);
        memory.or(pids.filter(|_| out_of_pids).map(End::ProcessLimit))
    }

    /// A cgroup loses its limits while the service above it restarts, so they are set again.
    fn enforcing_cgroup(&self) -> Option<&OwnedFd> {
        let cgroup = self.cgroup.as_ref()?;
        let file = if self.limits.memory.is_some() { "memory.max" } else { "pids.max" };
        let is_set = read_control(cgroup, file).ok()?.trim() != "max";
        (is_set || cgroup::set_limits(cgroup, &self.limits).is_ok()).then_some(cgroup)
    }

    /// What the kernel could not take back by dropping a cache. Exact only above `limit`.
    fn memory_used(&self, processes: &[u32], limit: u64) -> u64 {
        let usage = self.temporary.iter().filter_map(|mount| fstatvfs(mount).ok());
        let files: u64 = usage.map(|usage| (usage.f_blocks - usage.f_bfree) * usage.f_frsize).sum();
        let total = |file: &str, keys: [&str; 3]| {
            let each = processes.iter().filter_map(|pid| memory_of(*pid, file, keys));
            let (private, shared) = each.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
            // Shared memory is mostly those same files, mapped.
            private + files.max(shared)
        };
        // The cheap figure counts a page once for each fork that shares it.
        match total("status", ["RssAnon", "VmSwap", "RssShmem"]) {
            at_most if at_most <= limit => at_most,
            _ => total("smaps_rollup", ["Pss_Anon", "SwapPss", "Pss_Shmem"]),
        }
    }
}

/// Unlike a share of time, this needs no cgroup, and build tools see it and start fewer jobs.
fn keep_to_processors(count: u32) -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let all = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)));
    if all.len() <= count as usize {
        return Ok(());
    }
    // So that runs do not all get the same ones.
    let first = clock_gettime(ClockId::Monotonic).tv_nsec as usize / 1000 % all.len();
    let mut chosen = CpuSet::new();
    all.iter().cycle().skip(first).take(count as usize).for_each(|cpu| chosen.set(*cpu));
    sched_setaffinity(None, &chosen)?;
    // The error is the kernel's own for processors that a process may not have.
    seccomp::refuse(libc::SYS_sched_setaffinity, libc::EINVAL)
}

/// Private and shared bytes, from the fields for resident, swapped and shared memory.
fn memory_of(pid: u32, file: &str, keys: [&str; 3]) -> Option<(u64, u64)> {
    let read = |task: u32| {
        let text = fs::read(format!("/proc/{pid}/task/{task}/{file}")).ok()?;
        let text = String::from_utf8_lossy(&text);
        let [resident, swapped, shared] = keys.map(|key| field(&text, key)?.parse::<u64>().ok());
        Some(((resident? + swapped.unwrap_or(0)) * 1024, shared.unwrap_or(0) * 1024))
    };
    // A first thread that has ended shows no memory, while the others may hold plenty.
    read(pid)
        .or_else(|| sys::numbered_entries(&format!("/proc/{pid}/task")).into_iter().find_map(read))
}

/// Every process in the sandbox but pid 1.
pub fn others() -> impl Iterator<Item = u32> {
    // Until the sandbox has its own root, /proc is the host's, and there is no command yet.
    let is_ours = fs::read_link("/proc/self").is_ok_and(|me| me.as_os_str() == "1");
    sys::numbered_entries("/proc").into_iter().filter(move |pid| is_ours && *pid != 1)
}

fn lower(resource: Resource, value: u64) -> rustix::io::Result<()> {
    let before = getrlimit(resource);
    let capped = |limit: Option<u64>| Some(limit.map_or(value, |limit| limit.min(value)));
    setrlimit(resource, Rlimit { current: capped(before.current), maximum: capped(before.maximum) })
}
