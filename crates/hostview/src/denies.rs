//! Takes out of the view what the policy denies and what is Sandkeep's own. This comes last, so
//! that it wins over every grant.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Permission;
use sandkeep_confine::{MountAccess, MountGuardKind};
use sandkeep_policy::{Denial, Policy, Roots, Verdict};
use sandkeep_types::{Error, HostPath, Result};

use crate::host::{Host, Route, read_small};
use crate::layout::{Item, Layout};
use crate::patterns::{Located, locate};
use crate::{Spec, hard_links, shown};

pub struct Denies<'a> {
    host: &'a Host<'a>,
    policy: &'a Policy,
    workspace: &'a HostPath,
    roots: Roots<'a>,
    unreadable: Vec<Located<'a>>,
    unwritable: Vec<Located<'a>>,
    hidden: Vec<Route>,
}

impl<'a> Denies<'a> {
    pub fn new(spec: &'a Spec, roots: Roots<'a>, host: &'a Host) -> Result<Self> {
        let rules = spec.policy.filesystem();
        let hidden = spec.hidden.iter().chain([&spec.private_dir]).map(|path| {
            host.route(path).map_err(|cause| Error::io(format!("look up {path}"), cause))
        });
        Ok(Self {
            host,
            policy: spec.policy,
            workspace: &spec.workspace,
            roots,
            unreadable: locate(&rules.deny_read, roots, host),
            unwritable: locate(&rules.deny_write, roots, host),
            hidden: hidden.collect::<Result<_>>()?,
        })
    }

    /// The content of a small file that the sandbox may be given a copy of.
    pub fn read(&self, path: &Path) -> Option<Vec<u8>> {
        let route = self.host.trusted(path)?;
        let mut way = route.links.iter().map(|(link, _)| link).chain([&route.end]);
        let is_denied = way.any(|path| self.unreadable.iter().any(|deny| deny.covers(path)));
        (!is_denied && !self.is_hidden(&route.end)).then(|| read_small(&route.end))?
    }

    fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|Route { end, .. }| path.starts_with(end) && !self.spares(end, path))
    }

    /// A fork's workspace lies within Sandkeep's state.
    fn spares(&self, hidden: &Path, path: &Path) -> bool {
        let workspace = &self.host.workspace;
        workspace.starts_with(hidden) && path.starts_with(workspace)
    }

    /// Refuses what the user asked for by name and cannot have, rather than ignore it.
    pub fn check(&self, what: &str, path: &Path, writes: bool) -> Result<()> {
        if self.is_hidden(path) {
            return Err(Error::refused(format!("{what}: Sandkeep's own files cannot be granted")));
        }
        let unwritable = self.unwritable.iter().filter(|_| writes).map(|deny| ("deny_write", deny));
        let mut denies = self.unreadable.iter().map(|deny| ("deny_read", deny)).chain(unwritable);
        match denies.find(|(_, deny)| deny.covers(path)) {
            None => {
                self.bar(path, writes).map_or(Ok(()), |bar| Err(Error::from(bar).context(what)))
            }
            Some((key, deny)) => Err(Error::refused(format!(
                "{what}: the policy has `{key}: {}`, and a deny beats every grant",
                deny.pattern
            ))
            .hint("`sandkeep policy show` names the layer that has it")),
        }
    }

    /// A denial that no grant can lift, such as the ceiling's.
    fn bar(&self, path: &Path, writes: bool) -> Option<Denial> {
        let check = if writes { Policy::check_write } else { Policy::check_read };
        match check(self.policy, path, self.roots) {
            Verdict::Deny(denial) if !denial.grantable => Some(denial),
            _ if writes => sandkeep_protect::policy_denial(self.policy, self.workspace, path),
            _ => None,
        }
    }

    /// Returns the directories that must be made before the run, so that it cannot make them.
    pub fn apply(&self, layout: &mut Layout) -> Vec<PathBuf> {
        // Or any directory could be put on PATH, or named as a cache, to get past the ceiling.
        layout.items.retain(|at, item| match item {
            Item::Cache(lower) => self.bar(lower, false).is_none(),
            Item::Bind(_) if layout.toolchains.contains(at) => self.bar(at, false).is_none(),
            _ => true,
        });
        for path in self.matches(&self.unwritable, layout) {
            self.make_read_only(&path, layout);
        }
        let unreadable = self.matches(&self.unreadable, layout);
        let denied = unreadable.iter().map(PathBuf::as_path);
        for path in unreadable.iter().chain(&hard_links::other_names(denied, &self.host.workspace))
        {
            self.hide(path, layout);
        }
        // Otherwise a run could put a directory of its own in the place of a link that is denied.
        let routes =
            self.unwritable.iter().chain(&self.unreadable).filter(|deny| deny.spelt != deny.base);
        for (link, _) in
            routes.flat_map(|deny| self.host.route(&deny.spelt)).flat_map(|route| route.links)
        {
            if layout.is_writable(&link) {
                layout.guard(link, MountGuardKind::ReadOnly);
            }
        }
        let mut missing = Vec::new();
        for Route { links, end, found } in &self.hidden {
            for (link, _) in links {
                if layout.is_writable(link) {
                    layout.guard(link, MountGuardKind::ReadOnly);
                }
            }
            if found.is_none() && layout.is_writable(end) {
                missing.push(end.clone());
                layout.guard(end, MountGuardKind::Hidden);
            }
            self.hide(end, layout);
        }
        layout.reduce();
        missing
    }

    /// Only what the sandbox would otherwise see is searched.
    fn matches(&self, denies: &[Located], layout: &Layout) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        for deny in denies {
            if deny.pattern.is_literal() {
                paths.insert(deny.base.clone());
                continue;
            }
            let tops =
                sources(layout).filter_map(|(_, source)| match deny.base.starts_with(source) {
                    true => Some(&*deny.base),
                    false => source.starts_with(&deny.base).then_some(source),
                });
            for top in tops.collect::<BTreeSet<_>>() {
                let found = deny.search(top);
                let real = found.matches.iter().filter_map(|path| self.host.route(path).ok());
                // A link that a sandbox made must not take /usr, or the workspace, from later runs.
                let real = real.filter(|to| self.host.planted_link(to).is_none() || !to.is_dir());
                paths.extend(real.map(|route| route.end).chain(found.closed));
            }
        }
        paths
    }

    fn make_read_only(&self, path: &Path, layout: &mut Layout) {
        for (_, item) in layout.items.iter_mut().filter(|(at, _)| at.starts_with(path)) {
            if matches!(item, Item::Bind(MountAccess::Write | MountAccess::Device)) {
                *item = Item::Bind(MountAccess::Read);
            }
        }
        layout
            .guards
            .retain(|(at, kind)| *kind != MountGuardKind::Writable || !at.starts_with(path));
        match (layout.is_writable(path), self.host.exists(path)) {
            (true, true) => layout.guard(path, MountGuardKind::ReadOnly),
            (true, false) => layout.keep_absent.push(path.to_owned()),
            (false, _) => {}
        }
    }

    fn hide(&self, path: &Path, layout: &mut Layout) {
        let is_gone = |at: &Path| at.starts_with(path) && !self.spares(path, at);
        layout.items.retain(|at, item| source(at, item).is_none_or(|source| !is_gone(source)));
        layout.guards.retain(|(at, _)| !is_gone(at) || at == path);

        let seen_at = sources(layout)
            .filter_map(|(at, source)| Some(at.join(path.strip_prefix(source).ok()?)))
            .filter(|at| layout.source_of(at).is_some_and(|source| source == path));
        for at in seen_at.filter(|_| self.is_within_reach(path)).collect::<BTreeSet<_>>() {
            if at == self.host.workspace {
                continue;
            }
            // A guard comes back if the host replaces the path, but nothing can lie beneath one.
            if layout.items.keys().any(|item| item.starts_with(&at)) {
                layout.put(at, Item::Mask);
            } else {
                layout.guard(at, MountGuardKind::Hidden);
            }
        }
    }

    /// What is absent, or closed to this user anyway, is not worth a mount.
    fn is_within_reach(&self, path: &Path) -> bool {
        let Ok(Route { found: Some(found), .. }) = self.host.route(path) else { return false };
        let allows = |permission| rustix::fs::access(path, permission).is_ok();
        found.uid() == rustix::process::geteuid().as_raw()
            || [Permission::READ_OK, Permission::WRITE_OK, Permission::EXEC_OK]
                .into_iter()
                .any(allows)
    }

    pub fn check_workspace(&self) -> Result<()> {
        let workspace = &self.host.workspace;
        self.check(&format!("the workspace {}", shown(workspace)), workspace, false)
    }
}

fn source<'l>(at: &'l Path, item: &'l Item) -> Option<&'l Path> {
    match item {
        Item::Bind(_) => Some(at),
        Item::Cache(lower) => Some(lower),
        _ => None,
    }
}

/// Each place where the host shows, and which of its paths shows there.
fn sources(layout: &Layout) -> impl Iterator<Item = (&Path, &Path)> {
    layout.items.iter().filter_map(|(at, item)| Some((&**at, source(at, item)?)))
}
