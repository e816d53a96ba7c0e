//! Long mixed work leaves the daemon as it found it.

use std::fs;
use std::time::{Duration, Instant};

use sandkeep_tests::{Signal, World, cases, effort, report, wait_until};

use super::model::{Model, TOOLS};
use crate::projects::{mark, processes_with};

cases![mixed_work_leaves_the_daemon_flat_and_nothing_behind: EMBEDDED_ONLY];

const PERIODS: u32 = 6;
/// The history of runs and snapshots is held in memory, and caches fill.
const MAX_GROWTH_KIB: usize = 12 << 10;

#[derive(Clone, Copy, Debug)]
struct Holdings {
    kibibytes: usize,
    descriptors: usize,
    watches: usize,
}

fn holdings(daemon: u32) -> Holdings {
    let status = fs::read_to_string(format!("/proc/{daemon}/status")).unwrap();
    let anonymous = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let descriptors = fs::read_dir(format!("/proc/{daemon}/fdinfo")).unwrap().flatten();
    let descriptors: Vec<_> = descriptors.flat_map(|one| fs::read_to_string(one.path())).collect();
    Holdings {
        kibibytes: anonymous.trim_end_matches("kB").trim().parse().unwrap(),
        descriptors: descriptors.len(),
        watches: descriptors.iter().map(|text| text.matches("inotify wd:").count()).sum(),
    }
}

/// All that a run could leave, but for its processes.
fn litter(w: &World) -> String {
    w.host(
        "grep $TOP /proc/self/mountinfo || true; cd $TOP
        find . -name '*.pack' -o -path './state/index/*' -o -path './state/scans/*' -o -print | sort",
    )
}

/// Runs that end in each way, with a process that tries to stay.
fn rough_runs(w: &World) {
    let linger = format!("mktemp; setsid sh -c 'trap \"\" TERM HUP; sleep 600; :' {} &", mark(w));
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let mut run = w.start_run("-n rough --allow soak.test --publish 8000", &linger, "");
        signal.inspect(|signal| run.signal(*signal));
        let _ = run.finish();
    }
}

fn mixed_work_leaves_the_daemon_flat_and_nothing_behind(w: &mut World) {
    if !w.has(TOOLS) {
        return;
    }
    w.host("mkdir $TOP/tmp ../rough; sandkeep create rough --workspace ../rough");
    w.set("TMPDIR", "$TOP/tmp");
    let (mut model, mut first) = (Model::new(w), None);
    w.host("sandkeep snapshot create --label empty");
    let daemon = w.daemon().unwrap();
    for period in 1..=effort(2, PERIODS) {
        let until = Instant::now() + effort(Duration::ZERO, Duration::from_secs(3600) / PERIODS);
        loop {
            (0..effort(10, 100)).for_each(|_| model.act(w));
            rough_runs(w);
            if Instant::now() >= until {
                break;
            }
        }
        model.restore_many(w, 1);
        // The same workspace each time, and so the same watches.
        w.host("sandkeep snapshot restore empty; sandkeep -n rough run -- true");
        wait_until("no process is left", || processes_with(&mark(w)) == 0);
        let (then, left) = first.get_or_insert_with(|| (holdings(daemon), litter(w))).clone();
        assert_eq!(litter(w), left);
        assert_eq!(w.host("ls -A . ../granted $TOP/tmp | grep -v :").trim(), "sandkeep.yaml");
        wait_until(&format!("the daemon holds no more than {then:?}"), || {
            let now = holdings(daemon);
            now.descriptors <= then.descriptors
                && now.watches <= then.watches
                && now.kibibytes <= then.kibibytes + MAX_GROWTH_KIB
        });
        report(format!("period {period}, {} runs: {:?}", model.runs, holdings(daemon)));
    }
}
