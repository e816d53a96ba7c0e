//! Several nodes on NATS.

mod access;
mod auditing;
mod deploy;
mod evidence;
mod failures;
mod metrics;
mod nodes;
mod remote;
mod s3;
mod upgrade;

pub use failures::Up;
use sandkeep_tests::{Case, Process, World};

pub fn cases() -> Vec<Case> {
    [
        nodes::CASES,
        remote::CASES,
        access::CASES,
        auditing::CASES,
        failures::CASES,
        deploy::CASES,
        evidence::CASES,
        metrics::CASES,
        s3::CASES,
        upgrade::cases(),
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
