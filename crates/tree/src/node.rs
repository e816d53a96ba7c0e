use std::num::NonZeroU64;
use std::ops::BitOr;

use sandkeep_types::Digest;
use serde::{Deserialize, Serialize};

pub use sandkeep_types::MAX_DEPTH;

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
        /// As for a [`File`].
        attributes: Option<Digest>,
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
    /// The object that has its [`sandkeep_types::Attributes`], if it has any.
    pub attributes: Option<Digest>,
}

/// The two go together, since an ACL repeats the mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    pub mode: u16,
    pub attributes: Option<Digest>,
}

impl Metadata {
    /// Of a directory that is made only to hold a path.
    pub const PARENT: Self = Self { mode: 0o755, attributes: None };
}

impl File {
    pub fn metadata(&self) -> Metadata {
        Metadata { mode: self.mode, attributes: self.attributes }
    }

    #[must_use]
    pub fn with(self, Metadata { mode, attributes }: Metadata) -> Self {
        Self { mode, attributes, ..self }
    }
}

impl Dir {
    pub fn metadata(&self) -> Metadata {
        Metadata { mode: self.mode, attributes: self.attributes }
    }

    #[must_use]
    pub fn with(self, Metadata { mode, attributes }: Metadata) -> Self {
        Self { mode, attributes, ..self }
    }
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
    /// As for a [`File`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attributes: Option<Digest>,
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
    /// It is another user's, and closed to this one.
    Unreadable,
    /// A file that the store's disk had no room for.
    NoRoom,
    /// The workspace or Sandkeep's own state, within another root.
    Elsewhere,
}

impl Holds {
    pub const NOTHING: Self = Self(0);
    /// An entry named `.git` or `HEAD`.
    pub const GIT: Self = Self(1);
    pub const SKIPPED: Self = Self(2);
    pub const HARD_LINKS: Self = Self(4);
    pub const ATTRIBUTES: Self = Self(8);

    /// Whether everything in `wanted` is here.
    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }

    pub(crate) fn of(name: &[u8], node: &Node) -> Self {
        let named = if matches!(name, b".git" | b"HEAD") { Self::GIT } else { Self(0) };
        let attributes = node.attributes().map_or(Self::NOTHING, |_| Self::ATTRIBUTES);
        named
            | attributes
            | match node {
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

    pub fn attributes(&self) -> Option<Digest> {
        match self {
            Self::File(file) => file.attributes,
            Self::Dir(dir) => dir.attributes,
            Self::Fifo { attributes, .. } => *attributes,
            _ => None,
        }
    }

    /// The same with other attributes, if it is of a kind that has them.
    #[must_use]
    pub fn with_attributes(&self, attributes: Option<Digest>) -> Self {
        match self {
            Self::File(file) => Self::File(File { attributes, ..*file }),
            Self::Dir(dir) => Self::Dir(Dir { attributes, ..*dir }),
            Self::Fifo { mode, .. } => Self::Fifo { mode: *mode, attributes },
            other => other.clone(),
        }
    }

    /// Whether this stands for content that the tree does not hold.
    pub fn is_uncaptured(&self) -> bool {
        matches!(self, Self::Skipped(why) if *why != Skip::Special)
    }

    /// Equal in type, metadata and content. A file's time and other names do not count. Directories
    /// that are not alike may still differ only in those, further down.
    pub fn alike(a: Option<&Self>, b: Option<&Self>) -> bool {
        match (a, b) {
            (Some(Self::File(a)), Some(Self::File(b))) => {
                (a.metadata(), a.size, a.content) == (b.metadata(), b.size, b.content)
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
