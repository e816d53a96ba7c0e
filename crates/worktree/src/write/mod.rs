//! Making a workspace that holds one tree hold another.
//!
//! First everything new is staged under temporary names beside its place, which is where a full
//! disk shows. Then each is swapped in by a rename, and what it displaced is checked against the
//! tree. Until the last swap nothing has been deleted, so any failure is undone by renames alone.

mod plan;
mod reflink;
mod stage;
mod swap;
mod written;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{fstat, fsync, syncfs};
use sandkeep_confine::write_attributes;
use sandkeep_fault::point;
use sandkeep_tree::{Dir, Metadata, ObjectSource};
use sandkeep_types::{Attributes, Error, HostPath, IoContext, RelPath, RestoreId, Result};

use self::plan::Plan;
use self::stage::Stage;
use crate::WorkProgress;
use crate::fsutil::{open_beneath, open_workspace};
use swap::Swap;
pub use written::Written;

const STAGING_PREFIX: &str = ".sandkeep-restore-";
/// Up to this many files or directories are synced one by one; more, with their file system.
const FEW: usize = 16;

/// The modification time that written files get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Times {
    /// So that build tools notice.
    Now,
    Recorded,
}

#[derive(Clone, Copy)]
pub struct How<'a> {
    pub times: Times,
    /// Files share their blocks with those of this directory that are the same, where they can.
    pub like: Option<&'a Path>,
}

#[derive(Debug)]
pub struct WriteFailure {
    pub error: Error,
    /// Whether the workspace is as it was before.
    pub rolled_back: bool,
}

impl From<Error> for WriteFailure {
    fn from(error: Error) -> Self {
        Self { error, rolled_back: true }
    }
}

/// Whether write-back made `name`, for `restore` or for any. A crash leaves such names behind.
pub fn is_staging_name(name: &[u8], restore: Option<RestoreId>) -> bool {
    name.strip_prefix(STAGING_PREFIX.as_bytes())
        .is_some_and(|rest| restore.is_none_or(|id| rest.starts_with(id.to_string().as_bytes())))
}

/// Changes what differs between `from`, which the workspace holds, and `to`. It is durable on
/// return.
pub fn write_back(
    source: &dyn ObjectSource,
    workspace: &HostPath,
    [from, to]: [&Dir; 2],
    how: How,
    restore: RestoreId,
    progress: WorkProgress,
) -> Result<Written, WriteFailure> {
    let root = open_workspace(workspace).cannot(|| format!("open the workspace {workspace}"))?;
    let root = root.as_fd();
    // The same restore may be tried again after a crash, beside what the crash left.
    let prefix = format!("{STAGING_PREFIX}{restore}-{:.6}-", RestoreId::random()?);
    let mut plan = Plan::new(source, from, to, &prefix)?;

    let stage = Stage::new(source, root, how, std::mem::take(&mut plan.links), progress);
    let (mut swapped, mut chmodded) = (0, 0);
    let apply = || -> Result<Written> {
        stage.swaps(&plan.swaps)?;
        stage.sync(&plan.swaps)?;
        let written = stage.into_written();
        for swap in &plan.swaps {
            swap.check_in_place(root)?;
            swap.forward(root)?;
            swapped += 1;
            swap.check_displaced(source, root)?;
        }
        for (path, [_, metadata]) in &plan.modes {
            // One that fails may be half done.
            chmodded += 1;
            chmod(source, root, path, *metadata)?;
        }
        Ok(written)
    };
    let written =
        apply().map_err(|error| match roll_back(source, root, &plan, swapped, chmodded) {
            Ok(()) => WriteFailure { error, rolled_back: true },
            Err(second) => WriteFailure { error: second.context(error), rolled_back: false },
        })?;
    plan.swaps
        .iter()
        .try_for_each(|swap| swap.remove_temporary(source, root, swap.old.as_ref()))
        .and_then(|()| sync_dirs(root, &plan))
        .map(|()| written)
        .map_err(|error| WriteFailure { error, rolled_back: false })
}

fn roll_back(
    source: &dyn ObjectSource,
    root: BorrowedFd,
    plan: &Plan,
    swapped: usize,
    chmodded: usize,
) -> Result<()> {
    plan.modes[..chmodded]
        .iter()
        .rev()
        .try_for_each(|(path, [old, _])| chmod(source, root, path, *old))?;
    plan.swaps[..swapped].iter().rev().try_for_each(|swap| swap.backward(root))?;
    plan.swaps
        .iter()
        .try_for_each(|swap| swap.remove_temporary(source, root, swap.new.as_ref()))?;
    if swapped + chmodded > 0 { sync_dirs(root, plan) } else { Ok(()) }
}

fn chmod(
    source: &dyn ObjectSource,
    root: BorrowedFd,
    path: &RelPath,
    metadata: Metadata,
) -> Result<()> {
    let dir = point("change a mode").and_then(|()| open_beneath(root, path));
    set_metadata(
        source,
        dir.cannot(|| format!("change the mode of {path}"))?.as_fd(),
        path,
        metadata,
    )
}

fn set_metadata(
    source: &dyn ObjectSource,
    fd: BorrowedFd,
    path: &RelPath,
    metadata: Metadata,
) -> Result<()> {
    let stored = metadata.attributes.map(|digest| source.get(&digest)).transpose()?;
    write_attributes(fd, metadata.mode, &Attributes::from_bytes(stored.unwrap_or_default()))
        .cannot(|| format!("set the mode and attributes of {path}"))
}

/// Syncs each filesystem that `swaps` write to. Another root may be on its own.
fn sync_filesystems(root: BorrowedFd, swaps: &[Swap]) -> rustix::io::Result<()> {
    let mut synced = BTreeSet::from([fstat(root)?.st_dev]);
    let outside: BTreeSet<_> =
        swaps.iter().map(|swap| &swap.dir).filter(|dir| dir.is_outside()).collect();
    for dir in outside.into_iter().filter_map(|dir| open_beneath(root, dir).ok()) {
        if synced.insert(fstat(&dir)?.st_dev) {
            syncfs(dir)?;
        }
    }
    syncfs(root)
}

fn sync_dirs(root: BorrowedFd, plan: &Plan) -> Result<()> {
    point("sync the swaps").cannot(|| "sync the workspace")?;
    let parents = plan.swaps.iter().map(|swap| &swap.dir);
    let dirs: BTreeSet<_> = parents.chain(plan.modes.iter().map(|(path, _)| path)).collect();
    let one_by_one = || dirs.iter().try_for_each(|dir| fsync(open_beneath(root, dir)?));
    if dirs.len() <= FEW && one_by_one().is_ok() {
        return Ok(());
    }
    sync_filesystems(root, &plan.swaps).cannot(|| "sync the workspace")
}
