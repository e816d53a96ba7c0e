//! Working out what a workspace should hold, and making it so.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use sandkeep_protocol::snapshot::{Check, Notes, PlanMerge, Planned, RefuseInUse, Write};
use sandkeep_protocol::{Doing, Progress, capped};
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_timeline::{
    MergeNotes, MergeRules, database_files, is_database_directory, merge, merge_marked,
    without_new_locks,
};
use sandkeep_tree::{
    Dir, Draft, Editor, FoundEntry, Holds, Node, PathSet, chunks, diff, read_dir, roots, set, walk,
    without_attributes,
};
use sandkeep_types::{Digest, Error, ErrorKind, HostPath, RelPath, RestoreId, Result, some_of};
use sandkeep_worktree::{How, Times, is_staging_name, refuse_files_in_use, write_back};

use crate::capture::is_excluded;
use crate::compare::count;
use crate::trackers::Place;
use crate::{Snapshots, draft, report};

impl Snapshots {
    pub fn plan(&self, _: &Link, call: PlanMerge) -> Result<Planned> {
        let store = &*self.store.read();
        let (draft, mut notes) = (draft(store)?, MergeNotes::default());
        let mut tree = call.present;
        for one in &call.merges {
            if let Some(restore) = call.leftovers_of {
                tree = without_leftovers(&draft, [&one.base, &tree], restore)?;
            }
            let stays = |path: &RelPath| {
                one.except.iter().any(|kept| path.starts_with(kept))
                    || is_excluded(&one.exclusions, path, self.home.as_deref())
            };
            let any_stays = !one.except.is_empty() || !one.exclusions.is_empty();
            let except = any_stays.then_some(&stays as &dyn Fn(&RelPath) -> bool);
            let rules = MergeRules {
                style: call.style,
                paths: &one.paths,
                except,
                force: call.force,
                rescue: one.rescue.as_deref(),
            };
            let base = if one.keeps_attributes {
                without_attributes(&draft, &one.base)?
            } else {
                one.base
            };
            let sides = [&base, &tree, &one.theirs];
            let merged = match &one.marks {
                None => merge(&draft, sides, rules, &mut notes),
                Some(marks) => merge_marked(&draft, sides, marks, rules, &mut notes),
            };
            tree = merged.map_err(refused_if_damaged)?;
        }
        let tree = without_new_locks(&draft, &call.present, tree).map_err(refused_if_damaged)?;
        let changed = count(&draft, [&call.present, &tree]).map_err(refused_if_damaged)?;
        if tree != call.present {
            save(store, &draft)?;
        }
        let listed = |paths: Vec<RelPath>| capped(paths.into_iter().collect::<BTreeSet<_>>());
        let notes = Notes {
            conflicts: listed(notes.conflicts),
            kept_repositories: listed(notes.kept_repositories),
            kept_refs: listed(notes.kept_refs),
            not_covered: listed(notes.not_covered),
            displaced: listed(if notes.deletes_a_directory { notes.displaced } else { Vec::new() }),
            withheld: Vec::new(),
            left_out: listed(notes.left_out),
            rescued: listed(notes.rescued),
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
                let mut all: Vec<_> = [&change.old, &change.new]
                    .into_iter()
                    .flatten()
                    .flat_map(Node::attributes)
                    .collect();
                for file in [&change.old, &change.new].into_iter().flatten().flat_map(Node::as_file)
                {
                    all.extend(
                        chunks(store, file).map_err(|error| error.context(&change.path))?.objects(),
                    );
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

    pub fn refuse_in_use(&self, _: &Link, call: RefuseInUse) -> Result<()> {
        let store = &*self.store.read();
        let (objects, mut files) = (&draft(store)?, BTreeSet::from_iter(call.others));
        let (mut present, mut directories) = (Editor::new(objects, call.trees[0]), BTreeSet::new());
        // Nothing is in use in an empty workspace, however much comes into it.
        let trees = if read_dir(objects, &call.trees[0])?.is_empty() {
            [&call.trees[0]; 2]
        } else {
            call.trees.each_ref()
        };
        diff(objects, trees, &PathSet::ALL, None, &mut |change| {
            directories.extend(change.path.ancestors().skip(1).filter(|it| !it.is_root()));
            // A file that comes back beside a database does as much harm as one that is replaced.
            for path in
                (!change.path.is_root()).then(|| database_files(&change.path)).into_iter().flatten()
            {
                if matches!(present.find(&path)?, FoundEntry::Leaf(Node::File(_))) {
                    files.insert(path);
                }
            }
            Ok(ControlFlow::Continue(()))
        })?;
        // A server may have only its lock open, and write the other files later.
        for path in directories {
            if let Some(Node::Dir(dir)) = present.node(&path)?
                && is_database_directory(&read_dir(objects, &dir)?)
            {
                walk(objects, &path, &dir, Holds::NOTHING, &mut |at, entries| {
                    files.extend(
                        entries
                            .iter()
                            .filter(|it| it.node.as_file().is_some())
                            .map(|it| at.join(&it.name)),
                    );
                    Ok(())
                })?;
            }
        }
        refuse_files_in_use(&call.workspace, &Vec::from_iter(files))
    }

    pub fn write(&self, link: &Link, call: Write) -> Result<()> {
        let store = &*self.store.read();
        let mut places = vec![Place::Workspace(call.workspace.clone())];
        for (path, _) in roots(store, &call.trees[0])? {
            places.push(Place::Root(HostPath::new(path.under(&call.workspace))?));
        }
        let slots: Vec<_> = places.iter().map(|place| self.trackers.slot(place)).collect();
        let mut trackers: Vec<_> = slots.iter().map(|slot| slot.lock()).collect();
        let times = if call.keep_times { Times::Recorded } else { Times::Now };
        let (trees, progress) = (call.trees.each_ref(), report(link, Doing::Writing));
        let how = How { times, like: call.like.as_deref() };
        let written = write_back(store, &call.workspace, trees, how, call.restore, &progress)
            .map_err(|failure| {
                // Runtime takes any other kind to mean that nothing has changed.
                let kind =
                    if failure.rolled_back { failure.error.kind } else { ErrorKind::Unavailable };
                Error { kind, ..failure.error }
            });
        let written = Arc::new(written?);
        for tracked in trackers.iter_mut().flat_map(|slot| slot.as_mut()) {
            tracked.tracker.expect(Arc::clone(&written));
        }
        Ok(())
    }
}

/// The second tree without the temporary names that `restore` has left since the first.
fn without_leftovers(objects: &Draft, trees: [&Dir; 2], restore: RestoreId) -> Result<Dir> {
    let mut leftovers = BTreeSet::new();
    diff(objects, trees, &PathSet::ALL, None, &mut |change| {
        let upward = change.path.ancestors();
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
