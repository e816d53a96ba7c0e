//! The kernel's limits on watching files.

use std::fs;
use std::os::fd::OwnedFd;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use sandkeep_types::{Error, Result};

/// The cure for too few watches.
pub const MORE_WATCHES: &str = "raise the limit: `sudo sysctl fs.inotify.max_user_watches=1048576`";

pub(crate) fn instance(to_watch: &str) -> Result<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|cause| {
        Error::io(format!("watch {to_watch}"), cause)
            .hint("raise the limit: `sudo sysctl fs.inotify.max_user_instances=1024`")
    })
}

/// Watches one directory for a moment. Returns how many the user may watch, if the kernel says.
pub fn try_watch() -> Result<Option<u64>> {
    inotify::add_watch(instance("a directory")?, "/", WatchFlags::DELETE_SELF)
        .map_err(|cause| Error::io("watch a directory", cause).hint(MORE_WATCHES))?;
    // The machine's, and this user namespace's.
    let limits = ["fs/inotify/max_user_watches", "user/max_inotify_watches"].into_iter();
    let read = |name| fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok();
    Ok(limits.filter_map(read).min())
}
