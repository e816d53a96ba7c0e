//! The real binaries, used as a user would. `sandkeep_tests` says how to write a test.

#![allow(clippy::expect_used, clippy::unwrap_used, reason = "a test fails by panicking")]

mod agents;
mod backup_gaps;
mod backups;
mod bad_input;
mod broker;
mod calls;
mod cluster;
mod confinement;
mod containers;
mod copy;
mod coverage;
mod crashes;
mod day;
mod detached;
mod doctor;
mod edges;
mod endurance;
mod everyday;
mod forks;
mod gateway;
mod git;
mod habits;
mod held;
mod history;
mod install;
mod limits;
mod mcp;
mod messages;
mod mishaps;
mod network;
mod plans;
mod policy;
mod projects;
mod protected;
mod review;
mod rules;
mod sandboxes;
mod saved;
mod scripts;
mod snapshots;
mod stored;
mod summaries;
mod terminal;
mod threats;
mod tricks;
mod turns;
mod ui;
mod undo;
mod users;
mod web;
mod writers;

fn main() -> std::process::ExitCode {
    let cases = [
        everyday::CASES,
        &agents::cases(),
        backups::CASES,
        bad_input::CASES,
        &broker::cases(),
        calls::CASES,
        &cluster::cases(),
        confinement::CASES,
        &containers::cases(),
        copy::CASES,
        &coverage::cases(),
        crashes::CASES,
        &day::cases(),
        detached::CASES,
        doctor::CASES,
        edges::CASES,
        &endurance::cases(),
        forks::CASES,
        gateway::CASES,
        git::CASES,
        &habits::cases(),
        history::CASES,
        install::CASES,
        limits::CASES,
        mcp::CASES,
        messages::CASES,
        network::CASES,
        plans::CASES,
        policy::CASES,
        protected::CASES,
        held::CASES,
        sandboxes::CASES,
        saved::CASES,
        scripts::CASES,
        snapshots::CASES,
        stored::CASES,
        terminal::CASES,
        &threats::cases(),
        tricks::CASES,
        review::CASES,
        turns::CASES,
        ui::CASES,
        undo::CASES,
        writers::CASES,
        users::CASES,
        backup_gaps::CASES,
        mishaps::CASES,
        summaries::CASES,
    ];
    sandkeep_tests::main(&cases, rules::TESTS)
}
