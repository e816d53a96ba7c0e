//! The Landlock rules: a second barrier behind the mounts, and the only one that stands between the
//! command and a host file or socket that it has found some other way to name.

use std::os::fd::{AsFd, BorrowedFd};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl};
use sandkeep_types::{Error, Result};

use super::mount;
use super::pseudo::DEVICES;
use super::root::{Role, Root};
use super::streams::Streams;
use crate::MountAccess;

/// The newest ABI whose rights were weighed here. Later ones add nothing until they are.
const KNOWN_ABI: u32 = 9;

/// Before this one, any rule makes the kernel refuse every rename and link between directories, which
/// no compiler or package manager survives. There the mounts stand alone; see [`crate::relay`].
pub const FIRST_USABLE_ABI: u32 = 2;

pub struct Rules {
    ruleset: RulesetCreated,
    abi: ABI,
}

/// Whom the rules are for.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// A command that makes its own writes.
    Command,
    /// One that may not, since the write broker makes them.
    BrokeredCommand,
    /// The broker, which has this directory too. Its rules also bind the command, which it starts:
    /// only so may it read the command's memory.
    Broker(BorrowedFd<'a>),
}

impl Rules {
    pub fn new(abi: u32, root: &Root, streams: &Streams, subject: Subject<'_>) -> Result<Self> {
        let abi = ABI::from(abi.min(KNOWN_ABI).cast_signed());
        // The crate's default is to drop silently what the kernel lacks.
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(abi))
            .map_err(failure)?;
        // Ports need no rules: the network namespace holds nothing but the sandbox.
        if !Scope::from_all(abi).is_empty() && !matches!(subject, Subject::Broker(_)) {
            ruleset = ruleset.scope(Scope::from_all(abi)).map_err(failure)?;
        }
        let mut rules = Self { ruleset: ruleset.create().map_err(failure)?, abi };

        let read = AccessFs::from_read(abi);
        let overwrite = AccessFs::WriteFile | AccessFs::Truncate;
        // Sockets that the sandbox itself listens on need no right; the host's need a grant.
        let write = AccessFs::from_all(abi)
            & !(AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix);
        // A socket is in no snapshot, and its address must be spelt as the command spells it.
        let write =
            if let Subject::BrokeredCommand = subject { AccessFs::MakeSock.into() } else { write };
        let devices = overwrite | AccessFs::IoctlDev;
        for placed in root.placed() {
            let rights = match placed.role {
                // A rule covers the mounts beneath it, so this one serves all that is read-only.
                Role::Frame if placed.target.parent().is_none() => read,
                Role::Frame | Role::Devices | Role::Host(MountAccess::Read) => continue,
                // Debuggers write to /proc/PID/mem, and browsers to /proc/self/uid_map.
                Role::Proc => overwrite,
                Role::Host(MountAccess::Device) => devices,
                Role::Temporary | Role::Private | Role::Host(MountAccess::Write) => write,
                Role::Host(MountAccess::Socket) => AccessFs::ResolveUnix.into(),
            };
            rules.allow(placed.mount.as_fd(), rights)?;
        }
        // One by one, since a rule for `/dev` would cover a workspace in `/dev/shm`.
        for name in DEVICES.iter().chain(&["pts"]) {
            let device = root.open(&format!("dev/{name}"), OFlags::PATH).map_err(failure)?;
            rules.allow(device.as_fd(), devices)?;
        }
        if let Subject::Broker(records) = subject {
            rules.allow(records, write | read)?;
        }
        // `/dev/stdout` opens the file anew, which may give what the stream has and no more.
        for stream in streams.plain() {
            let rights = match fcntl_getfl(stream).map_err(failure)? & OFlags::RWMODE {
                OFlags::RDONLY => AccessFs::ReadFile.into(),
                OFlags::WRONLY => overwrite,
                _ => overwrite | AccessFs::ReadFile,
            };
            // Pipes and sockets take no rule, and need none.
            let _ = rules.allow(stream, rights);
        }
        Ok(rules)
    }

    fn allow(&mut self, fd: BorrowedFd<'_>, rights: BitFlags<AccessFs>) -> Result<()> {
        let rights = match mount::type_of(fd).map_err(failure)? {
            FileType::Directory => rights & AccessFs::from_all(self.abi),
            _ => rights & AccessFs::from_file(self.abi),
        };
        if !rights.is_empty() {
            (&mut self.ruleset).add_rule(PathBeneath::new(fd, rights)).map_err(failure)?;
        }
        Ok(())
    }

    pub fn enforce(self) -> Result<()> {
        match self.ruleset.restrict_self().map_err(failure)?.ruleset {
            RulesetStatus::FullyEnforced => Ok(()),
            _ => Err(failure("the kernel enforces only some of them")),
        }
    }
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("cannot apply the Landlock rules: {cause}"))
}
