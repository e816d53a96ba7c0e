//! Taking the files and an agent's conversation back to before a prompt.
//!
//! The conversation is forked first, and nothing yet continues the fork. Then one restore reverts the
//! files and, by the same event, makes the fork the conversation to continue.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use sandkeep_agents::conversation::Conversations;
use sandkeep_agents::{Agent, Invocation};
use sandkeep_client::Client;
use sandkeep_protocol::runs::WhichRuns;
use sandkeep_protocol::runtime::{Fork, PrivateDir, Restored, Sandbox, Steps, Undo};
use sandkeep_protocol::turns::{
    ChooseConversation, ConversationChosen, FindRewind, FirstPrompt, RewindPoint,
};
use sandkeep_protocol::{Dir, Rewind};
use sandkeep_supervisor::{Job, find_agent};
use sandkeep_types::{
    ConversationId, Error, HostPath, IoContext, RelPath, Result, RunId, SandboxName, printable,
};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use crate::archive::{Location, Target, pack, unpack};
use crate::conversation::{self, ForkRequest};
use crate::launch::{self, RunRequest};
use crate::runs::{self, EndedRun, Reason};
use crate::signals::Interrupts;
use crate::worker::Streams;
use crate::{Session, Silent, on_node};

/// For a vendor's program that never answers.
const FORKING: Duration = Duration::from_secs(120);

#[derive(Clone, Serialize, Deserialize)]
pub struct RewindRequest {
    pub sandbox: Sandbox,
    /// By default, the newest that has not been rewound.
    pub turn: Option<u32>,
    /// Make this fork, and leave the sandbox as it is.
    pub fork: Option<SandboxName>,
    pub force: bool,
    /// Stop the agent if it is live.
    pub may_stop: bool,
    /// The user has agreed to revert files whose writer is unknown.
    pub is_confirmed: bool,
}

/// What a rewind did, or would do.
#[derive(Serialize, Deserialize)]
pub struct Rewound {
    pub turn: u32,
    /// It, and the later turns of its conversation.
    pub dropped: Vec<u32>,
    pub prompt: String,
    /// The agent's command that goes on from there.
    pub command: Vec<String>,
    /// Where the agent was started, within the workspace.
    pub cwd: RelPath,
    /// The runs that it stops.
    pub live: Vec<RunId>,
    pub restored: Restored,
}

struct Plan {
    point: RewindPoint,
    agent: &'static Agent,
    conversations: &'static Conversations,
}

impl RewindRequest {
    pub async fn preview(&self, session: Session<'_>) -> Result<Rewound> {
        on_node::rewind(session, self.clone(), true).await
    }

    pub async fn run(&self, session: Session<'_>) -> Result<Rewound> {
        on_node::rewind(session, self.clone(), false).await
    }
}

fn cannot_cut(turn: u32, cause: Error) -> Error {
    cause
        .context("nothing was changed")
        .hint(format!("`sandkeep undo --turn {turn}` reverts that turn's files alone"))
}

impl Plan {
    async fn find(client: &Client, request: &RewindRequest) -> Result<Self> {
        let mut point =
            client.call(FindRewind { sandbox: request.sandbox.id, turn: request.turn }).await?;
        let agent = point.agent.as_ref().and_then(|name| find_agent(name.as_str()).ok());
        let found = agent.and_then(|agent| Some((agent, agent.conversations.as_ref()?)));
        let Some((agent, conversations)) = found.filter(|_| point.position.conversation.is_some())
        else {
            let whose = point.agent.as_ref().map_or("this agent".into(), ToString::to_string);
            return Err(cannot_cut(
                point.turn,
                Error::refused(format!("Sandkeep cannot cut this conversation of {whose}")),
            ));
        };
        for (run, command) in &point.unprompted {
            let words = Vec::from_iter(command.iter().map(Into::into));
            let has_loaded_it =
                Invocation::of(&words, std::slice::from_ref(agent)).is_some_and(|it| {
                    conversations.continues_newest(&words[it.arguments..])
                        || point
                            .current
                            .iter()
                            .chain(&point.position.conversation)
                            .any(|id| command.iter().any(|word| word.ends_with(id.as_str())))
                });
            point.live.extend(has_loaded_it.then_some(*run));
        }
        Ok(Self { point, agent, conversations })
    }

    async fn undo(
        &self,
        client: &Client,
        request: &RewindRequest,
        to: Option<ConversationId>,
        dry_run: bool,
    ) -> Result<Restored> {
        let rewind = Rewind {
            turns: self.point.dropped.clone(),
            agent: self.agent.name.clone(),
            from: self.point.current.clone(),
            to,
        };
        let (force, confirmed) = (request.force, request.is_confirmed);
        client
            .call(Undo {
                force,
                dry_run,
                confirmed,
                ..Undo::new(request.sandbox.id, Steps::Rewind(rewind))
            })
            .await
    }

    async fn choose(
        &self,
        client: &Client,
        sandbox: &Sandbox,
        conversation: Option<ConversationId>,
    ) -> Result<()> {
        let chosen = ConversationChosen { agent: self.agent.name.clone(), conversation };
        client.call(ChooseConversation { sandbox: sandbox.id, chosen }).await
    }

    /// In a run of `sandbox` that has no key and no network. `source` is the sandbox that the conversation began in.
    async fn fork_conversation(
        &self,
        client: &Client,
        sandbox: &Sandbox,
        source: &Sandbox,
    ) -> Result<Option<ConversationId>> {
        let request = ForkRequest {
            format: self.conversations.format,
            program: self.agent.program().into(),
            position: self.point.position.clone(),
            is_moved: sandbox.id != source.id,
        };
        let request =
            serde_json::to_string(&request).map_err(|cause| Error::failed(cause.to_string()))?;
        let mut job = Job::new(sandbox.clone(), vec![conversation::COMMAND.into(), request.into()]);
        let cwd = RelPath::within(&self.point.cwd, &source.workspace)
            .unwrap_or_default()
            .under(&sandbox.workspace);
        job.cwd = HostPath::new(cwd).ok().filter(|it| it.is_dir()).unwrap_or(job.cwd);
        (job.service, job.helps, job.limits.timeout) =
            (true, Some(self.agent.name.clone()), Some(FORKING));
        let streams =
            Streams { stdin: Stdio::null(), stdout: Stdio::piped(), stderr: Stdio::null() };
        let mut worker = launch::start(client, RunRequest::new(job), streams).await?;
        let (output, mut reply) = (worker.process.stdout.take(), Vec::new());
        let read = async { Some(output?.take(64 << 10).read_to_end(&mut reply).await) };
        let status =
            tokio::join!(worker.finish(&Silent, std::future::pending()), read).0?.exit_code;
        let silent = || Error::failed(format!("the attempt ended with status {status}"));
        let forked = serde_json::from_slice::<Result<_>>(&reply).unwrap_or_else(|_| Err(silent()));
        // The sandbox wrote that message.
        let forked = forked.map_err(|error| Error::refused(printable(error.message)));
        forked.map_err(|error| {
            cannot_cut(
                self.point.turn,
                error.context(format!("cannot fork the conversation of {}", self.agent.name)),
            )
        })
    }

    async fn in_place(&self, client: &Client, request: &RewindRequest) -> Result<Restored> {
        let sandbox = &request.sandbox;
        if let Some(run) = self.point.live.first().filter(|_| !request.may_stop) {
            return Err(Error::refused(format!(
                "nothing was changed: {} is still running, as run {run}",
                self.agent.name
            ))
            .hint("add `--restart` to stop it and start it again at that point"));
        }
        self.choose(client, sandbox, self.point.current.clone()).await?;
        let mut restarts = Vec::new();
        for run in runs::find(client, Some(sandbox), WhichRuns::Live)
            .await?
            .iter()
            .filter(|it| self.point.live.contains(&it.run))
        {
            let path = restart_lock(client, sandbox, run.run).await?;
            let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
            restarts.push(lock.cannot(|| format!("lock {}", path.display()))?);
            runs::stop(client, run).await?;
        }
        let to = self.fork_conversation(client, sandbox, sandbox).await?;
        sandkeep_fault::point("rewind.forked").cannot(|| "finish the rewind")?;
        self.undo(client, request, to, false).await
    }

    async fn in_fork(
        &self,
        session: Session<'_>,
        source: &Sandbox,
        name: SandboxName,
        tree: Dir,
    ) -> Result<Restored> {
        let (client, request) =
            (session.client, crate::sandboxes::fork_request(session, source, name).await?);
        let forked = client.call(Fork { tree: Some(tree), ..request }).await?;
        let fork = &forked.sandbox;
        let carry_over = async {
            // If this is cut short, the fork must not go on with a conversation that is still whole.
            self.choose(client, fork, None).await?;
            let (from, to) =
                (private_home(client, source).await?, private_home(client, fork).await?);
            for name in &self.conversations.kept_in {
                let path = RelPath::new(
                    self.agent.path(name, &|_| None, "".as_ref()).as_os_str().as_encoded_bytes(),
                )?;
                copy_beneath([&from, &to], path)?;
            }
            self.choose(client, fork, self.fork_conversation(client, fork, source).await?).await
        };
        if let Err(error) = carry_over.await {
            // It was made a moment ago, among Sandkeep's own state, and holds no work.
            let _ = crate::sandboxes::destroy(client, fork.clone(), true, true).await;
            return Err(error);
        }
        Ok(forked)
    }
}

pub(crate) async fn rewind_here(
    session: Session<'_>,
    request: RewindRequest,
    dry_run: bool,
) -> Result<Rewound> {
    let (client, plan) = (session.client, Plan::find(session.client, &request).await?);
    let planned = plan.undo(client, &request, None, true).await?;
    let restored = match request.fork.clone() {
        _ if dry_run => planned,
        _ if planned.writer_unknown && !request.is_confirmed && !request.force => {
            return Err(Error::refused(
                "nothing was changed: the agent's writes cannot be told from yours here",
            )
            .hint("`--dry-run` lists the files, and `--force` reverts them all"));
        }
        Some(_) if !planned.container.is_empty() => {
            return Err(Error::refused("nothing was changed: those turns changed the container, which a fork cannot leave out").hint("rewind without `--fork`; or fork a snapshot from before them, with `snapshot restore --to`"));
        }
        Some(name) => Restored {
            trees: planned.trees,
            ..plan.in_fork(session, &request.sandbox, name, planned.trees[1]).await?
        },
        None => plan.in_place(client, &request).await?,
    };
    let resume = plan.agent.resume.iter().flat_map(|words| words.split_whitespace());
    let command = [plan.agent.program()].into_iter().chain(resume).map(Into::into).collect();
    let RewindPoint { turn, dropped, text: prompt, mut live, cwd, .. } = plan.point;
    let cwd = RelPath::within(&cwd, &request.sandbox.workspace).unwrap_or_default();
    live.retain(|_| request.fork.is_none());
    Ok(Rewound { turn, dropped, prompt, command, cwd, live, restored })
}

async fn private_home(client: &Client, sandbox: &Sandbox) -> Result<HostPath> {
    HostPath::new(
        client
            .call(PrivateDir { sandbox: sandbox.id })
            .await?
            .path
            .join(sandkeep_supervisor::PRIVATE_HOME),
    )
}

/// Copies the directory `path` from one home to another. A run writes the first, so no link is followed.
fn copy_beneath([from, to]: [&HostPath; 2], path: RelPath) -> Result<()> {
    if path.under(from).symlink_metadata().is_err() {
        return Ok(());
    }
    fs::create_dir_all(to).cannot(|| format!("create {to}"))?;
    let (reader, writer) = std::io::pipe().cannot(|| "make a pipe")?;
    let source = Location { top: from.clone(), path: path.clone() };
    let target =
        Target { place: Location { top: to.clone(), path }, name: None, keeps_times: true };
    std::thread::scope(|threads| {
        let packing = threads.spawn(move || pack(&source, None, &mut |_| true, writer));
        let unpacked = unpack(reader, &target, None);
        packing
            .join()
            .map_err(|_| Error::failed("cannot read the conversations"))?
            .and(unpacked)
            .map(drop)
    })
}

/// A rewind holds it from before it stops a run until it has ended, in whichever way.
async fn restart_lock(client: &Client, sandbox: &Sandbox, run: RunId) -> Result<PathBuf> {
    Ok(client.call(PrivateDir { sandbox: sandbox.id }).await?.path.join(format!("restart-{run}")))
}

/// Returns whether a rewind has stopped `run`, once that rewind has ended.
async fn await_rewind(path: &Path) -> Result<bool> {
    let Ok(file) = File::open(path) else { return Ok(false) };
    let _ = fs::remove_file(path);
    sandkeep_service::blocking(move || file.lock().cannot(|| "wait for the rewind"))
        .await
        .map(|()| true)
}

/// For as long as a rewind stops the agent of `request`, starts it again with this process's streams.
pub async fn restart_after_rewinds(
    session: Session<'_>,
    request: &RunRequest,
    mut ended: EndedRun,
) -> Result<EndedRun> {
    let (client, sandbox, mut again) = (session.client, &request.job.sandbox, request.clone());
    while ended.reason == Reason::Stopped
        && !client.is_remote()
        && let Some(invocation) = request.job.agent()
        && let Some(conversations) = &invocation.agent.conversations
        && await_rewind(&restart_lock(client, sandbox, ended.run).await?).await?
    {
        let prompt = client.call(FirstPrompt { sandbox: sandbox.id, run: ended.run }).await?;
        let arguments = conversations.restarting(
            &again.job.argv.split_off(invocation.arguments),
            &prompt.unwrap_or_default(),
        );
        again.job.argv.extend(arguments);
        session.observer.note(&format!("starting {} again after a rewind", invocation.agent.name));
        let mut interrupts = Interrupts::catch()?;
        let streams =
            Streams { stdin: Stdio::inherit(), stdout: Stdio::inherit(), stderr: Stdio::inherit() };
        ended = launch::start(client, again.clone(), streams)
            .await?
            .finish(session.observer, interrupts.next())
            .await?;
    }
    Ok(ended)
}
