//! Payloads that the real CLIs sent, where a collection of them lies beside the checkout.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::path::Path;

use sandkeep_agents::{Agent, CallEffect, HookEvent, Surroundings};

#[test]
fn every_real_payload_is_read() {
    let collection = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/hooks");
    let surroundings = Surroundings {
        cwd: "/".as_ref(),
        home: None,
        resolve: &Path::to_path_buf,
        exists: &|_| false,
    };
    for agent in Agent::all_built_in().unwrap() {
        for entry in fs::read_dir(collection.join(agent.name.as_str())).into_iter().flatten() {
            let path = entry.unwrap().path();
            let event = agent.read_hook(&fs::read(&path).unwrap(), &surroundings);
            let Ok(HookEvent::Before(call)) = event else { panic!("{path:?}: {event:?}") };
            assert!(path.file_name().unwrap().to_string_lossy().starts_with(&call.tool));
            let names_something =
                !call.targets.is_empty() || !call.urls.is_empty() || call.script.is_some();
            let names_nothing = call.tool.to_lowercase().contains("search")
                || call.tool == "EnterWorktree"
                || call.effect == CallEffect::Delegated;
            assert!(names_something || names_nothing, "{path:?}: {call:?}");
        }
    }
}
