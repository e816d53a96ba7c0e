//! Finding the git directories of a tree, and where its links and pointers lead.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandkeep_git::GitConfig;
use sandkeep_tree::{
    Dir, Entry, File, Holds, Node, ObjectSource, find, lookup, read_dir, read_file, walk,
};
use sandkeep_types::{HostPath, RelPath, Result};

use crate::content::pointer_target;
use crate::names::{CONFIGS, is_repository};
use crate::{Protection, ProtectionRules, Reference, references};

/// A larger index is not read.
const MAX_INDEX: u64 = 32 << 20;
/// The kernel gives up at the same number.
const MAX_LINKS: usize = 40;
/// Git follows includes this deep.
const MAX_INCLUDES: usize = 10;

pub(crate) struct Layout {
    pub root: Dir,
    pub git_dirs: BTreeMap<RelPath, Vec<Entry>>,
    /// Each `.git` that is a file or a link.
    pub pointers: BTreeMap<RelPath, Node>,
}

/// Where a path leads within the tree.
#[derive(Default)]
pub(crate) struct Route {
    pub links: Vec<RelPath>,
    /// `None` if it leaves the workspace or never ends. It need not exist.
    pub end: Option<RelPath>,
}

impl Layout {
    pub fn shallowest_first(&self) -> impl Iterator<Item = &RelPath> {
        let mut all: Vec<_> = self.git_dirs.keys().collect();
        all.sort_by_key(|path| path.names().count());
        all.into_iter()
    }
}

impl Route {
    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// What must not change if it is to lead to the same content.
    pub fn into_paths(self) -> impl Iterator<Item = RelPath> {
        self.links.into_iter().chain(self.end).filter(|path| !path.is_root())
    }
}

/// Whether git would take a directory with these entries for a repository.
pub fn is_git_dir(entries: &[Entry]) -> bool {
    is_repository(|name| find(entries, name.as_bytes()).is_some())
}

/// The submodules of an index. `None` if it cannot be read, so that it could name any.
pub fn gitlinks(source: &dyn ObjectSource, index: &File) -> Result<Option<Vec<RelPath>>> {
    if index.size > MAX_INDEX {
        return Ok(None);
    }
    let paths = sandkeep_git::gitlinks(&read_file(source, index)?);
    Ok(paths.and_then(|paths| paths.iter().map(|path| RelPath::new(path).ok()).collect()))
}

impl Protection<'_> {
    pub(crate) fn roots(&self, root: &Dir) -> Result<Vec<HostPath>> {
        let all = sandkeep_tree::roots(self.objects, root)?.into_iter();
        all.map(|(path, _)| HostPath::new(path.under(self.workspace))).collect()
    }

    pub(crate) fn layout(&self, root: &Dir) -> Result<Layout> {
        let (mut git_dirs, mut pointers) = (BTreeMap::new(), BTreeMap::new());
        walk(self.objects, &RelPath::root(), root, Holds::GIT, &mut |path, entries| {
            match find(entries, b".git") {
                Some(Node::Dir(dir)) => {
                    git_dirs.insert(path.join(".git"), read_dir(self.objects, dir)?);
                }
                Some(node) => drop(pointers.insert(path.join(".git"), node.clone())),
                None => {}
            }
            if is_git_dir(entries) {
                git_dirs.insert(path.clone(), entries.to_vec());
            }
            Ok(())
        })?;
        Ok(Layout { root: *root, git_dirs, pointers })
    }

    /// The top of each checkout, with its index.
    pub fn indexes(&self, root: &Dir) -> Result<Vec<(RelPath, File)>> {
        let layout = self.layout(root)?;
        let own = layout.git_dirs.keys().filter(|dir| dir.name() == b".git");
        let mut checkouts: Vec<_> = own.map(|dir| (dir, Some(dir.clone()))).collect();
        for (path, node) in &layout.pointers {
            checkouts.push((path, self.pointer(root, path, node)?.end));
        }
        let index = |(name, dir): (&RelPath, Option<RelPath>)| {
            Some((name.parent()?, *find(layout.git_dirs.get(&dir?)?, b"index")?.as_file()?))
        };
        Ok(checkouts.into_iter().filter_map(index).collect())
    }

    pub(crate) fn small_file(&self, node: Option<&Node>) -> Result<Option<Vec<u8>>> {
        match node {
            Some(Node::File(file)) if file.size <= ProtectionRules::MAX_JUDGED as u64 => {
                read_file(self.objects, file).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The config at `path`, which may be a link, unless it is missing or git cannot read it.
    pub(crate) fn config(&self, root: &Dir, path: &RelPath) -> Result<Option<GitConfig>> {
        let from = path.parent().unwrap_or_default();
        let Some(real) = self.route(root, &from, path.name())?.end else { return Ok(None) };
        let text = self.small_file(lookup(self.objects, root, &real)?.as_ref())?;
        Ok(text.and_then(|text| GitConfig::parse(&text).ok()))
    }

    /// Resolves `text` from the directory `from`, as the host's kernel would.
    pub(crate) fn route(&self, root: &Dir, from: &RelPath, text: &[u8]) -> Result<Route> {
        let (mut route, mut at) = (Route::default(), from.clone());
        let (mut names, mut next) = (VecDeque::<Vec<u8>>::new(), Some(text.to_vec()));
        loop {
            if let Some(text) = next.take() {
                let mut text = Path::new(OsStr::from_bytes(&text));
                if text.is_absolute() {
                    let roots = self.roots(root)?;
                    let mut tops = [self.workspace].into_iter().chain(&roots);
                    let Some((top, within)) =
                        tops.find_map(|top| Some((top, text.strip_prefix(top).ok()?)))
                    else {
                        return Ok(route);
                    };
                    (at, text) =
                        (RelPath::covered(top, self.workspace, &roots).unwrap_or_default(), within);
                }
                text.iter().rev().for_each(|name| names.push_front(name.as_bytes().to_vec()));
            }
            match names.pop_front().as_deref() {
                None if at.is_outside() => {
                    let end = RelPath::covered(
                        &at.under(self.workspace),
                        self.workspace,
                        &self.roots(root)?,
                    );
                    return Ok(Route { end, ..route });
                }
                None => return Ok(Route { end: Some(at), ..route }),
                Some(b".") => {}
                Some(b"..") if !at.is_root() && at.as_bytes() != RelPath::HOST => {
                    at = at.parent().unwrap_or_default()
                }
                Some(name) if RelPath::is_name(name) => {
                    let path = at.join(name);
                    match lookup(self.objects, root, &path)? {
                        Some(Node::Symlink(_)) if route.links.len() == MAX_LINKS => {
                            return Ok(route);
                        }
                        Some(Node::Symlink(target)) => {
                            route.links.push(path);
                            next = Some(target.into());
                        }
                        _ => at = path,
                    }
                }
                Some(_) => return Ok(route),
            }
        }
    }

    /// Where the `.git`, `commondir` or `gitdir` at `path` sends git.
    pub(crate) fn pointer(&self, root: &Dir, path: &RelPath, node: &Node) -> Result<Route> {
        let from = path.parent().unwrap_or_default();
        let content = self.small_file(Some(node))?.unwrap_or_default();
        let text = match node {
            Node::Symlink(target) if path.name() == b".git" => Some(&**target),
            _ => pointer_target(path.name(), &content),
        };
        text.map_or(Ok(Route::default()), |text| self.route(root, &from, text))
    }

    /// The files and directories that the config of `git_dir` makes git read or run, as routes.
    pub(crate) fn config_routes(&self, layout: &Layout, git_dir: &RelPath) -> Result<Vec<Route>> {
        let (mut routes, mut seen) = (Vec::new(), BTreeSet::new());
        let mut configs: Vec<_> = CONFIGS.map(|name| (git_dir.join(name), 0)).into();
        while let Some((path, depth)) = configs.pop() {
            let from = path.parent().unwrap_or_default();
            let Some(config) = self.config(&layout.root, &path)? else { continue };
            for (reference, value) in references(&config).filter(|(_, it)| !it.starts_with(b"~")) {
                match reference {
                    Reference::Include => {
                        let route = self.route(&layout.root, &from, value)?;
                        let more = route.end.clone().filter(|_| depth < MAX_INCLUDES);
                        let more = more.filter(|path| seen.insert(path.clone()));
                        configs.extend(more.map(|path| (path, depth + 1)));
                        routes.push(route);
                    }
                    Reference::Hooks => {
                        let top = self.work_tree(layout, git_dir, &config)?;
                        routes.push(self.route(&layout.root, &top, value)?);
                    }
                }
            }
        }
        Ok(routes)
    }

    /// The directory that hooks run in.
    fn work_tree(&self, layout: &Layout, git_dir: &RelPath, config: &GitConfig) -> Result<RelPath> {
        let set = config.get("core", "worktree");
        let set = set.map(|text| self.route(&layout.root, git_dir, text)).transpose()?;
        let parent = git_dir.parent().filter(|_| git_dir.name() == b".git");
        Ok(set.and_then(|route| route.end).or(parent).unwrap_or_else(|| git_dir.clone()))
    }
}
