//! Looks at the host's file system, and remembers which links each path leads through.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, FileType, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};

/// The kernel gives up at the same number.
const MAX_LINKS: usize = 40;
/// A settings file that is larger is not read.
const MAX_SMALL_FILE: u64 = 1 << 20;

/// Where a path leads.
#[derive(Clone, Debug)]
pub struct Route {
    /// Each link on the way, at its real place, with its content.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Holds no link.
    pub end: PathBuf,
    /// `None` if nothing is there.
    pub found: Option<Metadata>,
}

impl Route {
    pub fn kind(&self) -> Option<FileType> {
        self.found.as_ref().map(Metadata::file_type)
    }

    pub fn is_dir(&self) -> bool {
        self.found.as_ref().is_some_and(Metadata::is_dir)
    }

    pub fn is_file(&self) -> bool {
        self.found.as_ref().is_some_and(Metadata::is_file)
    }
}

pub struct Host<'a> {
    env: &'a BTreeMap<OsString, OsString>,
    /// Most paths share their first parts, and every run looks up a hundred of them.
    seen: RefCell<HashMap<OsString, Option<Metadata>>>,
    /// As the caller spells it.
    pub home: PathBuf,
    pub real_home: PathBuf,
    pub workspace: PathBuf,
    /// Where a sandbox may have written: no link or pointer there is believed.
    pub tainted: Vec<PathBuf>,
}

impl<'a> Host<'a> {
    pub fn new(env: &'a BTreeMap<OsString, OsString>, home: &Path) -> Self {
        let mut host = Self {
            env,
            seen: RefCell::default(),
            home: home.to_owned(),
            real_home: home.to_owned(),
            workspace: PathBuf::new(),
            tainted: Vec::new(),
        };
        if let Ok(route) = host.route(home) {
            host.real_home = route.end;
        }
        host
    }

    pub fn var(&self, name: &str) -> Option<&OsStr> {
        self.env.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub fn path_var(&self, name: &str) -> Option<PathBuf> {
        self.var(name).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// Expands a path as git's config has it.
    pub fn git_path(&self, value: &[u8], from: &Path) -> PathBuf {
        match value.strip_prefix(b"~/") {
            Some(rest) => self.home.join(OsStr::from_bytes(rest)),
            None => from.join(OsStr::from_bytes(value)),
        }
    }

    /// Where the host keeps what is by default at `usual` in the home directory.
    pub fn xdg(&self, usual: &str) -> PathBuf {
        let bases = [
            (".cache/", "XDG_CACHE_HOME"),
            (".config/", "XDG_CONFIG_HOME"),
            (".local/share/", "XDG_DATA_HOME"),
        ];
        let moved = bases.into_iter().find_map(|(prefix, name)| {
            usual.strip_prefix(prefix).and_then(|rest| Some(self.path_var(name)?.join(rest)))
        });
        moved.unwrap_or_else(|| self.home.join(usual))
    }

    fn look(&self, path: &Path) -> io::Result<Option<Metadata>> {
        if let Some(known) = self.seen.borrow().get(path.as_os_str()) {
            return Ok(known.clone());
        }
        let found = match fs::symlink_metadata(path) {
            Ok(found) => Some(found),
            Err(error) if is_absence(&error) => None,
            Err(error) => return Err(error),
        };
        self.seen.borrow_mut().insert(path.into(), found.clone());
        Ok(found)
    }

    /// Follows an absolute path as the kernel would. Past a missing part it goes by spelling.
    pub fn route(&self, path: &Path) -> io::Result<Route> {
        let mut route = Route { links: Vec::new(), end: PathBuf::from("/"), found: None };
        let (mut rest, mut exists) = (path.to_owned(), true);
        'path: loop {
            let mut parts = rest.components();
            while let Some(part) = parts.next() {
                match part {
                    Component::Normal(name) => route.end.push(name),
                    Component::ParentDir => drop(route.end.pop()),
                    Component::RootDir => route.end = PathBuf::from("/"),
                    Component::CurDir | Component::Prefix(_) => continue,
                }
                route.found = if exists { self.look(&route.end)? } else { None };
                exists = route.found.is_some();
                if route.found.as_ref().is_some_and(Metadata::is_symlink) {
                    if route.links.len() == MAX_LINKS {
                        return Err(rustix::io::Errno::LOOP.into());
                    }
                    let to = fs::read_link(&route.end)?;
                    rest = to.join(parts.as_path());
                    route.links.push((route.end.clone(), to));
                    route.end.pop();
                    route.found = self.look(&route.end)?;
                    continue 'path;
                }
            }
            return Ok(route);
        }
    }

    pub fn exists(&self, path: &Path) -> bool {
        self.route(path).is_ok_and(|route| route.found.is_some())
    }

    pub fn is_tainted(&self, path: &Path) -> bool {
        self.tainted.iter().any(|area| path.starts_with(area))
    }

    /// A link on the route that a sandbox could have made.
    pub fn planted_link<'r>(&self, route: &'r Route) -> Option<&'r Path> {
        route.links.iter().map(|(link, _)| &**link).find(|link| self.is_tainted(link))
    }

    /// The route to something that exists, unless a sandbox could have steered it.
    pub fn trusted(&self, path: &Path) -> Option<Route> {
        let route = self.route(path).ok()?;
        (route.found.is_some() && self.planted_link(&route).is_none()).then_some(route)
    }

    /// Whether showing `path` would show the home directory, or what lies beside the workspace.
    pub fn is_too_wide(&self, path: &Path) -> bool {
        self.workspace.starts_with(path) || self.real_home.starts_with(path)
    }
}

fn is_absence(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// The content of a regular file, which is no link, FIFO or giant.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let size = file.metadata().ok().filter(Metadata::is_file)?.len();
    let mut content = Vec::with_capacity(size.min(MAX_SMALL_FILE) as usize + 1);
    file.take(MAX_SMALL_FILE + 1).read_to_end(&mut content).ok()?;
    (content.len() as u64 <= MAX_SMALL_FILE).then_some(content)
}

/// The entries of a directory with their types, or none if it cannot be listed.
pub fn entries(directory: &Path) -> impl Iterator<Item = (PathBuf, FileType)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?)))
}
