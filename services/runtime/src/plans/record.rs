//! The plans of a node, as their events tell them.

use std::collections::BTreeMap;

use sandkeep_confine::ProcessId;
use sandkeep_protocol::event::{About, Data, Event};
use sandkeep_protocol::plan::{
    Checkpoints, PlanId, PlanMoved, PlanStarted, PlanStatus, PlanStepFinished, State,
};
use sandkeep_service::Projection;
use sandkeep_types::{NodeName, SandboxId, SandboxName, Timestamp};
use serde::{Deserialize, Serialize};

/// All plans are one state, kept under this key.
pub const EVERY_PLAN: SandboxId = SandboxId([0; 12]);

#[derive(Default)]
pub struct Plans(pub BTreeMap<PlanId, PlanRecord>);

#[derive(Clone)]
pub struct PlanRecord {
    pub status: PlanStatus,
    pub node: NodeName,
    pub driver: ProcessId,
    /// The process of the step that has begun and not ended.
    pub working: Option<ProcessId>,
    pub before_apply: Checkpoints,
    pub after_apply: Checkpoints,
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    Started(SandboxName, NodeName, Timestamp, PlanStarted),
    Moved(PlanMoved),
    StepStarted(ProcessId),
    StepFinished(PlanStepFinished),
}

impl Projection for Plans {
    const NAME: &'static str = "plans-1";
    const TYPES: &'static [&'static str] = &["plan.*"];
    type Fact = (PlanId, Change);

    fn fact(Event { header, data, .. }: Event) -> Option<(SandboxId, Self::Fact)> {
        let change = match data {
            Data::PlanStarted(started) => {
                Change::Started(header.sandbox, header.node, header.time, started)
            }
            Data::PlanMoved(moved) => Change::Moved(moved),
            Data::PlanStepStarted(started) => Change::StepStarted(started.process),
            Data::PlanStepFinished(finished) => Change::StepFinished(finished),
            _ => return None,
        };
        Some((EVERY_PLAN, (header.sandbox_id, change)))
    }

    fn apply(&mut self, _: u64, (id, change): Self::Fact) {
        match (change, self.0.get_mut(&id)) {
            (Change::Started(name, node, started_at, started), _) => {
                let (driver, state) = (started.driver.clone(), State::Executing);
                let status = PlanStatus {
                    id,
                    name,
                    started_at,
                    state,
                    started,
                    steps: Default::default(),
                    error: Default::default(),
                };
                self.0.insert(
                    id,
                    PlanRecord {
                        status,
                        node,
                        driver,
                        working: Default::default(),
                        before_apply: Default::default(),
                        after_apply: Default::default(),
                    },
                );
            }
            (Change::Moved(moved), Some(plan)) => plan.take(moved),
            (Change::StepStarted(process), Some(plan)) => plan.working = Some(process),
            (Change::StepFinished(finished), Some(plan)) => {
                plan.working = None;
                plan.status.steps.push(finished);
            }
            (_, None) => {}
        }
    }
}

impl PlanRecord {
    fn take(&mut self, moved: PlanMoved) {
        (self.status.state, self.status.error, self.working) = (moved.state, moved.error, None);
        self.driver = moved.driver.unwrap_or(self.driver.clone());
        match moved.state {
            State::Applying => self.before_apply = moved.checkpoints,
            State::Executed => self.before_apply.clear(),
            State::Applied if self.after_apply.is_empty() => self.after_apply = moved.checkpoints,
            _ => {}
        }
        let steps = &mut self.status.steps;
        if let Some(last) = steps.iter().position(|one| Some(&one.step) == moved.back_to.as_ref()) {
            steps.truncate(last + 1);
        }
    }

    pub fn about(&self) -> About {
        About { id: self.status.id, name: self.status.name.clone() }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.status.state, State::Executing | State::Applying | State::RollingBack)
    }
}
