//! Where a path leads, and what a path that the user typed means in a sandbox.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandkeep_client::{Client, new_workspace};
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::{NewWorkspace, Sandbox};
use sandkeep_protocol::users::HOSTED_WORKSPACE;
use sandkeep_types::{Error, IoContext, RelPath, Result, printable};

/// The kernel gives up at the same number.
const MAX_LINKS: usize = 40;

/// The absolute `path` with no link and no `..` in it. What does not exist is taken as it is spelt,
/// so a dangling link leads to where a write through it would go.
pub fn resolve(path: &Path) -> PathBuf {
    walk(PathBuf::new(), path, &mut 0)
}

pub fn cwd() -> Result<PathBuf> {
    std::env::current_dir().cannot(|| "find the current directory")
}

/// Where in the workspace the user stands: at its top, if they are outside.
pub fn position(sandbox: &Sandbox) -> RelPath {
    cwd().ok().and_then(|cwd| RelPath::within(&cwd, &sandbox.workspace)).unwrap_or_default()
}

/// Paths as the user typed them. They need not exist. One outside the workspace may be in another root.
pub fn in_sandbox(sandbox: &Sandbox, typed: &[PathBuf]) -> Result<PathSet> {
    let (from, workspace) = (position(sandbox), &sandbox.workspace);
    let one = |path: &PathBuf| {
        let path = &*on_node(sandbox, path);
        let through_link = || {
            let real = path.ancestors().filter_map(|dir| Some((dir, dir.canonicalize().ok()?)));
            let (top, _) = real.filter(|(_, real)| **real == **workspace).last()?;
            RelPath::root().resolve(path.strip_prefix(top).ok()?.as_os_str().as_bytes(), workspace)
        };
        let text = path.as_os_str().as_bytes();
        let outside = || {
            let whole = from.under(workspace).join(path);
            let real = resolve(whole.parent()?).join(whole.file_name()?);
            RelPath::outside(&real)
        };
        from.resolve(text, workspace).or_else(through_link).or_else(outside).ok_or_else(|| {
            Error::usage(format!("{} is outside the workspace {workspace}", printable(text)))
        })
    };
    typed.iter().map(one).collect::<Result<_>>().map(PathSet)
}

/// A hosted sandbox's user knows its workspace by the path that its runs see.
pub(crate) fn on_node(sandbox: &Sandbox, typed: &Path) -> PathBuf {
    let inside = typed
        .strip_prefix(HOSTED_WORKSPACE)
        .ok()
        .filter(|_| sandbox.owner.is_some() && !typed.starts_with(&sandbox.workspace));
    inside.map_or(typed.into(), |rest| sandbox.workspace.join(rest))
}

/// A workspace that the user has named for `client`'s node.
pub fn workspace_on(client: &Client, path: &Path) -> Result<NewWorkspace> {
    if client.is_remote() && path.is_relative() {
        return Err(Error::usage(format!("that workspace would be on the node {}", client.node()))
            .hint("give its whole path there"));
    }
    new_workspace(path)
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
