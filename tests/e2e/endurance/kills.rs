//! `kill -9` at random moments, which need not be at any named point.

use std::time::{Duration, Instant};

use rustix::process::{Pid, kill_process};
use sandkeep_tests::{Setup, Signal, World, cases, effort, is_running, report, seeded, wait_until};

use super::scenarios::{SCENARIOS, TOOLS};

cases![random_kills_of_the_command_or_the_services_lose_nothing];

fn random_kills_of_the_command_or_the_services_lose_nothing(w: &mut World) {
    if !w.has(TOOLS) {
        return;
    }
    let trials = SCENARIOS.each_ref().map(|scenario| {
        let mut took = Duration::ZERO;
        let trial = scenario.rehearse(w, |w, start| {
            let since = Instant::now();
            let ran = start.on(w).finish();
            took = since.elapsed();
            ran
        });
        (trial, took)
    });
    let long = if w.setup == Setup::Nats { 200 } else { 1000 };
    let (mut random, mut kills) = (seeded(w), 0);
    while kills < effort(4, long) {
        let (trial, took) = random.choice(&trials).unwrap();
        let (delay, victims) = (took.mul_f64(random.f64()), random.u8(..4));
        let what = format!("kill {kills}, of victims {victims} after {delay:?}");
        trial.check(w, &what, |w, start| {
            let (daemon, mut operation) = (w.daemon(), start.on(w));
            std::thread::sleep(delay);
            // Only one that meets the operation counts.
            kills += u32::from(!operation.has_ended());
            if victims < 2 {
                operation.signal(Signal::KILL);
            }
            match daemon.filter(|_| victims > 0) {
                Some(daemon) => {
                    kill_process(Pid::from_raw(daemon.cast_signed()).unwrap(), Signal::KILL)
                        .unwrap();
                    wait_until("the daemon has gone", || !is_running(daemon));
                }
                None if victims > 0 => w.restart_services(Signal::KILL),
                None => {}
            }
            operation.finish()
        });
    }
    report(format!("{:?}: {kills} kills during an operation", w.setup));
}
