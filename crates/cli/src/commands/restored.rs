//! Telling what a pass through the restore path did.

use sandkeep_operations::restore::{self, not_covered};
use sandkeep_protocol::runtime::Restored;
use sandkeep_types::{RelPath, Result, some_of};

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
    let mut out = Out::new();
    let remarks = write(&mut out, context, restored, wording).await?;
    out.flush()?;
    report_enforced(&restored.enforced, restored.policy.is_live())?;
    remarks.iter().for_each(say);
    out.finish()
}

/// Returns what is to be said after it.
pub async fn write(
    out: &mut Out,
    context: &Context,
    restored: &Restored,
    wording: Wording,
) -> Result<Vec<String>> {
    let report = restore::report(context.session(), restored).await?;
    let is_unchanged =
        report.changes.is_empty() && restored.policy.is_empty() && restored.container.is_empty();
    if context.json {
        out.json(&report)?;
    } else {
        let Wording { verb: [did, to_do], object, .. } = &wording;
        out.line(match (restored.safety.is_some(), is_unchanged) {
            (true, true) if restored.turn.is_some() => {
                format!("{did} {object}, which changed no file")
            }
            (true, true) => format!("{did} {object}; nothing changed"),
            (true, false) => format!("{did} {object}:"),
            (false, true) => format!("To {to_do} {object} changes nothing"),
            (false, false) => format!("Would {to_do} {object}:"),
        })?;
        changes::print(out, &report.changes, 0)?;
        repositories::print(out, &report.git)?;
        changes::print_places(out, &restored.container)?;
        print_difference(out, &restored.policy)?;
    }
    let way_back = restored.safety.filter(|_| !is_unchanged).and_then(|safety| {
        let reverse = context.suggest(match wording.reverse {
            Reverse::Command(command) => command.to_owned(),
            Reverse::Safety => format!("snapshot restore {safety}"),
            Reverse::Needless => return None,
        });
        Some(format!("{safety} has the state from before; {reverse} goes back"))
    });
    let mut refs = report.git.changed.iter().flat_map(|repository| &repository.difference.refs);
    let moves_remote = refs.any(|change| {
        change.name.starts_with("refs/remotes/") && change.old.is_some() && change.new.is_some()
    });
    let remote = moves_remote
        .then(|| "a remote branch moves only here: what was pushed stays pushed".to_owned());
    Ok(remarks(context, restored).into_iter().chain(remote).chain(way_back).collect())
}

/// What it leaves as it is, or overrides.
pub fn remarks(context: &Context, restored: &Restored) -> Vec<String> {
    let (notes, mut remarks) = (&restored.notes, Vec::new());
    let all = context.suggest("undo --all");
    let (whole, conflicts): (Vec<_>, Vec<_>) =
        notes.conflicts.iter().cloned().partition(|path| notes.kept_repositories.contains(path));
    let in_part = Vec::from_iter(
        notes.kept_repositories.iter().filter(|path| !whole.contains(path)).cloned(),
    );
    let unclaimed = format!("a service or no step made these changes, so only {all} reverts them:");
    let (left_out, uncaptured): (Vec<_>, Vec<_>) =
        not_covered(restored).into_iter().partition(|path| notes.left_out.contains(path));
    let checkout_stays =
        "the checked-out files go, but somebody has committed or staged there, so this stays:";
    let new_branch = "the fork's files are in place; commit them, and then merge its commits \
        from the new branch";
    for (paths, remark) in [
        (&conflicts, "--force overrides later changes in"),
        (&whole, checkout_stays),
        (&in_part, "some refs or the index have moved since, so they are not put back, in"),
        (&notes.kept_refs, "the refs that are not put back:"),
        (&notes.withheld, "left as it is, since your own tools would run it:"),
        (&notes.rescued, new_branch),
        (&left_out, "left as it is, since no snapshot has build caches or excluded paths:"),
        (&uncaptured, "left as it is, since no snapshot has its content:"),
        (&restored.unclaimed, &unclaimed),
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
    if let Some(version) = restored.snapshot.filter(|_| !in_part.is_empty()) {
        // A copy has no granted path.
        remarks.push(match in_part.iter().any(RelPath::is_outside) {
            true => format!(
                "{} puts all back as it was, after a safety snapshot",
                context.suggest(format!("snapshot restore {version}"))
            ),
            false => format!(
                "{} makes a copy with them as they were",
                context.suggest(format!("snapshot restore {version} --to NAME"))
            ),
        });
    }
    remarks
}
