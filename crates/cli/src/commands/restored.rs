//! Telling what a pass through the restore path did.

use std::collections::BTreeSet;

use sandkeep_client::protocol::PathSet;
use sandkeep_client::protocol::runtime::Restored;
use sandkeep_client::protocol::snapshot::{CompareRepositories, Repositories};
use sandkeep_types::{RelPath, Result, some_of};
use serde_json::json;

use super::policy::{print_difference, report_enforced};
use super::{changes, repositories};
use crate::context::Context;
use crate::output::{Out, say};

pub struct Wording {
    /// Such as `Reverted` and `revert`.
    verb: [&'static str; 2],
    object: String,
    reverse: Reverse,
}

/// How to take it back.
pub enum Reverse {
    Command(&'static str),
    /// By restoring the safety snapshot.
    Safety,
    Needless,
}

impl Wording {
    pub fn new(verb: [&'static str; 2], object: impl ToString, reverse: Reverse) -> Self {
        Self { verb, object: object.to_string(), reverse }
    }
}

pub async fn print(context: &Context, restored: &Restored, wording: Wording) -> Result<u8> {
    let Restored { notes, safety, .. } = restored;
    let changed =
        changes::list(context.client.changes(restored.trees, PathSet::ALL, false)).await?;
    let is_unchanged =
        changed.is_empty() && restored.policy.is_empty() && restored.container.is_empty();
    let git = match changed.is_empty() {
        true => Ok(Repositories::default()),
        false => context.client.call(CompareRepositories { trees: restored.trees }).await,
    };
    // The workspace may have been written by now, so the rest of the report must follow.
    let git = git.inspect_err(|error| say(format!("cannot tell what this does to git: {error}")));
    let git = git.unwrap_or_default();
    let mut out = Out::new();
    if context.json {
        out.json(&json!({
            "sandbox": restored.sandbox.name,
            "workspace": restored.sandbox.workspace,
            "snapshot": restored.snapshot,
            "runs": restored.runs,
            "safety": safety,
            "version": restored.version,
            "files": changed.iter().map(|one| &one.path).collect::<Vec<_>>(),
            "changes": changed,
            "git": git,
            "node": restored.sandbox.node,
            "moved_bytes": restored.moved_bytes,
            "container": restored.container,
            "policy": restored.policy,
            "conflicts": notes.conflicts,
            "kept_repositories": notes.kept_repositories,
            "withheld": notes.withheld,
            "not_covered": not_covered(restored),
            "rescued_branches": notes.rescued,
            "unclaimed": restored.unclaimed,
            "writer_unknown": restored.writer_unknown,
        }))?;
    } else {
        let Wording { verb: [did, to_do], object, .. } = &wording;
        out.line(match (safety.is_some(), is_unchanged) {
            (true, true) => format!("{did} {object}; nothing changed"),
            (true, false) => format!("{did} {object}:"),
            (false, true) => format!("To {to_do} {object} changes nothing"),
            (false, false) => format!("Would {to_do} {object}:"),
        })?;
        changes::print(&mut out, &changed)?;
        repositories::print(&mut out, &git)?;
        changes::print_places(&mut out, &restored.container)?;
        print_difference(&mut out, &restored.policy)?;
    }
    out.flush()?;

    report_enforced(&restored.enforced, restored.policy.is_live())?;
    remarks(context, restored).iter().for_each(say);
    if let Some(safety) = safety.filter(|_| !is_unchanged) {
        let reverse = context.suggest(match wording.reverse {
            Reverse::Command(command) => command.to_owned(),
            Reverse::Safety => format!("snapshot restore {safety}"),
            Reverse::Needless => return out.finish(),
        });
        say(format!("{safety} has the state from before; {reverse} goes back"));
    }
    out.finish()
}

/// What it leaves as it is, or overrides.
pub fn remarks(context: &Context, restored: &Restored) -> Vec<String> {
    let (notes, mut remarks) = (&restored.notes, Vec::new());
    let all = context.suggest("undo --all");
    for (paths, remark) in [
        (&notes.conflicts, "--force overrides later changes in".to_owned()),
        (
            &notes.kept_repositories,
            "some refs or an index stay, as they have moved since, in".to_owned(),
        ),
        (&notes.kept_refs, "those are".to_owned()),
(&notes.withheld, "left as it is, since your own tools would run it:".to_owned()),
        (&notes.rescued, "the fork's files are in place; commit them, and then merge its commits from the new branch".to_owned()),
        (&not_covered(restored), "left as it is, since no snapshot has its content:".to_owned()),
        (
            &restored.unclaimed,
            format!("a service or no step made these changes, so only {all} reverts them:"),
        ),
    ] {
        if !paths.is_empty() {
            remarks.push(format!("{remark} {}", some_of(paths)));
        }
    }
    if restored.writer_unknown && restored.safety.is_none() {
        remarks.push(
            "the run's writes cannot be told from yours, so some of these may be yours".into(),
        );
    }
    if let Some(version) = restored.snapshot.filter(|_| !notes.kept_repositories.is_empty()) {
        let copy = context.suggest(format!("snapshot restore {version} --to NAME"));
        remarks.push(format!("{copy} makes a copy with them as they were"));
    }
    remarks
}

fn not_covered(Restored { notes, .. }: &Restored) -> Vec<RelPath> {
    let all: BTreeSet<_> = notes.not_covered.iter().chain(&notes.left_out).cloned().collect();
    all.into_iter().collect()
}
