//! Every subject, built here and nowhere else.

use sandkeep_types::{NodeName, SandboxId, SandboxName};

use crate::Service;

/// The JetStream stream that holds the events.
pub const STREAM: &str = "SANDKEEP_EVENTS";
pub const ALL_EVENTS: &str = "sandkeep.v1.evt.>";
pub const ALL_APPROVAL_EVENTS: &str = "sandkeep.v1.evt.*.approval.*";
pub const ALL_SNAPSHOT_EVENTS: &str = "sandkeep.v1.evt.*.snapshot.*";

/// Where `service` takes `operation`, or with `*` all of them. Policy and guard belong to no node.
pub fn rpc(service: Service, node: &NodeName, operation: &str) -> String {
    match service {
        Service::Policy | Service::Guard => format!("sandkeep.v1.rpc.{service}.{operation}"),
        Service::Snapshot | Service::Runtime | Service::Supervisor => {
            format!("sandkeep.v1.rpc.{service}.{}.{operation}", token(node.as_str()))
        }
    }
}

/// Where the events of one type go, or with `>` all of the sandbox's.
pub fn event(sandbox: SandboxId, kind: &str) -> String {
    format!("sandkeep.v1.evt.{sandbox}.{kind}")
}

/// Where a name is claimed.
pub fn name(name: &SandboxName) -> String {
    format!("sandkeep.v1.evt.names.{}", token(name.as_str()))
}

/// A dot would end the token.
fn token(name: &str) -> String {
    name.replace('_', "__").replace('.', "_d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn different_names_get_different_single_tokens() {
        let subjects = ["a.b", "a_db", "a_.b"].map(|text| name(&text.parse().unwrap()));
        assert_eq!(subjects.each_ref().map(|s| &s[22..]), ["a_db", "a__db", "a___db"]);
    }
}
