use std::ffi::OsStr;
use std::fmt;
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result, printable};

/// An entry by which a directory is a Python or conda environment. Some tools tag those as build
/// caches, but people install into them and edit them, so snapshots hold them.
pub const ENVIRONMENT_MARKERS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];

/// A path within a workspace: any bytes, with no empty, `.` or `..` part. Empty is the top.
///
/// A path within one of the sandbox's other roots is absolute. Its first name is [`Self::HOST`].
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RelPath(Vec<u8>);

impl RelPath {
    /// No real entry can have this name.
    pub const HOST: &[u8] = b"/";

    pub const fn root() -> Self {
        Self(Vec::new())
    }

    pub fn new(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        if bytes.is_empty() || bytes.split_str("/").all(Self::is_name) {
            Ok(Self(bytes.to_vec()))
        } else {
            Err(Error::usage(format!("{} is not a path within the workspace", printable(bytes))))
        }
    }

    /// The absolute `path`, which lies outside the workspace and has no link or `..` in it.
    pub fn outside(path: &Path) -> Option<Self> {
        let path: PathBuf = path.components().collect();
        Self::parse(path.as_os_str().as_bytes()).ok().filter(Self::is_outside)
    }

    /// The name of `path` in a sandbox that has this workspace and these other `roots`.
    pub fn covered(path: &Path, workspace: &Path, roots: &[HostPath]) -> Option<Self> {
        let in_root =
            || roots.iter().find(|root| path.starts_with(root)).and_then(|_| Self::outside(path));
        Self::within(path, workspace).or_else(in_root)
    }

    /// The reverse of [`Self::as_bytes`]. Unlike [`Self::new`], it takes an absolute path.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        match bytes.strip_prefix(Self::HOST) {
            Some(rest) => Self::new(rest).map(|_| Self(bytes.into())),
            None => Self::new(bytes),
        }
    }

    pub fn is_outside(&self) -> bool {
        self.0.starts_with(Self::HOST)
    }

    /// Whether `name` can be the name of one entry in a directory.
    pub fn is_name(name: &[u8]) -> bool {
        !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
    }

    /// `name` must be the name of a directory entry.
    #[must_use]
    pub fn join(&self, name: impl AsRef<[u8]>) -> Self {
        let name = name.as_ref();
        debug_assert!(Self::is_name(name) || self.is_root() && name == Self::HOST);
        let separator: &[u8] = if self.is_root() || self.0 == Self::HOST { b"" } else { b"/" };
        Self([&self.0, separator, name].concat())
    }

    /// Where `text` leads from this directory, by its spelling alone. `None` if it leaves
    /// `workspace`.
    pub fn resolve(&self, text: &[u8], workspace: &Path) -> Option<Self> {
        let whole = self.under(workspace).join(OsStr::from_bytes(text));
        let mut normal = PathBuf::new();
        for part in whole.components() {
            match part {
                std::path::Component::ParentDir => drop(normal.pop()),
                part => normal.push(part),
            }
        }
        Self::within(&normal, workspace)
    }

    /// The part of `path` beneath `workspace`.
    pub fn within(path: &Path, workspace: &Path) -> Option<Self> {
        Self::new(path.strip_prefix(workspace).ok()?.as_os_str().as_bytes()).ok()
    }

    pub fn under(&self, workspace: &Path) -> PathBuf {
        if self.is_root() {
            workspace.to_owned()
        } else {
            workspace.join(OsStr::from_bytes(&self.0))
        }
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        let names = self.0.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        self.is_outside().then_some(Self::HOST).into_iter().chain(names)
    }

    /// The last part; empty for the top.
    pub fn name(&self) -> &[u8] {
        let name = self.0.rsplit_once_str("/").map(|(_, name)| name);
        name.filter(|name| !name.is_empty()).unwrap_or(&self.0)
    }

    pub fn parent(&self) -> Option<Self> {
        let parent = match &self.0[..self.0.len() - self.name().len()] {
            [parent @ .., b'/'] if !parent.is_empty() => parent,
            parent => parent,
        };
        (!self.is_root()).then(|| Self(parent.to_vec()))
    }

    /// Itself, and each path above it up to the top.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), Self::parent)
    }

    /// `inner`, taken to start at this directory.
    #[must_use]
    pub fn join_all(&self, inner: &Self) -> Self {
        inner.names().fold(self.clone(), |at, name| at.join(name))
    }

    /// What follows `ancestor`, which must be one.
    #[must_use]
    pub fn after(&self, ancestor: &Self) -> Self {
        self.names().skip(ancestor.names().count()).fold(Self::root(), |at, name| at.join(name))
    }

    /// Whether this is `ancestor` or lies beneath it.
    pub fn starts_with(&self, ancestor: &Self) -> bool {
        let ends_name = |rest: &[u8]| matches!(rest, [] | [b'/', ..]) || ancestor.0 == Self::HOST;
        ancestor.is_root() || self.0.strip_prefix(&*ancestor.0).is_some_and(ends_name)
    }
}

/// An absolute path on a node, which need not be UTF-8.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPath(PathBuf);

impl HostPath {
    pub fn new(path: impl Into<PathBuf>) -> Result<Self> {
        let path = Self(path.into());
        if path.is_absolute() {
            Ok(path)
        } else {
            Err(Error::usage(format!("{path} is not an absolute path")))
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_os_str().as_bytes()
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::new(OsStr::from_bytes(bytes))
    }
}

impl Deref for HostPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for HostPath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

/// Paths print with control characters escaped. They serialise as text where they can; other bytes
/// stay exact on the bus and are escaped in JSON.
macro_rules! path_traits {
    ($type:ty, $parse:path) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&printable(if self.as_bytes().is_empty() { b"." } else { self.as_bytes() }))
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                match str::from_utf8(self.as_bytes()) {
                    Ok(text) => to.serialize_str(text),
                    Err(_) if to.is_human_readable() => to.collect_str(self),
                    Err(_) => to.serialize_bytes(self.as_bytes()),
                }
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let bytes = serde_bytes::ByteBuf::deserialize(from)?;
                $parse(bytes.as_slice()).map_err(serde::de::Error::custom)
            }
        }
    };
}

path_traits!(RelPath, RelPath::parse);
path_traits!(HostPath, HostPath::from_bytes);

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn a_path_cannot_leave_the_workspace() {
        for bad in ["..", "a/../b", "/a", "a//b", "a/", "./a", "a\0"] {
            assert!(RelPath::new(bad).is_err(), "{bad:?}");
        }
        let top = Path::new("/w");
        assert_eq!(path("a/b").resolve(b"../c/./d/", top), Some(path("a/c/d")));
        assert_eq!(path("a").resolve(b"/w/x", top), Some(path("x")));
        assert_eq!(path("a").resolve(b"../../x", top), None);
    }

    #[test]
    fn a_prefix_ends_at_a_slash() {
        assert!(path("a/b").starts_with(&path("a")));
        assert!(!path("ab").starts_with(&path("a")));
    }

    #[test]
    fn bytes_that_are_not_utf8_stay_exact_on_the_bus() {
        let odd = RelPath::new(b"caf\xe9").unwrap();
        let back: RelPath = rmp_serde::from_slice(&rmp_serde::to_vec(&odd).unwrap()).unwrap();
        assert_eq!(back, odd);
        assert_eq!(serde_json::to_string(&odd).unwrap(), r#""caf\\xe9""#);
    }
}
