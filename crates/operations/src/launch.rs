//! Starting a run: in this process, under a worker, detached, or on another node.

use std::cell::RefCell;
use std::fs;
use std::process::Stdio;

use sandkeep_client::Client;
use sandkeep_console::Size;
use sandkeep_devcontainer::Origin;
use sandkeep_protocol::container::Describe;
use sandkeep_protocol::runtime::{PrivateDir, Sandbox};
use sandkeep_protocol::supervisor::output_dir;
use sandkeep_supervisor::{Job, Publish, Supervisor};
use sandkeep_types::{Error, ErrorKind, HostPath, Result, RunId};
use serde::{Deserialize, Serialize};

use crate::Session;
use crate::caller::Caller;
use crate::ports::{Forwarder, forward_in_background};
use crate::remote::{self, Relay};
use crate::runs::EndedRun;
use crate::worker::{self, Assignment, Standing, Streams, Work, Worker};

/// The exit status of a run that Sandkeep itself failed to start or to close.
pub const OWN_FAILURE: u8 = 125;

#[derive(Clone, Serialize, Deserialize)]
pub struct RunRequest {
    pub job: Job,
    pub purpose: Purpose,
    /// The user named the sandbox, so the commands that are suggested to them must too.
    pub is_named: bool,
}

/// What a run is part of, which decides what its supervisor says at the end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Plain,
    /// Its sandbox is a fork that was made for it.
    NewFork,
    /// A plan is taken back as a whole.
    PlanStep,
}

/// The result of `run --detach`.
#[derive(Serialize)]
pub struct DetachedRun {
    pub run: RunId,
}

impl RunRequest {
    pub fn new(job: Job) -> Self {
        Self { job, purpose: Purpose::Plain, is_named: true }
    }

    /// Adds what the run needs of this machine. Returns its id, and the ports that are wanted here.
    fn for_another_node(&mut self) -> Result<(RunId, Vec<Publish>)> {
        let job = &mut self.job;
        Caller::here(job.granted_agents()?, Some(job)).add_to(job)?;
        let wanted = job.publish.clone();
        job.publish.iter_mut().for_each(|publish| publish.host_port = None);
        Ok((*job.id.insert(job.id.map_or_else(RunId::random, Ok)?), wanted))
    }

    /// Granted paths are relative to where the user stands, which need not be where the command starts.
    fn with_absolute_grants(mut self) -> Result<Self> {
        let grants = &mut self.job.grants;
        for path in
            [&mut grants.read, &mut grants.write, &mut grants.write_uncovered, &mut grants.sockets]
                .into_iter()
                .flatten()
        {
            *path = std::path::absolute(&path)
                .map_err(|cause| Error::usage(format!("cannot use a granted path: {cause}")))?;
        }
        Ok(self)
    }
}

/// Runs a command with this process's streams, and returns when it has been closed.
pub async fn run(
    session: Session<'_>,
    supervisor: Supervisor,
    mut request: RunRequest,
) -> Result<EndedRun> {
    let sandbox = request.job.sandbox.clone();
    let client = &session.client.on_node(&sandbox.node);
    if client.is_remote() {
        drop(supervisor);
        let (run, wanted) = request.for_another_node()?;
        let forwarder = Forwarder::reserve(client, run, &wanted)?;
        let forward =
            |port| forwarder.open(port).map(|address| session.observer.published(port, address));
        let relay = Relay { on_published: Some(&forward), ..Relay::everything() };
        let session = Session { client, workspace: Some(&sandbox.workspace), ..session };
        return remote::perform(session, Work::Run(request), relay).await;
    }
    let request = request.with_absolute_grants()?;
    let report = match supervisor.run(session.client, &request.job, session.observer).await {
        // A move takes the sandbox's directories from under a run that is just starting.
        Err(error) if client.is_clustered() => {
            let gone = client.call(PrivateDir { sandbox: sandbox.id }).await.err();
            return Err(gone.filter(|it| it.kind == ErrorKind::Conflict).unwrap_or(error));
        }
        report => report?,
    };
    session.observer.ended(&request, &report);
    let finished = report.finished.map_err(|error| {
        Error { kind: ErrorKind::Failed, ..error }.context("cannot take the closing checkpoint")
    })?;
    Ok(EndedRun::new(&sandbox, report.started.version, finished))
}

/// Runs a command with `streams`, for a caller that has threads or runs several at once.
pub async fn start(
    client: &Client,
    request: RunRequest,
    streams: Streams,
) -> Result<Worker<EndedRun>> {
    Worker::start(
        client,
        Assignment { work: Work::Run(request), standing: Standing::Child },
        streams,
    )
    .await
}

/// Returns once the command has started. It goes on whatever becomes of this process.
pub async fn detach(
    session: Session<'_>,
    mut request: RunRequest,
    terminal: Option<Size>,
) -> Result<DetachedRun> {
    if !session.client.is_remote() {
        return Ok(DetachedRun { run: detach_here(session, request, terminal).await? });
    }
    let (run, wanted) = request.for_another_node()?;
    drop(Forwarder::reserve(session.client, run, &wanted)?);
    let ports = RefCell::new(Vec::new());
    let note = |port| {
        ports.borrow_mut().push(port);
        Ok(())
    };
    let relay = Relay { on_published: Some(&note), ..Relay::interruptible() };
    remote::perform::<RunId>(session, Work::Detach(request, terminal), relay).await?;
    let forwarded = forward_in_background(session, run, wanted, ports.take()).await;
    for (port, address) in
        forwarded.map_err(|error| error.context(format!("run {run} has started")))?
    {
        session.observer.published(port, address);
    }
    Ok(DetachedRun { run })
}

pub(crate) async fn detach_here(
    session: Session<'_>,
    request: RunRequest,
    terminal: Option<Size>,
) -> Result<RunId> {
    let mut request = request.with_absolute_grants()?;
    let run = *request.job.id.insert(request.job.id.map_or_else(RunId::random, Ok)?);
    let private = session.client.call(PrivateDir { sandbox: request.job.sandbox.id }).await?;
    let output = HostPath::new(output_dir(&private.path, run))?;
    let standing = Standing::Detached { output: Some(output.clone()), terminal };
    let stdin =
        if terminal.is_some() || request.job.is_envd { Stdio::null() } else { Stdio::inherit() };
    let started =
        worker::detach(session, Assignment { work: Work::Run(request), standing }, stdin).await;
    for (port, address) in started.inspect_err(|_| _ = fs::remove_dir_all(&output))? {
        session.observer.published(port, address);
    }
    Ok(run)
}

/// Runs a devcontainer's lifecycle commands, confined. Any other sandbox has none.
pub(crate) async fn set_up(
    Session { client, observer, .. }: Session<'_>,
    sandbox: &Sandbox,
) -> Result<()> {
    let state = client.call(Describe { sandbox: sandbox.id }).await?;
    if !matches!(state.map(|it| it.creation.definition.origin), Some(Origin::Devcontainer(_))) {
        return Ok(());
    }
    let job = Job { set_up: true, ..Job::new(sandbox.clone(), vec!["true".into()]) };
    let run = start(client, RunRequest::new(job), Streams::to_stderr()).await?;
    let ended = run
        .finish(observer, std::future::pending())
        .await
        .inspect_err(|error| observer.failed(error));
    let (name, status) = (&sandbox.name, ended.map_or(OWN_FAILURE, |ended| ended.exit_code));
    if status == 0 {
        return Ok(());
    }
    Err(Error::failed(format!("{name} is kept, but its set-up failed with status {status}")).hint(
        format!(
            "lifecycle commands run under the policy; if they were denied a host, `sandkeep -n \
         {name} policy add PRESET` or `policy allow HOST`; then `sandkeep -n {name} rebuild`"
        ),
    ))
}
