//! Operations for a client that is trusted no more than a run is, such as a model over MCP.
//!
//! None gives it a grant, a file that a run could not read, or a change that a run could not make.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use sandkeep_client::Client;
use sandkeep_confine::Limits;
use sandkeep_policy::{Policy, Statement};
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::{Between, Named, Redo, Restored, Sandbox, Steps, Undo};
use sandkeep_protocol::snapshot::Change;
use sandkeep_supervisor::Job;
use sandkeep_types::{Error, RelPath, Result, SandboxName};
use tokio::sync::Mutex;

use crate::bounds::{Bounds, narrowing};
use crate::changes::Diff;
use crate::launch::{self, RunRequest};
use crate::runs::EndedRun;
use crate::worker::{Streams, Worker};
use crate::{Session, on_node, sandboxes};

/// Each is a whole copy of the project.
const MAX_FORKS: usize = 16;

/// It reaches one sandbox, and the forks that it has made itself.
pub struct Untrusted {
    client: Client,
    own: Sandbox,
    forks: Mutex<BTreeMap<SandboxName, Made>>,
    /// Held from the check of an undo or redo to its end, so that no other comes between.
    reverting: Mutex<()>,
}

/// A fork that it made.
struct Made {
    sandbox: Sandbox,
    /// Those of its own sandbox at the time.
    rules: Vec<Statement>,
}

/// A diff without the files that a run could not read.
pub struct ReadableDiff<'a> {
    diff: Diff<'a>,
    bounds: Bounds,
    policy: Policy,
    /// Those that were passed over so far.
    pub denied: Vec<RelPath>,
}

impl ReadableDiff<'_> {
    pub async fn next(&mut self) -> Result<Option<Change>> {
        loop {
            match self.diff.next().await? {
                Some(change) if !self.bounds.can_read(&self.policy, &change.path) => {
                    self.denied.push(change.path)
                }
                next => return Ok(next),
            }
        }
    }
}

impl Untrusted {
    pub fn new(client: Client, own: Sandbox) -> Self {
        Self { client, own, forks: Mutex::default(), reverting: Mutex::default() }
    }

    async fn bounds(&self, sandbox: &Sandbox) -> Result<Bounds> {
        on_node::bounds(Session::silent(&self.client, sandbox), sandbox.clone()).await
    }

    async fn rules_of(&self, sandbox: &Sandbox) -> Result<Vec<Statement>> {
        Ok(on_node::policy_in_force(Session::silent(&self.client, sandbox), sandbox.clone())
            .await?
            .summary
            .rules)
    }

    /// Its own sandbox, or one of its forks. The other methods take what this returns.
    pub async fn sandbox(&self, fork: Option<SandboxName>) -> Result<Sandbox> {
        let own = self.refreshed(&self.own).await?;
        let Some(name) = fork else { return Ok(own) };
        let forks = self.forks.lock().await;
        let made = forks.get(&name).ok_or_else(|| {
            Error::not_found(format!("this server has made no fork named {name}"))
                .hint("the tool `fork` makes one")
        })?;
        // A fork has its own copy of the policy, in which what the user took away would live on.
        if let Some(change) = narrowing(&made.rules, &self.rules_of(&own).await?) {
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

    pub async fn fork(&self, of: &Sandbox, name: SandboxName) -> Result<Restored> {
        let mut forks = self.forks.lock().await;
        if forks.len() >= MAX_FORKS {
            return Err(Error::refused(format!("one server makes at most {MAX_FORKS} forks"))
                .hint("use one of them again, after an `undo` there"));
        }
        let rules = self.rules_of(&self.own).await?;
        let forked = sandboxes::fork(Session::silent(&self.client, of), of, name).await?;
        forks.insert(forked.sandbox.name.clone(), Made { sandbox: forked.sandbox.clone(), rules });
        Ok(forked)
    }

    pub async fn start_run(
        &self,
        sandbox: &Sandbox,
        command: Vec<OsString>,
        timeout: Duration,
        streams: Streams,
    ) -> Result<Worker<EndedRun>> {
        if command.is_empty() {
            return Err(Error::usage("`command` needs at least the program"));
        }
        let limits = Limits { timeout: Some(timeout), ..Limits::default() };
        launch::start(
            &self.client,
            RunRequest::new(Job {
                limits,
                is_untrusted: true,
                ..Job::new(sandbox.clone(), command)
            }),
            streams,
        )
        .await
    }

    pub async fn diff(
        &self,
        sandbox: &Sandbox,
        between: Between,
        paths: PathSet,
    ) -> Result<ReadableDiff<'_>> {
        let bounds = self.bounds(sandbox).await?;
        let diff = Diff::new(&self.client, sandbox, between, paths).await?;
        Ok(ReadableDiff { diff, policy: bounds.policy()?, bounds, denied: Vec::new() })
    }

    /// The result names no run if there is nothing to undo.
    pub async fn undo(
        &self,
        sandbox: &Sandbox,
        steps: Steps,
        paths: PathSet,
        dry_run: bool,
    ) -> Result<Restored> {
        let _alone = self.reverting.lock().await;
        let mut undo = Undo { paths, ..Undo::new(sandbox.id, steps) };
        let planned = self.client.call(Undo { dry_run: true, ..undo.clone() }).await?;
        let Some(newest) = planned.runs.last() else { return Ok(planned) };
        self.bounds(sandbox).await?.check(&self.client, &planned).await?;
        if dry_run {
            return Ok(planned);
        } else if planned.writer_unknown && undo.paths.0.is_empty() {
            return Err(Error::refused("the run's writes cannot be told from the user's")
                .hint("`dry_run` lists the files; give those that the run wrote as `paths`"));
        }
        // By name, since another run may be the newest by now.
        if undo.steps == Steps::Newest {
            undo.steps = Steps::OfRun(newest.to_string());
        }
        self.client.call(undo).await
    }

    pub async fn redo(&self, sandbox: &Sandbox, dry_run: bool) -> Result<Restored> {
        let _alone = self.reverting.lock().await;
        let redo = |dry_run| self.client.call(Redo { sandbox: sandbox.id, force: false, dry_run });
        let planned = redo(true).await?;
        self.bounds(sandbox).await?.check(&self.client, &planned).await?;
        if dry_run { Ok(planned) } else { redo(false).await }
    }
}
