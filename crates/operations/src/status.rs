//! What is enforced in a sandbox, what its snapshots cover, and what they do not.

use sandkeep_confine::{Support, why_no_broker};
use sandkeep_devcontainer::{Definition, MountSource, Origin, Privileges};
use sandkeep_policy::{Effect, Policy, Role, Section};
use sandkeep_protocol::container::{ContainerState, Describe};
use sandkeep_protocol::runtime::{self, Condition, Sandbox};
use sandkeep_protocol::snapshot::LeftOut;
use sandkeep_protocol::{GuardKind, Holds};
use sandkeep_supervisor::{Sources, Uncovered, describe, find_program, roots_of};
use sandkeep_types::{Digest, HostPath, RelPath, Result, RunId, printable, some_of};
use serde::{Deserialize, Serialize};

use crate::Session;

#[derive(Serialize, Deserialize)]
pub struct SandboxStatus {
    #[serde(flatten)]
    pub sandbox: Sandbox,
    pub confinement: Support,
    pub weaknesses: Vec<String>,
    pub container: Option<ContainerSummary>,
    policy_digest: Digest,
    /// In words, with the project's file and the ceiling.
    pub layers: Vec<String>,
    pub has_network: bool,
    pub toolchains: Vec<HostPath>,
    pub protected: Vec<RelPath>,
    pub covered: Covered,
    watched: bool,
    pub excluded: Vec<LeftOut>,
    pub not_covered: Vec<Uncovered>,
    pub stored_bytes: u64,
    pub store_cap_bytes: u64,
    /// What the store's disk has room for.
    pub store_room_bytes: u64,
    pub roots: Vec<HostPath>,
    pub live_runs: Vec<RunId>,
    pub set_aside: Vec<RelPath>,
    pub mounts: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Covered {
    pub entries: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ContainerSummary {
    engine: String,
    pub origin: Origin,
    pub image: String,
    pub user: Option<String>,
    pub workspace_at: HostPath,
    pub volumes: Vec<VolumePlace>,
    pub not_covered: Vec<String>,
    privileges: Privileges,
}

#[derive(Serialize, Deserialize)]
pub struct VolumePlace {
    pub name: String,
    pub at: HostPath,
}

impl From<ContainerState> for ContainerSummary {
    fn from(ContainerState { creation, contents }: ContainerState) -> Self {
        let definition = creation.definition;
        Self {
            volumes: definition
                .volumes()
                .map(|(name, at)| VolumePlace { name: name.clone(), at: at.clone() })
                .collect(),
            not_covered: not_covered(&definition),
            engine: creation.engine,
            origin: definition.origin,
            image: contents.image,
            user: definition.user,
            workspace_at: definition.workspace_at,
            privileges: definition.privileges,
        }
    }
}

pub(crate) async fn of(
    Session { client, .. }: Session<'_>,
    sandbox: Sandbox,
) -> Result<SandboxStatus> {
    let sources = Sources::of(client, &sandbox).await?;
    let (policy, view) = (sources.compile()?, describe(client, &sandbox).await?);
    let request = runtime::InspectSandbox {
        sandbox: sandbox.id,
        protected: [&*policy.filesystem().protect, &view.user_settings.paths].concat(),
        hooks_paths: view.user_settings.hooks_paths,
        roots: view.roots,
    };
    let (condition, confinement) = (client.call(request).await?, sandkeep_confine::probe());
    let container = client.call(Describe { sandbox: sandbox.id }).await?;
    let (own, has_broker) = match &container {
        Some(state) => (container_weaknesses(&state.creation.definition), false),
        None => (confinement.weaknesses.clone(), why_no_broker().is_none()),
    };
    let weaknesses = [own, weaknesses(&condition, &policy, has_broker)].concat();
    let Condition { scanned, inspected, guards, live_runs, set_aside, .. } = condition;
    let protected = guards.into_iter().filter(|guard| guard.kind != GuardKind::Writable);
    let protected = Vec::from_iter(protected.filter(|_| sandbox.owner.is_none())).into_iter();
    Ok(SandboxStatus {
        sandbox,
        confinement,
        weaknesses,
        container: container.map(Into::into),
        policy_digest: condition.policy.digest,
        layers: layers(&sources),
        has_network: policy.has_network(),
        toolchains: view.toolchains,
        protected: protected.map(|guard| guard.path).collect(),
        covered: Covered { entries: scanned.entries, bytes: scanned.bytes },
        watched: scanned.watched,
        excluded: inspected.left_out,
        not_covered: view.uncovered,
        stored_bytes: inspected.usage.stored_bytes,
        store_cap_bytes: inspected.usage.cap_bytes,
        store_room_bytes: inspected.usage.room_bytes,
        roots: scanned.roots,
        live_runs,
        set_aside,
        mounts: view.plan.mounts.iter().map(ToString::to_string).collect(),
    })
}

/// What every run may write beside the workspace.
pub(crate) async fn roots(session: Session<'_>, sandbox: Sandbox) -> Result<Vec<HostPath>> {
    Ok(roots_of(session.client, &sandbox).await)
}

fn layers(sources: &Sources) -> Vec<String> {
    let own = sources.revision.layers.iter().map(|one| one.name.to_string());
    let project = sources.project.iter().map(|file| match file.trusted {
        true => "sandkeep.yaml".to_owned(),
        false => "sandkeep.yaml (not trusted: only its denies)".to_owned(),
    });
    own.chain(project)
        .chain(sources.ceiling.iter().map(|one| format!("{} (ceiling)", one.name)))
        .collect()
}

fn weaknesses(condition: &Condition, policy: &Policy, has_broker: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if !has_broker {
        lines.push(
            "a protected path that does not exist yet is set aside only when the run ends".into(),
        );
    }
    let rules = policy.summary().rules;
    let has = |section, effect| {
        rules
            .iter()
            .any(|one| (one.section, one.effect) == (section, effect) && one.role != Role::Base)
    };
    if has(Section::Read, Effect::Deny) || has(Section::Write, Effect::Deny) {
        lines.push(
            "a path that a run creates under a deny is set aside only when the run ends".into(),
        );
    }
    if has(Section::Read, Effect::Deny) {
        lines.push("a denied file that was ever committed can still be read through git".into());
    }
    if !policy.binaries().is_empty() {
        lines.push(
            "`binaries` tells programs apart, but a run can make an allowed one do its work".into(),
        );
    }
    let agents = sandkeep_supervisor::known_agents().unwrap_or_default().iter();
    let installed =
        agents.filter(|agent| find_program(agent.program().as_ref(), "/".as_ref()).is_some());
    lines.extend(
        installed.filter_map(|agent| agent.weakness.as_ref().map(sandkeep_types::printable)),
    );
    if !has_broker && condition.scanned.tree.holds.has(Holds::HARD_LINKS) {
        lines.push(
            "some files here have other names; a write reaches those too, even outside".into(),
        );
    }
    if !condition.scanned.watched {
        lines.push(
            "this workspace cannot be watched, so each checkpoint looks at every file".into(),
        );
    }
    lines
}

fn container_weaknesses(definition: &Definition) -> Vec<String> {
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

fn not_covered(definition: &Definition) -> Vec<String> {
    let written = definition.mounts.iter().filter(|mount| !mount.read_only);
    let lines = written.filter_map(|mount| {
        let what = match &mount.source {
            MountSource::ForeignVolume(name) => {
                format!("the volume {name}, which Sandkeep did not make")
            }
            MountSource::Host(path) => format!("the host's {path}"),
            MountSource::Tmpfs => "a tmpfs".to_owned(),
            MountSource::Volume(_) | MountSource::Workspace(_) => return None,
        };
        Some(format!("{} ({what})", mount.target))
    });
    lines.collect()
}
