//! Reading and setting a file's [`Attributes`].

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, Gid, Mode, Stat, Uid, XattrFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use sandkeep_types::Attributes;

use crate::helper::{self, Done, Task};
use crate::sys::path_of;

/// The kernel's limit on a value, and on a list of names.
const MAX_BYTES: usize = 64 << 10;

/// Of an entry that has this `stat`. It is open for reading, or is a FIFO's mere path.
pub fn read_attributes(file: BorrowedFd<'_>, stat: &Stat) -> io::Result<Attributes> {
    let list = |list: &mut [u8]| match fs::FileType::from_raw_mode(stat.st_mode) {
        fs::FileType::Fifo => fs::listxattr(path_of(file), list),
        _ => fs::flistxattr(file, list),
    };
    let mut all = pairs(file, names(list)?)?;
    if has_other_owner(stat) || all.iter().any(|(name, _)| is_acl(name)) {
        all.retain(|(name, _)| !is_acl(name));
        if let Done::Read(access) = helper::ask(&Task::ReadAccess, Some(file))? {
            all.extend(access.iter().map(|(name, value)| (name.into(), value.into())));
        }
    }
    Ok(Attributes::of(all))
}

/// Gives an open file or directory this mode and these attributes, and no others: what it has
/// inherited from its directory goes. If it cannot have its group, the one that it has gets no more
/// rights than everybody.
pub fn write_attributes(
    file: BorrowedFd<'_>,
    mut mode: u16,
    wanted: &Attributes,
) -> io::Result<()> {
    let present = names(|list| fs::flistxattr(file, list))?;
    for name in present.iter().filter(|name| !is_acl(name) && wanted.get(name).is_none()) {
        fs::fremovexattr(file, &**name)?;
    }
    let mut is_about_access = present.iter().any(|name| is_acl(name));
    for (name, value) in wanted.iter() {
        match is_acl(name) || name == Attributes::OWNER {
            true => is_about_access = true,
            false => unless_unsupported(fs::fsetxattr(file, name, value, XattrFlags::empty()))
                .map(drop)?,
        }
    }
    if (is_about_access || has_other_owner(&fs::fstat(file)?))
        && let Done::Written { has_group: false } =
            helper::ask(&Task::WriteAccess(wanted.clone()), Some(file))?
    {
        mode &= !0o2070 | (mode & 0o7) << 3;
    }
    Ok(fs::fchmod(file, Mode::from_raw_mode(mode.into()))?)
}

/// As this user namespace shows them: see [`Attributes::with_ids_of`]. `file` may be a mere path.
pub(crate) fn as_seen(file: BorrowedFd<'_>, stat: &Stat) -> io::Result<Attributes> {
    let all = pairs(file, names(|list| fs::listxattr(path_of(file), list))?)?;
    Ok(Attributes::of(all.into_iter().chain(owner(stat))))
}

/// The ACLs and the owner.
pub(crate) fn read_access(file: BorrowedFd<'_>) -> io::Result<Attributes> {
    let acls = pairs(file, Attributes::ACLS.map(Vec::from).into())?;
    Ok(Attributes::of(acls.into_iter().chain(owner(&fs::fstat(file)?))))
}

/// Returns whether the group's bits of the mode will mean what they did.
pub(crate) fn write_access(file: BorrowedFd<'_>, wanted: &Attributes) -> io::Result<bool> {
    let (user, group) = wanted.owner().unwrap_or((geteuid().as_raw(), getegid().as_raw()));
    let user = geteuid().is_root().then(|| Uid::from_raw_unchecked(user));
    let mut has_group = match fs::fchown(file, user, Some(Gid::from_raw_unchecked(group))) {
        Err(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP) => wanted.owner().is_none(),
        changed => changed.map(|()| true)?,
    };
    for name in Attributes::ACLS {
        match wanted.get(name) {
            Some(acl) => {
                has_group &=
                    unless_unsupported(fs::fsetxattr(file, name, acl, XattrFlags::empty()))?
            }
            None => match fs::fremovexattr(file, name) {
                Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
                Err(cause) => return Err(cause.into()),
            },
        }
    }
    Ok(has_group)
}

fn is_acl(name: &[u8]) -> bool {
    Attributes::ACLS.contains(&name)
}

fn has_other_owner(stat: &Stat) -> bool {
    owner(stat).is_some()
}

/// Only root can give a file away, so for anybody else only the group counts.
fn owner(stat: &Stat) -> Option<(Vec<u8>, Vec<u8>)> {
    let (user, group) = (geteuid(), getegid().as_raw());
    let owner = if user.is_root() { stat.st_uid } else { user.as_raw() };
    ((owner, stat.st_gid) != (user.as_raw(), group))
        .then(|| Attributes::encode_owner(owner, stat.st_gid))
}

/// False if the filesystem has no such attributes.
fn unless_unsupported(set: rustix::io::Result<()>) -> io::Result<bool> {
    match set {
        Err(Errno::OPNOTSUPP) => Ok(false),
        set => Ok(set.map(|()| true)?),
    }
}

fn names(list: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<Vec<Vec<u8>>> {
    let mut text = vec![0; 256];
    let length = match list(&mut text) {
        Err(Errno::OPNOTSUPP) => 0,
        Err(Errno::RANGE) => {
            text.resize(MAX_BYTES, 0);
            list(&mut text)?
        }
        listed => listed?,
    };
    let all = text[..length].split(|byte| *byte == 0);
    Ok(all.filter(|name| Attributes::is_kept(name)).map(Vec::from).collect())
}

fn pairs(file: BorrowedFd<'_>, names: Vec<Vec<u8>>) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut all = Vec::new();
    for name in names {
        let mut value = Vec::with_capacity(MAX_BYTES);
        match fs::getxattr(path_of(file), &*name, rustix::buffer::spare_capacity(&mut value)) {
            Ok(_) => all.push((name, value)),
            Err(Errno::NODATA | Errno::OPNOTSUPP) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(all)
}
