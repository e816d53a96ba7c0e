//! Names a process in a way that outlives the reuse of its pid.

use std::collections::HashMap;
use std::{fs, io};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sandkeep_execution::ProcessId;
use sandkeep_types::{IoContext, Result};

/// Finding and signalling the process that a [`ProcessId`] names.
pub trait Process: Sized {
    /// The process that has this pid now.
    fn of(pid: u32) -> Result<Self>;

    /// Whether the machine has been up since it started.
    fn is_of_this_boot(&self) -> bool;

    /// A zombie is dead.
    fn is_alive(&self) -> bool;

    /// Does nothing if it is dead.
    fn signal(&self, signal: Signal) -> Result<()>;

    fn current() -> Result<Self> {
        Self::of(std::process::id())
    }

    /// Returns once it is dead.
    fn kill(&self) -> Result<()> {
        self.signal(Signal::KILL)?;
        while self.is_alive() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    }

    /// Asks it to end, and does not wait.
    fn terminate(&self) -> Result<()> {
        self.signal(Signal::TERM)
    }

    /// Lets it go on if it is suspended.
    fn wake(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }
}

impl Process for ProcessId {
    fn of(pid: u32) -> Result<Self> {
        let stat = Stat::of(pid).cannot(|| format!("read /proc/{pid}/stat"))?;
        let boot = boot_id().cannot(|| "read the boot id from /proc")?;
        Ok(Self { pid, started: stat.started, boot })
    }

    fn is_of_this_boot(&self) -> bool {
        boot_id().is_ok_and(|boot| boot == self.boot)
    }

    fn is_alive(&self) -> bool {
        Stat::of_living(self).is_some()
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        // Opened before the check, so that the signal cannot reach a later owner of the pid.
        let handle = to_pid(self.pid).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let Some(handle) = handle.filter(|_| self.is_alive()) else { return Ok(()) };
        match handle.and_then(|handle| pidfd_send_signal(handle, signal)) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            sent => sent.cannot(|| format!("signal process {}", self.pid)),
        }
    }
}

fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

pub(crate) fn to_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(i32::try_from(pid).ok()?)
}

/// The children of `ancestor`, theirs, and so on.
pub(crate) fn descendants(ancestor: u32) -> Vec<u32> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for pid in crate::sys::numbered_entries("/proc") {
        Stat::of(pid).iter().for_each(|stat| children.entry(stat.parent).or_default().push(pid));
    }
    let (mut found, mut next) = (children.remove(&ancestor).unwrap_or_default(), 0);
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

/// The fields of `/proc/PID/stat` that we use.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    pub name: Vec<u8>,
    pub state: char,
    pub parent: u32,
    pub threads: u64,
    pub started: u64,
}

impl Stat {
    pub fn of(pid: u32) -> io::Result<Self> {
        Self::read(&format!("/proc/{pid}/stat"))
    }

    /// `None` once it is dead.
    pub fn of_living(process: &ProcessId) -> Option<Self> {
        let stat = Self::of(process.pid).ok()?;
        (stat.started == process.started && !stat.is_dead() && process.is_of_this_boot())
            .then_some(stat)
    }

    pub fn read(path: &str) -> io::Result<Self> {
        Self::parse(&fs::read(path)?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        // A process chooses its own name, brackets and spaces included.
        let open = line.iter().position(|byte| *byte == b'(')?;
        let close = line.iter().rposition(|byte| *byte == b')')?;
        let fields: Vec<_> = str::from_utf8(&line[close + 1..]).ok()?.split_whitespace().collect();
        Some(Self {
            name: line.get(open + 1..close)?.to_vec(),
            state: fields.first()?.chars().next()?,
            parent: fields.get(1)?.parse().ok()?,
            threads: fields.get(17)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }

    /// A process whose first thread has ended shows as a zombie while its others run on.
    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }
}

/// The number after `key` in a file of `key value` lines, such as `/proc/PID/status`.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()?.trim_end_matches(':') == key).then(|| words.next())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let line = b"7 (a) Z 9 (b) S 3 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 2 0 555 0";
        let expected =
            Stat { name: b"a) Z 9 (b".to_vec(), state: 'S', parent: 3, threads: 2, started: 555 };
        assert_eq!(Stat::parse(line), Some(expected));
    }

    #[test]
    fn a_reused_pid_is_another_process() {
        let me = ProcessId::current().unwrap();
        assert!(me.is_alive());
        assert!(!ProcessId { started: me.started + 1, ..me.clone() }.is_alive());
        assert!(!ProcessId { boot: "another".into(), ..me }.is_alive());
    }

    #[test]
    fn a_zombie_is_dead() {
        use rustix::process::{WaitId, WaitIdOptions, waitid};
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let id = ProcessId::of(child.id()).unwrap();
        let pid = WaitId::Pid(to_pid(child.id()).unwrap());
        waitid(pid, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert!(!id.is_alive());
        child.wait().unwrap();
    }
}
