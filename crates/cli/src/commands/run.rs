use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{IsTerminal, stdin};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use sandkeep_agents::speaks_acp;
use sandkeep_confine::Limits;
use sandkeep_console::{Size, terminal_size};
use sandkeep_operations::caller::{Gathered, NODE_PREFIX, NamedGrants, Whose};
use sandkeep_operations::launch::{self, Purpose, RunRequest};
use sandkeep_operations::paths::{in_sandbox, position};
use sandkeep_operations::runs::EndedRun;
use sandkeep_operations::{acp, block_on, sandboxes};
use sandkeep_policy::{Credential, Destination};
use sandkeep_policy_formats::{allow, key_grants};
use sandkeep_supervisor::{Job, Pin, Publish, RunGrants, Supervisor, check_cwd};
use sandkeep_types::{AgentName, Error, HostPath, IoContext, Result, SandboxName};

use super::held;
use crate::Global;
use crate::context::Context;
use crate::output::{answer, explain};

/// Run a command confined to this project, with a checkpoint before and after
///
/// The command can write the project, a private home and a private /tmp, and read the system and your
/// toolchains. What these options grant lasts for this run only. With --json the command's own output
/// goes to stderr.
///
/// An agent that `sandkeep agents` lists, such as claude, also gets its provider's hosts, your key as a
/// secret, your settings, and hooks that make each tool call a step. Its permission prompts are off.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep run -- claude
  sandkeep run -- cargo test
  sandkeep run --preset npm --publish 3000 -- npm start
  sandkeep run --read ../library --env RUST_LOG=debug --timeout 10m -- make
  sandkeep run --ask --ssh github.com --sign -- claude
  sandkeep run --detach -- claude && sandkeep attach
  sandkeep run --fork try -- ./refactor.sh && sandkeep apply try")]
pub struct Run {
    /// Let the command read this file or directory
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the command write this file or directory. Snapshots and undo cover it too
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Let the command write this file or directory, with no snapshot and no undo
    #[arg(long, value_name = "PATH")]
    write_uncovered: Vec<PathBuf>,
    /// Pass on this environment variable, or set it. With node:NAME, the value is the node's
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<Whose<(OsString, Option<OsString>)>>,
    /// Allow what this preset allows: a built-in one such as npm, or a file
    #[arg(long, value_name = "NAME")]
    preset: Vec<Whose<String>>,
    /// Let the command connect to this host. The port is 443 unless given. localhost:PORT is a port outside
    /// the sandbox
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Destination>,
    /// Hold a connection that no rule allows, and ask you about it. Ctrl-] opens the question
    #[arg(long)]
    ask: bool,
    /// Let git and ssh log in to this host with your keys, which stay outside. It may be an alias in ~/.ssh/config
    #[arg(long, value_name = "HOST[:PORT]")]
    ssh: Vec<Destination>,
    /// Let git sign commits and tags with your key, which stays outside
    #[arg(long)]
    sign: bool,
    /// Resolve this host name to this address. The host must still be allowed
    #[arg(long, value_name = "NAME=IP")]
    add_host: Vec<Pin>,
    /// Keep this variable's value out of the sandbox. The command gets a placeholder, and Sandkeep puts the
    /// value into requests to that host
    #[arg(long, value_name = "VAR@HOST[:PORT]")]
    secret: Vec<Whose<Credential>>,
    /// Make this port of the sandbox reachable on this machine's loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    publish: Vec<Publish>,
    /// Let the command connect to this Unix socket
    #[arg(long, value_name = "PATH")]
    socket: Vec<PathBuf>,
    /// Stop the command after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// Stop the command if it uses more memory than this, such as 512M or 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// Stop the command if it has more processes and threads than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pids: Option<u64>,
    /// Let the command use only this many processors
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Run in a new copy of the project, which `apply` merges back
    #[arg(long, value_name = "NAME")]
    fork: Option<SandboxName>,
    /// Run a long-lived process, such as a dev server. `undo` skips it
    #[arg(long)]
    service: bool,
    /// Exit with 1 if anything was denied, even though the command succeeded
    #[arg(long)]
    fail_on_denial: bool,
    /// Let the command, such as a shell or a script, start this agent with its provider and your key
    #[arg(long, value_name = "AGENT")]
    agent: Vec<AgentName>,
    /// Install no hooks in an agent. It is still confined, but its tool calls are not checked, and the
    /// whole run is one step
    #[arg(long)]
    no_hooks: bool,
    /// Start the command in this directory [default: the current one, or the workspace's top if that is outside]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Run in the background and print the run's id. The run outlives this terminal; see `attach` and
    /// `stop`
    #[arg(long, conflicts_with = "fail_on_denial")]
    detach: bool,
    /// Give a detached run a terminal to `attach` to. It gets one anyway if stdin is a terminal
    #[arg(long, requires = "detach")]
    terminal: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Be an editor's ACP agent, and run the real one confined
///
/// Give this to Zed or another ACP client as the agent's command. It takes the options of `run`, and
/// takes a checkpoint before each prompt. The agent cannot have the editor read, write or run anything.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandkeep acp -- gemini --acp\n  sandkeep acp --preset npm -- claude-agent-acp"
)]
pub struct Acp {
    #[command(flatten)]
    pub run: Run,
}

/// A bare number is seconds, as for `timeout`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.to_owned() };
    let duration = humantime::parse_duration(&text).map_err(|cause| cause.to_string())?;
    if duration.is_zero() { Err("it must be more than zero".into()) } else { Ok(duration) }
}

pub fn size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= ByteSize::mb(1) => Ok(size.0),
        _ => Err("give a size of at least 1M, such as 512M or 2GiB".into()),
    }
}

fn variable(text: OsString) -> Result<Whose<(OsString, Option<OsString>)>, &'static str> {
    let rest = text.as_bytes().strip_prefix(NODE_PREFIX.as_bytes());
    let mut parts =
        rest.unwrap_or(text.as_bytes()).splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    let name = name.ok_or("it lacks a name: give NAME or NAME=VALUE")?;
    Ok(Whose { value: (name.into(), parts.next().map(Into::into)), is_nodes: rest.is_some() })
}

impl Run {
    pub fn execute(self, global: Global) -> Result<u8> {
        if !self.detach && !stdin().is_terminal() && speaks_acp(&self.command) {
            return self.serve_editor(global);
        }
        let supervisor = (!self.detach).then(Supervisor::fork);
        block_on(async {
            let mut context = Context::connect(global).await?;
            let request = self.request(&mut context).await?;
            let Some(supervisor) = supervisor else {
                let terminal = (self.terminal || stdin().is_terminal())
                    .then(|| terminal_size().unwrap_or(Size::USUAL));
                let detached = launch::detach(context.session(), request, terminal).await?;
                return answer(context.json, &detached, detached.run);
            };
            let sandbox = request.job.sandbox.clone();
            let ended = {
                let _diverted = context.json.then(DivertedStdout::new).transpose()?;
                let ended = launch::run(context.session(), supervisor, request.clone()).await?;
                match stdin().is_terminal() {
                    true => {
                        sandkeep_operations::rewind::restart_after_rewinds(
                            context.session(),
                            &request,
                            ended,
                        )
                        .await?
                    }
                    false => ended,
                }
            };
            if context.json {
                answer(true, &ended, "")?;
            } else if let Err(error) = held::offer(&context, &sandbox, &ended.set_aside).await {
                explain(&error);
            }
            Ok(self.status(&ended))
        })
    }

    /// `sandkeep acp`.
    pub fn serve_editor(self, global: Global) -> Result<u8> {
        if self.detach || global.json {
            return Err(Error::usage("an ACP agent's stdin and stdout are the editor's")
                .hint("leave out --detach and --json"));
        }
        block_on(async {
            let mut context = Context::connect(global).await?;
            let request = self.request(&mut context).await?;
            Ok(self.status(&acp::serve(context.session(), request).await?))
        })
    }

    fn status(&self, ended: &EndedRun) -> u8 {
        match ended.exit_code {
            0 if self.fail_on_denial && ended.denied.len() + ended.denied_tools.len() > 0 => 1,
            status => status,
        }
    }

    async fn request(&self, context: &mut Context) -> Result<RunRequest> {
        // A sandbox that is named decides the node. None is made for options that are wrong.
        let named = if context.name.is_some() { context.find().await? } else { None };
        let wishes = NamedGrants {
            env: self.env.clone(),
            secrets: self.secret.clone(),
            presets: self.preset.clone(),
        };
        let Gathered { env, secrets, mut layers, variables } =
            wishes.gather(context.session()).await?;
        layers.extend(self.allow.iter().map(allow).collect::<Result<Vec<_>>>()?);
        if self.sign || !self.ssh.is_empty() {
            layers.push(key_grants(&self.ssh, self.sign)?);
        }
        let mut sandbox = match named {
            Some(sandbox) => sandbox,
            None => context.find_or_create().await?,
        };
        super::policy::offer_trust(context, &sandbox).await?;
        let position = match &self.cwd {
            None => position(&sandbox),
            Some(typed) => {
                in_sandbox(&sandbox, std::slice::from_ref(typed))?.0.pop().unwrap_or_default()
            }
        };
        if let Some(name) = self.fork.clone() {
            if !context.client.is_remote() {
                check_cwd(&position.under(&sandbox.workspace))?;
            }

            sandbox = sandboxes::fork(context.session(), &sandbox, name).await?.sandbox;
            context.name = Some(sandbox.name.clone());
        }
        let job = Job {
            cwd: HostPath::new(position.under(&sandbox.workspace))?,
            grants: RunGrants {
                read: self.read.clone(),
                write: self.write.clone(),
                write_uncovered: self.write_uncovered.clone(),
                sockets: self.socket.clone(),
                env,
            },
            layers,
            secrets,
            variables,
            pins: self.add_host.clone(),
            publish: self.publish.clone(),
            limits: Limits {
                memory: self.memory,
                pids: self.pids,
                timeout: self.timeout,
                cpus: self.cpus,
                disk: None,
            },
            service: self.service,
            asks: self.ask,
            no_hooks: self.no_hooks,
            agents: self.agent.clone(),
            ..Job::new(sandbox, self.command.clone())
        };
        let purpose = if self.fork.is_some() { Purpose::NewFork } else { Purpose::Plain };
        Ok(RunRequest { job, purpose, is_named: context.name.is_some() })
    }
}

/// While this lives, stdout is stderr.
struct DivertedStdout(File);

impl DivertedStdout {
    fn new() -> Result<Self> {
        let divert = || {
            let original = std::io::stdout().as_fd().try_clone_to_owned()?;
            rustix::stdio::dup2_stdout(std::io::stderr())?;
            std::io::Result::Ok(Self(original.into()))
        };
        divert().cannot(|| "send the command's output to stderr")
    }
}

impl Drop for DivertedStdout {
    fn drop(&mut self) {
        let _ = rustix::stdio::dup2_stdout(&self.0);
    }
}
