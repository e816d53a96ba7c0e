//! Plans: changing several directories and containers, all or nothing.

mod driver;

pub(crate) use self::driver::drive;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use sandkeep_agents::Vendor;
use sandkeep_client::Client;
use sandkeep_plan::{
    MAX_FILE, Phase, Placed, Plan, PlanStep, Resource, ResourceName, ResourceType, Work, boundaries,
};
use sandkeep_protocol::plan::{FindPlan, PlanId, PlanStatus, RollBackPlan, State};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{
    Error, HostPath, IoContext, RelPath, Result, SandboxName, Timestamp, printable,
};
use serde::{Deserialize, Serialize};

use crate::caller::{Caller, Whose};
use crate::paths::{cwd, resolve};
use crate::{Session, on_node};

/// A plan's text, with the place of each resource on its node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Located {
    content: String,
    paths: BTreeMap<ResourceName, HostPath>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Goal {
    Run { plan: Located, apply: bool },
    Apply(Box<PlanStatus>),
}

/// Where relative paths start if the user has named a sandbox that the plan's file is not in: at the
/// place in that workspace which the file has in the caller's project.
#[derive(Serialize, Deserialize)]
pub(crate) struct Base {
    workspace: HostPath,
    within: RelPath,
}

impl Base {
    fn join(&self, path: &Path) -> Result<PathBuf> {
        let (Self { workspace, within }, text) = (self, path.as_os_str().as_encoded_bytes());
        let inside = within.resolve(text, workspace).map(|path| path.under(workspace));
        inside.or(path.is_absolute().then(|| path.into())).ok_or_else(|| {
            Error::refused(format!("{} leads out of the workspace {workspace}", printable(text)))
                .hint("give its whole path")
        })
    }
}

/// The result of `plan explain`.
#[derive(Serialize)]
pub struct Explained {
    pub name: SandboxName,
    pub resources: BTreeMap<ResourceName, Placed>,
    pub paths: BTreeMap<ResourceName, HostPath>,
    pub steps: Vec<PlanStep>,
}

/// How far a plan has come.
#[derive(Serialize)]
pub struct PlanProgress {
    pub id: PlanId,
    pub name: SandboxName,
    pub state: State,
    pub started_at: Timestamp,
    pub steps: Vec<EndedStep>,
    pub boundaries: Vec<StagedResource>,
    pub error: Option<Error>,
}

#[derive(Serialize)]
pub struct EndedStep {
    pub name: String,
    pub exit_code: u8,
}

#[derive(Serialize)]
pub struct StagedResource {
    pub resource: ResourceName,
    pub sandbox: SandboxName,
    /// Absent once the plan is applied or rolled back.
    pub stage: Option<Sandbox>,
}

impl From<PlanStatus> for PlanProgress {
    fn from(PlanStatus { id, name, started_at, state, started, steps, error }: PlanStatus) -> Self {
        let is_staged = matches!(state, State::Executing | State::Executed | State::Applying);
        let steps = steps
            .into_iter()
            .map(|one| EndedStep { name: one.step, exit_code: one.exit_code })
            .collect();
        let boundaries = started.boundaries.into_iter().map(|one| StagedResource {
            resource: one.resource,
            sandbox: one.real.name,
            stage: is_staged.then_some(one.stage),
        });
        Self { id, name, state, started_at, steps, boundaries: boundaries.collect(), error }
    }
}

pub async fn explain(session: Session<'_>, file: Whose<PathBuf>) -> Result<Explained> {
    let located = read(session, file).await?;
    let plan = parse_at(&located.content, &located.paths)?;
    Ok(Explained {
        resources: boundaries(&plan.resources)?,
        name: plan.name,
        paths: located.paths,
        steps: plan.steps,
    })
}

/// Executes and verifies a plan, and with `apply` applies it. A failure is no error: the state is then `rolled_back`.
pub async fn run(session: Session<'_>, file: Whose<PathBuf>, apply: bool) -> Result<PlanProgress> {
    let plan = read(session, file).await?;
    let caller = caller_for(session, &plan.content)?;
    on_node::drive_plan(session, Goal::Run { plan, apply }, caller).await.map(Into::into)
}

/// `name` is a plan's name or the start of its id, here and below.
pub async fn apply(session: Session<'_>, name: String) -> Result<PlanProgress> {
    let status = session.client.call(FindPlan { name }).await?;
    let caller = caller_for(session, &status.started.content)?;
    on_node::drive_plan(session, Goal::Apply(status.into()), caller).await.map(Into::into)
}

/// With `to`, only the staged changes go back, to where that step left them.
pub async fn roll_back(client: &Client, name: String, to: Option<String>) -> Result<PlanProgress> {
    let plan = client.call(FindPlan { name }).await?.id;
    client.call(RollBackPlan { plan, to, error: None }).await.map(Into::into)
}

pub async fn progress(client: &Client, name: String) -> Result<PlanProgress> {
    client.call(FindPlan { name }).await.map(Into::into)
}

pub fn title(PlanStep { name, phase, on, work }: &PlanStep) -> String {
    let (Work::Run(text) | Work::Agent(text)) = work;
    let by = if matches!(work, Work::Agent(_)) { "ask an agent: " } else { "" };
    let phase = match phase {
        Phase::Execute => "",
        Phase::Verify => " (verify)",
        Phase::Apply => " (apply)",
    };
    format!("{name}{phase} on {on}: {by}{:.100}", printable(text))
}

fn caller_for(session: Session<'_>, content: &str) -> Result<Caller> {
    let has_agent =
        Plan::parse(content.as_bytes())?.steps.iter().any(|it| matches!(it.work, Work::Agent(_)));
    Ok(match session.client.is_remote() {
        true => {
            let vendors = Vendor::ALL.into_iter().filter(|_| has_agent);
            Caller::here(
                vendors
                    .map(|it| sandkeep_supervisor::find_agent(it.name()))
                    .collect::<Result<Vec<_>>>()?,
                None,
            )
        }
        false => Caller::default(),
    })
}

async fn read(
    session: Session<'_>,
    Whose { value: file, is_nodes }: Whose<PathBuf>,
) -> Result<Located> {
    if is_nodes {
        return on_node::locate_plan(session, file, None, None).await;
    }
    let content = read_text(&file)?;
    let shown =
        if session.client.is_remote() { resolve(&cwd()?.join(&file)) } else { file.clone() };
    let directory = resolve(&cwd()?.join(file.parent().unwrap_or(&file)));
    let base = match session.workspace.filter(|workspace| !directory.starts_with(workspace)) {
        None => None,
        Some(workspace) => {
            let top = Client::default_workspace(&cwd()?)?.path;
            let within = RelPath::within(&directory, &top).unwrap_or_default();
            Some(Base { workspace: workspace.clone(), within })
        }
    };
    on_node::locate_plan(session, shown, Some(content), base).await
}

fn read_text(path: &Path) -> Result<String> {
    let mut content = String::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_string(&mut content));
    read.map(|_| content).cannot(|| format!("read {}", path.display()))
}

/// With no `base`, relative paths start at the file's directory, or if this node has no such file, at
/// the current one.
pub(crate) async fn locate(
    _: Session<'_>,
    file: PathBuf,
    content: Option<String>,
    base: Option<Base>,
) -> Result<Located> {
    let content = content.map_or_else(|| read_text(&file), Ok)?;
    let directory =
        Path::new(".").join(file.parent().filter(|_| file.exists()).unwrap_or("".as_ref()));
    let find = |(name, Resource { kind, path, .. }): (ResourceName, Resource)| {
        let whole = base.as_ref().map_or(Ok(directory.join(&path)), |base| base.join(&path))?;
        let found = whole.canonicalize();
        let path = HostPath::new(found.cannot(|| format!("find {name} at {}", path.display()))?)?;
        let is_right = match kind {
            ResourceType::FsFile => path.is_file(),
            ResourceType::GitCheckout => path.join(".git").exists(),
            _ => path.is_dir(),
        };
        match is_right {
            true => Ok((name, path)),
            false => Err(Error::refused(format!("{name}: {path} is no {kind}"))
                .hint("change its `type` or `path`")),
        }
    };
    let find_all = || {
        let paths = Plan::parse(content.as_bytes())?
            .resources
            .into_iter()
            .map(find)
            .collect::<Result<_>>()?;
        boundaries(&parse_at(&content, &paths)?.resources).map(|_| paths)
    };
    let paths = find_all().map_err(|error| error.context(file.display()))?;
    Ok(Located { content, paths })
}

/// The plan, with its resources at `paths`.
fn parse_at(content: &str, paths: &BTreeMap<ResourceName, HostPath>) -> Result<Plan> {
    let mut plan = Plan::parse(content.as_bytes())?;
    for (name, resource) in &mut plan.resources {
        paths.get(name).iter().for_each(|path| resource.path = path.to_path_buf());
    }
    Ok(plan)
}
