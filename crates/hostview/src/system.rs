//! The system's directories, and the private ones that stand in for the host's.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::process::{getegid, geteuid};
use sandkeep_confine::MountAccess;

use crate::host::{Host, read_small};
use crate::layout::{Item, Layout};
use crate::private::HOME;
use crate::{Why, grants};

/// System directories that hold projects side by side.
const BLOB_STORES: [&str; 4] = ["/opt", "/srv", "/usr/local/src", "/usr/src"];

pub fn add(readable: &[PathBuf], host: &Host, layout: &mut Layout) {
    let home = &host.home;
    if let Some(blob_store) =
        BLOB_STORES.iter().find(|blob_store| host.workspace.starts_with(blob_store))
        && !layout.is_granted(Path::new(blob_store))
    {
        layout.put(blob_store, Item::Mask);
    }
    add_readable(readable, host, layout);
    for route in ["/tmp", "/var/tmp"].iter().filter_map(|path| host.route(Path::new(path)).ok()) {
        if can_be_covered(&route.end, host, layout) {
            layout.place(&route, Item::Tmpfs);
        }
    }
    if let Ok(route) = host.route(home) {
        layout.link(&route);
        if can_be_covered(&route.end, host, layout) && !layout.items.contains_key(&route.end) {
            layout.put(&route.end, Item::Private(HOME.into()));
            layout.uncovered.push((route.end, Why::PrivateHome));
        }
    }
    name_the_user(home, host, layout);
}

pub fn add_readable(readable: &[PathBuf], host: &Host, layout: &mut Layout) {
    for route in readable.iter().filter_map(|path| grants::of_policy(host, path)) {
        layout.place(&route, Item::Bind(MountAccess::Read));
        layout.single_files.extend(route.is_file().then_some(route.end));
    }
}

/// No mount point can be made in a directory of the host.
fn can_be_covered(path: &Path, host: &Host, layout: &Layout) -> bool {
    !layout.is_granted(path) && (layout.source_of(path).is_none() || host.exists(path))
}

/// A user from LDAP or systemd-homed is known through a socket that the sandbox lacks, and `ssh`
/// and `whoami` fail for a user without a name.
fn name_the_user(home: &Path, host: &Host, layout: &mut Layout) {
    let (path, uid) = (Path::new("/etc/passwd"), geteuid());
    let is_field = |text: &&str| !text.contains([':', '\n']);
    let name = host.var("USER").and_then(OsStr::to_str).filter(is_field);
    let (Some(name), Some(home)) = (name, home.to_str().filter(is_field)) else { return };
    if uid.is_root() || layout.source_of(path).is_none() || layout.is_granted(path) {
        return;
    }
    let Some(mut users) = read_small(path) else { return };
    let uid = uid.as_raw().to_string();
    let is_ours = |line: &[u8]| line.split(|byte| *byte == b':').nth(2) == Some(uid.as_bytes());
    if !users.split(|byte| *byte == b'\n').any(is_ours) {
        users.extend(users.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
        users.extend(format!("{name}:x:{uid}:{}::{home}:/bin/sh\n", getegid().as_raw()).bytes());
        layout.put(path, Item::File(users));
    }
}
