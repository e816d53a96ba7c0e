use std::num::NonZeroU64;
use std::ops::BitOr;

use sandkeep_types::Digest;
use serde::{Deserialize, Serialize};

/// Directories nested deeper than this are skipped, which bounds every recursion over a tree.
pub const MAX_DEPTH: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: Box<[u8]>,
    pub node: Node,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    File(File),
    Dir(Dir),
    Symlink(Box<[u8]>),
    Fifo {
        mode: u16,
    },
    /// Something is there that the tree does not hold.
    Skipped(Skip),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    pub mode: u16,
    pub size: u64,
    pub mtime: Mtime,
    pub content: Digest,
    /// Shared by the names of one inode, when it has several.
    pub link: Option<NonZeroU64>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Mtime {
    pub secs: i64,
    pub nanos: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dir {
    pub mode: u16,
    pub listing: Digest,
    pub holds: Holds,
}

/// What lies anywhere beneath a directory, so that a search for it can pass the others by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Holds(pub(crate) u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Skip {
    /// A directory tagged with `CACHEDIR.TAG`.
    Cache,
    /// Excluded by the user's configuration.
    Configured,
    /// A socket or a device, which has no content.
    Special,
    TooDeep,
}

impl Holds {
    pub const NOTHING: Self = Self(0);
    /// An entry named `.git` or `HEAD`.
    pub const GIT: Self = Self(1);
    pub const SKIPPED: Self = Self(2);
    pub const HARD_LINKS: Self = Self(4);

    /// Whether everything in `wanted` is here.
    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    pub(crate) fn of(entry: &Entry) -> Self {
        let named = if matches!(&*entry.name, b".git" | b"HEAD") { Self::GIT } else { Self(0) };
        named
            | match &entry.node {
                Node::Dir(dir) => dir.holds,
                Node::Skipped(_) => Self::SKIPPED,
                Node::File(File { link: Some(_), .. }) => Self::HARD_LINKS,
                _ => Self::NOTHING,
            }
    }
}

impl BitOr for Holds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Node {
    pub fn as_dir(&self) -> Option<&Dir> {
        if let Self::Dir(dir) = self { Some(dir) } else { None }
    }

    pub fn as_file(&self) -> Option<&File> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    /// Whether this stands for content that the tree does not hold.
    pub fn is_uncaptured(&self) -> bool {
        matches!(self, Self::Skipped(why) if *why != Skip::Special)
    }

    /// Equal in type, mode and content. A file's time and other names do not count. Directories
    /// that are not alike may still differ only in those, further down.
    pub fn alike(a: Option<&Self>, b: Option<&Self>) -> bool {
        match (a, b) {
            (Some(Self::File(a)), Some(Self::File(b))) => {
                (a.mode, a.size, a.content) == (b.mode, b.size, b.content)
            }
            _ => a == b,
        }
    }
}

/// The node called `name` among sorted `entries`.
pub fn find<'a>(entries: &'a [Entry], name: &[u8]) -> Option<&'a Node> {
    let at = entries.binary_search_by(|entry| (*entry.name).cmp(name)).ok()?;
    Some(&entries[at].node)
}
