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
use sandkeep_client::protocol::runtime::Fork;
use sandkeep_client::read_preset;
use sandkeep_confine::Limits;
use sandkeep_console::Size;
use sandkeep_operations::launch::{self, Purpose, Request};
use sandkeep_policy::{Credential, Destination, Layer};
use sandkeep_policy_formats::{allow, builtin};
use sandkeep_supervisor::{Grants, Job, Pin, Publish, Supervisor};
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, SandboxName};
use serde::Serialize;

use super::attach::terminal_size;
use super::policy::warn_about;
use super::summary::{self, Stderr};
use super::{block_on, held};
use crate::Global;
use crate::context::{Context, position, resolve};
use crate::output::{answer, explain, say};

pub const OWN_FAILURE: u8 = 125;
const USUAL_SIZE: Size = Size { rows: 24, columns: 80 };

/// `run --detach --json`.
#[derive(Serialize)]
struct Detached {
    run: RunId,
}

/// Run a command confined to this project, with a checkpoint before and after
///
/// It can write the project, a private home and a private /tmp, and read the system and your
/// toolchains. What is granted here lasts for this run only. With --json the command's own output
/// goes to stderr.
///
/// claude, codex and gemini also get their provider's hosts, your key as a secret, your settings,
/// and hooks that make each tool call a step. Their permission prompts are off.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep run -- claude
  sandkeep run -- cargo test
  sandkeep run --preset npm --publish 3000 -- npm start
  sandkeep run --read ../library --env RUST_LOG=debug --timeout 10m -- make
  sandkeep run --detach -- claude && sandkeep attach
  sandkeep run --fork try -- ./refactor.sh && sandkeep apply try")]
pub struct Run {
    /// Let it read this file or directory
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let it write this file or directory, which snapshots and undo then cover too
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Let it write this file or directory, with no snapshot and no undo
    #[arg(long, value_name = "PATH")]
    write_uncovered: Vec<PathBuf>,
    /// Pass on this variable, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    env: Vec<(OsString, Option<OsString>)>,
    /// Add this built-in preset, or this preset file
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Let it reach this host, at port 443 unless given. localhost:PORT is this machine's
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Destination>,
    /// Have the proxy find this name at this address. It allows nothing by itself
    #[arg(long, value_name = "NAME=IP")]
    add_host: Vec<Pin>,
    /// Give it a placeholder for this variable, which becomes the value on the way to that host
    #[arg(long, value_name = "VAR@HOST[:PORT]")]
    secret: Vec<Credential>,
    /// Make this port of the sandbox reachable on this machine's loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    publish: Vec<Publish>,
    /// Let it connect to this Unix socket
    #[arg(long, value_name = "PATH")]
    socket: Vec<PathBuf>,
    /// Stop it after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// Stop it if it needs more memory than this, such as 512M or 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// Stop it if it has more processes and threads than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pids: Option<u64>,
    /// Run in a new copy of the project, which `apply` merges back
    #[arg(long, value_name = "NAME")]
    fork: Option<SandboxName>,
    /// Run a long-lived process, such as a dev server. `undo` skips it
    #[arg(long)]
    service: bool,
    /// Exit with 1 if anything was denied, even though the command succeeded
    #[arg(long)]
    fail_on_denial: bool,
    /// Give Claude Code, Codex or Gemini CLI no hooks: the kernel alone confines it, in one step
    #[arg(long)]
    no_hooks: bool,
    /// Start it in this directory, and not in the current one
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Print its id and return. It goes on without this terminal, until it ends or `stop` ends it
    #[arg(long, conflicts_with = "fail_on_denial")]
    detach: bool,
    /// Give a detached run a terminal to `attach` to. It gets one anyway if stdin is a terminal
    #[arg(long, requires = "detach")]
    terminal: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// A bare number is seconds, as for `timeout`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.to_owned() };
    let duration = humantime::parse_duration(&text).map_err(|cause| cause.to_string())?;
    if duration.is_zero() { Err("it must be more than zero".into()) } else { Ok(duration) }
}

fn size(text: &str) -> Result<u64, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= ByteSize::mb(1) => Ok(size.0),
        _ => Err("give a size of at least 1M, such as 512M or 2GiB".into()),
    }
}

fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    let name = name.ok_or("it lacks a name: give NAME or NAME=VALUE")?;
    Ok((name.into(), parts.next().map(Into::into)))
}

impl Run {
    pub fn execute(self, global: Global) -> Result<u8> {
        let supervisor = (!self.detach).then(Supervisor::fork);
        block_on(async {
            let mut context = Context::connect(global).await?;
            let has_terminal = self.detach && !self.terminal && stdin().is_terminal();
            let more = Vec::from_iter(has_terminal.then(|| "--terminal".into()));
            if let Some(status) = context.forward_with(more, !self.detach).await? {
                return Ok(status);
            }
            let job = self.job(&mut context).await?;
            let purpose = if self.fork.is_some() { Purpose::NewFork } else { Purpose::Plain };
            let Some(supervisor) = supervisor else {
                let terminal =
                    (has_terminal || self.terminal).then(|| terminal_size().unwrap_or(USUAL_SIZE));
                let request =
                    Request { job, purpose, is_named: context.name.is_some(), detached: None };
                let run =
                    launch::detach(&context.client, request, terminal, |note| say(note)).await?;
                return answer(context.json, &Detached { run }, run);
            };
            let report = {
                let _diverted = context.json.then(DivertedStdout::new).transpose()?;
                supervisor.run(&context.client, &job, &Stderr).await?
            };
            let ended = summary::tell(&context, &job, purpose, &report)?;
            if context.json {
                answer(true, &ended, "")?;
            } else if let Err(error) = held::offer(&context, &job.sandbox, &ended.set_aside).await {
                explain(&error);
            }
            Ok(match report.end.exit_code() {
                0 if self.fail_on_denial && ended.denied.len() + ended.denied_tools.len() > 0 => 1,
                status => status,
            })
        })
    }

    fn presets(&self) -> Result<Vec<Layer>> {
        let one = |name: &String| match name.contains(['/', '.']) {
            true => read_preset(name.as_ref()).inspect(warn_about).map(|loaded| loaded.layer),
            false => builtin(name),
        };
        self.preset.iter().map(one).collect()
    }

    async fn job(&self, context: &mut Context) -> Result<Job> {
        let presets = self.presets()?;
        let allowed = self.allow.iter().map(allow);
        let layers = presets.into_iter().map(Ok).chain(allowed).collect::<Result<_>>()?;
        let mut sandbox = context.find_or_create().await?;
        let position = match &self.cwd {
            None => position(&sandbox),
            Some(typed) => {
                let path =
                    resolve(&sandbox, std::slice::from_ref(typed))?.0.pop().unwrap_or_default();
                let missing =
                    || Error::usage(format!("--cwd: {} is not a directory", typed.display()));
                path.under(&sandbox.workspace).is_dir().then_some(path).ok_or_else(missing)?
            }
        };
        if let Some(name) = self.fork.clone() {
            let (snapshot, workspace, force, dry_run) = Default::default();
            let (of_present, roots) =
                (true, sandkeep_supervisor::roots_of(&context.client, &sandbox).await);
            let fork = Fork {
                sandbox: sandbox.id,
                snapshot,
                of_present,
                name,
                workspace,
                force,
                dry_run,
                roots,
            };
            sandbox = context.client.call(fork).await?.sandbox;
            context.name = Some(sandbox.name.clone());
        }
        // They are relative to where the user stands, which need not be where the command starts.
        let absolute = |paths: &[PathBuf]| {
            let all = paths.iter().map(std::path::absolute).collect::<Result<_, _>>();
            all.map_err(|cause| Error::usage(format!("cannot use a granted path: {cause}")))
        };
        Ok(Job {
            cwd: HostPath::new(position.under(&sandbox.workspace))?,
            sandbox,
            argv: self.command.clone(),
            grants: Grants {
                read: absolute(&self.read)?,
                write: absolute(&self.write)?,
                write_uncovered: absolute(&self.write_uncovered)?,
                sockets: absolute(&self.socket)?,
                env: self.env.clone(),
            },
            layers,
            secrets: self.secret.clone(),
            pins: self.add_host.clone(),
            publish: self.publish.clone(),
            limits: Limits { memory: self.memory, pids: self.pids, timeout: self.timeout },
            service: self.service,
            no_hooks: self.no_hooks,
            set_up: false,
            id: None,
        })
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
