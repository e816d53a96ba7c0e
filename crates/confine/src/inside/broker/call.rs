//! The calls that are trapped, and their arguments copied out of the caller.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, c_long};
use rustix::fs::{
    FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, XattrFlags,
};
use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid, getegid, geteuid};

use super::caller::Caller;
use super::listener::Trapped;

/// Too new for `libc` on some targets.
const SYS_FCHMODAT2: c_long = 452;
const MAX_ATTRIBUTE_NAME: usize = 255;
const MAX_ATTRIBUTE: u64 = 64 << 10;

/// Trapped whatever their arguments. `openat`, `open` and `utimensat` are trapped for some.
pub const ALWAYS_TRAPPED: &[c_long] = &[
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_truncate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
    libc::SYS_chdir,
];

/// The forms from before the `…at` calls, which newer architectures do without.
#[cfg(target_arch = "x86_64")]
pub const OLDER_FORMS: &[c_long] = &[
    libc::SYS_creat,
    libc::SYS_mkdir,
    libc::SYS_mknod,
    libc::SYS_symlink,
    libc::SYS_link,
    libc::SYS_unlink,
    libc::SYS_rmdir,
    libc::SYS_rename,
    libc::SYS_chmod,
    libc::SYS_chown,
    libc::SYS_lchown,
    libc::SYS_utime,
    libc::SYS_utimes,
    libc::SYS_futimesat,
];
#[cfg(not(target_arch = "x86_64"))]
pub const OLDER_FORMS: &[c_long] = &[];

/// A path, and the caller's descriptor that it starts from unless it is absolute.
#[derive(Clone)]
pub struct At {
    pub from: i32,
    pub path: Vec<u8>,
}

/// The existing file that a call is about.
pub enum Subject {
    Path {
        at: At,
        follow: bool,
    },
    /// A descriptor of any kind, or `AT_FDCWD`.
    Place(i32),
    OpenFile(i32),
}

pub enum Call {
    Open { at: At, flags: OFlags, mode: Mode },
    Make { at: At, new: New },
    Link { from: Subject, to: At },
    Remove { at: At, directory: bool },
    Rename { from: At, to: At, flags: RenameFlags },
    Change { subject: Subject, change: Change },
    Enter { at: At },
}

pub enum New {
    Directory(Mode),
    Node(FileType, Mode, u64),
    Symlink(Vec<u8>),
}

pub enum Change {
    Mode(Mode),
    /// Absent: as it is.
    Owner(Option<Uid>, Option<Gid>),
    /// A user or group that the sandbox does not have, which gets this error.
    OtherOwner(Errno),
    Size(u64),
    Times(Timestamps),
    SetAttribute {
        name: Vec<u8>,
        value: Vec<u8>,
        flags: XattrFlags,
    },
    RemoveAttribute {
        name: Vec<u8>,
    },
}

/// How a call spells the two times.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only older forms use some"))]
enum Unit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

const CWD: u64 = AT_FDCWD as u64;

impl Call {
    pub fn read(trapped: &Trapped, caller: &Caller) -> Result<Self> {
        let ([a, b, c, d, e, _], args) = (trapped.arguments, Arguments(caller));
        let nofollow = AT_SYMLINK_NOFOLLOW as u64;
        match trapped.number {
            libc::SYS_openat => args.open(a, b, c, d),
            libc::SYS_mkdirat => args.make(a, b, New::Directory(mode(c))),
            libc::SYS_mknodat => args.make(a, b, node(c, d)?),
            libc::SYS_symlinkat => args.make(b, c, New::Symlink(args.path(a)?)),
            libc::SYS_linkat => args.link([a, b, c, d], e),
            libc::SYS_unlinkat => args.remove(a, b, c),
            libc::SYS_renameat => args.rename([a, b, c, d], 0),
            libc::SYS_renameat2 => args.rename([a, b, c, d], e),
            libc::SYS_truncate if b.cast_signed() < 0 => Err(Errno::INVAL),
            libc::SYS_truncate => args.change(CWD, a, 0, Change::Size(b)),
            libc::SYS_fchmod => Ok(of_file(a, Change::Mode(mode(b)))),
            libc::SYS_fchmodat => args.change(a, b, 0, Change::Mode(mode(c))),
            SYS_FCHMODAT2 => args.change(a, b, d, Change::Mode(mode(c))),
            libc::SYS_fchown => Ok(of_file(a, args.owner(b, c))),
            libc::SYS_fchownat => args.change(a, b, e, args.owner(c, d)),
            libc::SYS_utimensat => args.change(a, b, d, args.times(c, Unit::Nanoseconds)?),
            libc::SYS_setxattr => args.change(CWD, a, 0, args.set([b, c, d, e])?),
            libc::SYS_lsetxattr => args.change(CWD, a, nofollow, args.set([b, c, d, e])?),
            libc::SYS_fsetxattr => Ok(of_file(a, args.set([b, c, d, e])?)),
            libc::SYS_removexattr => args.change(CWD, a, 0, args.unset(b)?),
            libc::SYS_lremovexattr => args.change(CWD, a, nofollow, args.unset(b)?),
            libc::SYS_fremovexattr => Ok(of_file(a, args.unset(b)?)),
            libc::SYS_chdir => Ok(Self::Enter { at: args.at(CWD, a)? }),
            number => args.older_form(number, [a, b, c]),
        }
    }
}

fn mode(raw: u64) -> Mode {
    Mode::from_raw_mode(raw as u32)
}

fn node(raw: u64, device: u64) -> Result<New> {
    let kind = match FileType::from_raw_mode(raw as u32) {
        _ if raw as u32 & libc::S_IFMT == 0 => FileType::RegularFile,
        FileType::Directory => return Err(Errno::PERM),
        FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL),
        kind => kind,
    };
    Ok(New::Node(kind, mode(raw), (device as u32).into()))
}

fn of_file(fd: u64, change: Change) -> Call {
    Call::Change { subject: Subject::OpenFile(fd as i32), change }
}

fn known_flags(flags: u64, known: i32) -> Result<i32> {
    Some(flags as i32).filter(|flags| flags & !known == 0).ok_or(Errno::INVAL)
}

struct Arguments<'a>(&'a Caller<'a>);

impl Arguments<'_> {
    #[cfg(target_arch = "x86_64")]
    fn older_form(&self, number: c_long, [a, b, c]: [u64; 3]) -> Result<Call> {
        const CREAT: u64 = (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64;
        match number {
            libc::SYS_open => self.open(CWD, a, b, c),
            libc::SYS_creat => self.open(CWD, a, CREAT, b),
            libc::SYS_mkdir => self.make(CWD, a, New::Directory(mode(b))),
            libc::SYS_mknod => self.make(CWD, a, node(b, c)?),
            libc::SYS_symlink => self.make(CWD, b, New::Symlink(self.path(a)?)),
            libc::SYS_link => self.link([CWD, a, CWD, b], 0),
            libc::SYS_unlink => self.remove(CWD, a, 0),
            libc::SYS_rmdir => self.remove(CWD, a, AT_REMOVEDIR as u64),
            libc::SYS_rename => self.rename([CWD, a, CWD, b], 0),
            libc::SYS_chmod => self.change(CWD, a, 0, Change::Mode(mode(b))),
            libc::SYS_chown => self.change(CWD, a, 0, self.owner(b, c)),
            libc::SYS_lchown => self.change(CWD, a, AT_SYMLINK_NOFOLLOW as u64, self.owner(b, c)),
            libc::SYS_utime => self.change(CWD, a, 0, self.times(b, Unit::Seconds)?),
            libc::SYS_utimes => self.change(CWD, a, 0, self.times(b, Unit::Microseconds)?),
            libc::SYS_futimesat if b == 0 => Ok(of_file(a, self.times(c, Unit::Microseconds)?)),
            libc::SYS_futimesat => self.change(a, b, 0, self.times(c, Unit::Microseconds)?),
            _ => Err(Errno::NOSYS),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn older_form(&self, _: c_long, _: [u64; 3]) -> Result<Call> {
        Err(Errno::NOSYS)
    }

    fn path(&self, address: u64) -> Result<Vec<u8>> {
        Some(self.0.text(address)?).filter(|path| !path.is_empty()).ok_or(Errno::NOENT)
    }

    fn at(&self, from: u64, path: u64) -> Result<At> {
        Ok(At { from: from as i32, path: self.path(path)? })
    }

    fn subject(&self, from: u64, path: u64, flags: i32, follow: bool) -> Result<Subject> {
        match self.at(from, path) {
            Err(Errno::NOENT) if flags & AT_EMPTY_PATH != 0 => Ok(Subject::Place(from as i32)),
            at => Ok(Subject::Path { at: at?, follow }),
        }
    }

    fn open(&self, from: u64, path: u64, flags: u64, raw_mode: u64) -> Result<Call> {
        let flags = OFlags::from_bits_retain(flags as u32);
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
            return Err(Errno::INVAL);
        }
        Ok(Call::Open { at: self.at(from, path)?, flags, mode: mode(raw_mode) })
    }

    fn make(&self, from: u64, path: u64, new: New) -> Result<Call> {
        Ok(Call::Make { at: self.at(from, path)?, new })
    }

    fn link(&self, [from, old, to, new]: [u64; 4], flags: u64) -> Result<Call> {
        let flags = known_flags(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
        let from = self.subject(from, old, flags, flags & AT_SYMLINK_FOLLOW != 0)?;
        Ok(Call::Link { from, to: self.at(to, new)? })
    }

    fn remove(&self, from: u64, path: u64, flags: u64) -> Result<Call> {
        let directory = known_flags(flags, AT_REMOVEDIR)? != 0;
        Ok(Call::Remove { at: self.at(from, path)?, directory })
    }

    fn rename(&self, [from, old, to, new]: [u64; 4], flags: u64) -> Result<Call> {
        let known = RenameFlags::EXCHANGE | RenameFlags::NOREPLACE | RenameFlags::WHITEOUT;
        let flags = known_flags(flags, known.bits().cast_signed())?;
        let flags = RenameFlags::from_bits_retain(flags.cast_unsigned());
        if flags.contains(RenameFlags::EXCHANGE) && flags != RenameFlags::EXCHANGE {
            return Err(Errno::INVAL);
        }
        Ok(Call::Rename { from: self.at(from, old)?, to: self.at(to, new)?, flags })
    }

    fn change(&self, from: u64, path: u64, flags: u64, change: Change) -> Result<Call> {
        let flags = known_flags(flags, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        let subject = self.subject(from, path, flags, flags & AT_SYMLINK_NOFOLLOW == 0)?;
        Ok(Call::Change { subject, change })
    }

    fn owner(&self, user: u64, group: u64) -> Change {
        let (own_user, own_group) = (geteuid(), getegid());
        let is_own = |id: u64, own: u32, map| match id as u32 {
            u32::MAX => Ok(false),
            id if id == own => Ok(true),
            id => match self.0.mapped_id(map) {
                Some(inside) if inside == id => Ok(true),
                // The kernel would say EINVAL, where outside the sandbox it says this.
                Some(inside) if inside == own => Err(Errno::PERM),
                _ => Err(Errno::INVAL),
            },
        };
        match (
            is_own(user, own_user.as_raw(), "uid_map"),
            is_own(group, own_group.as_raw(), "gid_map"),
        ) {
            (Ok(user), Ok(group)) => {
                Change::Owner(user.then_some(own_user), group.then_some(own_group))
            }
            (Err(error), _) | (_, Err(error)) => Change::OtherOwner(error),
        }
    }

    fn times(&self, address: u64, unit: Unit) -> Result<Change> {
        let mut bytes = [0; 32];
        if address != 0 {
            self.0.read(address, &mut bytes[..if let Unit::Seconds = unit { 16 } else { 32 }])?;
        }
        let word = |index: usize| i64::from_ne_bytes(bytes.as_chunks().0[index]);
        let time = |which: usize| match unit {
            _ if address == 0 => Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_NOW }),
            Unit::Seconds => Ok(Timespec { tv_sec: word(which), tv_nsec: 0 }),
            Unit::Microseconds if (0..1_000_000).contains(&word(2 * which + 1)) => {
                Ok(Timespec { tv_sec: word(2 * which), tv_nsec: word(2 * which + 1) * 1000 })
            }
            Unit::Microseconds => Err(Errno::INVAL),
            Unit::Nanoseconds => {
                Ok(Timespec { tv_sec: word(2 * which), tv_nsec: word(2 * which + 1) })
            }
        };
        Ok(Change::Times(Timestamps { last_access: time(0)?, last_modification: time(1)? }))
    }

    fn attribute_name(&self, address: u64) -> Result<Vec<u8>> {
        match self.0.text(address) {
            Ok(name) if (1..=MAX_ATTRIBUTE_NAME).contains(&name.len()) => Ok(name),
            Ok(_) | Err(Errno::NAMETOOLONG) => Err(Errno::RANGE),
            Err(error) => Err(error),
        }
    }

    fn set(&self, [name, address, size, flags]: [u64; 4]) -> Result<Change> {
        let flags = known_flags(flags, libc::XATTR_CREATE | libc::XATTR_REPLACE)?;
        let name = self.attribute_name(name)?;
        if size > MAX_ATTRIBUTE {
            return Err(Errno::TOOBIG);
        }
        let mut value = vec![0; size as usize];
        self.0.read(address, &mut value)?;
        let flags = XattrFlags::from_bits_retain(flags.cast_unsigned());
        Ok(Change::SetAttribute { name, value, flags })
    }

    fn unset(&self, name: u64) -> Result<Change> {
        Ok(Change::RemoveAttribute { name: self.attribute_name(name)? })
    }
}
