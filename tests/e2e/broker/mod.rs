//! The write broker: programs must not notice it, and must not get past it.

mod hard_links;
mod races;
mod transparency;

use sandkeep_tests::{Case, World};

pub fn cases() -> Vec<Case> {
    [hard_links::CASES, races::CASES, transparency::CASES].concat()
}

/// Puts the test programs in `$TOP/tools`, which [`TOOLS`] shows to a run.
fn install_tools(w: &World) -> bool {
    w.host("mkdir $TOP/tools");
    w.write("../../tools/probes.py", include_str!("../../fixtures/broker/probes.py"));
    w.write("../../tools/random_calls.py", include_str!("../../fixtures/broker/random_calls.py"));
    w.write("../../tools/threads.go", include_str!("../../fixtures/broker/threads.go"));
    w.has("python3")
}

const TOOLS: &str = "--read $TOP/tools --env TOP";
