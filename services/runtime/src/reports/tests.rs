use sandkeep_confine::Process;
use sandkeep_protocol::event::{RunFinished, StepStarted};
use sandkeep_types::{RelPath, Timestamp};

use super::*;

/// Services, plain runs and agents' runs, up to three at a time. The last ones are still open.
fn random_timeline(seed: u64) -> Timeline {
    let (mut random, mut timeline) = (fastrand::Rng::with_seed(seed), Timeline::default());
    let (mut open, time) = (Vec::new(), Timestamp::now());
    for version in (1..1200).map(Version) {
        let chosen = random.usize(..3);
        let Some(run) = open.get(chosen).map(|at: &usize| &mut timeline.runs[*at]) else {
            open.push(timeline.runs.len());
            let (id, service, opening) = (RunId::random().unwrap(), random.u8(..9) == 0, version);
            timeline.runs.push(RunRecord {
                detached: false,
                supervisor: sandkeep_confine::ProcessId::current().unwrap(),
                id,
                command: Default::default(),
                time,
                service,
                opening,
                finished: Default::default(),
                calls: Default::default(),
                turns: Vec::new(),
                pieces: random.bool().then(Vec::new),
                denied: Default::default(),
                denied_tools: Default::default(),
                roots: Vec::new(),
            });
            continue;
        };
        if random.bool() && !run.service {
            let paths = random.bool().then(|| vec![RelPath::root().join("edited")]);
            let call = run.calls.len() as u32;
            let started = StepStarted {
                run: run.id,
                call,
                key: Default::default(),
                tool: Default::default(),
                argument: Default::default(),
                paths,
                version,
                writes: None,
            };
            run.calls.push(CallRecord {
                started,
                time,
                closing: Default::default(),
                outcome: Default::default(),
                denied: Default::default(),
            });
        } else if !run.service || random.u8(..30) == 0 {
            run.finished = Some(RunFinished {
                stopped: false,
                run: run.id,
                end: Default::default(),
                exit_code: Default::default(),
                duration: Default::default(),
                version,
                files: Default::default(),
                git_files: Default::default(),
                set_aside: Default::default(),
                shared: Default::default(),
                late: Default::default(),
                damaged: Default::default(),
                container: Default::default(),
                attributed: run.pieces.is_some(),
                writes: None,
                held: None,
            });
            open.remove(chosen);
        }
    }
    timeline
}

#[test]
fn the_pages_add_up_to_the_log_of_the_whole_history() {
    for timeline in (0..8).map(random_timeline) {
        let mut paged = Vec::new();
        while let next @ [_, ..] = &*page(
            &timeline,
            None,
            &Log {
                sandbox: SandboxId(Default::default()),
                run: None,
                newest: None,
                skip: paged.len() as u64,
            },
            &Vec::new(),
        ) {
            paged.extend(next.iter().map(|(step, _)| step.clone()));
        }
        let whole: Vec<_> =
            steps(&timeline, &timeline.runs, None, &Vec::new()).map(|(step, _)| step).collect();
        assert!(timeline.runs.len() > 4 * PAGE_STEPS[0]);
        assert!(encode(&paged).unwrap() == encode(&whole).unwrap());
    }
}
