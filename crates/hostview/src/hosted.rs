//! The view of a sandbox that belongs to a gateway's user: the node's system, and nothing of its user's.

use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};

use crate::host::Host;
use crate::layout::{Item, Layout};
use crate::{Why, system};

/// Its `/tmp` is on disk, since each of its runs is only a part of one long session.
pub fn add(readable: &[PathBuf], home: &Path, host: &Host, layout: &mut Layout) {
    system::add_readable(readable, host, layout);
    for (path, name) in [("/tmp", "tmp"), ("/var/tmp", "var-tmp")] {
        layout.put(path, Item::Private(name.into()));
        layout.uncovered.push((path.into(), Why::PrivateHome));
    }
    // Agent frameworks expect to work there.
    layout.put("/workspace", Item::Link(home.into()));
    if host.exists(Path::new("/etc/sandkeep")) {
        layout.put("/etc/sandkeep", Item::Mask);
    }
    let (uid, gid, home) = (geteuid().as_raw(), getegid().as_raw(), home.display());
    let users = format!(
        "user:x:{uid}:{gid}::{home}:/bin/bash\nroot:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
    );
    let groups = format!("user:x:{gid}:\nroot:x:0:\nnogroup:x:65534:\n");
    for (path, text) in [("/etc/passwd", users), ("/etc/group", groups)] {
        if host.route(Path::new(path)).is_ok_and(|route| route.is_file() && route.links.is_empty())
        {
            layout.put(path, Item::File(text.into()));
        }
    }
}
