//! Driving a plan: each step is a confined run of its own, in a child process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Stdio;

use sandkeep_client::{Client, ContainerBuilder, Wanted, new_workspace, own_program};
use sandkeep_confine::ProcessId;
use sandkeep_plan::{
    MAX_FILE, Phase, Placed, Plan, Resource, ResourceName, ResourceType, Step, Work, boundaries,
};
use sandkeep_protocol::plan::{
    BeginApply, BeginPlan, BeginStep, EndPhase, EndStep, PlanStatus, PlanStepStarted, ResumePlan,
    RollBackPlan, State,
};
use sandkeep_supervisor::Job;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, SandboxId};
use tokio::process::{Child, Command};

use crate::launch::{self, ChildRun, Purpose, Request, Streams};

/// A plan's file, with its resources found on this machine.
pub struct PlanFile {
    pub plan: Plan,
    pub placed: BTreeMap<ResourceName, Placed>,
    pub paths: BTreeMap<ResourceName, HostPath>,
    content: String,
}

/// The output of the steps goes to this process's stderr.
pub struct Driver<'a> {
    pub client: &'a Client,
    /// Hears of each step as it starts.
    pub on_step: &'a (dyn Fn(&Step) + Sync),
    /// As for [`ContainerBuilder`].
    pub on_note: &'a (dyn Fn(&str) + Sync),
}

impl PlanFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut content = String::new();
        let read = File::open(path)
            .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_string(&mut content));
        read.cannot(|| format!("read {}", path.display()))?;
        let directory = path.parent().unwrap_or(path);
        Self::resolve(content, directory).map_err(|error| error.context(path.display()))
    }

    fn resolve(content: String, directory: &Path) -> Result<Self> {
        let mut plan = Plan::parse(content.as_bytes())?;
        let mut paths = BTreeMap::new();
        for (name, Resource { kind, path, .. }) in &mut plan.resources {
            let whole = Path::new(".").join(directory).join(&path);
            *path = whole.canonicalize().cannot(|| format!("find {name} at {}", path.display()))?;
            let is_right = match kind {
                ResourceType::FsFile => path.is_file(),
                ResourceType::GitCheckout => path.join(".git").exists(),
                _ => path.is_dir(),
            };
            let path = HostPath::new(&path)?;
            if !is_right {
                return Err(Error::refused(format!("{name}: {path} is no {kind}"))
                    .hint("change its `type` or `path`"));
            }
            paths.insert(name.clone(), path);
        }
        Ok(Self { placed: boundaries(&plan.resources)?, plan, paths, content })
    }
}

impl Driver<'_> {
    /// Execute and Verify. A failure is no error: the state is then `rolled_back`.
    pub async fn execute(&self, file: PlanFile) -> Result<PlanStatus> {
        let own = file.placed.iter().filter(|(name, placed)| **name == placed.boundary);
        let boundaries = own.map(|(name, placed)| {
            Ok((name.clone(), placed.strategy, new_workspace(&file.paths[name])?))
        });
        let boundaries = boundaries.collect::<Result<_>>()?;
        let begin = BeginPlan {
            containers: self.containers(&file).await?,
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
    async fn containers(&self, file: &PlanFile) -> Result<BTreeMap<ResourceName, SandboxId>> {
        let Self { client, on_note, .. } = *self;
        let builder = ContainerBuilder { client, on_note };
        let mut containers = BTreeMap::new();
        for (name, Resource { kind, path, image }) in &file.plan.resources {
            if kind.is_a(ResourceType::ContainerInstance) {
                let wanted = image.clone().map_or(Wanted::Devcontainer(None), Wanted::Image);
                let find_or_make = async {
                    let workspace = new_workspace(path)?;
                    match builder.find_at(&workspace, &wanted).await? {
                        Some(sandbox) => Ok(sandbox),
                        None => {
                            let made = builder.create_at(workspace, &wanted).await?;
                            launch::set_up(client, &made).await.map(|()| made)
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
    pub async fn apply(&self, status: PlanStatus) -> Result<PlanStatus> {
        let (plan, driver) = (status.id, ProcessId::current()?);
        let steps = Plan::parse(status.started.content.as_bytes())?.steps;
        let is_done = |step: &Step| status.steps.iter().any(|done| done.step == step.name);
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
        let mut plan = Plan::parse(status.started.content.as_bytes())?;
        for (name, resource) in &mut plan.resources {
            status
                .started
                .paths
                .get(name)
                .iter()
                .for_each(|path| resource.path = path.to_path_buf());
        }
        for step in plan.steps.iter().filter(|step| phases.contains(&step.phase)) {
            (self.on_step)(step);
            let mut running = self.start(status, &plan, step).await?;
            let child = match &mut running {
                Running::Run(run) => &mut run.process,
                Running::Agent(child) => child,
            };
            let process = ProcessId::of(child.id().unwrap_or_default())?;
            let started = PlanStepStarted { step: step.name.clone(), process };
            self.client.call(BeginStep { plan: status.id, started }).await?;
            let exit_code = launch::wait_or_stop(child, std::future::pending()).await?;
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
    async fn start(&self, status: &PlanStatus, plan: &Plan, step: &Step) -> Result<Running> {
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
        match &step.work {
            Work::Run(script) => {
                let job = Job {
                    cwd,
                    ..Job::new(sandbox.clone(), ["sh", "-ec", script].map(Into::into).into())
                };
                let request =
                    Request { job, purpose: Purpose::PlanStep, is_named: true, detached: None };
                launch::start(self.client, &request, Streams::to_stderr()).await.map(Running::Run)
            }
            Work::Agent(prompt) => {
                let mut command = Command::new(own_program());
                command.args(["--name", sandbox.name.as_str(), "agent", "--sandbox", "--", prompt]);
                command.envs(self.client.variables()).current_dir(cwd).kill_on_drop(true);
                let child = command.stdin(Stdio::null()).stdout(std::io::stderr()).spawn();
                child.cannot(|| "start a step").map(Running::Agent)
            }
        }
    }
}

/// A step. It ends when this is dropped.
enum Running {
    Run(ChildRun),
    Agent(Child),
}
