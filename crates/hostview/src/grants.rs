//! The paths that the command line and the policy name.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sandkeep_confine::MountAccess;
use sandkeep_types::{Error, Result};

use crate::host::{Host, Route};
use crate::layout::{Item, Layout};
use crate::{Spec, Why, shown};

/// A policy that names one of these means the sandbox's own.
const OWN: [&str; 11] = [
    "/tmp",
    "/var/tmp",
    "/dev",
    "/dev/full",
    "/dev/null",
    "/dev/pts",
    "/dev/random",
    "/dev/shm",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
];

/// A grant from the command line.
pub struct Typed {
    pub words: String,
    pub path: PathBuf,
    pub access: MountAccess,
}

/// Adds what the command line grants, and every path that the sandbox may write.
pub fn add(
    spec: &Spec,
    written: &[PathBuf],
    host: &mut Host,
    layout: &mut Layout,
) -> Result<Vec<Typed>> {
    let options = [
        ("--write", &spec.grants.write, MountAccess::Write, true),
        ("--write-uncovered", &spec.grants.write_uncovered, MountAccess::Write, false),
        ("--socket", &spec.grants.sockets, MountAccess::Socket, false),
        ("--read", &spec.grants.read, MountAccess::Read, false),
    ];
    let mut typed = Vec::new();
    for (option, paths, access, is_covered) in options {
        for path in paths {
            let context = format!("{option} {}", shown(path));
            let found = find(host, &spec.cwd.join(path), access);
            typed.push((found.map_err(|error| error.context(&context))?, (context, is_covered)));
        }
    }
    let written: Vec<_> = written.iter().filter_map(|path| of_policy(host, path)).collect();

    let typed_writes = typed.iter().filter(|((_, access), _)| *access == MountAccess::Write);
    let writes = typed_writes.map(|((route, _), _)| route).chain(&written);
    host.tainted.extend(writes.map(|route| route.end.clone()));

    for ((route, access), (context, is_covered)) in &typed {
        if let Some(link) = leaves_through_planted_link(host, route) {
            let message = format!("{context}: a sandbox could have made the link {}", shown(link));
            return Err(Error::refused(message).hint(format!(
                "it leads to {}; if that is what you mean, name it",
                shown(&route.end)
            )));
        }
        grant(host, route, *access, *is_covered, layout);
    }
    for route in written.iter().filter(|route| host.planted_link(route).is_none()) {
        grant(
            host,
            route,
            if is_device(route) { MountAccess::Device } else { MountAccess::Write },
            true,
            layout,
        );
    }
    let typed = typed.into_iter();
    Ok(typed
        .map(|((route, access), (words, _))| Typed { words, path: route.end, access })
        .collect())
}

/// The route to a path that a policy names, if the host has it and the sandbox has none of its own.
pub fn of_policy(host: &Host, path: &Path) -> Option<Route> {
    let is_own = |path: &Path| is_kernels(path) || OWN.iter().any(|own| path == Path::new(own));
    if is_own(path) {
        return None;
    }
    host.trusted(path).filter(|route| !is_own(&route.end))
}

fn is_kernels(path: &Path) -> bool {
    path.parent().is_none() || path.starts_with("/proc") || path.starts_with("/sys")
}

fn is_device(route: &Route) -> bool {
    route.kind().is_some_and(|kind| kind.is_char_device() || kind.is_block_device())
        || route.is_dir() && route.end.starts_with("/dev") && !route.end.starts_with("/dev/shm")
}

fn leaves_through_planted_link<'r>(host: &Host, route: &'r Route) -> Option<&'r Path> {
    let link = host.planted_link(route)?;
    let mut areas = host.tainted.iter().filter(|area| link.starts_with(area));
    (!areas.any(|area| route.end.starts_with(area))).then_some(link)
}

fn find(host: &Host, path: &Path, access: MountAccess) -> Result<(Route, MountAccess)> {
    let route = host.route(path).map_err(|cause| Error::io("look it up", cause))?;
    let Some(kind) = route.kind() else {
        return Err(Error::not_found(format!("{} does not exist", shown(&route.end)))
            .hint("only what exists can be granted: create it first, or grant its directory"));
    };
    if is_kernels(&route.end) || route.end == Path::new("/dev") {
        return Err(Error::refused("the sandbox has its own /, /dev, /proc and /sys")
            .hint("grant the directories or devices that the command needs"));
    }
    let access = match access {
        MountAccess::Socket if !kind.is_socket() => {
            return Err(Error::usage("that is not a Unix socket")
                .hint("files and directories take `--read` or `--write`"));
        }
        MountAccess::Read | MountAccess::Write if kind.is_socket() => {
            return Err(Error::usage("that is a socket").hint("grant it with `--socket`"));
        }
        MountAccess::Read if is_device(&route) => {
            return Err(Error::refused("a device cannot be granted for reading alone")
                .hint("grant it with `--write`"));
        }
        MountAccess::Write if is_device(&route) => MountAccess::Device,
        access => access,
    };
    Ok((route, access))
}

fn grant(host: &Host, route: &Route, access: MountAccess, is_covered: bool, layout: &mut Layout) {
    layout.place(route, Item::Bind(access));
    layout.granted.push(route.end.clone());
    layout.single_files.extend(route.is_file().then(|| route.end.clone()));
    if access == MountAccess::Write && !route.end.starts_with(&host.workspace) {
        match is_covered {
            true => layout.roots.push(route.end.clone()),
            false => layout.uncovered.push((route.end.clone(), Why::Grant)),
        }
    }
}
