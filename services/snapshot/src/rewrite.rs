//! Working out what a workspace should hold, and making it so.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;

use sandkeep_policy::Roots;
use sandkeep_protocol::event::WorkspaceRules;
use sandkeep_protocol::snapshot::{
    Check, Guards, Notes, Plan, Planned, Staged, Sweep, Swept, Write,
};
use sandkeep_protocol::{Doing, Progress, capped};
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_timeline::{Guard, MergeNotes, MergeRules, Protection, Replacement, merge};
use sandkeep_tree::{
    Dir, Draft, File, Mtime, Node, PathSet, chunks, diff, lookup, set, write_file,
};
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
            tree = merge(&draft, [&one.base, &tree, &one.theirs], rules, &mut notes)
                .map_err(refused_if_damaged)?;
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
        };
        Ok(Planned { tree, changed, notes })
    }

    pub fn check(&self, link: &Link, call: Check) -> Result<()> {
        let store = &*self.store.read();
        let draft = draft(store)?;
        let each_file = |visit: &mut dyn FnMut(RelPath, Vec<Digest>)| {
            diff(&draft, [&call.from, &call.to], &PathSet::ALL, None, &mut |change| {
                if let Some(Node::File(file)) = &change.new {
                    let chunks =
                        chunks(store, file).map_err(|error| error.context(&change.path))?;
                    visit(change.path, chunks);
                }
                Ok(ControlFlow::Continue(()))
            })
            .map_err(refused_if_damaged)
        };
        let mut needed = HashSet::new();
        each_file(&mut |_, chunks| needed.extend(chunks))?;
        let progress = |items| link.report(Progress { doing: Doing::Checking, items, bytes: 0 });
        let bad: HashSet<_> = store.verify(needed, &progress)?.into_iter().collect();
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

    pub fn guards(&self, _: &Link, call: Guards) -> Result<Vec<Guard>> {
        let store = &*self.store.read();
        let objects = &Draft::over(store);
        Protection { objects, workspace: &call.workspace, paths: &call.protected }
            .guards(&call.tree)
    }

    pub fn sweep(&self, _: &Link, call: Sweep) -> Result<Option<Swept>> {
        let store = &*self.store.read();
        let objects = &Draft::over(store);
        let protection =
            Protection { objects, workspace: &call.workspace, paths: &call.rules.protected };
        let (mut aside, mut clean, mut paths) = (call.present, call.present, BTreeSet::new());
        let WorkspaceRules { denied, home, .. } = &call.rules;
        let roots =
            Roots { workspace: &call.workspace, home: home.as_ref().unwrap_or(&call.workspace) };
        let is_denied = |path: &RelPath| {
            denied.iter().any(|pattern| pattern.matches(&path.under(&call.workspace), roots))
        };
        let is_denied = (!denied.is_empty()).then_some(&is_denied as &dyn Fn(&RelPath) -> bool);
        for baseline in &call.baselines {
            let mut all = protection.sweep(baseline, &clean)?;
            if let Some(is_denied) = is_denied {
                all.extend(newly_denied(objects, [baseline, &clean], is_denied)?);
            }
            for found in all {
                if !was_asked_for(objects, &call, &found.path)? {
                    clean = set(objects, &clean, &found.path, found.node)?;
                    paths.insert(found.path);
                }
            }
        }
        for Staged { path, mode, is_link, content } in call.staged {
            let node = if is_link {
                Node::Symlink(content.into_boxed_slice())
            } else {
                let (content, size) = write_file(objects, &**content, content.len() as u64)?;
                Node::File(File { mode, size, mtime: Mtime::default(), content, link: None })
            };
            if !Node::alike(lookup(objects, &aside, &path)?.as_ref(), Some(&node)) {
                aside = set(objects, &aside, &path, Some(node))?;
                paths.insert(path);
            }
        }
        if paths.is_empty() {
            return Ok(None);
        }
        save(store, objects)?;
        Ok(Some(Swept { aside, clean, paths: capped(paths) }))
    }
}

/// The paths under a deny that no mount could cover, because the first tree did not have them.
fn newly_denied(
    objects: &Draft,
    trees: [&Dir; 2],
    is_denied: &dyn Fn(&RelPath) -> bool,
) -> Result<Vec<Replacement>> {
    let mut outermost = BTreeSet::new();
    diff(objects, trees, &PathSet::ALL, None, &mut |change| {
        let upward = std::iter::successors(Some(change.path), RelPath::parent);
        outermost.extend(upward.take_while(is_denied).last().filter(|_| change.new.is_some()));
        Ok(ControlFlow::Continue(()))
    })?;
    let mut found = Vec::new();
    for path in outermost {
        if lookup(objects, trees[0], &path)?.is_none() {
            found.push(Replacement { path, node: None });
        }
    }
    Ok(found)
}

/// Whether a restore put at `path` exactly what is there now.
fn was_asked_for(objects: &Draft, call: &Sweep, path: &RelPath) -> Result<bool> {
    let now = lookup(objects, &call.present, path)?;
    for trees in &call.exempt {
        let [before, after] = trees.each_ref().map(|tree| lookup(objects, tree, path));
        if Node::alike(after?.as_ref(), now.as_ref())
            && !Node::alike(before?.as_ref(), now.as_ref())
        {
            return Ok(true);
        }
    }
    Ok(false)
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

fn save(store: &Store, draft: &Draft) -> Result<()> {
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
