//! The other names that denied files have in the workspace.

use std::collections::HashMap;
use std::fs::Metadata;
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::entries;

/// Every run pays for this search, so it looks at no more entries of one denied directory.
const MAX_ENTRIES: usize = 10_000;

/// The files in `workspace` that are hard links to one at or beneath a path in `denied`.
pub fn other_names<'a>(denied: impl Iterator<Item = &'a Path>, workspace: &Path) -> Vec<PathBuf> {
    let mut denied: Vec<_> = denied.collect();
    denied.sort();
    denied.dedup_by(|inner, outer| inner.starts_with(outer));
    // For each denied file, how many of its names have not been seen.
    let mut unseen = HashMap::new();
    for top in &denied {
        let mut room = MAX_ENTRIES;
        walk(top, &|_| true, &mut |_, found| {
            if found.is_file() && found.nlink() > 1 {
                let names = unseen.entry((found.dev(), found.ino())).or_insert(found.nlink());
                *names = names.saturating_sub(1);
            }
            room -= 1;
            if room == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }
    unseen.retain(|_, names| *names > 0);
    let mut names = Vec::new();
    if !unseen.is_empty() {
        walk(workspace, &|path| denied.binary_search(&path).is_err(), &mut |path, found| {
            if unseen.contains_key(&(found.dev(), found.ino())) {
                names.push(path.to_owned());
            }
            ControlFlow::Continue(())
        });
    }
    names
}

/// Visits `top` and all beneath it that is `wanted`, following no link.
fn walk(
    top: &Path,
    wanted: &dyn Fn(&Path) -> bool,
    visit: &mut dyn FnMut(&Path, &Metadata) -> ControlFlow<()>,
) {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if visit(&path, &found).is_break() {
            return;
        }
        if found.is_dir() {
            pending.extend(entries(&path).map(|(path, _)| path).filter(|path| wanted(path)));
        }
    }
}
