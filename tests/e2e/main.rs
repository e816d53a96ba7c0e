//! The real binaries, used as a user would. `sandkeep_tests` says how to write a test.

#![allow(clippy::expect_used, clippy::unwrap_used, reason = "a test fails by panicking")]

mod agents;
mod bad_input;
mod calls;
mod cluster;
mod confinement;
mod containers;
mod crashes;
mod edges;
mod everyday;
mod forks;
mod git;
mod history;
mod network;
mod plans;
mod policy;
mod projects;
mod protected;
mod random;
mod rules;
mod sandboxes;
mod snapshots;
mod stored;
mod terminal;
mod tricks;
mod undo;
mod web;

fn main() -> std::process::ExitCode {
    let cases = [
        everyday::CASES,
        &agents::cases(),
        bad_input::CASES,
        calls::CASES,
        &cluster::cases(),
        confinement::CASES,
        &containers::cases(),
        crashes::CASES,
        edges::CASES,
        forks::CASES,
        git::CASES,
        history::CASES,
        network::CASES,
        plans::CASES,
        policy::CASES,
        protected::CASES,
        random::CASES,
        sandboxes::CASES,
        snapshots::CASES,
        stored::CASES,
        terminal::CASES,
        tricks::CASES,
        undo::CASES,
    ];
    sandkeep_tests::main(&cases, rules::TESTS)
}
