//! The git directory of a linked worktree or a submodule, which lies outside the workspace.
//!
//! The workspace's `.git` file is the sandbox's to forge. So the directory that it names is shown
//! only if that points back here.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkeep_confine::{MountAccess, MountGuardKind};
use sandkeep_git::{GitConfig, gitfile_target};
use sandkeep_protect::names::{CHECKOUT_STATE, GITS_DIRECTORIES, OBEYED_BY_GIT};
use sandkeep_protect::{Reference, references};

use crate::host::{Host, Route, entries, read_small};
use crate::layout::{Item, Layout};

/// Each costs mounts. Further submodules stay read-only.
const MAX_SUBMODULES: usize = 32;
/// Of object stores whose own lists are read.
const MAX_BORROWED: usize = 16;

pub struct GitDirs {
    pub own: PathBuf,
    pub common: PathBuf,
}

pub fn add(host: &Host, has_broker: bool, layout: &mut Layout) -> GitDirs {
    let pointer = host.workspace.join(".git");
    let Some((own, common)) = find(host, &pointer) else {
        add_borrowed_objects(host, &pointer, layout);
        return GitDirs { own: pointer.clone(), common: pointer };
    };
    layout.link(&own);
    layout.place(&common, Item::Bind(MountAccess::Write));
    layout.roots.push(common.end.clone());
    add_borrowed_objects(host, &common.end, layout);
    let dirs = GitDirs { own: own.end, common: common.end };

    let mut protector = Protector { host, layout, room: MAX_SUBMODULES };
    if dirs.own != dirs.common {
        for name in OBEYED_BY_GIT.iter().filter(|_| !has_broker).chain(&["modules", "worktrees"]) {
            protector.protect(dirs.common.join(name));
        }
        for state in CHECKOUT_STATE.map(|name| dirs.common.join(name)) {
            if host.exists(&state) {
                protector.protect(state);
            }
        }
        protector.layout.guard(&dirs.own, MountGuardKind::Writable);
        protector.protect(dirs.own.join("gitdir"));
        protector.hide_sibling_checkouts(&dirs.common);
    } else {
        protector.protect(dirs.own.join("worktrees"));
    }
    if !has_broker {
        protector.git_dir(&dirs.own);
        protector.protect(dirs.common.join("objects/info/alternates"));
    }
    protector.what_the_config_names(&dirs);
    dirs
}

/// Shows the object stores that `git_directory` borrows from, as after `git clone --reference`.
///
/// The list is the sandbox's to forge, and any repository on the machine could be named in it. So it
/// is a protected file, and only a directory of objects is shown.
fn add_borrowed_objects(host: &Host, git_directory: &Path, layout: &mut Layout) {
    let mut stores = vec![git_directory.join("objects")];
    for next in 0..MAX_BORROWED {
        let Some(store) = stores.get(next).cloned() else { return };
        // Only the first list is protected, and only under its own name.
        let path = store.join("info/alternates");
        let is_sound = host.route(&path).is_ok_and(|it| it.links.is_empty())
            && (next == 0 || !host.is_tainted(&store));
        let list = read_small(&path).filter(|_| is_sound).unwrap_or_default();
        for line in
            list.split(|byte| *byte == b'\n').filter(|line| !matches!(line, [] | [b'#', ..]))
        {
            let Some(route) = host.trusted(&store.join(OsStr::from_bytes(line))) else { continue };
            if route.end.ends_with("objects")
                && host.exists(&route.end.join("pack"))
                && !stores.contains(&route.end)
            {
                layout.place(&route, Item::Bind(MountAccess::Read));
                stores.push(route.end);
            }
        }
    }
}

/// The checkout that has the repository, if that lists `workspace` as a linked worktree.
pub fn main_checkout(workspace: &Path) -> Option<PathBuf> {
    let no_env = std::collections::BTreeMap::new();
    let mut host = Host::new(&no_env, Path::new("/"));
    (host.workspace, host.tainted) = (workspace.into(), vec![workspace.into()]);
    let (own, common) = find(&host, &workspace.join(".git"))?;
    Some(
        common
            .end
            .parent()
            .filter(|_| own.end != common.end && common.end.ends_with(".git"))?
            .into(),
    )
}

fn find(host: &Host, pointer: &Path) -> Option<(Route, Route)> {
    let follow = |from: &Path, text: &[u8]| host.trusted(&from.join(OsStr::from_bytes(text)));
    let own = follow(&host.workspace, gitfile_target(&read_small(pointer)?)?)?;
    let named_in = |name| follow(&own.end, read_small(&own.end.join(name))?.trim_ascii_end());
    let common = match named_in("commondir") {
        Some(common) => {
            let is_listed = own.end.parent() == Some(&common.end.join("worktrees"));
            (is_listed && named_in("gitdir")?.end == pointer).then_some(common)?
        }
        None => {
            let config = GitConfig::parse(&read_small(&own.end.join("config"))?).ok()?;
            let checkout = follow(&own.end, config.get("core", "worktree")?)?;
            (checkout.end == host.workspace).then(|| own.clone())?
        }
    };
    let holds_home = host.real_home.starts_with(&common.end);
    let is_repository = ["HEAD", "objects"].iter().all(|name| host.exists(&common.end.join(name)));
    (is_repository && !holds_home && !host.is_tainted(&common.end)).then_some((own, common))
}

struct Protector<'a> {
    host: &'a Host<'a>,
    layout: &'a mut Layout,
    room: usize,
}

impl Protector<'_> {
    /// Covers `path` and, if it is a link, whatever of its way the sandbox could change.
    fn protect(&mut self, path: PathBuf) {
        let Ok(route) = self.host.route(&path) else { return };
        for (link, _) in route.links {
            if self.layout.is_writable(&link) {
                self.layout.guard(link, MountGuardKind::ReadOnly);
            }
        }
        match route.found {
            _ if !self.layout.is_writable(&route.end) || route.end == self.host.workspace => {}
            Some(_) => self.layout.guard(route.end, MountGuardKind::ReadOnly),
            None => self.layout.keep_absent.push(route.end),
        }
    }

    fn git_dir(&mut self, directory: &Path) {
        OBEYED_BY_GIT.iter().for_each(|name| self.protect(directory.join(name)));
        self.protect(directory.join("modules"));
        self.submodules(&directory.join("modules"));
    }

    /// A submodule's name may have slashes, so its git directory can lie at any depth.
    fn submodules(&mut self, directory: &Path) {
        for (inner, _) in entries(directory).filter(|(_, kind)| kind.is_dir()) {
            if !self.host.exists(&inner.join("HEAD")) {
                self.submodules(&inner);
            } else if self.room > 0 {
                self.room -= 1;
                self.layout.guard(&inner, MountGuardKind::Writable);
                self.protect(inner.join("worktrees"));
                self.git_dir(&inner);
            }
        }
    }

    /// Some keep their worktrees inside a bare repository.
    fn hide_sibling_checkouts(&mut self, common: &Path) {
        if common.ends_with(".git") && !self.host.workspace.starts_with(common) {
            return;
        }
        for (path, _) in entries(common).filter(|(_, kind)| kind.is_dir()) {
            if !GITS_DIRECTORIES.iter().any(|name| path.ends_with(name)) {
                self.layout.put(path, Item::Mask);
            }
        }
    }

    /// A shared config and shared hooks can make the host run files of this workspace.
    fn what_the_config_names(&mut self, dirs: &GitDirs) {
        for (hook, _) in entries(&dirs.common.join("hooks")).filter(|(_, kind)| kind.is_symlink()) {
            self.protect(hook);
        }
        for (directory, name) in [(&dirs.common, "config"), (&dirs.own, "config.worktree")] {
            let text = read_small(&directory.join(name)).unwrap_or_default();
            for (reference, value) in references(&GitConfig::parse(&text).unwrap_or_default()) {
                let from = match reference {
                    Reference::Hooks => &self.host.workspace,
                    Reference::Include => directory,
                };
                self.protect(self.host.git_path(value, from));
            }
        }
    }
}
