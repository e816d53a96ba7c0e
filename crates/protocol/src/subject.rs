//! Every subject, built here and nowhere else.

use sandkeep_types::{NodeName, Partition, SandboxId, SandboxName, UserName};

use crate::Service;
use crate::event::{About, EventData, NameClaimed};
use crate::node::NodeStarted;

/// The JetStream stream that holds the events.
pub const STREAM: &str = "SANDKEEP_EVENTS";
/// The JetStream object store that holds snapshots which are pushed, or on their way to a node.
pub const BUCKET: &str = "SANDKEEP_OBJECTS";
/// The subjects of the log's first partition start with this, and those of partition `N` with
/// [`PARTITIONS`] and `N`.
const EVENTS: &str = "sandkeep.v1.evt";
pub const PARTITIONS: &str = "sandkeep.v1.part";
pub const ALL_NODES: &str = "sandkeep.v1.evt.nodes.*";
pub const ALL_EVENTS: &str = "sandkeep.v1.evt.>";
pub const ALL_APPROVAL_EVENTS: &str = "sandkeep.v1.evt.*.approval.*";
pub const ALL_SNAPSHOT_EVENTS: &str = "sandkeep.v1.evt.*.snapshot.*";

/// Where `service` takes `operation`, or with `*` all of them. Policy and guard belong to no node.
pub fn rpc(service: Service, node: &NodeName, operation: &str) -> String {
    rpc_at(service, &token(node.as_str()), operation)
}

pub(crate) fn rpc_at(service: Service, node: &str, operation: &str) -> String {
    match service.is_per_node() {
        true => format!("sandkeep.v1.rpc.{service}.{node}.{operation}"),
        false => format!("sandkeep.v1.rpc.{service}.{operation}"),
    }
}

/// Where an event is written.
pub fn of_event(kind: &str, about: &About, node: &NodeName, caller: Option<&UserName>) -> String {
    match kind {
        NameClaimed::TYPE | NodeStarted::TYPE => {
            event_at(kind, "", &name_token(&about.name, caller), &token(node.as_str()))
        }
        _ => event(about.id, kind),
    }
}

/// The subject or filter in `partition` that is like one in the first.
pub fn within(partition: impl ToString, first: &str) -> String {
    match (partition.to_string().as_str(), first.strip_prefix(EVENTS)) {
        ("0", _) | (_, None) => first.to_owned(),
        (partition, Some(rest)) => format!("{PARTITIONS}.{partition}{rest}"),
    }
}

/// The one partition that a filter is for. `None` if it names no sandbox, and so is for all.
pub fn partition_of(filter: &str) -> Option<Partition> {
    match filter.strip_prefix(PARTITIONS) {
        Some(rest) => Some(Partition(rest.split('.').nth(1)?.parse().unwrap_or_default())),
        None => {
            filter.split('.').nth(3).filter(|it| !["*", ">"].contains(it)).map(|_| Partition::FIRST)
        }
    }
}

pub(crate) fn event_at(kind: &str, id: &str, name: &str, node: &str) -> String {
    match kind {
        NameClaimed::TYPE => format!("sandkeep.v1.evt.names.{name}"),
        NodeStarted::TYPE => format!("sandkeep.v1.evt.nodes.{node}"),
        _ => format!("sandkeep.v1.evt.{id}.{kind}"),
    }
}

/// Where the events of one type go, or with `>` all of the sandbox's.
pub fn event(sandbox: SandboxId, kind: &str) -> String {
    within(Partition::of_sandbox(sandbox), &event_at(kind, &sandbox.to_string(), "", ""))
}

/// Those of one type, or with `FAMILY.*` of several, of every sandbox. It is written for the first partition.
pub fn everyones(kind: &str) -> String {
    event_at(kind, "*", "*", "*")
}

/// Where a name is claimed. Each owner has their own.
pub fn name(name: &SandboxName, owner: Option<&UserName>) -> String {
    event_at(NameClaimed::TYPE, "", &name_token(name, owner), "")
}

/// No [`token`] has `_a` in it, other than after an escaped `_`.
fn name_token(name: &SandboxName, owner: Option<&UserName>) -> String {
    let name = token(name.as_str());
    owner.map_or(name.clone(), |owner| format!("{}_a{name}", token(owner.as_str())))
}

/// A dot would end the token.
fn token(name: &str) -> String {
    name.replace('_', "__").replace('.', "_d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandboxs_events_are_in_its_partition_and_its_name_in_the_first() {
        let id: SandboxId = "000000000000005a9dc37e03".parse().unwrap();
        let (about, node) = (About { id, name: "a".parse().unwrap() }, "n".parse().unwrap());
        let started = of_event("run.started", &about, &node, None);
        assert_eq!(started, format!("sandkeep.v1.part.3.{id}.run.started"));
        let claimed = of_event(NameClaimed::TYPE, &about, &node, None);
        let found = [&started, &claimed, ALL_EVENTS, &everyones("run.*")].map(partition_of);
        assert_eq!(found, [Some(Partition(3)), Some(Partition::FIRST), None, None]);
    }

    #[test]
    fn different_names_get_different_single_tokens() {
        let subjects = ["a.b", "a_db", "a_.b"].map(|text| name(&text.parse().unwrap(), None));
        assert_eq!(subjects.each_ref().map(|s| &s[22..]), ["a_db", "a__db", "a___db"]);
    }
}
