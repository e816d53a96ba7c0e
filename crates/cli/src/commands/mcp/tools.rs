//! What each tool does.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use sandkeep_agents::Agent;
use sandkeep_client::Client;
use sandkeep_client::protocol::runtime::{
    Between, Compare, Fork, Named, Redo, Sandbox, Steps, TakeCheckpoint, Undo,
};
use sandkeep_client::protocol::{PathSet, git_dir_of};
use sandkeep_confine::Limits;
use sandkeep_operations::launch::{self, Purpose, Streams};
use sandkeep_policy::Statement;
use sandkeep_supervisor::{Job, roots_of};
use sandkeep_types::{Error, Result, RunId, SandboxName, Version, some_of};
use tokio::sync::Mutex;

use super::bounds::{Bounds, narrowing, rules_of};
use super::child::{Child, Ended, converse};
use super::excerpt::{Excerpt, LIMIT};
use super::requests::{Action, DEFAULT_TIMEOUT_SECONDS, Request};
use crate::commands::diff::{lines, patch_of};
use crate::commands::undo::nothing_to_undo;
use crate::context::{Context, resolve};

/// Each is a whole copy of the project.
const MAX_FORKS: usize = 16;
const MAX_PATCHED: u64 = 8 << 20;
const TIMED_OUT: u8 = 124;

pub struct Tools {
    client: Client,
    own: Sandbox,
    forks: Mutex<BTreeMap<SandboxName, Made>>,
    /// Held from the check of an undo or redo to its end, so that no other comes between.
    reverting: Mutex<()>,
}

/// A fork that this server made.
struct Made {
    sandbox: Sandbox,
    /// Those of the server's own sandbox at the time.
    rules: Vec<Statement>,
}

pub struct Answer {
    pub text: String,
    pub failed: bool,
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        let hint = error.hint.as_ref().map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        Self { text: format!("{error}{hint}"), failed: true }
    }
}

impl From<Ended> for Answer {
    fn from(Ended { status, stdout, stderr }: Ended) -> Self {
        Self { text: format!("{stdout}{stderr}"), failed: status != 0 }
    }
}

impl Tools {
    pub fn new(client: Client, own: Sandbox) -> Self {
        Self { client, own, forks: Mutex::default(), reverting: Mutex::default() }
    }

    pub fn own(&self) -> &Sandbox {
        &self.own
    }

    pub async fn call(&self, request: Request, stop: impl Future<Output = ()>) -> Result<Answer> {
        let sandbox = &self.sandbox(request.fork).await?;
        let from_top = |paths: Vec<PathBuf>| -> Vec<_> {
            paths.iter().map(|path| sandbox.workspace.join(path)).collect()
        };
        let (child, _turn) = match request.action {
            Action::Run { command, stdin, timeout_seconds } => {
                let seconds = timeout_seconds.map_or(DEFAULT_TIMEOUT_SECONDS, Into::into);
                return run(&self.client, sandbox, command, stdin, seconds, stop).await;
            }
            Action::Diff { step, from, to, paths } => {
                let (paths, between) =
                    (resolve(sandbox, &from_top(paths))?, between(step, from, to)?);
                return self.diff(sandbox, between, paths).await;
            }
            Action::Fork { name } => return self.fork(sandbox, name).await,
            Action::Log { run, paths } => {
                (Child::new(sandbox, &["log"]).option("run", run).operands(from_top(paths)), None)
            }
            Action::Snapshot { label } => {
                let roots = roots_of(&self.client, sandbox).await;
                let taken =
                    self.client.call(TakeCheckpoint { sandbox: sandbox.id, label, roots }).await?;
                return Ok(Answer { text: format!("Created {}", taken.version), failed: false });
            }
            Action::Undo { step, run, paths, dry_run } => {
                let turn = self.reverting.lock().await;
                let child = self.undo(sandbox, step, run, from_top(paths), dry_run).await?;
                (child.flag("dry-run", dry_run), Some(turn))
            }
            Action::Redo { dry_run } => {
                let turn = self.reverting.lock().await;
                let redo = Redo { sandbox: sandbox.id, force: false, dry_run: true };
                let planned = self.client.call(redo).await?;
                Bounds::of(&self.client, sandbox).await?.check(&self.client, &planned).await?;
                (Child::new(sandbox, &["redo"]).flag("dry-run", dry_run), Some(turn))
            }
        };
        child.run(stop).await.map(Answer::from)
    }

    async fn sandbox(&self, fork: Option<SandboxName>) -> Result<Sandbox> {
        let own = self.refreshed(&self.own).await?;
        let Some(name) = fork else { return Ok(own) };
        let forks = self.forks.lock().await;
        let made = forks.get(&name).ok_or_else(|| {
            Error::not_found(format!("this server has made no fork named {name}"))
                .hint("the tool `fork` makes one")
        })?;
        // A fork has its own copy of the policy, in which what the user took away would live on.
        if let Some(change) = narrowing(&made.rules, &rules_of(&self.client, &own).await?) {
            let why = format!("since {name} was made, the project's policy has {change}");
            return Err(
                Error::refused(why).hint("make a new fork; the user can still merge this one")
            );
        }
        self.refreshed(&made.sandbox).await
    }

    /// Its directory may have moved, and its name may be another's by now.
    async fn refreshed(&self, sandbox: &Sandbox) -> Result<Sandbox> {
        let now = self.client.call(Named { name: sandbox.name.clone() }).await?;
        Some(now)
            .filter(|now| now.id == sandbox.id && !now.destroyed)
            .ok_or_else(|| Error::not_found(format!("{} has been destroyed", sandbox.name)))
    }

    async fn fork(&self, of: &Sandbox, name: SandboxName) -> Result<Answer> {
        let mut forks = self.forks.lock().await;
        if forks.len() >= MAX_FORKS {
            return Err(Error::refused(format!("one server makes at most {MAX_FORKS} forks"))
                .hint("use one of them again, after an `undo` there"));
        }
        let rules = rules_of(&self.client, &self.own).await?;
        let (snapshot, workspace, force, dry_run) = Default::default();
        let (sandbox, of_present, roots) = (of.id, true, roots_of(&self.client, of).await);
        let fork = Fork { sandbox, snapshot, of_present, name, workspace, force, dry_run, roots };
        let forked = self.client.call(fork).await?;
        let Sandbox { name, workspace, .. } = &forked.sandbox;
        let start = forked.version.map(|at| format!(", starting at {at}")).unwrap_or_default();
        let text = format!(
            "Made the fork {name} in {workspace}{start}. The user can merge it with `sandkeep \
             apply {name}`, and end it with `sandkeep destroy {name}`."
        );
        forks.insert(name.clone(), Made { sandbox: forked.sandbox, rules });
        Ok(Answer { text, failed: false })
    }

    /// The command for an undo that has passed its check.
    async fn undo(
        &self,
        sandbox: &Sandbox,
        step: Option<Version>,
        run: Option<RunId>,
        paths: Vec<PathBuf>,
        dry_run: bool,
    ) -> Result<Child> {
        let steps = match (step, run) {
            (Some(_), Some(_)) => return Err(Error::usage("give `step` or `run`, not both")),
            (Some(step), None) => Steps::EndingAt(step.to_string()),
            (None, Some(run)) => Steps::OfRun(run.to_string()),
            (None, None) => Steps::Newest,
        };
        let (only, all, force) = (resolve(sandbox, &paths)?, false, false);
        let undo = Undo {
            sandbox: sandbox.id,
            steps,
            paths: only,
            all,
            force,
            dry_run: true,
            confirmed: false,
        };
        let planned = self.client.call(undo).await?;
        let Some(newest) = planned.runs.last() else {
            let (client, name) = (self.client.clone(), Some(sandbox.name.clone()));
            return Err(nothing_to_undo(
                &Context { client, json: false, name, node: None },
                &planned,
            ));
        };
        Bounds::of(&self.client, sandbox).await?.check(&self.client, &planned).await?;
        if planned.writer_unknown && paths.is_empty() && !dry_run {
            return Err(Error::refused("the run's writes cannot be told from the user's")
                .hint("`dry_run` lists the files; give those that the run wrote as `paths`"));
        }
        // By name, since another run may be the newest by now.
        let run = step.is_none().then_some(newest);
        Ok(Child::new(sandbox, &["undo"]).version(step).option("run", run).operands(paths))
    }

    async fn diff(&self, sandbox: &Sandbox, between: Between, paths: PathSet) -> Result<Answer> {
        let (client, bounds) = (&self.client, Bounds::of(&self.client, sandbox).await?);
        let compared = client.call(Compare { sandbox: sandbox.id, between }).await?;
        let mut changes =
            compared.map(|two| client.changes(two.trees, paths, true).within(two.scope));
        let (mut text, mut denied, mut too_large, mut more) =
            (String::new(), vec![], vec![], vec![]);
        while let Some(changes) = &mut changes
            && let Some(change) = changes.next().await?
        {
            if git_dir_of(&change.path).is_some() {
                continue;
            } else if !bounds.can_read(&change.path) {
                denied.push(change.path);
            } else if text.len() >= LIMIT {
                more.push(change.path);
            } else if let Some(patch) = patch_of(client, &change, MAX_PATCHED).await? {
                let mut excerpt = Excerpt::default();
                lines(&patch).for_each(|(_, line)| excerpt.push((line + "\n").as_bytes()));
                text += &excerpt.to_string();
            } else {
                too_large.push(change.path);
            }
        }
        for (paths, why) in [
            (denied, "since the policy denies reading them".to_owned()),
            (too_large, format!("as larger than {} MiB", MAX_PATCHED >> 20)),
            (more, "for length; ask for them with `paths`".to_owned()),
        ] {
            if !paths.is_empty() {
                let _ = writeln!(text, "[sandkeep: left out {why}: {}]", some_of(&paths));
            }
        }
        Ok(Answer {
            text: if text.is_empty() { "No file changed".into() } else { text },
            failed: false,
        })
    }
}

fn between(step: Option<Version>, from: Option<Version>, to: Option<Version>) -> Result<Between> {
    match [step, from, to].map(|version| version.map(|version| version.to_string())) {
        [None, None, None] => Ok(Between::LastRun),
        [Some(step), None, None] => Ok(Between::StepEndingAt(step)),
        [None, Some(from), None] => Ok(Between::SnapshotAndNow(from)),
        [None, Some(from), Some(to)] => Ok(Between::Snapshots(from, to)),
        _ => Err(Error::usage("give `step`, or `from`, or `from` and `to`")),
    }
}

async fn run(
    client: &Client,
    sandbox: &Sandbox,
    command: Vec<String>,
    stdin: String,
    seconds: u32,
    stop: impl Future<Output = ()>,
) -> Result<Answer> {
    let command: Vec<_> = command.into_iter().map(OsString::from).collect();
    if command.is_empty() {
        return Err(Error::usage("`command` needs at least the program"));
    }
    // The name is enough for that, and a run can give it to any file.
    if let Some((agent, _)) = Agent::of_command(&command) {
        return Err(Error::refused(format!(
            "{agent} would be given its provider's hosts and login"
        ))
        .hint("put `env` before it, to run it as any other command"));
    }
    let run = RunId::random()?;
    let limits = Limits { timeout: Some(Duration::from_secs(seconds.into())), ..Limits::default() };
    let job = Job { id: Some(run), limits, ..Job::new(sandbox.clone(), command) };
    let request = launch::Request { job, purpose: Purpose::Plain, is_named: true, detached: None };
    let streams = Streams { stdin: Stdio::piped(), stdout: Stdio::piped(), stderr: Stdio::piped() };
    let mut child = launch::start(client, &request, streams).await?;
    let Ended { status, stdout, stderr } = converse(&mut child.process, &stdin, stop).await?;
    let mut text = format!("exit status {status} (run {run})");
    if status == TIMED_OUT {
        text += "; `timeout_seconds` gives a command longer";
    }
    for (name, excerpt) in [("stdout", stdout), ("stderr", stderr)] {
        if !excerpt.is_empty() {
            let _ = write!(text, "\n--- {name}\n{excerpt}");
        }
    }
    Ok(Answer { text, failed: status != 0 })
}
