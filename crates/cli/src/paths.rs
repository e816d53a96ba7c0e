//! Where a path leads.

use std::path::{Component, Path, PathBuf};

/// The kernel gives up at the same number.
const MAX_LINKS: usize = 40;

/// The absolute `path` with no link and no `..` in it. What does not exist is taken as it is spelt,
/// so a dangling link leads to where a write through it would go.
pub fn resolve(path: &Path) -> PathBuf {
    walk(PathBuf::new(), path, &mut 0)
}

fn walk(mut at: PathBuf, path: &Path, links: &mut usize) -> PathBuf {
    for part in path.components() {
        match part {
            Component::ParentDir => drop(at.pop()),
            Component::CurDir => {}
            part => match at.join(part).read_link() {
                Ok(target) if *links < MAX_LINKS => {
                    *links += 1;
                    at = walk(at, &target, links);
                }
                _ => at.push(part),
            },
        }
    }
    at
}
