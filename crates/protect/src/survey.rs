//! Working out the rules from a tree.

use sandkeep_tree::{Dir, Node, find, lookup, read_dir};
use sandkeep_types::{RelPath, Result};

use crate::layout::{Layout, Route};
use crate::names::{AGENT_DIRECTORIES, OBEYED_BY_GIT};
use crate::rules::HooksPath;
use crate::{Protection, ProtectionRules, Reference, references};

/// The rules travel in one message, so they know the remotes of only the shallowest repositories.
const MAX_WITH_REMOTES: usize = 256;

impl Protection<'_> {
    /// The rules for a run that starts from `root`.
    pub fn rules(&self, root: &Dir) -> Result<ProtectionRules> {
        self.survey(&self.layout(root)?)
    }

    pub(crate) fn survey(&self, layout: &Layout) -> Result<ProtectionRules> {
        let (root, mut rules) = (&layout.root, ProtectionRules::new(self.workspace, self.paths));
        rules.roots = self.roots(root)?;
        let global = self.hooks_paths.iter().filter_map(|text| HooksPath::parse(text.as_bytes()));
        rules.hooks_paths.extend(global);
        let mut routes = Vec::new();
        for top in self.checkouts(root)? {
            routes.extend(self.named_routes(root, &top)?.into_iter().filter(Route::has_links));
        }
        for (n, dir) in layout.shallowest_first().enumerate() {
            if !rules.is_git_directory(dir) {
                rules.git_directories.extend([dir.clone()]);
            }
            routes.extend(self.git_routes(layout, dir)?);
            let Some(config) = self.config(root, &dir.join("config"))? else { continue };
            if n < MAX_WITH_REMOTES {
                rules.remotes.add(&dir.join("config"), &config);
                let followed = rules.followed_by(dir, &config);
                rules.followed.extend(followed);
            }
            // It holds in each linked worktree too, also in one that the run adds.
            if dir.as_bytes() == b".git" {
                let hooks = references(&config).filter(|(kind, _)| *kind == Reference::Hooks);
                rules.hooks_paths.extend(hooks.filter_map(|(_, text)| HooksPath::parse(text)));
            }
        }
        rules.referenced.extend(routes.into_iter().flat_map(Route::into_paths));
        for (path, node) in &layout.pointers {
            let route = self.pointer(root, path, node)?;
            // From a `.git` on, links are held by name.
            let before_git = |end: RelPath| {
                let names = end.names().take_while(|name| *name != b".git");
                names.fold(RelPath::root(), |at, name| at.join(name))
            };
            rules.followed.extend(route.links.into_iter().chain(route.end.map(before_git)));
        }
        Ok(rules)
    }

    /// The top of the workspace, and of each of the agents' worktrees.
    pub(crate) fn checkouts(&self, root: &Dir) -> Result<Vec<RelPath>> {
        let (mut all, mut next) = (vec![RelPath::root()], 0);
        while let Some(top) = all.get(next).cloned() {
            next += 1;
            for parent in AGENT_DIRECTORIES.map(|name| top.join(name).join("worktrees")) {
                if let Some(Node::Dir(dir)) = lookup(self.objects, root, &parent)? {
                    let entries = read_dir(self.objects, &dir)?.into_iter();
                    let directories = entries.filter(|entry| entry.node.as_dir().is_some());
                    all.extend(directories.map(|entry| parent.join(entry.name)));
                }
            }
        }
        Ok(all)
    }

    /// Where the policy's paths and the user's `core.hooksPath` lead from the checkout at `top`.
    pub(crate) fn named_routes(&self, root: &Dir, top: &RelPath) -> Result<Vec<Route>> {
        let named = self.paths.iter().map(RelPath::as_bytes).chain(self.global_hooks_paths());
        named.map(|text| self.route(root, top, text)).collect()
    }

    pub(crate) fn global_hooks_paths(&self) -> impl Iterator<Item = &[u8]> {
        let all = self.hooks_paths.iter().map(String::as_bytes);
        all.filter(|text| HooksPath::parse(text).is_some())
    }

    /// Where the git directory `dir` makes git go for more config or for hooks.
    pub(crate) fn git_routes(&self, layout: &Layout, dir: &RelPath) -> Result<Vec<Route>> {
        let (root, mut routes) = (&layout.root, self.config_routes(layout, dir)?);
        let entries = layout.git_dirs.get(dir).map_or(&[][..], Vec::as_slice);
        for name in OBEYED_BY_GIT.map(str::as_bytes) {
            if let Some(Node::Symlink(_)) = find(entries, name) {
                routes.push(self.route(root, dir, name)?);
            }
        }
        // A hook is often a link to a script in the project.
        if let Some(Node::Dir(hooks)) = find(entries, b"hooks") {
            for hook in read_dir(self.objects, hooks)? {
                if let Node::Symlink(target) = &hook.node {
                    routes.push(self.route(root, &dir.join("hooks"), target)?);
                }
            }
        }
        if let Some(top) = dir.parent().filter(|_| dir.name() == b".git") {
            for text in self.global_hooks_paths() {
                routes.extend(Some(self.route(root, &top, text)?).filter(Route::has_links));
            }
        }
        Ok(routes)
    }
}
