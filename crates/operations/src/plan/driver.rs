//! Driving a plan on its node. Each step is a confined run of its own, under a worker.

use std::collections::BTreeMap;
use std::future::pending;

use sandkeep_client::{Client, new_workspace};
use sandkeep_confine::{Process, ProcessId};
use sandkeep_plan::{
    Phase, Plan, PlanStep, Resource, ResourceName, ResourceType, Work, boundaries,
};
use sandkeep_protocol::plan::{
    BeginApply, BeginPlan, BeginStep, EndPhase, EndStep, PlanStatus, PlanStepStarted, ResumePlan,
    RollBackPlan, State,
};
use sandkeep_supervisor::Job;
use sandkeep_types::{Error, HostPath, RelPath, Result, SandboxId};
use serde::de::DeserializeOwned;
use tokio::process::Child;

use super::{Goal, Located, parse_at, title};
use crate::Session;
use crate::caller::Caller;
use crate::container::{ContainerBuilder, ContainerSource};
use crate::launch::{self, OWN_FAILURE, Purpose, RunRequest};
use crate::runs::EndedRun;
use crate::worker::{self, Assignment, Standing, Streams, Worker};

/// The output of the steps goes to this process's stderr.
struct Driver<'a> {
    session: Session<'a>,
    client: &'a Client,
    caller: Caller,
}

pub(crate) async fn drive(session: Session<'_>, goal: Goal, caller: Caller) -> Result<PlanStatus> {
    let driver = Driver { session, client: session.client, caller };
    match goal {
        Goal::Apply(status) => driver.apply(*status).await,
        Goal::Run { plan, apply } => match driver.execute(plan).await? {
            status if apply && status.state == State::Executed => driver.apply(status).await,
            status => Ok(status),
        },
    }
}

impl Driver<'_> {
    /// Execute and Verify. A failure is no error: the state is then `rolled_back`.
    async fn execute(&self, file: Located) -> Result<PlanStatus> {
        let plan = parse_at(&file.content, &file.paths)?;
        let placed = boundaries(&plan.resources)?;
        let own = placed.iter().filter(|(name, placed)| **name == placed.boundary);
        let boundaries = own.map(|(name, placed)| {
            Ok((name.clone(), placed.strategy, new_workspace(&file.paths[name])?))
        });
        let boundaries = boundaries.collect::<Result<_>>()?;
        let begin = BeginPlan {
            containers: self.containers(&plan).await?,
            content: file.content,
            paths: file.paths,
            boundaries,
            driver: ProcessId::current()?,
        };
        let status = self.client.call(begin).await?;
        let phases =
            self.run_phases(&status, &[Phase::Execute, Phase::Verify], State::Executing).await;
        self.or_roll_back(&status, phases).await
    }

    /// The sandbox of each container resource. One that has to be made stays after a rollback.
    async fn containers(&self, plan: &Plan) -> Result<BTreeMap<ResourceName, SandboxId>> {
        let builder = ContainerBuilder { client: self.client, observer: self.session.observer };
        let mut containers = BTreeMap::new();
        for (name, Resource { kind, path, image }) in &plan.resources {
            if kind.is_a(ResourceType::ContainerInstance) {
                let wanted = image
                    .clone()
                    .map_or(ContainerSource::Devcontainer(None), ContainerSource::Image);
                let find_or_make = async {
                    let workspace = new_workspace(path)?;
                    match builder.find_at(&workspace, &wanted).await? {
                        Some(sandbox) => Ok(sandbox),
                        None => {
                            let made = builder.create_at(workspace, &wanted).await?;
                            launch::set_up(self.session, &made).await.map(|()| made)
                        }
                    }
                };
                containers.insert(
                    name.clone(),
                    find_or_make.await.map_err(|error| error.context(name))?.id,
                );
            }
        }
        Ok(containers)
    }

    /// Verifies first if the plan has gone back over that.
    async fn apply(&self, status: PlanStatus) -> Result<PlanStatus> {
        let (plan, driver) = (status.id, ProcessId::current()?);
        let steps = Plan::parse(status.started.content.as_bytes())?.steps;
        let is_done = |step: &PlanStep| status.steps.iter().any(|done| done.step == step.name);
        if status.state != State::Executed {
            return Err(Error::refused(format!("the plan {} is {}", status.name, status.state))
                .hint(
                    "only one that is executed can be applied; `sandkeep plan run` starts it again",
                ));
        }
        let applying = async {
            if steps.iter().any(|step| step.phase == Phase::Verify && !is_done(step)) {
                self.client.call(ResumePlan { plan, driver: driver.clone() }).await?;
                self.run_phases(&status, &[Phase::Verify], State::Executing).await?;
            }
            self.client.call(BeginApply { plan, driver }).await?;
            self.run_phases(&status, &[Phase::Apply], State::Applying).await
        };
        self.or_roll_back(&status, applying.await).await
    }

    async fn or_roll_back(
        &self,
        status: &PlanStatus,
        outcome: Result<PlanStatus>,
    ) -> Result<PlanStatus> {
        let Err(error) = outcome else { return outcome };
        let roll_back = RollBackPlan { plan: status.id, to: None, error: Some(error.clone()) };
        match self.client.call(roll_back).await {
            Ok(status) if status.state == State::Executed => Err(error),
            Ok(status) => Ok(status),
            Err(second) => Err(Error::new(
                second.kind,
                format!("{error}; nor could it be rolled back yet: {second}"),
            )
            .hint(format!(
                "runtime does that when it can; see `sandkeep plan status {:.12}`",
                status.id
            ))),
        }
    }

    async fn run_phases(
        &self,
        status: &PlanStatus,
        phases: &[Phase],
        state: State,
    ) -> Result<PlanStatus> {
        let plan = parse_at(&status.started.content, &status.started.paths)?;
        let observer = self.session.observer;
        for step in plan.steps.iter().filter(|step| phases.contains(&step.phase)) {
            observer.note(&title(step));
            let mut request = self.request(status, &plan, step)?;
            let ended = match &step.work {
                Work::Run(script) => {
                    request.job.argv = ["sh", "-ec", script].map(Into::into).into();
                    request.purpose = Purpose::PlanStep;
                    self.caller.add_to(&mut request.job)?;
                    let worker =
                        self.begin::<EndedRun>(status, step, worker::Work::Run(request)).await?;
                    worker.finish(observer, pending()).await.map(|ended| ended.exit_code)
                }
                Work::Agent(prompt) => {
                    let work = worker::Work::AgentStep {
                        request,
                        prompt: prompt.clone(),
                        caller: self.caller.clone(),
                    };
                    let worker = self.begin(status, step, work).await?;
                    worker.finish(observer, pending()).await
                }
            };
            let exit_code =
                ended.inspect_err(|error| observer.failed(error)).unwrap_or(OWN_FAILURE);
            self.client
                .call(EndStep { plan: status.id, step: step.name.clone(), exit_code })
                .await?;
            if exit_code != 0 {
                return Err(Error::failed(format!(
                    "the step {} ended with status {exit_code}",
                    step.name
                )));
            }
        }
        self.client.call(EndPhase { plan: status.id, phase: state }).await
    }

    /// It starts in its resource's directory, within the stage or, for Apply, the real workspace.
    fn request(&self, status: &PlanStatus, plan: &Plan, step: &PlanStep) -> Result<RunRequest> {
        let (resource, placed) = (&plan.resources[&step.on], boundaries(&plan.resources)?);
        let boundary =
            status.started.boundaries.iter().find(|one| one.resource == placed[&step.on].boundary);
        let boundary =
            boundary.ok_or_else(|| Error::damaged(format!("{} was never staged", step.on)))?;
        let sandbox = if step.phase == Phase::Apply { &boundary.real } else { &boundary.stage };
        let within = RelPath::within(&resource.path, &boundary.real.workspace).unwrap_or_default();
        let directory =
            if resource.kind == ResourceType::FsFile { within.parent() } else { Some(within) };
        let cwd = HostPath::new(directory.unwrap_or_default().under(&sandbox.workspace))?;
        Ok(RunRequest::new(Job { cwd, ..Job::new(sandbox.clone(), Vec::new()) }))
    }

    /// Runtime then knows which process to end if it has to roll the plan back.
    /// A step that runtime did not know of would outlive a rollback.
    async fn begin<R: DeserializeOwned>(
        &self,
        status: &PlanStatus,
        step: &PlanStep,
        work: worker::Work,
    ) -> Result<Worker<R>> {
        let announce = async |process: &Child| {
            let process = ProcessId::of(process.id().unwrap_or_default())?;
            let started = PlanStepStarted { step: step.name.clone(), process };
            self.client.call(BeginStep { plan: status.id, started }).await
        };
        let assignment = Assignment { work, standing: Standing::Child };
        Worker::start_after(self.client, assignment, Streams::to_stderr(), announce).await
    }
}
