//! Builds the sandbox's root from the plan's mounts, and moves into it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, openat};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{chroot, fchdir, pivot_root};
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result};

use super::followed::FollowedFiles;
use super::mount::{self, DEVICE, HiddenTmpfs, READ_ONLY, WRITABLE};
use super::overlay::{self, Layers, Overlays};
use super::place::{self, Shape};
use super::pseudo;
use crate::{ConfinementPlan, Fallback, Mount, MountAccess, MountKind, userns};

/// What a mount is, as far as later steps care.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Ours, holds only mount points, and ends up read-only.
    Frame,
    /// `/dev`: a frame whose devices can be used.
    Devices,
    Proc,
    /// The sandbox's to write, and held in memory.
    Temporary,
    /// The sandbox's to write, and held on disk.
    Private,
    Host(MountAccess),
}

pub struct Placed {
    pub target: PathBuf,
    pub mount: OwnedFd,
    pub role: Role,
}

pub struct Root {
    pub hidden_tmpfs: HiddenTmpfs,
    pub notes: Vec<String>,
    pub followed: FollowedFiles,
    top: OwnedFd,
    placed: Vec<Placed>,

    feeds: Vec<(HostPath, OwnedFd)>,
    overlays: Overlays,
    memory: Option<u64>,
}

impl Root {
    pub fn new() -> Result<Self> {
        // From here on, no mount passes between us and the host.
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .map_err(|cause| userns::refusal(cause.into()))?;
        let action = || "create the sandbox's root";
        let mut hidden_tmpfs = HiddenTmpfs::new().cannot(action)?;
        let top = mount::tmpfs("755").cannot(action)?;
        hidden_tmpfs.keep(&top).cannot(action)?;
        let proc = pseudo::proc(&top, &mut hidden_tmpfs).map_err(|cause| {
            Error::io("mount a fresh /proc", cause).hint(userns::CONTAINER_CURE)
        })?;
        let dev = pseudo::dev(&top).cannot(|| "make the sandbox's /dev")?;
        pseudo::sys(&top, &mut hidden_tmpfs).cannot(|| "mount /sys")?;
        let placed = [
            ("/", top.try_clone().cannot(action)?, Role::Frame),
            ("/proc", proc, Role::Proc),
            ("/dev", dev, Role::Devices),
        ];
        let placed = placed.map(|(path, mount, role)| Placed { target: path.into(), mount, role });
        Ok(Self {
            hidden_tmpfs,
            notes: Default::default(),
            top,
            placed: placed.into(),
            feeds: Default::default(),
            followed: Default::default(),
            overlays: Default::default(),
            memory: None,
        })
    }

    pub fn build(&mut self, plan: &ConfinementPlan) -> Result<()> {
        self.memory = plan.limits.memory;
        let shm = Mount { target: HostPath::new("/dev/shm")?, kind: MountKind::Tmpfs };
        for mount in [&shm].into_iter().chain(&plan.mounts) {
            self.add(mount).map_err(|cause| {
                let is_link = cause.raw_os_error() == Some(libc::ELOOP);
                let step = mount.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
                let error = Error::io(format!("set up the sandbox ({step})"), cause);
                if is_link { error.hint("a part of that path has become a symlink") } else { error }
            })?;
        }
        Ok(())
    }

    fn add(&mut self, Mount { target, kind }: &Mount) -> io::Result<()> {
        let (mount, role) = match kind {
            MountKind::Bind { source, access } => {
                let attributes = match access {
                    MountAccess::Write => WRITABLE,
                    MountAccess::Read | MountAccess::Socket => READ_ONLY,
                    MountAccess::Device => DEVICE,
                };
                (mount::bind(mount::open_source(source)?, attributes)?, Role::Host(*access))
            }
            MountKind::Followed { source } => (
                mount::bind(mount::open_source(source)?, READ_ONLY)?,
                Role::Host(MountAccess::Read),
            ),
            MountKind::Private { source } => (private(source)?, Role::Private),
            MountKind::Tmpfs => (self.temporary("1777")?, Role::Temporary),
            MountKind::Feed => {
                let feed = mount::tmpfs("755")?;
                self.hidden_tmpfs.keep(&feed)?;
                let view = mount::bind(&feed, READ_ONLY)?;
                self.feeds.push((target.clone(), feed));
                (view, Role::Host(MountAccess::Socket))
            }
            MountKind::FeedFile { source } => {
                let feed = self.feeds.iter().find(|(path, _)| source.parent() == Some(path));
                let ((_, feed), name) =
                    feed.zip(source.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = openat(feed, name, flags, Mode::from_raw_mode(0o644))?;
                (mount::bind(file, READ_ONLY)?, Role::Host(MountAccess::Read))
            }
            MountKind::Overlay { lower, upper, work, part, fallback } => {
                self.overlay(Layers { lower, upper, work }, part, *fallback)?
            }
            MountKind::File { content } => {
                let mode = if content.starts_with(b"#!") { 0o755 } else { 0o644 };
                (self.hidden_tmpfs.file(content, mode)?, Role::Host(MountAccess::Read))
            }
            MountKind::Mask => return self.mask(target),
            MountKind::Symlink { to } => {
                return self.reach(target, Some(Shape::Symlink(to))).map(drop);
            }
        };
        let is_directory = mount::type_of(&mount)? == FileType::Directory;
        let shape = if is_directory { Shape::Directory } else { Shape::File };
        let point = self.reach(target, Some(shape))?;
        if let MountKind::Followed { source } = kind
            && let Err(cause) = self.followed.add(
                source,
                point.try_clone()?,
                mount.try_clone()?,
                &mut self.hidden_tmpfs,
            )
        {
            self.notes.push(format!(
                "if you replace {source}, the run will go on seeing the old one: {cause}"
            ));
        }
        self.place(target, mount, &point, role)
    }

    fn place(&mut self, target: &Path, mount: OwnedFd, at: &OwnedFd, role: Role) -> io::Result<()> {
        mount::attach(&mount, at)?;
        self.placed.push(Placed { target: target.to_owned(), mount, role });
        Ok(())
    }

    fn mask(&mut self, target: &Path) -> io::Result<()> {
        let point = match self.reach(target, None) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            point => point?,
        };
        if mount::type_of(&point)? == FileType::Directory {
            self.place(target, mount::tmpfs("755")?, &point, Role::Frame)
        } else {
            mount::attach(self.hidden_tmpfs.blank_for(&point, None)?, point)
        }
    }

    /// Opens `target` one name at a time from the mount that holds it, following no link. With a
    /// `shape`, what is missing is made, unless the directory is the host's.
    fn reach(&mut self, target: &Path, shape: Option<Shape<'_>>) -> io::Result<OwnedFd> {
        let holder = self.placed.iter().rfind(|placed| target.starts_with(&placed.target));
        let holder = holder.ok_or(io::ErrorKind::InvalidInput)?;
        let names = names_beneath(target, &holder.target)?;
        let mut at = holder.mount.try_clone()?;
        for (index, name) in names.iter().enumerate() {
            let is_last = index + 1 == names.len();
            at = match shape {
                Some(shape) if !matches!(holder.role, Role::Host(_) | Role::Proc) => {
                    place::ensure(at.as_fd(), name, if is_last { shape } else { Shape::Directory })?
                }
                _ => mount::open_entry(&at, *name)?,
            };
            if mount::type_of(&at)? == FileType::Symlink {
                if !(is_last && matches!(shape, None | Some(Shape::Symlink(_)))) {
                    return Err(rustix::io::Errno::LOOP.into());
                }
            } else if !is_last && holder.role == Role::Host(MountAccess::Write) {
                // Or the command could move the mount aside and leave its own files at that path.
                self.hidden_tmpfs.pin(at.as_fd())?;
            }
        }
        Ok(at)
    }

    fn temporary(&self, mode: &str) -> io::Result<OwnedFd> {
        let Some(limit) = self.memory else { return mount::tmpfs(mode) };
        // A backstop above the limit, so that the limit is what stops the run and gives the reason.
        let size = limit.saturating_mul(2).min(1 << 50).to_string();
        mount::create("tmpfs", &[("mode", mode), ("size", &size)], WRITABLE)
    }

    fn overlay(
        &mut self,
        layers: Layers<'_>,
        part: &RelPath,
        fallback: Fallback,
    ) -> io::Result<(OwnedFd, Role)> {
        let cause = match self.overlays.part(layers, part, &mut self.hidden_tmpfs) {
            Ok(mount) => return Ok((mount, Role::Private)),
            Err(cause) => cause,
        };
        let lower = &HostPath::new(part.under(layers.lower)).map_err(io::Error::other)?;
        let (mount, role, state) = match fallback {
            Fallback::Empty => {
                // Not `upper`, whose deletion marks mean nothing outside an overlay.
                let plain = overlay::own_directory(layers, part, "plain")?;
                (private(&plain)?, Role::Private, "starts empty")
            }
            Fallback::ReadOnly => {
                let mount = mount::bind(mount::open_source(lower)?, READ_ONLY)?;
                (mount, Role::Host(MountAccess::Read), "is read-only")
            }
        };
        self.notes.push(format!("{lower} {state} in the sandbox: no overlay on it: {cause}"));
        Ok((mount, role))
    }

    /// Leaves the host's mounts behind for good.
    pub fn enter(&self) -> Result<()> {
        let enter = || -> io::Result<()> {
            for placed in &self.placed {
                if matches!(placed.role, Role::Frame | Role::Devices) {
                    mount::seal(&placed.mount)?;
                }
            }
            // This stacks the old root on the hidden tmpfs, from where it can be detached.
            fchdir(&self.hidden_tmpfs)?;
            pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)?;
            // With the root on top of the hidden tmpfs, `..` leads nowhere, and the kernel does not count
            // us as in a chroot, where it would refuse the user namespaces that browsers make.
            mount::attach(&self.top, &self.hidden_tmpfs)?;
            fchdir(&self.top)?;
            Ok(chroot(".")?)
        };
        enter().cannot(|| "move into the sandbox's root")
    }

    pub fn placed(&self) -> &[Placed] {
        &self.placed
    }

    pub fn feeds(&self) -> &[(HostPath, OwnedFd)] {
        &self.feeds
    }

    /// For our own fixed paths only: this follows links.
    pub fn open(&self, path: &str, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(openat(&self.top, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }
}

pub fn names_beneath<'a>(path: &'a Path, top: &Path) -> io::Result<Vec<&'a OsStr>> {
    let name = |part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "the path is not in normal form")),
    };
    path.strip_prefix(top).map_err(io::Error::other)?.components().map(name).collect()
}

fn private(source: &Path) -> io::Result<OwnedFd> {
    let source = mount::open_source(source)?;
    place::make_usable(&source)?;
    mount::bind(source, WRITABLE)
}
