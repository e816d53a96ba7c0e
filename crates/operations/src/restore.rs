//! What an undo, redo, restore, `accept` or `apply` did, and doing one only as the user has seen it.
//!
//! Each of those is one request to runtime, whose reply is a [`Restored`].

use std::collections::BTreeSet;

use sandkeep_client::Client;
use sandkeep_policy_formats::Difference;
use sandkeep_protocol::runtime::Restored;
use sandkeep_protocol::snapshot::{CompareRepositories, Repositories};
use sandkeep_protocol::{Dir, PathSet};
use sandkeep_types::{HostPath, NodeName, RelPath, Result, RunId, SandboxName, Version};
use serde::Serialize;

use crate::Session;
use crate::changes::{self, Changed, are_the_same};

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
    let changes = changes::list(session.client.changes(*trees, PathSet::ALL, false)).await?;
    let git = match changes.is_empty() {
        true => Ok(Repositories::default()),
        false => session.client.call(CompareRepositories { trees: *trees }).await,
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

pub enum Confirmed {
    Done(Restored),
    /// Nothing was done, since this is no longer what the user agreed to.
    Changed(Restored),
}

/// For a user who has agreed to the changes between `seen`. The workspace may have changed while the
/// question was on the screen. The argument of `request` says whether it is a dry run.
pub async fn confirm(
    client: &Client,
    seen: [Dir; 2],
    request: impl AsyncFn(bool) -> Result<Restored>,
) -> Result<Confirmed> {
    let planned = request(true).await?;
    match are_the_same(client, seen, planned.trees).await? {
        true => request(false).await.map(Confirmed::Done),
        false => Ok(Confirmed::Changed(planned)),
    }
}
