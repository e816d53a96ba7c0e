//! Which directories are build caches, and so stay out of snapshots.

use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, statat};
use sandkeep_store::Store;
use sandkeep_tree::{Node, lookup};
use sandkeep_types::{ENVIRONMENT_MARKERS, RelPath};

use super::ScanRules;
use crate::fsutil::open_file;
use crate::is_staging_name;

const CACHE_TAG: &[u8; 43] = b"Signature: 8a477f597d28d172789f06886806bc55";

impl ScanRules<'_> {
    /// A tag must not hide what was covered, nor what the host might run.
    pub(crate) fn is_cache(&self, store: &Store, dir: BorrowedFd, path: &RelPath) -> bool {
        let has = |name: &&str| statat(dir, *name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let related = |other: &RelPath| path.starts_with(other) || other.starts_with(path);
        // A damaged tree cannot say, and covering too much is the safe mistake.
        let is_new =
            |previous| matches!(lookup(store, &previous, path), Ok(None | Some(Node::Skipped(_))));
        has_tag(dir)
            && ![".git", "HEAD"].iter().chain(&ENVIRONMENT_MARKERS).any(has)
            && !path.names().any(|name| name == b".git" || is_staging_name(name, None))
            && !self.always_covered.iter().any(related)
            && self.previous.is_none_or(is_new)
    }
}

fn has_tag(dir: BorrowedFd) -> bool {
    let mut start = [0; CACHE_TAG.len()];
    open_file(dir, b"CACHEDIR.TAG")
        .is_ok_and(|tag| rustix::io::pread(tag, &mut start, 0).is_ok() && start == *CACHE_TAG)
}
