//! Storing what is in a sandbox's roots.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use sandkeep_config::SnapshotSettings as Config;
use sandkeep_policy::{PathPattern, Roots};
use sandkeep_protocol::snapshot::{Import, Root, Scan, Scanned};
use sandkeep_protocol::transfer::ImportDirectory;
use sandkeep_protocol::{Doing, capped};
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::blocking;
use sandkeep_store::Store;
use sandkeep_timeline::git_dir_of;
use sandkeep_tree::{
    Dir, Entry, File, Mtime, Node, Reach, Skip, lookup, reach, with_roots, write_dir, write_file,
};
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, some_of};
use sandkeep_worktree::{CapturedRoot, Depth, ScanRules, Totals, Tracker, capture_whole};

use crate::compare::skipped;
use crate::journals::without_mount_points;
use crate::manifests::Catalog;
use crate::rewrite::save;
use crate::trackers::{Place, Tracked};
use crate::{Snapshots, draft, report};

/// The most that a granted path may hold when it is first covered. A git directory has no limit.
const MAX_GRANT: Totals = Totals { entries: 200_000, bytes: 5_000_000_000 };

/// One request's scan of all its roots.
struct Capture<'a> {
    snapshots: &'a Snapshots,
    link: &'a Link,
    store: &'a Store,
    config: &'a Config,
    call: &'a Scan,
    /// The tree of the sandbox's newest snapshot.
    newest: Option<Dir>,
    /// For each root, that of the newest snapshot which has any of it.
    newest_with: BTreeMap<HostPath, Dir>,
}

impl Capture<'_> {
    fn all(&self) -> Result<Scanned> {
        let Self { store, call, .. } = *self;
        let workspace = Place::Workspace(call.workspace.clone());
        let captured = self.tracked(
            &workspace,
            &RelPath::root(),
            &call.protected,
            |tracker, rules, depth| {
                tracker.capture(
                    store,
                    ScanRules { always_covered: &call.protected, ..rules },
                    depth,
                    &report(self.link, Doing::Capturing),
                )
            },
        )?;
        let (mut tree, mut totals, mut watched) =
            (captured.root, captured.totals, captured.watched);
        let (mut nodes, mut roots) = (Vec::new(), Vec::new());
        for root in outermost(call) {
            let Some(path) = RelPath::outside(&root.path) else { continue };
            let Some(captured) = self.root(root, &path)? else { continue };
            totals.entries += captured.totals.entries;
            totals.bytes = totals.bytes.saturating_add(captured.totals.bytes);
            watched &= captured.watched;
            nodes.push((path, captured.node));
            roots.push(root.path.clone());
        }
        self.snapshots.trackers.keep_to_budget(1 + call.roots.len());
        if !nodes.is_empty() {
            let objects = &draft(store)?;
            tree = with_roots(objects, tree, nodes)?;
            save(store, objects)?;
        }
        let (tree, mount_points) = without_mount_points(store, &call.workspace, tree, &call.live)?;
        let unstored = skipped(store, &tree)?.into_iter().filter(|one| one.why == Skip::NoRoom);
        Ok(Scanned {
            tree,
            mount_points: capped(mount_points),
            entries: totals.entries,
            bytes: totals.bytes,
            watched,
            exclusions: self.config.exclude.clone(),
            roots,
            unstored: capped(unstored.map(|one| one.path)),
        })
    }

    fn root(&self, root: &Root, path: &RelPath) -> Result<Option<CapturedRoot>> {
        let environment = &self.snapshots.environment;
        let others = [&self.call.workspace, &environment.state_dir, &environment.config_dir];
        let others =
            others.iter().filter_map(|other| RelPath::outside(&other.canonicalize().ok()?));
        let elsewhere: Vec<_> = others.filter(|other| other.starts_with(path)).collect();
        let is_git_directory =
            ["HEAD", "objects", "refs"].iter().all(|name| root.path.join(name).exists());
        self.tracked(&Place::Root(root.path.clone()), path, &elsewhere, |tracker, rules, depth| {
            let always_covered = if is_git_directory { std::slice::from_ref(path) } else { &[] };
            let previous = self.call.previous.or(self.newest_with.get(&root.path).copied());
            let rules = ScanRules { elsewhere: &elsewhere, always_covered, previous, ..rules };
            if root.is_new && !is_git_directory && tracker.exceeds(self.store, rules, MAX_GRANT) {
                return Err(too_large(&root.path));
            }
            tracker.capture_root(self.store, rules, depth, &report(self.link, Doing::Capturing))
        })
    }

    /// Has `capture` use the tracker of `place`, whose path in the tree is `top`. `special` are the
    /// paths that it treats in their own way.
    fn tracked<T>(
        &self,
        place: &Place,
        top: &RelPath,
        special: &[RelPath],
        capture: impl FnOnce(&mut Tracker, ScanRules, Depth) -> Result<T>,
    ) -> Result<T> {
        let Self { snapshots, store, config, call, newest, .. } = *self;
        let (slot, rules) =
            (snapshots.trackers.slot(place), (config.exclude.clone(), special.to_vec()));
        let mut slot = slot.lock();
        let tracked = slot.get_or_insert_with(|| {
            let is_newest = |dir: &Dir| {
                newest.is_some_and(|tree| {
                    lookup(store, &tree, top).is_ok_and(|it| it == Some(Node::Dir(*dir)))
                })
            };
            let is_kept = |dir: &Dir| is_newest(dir) || is_whole(store, dir);
            let (Place::Workspace(path) | Place::Root(path)) = place;
            let tracker =
                Tracker::open(path.clone(), snapshots.trackers.cache_file(place), store, &is_kept);
            Tracked { tracker: tracker.at(top.clone()), rules: rules.clone() }
        });
        let depth = if call.full || tracked.rules != rules { Depth::Full } else { Depth::Watched };
        tracked.rules = rules;
        let excluded = |path: &RelPath| {
            let near = |other: &RelPath| other.starts_with(path) || path.starts_with(other);
            is_excluded(&config.exclude, path, snapshots.home.as_deref())
                && !call.protected.iter().any(near)
        };
        let rules = ScanRules {
            excluded: (!config.exclude.is_empty()).then_some(&excluded),
            previous: call.previous.or(newest),
            max_entries: config.max_entries,
            is_abandoned: &|| self.link.require_wanted().is_err(),
            ..ScanRules::NONE
        };
        capture(&mut tracked.tracker, rules, depth)
            .or_else(|error| self.link.require_wanted().and(Err(error)))
    }
}

/// The roots that lie in no other, nor in the workspace.
fn outermost(call: &Scan) -> impl Iterator<Item = &Root> {
    let is_around = |inner: &Root, outer: &Root| {
        inner.path != outer.path && inner.path.starts_with(&outer.path)
    };
    let outside = call.roots.iter().filter(|root| !root.path.starts_with(&call.workspace));
    outside.filter(move |root| !call.roots.iter().any(|other| is_around(root, other)))
}

fn too_large(path: &HostPath) -> Error {
    let (entries, gigabytes) = (MAX_GRANT.entries, MAX_GRANT.bytes / 1_000_000_000);
    Error::refused(format!("{path} has more than {entries} entries or {gigabytes} GB, which is too much for undo to cover")).hint(format!(
        "grant a smaller directory; or grant it with `--write-uncovered {path}`, or list it under `snapshot.exclude` in config.yaml, \
         and nothing that a run does there can be undone"
    ))
}

impl Snapshots {
    pub async fn scan(self: Arc<Self>, link: Link, call: Scan) -> Result<Scanned> {
        let trees = |all: &Catalog| {
            let with = |root: &Root| Some((root.path.clone(), all.newest_tree_with(&root.path)?));
            (all.newest_tree(), call.roots.iter().filter_map(with).collect())
        };
        let (newest, newest_with) = self.catalogs.read(&link, call.sandbox, trees).await?;
        blocking(move || {
            let (config, store) = (&read_config(&self.environment)?.snapshot, &*self.store.read());
            store.notice_deletions()?;
            Capture {
                snapshots: &self,
                link: &link,
                store,
                config,
                call: &call,
                newest,
                newest_with,
            }
            .all()
        })
        .await
    }

    pub fn import(&self, _: &Link, call: Import) -> Result<Dir> {
        let path = &call.file;
        let file = std::fs::File::open(&**path).cannot(|| format!("read {path}"))?;
        let store = self.store.read();
        let batch = store.batch();
        let (content, size) = write_file(&batch, file, u64::MAX)?;
        let file = File {
            mode: 0o600,
            size,
            mtime: Mtime::default(),
            content,
            link: None,
            attributes: None,
        };
        let name = path.file_name().unwrap_or_default().as_encoded_bytes().into();
        let tree = write_dir(&batch, 0o700, &[Entry { name, node: Node::File(file) }])?;
        batch.commit().map(|()| tree)
    }

    pub fn import_directory(&self, _: &Link, call: ImportDirectory) -> Result<Dir> {
        let (store, directory) = (&*self.store.read(), &call.directory);
        let tree = capture_whole(store, directory)?;
        let lacking = skipped(store, &tree)?.into_iter().filter(|one| one.why != Skip::Special);
        match &*Vec::from_iter(lacking.map(|one| one.path)) {
            [] => Ok(tree),
            paths => Err(Error::refused(format!("cannot store {} of {directory}", some_of(paths)))
                .hint("it is too deep, closed to Sandkeep's user or too large for the disk; remove it, or free some space")),
        }
    }
}

/// Of a git directory only the objects can be left out: the rest has to be examined after a run.
pub fn is_excluded(patterns: &[PathPattern], path: &RelPath, home: Option<&Path>) -> bool {
    let top = Path::new("/");
    // In another root, a relative pattern holds only if it starts with `**`.
    let nowhere = Path::new("");
    let roots = match path.is_outside() {
        true => Roots { workspace: nowhere, home: home.unwrap_or(nowhere) },
        false => Roots { workspace: top, home: top },
    };
    patterns.iter().any(|pattern| pattern.matches(&path.under(top), roots))
        && git_dir_of(path).is_none_or(|git| {
            path.starts_with(&git.join("objects")) || path.starts_with(&git.join("lfs"))
        })
}

pub fn is_whole(store: &Store, root: &Dir) -> bool {
    let mut found = Reach::default();
    reach(store, &RelPath::root(), root, &mut found).is_ok()
        && found.unreadable.is_empty()
        && found.objects.iter().all(|digest| store.contains(digest))
}
