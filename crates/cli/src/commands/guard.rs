//! The hook that agents call, and the answers to its asks.

use std::env;
use std::ffi::OsString;
use std::io::{Read, Write, stderr, stdin, stdout};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use clap::{Args, Subcommand};
use sandkeep_agents::{Agent, GUARD_VARIABLE, HookEvent, MAX_PAYLOAD, OtherHook, Surroundings};
use sandkeep_client::{Client, environment, home};
use sandkeep_operations::paths::{self, cwd};
use sandkeep_operations::policy::judge_alone;
use sandkeep_operations::{block_on, daemon, user_hook};
use sandkeep_policy::Denial;
use sandkeep_protocol::guard::{self, Approval, Settle};
use sandkeep_protocol::runtime::Named;
use sandkeep_supervisor::{HookReply, ask_guard};
use sandkeep_types::{Error, HostPath, IoContext, Result, SandboxName, Timestamp, printable};

use super::run::duration;
use crate::Global;
use crate::context::Context;
use crate::deadline::{Stages, in_stages};
use crate::output::{BOLD, Out, YELLOW, answer, say};

/// A vendor writes the payload at once.
const PAYLOAD_DEADLINE: Duration = Duration::from_secs(10);
/// So that an ask ends as a denial with its own reason, before the hook gives up.
const MARGIN: Duration = Duration::from_secs(3);

/// Check an agent's tool calls against the policy, from the agent's own hooks
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sandkeep guard hook --agent claude < payload.json")]
#[command(defer = true)]
pub enum Guard {
    /// Read a vendor's hook payload on stdin, and print its reply if the call is denied
    Hook(Hook),
}

/// Read a vendor's hook payload on stdin, and print its reply if the call is denied
///
/// `sandkeep run` installs this for the agents that it knows. Used alone it allows the workspace,
/// and denies every path outside it and a fetch from any host that no layer allows. Whatever goes
/// wrong, it denies.
#[derive(Args)]
#[command(after_help = "\
Example, as the command of a hook before each tool call:
  sandkeep guard hook --agent claude || { echo 'the guard failed' >&2; exit 2; }")]
pub struct Hook {
    /// The agent's name, as `sandkeep agents` lists it, or the path of its file
    #[arg(long)]
    agent: String,
    /// The directory that calls are kept to [default: the agent's project, or else this git checkout or directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Deny after this long. Keep it below the agent's own timeout, after which the call runs
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "55s")]
    deadline: Duration,
    /// Run this other hook instead, and pass on its reply. If that rewrites the call, judge the new one
    #[arg(last = true, value_name = "CMD")]
    other: Vec<OsString>,
}

/// Allow or deny what waits for you: a tool call under a `tools.ask` rule, or a connection
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sandkeep approvals list\n  sandkeep approvals allow 3fa2")]
#[command(defer = true)]
pub enum Approvals {
    /// List the calls that wait, in every sandbox unless -n names one
    #[command(after_help = "Example:\n  sandkeep approvals list")]
    List,
    /// Let one call go ahead, or allow a host for the rest of its run
    #[command(after_help = "Example:\n  sandkeep approvals allow 3fa2")]
    Allow {
        /// The start of its id, as `approvals list` shows it
        id: String,
        /// Add the host to the sandbox's policy
        #[arg(long)]
        always: bool,
    },
    /// Refuse one call
    #[command(after_help = "Example:\n  sandkeep approvals deny 3fa2")]
    Deny {
        /// The start of its id, as `approvals list` shows it
        id: String,
    },
}

/// What became of a payload.
enum Outcome {
    /// The other hook's reply stands, or there is nothing to say.
    Passed(Option<OtherHook>),
    Note {
        text: String,
        is_prompt: bool,
    },
    Denied(Denial),
    Failed(Error),
}

impl Guard {
    pub fn execute(self, global: Global) -> Result<u8> {
        let Self::Hook(hook) = self;
        let agent = Arc::new(user_hook::agent(&hook.agent, supervisor().is_some())?);
        let cannot_block = Arc::new(AtomicBool::new(false));
        let outcome = in_stages(hook.payload_deadline(), {
            let (agent, cannot_block) = (Arc::clone(&agent), Arc::clone(&cannot_block));
            move |stages| hook.handle(stages, &agent, global.name, &cannot_block)
        });
        let reason = match outcome.unwrap_or_else(|late| Ok(Outcome::Failed(late)))? {
            Outcome::Passed(other) => return other.map_or(Ok(0), |other| pass_on(&other)),
            Outcome::Note { text, is_prompt } => {
                return answer(false, &(), agent.note(&text, is_prompt));
            }
            // A call that has been made gets its step ended by the next one.
            Outcome::Failed(error) if cannot_block.load(Ordering::SeqCst) => {
                say(error);
                return Ok(0);
            }
            Outcome::Denied(denial) => {
                format!("Sandkeep denied this call: {denial}. To change that: {}.", denial.hint)
            }
            Outcome::Failed(error) => {
                format!("Sandkeep blocked this call, since its guard failed: {error}.")
            }
        };
        answer(false, &(), agent.denial(&reason))
    }
}

/// Where the run's supervisor answers, inside a sandbox.
fn supervisor() -> Option<std::net::SocketAddr> {
    env::var(GUARD_VARIABLE).ok()?.parse().ok()
}

fn pass_on(other: &OtherHook) -> Result<u8> {
    let passed = stdout().write_all(&other.stdout).and(stdout().flush());
    passed
        .and(stderr().write_all(&other.stderr))
        .map(|()| other.status)
        .cannot(|| "pass on a hook's reply")
}

fn read_payload() -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    stdin().take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut payload).cannot(|| "read the payload")?;
    Ok(payload)
}

/// `None` if there is an `other` hook, and that leaves the call as it is.
fn understand(
    agent: &Agent,
    payload: &[u8],
    other: Option<&OtherHook>,
) -> Result<Option<HookEvent>> {
    // The agent's shell may have deleted the directory.
    let (cwd, home) = (cwd().unwrap_or_else(|_| "/".into()), home());
    let surroundings = &Surroundings {
        cwd: &cwd,
        home: home.as_deref(),
        resolve: &paths::resolve,
        exists: &Path::exists,
    };
    match other {
        None => {
            let mut event = agent.read_hook(payload, surroundings)?;
            if let HookEvent::Prompt { prompt, .. } = &mut event
                && prompt.position.id.is_none()
            {
                prompt.position.end = prompt
                    .position
                    .transcript
                    .as_deref()
                    .and_then(sandkeep_operations::conversation::end_of);
            }
            Ok(Some(event))
        }
        Some(other) => agent.read_other_hook(payload, other, surroundings),
    }
}

impl Hook {
    fn payload_deadline(&self) -> Duration {
        PAYLOAD_DEADLINE.min(self.deadline)
    }

    /// Sets `cannot_block` once the payload proves not to be one from before a call. It fails only if the other
    /// hook cannot be run.
    fn handle(
        self,
        stages: &Stages,
        agent: &Agent,
        name: Option<SandboxName>,
        cannot_block: &AtomicBool,
    ) -> Result<Outcome> {
        let payload =
            match stages.within(self.payload_deadline(), "no whole payload came", read_payload) {
                Ok(payload) => payload,
                Err(error) => return Ok(Outcome::Failed(error)),
            };
        let understood = |other| {
            stages.within(self.payload_deadline(), "the payload was not understood", || {
                understand(agent, &payload, other)
            })
        };
        let other = match &*self.other {
            [] => None,
            other if matches!(understood(None), Ok(Some(HookEvent::After { .. }))) => {
                // The call's step stays open meanwhile.
                let tell = |has_ended| {
                    supervisor().map(|at| ask_guard(at, &HookEvent::Following { has_ended }))
                };
                let (_, other, _) = (tell(false), user_hook::run(other, &payload), tell(true));
                return Ok(Outcome::Passed(Some(other?)));
            }
            other => Some(user_hook::run(other, &payload)?),
        };
        let event = match understood(other.as_ref()) {
            Ok(Some(event)) => event,
            Ok(None) => return Ok(Outcome::Passed(other)),
            Err(error) => return Ok(Outcome::Failed(error)),
        };
        let is_prompt = matches!(event, HookEvent::Prompt { .. });
        let is_past = matches!(event, HookEvent::After { .. } | HookEvent::Started);
        cannot_block.store(is_prompt || is_past, Ordering::SeqCst);
        Ok(match stages.within(self.deadline, "no verdict came", || self.ask(event, name)) {
            Ok(HookReply::Nothing) => Outcome::Passed(other),
            Ok(HookReply::Note(text)) => Outcome::Note { text, is_prompt },
            Ok(HookReply::Denial(denial)) => Outcome::Denied(denial),
            Err(error) => Outcome::Failed(error),
        })
    }

    fn ask(self, event: HookEvent, name: Option<SandboxName>) -> Result<HookReply> {
        let call = match (supervisor(), event) {
            (Some(address), event) => return ask_guard(address, &event),
            (None, HookEvent::Before(call) | HookEvent::Rewritten { call, .. }) => call,
            (None, _) => return Ok(HookReply::Nothing),
        };
        block_on(async {
            let mut client = daemon::connect(environment()?).await?;
            let mut named = None;
            if let Some(name) = name {
                let sandbox = client.on_any_node().await.call(Named { name }).await?;
                client = client.on_node(&named.insert(sandbox).node);
            }
            let workspace = self.workspace(named.as_ref().map(|sandbox| &*sandbox.workspace))?;
            let sandbox =
                if named.is_some() { named } else { client.find_sandbox(&workspace).await? };
            let patience =
                client.config()?.guard.approval.min(self.deadline.saturating_sub(MARGIN));
            let denial = judge_alone(&client, sandbox.as_ref(), workspace, call, patience).await?;
            Ok(denial.map_or(HookReply::Nothing, HookReply::Denial))
        })
    }

    /// Never the payload's directory, which is the model's choice.
    fn workspace(&self, of_sandbox: Option<&Path>) -> Result<HostPath> {
        let variable = format!("{}_PROJECT_DIR", self.agent.to_uppercase());
        let project = env::var_os(variable).filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let dir = match self.workspace.clone().or(of_sandbox.map(Into::into)).or(project) {
            Some(dir) => dir,
            None => Client::default_workspace(&cwd()?)?.path.to_path_buf(),
        };
        HostPath::new(dir.canonicalize().cannot(|| format!("use the workspace {}", dir.display()))?)
    }
}

impl Approvals {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let client = &context.client;
        let (settled, allow) = match self {
            Self::List => return list(context).await,
            Self::Allow { id, always: true } => {
                (sandkeep_supervisor::allow_always(client, id).await?, true)
            }
            Self::Allow { id, .. } => (client.call(Settle { id, allow: true }).await?, true),
            Self::Deny { id } => (client.call(Settle { id, allow: false }).await?, false),
        };
        let Approval { tool, argument, .. } = &settled;
        let verb = if allow { "Allowed" } else { "Denied" };
        answer(context.json, &settled, format!("{verb} {tool} {argument}"))
    }
}

async fn list(context: &Context) -> Result<u8> {
    let mut waiting = context.client.call(guard::Approvals {}).await?;
    waiting.retain(|one| context.name.as_ref().is_none_or(|name| *name == one.sandbox));
    let mut out = Out::new();
    if context.json {
        out.json(&waiting)?;
        return out.finish();
    }
    if waiting.is_empty() {
        say("no call waits for approval");
    }
    for approval in waiting {
        let Approval { id, sandbox, agent, tool, argument, expires_at, .. } = &approval;
        let (id, call) = (out.paint(YELLOW, id), out.paint(BOLD, format!("{tool} {argument}")));
        let left = expires_at.since(Timestamp::now()).as_secs();
        out.line(format!("{id} {call}  ({agent} in {sandbox}, {left} s left)"))?;
        particulars(&approval).try_for_each(|line| out.line(format!("  {line}")))?;
    }
    out.finish()
}

/// What the call runs, and the rule that asks about it.
pub fn particulars(approval: &Approval) -> impl Iterator<Item = String> {
    let Approval { argument, commands, rule, reason, .. } = approval;
    let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    let runs = commands.iter().filter(move |one| *one != argument).map(|one| format!("runs {one}"));
    let why = if approval.destinations.is_empty() {
        rule.to_string()
    } else {
        "no rule allows it".into()
    };
    runs.chain([printable(format!("{why}{reason}"))])
}
