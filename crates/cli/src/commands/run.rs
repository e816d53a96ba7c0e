use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use rustix::process::{Signal, set_parent_process_death_signal};
use sandkeep_client::protocol::runtime::{Finished, Fork, Sandbox};
use sandkeep_client::read_preset;
use sandkeep_confine::Limits;
use sandkeep_policy::{Credential, Destination, Layer};
use sandkeep_policy_formats::{allow, builtin};
use sandkeep_supervisor::{Audience, Grants, Job, Pin, Publish, Report, Supervisor};
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, SandboxName, count, some_of};
use serde_json::json;

use super::policy::{denials, warn_about};
use super::{block_on, changes, held};
use crate::context::{Context, position};
use crate::output::{Out, explain, quoted, say};
use crate::{Global, progress};

pub const OWN_FAILURE: u8 = 125;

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
    /// The run's id, chosen by the `sandkeep agent` that started it and with which it ends
    #[arg(long, hide = true)]
    candidate: Option<RunId>,
    /// First run the lifecycle commands of a new devcontainer
    #[arg(long, hide = true)]
    set_up: bool,
    /// It is a step of a plan, which is taken back as a whole
    #[arg(long, hide = true)]
    in_plan: bool,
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
        if self.candidate.is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).cannot(|| "watch the parent")?;
        }
        let supervisor = Supervisor::fork();
        block_on(async {
            let mut context = Context::connect(global).await?;
            if let Some(status) = context.forward(true).await? {
                return Ok(status);
            }
            let job = self.job(&mut context).await?;
            let report = {
                let _diverted = context.json.then(DivertedStdout::new).transpose()?;
                supervisor.run(&context.client, &job, &Stderr).await?
            };
            let status = self.tell(&context, &job.sandbox, &report)?;
            let is_users_own = self.candidate.is_none() && !self.set_up && !self.in_plan;
            if let Ok(Finished { event, .. }) = &report.finished
                && is_users_own
                && !context.json
                && let Err(error) = held::offer(&context, &job.sandbox, &event.set_aside).await
            {
                explain(&error);
            }
            Ok(status)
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
        let position = position(&sandbox);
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
            set_up: self.set_up,
            id: self.candidate,
        })
    }

    fn tell(&self, context: &Context, sandbox: &Sandbox, report: &Report) -> Result<u8> {
        report.end.explanation().iter().for_each(explain);
        let Finished { event, moved_aside, denied, denied_tools, not_covered, superseded } = report.finished.as_ref().map_err(|error| {
            say(format!(
                "the command ended with status {}. {} has the workspace from before it; what it \
                 wrote to protected paths is still in place",
                report.end.exit_code(),
                report.started.version
            ));
            Error { kind: sandkeep_types::ErrorKind::Failed, ..error.clone() }
                .context("cannot take the closing checkpoint")
        })?;
        if let [first, rest @ ..] = &*event.set_aside {
            let path = if rest.is_empty() { quoted(first) } else { "PATH".into() };
            say(format!(
                "set aside {}, which your own tools would run; {} brings it in",
                some_of(&event.set_aside),
                context.suggest(format!("accept {path}"))
            ));
        }
        for (path, run) in superseded {
            let accept = context.suggest(format!("accept --run {run} {}", quoted(path)));
            say(format!("an earlier run's {path} was waiting too; {accept} takes that one"));
        }
        moved_aside
            .iter()
            .for_each(|path| say(format!("renamed what a run may not create to {path}")));
        if !not_covered.is_empty() {
            say(format!(
                "no snapshot could hold {}, so an undo leaves that as it is; {} says why",
                some_of(not_covered),
                context.suggest("status")
            ));
        }
        if event.damaged {
            say(format!(
                "the checkpoint from before this run is damaged, so it cannot be undone; {} says more",
                context.suggest("snapshot verify")
            ));
        }
        let files = (event.files > 0).then(|| count(event.files, "file"));
        let repository = (event.git_files > 0).then(|| "the git repository".to_owned());
        let places = event.container.iter().map(changes::place);
        let changed: Vec<_> = files.into_iter().chain(repository).chain(places).collect();
        let changed = match changed.split_last() {
            Some((last, rest @ [_, ..])) => Some(format!("{} and {last}", rest.join(", "))),
            only => only.map(|(only, _)| only.clone()),
        };
        let see = context.suggest(if event.files == 0 { "log" } else { "diff" });
        match (changed, &self.fork) {
            (None, None) => {}
            _ if self.set_up || event.damaged => {}
            (None, Some(fork)) => say(format!("the fork {fork} is in {}", sandbox.workspace)),
            (Some(changed), Some(fork)) => say(format!(
                "changed {changed} in the fork {fork}; {} to see, `sandkeep apply {fork}` to merge",
                if event.files == 0 { see } else { format!("`sandkeep diff {fork}`") }
            )),
            (Some(changed), None) if self.in_plan => say(format!("changed {changed}")),
            (Some(changed), None) if self.service && event.attributed => say(format!(
                "changed {changed}; {} to see, {} to revert",
                context.suggest("log"),
                context.suggest(format!("undo --run {}", event.run))
            )),
            (Some(changed), None) if self.service => {
                say(format!("{changed} changed meanwhile; {} to see", context.suggest("log")));
            }
            (Some(changed), None) => {
                say(format!(
                    "changed {changed}; {see} to see, {} to revert",
                    context.suggest("undo")
                ));
            }
        }
        denials::tell(context, denied, denied_tools);
        if context.json {
            let mut out = Out::new();
            out.json(&json!({
                "sandbox": sandbox.name,
                "workspace": sandbox.workspace,
                "run": event.run,
                "exit_code": report.end.exit_code(),
                "from": report.started.version,
                "version": event.version,
                "files_changed": event.files,
                "git_files_changed": event.git_files,
                "container": event.container,
                "set_aside": event.set_aside,
                "not_covered": not_covered,
                "denied": denied,
                "denied_tools": denied_tools,
            }))?;
            out.finish()?;
        }
        Ok(match report.end.exit_code() {
            0 if self.fail_on_denial && denied.len() + denied_tools.len() > 0 => 1,
            status => status,
        })
    }
}

struct Stderr;

impl Audience for Stderr {
    fn note(&self, text: &str) {
        say(text);
    }

    fn starting(&self) {
        progress::clear();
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
