//! Finds the real paths that a policy's pattern means on this host.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use sandkeep_policy::{Anchor, PathPattern, Roots};

use crate::host::Host;

/// A pattern, which is matched by spelling, and where its spelling leads.
pub struct Located<'a> {
    pub pattern: &'a PathPattern,
    roots: Roots<'a>,
    pub spelt: PathBuf,
    pub base: PathBuf,
}

pub fn locate<'a>(patterns: &'a [PathPattern], roots: Roots<'a>, host: &Host) -> Vec<Located<'a>> {
    let locate = |pattern: &'a PathPattern| {
        let spelt = pattern.base(roots);
        let base = host.route(&spelt).map_or_else(|_| spelt.clone(), |route| route.end);
        Located { pattern, roots, spelt, base }
    };
    patterns.iter().map(locate).collect()
}

/// The paths that grants name, as they spell them. The workspace is granted anyway.
pub fn expand(patterns: &[PathPattern], roots: Roots<'_>, host: &Host) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let all = locate(patterns, roots, host).into_iter();
    for located in all.filter(|located| located.pattern.anchor() != Anchor::Workspace) {
        if located.pattern.is_literal() {
            paths.push(located.spelt);
        } else if host.trusted(&located.spelt).is_some() {
            // A link that happens to match is no grant of what it leads to.
            let found = located.search(&located.base).matches.into_iter();
            paths.extend(found.filter(|path| !path.is_symlink()).filter_map(|p| located.spell(&p)));
        }
    }
    paths
}

#[derive(Default)]
pub struct Found {
    pub matches: Vec<PathBuf>,
    /// Directories that could hold a match and cannot be listed.
    pub closed: Vec<PathBuf>,
}

impl Located<'_> {
    fn spell(&self, real: &Path) -> Option<PathBuf> {
        Some(self.spelt.join(real.strip_prefix(&self.base).ok()?))
    }

    pub fn covers(&self, real: &Path) -> bool {
        self.spell(real).is_some_and(|path| self.pattern.matches(&path, self.roots))
    }

    /// The outermost matches at or beneath `top`. No link is followed.
    pub fn search(&self, top: &Path) -> Found {
        let mut found = Found::default();
        let mut pending = vec![(top.to_owned(), top.is_dir())];
        while let Some((path, is_dir)) = pending.pop() {
            let Some(spelt) = self.spell(&path) else { continue };
            if self.pattern.matches(&spelt, self.roots) {
                found.matches.push(path);
            } else if is_dir && self.pattern.could_match_beneath(&spelt, self.roots) {
                match fs::read_dir(&path) {
                    Ok(entries) => pending.extend(entries.flatten().map(|entry| {
                        (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    })),
                    Err(_) => found.closed.push(path),
                }
            }
        }
        found
    }
}

/// The real paths that `patterns` cover only by way of a link.
pub fn through_links(patterns: &[PathPattern], roots: Roots<'_>) -> Vec<PathBuf> {
    let env = BTreeMap::new();
    let host = Host::new(&env, roots.home);
    let mut ends = Vec::new();
    for deny in locate(patterns, roots, &host) {
        let top = match deny.spelt.starts_with(roots.workspace) {
            true => &*deny.base,
            false if roots.workspace.starts_with(&deny.base) => roots.workspace,
            false => continue,
        };
        let real = deny.search(top).matches.into_iter().flat_map(|path| host.route(&path));
        ends.extend(real.map(|route| route.end).filter(|end| !deny.pattern.matches(end, roots)));
    }
    ends
}
