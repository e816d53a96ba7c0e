//! Which of an agent's tool calls a write belongs to.
//!
//! A process belongs to the call during which it was started, and so do all that it starts, however
//! long they outlive the call. What the agent itself writes belongs to the call that is open.

use std::collections::HashMap;
use std::fs;

use rustix::time::{ClockId, clock_gettime};
use sandkeep_journal::CallNumber;
use sandkeep_types::RelPath;

use crate::inside::limits::others;
use crate::process::Stat;

/// Of the times in `/proc`, on every architecture that we build for.
const TICKS_PER_SECOND: u64 = 100;
const MAX_REMEMBERED: usize = 4096;
const MAX_ANCESTORS: usize = 256;
/// The end of a long command may have been cut off on its way here.
const COMPARED_LETTERS: usize = 200;

/// Processes are started in the order of their ticks, and within one tick in that of their ids.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Moment {
    tick: u64,
    pid: u32,
}

struct ToolCall {
    number: CallNumber,
    /// Its letters and digits, which survive any shell's quoting.
    command: String,
    /// A call that names its files starts no process.
    paths: Option<Vec<RelPath>>,
    began: Moment,
    ended: Option<Moment>,
}

#[derive(Default)]
pub struct ToolCalls {
    calls: Vec<ToolCall>,
    /// By a process's start. Its parent may be gone when it next writes.
    known: HashMap<Moment, Option<CallNumber>>,
}

impl Moment {
    fn now() -> Self {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let pid = load.split_whitespace().nth(4).and_then(|newest| newest.parse().ok());
        let time = clock_gettime(ClockId::Boottime);
        let tick = time.tv_sec.cast_unsigned() * TICKS_PER_SECOND
            + time.tv_nsec.cast_unsigned() * TICKS_PER_SECOND / 1_000_000_000;
        Self { tick, pid: pid.unwrap_or(0) }
    }
}

fn letters(text: &[u8]) -> impl Iterator<Item = char> {
    text.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(|byte| char::from(*byte))
}

impl ToolCalls {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn begin(&mut self, number: CallNumber, command: &[u8], paths: Option<Vec<RelPath>>) {
        // A line break arrives as `\n`, whose `n` is in no command line.
        let command = command.split(|byte| *byte == b'\\').next().unwrap_or_default();
        let command = letters(command).take(COMPARED_LETTERS).collect();
        self.calls.push(ToolCall { number, command, paths, began: Moment::now(), ended: None });
    }

    pub fn end(&mut self, number: CallNumber) {
        if let Some(call) = self.calls.iter_mut().rfind(|call| call.number == number) {
            call.ended.get_or_insert_with(Moment::now);
        }
    }

    pub fn author(&mut self, process: u32, path: &RelPath) -> Option<CallNumber> {
        self.origin(process).or_else(|| {
            let mut open = self.calls.iter().rev().filter(|call| call.ended.is_none());
            // An editing tool also makes the file's directory, and a temporary file beside it.
            let parent = path.parent().unwrap_or_default();
            let named = |is_meant: &dyn Fn(&RelPath) -> bool| {
                open.clone().find(|call| call.paths.iter().flatten().any(is_meant))
            };
            let named = named(&|one| one.starts_with(path) || path.starts_with(one))
                .or_else(|| named(&|one| one.parent().as_ref() == Some(&parent)));
            named.or_else(|| open.find(|call| call.paths.is_none())).map(|call| call.number)
        })
    }

    /// The calls that have a live process.
    pub fn busy(&mut self) -> Vec<CallNumber> {
        let alive = others().filter(|pid| Stat::of(*pid).is_ok_and(|stat| !stat.is_dead()));
        alive.filter_map(|pid| self.origin(pid)).collect()
    }

    fn origin(&mut self, process: u32) -> Option<CallNumber> {
        let (mut line, mut pid, mut inherited) = (Vec::new(), process, None);
        while pid > 1 && line.len() < MAX_ANCESTORS {
            let Ok(stat) = Stat::of(pid) else { break };
            let start = Moment { tick: stat.started, pid };
            if let Some(known) = self.known.get(&start) {
                inherited = *known;
                break;
            }
            line.push(start);
            pid = stat.parent;
        }
        if self.known.len() > MAX_REMEMBERED {
            self.known.retain(|start, _| Stat::of(start.pid).is_ok());
        }
        for start in line.into_iter().rev() {
            inherited = inherited.or_else(|| self.open_at(start));
            self.known.insert(start, inherited);
        }
        inherited
    }

    /// Of parallel calls, it is the one whose command the process was started with.
    fn open_at(&self, start: Moment) -> Option<CallNumber> {
        let was_open = |call: &&ToolCall| {
            call.paths.is_none() && call.began < start && call.ended.is_none_or(|end| start <= end)
        };
        let open: Vec<_> = self.calls.iter().filter(was_open).collect();
        let [_, .., newest] = *open else { return open.first().map(|call| call.number) };
        let line = fs::read(format!("/proc/{}/cmdline", start.pid)).unwrap_or_default();
        let line: String = letters(&line).collect();
        let matching = open.iter().filter(|call| line.contains(&call.command));
        Some(matching.max_by_key(|call| call.command.len()).map_or(newest.number, |it| it.number))
    }
}
