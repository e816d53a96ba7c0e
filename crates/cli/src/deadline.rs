//! Giving up on work that has stages, whatever it is waiting for.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use sandkeep_types::{Error, IoContext, Result};

/// The shell's parser recurses.
const STACK: usize = 64 << 20;

/// How the work tells of the stage that it is in. That wakes no thread.
pub struct Stages(Sender<Option<Limit>>);

struct Limit {
    since: Instant,
    length: Duration,
    late: &'static str,
}

impl Stages {
    /// `late` is the error if `stage` takes longer than `length`.
    pub fn within<T>(&self, length: Duration, late: &'static str, stage: impl FnOnce() -> T) -> T {
        let _ = self.0.send(Some(Limit { since: Instant::now(), length, late }));
        let outcome = stage();
        let _ = self.0.send(None);
        outcome
    }
}

/// Does `work` on a thread of its own, which is left behind if a stage is late. `shortest` is at most the
/// limit of any stage.
pub fn in_stages<T: Send + 'static>(
    shortest: Duration,
    work: impl FnOnce(&Stages) -> T + Send + 'static,
) -> Result<T> {
    let ((done, outcome), (stages, limits)) = (mpsc::channel(), mpsc::channel());
    let worker = thread::Builder::new().stack_size(STACK);
    worker.spawn(move || done.send(work(&Stages(stages))).is_ok()).cannot(|| "start a thread")?;
    let (mut limit, mut wait) = (None, shortest);
    loop {
        match outcome.recv_timeout(wait) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::failed("a thread stopped")),
            Err(RecvTimeoutError::Timeout) => limit = limits.try_iter().last().unwrap_or(limit),
        }
        wait = shortest;
        if let Some(Limit { since, length, late }) = &limit {
            let left = length.checked_sub(since.elapsed());
            let left =
                left.ok_or_else(|| Error::unavailable(format!("{late} within {length:?}")))?;
            wait = wait.min(left);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Duration = Duration::from_millis(5);

    #[test]
    fn a_late_stage_is_named() {
        let (_held, never) = mpsc::channel::<()>();
        let late = in_stages(SHORT, move |stages| {
            stages.within(Duration::MAX, "the first did not end", || ());
            stages.within(SHORT, "the second did not end", || never.recv())
        });
        assert_eq!(late.unwrap_err().message, "the second did not end within 5ms");
    }

    #[test]
    fn work_between_stages_has_no_limit() {
        let outcome = in_stages(Duration::from_secs(1), |stages| {
            let since = Instant::now();
            stages.within(Duration::from_secs(1), "late", || ());
            while since.elapsed() < Duration::from_millis(1200) {
                thread::sleep(SHORT);
            }
            7
        });
        assert_eq!(outcome.unwrap(), 7);
    }
}
