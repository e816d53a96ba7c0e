//! Reading what a run's write broker has left: its journal, and the protected files that it held.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use sandkeep_journal::{Directory, HeldFiles, JournalRecord, read_frame};
use sandkeep_protocol::covering;
use sandkeep_protocol::event::Held;
use sandkeep_protocol::snapshot::{Combine, Fold, ImportHeld, Recording};
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_timeline::{Extent, Interval, Piece, combine, extents, fold};
use sandkeep_tree::{
    Dir, Editor, Metadata, Mtime, Node, PathSet, Skip, changes, lookup, read_dir, read_file,
    write_sparse,
};
use sandkeep_types::{Digest, Error, HostPath, IoContext, RelPath, Result};
use sandkeep_worktree::{FileRange, capture_whole, remove_if_empty};

use crate::rewrite::save;
use crate::{Snapshots, draft};

/// A call is put on record just before it is made, so the file's time can be a little later.
const SLACK_SECONDS: i64 = 1;

impl Snapshots {
    pub fn fold(&self, _: &Link, call: Fold) -> Result<Vec<Piece>> {
        let (store, directory) = (&*self.store.read(), directory_of(&call.recording));
        let (records, written) = read_records(&directory, call.range)?;
        let copies = &store_copies(store, &directory, &records)?;
        let last_heard = Mtime { secs: written + SLACK_SECONDS, nanos: 999_999_999 };
        let last_heard = call.is_end_unseen.then_some(last_heard);
        let objects = &draft(store)?;
        let pieces = fold(objects, Interval { trees: call.trees, records, copies, last_heard })?;
        // With nobody else at work, the only piece lies between two trees that are stored already.
        if pieces.iter().flat_map(Piece::all_trees).any(|tree| !call.trees.contains(&tree)) {
            save(store, objects)?;
        }
        Ok(pieces)
    }

    pub fn combine(&self, _: &Link, call: Combine) -> Result<[Dir; 2]> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let trees = combine(objects, &call.pairs)?;
        save(store, objects).map(|()| trees)
    }

    pub fn import_held(&self, _: &Link, call: ImportHeld) -> Result<Option<Held>> {
        let (store, workspace) = (&*self.store.read(), &call.recording.workspace);
        for (files, path) in mount_points(&call.recording) {
            remove_if_empty(workspace, &path)?;
            let marker = files.0.join(HeldFiles::MOUNT_POINT);
            fs::remove_file(&marker).cannot(|| format!("remove {}", marker.display()))?;
        }
        let all = capture_whole(store, &HostPath::new(directory_of(&call.recording).held())?)?;
        let objects = &draft(store)?;
        let mut holds = read_dir(objects, &all)?;
        // They are numbered, and a later one may have taken in an earlier one's files.
        holds.sort_by_key(|hold| hold.name.len());
        let [mut base, mut own] = [(); 2].map(|()| Editor::empty(objects));
        for files in holds.iter().filter_map(|hold| hold.node.as_dir()) {
            let entry = |name: &str| lookup(objects, files, &RelPath::root().join(name));
            let Some(Node::File(name)) = entry(HeldFiles::PATH)? else { continue };
            let path = RelPath::parse(&read_file(objects, &name)?)?;
            let Some(parent) = path.parent() else { continue };
            // It was another run's mount point.
            let is_gone = |node: &Node| {
                node.as_file().is_some_and(|file| file.size == 0)
                    && path.under(workspace).symlink_metadata().is_err()
            };
            let old = entry(HeldFiles::BASE)?.filter(|node| !is_gone(node));
            for (tree, node) in [(&mut base, old), (&mut own, entry(HeldFiles::OWN)?)] {
                // Both have the parents, so that to accept a deletion removes no more than that.
                if tree.node(&parent)?.is_none() {
                    tree.set_directory(&parent, Metadata::PARENT)?;
                }
                tree.set(&path, node)?;
            }
        }
        let trees = [base.tree()?, own.tree()?];
        let changed = changes(objects, trees.each_ref(), &PathSet::ALL)?;
        if changed.is_empty() {
            return Ok(None);
        }
        save(store, objects)?;
        Ok(Some(Held { trees, paths: covering(changed.into_iter().map(|change| change.path)) }))
    }
}

/// `tree` with the mount points of live runs left out, as a socket is, and the paths of those.
pub fn without_mount_points(
    store: &Store,
    workspace: &HostPath,
    tree: Dir,
    live: &[Recording],
) -> Result<(Dir, Vec<RelPath>)> {
    let objects = &draft(store)?;
    let (mut editor, mut found) = (Editor::new(objects, tree), Vec::new());
    for recording in live {
        for (_, path) in mount_points(recording) {
            let path = path.under(&recording.workspace);
            let path = RelPath::within(&path, workspace).or_else(|| RelPath::outside(&path));
            let Some(path) = path.filter(|path| !path.is_root()) else { continue };
            let is_empty = match editor.node(&path)? {
                Some(Node::File(file)) => file.size == 0,
                Some(Node::Dir(_)) => !editor.has_entries(&path, |_| false)?,
                _ => false,
            };
            if is_empty {
                editor.set(&path, Some(Node::Skipped(Skip::Special)))?;
                found.push(path);
            }
        }
    }
    let tree = editor.tree()?;
    if !found.is_empty() {
        save(store, objects)?;
    }
    Ok((tree, found))
}

fn directory_of(recording: &Recording) -> Directory {
    Directory(recording.directory.to_path_buf())
}

/// The held paths at which the broker has put an empty file or directory into the workspace.
fn mount_points(recording: &Recording) -> Vec<(HeldFiles, RelPath)> {
    let holds = fs::read_dir(directory_of(recording).held()).into_iter().flatten().flatten();
    let with_path = |files: HeldFiles| {
        files.0.join(HeldFiles::MOUNT_POINT).symlink_metadata().ok()?;
        let path = RelPath::parse(&fs::read(files.0.join(HeldFiles::PATH)).ok()?).ok()?;
        Some((files, path))
    };
    holds.filter_map(|hold| with_path(HeldFiles(hold.path()))).collect()
}

/// Also says in which second the journal was last written.
fn read_records(directory: &Directory, [from, to]: [u64; 2]) -> Result<(Vec<JournalRecord>, i64)> {
    let path = directory.journal();
    let read = || {
        let mut file = File::open(&path)?;
        let written = file.metadata()?.mtime();
        file.seek(SeekFrom::Start(from))?;
        let mut rest = BufReader::new(file.take(to.saturating_sub(from)));
        let records = std::iter::from_fn(|| read_frame(&mut rest).transpose());
        Ok((records.collect::<std::io::Result<_>>()?, written))
    };
    read().map_err(|cause: std::io::Error| match cause.kind() {
        ErrorKind::InvalidData => Error::damaged(format!("{} is damaged", path.display())),
        _ => Error::io(format!("read {}", path.display()), cause),
    })
}

fn store_copies(
    store: &Store,
    directory: &Directory,
    records: &[JournalRecord],
) -> Result<HashMap<Extent, Digest>> {
    let (wanted, path, mut copies) = (extents(records), directory.contents(), HashMap::new());
    if wanted.is_empty() {
        return Ok(copies);
    }
    let reading = || format!("read {}", path.display());
    let (file, batch) = (File::open(&path).cannot(reading)?, store.batch());
    for extent in wanted {
        let (content, size) = write_sparse(
            &batch,
            FileRange::new(file.as_fd(), extent.offset, extent.size),
            extent.size,
        )?;
        copies.extend((size == extent.size).then_some((extent, content)));
    }
    batch.commit().map(|()| copies)
}
