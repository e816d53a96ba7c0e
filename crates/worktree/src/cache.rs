//! What the last scan saw, so that the next can pass over what is unchanged.
//!
//! It is saved across restarts, but is disposable: without it every file is read again.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use sandkeep_tree::{Dir, Entry, Mtime, Node, Skip, Source, read_dir};
use sandkeep_types::Digest;
use serde::{Deserialize, Serialize};

use crate::Totals;
use crate::watcher::Watch;

const MAGIC: &[u8] = b"SKSTAT\0\x01";

pub struct KnownDir {
    pub dir: Dir,
    pub watch: Option<Watch>,
    pub entries: Vec<Known>,
    pub totals: Totals,
    /// Something beneath can change without an event.
    pub needs_look: bool,
}

pub struct Known {
    pub entry: Entry,
    pub detail: Detail,
}

pub enum Detail {
    File(Stamp),
    Dir(Box<KnownDir>),
    None,
}

/// With the size, mode and mtime in the file's node, what tells that a file is unchanged.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub inode: u64,
    pub ctime: Mtime,
    pub trust: Trust,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trust {
    /// Any later write moves its ctime.
    Settled,
    /// It was read within the clock tick of its last change, so a later write may not show.
    Recent,
    /// Someone had it open for writing, perhaps mapped.
    Busy,
}

impl Known {
    /// Whether it can change without the watcher hearing of it.
    pub fn needs_look(&self) -> bool {
        match (&self.entry.node, &self.detail) {
            (Node::File(file), Detail::File(stamp)) => {
                file.link.is_some() || stamp.trust == Trust::Busy
            }
            (_, Detail::Dir(dir)) => dir.needs_look,
            // It is covered again once its tag is gone.
            (node, _) => *node == Node::Skipped(Skip::Cache),
        }
    }
}

/// The tree itself is in the store, so only the stamps are saved, in the tree's order.
#[derive(Serialize, Deserialize)]
struct Saved {
    root: Dir,
    stamps: Vec<(u64, i64, u32, Trust)>,
}

impl KnownDir {
    pub fn new(dir: Dir, watch: Option<Watch>, entries: Vec<Known>) -> Self {
        let mut totals = Totals { entries: entries.len() as u64, bytes: 0 };
        for known in &entries {
            if let Detail::Dir(below) = &known.detail {
                totals.entries += below.totals.entries;
                totals.bytes = totals.bytes.saturating_add(below.totals.bytes);
            } else if let Node::File(file) = &known.entry.node {
                totals.bytes = totals.bytes.saturating_add(file.size);
            }
        }
        Self { dir, watch, needs_look: entries.iter().any(Known::needs_look), entries, totals }
    }

    pub fn watches(&self) -> HashSet<Watch> {
        let mut watches = HashSet::from_iter(self.watch);
        self.visit(&mut |detail| {
            if let Detail::Dir(dir) = detail {
                watches.extend(dir.watch);
            }
        });
        watches
    }

    fn visit(&self, visit: &mut impl FnMut(&Detail)) {
        for known in &self.entries {
            visit(&known.detail);
            if let Detail::Dir(dir) = &known.detail {
                dir.visit(visit);
            }
        }
    }

    pub fn save(&self, path: &Path) -> std::io::Result<()> {
        let mut stamps = Vec::new();
        self.visit(&mut |detail| {
            if let Detail::File(Stamp { inode, ctime, trust }) = *detail {
                stamps.push((inode, ctime.secs, ctime.nanos, trust));
            }
        });
        let body =
            rmp_serde::to_vec(&Saved { root: self.dir, stamps }).map_err(std::io::Error::other)?;
        fs::write(path, [MAGIC, &Digest::of(&body).0, &body].concat())
    }

    /// `is_kept` says whether a tree is still whole in the store.
    pub fn load(path: &Path, source: &dyn Source, is_kept: &dyn Fn(&Dir) -> bool) -> Option<Self> {
        let bytes = fs::read(path).ok()?;
        let (sum, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        if Digest::of(body).0 != *sum {
            return None;
        }
        let saved: Saved = rmp_serde::from_slice(body).ok().filter(|s: &Saved| is_kept(&s.root))?;
        let mut stamps = saved.stamps.into_iter().map(|(inode, secs, nanos, trust)| Stamp {
            inode,
            ctime: Mtime { secs, nanos },
            trust,
        });
        Self::rebuild(source, saved.root, &mut stamps)
    }

    fn rebuild(
        source: &dyn Source,
        dir: Dir,
        stamps: &mut impl Iterator<Item = Stamp>,
    ) -> Option<Self> {
        let entries = read_dir(source, &dir).ok()?;
        let mut known = Vec::with_capacity(entries.len());
        for entry in entries {
            let detail = match &entry.node {
                Node::File(_) => Detail::File(stamps.next()?),
                Node::Dir(below) => Detail::Dir(Box::new(Self::rebuild(source, *below, stamps)?)),
                _ => Detail::None,
            };
            known.push(Known { entry, detail });
        }
        Some(Self::new(dir, None, known))
    }
}
