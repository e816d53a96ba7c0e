//! The operations that read a node's own files or use its Docker engine.
//!
//! Each function here does its work in this process if that is on the session's node. Otherwise it
//! sends its arguments to a worker on that node, and returns the worker's result.

use std::path::PathBuf;

use sandkeep_policy::{Destination, Layer};
use sandkeep_protocol::encode;
use sandkeep_protocol::plan::PlanStatus;
use sandkeep_protocol::runtime::{NewWorkspace, Restored, Sandbox};
use sandkeep_protocol::settings::Settings;
use sandkeep_types::{AgentName, HostPath, Result, SandboxName};
use serde::{Deserialize, Serialize};

use crate::bounds::{self, Bounds};
use crate::container::{self, ContainerSource};
use crate::remote::{self, Relay};
use crate::worker::Work;
use crate::{Session, agents, hosted, plan, policy, presets, rewind, status, trust};

macro_rules! on_node {
    ($($(#[$doc:meta])* $visibility:vis $name:ident($($argument:ident: $type:ty),*) -> $reply:ty = $here:path, $relay:ident;)*) => {
        #[derive(Serialize, Deserialize)]
        #[expect(non_camel_case_types, reason = "each is named after its function")]
        pub(crate) enum Task { $($name { $($argument: $type),* }),* }

        impl Task {
            /// Returns the encoded result.
            pub async fn perform(self, session: Session<'_>) -> Result<Vec<u8>> {
                match self {
                    $(Self::$name { $($argument),* } => encode(&Box::pin($here(session, $($argument),*)).await?)),*
                }
            }
        }

        $($(#[$doc])*
        $visibility async fn $name(session: Session<'_>, $($argument: $type),*) -> Result<$reply> {
            if !session.client.is_remote() {
                return $here(session, $($argument),*).await;
            }
            remote::perform(session, Work::Task(Task::$name { $($argument),* }), Relay::$relay()).await
        })*
    };
}

on_node! {
    /// What is enforced, what snapshots cover, and what they do not.
    pub status(sandbox: Sandbox) -> status::SandboxStatus = status::of, quiet;
    pub policy_in_force(sandbox: Sandbox) -> policy::InForce = policy::in_force, quiet;
    /// Asks the policy, without trying anything.
    pub check_policy(sandbox: Sandbox, access: policy::Probe) -> policy::Checked = policy::check, quiet;
    /// What the workspace's own files ask for.
    pub review_trust(target: trust::TrustTarget) -> Vec<trust::TrustRequest> = trust::review, quiet;
    /// Adds to the workspace's `sandkeep.yaml`, and trusts that.
    pub grant_to_project(sandbox: Sandbox, grants: sandkeep_policy_formats::ProjectGrants) -> Vec<sandkeep_protocol::runtime::Enforced> = crate::project::grant, quiet;
    pub revoke_trust(target: trust::TrustTarget) -> trust::Revoked = trust::revoke, quiet;
    /// Takes a snapshot, then resets the sandbox's package caches or makes its container anew.
    pub rebuild(sandbox: Sandbox) -> Restored = container::rebuild, interruptible;

    pub(crate) agents(sandbox: Option<Sandbox>, only: Option<AgentName>) -> Vec<agents::AgentReport> = agents::list_here, quiet;
    pub(crate) mcp_layers(sandbox: Option<Sandbox>, name: String, hosts: Vec<Destination>) -> Vec<Layer> = agents::mcp_layers_here, quiet;
    pub(crate) rewind(request: rewind::RewindRequest, dry_run: bool) -> rewind::Rewound = rewind::rewind_here, interruptible;
    pub(crate) roots(sandbox: Sandbox) -> Vec<HostPath> = status::roots, quiet;
    pub(crate) bounds(sandbox: Sandbox) -> Bounds = bounds::of, quiet;
    pub(crate) read_preset(path: PathBuf) -> Layer = presets::read_here, quiet;
    pub(crate) project_needs(workspace: HostPath, sandbox: Option<Sandbox>) -> crate::project::Needs = crate::project::needs, quiet;
    pub(crate) create_container(name: SandboxName, workspace: NewWorkspace, wanted: ContainerSource, settings: Settings) -> Sandbox =
        container::create, interruptible;
    pub(crate) start_envd(sandbox: Sandbox) -> () = hosted::start_envd, quiet;
    pub(crate) save_variables(sandbox: Sandbox, variables: hosted::Variables) -> () = hosted::save_variables, quiet;
    pub(crate) locate_plan(file: PathBuf, content: Option<String>, base: Option<plan::Base>) -> plan::Located = plan::locate, quiet;
    pub(crate) drive_plan(goal: plan::Goal, caller: crate::caller::Caller) -> PlanStatus = plan::drive, interruptible;
}
