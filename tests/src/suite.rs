//! Turning each test into one trial for each of its setups.

use std::env;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use libtest_mimic::{Arguments, Trial};
use rustix::process::geteuid;
use sandkeep_testkit::Docker;

use crate::binaries::Binaries;
use crate::{World, is_long};

/// The modules whose subject lies within one service or one run. To keep the suite short, they are run
/// on NATS only with `--ignored`, and by the long runs.
const SAME_ON_EITHER_BUS: [&str; 18] = [
    "bad_input::",
    "calls::",
    "confinement::",
    "coverage::",
    "day::",
    "endurance::damage::",
    "endurance::faults::",
    "endurance::model::",
    "git::",
    "habits::",
    "held::",
    "history::",
    "protected::",
    "review::",
    "tricks::",
    "turns::",
    "undo::",
    "writers::",
];

/// It has no short form, and is run only with `--ignored` and by the long runs.
const ONLY_WHEN_ASKED: &str = "endurance::cluster::";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// An ordinary user, with the daemon that starts by itself.
    Embedded,
    /// An ordinary user, with each service as a process on a real NATS server.
    Nats,
    /// Root, with the daemon. Left out unless the suite itself is root.
    Root,
}

/// What may follow a test's name in [`cases!`](crate::cases).
pub mod setups {
    use super::Setup::{self, Embedded, Nats, Root};

    pub const BOTH_BUSES: &[Setup] = &[Embedded, Nats];
    pub const AS_ROOT_TOO: &[Setup] = &[Embedded, Nats, Root];
    pub const EMBEDDED_ONLY: &[Setup] = &[Embedded];
    pub const AS_USER_AND_ROOT: &[Setup] = &[Embedded, Root];
    pub const ROOT_ONLY: &[Setup] = &[Root];
    pub const NATS_ONLY: &[Setup] = &[Nats];
}

#[derive(Clone, Copy)]
pub struct Case {
    pub path: &'static str,
    pub setups: &'static [Setup],
    pub test: fn(&mut World),
}

/// Lists a module's tests as `CASES`. Each runs on both buses, unless `: SETUPS` follows it.
#[macro_export]
macro_rules! cases {
    ($($test:ident $(: $setups:ident)?),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$($crate::Case {
            path: concat!(module_path!(), "::", stringify!($test)),
            setups: [$($crate::setups::$setups,)? $crate::setups::BOTH_BUSES][0],
            test: $test,
        }),*];
    };
}

/// testcontainers takes its engine from this process's environment, or else uses the machine's.
/// Setting a variable is unsafe, so the suite starts again with it.
fn keep_to_the_given_engine() {
    let Some(docker) = Docker::given() else { return };
    if env::var("DOCKER_HOST").as_deref() != Ok(docker.host()) {
        let mut again = Command::new(env::current_exe().unwrap());
        let error = again.args(env::args_os().skip(1)).env("DOCKER_HOST", docker.host()).exec();
        panic!("cannot start the suite again: {error}");
    }
}

/// Runs the cases, and the `plain` tests, which need no world. Each case's time goes to
/// `e2e-seconds.tsv`, beside the test program.
pub fn main(cases: &[&[Case]], plain: &[(&str, fn())]) -> std::process::ExitCode {
    keep_to_the_given_engine();
    let mut arguments = Arguments::from_args();
    // A test waits for other processes more than it computes.
    arguments.test_threads.get_or_insert(2 * std::thread::available_parallelism().unwrap().get());
    let binaries = Binaries::new();
    let times = Arc::new(
        File::create(env::current_exe().unwrap().with_file_name("e2e-seconds.tsv")).unwrap(),
    );
    let mut trials = Vec::new();
    for case in cases.concat() {
        for &setup in case.setups.iter().filter(|one| **one != Setup::Root || geteuid().is_root()) {
            let name = case.path.split_once("::").map_or(case.path, |(_, name)| name);
            let (directory, times) = (binaries.directory().to_owned(), Arc::clone(&times));
            let is_spared = setup == Setup::Nats
                && case.setups.len() > 1
                && !is_long()
                && SAME_ON_EITHER_BUS.iter().any(|module| name.starts_with(module));
            let trial = Trial::test(format!("{setup:?}::{name}").to_lowercase(), move || {
                let began = Instant::now();
                World::new(setup, &directory).iter_mut().for_each(case.test);
                let line = format!("{:.1}\t{setup:?}\t{name}\n", began.elapsed().as_secs_f32());
                Ok((&*times).write_all(line.as_bytes())?)
            });
            let is_too_long = !is_long() && name.starts_with(ONLY_WHEN_ASKED);
            trials.push(trial.with_ignored_flag(is_spared || is_too_long));
        }
    }
    if !arguments.list && trials.iter().any(|trial| !arguments.is_filtered_out(trial)) {
        binaries.install();
    }
    trials.extend(plain.iter().map(|&(name, test)| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    }));
    libtest_mimic::run(&arguments, trials).exit_code()
}
