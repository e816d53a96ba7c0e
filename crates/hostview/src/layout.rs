//! What is to appear where, collected in any order and then reduced to the fewest mounts.
//!
//! All that comes from the host appears at its real path, and the links that lead there are made
//! again. So every spelling that works outside works inside, and no mount passes through a link.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandkeep_confine::{MountAccess, MountGuardKind};

use crate::Why;
use crate::host::Route;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// The host's own, at its own path.
    Bind(MountAccess),
    /// A lasting directory of the sandbox, with this name in its private directory.
    Private(PathBuf),
    Tmpfs,
    /// This directory of the host, beneath the sandbox's own changes.
    Cache(PathBuf),
    /// Empty, but for what is placed beneath it.
    Mask,
    Link(PathBuf),
    /// A settings file, which the sandbox may change where it lies in a private directory.
    Settings(Vec<u8>),
    File(Vec<u8>),
}

impl Item {
    /// Whether the host's files show at and beneath it.
    pub fn shows_host(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Cache(_))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// Paths sort by their parts, so each comes just before what lies beneath it.
    pub items: BTreeMap<PathBuf, Item>,
    pub guards: Vec<(PathBuf, MountGuardKind)>,
    pub keep_absent: Vec<PathBuf>,
    pub uncovered: Vec<(PathBuf, Why)>,
    /// What the run may write of the host's beside the workspace, and snapshots are to hold.
    pub roots: Vec<PathBuf>,
    pub toolchains: Vec<PathBuf>,
    /// What the user asked for by name. Nothing private is laid over it.
    pub granted: Vec<PathBuf>,
    /// The files that are granted alone.
    pub single_files: Vec<PathBuf>,
}

impl Layout {
    /// The first item for a path holds.
    pub fn put(&mut self, path: impl Into<PathBuf>, item: Item) {
        self.items.entry(path.into()).or_insert(item);
    }

    pub fn link(&mut self, route: &Route) {
        for (link, to) in &route.links {
            self.put(link, Item::Link(to.clone()));
        }
    }

    pub fn place(&mut self, route: &Route, item: Item) {
        self.link(route);
        self.put(&route.end, item);
    }

    pub fn guard(&mut self, path: impl Into<PathBuf>, kind: MountGuardKind) {
        self.guards.push((path.into(), kind));
    }

    pub fn is_granted(&self, path: &Path) -> bool {
        self.granted.iter().any(|granted| path.starts_with(granted))
    }

    /// The innermost item at or above `path`.
    pub fn holder<'a>(&'a self, path: &'a Path) -> Option<(&'a Path, &'a Item)> {
        path.ancestors().find_map(|above| Some((above, self.items.get(above)?)))
    }

    /// The host's path that shows at `path`, if one does.
    pub fn source_of(&self, path: &Path) -> Option<PathBuf> {
        match self.holder(path)? {
            (_, Item::Bind(_)) => Some(path.to_owned()),
            (top, Item::Cache(lower)) => Some(lower.join(path.strip_prefix(top).ok()?)),
            _ => None,
        }
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        matches!(self.holder(path), Some((_, Item::Bind(MountAccess::Write))))
    }

    /// Drops each item that what holds it makes needless or impossible.
    pub fn reduce(&mut self) {
        for (path, item) in std::mem::take(&mut self.items) {
            let holder = self.holder(&path).map(|(_, holder)| holder);
            let in_host = holder.is_some_and(Item::shows_host);
            let is_needed = match (&item, holder) {
                (_, Some(Item::Link(_) | Item::Settings(_) | Item::File(_))) => false,
                (Item::Bind(MountAccess::Read), Some(Item::Bind(_))) => false,
                (Item::Bind(MountAccess::Write), Some(Item::Bind(MountAccess::Write))) => false,
                (Item::Link(_) | Item::Settings(_), _) => !in_host,
                (Item::Mask, _) => in_host,
                _ => true,
            };
            if is_needed {
                self.items.insert(path, item);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changes_the_view_is_mounted() {
        let read = || Item::Bind(MountAccess::Read);
        let mut layout = Layout::default();
        for (path, item) in [
            ("/usr/local/bin", read()),
            ("/usr", read()),
            ("/usr/lib64", Item::Link("lib".into())),
            ("/usr/src", Item::Mask),
            ("/usr/src/tool", read()),
            ("/usr/src/work", Item::Bind(MountAccess::Write)),
            ("/usr/src/work/bin", read()),
            ("/usr-merged", Item::Link("usr".into())),
            ("/var/secret", Item::Mask),
        ] {
            layout.put(path, item);
        }
        layout.reduce();
        let left: Vec<_> = layout.items.keys().filter_map(|path| path.to_str()).collect();
        assert_eq!(left, ["/usr", "/usr/src", "/usr/src/tool", "/usr/src/work", "/usr-merged"]);
    }
}
