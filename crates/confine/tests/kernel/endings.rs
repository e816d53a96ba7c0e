//! How runs end, and why some do not start.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use sandkeep_confine::{End, Enforcement, Launcher, Process, pause, probe, resume};

use crate::world::{SUPERVISE, User, World, wait_until};

crate::tests![
    the_end_tells_an_exit_from_a_signal_and_from_a_program_that_cannot_start,
    a_timeout_ends_the_run,
    signals_reach_the_command,
    nothing_outlives_the_command_or_a_killed_supervisor,
    a_paused_command_goes_on_only_when_resumed,
    a_child_that_passes_the_memory_limit_stops_the_run,
    the_process_limit_stops_the_run_or_is_refused,
    a_kernel_without_landlock_is_refused_with_the_cure,
    a_host_without_user_namespaces_is_refused_with_the_cure,
    a_plan_with_no_command_or_no_room_is_refused,
    a_process_with_threads_cannot_start_a_sandbox,
    a_command_that_ignores_its_timeout_is_killed,
];

fn the_end_tells_an_exit_from_a_signal_and_from_a_program_that_cannot_start(world: &mut World) {
    assert_eq!(world.exec(&["true"]).unwrap().end, End::Exited(0));
    assert_eq!(world.run("exit 7").end, End::Exited(7));
    assert_eq!(world.run("kill -TERM $$").end, End::Signalled(15));
    world.host("echo true > work/script");
    assert!(matches!(world.exec(&["./script"]).unwrap().end, End::NotExecutable(_)));
    assert!(matches!(world.exec(&["no-such-program"]).unwrap().end, End::NotFound(_)));
}

fn a_timeout_ends_the_run(world: &mut World) {
    let limit = Duration::from_millis(50);
    world.plan.limits.timeout = Some(limit);
    assert_eq!(world.run("sleep 60").end, End::TimedOut(limit));
}

fn signals_reach_the_command(world: &mut World) {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let run = world.start(&format!("trap 'exit 3' {name}; sleep 60 & echo ready; wait"));
        run.signal(signal);
        run.finish();
        assert_eq!(world.outcome().unwrap().end, End::Exited(3));
    }
}

fn nothing_outlives_the_command_or_a_killed_supervisor(world: &mut World) {
    assert_eq!(world.start("(sleep 20; echo alive) & echo ready").finish(), "");
    let run = world.start("setsid sh -c 'echo ready; sleep 20; echo alive' & wait");
    run.signal(Signal::KILL);
    assert_eq!(run.finish(), "");
    wait_until("pid 1 is gone", || !world.init().is_alive());
}

fn a_paused_command_goes_on_only_when_resumed(world: &mut World) {
    let run = world.start("echo ready; read go; cat state");
    pause(&world.init()).unwrap();
    run.send_line();
    world.host("echo restored > work/state");
    resume(&world.init()).unwrap();
    assert_eq!(run.finish(), "restored\n");
}

fn a_child_that_passes_the_memory_limit_stops_the_run(world: &mut World) {
    let limit = 32 << 20;
    world.plan.limits.memory = Some(limit);
    // `tail` holds it all until the input ends.
    let hold = |size, then| format!("(head -c {size} /dev/zero; {then}) | tail -c {size} | wc -c");
    world.allows(&hold("4M", "true"));
    assert_eq!(world.run(&hold("128M", "sleep 20")).end, End::MemoryLimit(limit));
}

fn the_process_limit_stops_the_run_or_is_refused(world: &mut World) {
    world.plan.limits.pids = Some(8);
    if world.user == User::Root && probe().process_limit == Enforcement::Unavailable {
        return assert!(world.exec(&["true"]).unwrap_err().message.contains("--pids"));
    }
    world.allows("for i in 1 2 3 4 5 6 7; do sleep 20 & done");
    let end = world.run("for i in $(seq 32); do sleep 20 & done; wait").end;
    assert_eq!(end, End::ProcessLimit(8));
}

fn a_kernel_without_landlock_is_refused_with_the_cure(world: &mut World) {
    world.env.push(("SANDKEEP_LANDLOCK_ABI", "0".into()));
    let error = world.exec(&["touch", "ran"]).unwrap_err();
    assert!(error.hint.unwrap().contains("Linux 5.13"));
    assert!(!world.path("work/ran").exists());
}

fn a_host_without_user_namespaces_is_refused_with_the_cure(world: &mut World) {
    if world.switches_user() {
        return;
    }
    // The limit is that of a namespace made for this test.
    for (limit, runs) in [(0, false), (8, true)] {
        let supervisor = world.supervisor(&["touch", "ran"]);
        let script = format!("echo {limit} > /proc/sys/user/max_user_namespaces && exec \"$0\"");
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "sh", "-c", &script]).arg(supervisor.get_program());
        command.env(SUPERVISE, &*world.path("control")).status().unwrap();
        assert_eq!(world.path("work/ran").exists(), runs);
        if !runs {
            assert!(world.outcome().unwrap_err().hint.unwrap().contains("max_user_namespaces="));
        }
    }
}

fn a_plan_with_no_command_or_no_room_is_refused(world: &mut World) {
    assert_eq!(world.exec(&[]).unwrap_err().message, "there is no command to run");
    world.plan.limits.memory = Some(0);
    assert!(world.exec(&["true"]).unwrap_err().message.contains("a limit of 0"));
}

fn a_process_with_threads_cannot_start_a_sandbox(_: &mut World) {
    let error = std::thread::spawn(|| Launcher::fork().err()).join().unwrap().unwrap();
    assert!(error.message.contains("threads running"), "{error}");
}

fn a_command_that_ignores_its_timeout_is_killed(world: &mut World) {
    // On a busy machine the limit can pass before the trap is set.
    let mut limit = Duration::from_millis(300);
    while !world.path("work/armed").exists() {
        world.plan.limits.timeout = Some(limit);
        let ran = world.run("trap '' TERM; touch armed; sleep 20; touch survived");
        assert_eq!(ran.end, End::TimedOut(limit));
        limit *= 2;
    }
    assert!(!world.path("work/survived").exists());
}
