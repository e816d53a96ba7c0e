//! Plans: their events, and the requests to runtime that move one along.
//!
//! A plan's *driver* runs its steps, so that they have the caller's toolchains and secrets. Runtime
//! holds its state, and rolls it back if either of the two dies while it is under way. Its events
//! are kept under its own id, in the place of a sandbox's.

use std::collections::BTreeMap;

use sandkeep_execution::ProcessId;
use sandkeep_plan::{ResourceName, Strategy};
use sandkeep_types::{Error, HostPath, SandboxId, SandboxName, Timestamp, Version};
use serde::{Deserialize, Serialize};

use crate::runtime::{NewWorkspace, Sandbox};
use crate::{calls, messages};

pub type PlanId = SandboxId;
/// A snapshot for each boundary, in their order.
pub type Checkpoints = Vec<Version>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Executing,
    /// Its changes are staged.
    Executed,
    Applying,
    Applied,
    /// An applied plan is being undone.
    RollingBack,
    RolledBack,
}

messages! {
    Boundary {
        resource: ResourceName,
        strategy: Strategy,
        real: Sandbox,
        /// Where Execute and Verify work.
        stage: Sandbox,
        /// Where that is the real one, its checkpoint from before the plan.
        before: Option<Version>,
    }

    PlanStarted {
        /// The text of its file.
        content: String,
        /// Where each resource was found.
        paths: BTreeMap<ResourceName, HostPath>,
        boundaries: Vec<Boundary>,
        driver: ProcessId,
    }

    PlanMoved {
        state: State,
        driver: Option<ProcessId>,
        /// Of the real resources: before Apply for `applying`, and after it for `applied`.
        checkpoints: Checkpoints,
        /// With `executed`, the step that the stages went back to.
        back_to: Option<String>,
        /// Why it was rolled back, if nobody asked for that.
        error: Option<Error>,
    }

    PlanStepStarted { step: String, process: ProcessId }

    PlanStepFinished {
        step: String,
        exit_code: u8,
        /// Of the stages. Empty for a step of Apply.
        checkpoints: Checkpoints,
    }

    PlanStatus {
        id: PlanId,
        name: SandboxName,
        started_at: Timestamp,
        state: State,
        started: PlanStarted,
        /// Those that have ended, less any that it went back over.
        steps: Vec<PlanStepFinished>,
        error: Option<Error>,
    }

    /// Stages each boundary.
    BeginPlan {
        content: String,
        paths: BTreeMap<ResourceName, HostPath>,
        boundaries: Vec<(ResourceName, Strategy, NewWorkspace)>,
        /// The sandbox of each boundary that is a container. It is worked on in place.
        #[serde(default)]
        containers: BTreeMap<ResourceName, SandboxId>,
        driver: ProcessId,
    }

    /// By the start of its id, or the newest of this name.
    FindPlan { name: String }

    /// Refused unless the plan is under way, in which case the driver must end the process.
    BeginStep { plan: PlanId, started: PlanStepStarted }

    EndStep { plan: PlanId, step: String, exit_code: u8 }

    /// From `executing` to `executed`, or from `applying` to `applied`.
    EndPhase { plan: PlanId, phase: State }

    /// Back from `executed` to `executing`, to verify again.
    ResumePlan { plan: PlanId, driver: ProcessId }

    /// Takes a checkpoint of each real resource, and merges the stages into them.
    BeginApply { plan: PlanId, driver: ProcessId }

    RollBackPlan {
        plan: PlanId,
        /// Only take the stages back to where this step left them.
        to: Option<String>,
        /// What went wrong, if the driver is giving up.
        error: Option<Error>,
    }
}

calls! { Runtime:
    BeginPlan = "begin_plan" -> PlanStatus;
    FindPlan = "find_plan" -> PlanStatus;
    BeginStep = "begin_step" -> ();
    EndStep = "end_step" -> ();
    EndPhase = "end_phase" -> PlanStatus;
    ResumePlan = "resume_plan" -> ();
    BeginApply = "begin_apply" -> ();
    RollBackPlan = "roll_back_plan" -> PlanStatus;
}

impl Boundary {
    pub fn is_fork(&self) -> bool {
        self.stage.id != self.real.id
    }
}

impl PlanMoved {
    pub fn to(state: State) -> Self {
        Self { state, driver: None, checkpoints: Vec::new(), back_to: None, error: None }
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
