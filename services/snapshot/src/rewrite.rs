//! Working out what a workspace should hold, and making it so.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;

use sandkeep_protocol::snapshot::{Check, Notes, Plan, Planned, Write};
use sandkeep_protocol::{Doing, Progress, capped};
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_timeline::{MergeNotes, MergeRules, merge, merge_marked};
use sandkeep_tree::{Dir, Draft, Node, PathSet, chunks, diff, set};
use sandkeep_types::{Digest, Error, ErrorKind, RelPath, RestoreId, Result, some_of};
use sandkeep_worktree::{Times, is_staging_name, write_back};

use crate::capture::is_excluded;
use crate::compare::count;
use crate::{Snapshots, draft, report};

impl Snapshots {
    pub fn plan(&self, _: &Link, call: Plan) -> Result<Planned> {
        let store = &*self.store.read();
        let (draft, mut notes) = (draft(store)?, MergeNotes::default());
        let mut tree = call.present;
        for one in &call.merges {
            if let Some(restore) = call.leftovers_of {
                tree = without_leftovers(&draft, [&one.base, &tree], restore)?;
            }
            let stays = |path: &RelPath| {
                one.except.iter().any(|kept| path.starts_with(kept))
                    || is_excluded(&one.exclusions, path)
            };
            let any_stays = !one.except.is_empty() || !one.exclusions.is_empty();
            let except = any_stays.then_some(&stays as &dyn Fn(&RelPath) -> bool);
            let rules =
                MergeRules { style: call.style, paths: &one.paths, except, force: call.force };
            let sides = [&one.base, &tree, &one.theirs];
            let merged = match &one.marks {
                None => merge(&draft, sides, rules, &mut notes),
                Some(marks) => merge_marked(&draft, sides, marks, rules, &mut notes),
            };
            tree = merged.map_err(refused_if_damaged)?;
        }
        let changed = count(&draft, [&call.present, &tree]).map_err(refused_if_damaged)?;
        if tree != call.present {
            save(store, &draft)?;
        }
        let listed = |paths: Vec<RelPath>| capped(paths.into_iter().collect::<BTreeSet<_>>());
        let notes = Notes {
            conflicts: listed(notes.conflicts),
            kept_repositories: listed(notes.kept_repositories),
            not_covered: listed(notes.not_covered),
            displaced: listed(if notes.deletes_a_directory { notes.displaced } else { Vec::new() }),
            withheld: Vec::new(),
        };
        Ok(Planned { tree, changed, notes })
    }

    pub fn check(&self, link: &Link, call: Check) -> Result<()> {
        let store = &*self.store.read();
        store.drop_cache();
        let draft = draft(store)?;
        let each_file = |visit: &mut dyn FnMut(RelPath, Vec<Digest>)| {
            diff(&draft, [&call.from, &call.to], &PathSet::ALL, None, &mut |change| {
                // What is overwritten has no other copy afterwards, so that is checked too.
                let mut all = Vec::new();
                for file in [&change.old, &change.new].into_iter().flatten().flat_map(Node::as_file)
                {
                    all.extend(chunks(store, file).map_err(|error| error.context(&change.path))?);
                }
                visit(change.path, all);
                Ok(ControlFlow::Continue(()))
            })
            .map_err(refused_if_damaged)
        };
        let mut needed = HashSet::new();
        each_file(&mut |_, chunks| needed.extend(chunks))?;
        let progress = |items| link.report(Progress { doing: Doing::Checking, items, bytes: 0 });
        let bad: HashSet<_> = store.check(needed, &progress)?.into_iter().collect();
        if bad.is_empty() {
            return Ok(());
        }
        let mut paths = Vec::new();
        each_file(&mut |path, chunks| {
            paths.extend(chunks.iter().any(|chunk| bad.contains(chunk)).then_some(path));
        })?;
        let message = format!("the stored content of {} is damaged or missing", some_of(&paths));
        Err(refused_if_damaged(Error::damaged(message)))
    }

    pub fn write(&self, link: &Link, call: Write) -> Result<()> {
        let store = &*self.store.read();
        let slot = self.trackers.slot(&call.workspace);
        let _no_capture = slot.lock();
        let times = if call.keep_times { Times::Recorded } else { Times::Now };
        let (trees, progress) = (call.trees.each_ref(), report(link, Doing::Writing));
        write_back(store, &call.workspace, trees, times, call.restore, &progress).map_err(
            |failure| {
                // Runtime takes any other kind to mean that nothing has changed.
                let kind =
                    if failure.rolled_back { failure.error.kind } else { ErrorKind::Unavailable };
                Error { kind, ..failure.error }
            },
        )
    }
}

/// The second tree without the temporary names that `restore` has left since the first.
fn without_leftovers(objects: &Draft, trees: [&Dir; 2], restore: RestoreId) -> Result<Dir> {
    let mut leftovers = BTreeSet::new();
    diff(objects, trees, &PathSet::ALL, None, &mut |change| {
        let upward = std::iter::successors(Some(change.path), RelPath::parent);
        leftovers.extend(upward.filter(|path| is_staging_name(path.name(), Some(restore))).last());
        Ok(ControlFlow::Continue(()))
    })?;
    leftovers.iter().try_fold(*trees[1], |tree, path| set(objects, &tree, path, None))
}

pub fn save(store: &Store, draft: &Draft) -> Result<()> {
    let batch = store.batch();
    draft.save(&batch)?;
    batch.commit()
}

fn refused_if_damaged(error: Error) -> Error {
    match error.kind {
        ErrorKind::Damaged => error.context("nothing was changed").hint(
            "`sandkeep snapshot verify` shows which snapshots are whole; restore one of those, or \
             undo only the other paths",
        ),
        _ => error,
    }
}
