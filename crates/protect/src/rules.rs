//! The verdict on one path.

use sandkeep_policy::HostPattern;
use sandkeep_types::{HostPath, RelPath};
use serde::{Deserialize, Serialize};

use crate::config::Remotes;
use crate::names::{AgentPart, Role, is_repository};

type Exists<'a> = &'a dyn Fn(&RelPath) -> bool;

/// What is protected in one workspace while one run lasts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProtectionRules {
    pub(crate) workspace: Option<HostPath>,
    /// The sandbox's roots beside the workspace.
    pub(crate) roots: Vec<HostPath>,
    /// Protected at the top of the workspace, and of each of the agents' worktrees.
    pub(crate) named: Paths,
    /// What links and git's configs lead to, and the links on the way.
    pub(crate) referenced: Paths,
    /// Protected at the top of every repository.
    pub(crate) hooks_paths: Vec<HooksPath>,
    /// Those that their name does not give away, such as a bare repository.
    pub(crate) git_directories: Paths,
    /// A file of git's leads through these, so anything but a directory could send git elsewhere.
    pub(crate) followed: Paths,
    pub(crate) mounted: Paths,
    pub(crate) remotes: Remotes,
    pub(crate) hosts: Vec<HostPattern>,
    #[serde(default)]
    pub(crate) is_hosted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    File,
    Directory,
    /// A symbolic link, a FIFO or the like.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathVerdict {
    Ordinary,
    /// The run gets its own copy of `top`, the path or an ancestor, which waits for `accept`.
    Held {
        top: RelPath,
    },
    /// The path is a file that is held unless [`ProtectionRules::is_harmless`] lets its new content through.
    Judged,
}

/// Sorted, so that it can be searched for part of a path without a copy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Paths(Vec<RelPath>);

impl Paths {
    pub fn extend(&mut self, paths: impl IntoIterator<Item = RelPath>) {
        for path in paths {
            if let Err(at) = self.0.binary_search(&path) {
                self.0.insert(at, path);
            }
        }
    }

    fn has(&self, path: &[u8]) -> bool {
        self.0.binary_search_by(|one| one.as_bytes().cmp(path)).is_ok()
    }

    fn has_beneath(&self, directory: &[u8]) -> bool {
        let prefix = || directory.iter().chain(b"/");
        let first = self.0.partition_point(|one| one.as_bytes().iter().lt(prefix()));
        let rest = self.0.get(first).and_then(|one| one.as_bytes().strip_prefix(directory));
        rest.is_some_and(|rest| rest.starts_with(b"/"))
    }
}

/// A relative `core.hooksPath`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HooksPath {
    /// Without any leading `..`.
    path: RelPath,
    /// It had one, so it can start from a directory that is no repository.
    leads_up: bool,
}

impl HooksPath {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (mut path, mut leads_up) = (RelPath::root(), false);
        for name in text.split(|byte| *byte == b'/') {
            match (name, path.parent()) {
                (b"..", Some(parent)) => path = parent,
                (b"..", None) => leads_up = true,
                _ if RelPath::is_name(name) => path = path.join(name),
                _ => {}
            }
        }
        let is_relative = !matches!(text, [b'/' | b'~', ..]);
        let is_default = path.as_bytes() == b".git/hooks";
        (is_relative && !is_default && !path.is_root()).then_some(Self { path, leads_up })
    }
}

/// One name on the way to a path.
#[derive(Clone, Copy)]
struct Step<'a> {
    parent: &'a [u8],
    name: &'a [u8],
    /// Up to and including `name`.
    path: &'a [u8],
    /// What follows it.
    rest: &'a [u8],
}

fn steps(path: &RelPath) -> impl Iterator<Item = Step<'_>> {
    let (bytes, mut parent_end, mut start) = (path.as_bytes(), 0, 0);
    path.names().map(move |name| {
        let (parent, end) = (&bytes[..parent_end], start + name.len());
        (parent_end, start) = (end, end + usize::from(name != RelPath::HOST));
        Step { parent, name, path: &bytes[..end], rest: bytes.get(start..).unwrap_or_default() }
    })
}

/// `bytes` is the start of a path, up to the end of a name.
fn owned(bytes: &[u8]) -> RelPath {
    RelPath::parse(bytes).unwrap_or_default()
}

/// What git does with an entry of a git directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum GitEntry {
    Hooks,
    Judged,
    /// The state of a rebase or a cherry-pick, some of which names programs.
    Operation,
}

impl GitEntry {
    fn of(name: &[u8]) -> Option<Self> {
        match name {
            b"hooks" => Some(Self::Hooks),
            b"config" | b"config.worktree" | b"commondir" => Some(Self::Judged),
            b"rebase-merge" | b"sequencer" => Some(Self::Operation),
            _ => None,
        }
    }
}

struct Finding {
    verdict: PathVerdict,
    /// For a directory: see [`ProtectionRules::may_protect_beneath`].
    protects_beneath: bool,
}

impl ProtectionRules {
    /// The rules that need no look at the workspace: `named` is what the policy protects.
    pub fn new(workspace: &HostPath, named: &[RelPath]) -> Self {
        let mut rules = Self { workspace: Some(workspace.clone()), ..Self::default() };
        rules.named.extend(named.iter().cloned());
        rules
    }

    /// Snapshots then hold the workspace's build caches too.
    pub fn is_hosted(&self) -> bool {
        self.is_hosted
    }

    /// Nothing is protected in a hosted workspace, since no host's tools will run anything there.
    pub fn hosted(workspace: &HostPath) -> Self {
        Self { is_hosted: true, ..Self::new(workspace, &[]) }
    }

    /// What becomes of making, changing or removing `path`, which has or is to have this shape.
    ///
    /// No link may be on the way to `path`. `exists` asks the workspace, without following a link.
    /// It is called only for the few names that git obeys.
    pub fn verdict(&self, path: &RelPath, shape: Shape, exists: Exists) -> PathVerdict {
        self.examine(path, shape, exists).verdict
    }

    /// Whether `directory` can have entries that are protected only by being there. After a rename
    /// to it, or a write that [may complete a repository](Self::may_complete_repository) in it, ask
    /// for the verdict on each entry, and descend where this is true again.
    pub fn may_protect_beneath(&self, directory: &RelPath, exists: Exists) -> bool {
        if self.is_hosted {
            return false;
        }
        directory.is_root()
            || self.examine(directory, Shape::Directory, exists).protects_beneath
            || is_repository(|name| exists(&directory.join(name)))
            || !self.hooks_paths.is_empty() && exists(&directory.join(".git"))
    }

    /// Whether making `path` can turn its parent into a repository, and so protect what is there.
    pub fn may_complete_repository(&self, path: &RelPath) -> bool {
        match path.name() {
            _ if self.is_hosted => false,
            b"HEAD" | b"commondir" | b"objects" | b"refs" => {
                !path.parent().is_some_and(|parent| self.is_git_directory(&parent))
            }
            b".git" => !self.hooks_paths.is_empty() && path.names().count() > 1,
            _ => false,
        }
    }

    /// Whether `directory` is a git directory by its name, or was one when the run started.
    pub fn is_git_directory(&self, directory: &RelPath) -> bool {
        steps(directory)
            .fold(self.top_role(), |role, step| self.role(role, step))
            .is_git_directory()
    }

    /// Mounts cover these paths, and a copy of a directory above one would lose them. So such a
    /// directory is ordinary, and each of its entries is held by itself.
    pub fn split_around(&mut self, mounted: impl IntoIterator<Item = RelPath>) {
        self.mounted.extend(mounted);
    }

    /// The hosts that a new remote may name, beside those of the remotes that exist.
    pub fn allow_hosts(&mut self, hosts: impl IntoIterator<Item = HostPattern>) {
        self.hosts.extend(hosts);
    }

    fn top_role(&self) -> Role {
        if self.git_directories.has(b"") { Role::GitDirectory } else { Role::Plain }
    }

    fn role(&self, parent: Role, step: Step) -> Role {
        match parent.of_child(step.name) {
            Role::Plain if self.git_directories.has(step.path) => Role::GitDirectory,
            role => role,
        }
    }

    fn examine(&self, path: &RelPath, wanted: Shape, exists: Exists) -> Finding {
        if self.is_hosted {
            return Finding { verdict: PathVerdict::Ordinary, protects_beneath: false };
        }
        let held = |top| Finding {
            verdict: PathVerdict::Held { top: owned(top) },
            protects_beneath: true,
        };
        let mut parent_role = self.top_role();
        // Where the innermost checkout starts in `path`.
        let mut checkout = 0;
        let (mut is_parent_split, mut is_parent_operation) = (false, false);
        for step in steps(path) {
            let shape = if step.rest.is_empty() { wanted } else { Shape::Directory };
            let in_checkout = &step.path[checkout..];
            let (role, agent_part) = (self.role(parent_role, step), AgentPart::of(in_checkout));
            let entry = GitEntry::of(step.name)
                .filter(|entry| *entry != GitEntry::Judged || shape != Shape::Directory)
                .filter(|_| parent_role != Role::Modules && parent_role != Role::Worktrees)
                .filter(|_| parent_role.is_git_directory() || has_repository(step.parent, exists));

            let is_protected = is_parent_split && agent_part != Some(AgentPart::Worktrees)
                || self.named.has(in_checkout)
                || checkout > 0 && self.named.has(step.path)
                || self.referenced.has(step.path)
                || entry == Some(GitEntry::Hooks) && !is_made_by_git_init(step, wanted)
                || self
                    .hooks_paths
                    .iter()
                    .any(|it| self.ends_at(it, it.path.as_bytes(), step, exists));
            let is_split =
                || agent_part == Some(AgentPart::Settings) || self.mounted.has_beneath(step.path);
            if is_protected && (shape != Shape::Directory || !is_split()) {
                return held(step.path);
            }
            if step.rest.is_empty() {
                let is_on_the_way = is_protected
                    || agent_part.is_some()
                    || matches!(entry, Some(GitEntry::Hooks | GitEntry::Operation))
                    || matches!(role, Role::Modules | Role::Worktrees)
                    || matches!(parent_role, Role::Modules | Role::Worktrees)
                    || self.followed.has(step.path)
                    || self.followed.has_beneath(step.path)
                    || self.leads_to_protected(step, in_checkout, exists);
                // A later run is shown the object stores that a repository borrows from.
                let is_in_git = |end: &[u8]| {
                    step.path
                        .strip_suffix(end)
                        .is_some_and(|git| self.is_git_directory(&owned(git)))
                };
                let is_judged = entry == Some(GitEntry::Judged)
                    || is_in_git(b"/objects/info/alternates")
                    || step.name == b".git"
                    || is_parent_operation
                        && matches!(step.name, b"git-rebase-todo" | b"strategy" | b"opts");
                let is_followed =
                    role != Role::Plain || self.git_directories.has_beneath(step.path);
                let verdict = match shape {
                    Shape::File | Shape::Other if is_on_the_way => return held(step.path),
                    Shape::Other if is_judged || is_followed => return held(step.path),
                    Shape::File if is_judged => PathVerdict::Judged,
                    _ => PathVerdict::Ordinary,
                };
                return Finding {
                    verdict,
                    protects_beneath: is_on_the_way
                        || is_followed
                        || is_in_git(b"/objects")
                        || is_in_git(b"/objects/info"),
                };
            }
            if agent_part == Some(AgentPart::Checkout) {
                checkout = step.path.len() + 1;
            }
            parent_role = role;
            is_parent_split = is_protected;
            is_parent_operation = entry == Some(GitEntry::Operation);
        }
        Finding { verdict: PathVerdict::Ordinary, protects_beneath: true }
    }

    /// Whether a protected path lies beneath `step`.
    fn leads_to_protected(&self, step: Step, in_checkout: &[u8], exists: Exists) -> bool {
        let leads_to = |hooks: &HooksPath| {
            let mut ancestors = steps(&hooks.path).filter(|part| !part.rest.is_empty());
            ancestors.any(|part| self.ends_at(hooks, part.path, step, exists))
        };
        self.named.has_beneath(in_checkout)
            || self.named.has_beneath(step.path)
            || self.referenced.has_beneath(step.path)
            || self.hooks_paths.iter().any(leads_to)
    }

    /// Whether `part`, which is all or the start of `hooks`, leads from a repository to `step`.
    fn ends_at(&self, hooks: &HooksPath, part: &[u8], step: Step, exists: Exists) -> bool {
        match step.path.strip_suffix(part) {
            Some([]) => true,
            Some([top @ .., b'/']) => {
                // A push runs its hooks from the git directory.
                hooks.leads_up
                    || exists(&owned(top).join(".git"))
                    || self.is_git_directory(&owned(top)) && step.name != b"hooks"
                    || has_repository(top, exists) && step.name != b"hooks"
            }
            _ => false,
        }
    }
}

fn has_repository(directory: &[u8], exists: Exists) -> bool {
    let directory = owned(directory);
    is_repository(|name| exists(&directory.join(name)))
}

/// Whether the path is the `hooks` directory at `step`, or a sample in it, which git never runs.
fn is_made_by_git_init(step: Step, shape: Shape) -> bool {
    match shape {
        Shape::Directory => step.rest.is_empty(),
        Shape::File => step.rest.ends_with(b".sample") && !step.rest.contains(&b'/'),
        Shape::Other => false,
    }
}

#[cfg(test)]
mod tests;
