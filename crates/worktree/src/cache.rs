//! What the last scan saw, so that the next can pass over what is unchanged.
//!
//! It is saved across restarts, but is disposable: without it every file is read again. Names and
//! digests are in the store already, so little but a stamp for each file is held here.

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use sandkeep_fault::point;
use sandkeep_tree::{Dir, Entry, Mtime, Node, ObjectSource, Skip, read_dir};
use sandkeep_types::Digest;
use serde::{Deserialize, Serialize, Serializer};

use crate::Totals;
use crate::watcher::Watch;

const MAGIC: &[u8] = b"SKSTAT\0\x03";
/// A directory with more entries takes too long to read back for one change.
pub const MAX_LEFT_IN_STORE: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct KnownDir {
    pub dir: Dir,
    #[serde(skip)]
    pub watch: Option<Watch>,
    contents: Contents,
    pub totals: Totals,
    /// Something beneath can change without an event.
    pub needs_look: bool,
}

#[derive(Deserialize)]
#[serde(from = "Box<[Detail]>")]
enum Contents {
    /// In the order of the directory's listing.
    Details(Box<[Detail]>),
    Whole(Vec<Known>),
}

pub struct Known {
    pub entry: Entry,
    pub detail: Detail,
}

#[derive(Serialize, Deserialize)]
pub enum Detail {
    File(Stamp),
    Dir(Box<KnownDir>),
    /// A file that did not fit when the store had this much room.
    Unstored {
        ctime: Mtime,
        room: u64,
    },
    None,
    /// Only within a scan: the name has not been looked at yet, or is gone. Its node means nothing.
    Absent,
}

/// With the size, mode and mtime in the file's node, what tells that a file is unchanged.
#[derive(Clone, Copy, Serialize, Deserialize)]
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
    pub fn absent(name: Box<[u8]>) -> Self {
        Self { entry: Entry { name, node: Node::Skipped(Skip::Special) }, detail: Detail::Absent }
    }

    /// Whether it can change without the watcher hearing of it.
    pub fn needs_look(&self) -> bool {
        match (&self.entry.node, &self.detail) {
            (Node::File(file), Detail::File(stamp)) => {
                file.link.is_some() || stamp.trust == Trust::Busy
            }
            (_, Detail::Dir(dir)) => dir.needs_look,
            // It is covered again once its tag is gone, or there is room.
            (node, _) => matches!(node, Node::Skipped(Skip::Cache | Skip::NoRoom)),
        }
    }
}

impl Contents {
    fn details(&self) -> Vec<&Detail> {
        match self {
            Self::Details(details) => details.iter().collect(),
            Self::Whole(entries) => entries.iter().map(|known| &known.detail).collect(),
        }
    }
}

impl From<Box<[Detail]>> for Contents {
    fn from(details: Box<[Detail]>) -> Self {
        Self::Details(details)
    }
}

impl Serialize for Contents {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.details())
    }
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
        let needs_look = entries.iter().any(Known::needs_look);
        let contents = match entries.len() > MAX_LEFT_IN_STORE {
            true => Contents::Whole(entries),
            false => {
                // Not in place, which would leave the larger allocation behind in pieces.
                let mut details = Vec::with_capacity(entries.len());
                details.extend(entries.into_iter().map(|known| known.detail));
                Contents::Details(details.into())
            }
        };
        Self { dir, watch, contents, totals, needs_look }
    }

    /// `None` if the store has lost the listing.
    pub fn into_entries(self, source: &dyn ObjectSource) -> Option<Vec<Known>> {
        let details = match self.contents {
            Contents::Whole(entries) => return Some(entries),
            Contents::Details(details) => details,
        };
        let entries = read_dir(source, &self.dir).ok().filter(|all| all.len() == details.len())?;
        Some(
            entries
                .into_iter()
                .zip(details)
                .map(|(entry, detail)| Known { entry, detail })
                .collect(),
        )
    }

    pub fn watches(&self) -> HashSet<Watch> {
        let (mut watches, mut pending) = (HashSet::new(), vec![self]);
        while let Some(dir) = pending.pop() {
            watches.extend(dir.watch);
            for detail in dir.contents.details() {
                if let Detail::Dir(below) = detail {
                    pending.push(below);
                }
            }
        }
        watches
    }

    pub fn save(&self, path: &Path) -> std::io::Result<()> {
        let body = rmp_serde::to_vec(self).map_err(std::io::Error::other)?;
        let mut file = fs::File::create(path)?;
        point("save a scan")?;
        [MAGIC, &Digest::of(&body).0, &body].into_iter().try_for_each(|part| file.write_all(part))
    }

    /// `is_kept` says whether a tree is still whole in the store.
    pub fn load(path: &Path, is_kept: &dyn Fn(&Dir) -> bool) -> Option<Self> {
        let bytes = fs::read(path).ok()?;
        let (sum, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        if Digest::of(body).0 != *sum {
            return None;
        }
        rmp_serde::from_slice(body).ok().filter(|saved: &Self| is_kept(&saved.dir))
    }
}
