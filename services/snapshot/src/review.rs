//! A change as a person reads it: what git ignores is only counted, and what deserves a look is named.

use std::collections::{BTreeMap, HashSet};
use std::ops::ControlFlow;

use sandkeep_protect::Concern;
use sandkeep_protocol::review::{DiffFolded, FoldedPage, Ignored, Review, ReviewTrees};
use sandkeep_protocol::snapshot::DiffTrees;
use sandkeep_rpc::Link;
use sandkeep_timeline::{git_dir_of, is_index_refresh};
use sandkeep_tree::{Dir, Node, ObjectSource, PathSet, TreeChange, diff, read_file};
use sandkeep_types::{Digest, RelPath, Result};

use crate::ignore::GitView;
use crate::{Snapshots, draft};

/// With more directories than this on one page, the further ones are counted at the top.
const MAX_DIRECTORIES: usize = 500;
/// Ignored directories that a tool makes again.
const REGENERATED: &str = ".cache .gradle .mypy_cache .next .nuxt .pytest_cache .ruff_cache .tox .turbo .venv __pycache__ build coverage dist node_modules out target venv";
/// No more of a file is read to judge it.
const MAX_JUDGED: u64 = 8 << 20;

struct Folder<'a> {
    git: GitView<'a>,
    /// Only its index is asked.
    afterwards: GitView<'a>,
    groups: BTreeMap<RelPath, Ignored>,
    /// The ignored directory of the last change, which most likely holds the next too.
    last: Option<RelPath>,
    /// The same, if git tracks nothing in it afterwards.
    last_untracked: Option<RelPath>,
}

impl<'a> Folder<'a> {
    fn new(source: &'a dyn ObjectSource, rules: Dir, afterwards: Dir) -> Self {
        let [git, afterwards] = [rules, afterwards].map(|tree| GitView::new(source, tree));
        Self { git, afterwards, groups: BTreeMap::new(), last: None, last_untracked: None }
    }

    /// Counts `change` if it is ignored. Returns what the rule has matched then.
    fn fold(&mut self, TreeChange { path, old, new }: &TreeChange) -> Option<RelPath> {
        let is_directory = matches!(new.as_ref().or(old.as_ref()), Some(Node::Dir(_)));
        let matched = match self.last.take().filter(|last| path.starts_with(last)) {
            Some(last) => last,
            None => {
                self.git.ignored_by(path, is_directory).filter(|it| git_dir_of(it).is_none())?
            }
        };
        let is_tracked = |git: &mut GitView| {
            git.index(&matched)
                .map(|(index, top)| index.has(top.join_all(&path.after(&matched)).as_bytes()))
        };
        let is_known = old.is_none() && self.last_untracked.as_ref() == Some(&matched);
        if !is_known {
            if old.is_some() && is_tracked(&mut self.git) != Some(false)
                || is_tracked(&mut self.afterwards) == Some(true)
            {
                return None;
            }
            let has_any = self
                .afterwards
                .index(&matched)
                .is_some_and(|(index, top)| index.has_beneath(top.as_bytes()));
            self.last_untracked = (!has_any).then(|| matched.clone());
        }
        let is_alone = matched == *path && !is_directory;
        // Those at the top, such as `.env`, are each worth a line.
        let mut directory = path
            .parent()
            .filter(|parent| is_alone && !parent.is_root())
            .unwrap_or_else(|| matched.clone());
        if self.groups.len() >= MAX_DIRECTORIES && !self.groups.contains_key(&directory) {
            directory = RelPath::root();
        }
        let first = || Ignored {
            path: matched.clone(),
            is_directory: !is_alone,
            added: 0,
            modified: 0,
            deleted: 0,
        };
        let group = self.groups.entry(directory.clone()).or_insert_with(first);
        if group.count() == 1 {
            (group.path, group.is_directory) = (directory, true);
        }
        match (old, new) {
            (None, _) => group.added += 1,
            (_, None) => group.deleted += 1,
            _ => group.modified += 1,
        }
        self.last = Some(matched.clone()).filter(|_| !is_alone);
        Some(matched)
    }
}

/// Tells a file that was moved from one that was deleted.
struct Moves<'a> {
    source: &'a dyn ObjectSource,
    trees: [Dir; 2],
    /// What the changed paths have afterwards. It is gathered at the first deletion.
    arrived: Option<HashSet<Digest>>,
}

impl Moves<'_> {
    /// By its content, or by its name if it is empty.
    fn identity(path: &RelPath, node: Option<&Node>) -> Option<Digest> {
        let file = node?.as_file()?;
        Some(if file.size == 0 { Digest::of(&[b"/", path.name()].concat()) } else { file.content })
    }

    fn is_moved(&mut self, TreeChange { path, old, new }: &TreeChange) -> Result<bool> {
        let Some(gone) = Self::identity(path, old.as_ref().filter(|_| new.is_none())) else {
            return Ok(false);
        };
        if self.arrived.is_none() {
            let mut arrived = HashSet::new();
            diff(self.source, self.trees.each_ref(), &PathSet::ALL, None, &mut |change| {
                let new = change.new.as_ref().filter(|_| git_dir_of(&change.path).is_none());
                arrived.extend(Self::identity(&change.path, new));
                Ok(ControlFlow::Continue(()))
            })?;
            self.arrived = Some(arrived);
        }
        Ok(self.arrived.as_ref().is_some_and(|arrived| arrived.contains(&gone)))
    }
}

impl Snapshots {
    pub fn diff_folded(&self, _: &Link, call: DiffFolded) -> Result<FoldedPage> {
        let DiffFolded { trees, paths, after, contents, scope, rules, limit } = call;
        let store = &*self.store.read();
        let objects = draft(store)?;
        let mut folder = Folder::new(&objects, rules, trees[1]);
        let (limit, mut seen) = (limit.unwrap_or(u64::MAX), 0);
        let is_listed = &mut |change: &TreeChange| {
            scope.covers(&change.path)
                && folder.fold(change).is_none()
                && (git_dir_of(&change.path).is_some() || {
                    seen += 1;
                    seen <= limit
                })
        };
        let page = crate::compare::page(
            &objects,
            &DiffTrees { trees, paths, after, contents },
            is_listed,
        )?;
        Ok(FoldedPage {
            page,
            ignored: folder.groups.into_values().collect(),
            unlisted: seen.saturating_sub(limit),
        })
    }

    pub fn review(&self, _: &Link, call: ReviewTrees) -> Result<Review> {
        let store = &*self.store.read();
        let objects = draft(store)?;
        let (mut folder, mut review) =
            (Folder::new(&objects, call.rules, call.trees[1]), Review::default());
        let mut moves = Moves { source: &objects, trees: call.trees, arrived: None };
        let mut counts = BTreeMap::<Concern, usize>::new();
        diff(&objects, call.trees.each_ref(), &call.paths, None, &mut |change| {
            if !call.scope.covers(&change.path) {
                return Ok(ControlFlow::Continue(()));
            } else if git_dir_of(&change.path).is_some() {
                review.git_files += u64::from(!is_index_refresh(&objects, &change)?);
                return Ok(ControlFlow::Continue(()));
            }
            let ignored_by = folder.fold(&change);
            review.files += 1;
            review.ignored_files += u64::from(ignored_by.is_some());
            let has_room = |concern| {
                counts.get(&concern).is_none_or(|count| *count < Review::MAX_OF_A_CONCERN)
            };
            let found = match ignored_by.filter(|it| *it != change.path) {
                _ if moves.is_moved(&change)? => Vec::new(),
                None => Vec::from_iter(
                    concerns(&objects, &mut folder.git, &change, &has_room)
                        .into_iter()
                        .map(|it| (it, change.path.clone())),
                ),
                // What lies in an ignored directory is often the only copy.
                Some(directory) => {
                    let is_lost = change.new.is_none()
                        && !REGENERATED.split(' ').any(|it| it.as_bytes() == directory.name());
                    Vec::from_iter(
                        (is_lost && has_room(Concern::DeletedUnsaved))
                            .then_some((Concern::DeletedUnsaved, directory)),
                    )
                }
            };
            for one in found
                .into_iter()
                .filter(|one| review.concerns.last() != Some(one))
                .collect::<Vec<_>>()
            {
                *counts.entry(one.0).or_default() += 1;
                review.concerns.push(one);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        review.concerns.sort();
        let mut bytes = 0;
        review.concerns.retain(|(_, path)| {
            bytes += path.as_bytes().len();
            bytes < Review::MAX_CONCERN_BYTES
        });
        review.ignored = folder.groups.into_values().collect();
        Ok(review)
    }
}

fn concerns(
    source: &dyn ObjectSource,
    git: &mut GitView,
    change: &TreeChange,
    has_room: &dyn Fn(Concern) -> bool,
) -> Vec<Concern> {
    let content = |node: &Option<Node>| match node {
        Some(Node::File(file)) if file.size <= MAX_JUDGED => read_file(source, file).ok(),
        _ => None,
    };
    let is_executable =
        |node: &Option<Node>| matches!(node, Some(Node::File(file)) if file.mode & 0o111 != 0);
    let TreeChange { path, old, new } = change;
    let mut found = match (old, new) {
        (Some(Node::File(_)), None) if has_room(Concern::DeletedUnsaved) => {
            let is_staged = git.index(path).is_some_and(|(index, inner)| {
                index.has(inner.as_bytes())
                    && content(old).is_none_or(|it| index.has_content(inner.as_bytes(), &it))
            });
            Vec::from_iter((!is_staged).then_some(Concern::DeletedUnsaved))
        }
        (_, None | Some(Node::Dir(_))) => Vec::new(),
        _ if path.name() == b"package.json" => Concern::of_package(
            [old, new].map(|it| content(it).unwrap_or_default()).each_ref().map(Vec::as_slice),
        ),
        _ => Vec::from_iter(
            Concern::of_name(path)
                .or((is_executable(new) && !is_executable(old)).then_some(Concern::NewExecutable)),
        ),
    };
    found.retain(|concern| has_room(*concern));
    found
}
