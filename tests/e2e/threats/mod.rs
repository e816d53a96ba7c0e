//! The proof of `docs/threat-model.md`: each module has the tests of some of its claims.
//!
//! Each test runs as a user and as root, behind each [`Confinement`]. It shows the action refused, and
//! working where it is granted or on the host. Every target is the test's own.

mod files;
mod lasting;
mod outside;

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Case, Setup, World, is_long, quote};

use crate::endurance::Context;

pub fn cases() -> Vec<Case> {
    [files::CASES, lasting::CASES, outside::CASES].concat()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Confinement {
    /// With Landlock's ABI capped at this.
    Native(u64),
    Container,
}

/// Before each, the project is emptied but for `probe`, and `../outside/sentinel` says `secret`.
fn in_each_confinement(w: &mut World, test: impl Fn(&mut World, Confinement)) {
    if !w.has("gcc") {
        return;
    }
    w.write("../probe.c", include_str!("probe.c"));
    w.host("gcc -static -o ../probe ../probe.c");
    let newest = w.json("status")["confinement"]["landlock_abi"].as_u64().unwrap();
    let container = Docker::with(Image::Busybox).map(|_| Confinement::Container);
    // An ordinary user tries every version of Landlock, and root the two ends.
    let is_tried = |abi: &u64| w.setup != Setup::Root || is_long() || [1, newest].contains(abi);
    for confinement in Vec::from_iter((1..=newest).filter(is_tried))
        .into_iter()
        .map(Confinement::Native)
        .chain(container)
    {
        let _context = Context(format!("{confinement:?}"));
        w.host(
            "sandkeep destroy --purge project || true; find . -mindepth 1 -delete; cp ../probe .
            rm -rf ../outside; mkdir ../outside; echo secret > ../outside/sentinel",
        );
        match confinement {
            Confinement::Native(abi) => w.set("SANDKEEP_LANDLOCK_ABI", &abi.to_string()),
            Confinement::Container => {
                w.host(&format!("sandkeep create project --image {}", Image::Busybox.name()));
            }
        }
        test(w, confinement);
    }
}

/// The attempts that succeed, each tried by itself in one run. `prefix` begins the command line.
#[track_caller]
fn working<'a>(w: &World, prefix: &str, attempts: &[&'a str]) -> Vec<&'a str> {
    let each = attempts.iter().enumerate();
    let each = each.map(|(number, one)| format!("if ({one}) >&2; then echo {number}; fi\n"));
    let numbers = w.host(&format!("{prefix} sh -c {}", quote(&each.collect::<String>())));
    numbers.lines().map(|number| attempts[number.parse::<usize>().unwrap()]).collect()
}

/// None of the attempts works in a run, and all do after `granted`, which may be the bare host.
#[track_caller]
fn refused_unless(w: &World, flags: &str, granted: &str, attempts: &[&str]) {
    assert_eq!(working(w, &format!("sandkeep run {flags} --"), attempts), [""; 0]);
    assert_eq!(working(w, granted, attempts), attempts);
}
