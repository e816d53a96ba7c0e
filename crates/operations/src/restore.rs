//! Undo, redo, `accept` and `apply`: doing one, doing it only as the user has seen it, and what it did.

use std::collections::BTreeSet;

use sandkeep_client::Client;
use sandkeep_policy_formats::Difference;
use sandkeep_protocol::runtime::{self, Restored, Steps};
use sandkeep_protocol::snapshot::{CompareRepositories, Repositories};
use sandkeep_protocol::{Dir, PathSet};
use sandkeep_types::{HostPath, NodeName, RelPath, Result, RunId, SandboxId, SandboxName, Version};
use serde::Serialize;

use crate::Session;
use crate::changes::{self, Changed, are_the_same};

/// A change to a sandbox's files, which runtime makes whole or not at all.
#[derive(Clone)]
pub struct Restoration {
    pub sandbox: SandboxId,
    pub kind: RestorationKind,
    /// Go ahead in spite of a conflict.
    pub force: bool,
}

#[derive(Clone)]
pub enum RestorationKind {
    Undo {
        steps: Steps,
        paths: PathSet,
        /// Also what services wrote, and what belongs to no step.
        all: bool,
    },
    Redo,
    /// Bring in the held versions of `paths`: those of `run`, or the newest.
    Accept {
        paths: Vec<RelPath>,
        run: Option<String>,
    },
    /// Merge the sandbox, which is a fork, into its source.
    Apply,
}

pub enum Confirmed {
    Done(Restored),
    /// Nothing was done, since this is no longer what the user agreed to.
    Changed(Restored),
}

impl Restoration {
    pub fn new(sandbox: SandboxId, kind: RestorationKind) -> Self {
        Self { sandbox, kind, force: false }
    }

    /// An undo is refused if some of its changes may be the user's own.
    pub async fn run(&self, client: &Client, dry_run: bool) -> Result<Restored> {
        self.request(client, dry_run, false).await
    }

    /// What it would do, to be shown to a user who may then [confirm](Self::confirm) it.
    pub async fn preview(&self, client: &Client) -> Result<Restored> {
        self.request(client, true, true).await
    }

    /// For a user who has agreed to the changes between `seen`. The workspace may have changed while the
    /// question was on the screen.
    pub async fn confirm(&self, client: &Client, seen: [Dir; 2]) -> Result<Confirmed> {
        let planned = self.preview(client).await?;
        match are_the_same(&client.on_node(&planned.sandbox.node), seen, planned.trees).await? {
            true => self.request(client, false, true).await.map(Confirmed::Done),
            false => Ok(Confirmed::Changed(planned)),
        }
    }

    async fn request(&self, client: &Client, dry_run: bool, confirmed: bool) -> Result<Restored> {
        let Self { sandbox, kind, force } = self.clone();
        match kind {
            RestorationKind::Undo { steps, paths, all } => {
                client
                    .call(runtime::Undo { sandbox, steps, paths, all, force, dry_run, confirmed })
                    .await
            }
            RestorationKind::Redo => client.call(runtime::Redo { sandbox, force, dry_run }).await,
            RestorationKind::Accept { paths, run } => {
                client.call(runtime::Accept { sandbox, paths, run, force, dry_run }).await
            }
            RestorationKind::Apply => {
                client.call(runtime::Apply { fork: sandbox, force, dry_run }).await
            }
        }
    }
}

/// The result as the user gets it. With a dry run, it is what would be done.
#[derive(Serialize)]
pub struct RestoreReport<'a> {
    sandbox: &'a SandboxName,
    workspace: &'a HostPath,
    node: &'a NodeName,
    snapshot: Option<Version>,
    runs: &'a [RunId],
    safety: Option<Version>,
    version: Option<Version>,
    files: Vec<RelPath>,
    pub changes: Vec<Changed>,
    pub git: Repositories,
    moved_bytes: u64,
    container: &'a [HostPath],
    policy: &'a Difference,
    conflicts: &'a [RelPath],
    kept_repositories: &'a [RelPath],
    withheld: &'a [RelPath],
    not_covered: Vec<RelPath>,
    rescued_branches: &'a [RelPath],
    unclaimed: &'a [RelPath],
    writer_unknown: bool,
}

pub async fn report<'a>(session: Session<'_>, restored: &'a Restored) -> Result<RestoreReport<'a>> {
    let Restored { sandbox, notes, trees, .. } = restored;
    // A fork's source may be on another node than the fork.
    let client = &session.client.on_node(&sandbox.node);
    let changes = changes::list(&mut client.changes(*trees, PathSet::ALL, false)).await?;
    let git = match changes.is_empty() {
        true => Ok(Repositories::default()),
        false => client.call(CompareRepositories { trees: *trees }).await,
    };
    // The workspace may have been written by now, so the rest of the report must follow.
    let git = git.inspect_err(|error| {
        session.observer.note(&format!("cannot tell what this does to git: {error}"))
    });
    Ok(RestoreReport {
        sandbox: &sandbox.name,
        workspace: &sandbox.workspace,
        node: &sandbox.node,
        snapshot: restored.snapshot,
        runs: &restored.runs,
        safety: restored.safety,
        version: restored.version,
        files: changes.iter().map(|one| one.path.clone()).collect(),
        changes,
        git: git.unwrap_or_default(),
        moved_bytes: restored.moved_bytes,
        container: &restored.container,
        policy: &restored.policy,
        conflicts: &notes.conflicts,
        kept_repositories: &notes.kept_repositories,
        withheld: &notes.withheld,
        not_covered: not_covered(restored),
        rescued_branches: &notes.rescued,
        unclaimed: &restored.unclaimed,
        writer_unknown: restored.writer_unknown,
    })
}

/// The paths that stay as they are, since no snapshot has their content.
pub fn not_covered(Restored { notes, .. }: &Restored) -> Vec<RelPath> {
    let all: BTreeSet<_> = notes.not_covered.iter().chain(&notes.left_out).cloned().collect();
    all.into_iter().collect()
}
