//! What `status` and `snapshot show` say of a container.

use sandkeep_client::protocol::container::ContainerState;
use sandkeep_devcontainer::{Definition, Origin, Privileges, Source};
use sandkeep_types::{printable, some_of};
use serde_json::{Value, json};

pub fn item(ContainerState { creation, contents }: &ContainerState) -> Value {
    let definition = &creation.definition;
    let volumes = definition.volumes().map(|(name, at)| json!({ "name": name, "at": at }));
    json!({
        "engine": creation.engine,
        "origin": definition.origin,
        "image": contents.image,
        "user": definition.user,
        "workspace_at": definition.workspace_at,
        "volumes": volumes.collect::<Vec<_>>(),
        "not_covered": not_covered(definition),
        "privileges": definition.privileges,
    })
}

pub fn enforced(definition: &Definition) -> String {
    let origin = match &definition.origin {
        Origin::Image(name) => printable(name),
        Origin::Devcontainer(file) => file.to_string(),
    };
    let user = printable(definition.user.as_deref().unwrap_or("root"));
    format!("container   of {origin}, as {user}, with the workspace at {}", definition.workspace_at)
}

pub fn weaknesses(definition: &Definition) -> Vec<String> {
    let mut lines = [
        "filesystem rules are about the host's paths; the container's own files are all the run's",
        "runs that are live together share the container, and so each other's grants and hosts",
        "beneath a granted path, root in the container is past every file's mode, and can use every socket",
        "until the next checkpoint, what root writes in the workspace is root's, and can be setuid",
        "root in the container can move an agent's settings, and so its hooks, out of the way",
    ]
    .map(String::from)
    .to_vec();
    let Privileges { privileged, capabilities, security_options, network, ipc, devices, .. } =
        &definition.privileges;
    if *privileged {
        lines.push("the container is privileged, so root in it is root on this machine".into());
    }
    if let Some(name) = network.as_deref().filter(|name| *name != "none") {
        let name = printable(name);
        lines.push(format!(
            "the container is on the network `{name}`, past the proxy and its rules"
        ));
    }
    let more = capabilities.iter().chain(security_options).chain(devices).map(printable);
    let more: Vec<_> =
        more.chain(ipc.iter().map(|mode| printable(format!("ipc={mode}")))).collect();
    if !more.is_empty() {
        lines.push(format!("the container was trusted with {}", some_of(&more)));
    }
    lines
}

pub fn covered(definition: &Definition) -> Vec<String> {
    let volumes = definition.volumes().map(|(name, at)| format!("the volume {name} at {at}"));
    ["the root filesystem".to_owned()].into_iter().chain(volumes).collect()
}

pub fn not_covered(definition: &Definition) -> Vec<String> {
    let written = definition.mounts.iter().filter(|mount| !mount.read_only);
    let lines = written.filter_map(|mount| {
        let what = match &mount.source {
            Source::ForeignVolume(name) => {
                format!("the volume {name}, which Sandkeep did not make")
            }
            Source::Host(path) => format!("the host's {path}"),
            Source::Tmpfs => "a tmpfs".to_owned(),
            Source::Volume(_) | Source::Workspace(_) => return None,
        };
        Some(format!("{} ({what})", mount.target))
    });
    lines.collect()
}
