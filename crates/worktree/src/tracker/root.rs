//! Keeping up to date a root other than the workspace, which may be a single file or missing.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, FileType, Mode, mkdirat, mknodat, statat};
use rustix::io::Errno;
use sandkeep_store::Store;
use sandkeep_tree::{MAX_DEPTH, Node, Skip};
use sandkeep_types::{IoContext, RelPath, Result};

use super::{Depth, Tracker};
use crate::cache::{Detail, Known};
use crate::fsutil::{self, open_dir, open_place};
use crate::scan::{Findings, Scan};
use crate::{ScanRules, Totals, WorkProgress};

pub struct CapturedRoot {
    pub node: Node,
    pub totals: Totals,
    pub watched: bool,
}

impl Tracker {
    /// `None` if nothing is at the root's path, or a link is on the way to it.
    pub fn capture_root(
        &mut self,
        store: &Store,
        rules: ScanRules,
        depth: Depth,
        progress: WorkProgress,
    ) -> Result<Option<CapturedRoot>> {
        let path = self.top.clone();
        let opening = || format!("open {path}");
        let parent = match open_place(CWD, &path.parent().unwrap_or_default()) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            opened => opened.cannot(opening)?,
        };
        if let Ok(dir) = open_dir(&parent, path.name())
            && !rules.is_excluded(&path)
            && (self.known.is_some() || !rules.is_cache(store, dir.as_fd(), &path))
        {
            let captured = self.capture(store, rules, depth, progress)?;
            let (node, totals, watched) =
                (Node::Dir(captured.root), captured.totals, captured.watched);
            return Ok(Some(CapturedRoot { node, totals, watched }));
        }
        let (batch, findings) = (store.batch(), &Findings::default());
        let mut known = self.lone.take().unwrap_or_else(|| Known::absent(path.name().into()));
        let scan = Scan {
            store,
            batch: &batch,
            watcher: None,
            rules,
            progress,
            findings,
            written: &Default::default(),
        };
        scan.lone_entry(parent.as_fd(), &path, &mut known)?;
        batch.commit()?;
        let node = known.entry.node.clone();
        if matches!(known.detail, Detail::Absent)
            || matches!(node, Node::Symlink(_) | Node::Skipped(Skip::Special))
        {
            return Ok(None);
        }
        self.lone = Some(known);
        let totals = Totals { entries: 1, bytes: node.as_file().map_or(0, |file| file.size) };
        Ok(Some(CapturedRoot { node, totals, watched: true }))
    }

    /// Whether a root that has not been captured yet has more than `limit` to store. It reads no
    /// file, and stops counting there.
    pub fn exceeds(&self, store: &Store, rules: ScanRules, limit: Totals) -> bool {
        let parent = open_place(CWD, &self.top.parent().unwrap_or_default());
        let is_new = self.known.is_none() && self.lone.is_none();
        is_new
            && parent.is_ok_and(|parent| {
                spend(store, rules, &parent, &self.top, &mut { limit }).is_none()
            })
    }
}

/// Makes a root that has gone again, empty. Its parent must be there, and no link on the way to it.
pub fn make_root(path: &RelPath, is_directory: bool) -> Result<()> {
    let make = |parent: OwnedFd| {
        let (kind, private) = (FileType::RegularFile, Mode::RUSR | Mode::WUSR);
        let made = match is_directory {
            true => mkdirat(&parent, path.name(), Mode::RWXU),
            false => mknodat(&parent, path.name(), kind, private, 0),
        };
        if made == Err(Errno::EXIST) { Ok(()) } else { made }
    };
    let made = open_place(CWD, &path.parent().unwrap_or_default()).and_then(make);
    made.cannot(|| format!("make {path} again")).map_err(|error| {
        error.context("nothing was changed").hint(
            "put back the directory that it was in; or `--to NAME` restores the workspace alone",
        )
    })
}

/// Takes the entry at `path`, and all beneath it, out of `left`. `None` if that is too little.
fn spend(
    store: &Store,
    rules: ScanRules,
    parent: &OwnedFd,
    path: &RelPath,
    left: &mut Totals,
) -> Option<()> {
    let stat = statat(parent, path.name(), AtFlags::SYMLINK_NOFOLLOW);
    let Some(stat) = stat.ok().filter(|_| !rules.is_excluded(path)) else { return Some(()) };
    left.entries = left.entries.checked_sub(1)?;
    if FileType::from_raw_mode(stat.st_mode) != FileType::Directory {
        left.bytes =
            left.bytes.checked_sub(stat.st_size.min(stat.st_blocks.saturating_mul(512)) as u64)?;
    } else if let Ok(dir) = open_dir(parent, path.name())
        && path.names().count() <= MAX_DEPTH
        && !rules.elsewhere.contains(path)
        && !rules.is_cache(store, dir.as_fd(), path)
    {
        for name in fsutil::list(dir.as_fd()).unwrap_or_default() {
            spend(store, rules, &dir, &path.join(name), left)?;
        }
    }
    Some(())
}
