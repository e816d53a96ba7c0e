//! Taking a plan back: when asked, when a step fails, and after a crash.

use std::sync::Arc;

use sandkeep_confine::Process;
use sandkeep_protocol::plan::{Boundary, PlanId, PlanMoved, PlanStatus, RollBackPlan, State};
use sandkeep_protocol::runtime::{
    Destroy, Disposal, Redo, RestoreSnapshot, Restored, Sandbox, Steps, Undo,
};
use sandkeep_protocol::snapshot::Find;
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_timeline::SnapshotKind;
use sandkeep_tree::PathSet;
use sandkeep_types::{
    Error, ErrorKind, Result, SandboxId, Version, did_you_mean, printable, some_of,
};

use super::LockedPlan;
use super::record::PlanRecord;
use crate::Runtime;

impl Runtime {
    pub async fn roll_back_plan(
        self: Arc<Self>,
        link: Link,
        call: RollBackPlan,
    ) -> Result<PlanStatus> {
        let locked = self.lock_plan(&link, call.plan).await?;
        match call.to {
            Some(step) => locked.back_to(step).await,
            // A driver that has lost the reply to its last request must not undo an applied plan.
            None if call.error.is_some() && !locked.plan.is_under_way() => Ok(locked.plan.status),
            None => locked.roll_back(call.error).await,
        }
    }

    /// The plans that were being applied when this service last stopped. Call it before serving.
    pub async fn note_interrupted_plans(&self, link: &Link) -> Result<()> {
        let applying = self.plans_where(link, |plan| {
            matches!(plan.status.state, State::Applying | State::RollingBack)
        });
        *self.interrupted.lock() = applying.await?.iter().map(|plan| plan.status.id).collect();
        Ok(())
    }

    pub(super) fn is_interrupted(&self, plan: PlanId) -> bool {
        self.interrupted.lock().contains(&plan)
    }

    /// Rolls back each plan that has lost its driver, or was interrupted.
    pub async fn roll_back_abandoned(self: &Arc<Self>, link: &Link) -> Result<()> {
        let is_abandoned = |plan: &PlanRecord| match plan.status.state {
            State::Executing | State::Applying if !plan.driver.is_alive() => true,
            _ => plan.is_under_way() && self.is_interrupted(plan.status.id),
        };
        for plan in self.plans_where(link, is_abandoned).await? {
            let locked = self.lock_plan(link, plan.status.id).await?;
            if is_abandoned(&locked.plan) {
                let why = match locked.plan.status.state {
                    State::RollingBack => None,
                    _ if self.is_interrupted(plan.status.id) => {
                        Some("runtime stopped during Apply")
                    }
                    _ => Some("the process that was running it died"),
                };
                locked.roll_back(why.map(Error::failed)).await?;
            }
        }
        Ok(())
    }

    /// A stage's last state stays in its snapshots, for `restore --to`. One that cannot be dropped
    /// is left as an ordinary fork.
    pub(super) async fn drop_stages(self: &Arc<Self>, link: &Link, boundaries: &[Boundary]) {
        for Boundary { stage, .. } in boundaries.iter().filter(|one| one.is_fork()) {
            let dropping = async {
                self.end_runs(link, stage.id).await?;
                let locked = self.enter(link, stage.id).await?;
                locked.record(&locked.scan(true).await?, SnapshotKind::Safety, None).await?;
                drop(locked);
                let destroy =
                    Destroy { sandbox: stage.id, purge: false, workspace: Disposal::Delete };
                Arc::clone(self).destroy(link.clone(), destroy).await
            };
            if let Err(error) = dropping.await {
                tracing::warn!("cannot drop {}: {error}", stage.name);
            }
        }
    }

    async fn end_runs(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        let open = self.timelines.read(link, sandbox, |all| all.open.clone()).await?;
        blocking(move || {
            open.iter()
                .flat_map(|run| [&run.started.supervisor, &run.started.init])
                .try_for_each(|one| one.kill())
        })
        .await
    }
}

impl LockedPlan<'_> {
    async fn roll_back(&self, error: Option<Error>) -> Result<PlanStatus> {
        if let Some(process) = self.plan.working.clone() {
            blocking(move || process.kill()).await?;
        }
        // A step outlives its supervisor by a moment, in which it could write again what has been reverted.
        for Boundary { real, .. } in self.boundaries() {
            let open =
                self.runtime.timelines.read(self.link, real.id, |all| all.open.clone()).await?;
            blocking(move || {
                open.iter()
                    .filter(|run| !run.started.supervisor.is_alive())
                    .try_for_each(|run| run.started.init.kill())
            })
            .await?;
        }
        match self.plan.status.state {
            State::RolledBack => return Ok(self.plan.status.clone()),
            State::Executing | State::Executed | State::Applying => {
                let shared = self.restore_reals().await?;
                if let Err(conflict) = self.undo_execute(&shared).await {
                    if conflict.kind == ErrorKind::Conflict && self.plan.is_under_way() {
                        self.append(&PlanMoved { error, ..PlanMoved::to(State::Executed) }).await?;
                    }
                    return Err(conflict);
                }
            }
            State::Applied | State::RollingBack => self.undo_applied().await?,
        }
        let status = self.move_on(PlanMoved { error, ..PlanMoved::to(State::RolledBack) }).await?;
        if self.plan.after_apply.is_empty() {
            self.runtime.drop_stages(self.link, self.boundaries()).await;
        }
        Ok(status)
    }

    async fn restore(&self, sandbox: SandboxId, version: Version) -> Result<()> {
        let restore = RestoreSnapshot {
            sandbox,
            snapshot: Some(version.to_string()),
            dry_run: false,
            keeps_container: false,
        };
        Arc::clone(self.runtime).restore(self.link.clone(), restore).await.map(drop)
    }

    /// For a boundary that is worked on in place, its checkpoint after the last step of Execute.
    fn executed(&self, index: usize) -> Option<Version> {
        let mut steps = self.plan.status.steps.iter().rev();
        self.boundaries().get(index)?.before?;
        steps.find_map(|step| step.checkpoints.get(index).copied())
    }

    /// Whether the user worked in that boundary while the plan waited. A restore would take that too.
    async fn was_worked_in(&self, index: usize, real: &Sandbox) -> Result<bool> {
        match (self.executed(index), self.plan.status.state) {
            (Some(executed), State::Executed | State::Applying) => {
                self.has_changed(real, executed, self.plan.before_apply.get(index).copied()).await
            }
            _ => Ok(false),
        }
    }

    /// A resource that Apply never came to is left alone, with whatever the user did there since.
    /// Returns the boundaries in which Execute is yet to be undone.
    async fn restore_reals(&self) -> Result<Vec<usize>> {
        let mut shared = Vec::new();
        for (index, Boundary { real, before, .. }) in self.boundaries().iter().enumerate() {
            let is_shared = self.was_worked_in(index, real).await?;
            shared.extend(is_shared.then_some(index));
            let before_apply = self.plan.before_apply.get(index).copied();
            if let Some(version) = before.filter(|_| !is_shared).or(before_apply) {
                let was_touched = |all: &crate::timeline::Timeline| {
                    all.pending.is_some()
                        || all.restores_since(version).next().is_some()
                        || all.runs.last().is_some_and(|run| run.opening > version)
                };
                if self.runtime.timelines.read(self.link, real.id, was_touched).await?
                    && !(before.is_none() && self.undo_apply(real, version).await?)
                {
                    self.restore(real.id, version).await?;
                }
            }
        }
        Ok(shared)
    }

    /// Takes back what Apply did in a directory, and leaves what the user did there meanwhile. False
    /// if the two cannot be told apart.
    async fn undo_apply(&self, real: &Sandbox, before: Version) -> Result<bool> {
        let undo = async |dry_run| {
            let undo = Undo { dry_run, ..Undo::new(real.id, Steps::Since(before.to_string())) };
            Arc::clone(self.runtime).undo(self.link.clone(), undo).await
        };
        let is_whole = |Restored { notes, .. }: Restored| {
            [notes.kept_repositories, notes.not_covered, notes.withheld].iter().all(Vec::is_empty)
        };
        match async {
            Ok::<_, Error>(is_whole(undo(true).await?) && undo(false).await.map(|_| true)?)
        }
        .await
        {
            // That may pass, and is no reason to take the user's work too.
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            undone => Ok(undone.unwrap_or(false)),
        }
    }

    async fn undo_execute(&self, shared: &[usize]) -> Result<()> {
        for (index, boundary) in self.boundaries().iter().enumerate() {
            if let Some((from, to)) =
                boundary.before.zip(self.executed(index)).filter(|_| shared.contains(&index))
            {
                self.undo(boundary, Steps::Between(from, to), true, false).await?;
            }
        }
        Ok(())
    }

    async fn undo(
        &self,
        boundary: &Boundary,
        steps: Steps,
        all: bool,
        dry_run: bool,
    ) -> Result<Restored> {
        let Boundary { real, resource, .. } = boundary;
        let undo = Undo {
            sandbox: real.id,
            steps,
            paths: PathSet::ALL,
            all,
            force: false,
            dry_run,
            confirmed: true,
        };
        Arc::clone(self.runtime).undo(self.link.clone(), undo).await.map_err(|error| {
            let cure =
                format!("settle it, or undo your later runs: see `sandkeep -n {} log`", real.name);
            let error = if error.kind == ErrorKind::Conflict { error.hint(cure) } else { error };
            error.context(format!("cannot roll back {resource}"))
        })
    }

    /// Whether the sandbox at `to`, or else now, differs from that at `from`.
    async fn has_changed(
        &self,
        real: &Sandbox,
        from: Version,
        to: Option<Version>,
    ) -> Result<bool> {
        let to = match to {
            Some(to) => to,
            None => self.runtime.checkpoint(self.link, real).await?,
        };
        let state = async |version: Version| {
            let find = Find { sandbox: real.id, name: Some(version.to_string()) };
            self.link
                .call(find)
                .await
                .map(|found| (found.snapshot.tree, found.policy.digest, found.snapshot.container))
        };
        Ok(state(from).await? != state(to).await?)
    }

    /// Later edits stay, and a conflict in any resource stops it before one is changed.
    async fn undo_applied(&self) -> Result<()> {
        let (runtime, link) = (self.runtime, self.link);
        let spans = self.plan.before_apply.iter().zip(&self.plan.after_apply);
        let undos = self.boundaries().iter().zip(spans).enumerate().map(
            |(index, (boundary, (from, to)))| {
                let steps = match boundary.before.zip(self.executed(index)) {
                    Some((before, executed)) => Steps::Around([before, executed, *from, *to]),
                    None => Steps::Between(*from, *to),
                };
                (boundary, steps)
            },
        );
        let undos: Vec<_> = undos.collect();
        let undo = async |(boundary, steps): &(&Boundary, Steps), dry_run| {
            self.undo(boundary, steps.clone(), false, dry_run).await
        };
        let mut done = Vec::new();
        let all = async {
            for one in &undos {
                undo(one, true).await?;
            }
            self.append(&PlanMoved::to(State::RollingBack)).await?;
            for one in &undos {
                done.extend(undo(one, false).await?.safety.map(|_| one.0.real.id));
            }
            Ok(())
        };
        let Err(error) = all.await else { return Ok(()) };
        for sandbox in done {
            Arc::clone(runtime)
                .redo(link.clone(), Redo { sandbox, force: false, dry_run: false })
                .await?;
        }
        if matches!(error, Error { kind: ErrorKind::Unavailable, .. }) {
            return Err(error);
        }
        self.append(&PlanMoved::to(State::Applied)).await.and(Err(error))
    }

    async fn back_to(&self, step: String) -> Result<PlanStatus> {
        self.require(&[State::Executed]).map_err(|error| {
            error.hint(
                "`--to` is for a plan whose changes are staged, as after `plan run --no-apply`",
            )
        })?;
        let steps = &self.plan.status.steps;
        let found = steps.iter().find(|one| one.step == step).ok_or_else(|| {
            let names: Vec<_> = steps.iter().map(|one| &one.step).collect();
            let guess = did_you_mean(&step, &names);
            Error::not_found(format!("the plan has done no step `{}`{guess}", printable(&step)))
                .hint(format!("it has done {}", some_of(&names)))
        })?;
        let (mut shared, stages) = (Vec::new(), self.boundaries().iter().zip(&found.checkpoints));
        for (index, (boundary, version)) in stages.clone().enumerate() {
            let is_shared = self.was_worked_in(index, &boundary.real).await?;
            let steps =
                self.executed(index).filter(|_| is_shared).map(|to| Steps::Between(*version, to));
            if let Some(steps) = steps.clone() {
                self.undo(boundary, steps, true, true).await?;
            }
            shared.push(steps);
        }
        for ((boundary, version), steps) in stages.zip(shared) {
            match steps {
                Some(steps) => drop(self.undo(boundary, steps, true, false).await?),
                None => self.restore(boundary.stage.id, *version).await?,
            }
        }
        self.move_on(PlanMoved { back_to: Some(step), ..PlanMoved::to(State::Executed) }).await
    }
}
