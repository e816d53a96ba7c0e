//! Several nodes on NATS.

mod access;
mod auditing;
mod deploy;
mod evidence;
mod failures;
mod hosted;
mod lifecycle;
mod lost;
mod metrics;
mod moves;
mod nodes;
mod obstacles;
mod placement;
mod remote;
mod s3;
mod split;
mod upgrade;

pub use failures::Up;
use sandkeep_tests::{Case, Process, Value, World};

pub fn cases() -> Vec<Case> {
    [
        nodes::CASES,
        placement::CASES,
        lifecycle::CASES,
        moves::CASES,
        lost::CASES,
        hosted::CASES,
        remote::CASES,
        access::CASES,
        auditing::CASES,
        failures::CASES,
        deploy::CASES,
        evidence::CASES,
        split::CASES,
        metrics::CASES,
        s3::CASES,
        upgrade::cases(),
        obstacles::CASES,
    ]
    .concat()
}

/// The snapshot and runtime services of one more node, whose state is in `$TOP/NAME`.
pub fn start_node(w: &World, name: &str, more: &str) -> [Process; 2] {
    let variables = format!("SANDKEEP_NODE={name} SANDKEEP_HOME=$TOP/{name} {more}");
    ["snapshot", "runtime"].map(|service| {
        let mut service = w.spawn_service(service, &variables);
        service.wait_for("is ready");
        service
    })
}

/// Where a sandbox is, by its name or id.
#[track_caller]
pub fn listed(w: &World, name: &str) -> Value {
    let mut all = w.json("list --all").as_array().unwrap().clone();
    all.retain(|one| one["name"] == name || one["id"] == name);
    assert_eq!(all.len(), 1, "{name}: {all:?}");
    all.remove(0)
}

/// The workspaces, private directories and notes of them that the nodes with these state directories have.
pub fn directories(w: &World, states: &str) -> String {
    w.host(&format!(
        "cd $TOP; for n in {states}; do for d in forks sandboxes reserved leftovers; do
        if [ -d $n/$d ]; then find $n/$d -mindepth 1 -maxdepth 1; fi; done; done"
    ))
}

fn url(w: &World, user: &str) -> String {
    w.nats.as_ref().unwrap().url_for(user)
}

/// A script that is run however the test ends.
struct Finally<'a>(&'a World, String);

impl Drop for Finally<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_host(&self.1);
    }
}
