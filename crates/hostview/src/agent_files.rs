//! What one program needs beyond the policy: its own installation, some of the user's files, and
//! files that are written for it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, renameat, unlinkat};
use sandkeep_confine::{MountAccess, MountGuardKind};
use sandkeep_types::{Error, IoContext, Result};

use crate::host::{Host, Route, entries};
use crate::layout::{Item, Layout};
use crate::{Spec, View, private, shown, survey};

/// A larger file in the private home is not amended, but started anew.
const MAX_STATE: u64 = 16 << 20;

/// What [`AgentFiles`] are chosen by. The paths are as the run sees them, with no links in them.
pub struct Seen<'a> {
    /// The private home.
    pub home: &'a Path,
    pub workspace: &'a Path,
    pub cwd: &'a Path,
    /// The host's path that corresponds to one of the run's.
    pub on_host: &'a dyn Fn(&Path) -> PathBuf,
    /// The content of a small file of the host, unless the policy denies it.
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// The real path of a regular file of the host, unless a sandbox can write it or steer the way to it.
    pub own_file: &'a dyn Fn(&Path) -> Option<PathBuf>,
}

/// All of it is read-only, and the policy's denies hold for it.
#[derive(Default)]
pub struct AgentFiles {
    /// Each is shown with the `node_modules` or the virtual environment that it lies in. A container gets only the first.
    pub programs: Vec<PathBuf>,
    /// Paths of the host, each with where it is to be found inside.
    pub shared: Vec<(PathBuf, PathBuf)>,
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

pub type ChooseAgentFiles<'a> = &'a mut dyn FnMut(&Seen) -> Result<AgentFiles>;

/// As [`build`](crate::build), with what `agent_files` asks for.
pub fn build_for_agent(spec: &Spec, agent_files: ChooseAgentFiles) -> Result<View> {
    survey::survey(spec, Some(agent_files))?.realise(spec)
}

impl AgentFiles {
    pub fn append(&mut self, mut other: Self) {
        self.programs.append(&mut other.programs);
        self.shared.append(&mut other.shared);
        self.files.append(&mut other.files);
    }

    /// This comes before the denies.
    pub(crate) fn share(&self, host: &Host, layout: &mut Layout) {
        for route in self.programs.iter().filter_map(|path| host.trusted(path)) {
            let modules = route.end.ancestors().filter(|up| up.ends_with("node_modules")).last();
            let environment =
                || route.end.ancestors().nth(2).filter(|up| host.exists(&up.join("pyvenv.cfg")));
            if show(host, &route, modules.or_else(environment).unwrap_or(&route.end), layout) {
                layout.link(&route);
            }
        }
        for (source, target) in &self.shared {
            share(host, source, target, layout);
        }
    }

    /// This comes after the denies, since it takes directories apart.
    pub(crate) fn place_files(&self, host: &Host, layout: &mut Layout) -> Result<()> {
        for (path, content) in &self.files {
            let mut path = path.clone();
            if layout.source_of(&path).is_some() {
                let route = host.route(&path).cannot(|| format!("look up {}", shown(&path)))?;
                layout.link(&route);
                if layout.is_writable(&route.end) && route.is_file() {
                    // Or a copy of its directory would be laid over it.
                    layout.guard(&route.end, MountGuardKind::ReadOnly);
                } else if !route.is_file() && layout.source_of(&route.end).is_some() {
                    make_room(host, &route.end, layout)?;
                }
                path = route.end;
            }
            layout.guards.retain(|(at, kind)| *at != path || *kind != MountGuardKind::Hidden);
            layout.items.insert(path, Item::File(content.clone()));
        }
        Ok(())
    }
}

/// Returns whether `path`, which `route` leads into, can now be seen.
fn show(host: &Host, route: &Route, path: &Path, layout: &mut Layout) -> bool {
    let is_kernels = ["/dev", "/proc", "/sys"].iter().any(|own| path.starts_with(own));
    let is_fit = (route.is_dir() || route.is_file()) && !is_kernels && !host.is_too_wide(path);
    if is_fit && layout.source_of(path).is_none() {
        layout.put(path, Item::Bind(MountAccess::Read));
        // Like a toolchain, it is held to the ceiling.
        layout.toolchains.push(path.to_owned());
    }
    is_fit
}

/// Dotfiles are often links, and so are the entries of a directory of them.
fn share(host: &Host, source: &Path, target: &Path, layout: &mut Layout) {
    let Some(route) = host.trusted(source) else { return };
    if !show(host, &route, &route.end, layout) {
        return;
    }
    if route.end != target && layout.source_of(target).is_none() {
        layout.put(target, Item::Link(route.end.clone()));
    }
    for (entry, kind) in entries(&route.end) {
        if let Some(to) = host.trusted(&entry).filter(|_| kind.is_symlink())
            && to.end.extension().is_some_and(|kind| kind == "md" || kind == "toml")
            && show(host, &to, &to.end, layout)
        {
            layout.link(&to);
        }
    }
}

/// No mount point can be made in a directory of the host. So the innermost one above `path` gives
/// way to a directory of ours, in which each of its entries is mounted.
fn make_room(host: &Host, path: &Path, layout: &mut Layout) -> Result<()> {
    let directory = path.ancestors().skip(1).find(|above| host.exists(above));
    let directory = directory.filter(|_| !layout.is_writable(path)).ok_or_else(|| {
        Error::refused(format!("cannot put {} in a directory that the run may write", shown(path)))
            .hint("take away the grant that covers it")
    })?;
    layout.items.insert(directory.to_owned(), Item::Mask);
    for (entry, kind) in entries(directory).filter(|(entry, _)| !path.starts_with(entry)) {
        if layout.guards.contains(&(entry.clone(), MountGuardKind::Hidden)) {
            continue;
        }
        match std::fs::read_link(&entry) {
            Ok(to) => layout.put(entry, Item::Link(to)),
            Err(_) if kind.is_dir() || kind.is_file() => {
                layout.put(entry, Item::Bind(MountAccess::Read));
            }
            Err(_) => {}
        }
    }
    Ok(())
}

/// Rewrites a file in the sandbox's private home, if `change` has new content for it.
///
/// The sandbox writes that directory, perhaps at this moment, so no link is followed. Whatever it
/// has put in the way is its loss alone.
pub fn amend_home(spec: &Spec, path: &Path, change: impl FnOnce(&[u8]) -> Option<Vec<u8>>) {
    let amend = || -> io::Result<()> {
        let home = spec.private_dir.join(private::HOME);
        private::make_directory(&home).map_err(io::Error::other)?;
        let directory = open_beneath(&home, path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
        let (mut old, flags) = (Vec::new(), OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC);
        if let Ok(file) = openat(&directory, name, flags, Mode::empty()) {
            let _ = File::from(file).take(MAX_STATE).read_to_end(&mut old);
        }
        let Some(new) = change(&old) else { return Ok(()) };
        let staged = format!(".sandkeep-{}", std::process::id());
        let _ = unlinkat(&directory, &staged, AtFlags::empty());
        let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        File::from(openat(&directory, &staged, flags, Mode::RUSR | Mode::WUSR)?).write_all(&new)?;
        Ok(renameat(&directory, &staged, &directory, name)?)
    };
    let _ = amend();
}

fn open_beneath(top: &Path, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    path.iter().try_fold(openat(CWD, top, flags, Mode::empty())?, |directory, name| {
        let _ = mkdirat(&directory, name, Mode::RWXU);
        Ok(openat(&directory, name, flags, Mode::empty())?)
    })
}
