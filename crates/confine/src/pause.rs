//! Pauses and resumes a sandbox from outside.
//!
//! The sandbox's pid 1 does the work, since it alone lasts exactly as long as the run and can
//! remember which processes were stopped before. It is asked by a signal and answers by changing
//! its name, so any process of the same user can ask, with no socket to find or to clean up.

use std::ffi::CStr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;
use sandkeep_types::{Error, Result};

use crate::process::field;
use crate::{Process, ProcessId};

pub(crate) const PAUSE: Signal = Signal::USR1;
pub(crate) const RESUME: Signal = Signal::USR2;
pub(crate) const RUNNING_NAME: &CStr = c"sandkeep-init";
pub(crate) const PAUSED_NAME: &CStr = c"sandkeep-paused";
const PATIENCE: Duration = Duration::from_secs(10);

/// Returns once every process of the sandbox is stopped, or the run is over. A command that has
/// not started yet does not start until [`resume`].
pub fn pause(init: &ProcessId) -> Result<()> {
    ask(init, PAUSE, PAUSED_NAME).map_err(|error| {
        let _ = resume(init);
        error.context("cannot pause the running command")
    })
}

/// Undoes [`pause`], whoever called it. Does nothing to a sandbox that is running or gone.
pub fn resume(init: &ProcessId) -> Result<()> {
    ask(init, RESUME, RUNNING_NAME).map_err(|error| error.context("cannot resume the command"))
}

fn ask(init: &ProcessId, request: Signal, answer: &CStr) -> Result<()> {
    init.signal(request)?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        // A request left pending could be overtaken by the opposite one.
        let taken = !is_pending(init.pid, request);
        if crate::process::Stat::of_living(init)
            .is_none_or(|stat| taken && stat.name == answer.to_bytes())
        {
            return Ok(());
        }
        thread::sleep((start.elapsed() / 4).max(Duration::from_micros(100)));
    }
    Err(Error::unavailable(format!("process {} did not answer in {PATIENCE:?}", init.pid))
        .hint("end the run and try again"))
}

fn is_pending(pid: u32, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    field(&status, "ShdPnd")
        .and_then(|mask| u64::from_str_radix(mask, 16).ok())
        .is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}
