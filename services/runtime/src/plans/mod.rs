//! Moving a plan forward: staging, checkpoints after its steps, and Apply.

mod back;
pub mod record;

pub use self::record::Plans;

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_plan::{Plan, Strategy};
use sandkeep_protocol::event::{About, EventData};
use sandkeep_protocol::plan::{
    BeginApply, BeginPlan, BeginStep, Boundary, Checkpoints, EndPhase, EndStep, FindPlan, PlanId,
    PlanMoved, PlanStarted, PlanStatus, PlanStepFinished, ResumePlan, State,
};
use sandkeep_protocol::runtime::{Apply, BackendKind, Fork, Locate, NewWorkspace, Sandbox};
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_types::{Error, Result, SandboxName, Version, did_you_mean, printable};
use tokio::sync::MutexGuard;

use self::record::{EVERY_PLAN, PlanRecord};
use crate::Runtime;

/// Working on one plan, while nobody else on the node works on any.
struct LockedPlan<'a> {
    runtime: &'a Arc<Runtime>,
    link: &'a Link,
    plan: PlanRecord,
    _alone: MutexGuard<'a, ()>,
}

impl Runtime {
    /// Those of this node.
    async fn plans_where(
        &self,
        link: &Link,
        wanted: impl Fn(&PlanRecord) -> bool,
    ) -> Result<Vec<PlanRecord>> {
        let is_here = |plan: &&PlanRecord| self.is_only_node || plan.node == *link.node();
        let pick = |all: &Plans| {
            all.0.values().filter(is_here).filter(|plan| wanted(plan)).cloned().collect()
        };
        self.plans.read(link, EVERY_PLAN, pick).await
    }

    async fn lock_plan<'a>(
        self: &'a Arc<Self>,
        link: &'a Link,
        id: PlanId,
    ) -> Result<LockedPlan<'a>> {
        let _alone = self.planning.lock().await;
        let plan = self.plans_where(link, |plan| plan.status.id == id).await?.pop();
        let plan = plan.ok_or_else(|| Error::not_found(format!("there is no plan {id}")))?;
        Ok(LockedPlan { runtime: self, link, plan, _alone })
    }

    pub async fn find_plan(self: Arc<Self>, link: Link, call: FindPlan) -> Result<PlanStatus> {
        self.roll_back_abandoned(&link).await?;
        let name = Plan::name_for(&call.name);
        let named = self.plans_where(&link, |plan| plan.status.name == name).await?;
        let mut by_id =
            self.plans_where(&link, |plan| plan.status.id.starts_with(&call.name)).await?;
        let only = by_id.pop().filter(|_| by_id.is_empty());
        let found = named.into_iter().max_by_key(|plan| plan.status.started_at).or(only);
        if let Some(plan) = found {
            return Ok(plan.status);
        }
        let all = self.plans_where(&link, |_| true).await?;
        let guess = did_you_mean(&call.name, all.iter().map(|plan| &plan.status.name));
        let name = printable(&call.name);
        Err(Error::not_found(format!("no one plan has the name or id `{name}`{guess}"))
            .hint("give the `name` in its file, or the id that `plan run` printed"))
    }

    pub async fn begin_plan(self: Arc<Self>, link: Link, call: BeginPlan) -> Result<PlanStatus> {
        let about =
            About { id: PlanId::random()?, name: Plan::parse(call.content.as_bytes())?.name };
        let mut reals = Vec::new();
        for (resource, strategy, workspace) in call.boundaries {
            let real = match (strategy, call.containers.get(&resource)) {
                (Strategy::CopyOnWrite, _) => self.sandbox_at(&link, workspace).await?,
                (Strategy::Snapshot, Some(id)) => self.entry(&link, *id).await?.sandbox,
                _ => {
                    return Err(Error::refused(format!(
                        "{resource} cannot have the {strategy} strategy"
                    )));
                }
            };
            if strategy == Strategy::Snapshot && real.backend != BackendKind::Container {
                return Err(Error::refused(format!(
                    "{resource} needs the snapshot strategy, and {} is no container",
                    real.name
                )));
            }
            reals.push((resource, strategy, real));
        }
        let mut boundaries = Vec::new();
        for (resource, strategy, real) in reals {
            let name = SandboxName::derive(
                &format!("plan-{:.8}-{}-{resource}", about.id, boundaries.len() + 1),
                1,
            );
            let fork = Fork::of_present(real.id, name, Vec::new());
            let staged = match strategy {
                Strategy::Snapshot => {
                    self.checkpoint(&link, &real).await.map(|before| (real.clone(), Some(before)))
                }
                _ => Arc::clone(&self).fork(link.clone(), fork).await.map(|it| (it.sandbox, None)),
            };
            match staged {
                Ok((stage, before)) => {
                    boundaries.push(Boundary { resource, strategy, real, stage, before });
                }
                Err(error) => {
                    self.drop_stages(&link, &boundaries).await;
                    return Err(error.context(format!("cannot stage {resource}")));
                }
            }
        }
        let started = PlanStarted {
            content: call.content,
            paths: call.paths,
            boundaries,
            driver: call.driver,
        };
        self.plans.append(&link, &about, &started, Expect::Empty).await?;
        Ok(self.lock_plan(&link, about.id).await?.plan.status)
    }

    async fn checkpoint(&self, link: &Link, sandbox: &Sandbox) -> Result<Version> {
        let locked = self.enter(link, sandbox.id).await?;
        let present = locked.scan_between_pieces(false).await?;
        Ok(locked.record(&present, SnapshotKind::Checkpoint, None).await?.version)
    }

    async fn sandbox_at(self: &Arc<Self>, link: &Link, workspace: NewWorkspace) -> Result<Sandbox> {
        let locate =
            Locate { directories: vec![workspace.path.clone()], or_create: Some(workspace) };
        let found = Arc::clone(self).locate(link.clone(), locate).await?;
        found.ok_or_else(|| Error::failed("no sandbox was made"))
    }

    pub async fn begin_step(self: Arc<Self>, link: Link, call: BeginStep) -> Result<()> {
        let locked = self.lock_plan(&link, call.plan).await?;
        locked.require(&[State::Executing, State::Applying])?;
        locked.append(&call.started).await
    }

    pub async fn end_step(self: Arc<Self>, link: Link, call: EndStep) -> Result<()> {
        let locked = self.lock_plan(&link, call.plan).await?;
        locked.require(&[State::Executing, State::Applying])?;
        let checkpoints = match locked.plan.status.state {
            State::Executing => locked.checkpoints(|boundary| &boundary.stage).await?,
            _ => Vec::new(),
        };
        locked
            .append(&PlanStepFinished { step: call.step, exit_code: call.exit_code, checkpoints })
            .await
    }

    pub async fn end_phase(self: Arc<Self>, link: Link, call: EndPhase) -> Result<PlanStatus> {
        let locked = self.lock_plan(&link, call.plan).await?;
        locked.require(&[State::Executing, State::Applying])?;
        locked.require(&[call.phase])?;
        if call.phase == State::Executing {
            return locked.move_on(PlanMoved::to(State::Executed)).await;
        }
        let checkpoints = locked.checkpoints(|boundary| &boundary.real).await?;
        let applied =
            locked.move_on(PlanMoved { checkpoints, ..PlanMoved::to(State::Applied) }).await?;
        self.drop_stages(&link, locked.boundaries()).await;
        Ok(applied)
    }

    pub async fn resume_plan(self: Arc<Self>, link: Link, call: ResumePlan) -> Result<()> {
        let locked = self.lock_plan(&link, call.plan).await?;
        locked.require(&[State::Executed])?;
        locked
            .append(&PlanMoved { driver: Some(call.driver), ..PlanMoved::to(State::Executing) })
            .await
    }

    pub async fn begin_apply(self: Arc<Self>, link: Link, call: BeginApply) -> Result<()> {
        let locked = self.lock_plan(&link, call.plan).await?;
        locked.require(&[State::Executed])?;
        let checkpoints = locked.checkpoints(|boundary| &boundary.real).await?;
        locked
            .append(&PlanMoved {
                driver: Some(call.driver),
                checkpoints,
                ..PlanMoved::to(State::Applying)
            })
            .await?;
        // A conflict in any resource is found before one of them is written.
        for dry_run in [true, false] {
            for Boundary { resource, stage, .. } in
                locked.boundaries().iter().filter(|b| b.is_fork())
            {
                let merged = Arc::clone(&self)
                    .apply(link.clone(), Apply { fork: stage.id, force: false, dry_run })
                    .await;
                merged.map_err(|error| {
                    Error { hint: None, ..error }.context(format!("cannot merge {resource}"))
                })?;
            }
        }
        Ok(())
    }
}

impl LockedPlan<'_> {
    fn boundaries(&self) -> &[Boundary] {
        &self.plan.status.started.boundaries
    }

    fn require(&self, states: &[State]) -> Result<()> {
        let PlanStatus { name, state, id, .. } = &self.plan.status;
        if self.runtime.is_interrupted(*id) && self.plan.is_under_way() {
            return Err(Error::failed("runtime stopped during Apply"));
        }
        if states.contains(state) {
            return Ok(());
        }
        Err(Error::refused(format!("the plan {name} is {state}"))
            .hint(format!("see `sandkeep plan status {id:.12}`")))
    }

    async fn append(&self, data: &impl EventData) -> Result<()> {
        self.runtime.plans.append(self.link, &self.plan.about(), data, Expect::Any).await
    }

    async fn move_on(&self, moved: PlanMoved) -> Result<PlanStatus> {
        self.append(&moved).await?;
        let now = self
            .runtime
            .plans_where(self.link, |plan| plan.status.id == self.plan.status.id)
            .await?
            .pop();
        Ok(now.unwrap_or_else(|| self.plan.clone()).status)
    }

    async fn checkpoints(&self, of: fn(&Boundary) -> &Sandbox) -> Result<Checkpoints> {
        let mut versions = Vec::new();
        for boundary in self.boundaries() {
            versions.push(self.runtime.checkpoint(self.link, of(boundary)).await?);
        }
        Ok(versions)
    }
}
