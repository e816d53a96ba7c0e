//! What a directory holds, read without any of Sandkeep's code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr};

/// The name, type, mode, content and extended attributes of every entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tree(BTreeMap<PathBuf, Entry>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    /// In octal, with the type.
    mode: String,
    content: Content,
    attributes: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Content {
    None,
    Text(String),
    Hashed { length: usize, hash: u64 },
    Link(PathBuf),
    Unreadable,
}

impl Tree {
    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(Path::new(path))
    }

    pub(crate) fn read(top: &Path) -> Self {
        let (mut entries, mut pending) = (BTreeMap::new(), vec![top.join(".")]);
        while let Some(path) = pending.pop() {
            let metadata = path.symlink_metadata().unwrap();
            let content = if metadata.is_dir() {
                let listing = fs::read_dir(&path);
                listing
                    .map(|all| pending.extend(all.flatten().map(|one| one.path())))
                    .map(|()| Content::None)
            } else if metadata.is_file() {
                fs::read(&path).map(Content::of)
            } else if metadata.is_symlink() {
                fs::read_link(&path).map(Content::Link)
            } else {
                Ok(Content::None)
            };
            let content = content.unwrap_or(Content::Unreadable);
            let entry = Entry {
                mode: format!("{:o}", metadata.mode()),
                content,
                attributes: attributes(&path),
            };
            entries.insert(path.strip_prefix(top).unwrap().to_owned(), entry);
        }
        Self(entries)
    }

    /// `self` with what changed from `base` to `theirs`, path by path. `None` if a path changed on
    /// both sides, or an entry would be left without its directory.
    pub fn merged(&self, base: &Self, theirs: &Self) -> Option<Self> {
        let mut merged = self.0.clone();
        for path in base.changed(theirs) {
            match (self.0.get(path), theirs.0.get(path)) {
                (ours, wanted) if ours == wanted => {}
                (ours, _) if ours != base.0.get(path) => return None,
                (_, Some(wanted)) => drop(merged.insert(path.clone(), wanted.clone())),
                (_, None) => drop(merged.remove(path)),
            }
        }
        let is_directory = |path| merged.get(path).is_some_and(|it| it.mode.starts_with('4'));
        let is_whole = merged.keys().flat_map(|path| path.parent()).all(is_directory);
        is_whole.then_some(Self(merged))
    }

    /// The paths at which the two differ.
    pub fn changed<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a PathBuf> {
        let paths = self.0.keys().chain(other.0.keys());
        paths.filter(|path| self.0.get(*path) != other.0.get(*path)).collect()
    }

    /// One line for each path at which the two differ.
    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let line =
            |path| format!("{path:?} is {:?}, not {:?}", self.0.get(path), expected.0.get(path));
        self.changed(expected).into_iter().map(line).collect()
    }
}

/// The user's own, and POSIX ACLs.
fn attributes(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = Vec::with_capacity(4096);
    let _ = llistxattr(path, spare_capacity(&mut names));
    let read = |name: &str| {
        let mut value = Vec::with_capacity(1 << 16);
        lgetxattr(path, name, spare_capacity(&mut value)).ok()?;
        Some((name.to_owned(), value.as_slice().into()))
    };
    let is_kept = |name: &&str| name.starts_with("user.") || name.starts_with("system.posix_acl");
    String::from_utf8_lossy(&names).split('\0').filter(is_kept).filter_map(read).collect()
}

impl Content {
    fn of(bytes: Vec<u8>) -> Self {
        match str::from_utf8(&bytes) {
            Ok(text) if text.len() <= 100 => Self::Text(text.to_owned()),
            _ => {
                let mut hasher = DefaultHasher::new();
                hasher.write(&bytes);
                Self::Hashed { length: bytes.len(), hash: hasher.finish() }
            }
        }
    }
}
