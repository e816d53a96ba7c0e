//! User namespaces in which the user is still themselves, and why a host may withhold them.

use std::ffi::CStr;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use sandkeep_types::{Error, IoContext, Result};

use crate::sys;

/// What Ubuntu 24.04 and later need before they give Sandkeep a user namespace.
pub const APPARMOR_PROFILE: &str = include_str!("../../../deploy/apparmor/sandkeep");

/// Maps the user's uid and gid to themselves. Made outside the namespace, where they still show.
pub(crate) struct IdMaps {
    uid: String,
    gid: String,
}

impl IdMaps {
    pub fn of_this_user() -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        Self { uid: format!("{uid} {uid} 1"), gid: format!("{gid} {gid} 1") }
    }

    /// Does not allocate.
    pub fn write(&self) -> io::Result<()> {
        // The kernel takes a gid map only from a process that can no longer drop its groups.
        write(c"/proc/self/setgroups", "deny")?;
        write(c"/proc/self/gid_map", &self.gid)?;
        write(c"/proc/self/uid_map", &self.uid)
    }
}

fn write(path: &CStr, text: &str) -> io::Result<()> {
    let file = rustix::fs::open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, text.as_bytes())?;
    Ok(())
}

/// Tries a user namespace in a child, since a process cannot leave one that proves useless.
pub fn try_user_namespace() -> Result<()> {
    let maps = IdMaps::of_this_user();
    // AppArmor can grant the namespace and withhold its capabilities, so use one.
    let attempt = || maps.write().and_then(|()| sys::unshare(libc::CLONE_NEWUTS));
    // SAFETY: the child makes system calls only.
    unsafe { sys::try_in_child(libc::CLONE_NEWUSER, attempt) }.map_err(refusal)
}

/// Lets this process read and write the user's own files whatever their mode, with no `chmod`.
///
/// Call it while there is one thread. It does nothing for root, and on an error the process is as
/// it was. Afterwards other users and groups show as `nobody`, and a file whose group is not the
/// user's primary one still obeys its mode.
pub fn gain_owner_access() -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    sys::require_one_thread("enter a user namespace")?;
    try_user_namespace()?;
    crate::helper::start().cannot(|| "start a helper process")?;
    let maps = IdMaps::of_this_user();
    sys::unshare(libc::CLONE_NEWUSER).and_then(|()| maps.write()).map_err(refusal)?;
    keep_capabilities(CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH)
}

pub(crate) fn keep_capabilities(kept: CapabilitySet) -> Result<()> {
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })
        .cannot(|| "drop capabilities")
}

/// Says why the host gave no namespace, and what to do about it.
pub(crate) fn refusal(cause: io::Error) -> Error {
    let setting = |path: &str| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    Error::refused(format!("cannot create the namespaces that confine a command: {cause}"))
        .hint(cure(cause.raw_os_error(), setting))
}

fn cure(errno: Option<i32>, read: impl Fn(&str) -> Option<String>) -> &'static str {
    let is = |name: &str, value| read(&format!("/proc/sys/{name}")).as_deref() == Some(value);
    if errno == Some(libc::EAGAIN) || errno == Some(libc::ENOMEM) {
        "the system is out of processes or memory; end some and try again"
    } else if errno == Some(libc::ENOSPC) || is("user/max_user_namespaces", "0") {
        "user namespaces are turned off or used up: `sudo sysctl user.max_user_namespaces=15000`, \
         and see the other limits in /proc/sys/user"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "user namespaces are for root only here: `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if read("/.dockerenv").or_else(|| read("/run/.containerenv")).is_some() {
        CONTAINER_CURE
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor withholds user namespaces (Ubuntu 24.04 and later): `sandkeep doctor \
         --apparmor-profile | sudo tee /etc/apparmor.d/sandkeep`, then `sudo apparmor_parser -r \
         /etc/apparmor.d/sandkeep`; the program must be at a path that the profile lists"
    } else {
        "Sandkeep needs unprivileged user namespaces, which a kernel without CONFIG_USER_NS, a \
         chroot, another sandbox or Docker's default seccomp profile withholds; run it outside \
         those, or start the container with `--security-opt seccomp=unconfined`"
    }
}

pub(crate) const CONTAINER_CURE: &str = "a container's default profiles withhold this: start it \
    with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt \
    systempaths=unconfined`";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_withhold_namespaces_has_its_own_cure() {
        for (file, value, expected) in [
            ("/proc/sys/user/max_user_namespaces", "0", "max_user_namespaces="),
            ("/proc/sys/kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
            ("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            ("/.dockerenv", "", "systempaths=unconfined"),
            ("/nothing", "", "CONFIG_USER_NS"),
        ] {
            let cure = cure(Some(libc::EPERM), |path| (path == file).then(|| value.to_owned()));
            assert!(cure.contains(expected), "{file}: {cure}");
        }
    }
}
