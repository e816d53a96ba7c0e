//! Reading back the stored copies of files that a run is about to destroy.

use std::collections::HashSet;

use sandkeep_journal::{CopyQuestion, Fingerprint};
use sandkeep_protocol::snapshot::CheckFiles;
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_tree::{Dir, Entry, File, Node, Skip, chunks, lookup, read_dir};
use sandkeep_types::{Digest, RelPath, Result};

use crate::Snapshots;

/// Their fingerprints fit one message.
const MAX_NEIGHBOURS: u32 = 50_000;
/// So many bytes of a file take as long as one more file does.
const BYTES_PER_FILE: u64 = 64 << 10;

impl Snapshots {
    pub fn check_files(
        &self,
        _: &Link,
        CheckFiles { tree, question }: CheckFiles,
    ) -> Result<Vec<Fingerprint>> {
        let (store, CopyQuestion { path, file, neighbours }) = (&*self.store.read(), question);
        let (mut way, mut node) = (Vec::new(), Some(Node::Dir(tree)));
        for name in path.names() {
            let Some(Node::Dir(dir)) = node else { break };
            node = lookup(store, &dir, &RelPath::root().join(name))?;
            way.push((dir, name));
        }
        let mut found =
            Gathered { store, room: neighbours.min(MAX_NEIGHBOURS).into(), files: Vec::new() };
        match node {
            Some(Node::File(file)) => found.add(&path, &file),
            // Nobody wants a copy of these.
            Some(Node::Skipped(Skip::Cache | Skip::Configured)) => return Ok(vec![file]),
            _ => return Ok(Vec::new()),
        }
        for ((dir, name), at) in way.iter().rev().zip(path.ancestors().skip(1)) {
            found.add_all(&at, dir, name)?;
        }

        let needed: HashSet<_> =
            found.files.iter().flat_map(|(_, objects)| objects).copied().collect();
        let bad: HashSet<_> = store.check(needed, &|_| ())?.into_iter().collect();
        let sound = found
            .files
            .into_iter()
            .filter(|(_, objects)| !objects.iter().any(|it| bad.contains(it)));
        Ok(sound.map(|(file, _)| file).collect())
    }
}

struct Gathered<'a> {
    store: &'a Store,
    room: u64,
    files: Vec<(Fingerprint, Vec<Digest>)>,
}

impl Gathered<'_> {
    fn add(&mut self, path: &RelPath, file: &File) {
        if let Ok(chunks) = chunks(self.store, file) {
            let objects = chunks.objects().chain([file.content]).chain(file.attributes);
            self.files.push((
                Fingerprint::of(path, file.size, (file.mtime.secs, file.mtime.nanos)),
                objects.collect(),
            ));
        }
    }

    /// The files beneath `dir` that there is room for, but for those beneath the entry `except`.
    fn add_all(&mut self, at: &RelPath, dir: &Dir, except: &[u8]) -> Result<()> {
        let entries = if self.room > 0 { read_dir(self.store, dir)? } else { Vec::new() };
        for Entry { name, node } in entries.into_iter().filter(|entry| *entry.name != *except) {
            let cost = 1 + node.as_file().map_or(0, |file| file.size / BYTES_PER_FILE);
            let Some(left) = self.room.checked_sub(cost) else { continue };
            self.room = left;
            match node {
                Node::File(file) => self.add(&at.join(name), &file),
                Node::Dir(child) => self.add_all(&at.join(name), &child, b"")?,
                _ => {}
            }
        }
        Ok(())
    }
}
