//! The finished view, and the step from a survey to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use sandkeep_confine::{
    ConfinementPlan, Enclosing, Fallback, Mount, MountAccess, MountGuard, MountGuardKind,
    MountKind, PlanAdditions,
};
use sandkeep_types::{HostPath, IoContext, RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::layout::{Item, Layout};
use crate::private::{self, Settings};
use crate::survey::Survey;
use crate::{GitWishes, Relocation, Spec, UserSettings, caches, denied_in_git, etc, mount_points};

#[derive(Debug)]
pub struct View {
    pub plan: ConfinementPlan,
    /// What the run may write beside the workspace, and snapshots are to hold. None lies in another.
    pub roots: Vec<HostPath>,
    /// What it may write and no snapshot holds.
    pub uncovered: Vec<Uncovered>,
    /// Paths of the host that the run can create and must not. No mount can cover what is absent,
    /// so the caller sets aside any that exists afterwards.
    pub keep_absent: Vec<HostPath>,
    pub toolchains: Vec<HostPath>,
    /// The caller protects these, with the policy's own protected paths.
    pub user_settings: UserSettings,
    /// The plan is in the host's paths, and this puts it in the run's.
    pub relocation: Option<Relocation>,
    pub git_wishes: GitWishes,
    /// Keeps other runs out of this one's overlays.
    _slot: Option<File>,
    /// Keeps them from clearing away its mount points.
    _mount_points: Option<File>,
    layout: Layout,
    is_container: bool,
}

impl View {
    /// Sets keys of git's config for this run alone, over any file's.
    pub fn set_for_git(&mut self, settings: &[(String, String)]) {
        const COUNT: &str = "GIT_CONFIG_COUNT";
        let env = &mut self.plan.env;
        for (key, value) in settings {
            let old = env.iter().position(|(name, _)| name == COUNT).map(|at| env.remove(at).1);
            let number: usize = old.and_then(|count| count.to_str()?.parse().ok()).unwrap_or(0);
            let new = [
                (format!("GIT_CONFIG_KEY_{number}"), key),
                (format!("GIT_CONFIG_VALUE_{number}"), value),
                (COUNT.into(), &number.saturating_add(1).to_string()),
            ];
            env.extend(new.map(|(name, value)| (name.into(), value.into())));
        }
    }

    /// The directories above `workspace`, as the run sees it, that are not the host's.
    pub fn enclosing(&self, workspace: &Path) -> Vec<Enclosing> {
        let one = |(height, path): (usize, &Path)| {
            let is_top =
                matches!(self.layout.items.get(path), Some(Item::Private(_) | Item::Tmpfs));
            let path =
                HostPath::new(path).ok().filter(|path| self.layout.source_of(path).is_none())?;
            let is_for_programs = [".cache", ".config", ".local", ".local/share", ".local/state"]
                .iter()
                .any(|name| path.ends_with(name));
            Some(Enclosing { path, has_other_uses: is_top || is_for_programs || height > 1 })
        };
        workspace.ancestors().enumerate().skip(1).filter_map(one).collect()
    }

    /// Adds what a part of the supervisor needs inside. Its variables replace all others.
    pub fn fit(&mut self, plan_additions: PlanAdditions) -> Result<()> {
        let PlanAdditions { env, files, feeds, feed_files } = plan_additions;
        self.plan.env.retain(|(name, _)| env.iter().all(|(fitted, _)| fitted != name));
        self.plan.env.extend(env);
        let no_env = BTreeMap::new();
        let host = Host::new(&no_env, Path::new("/"));
        let feeds = feeds.into_iter().map(|target| Mount { target, kind: MountKind::Feed });
        self.plan.mounts.extend(feeds);
        let files = files.into_iter().map(|(path, content)| (path, MountKind::File { content }));
        let feed_files =
            feed_files.into_iter().map(|(path, source)| (path, MountKind::FeedFile { source }));
        for (path, kind) in files.chain(feed_files) {
            if self.is_container {
                self.plan.mounts.push(Mount { target: path, kind });
                continue;
            }
            let route = host.route(&path).cannot(|| format!("look up {path}"))?;
            // No mount point can be made in a directory of the host.
            if self.layout.source_of(&route.end).is_some() && !route.is_file() {
                continue;
            }
            for (link, to) in route.links {
                if self.layout.source_of(&link).is_none() {
                    let kind = MountKind::Symlink { to: to.into() };
                    self.plan.mounts.push(Mount { target: HostPath::new(link)?, kind });
                }
            }
            self.plan.mounts.push(Mount { target: HostPath::new(route.end)?, kind });
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    pub path: HostPath,
    pub why: Why,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Why {
    PrivateHome,
    Cache,
    Grant,
}

impl Survey {
    pub fn describe(self, spec: &Spec) -> Result<View> {
        self.view(spec, &private::slot(&self.private, 0), None)
    }

    pub fn realise(self, spec: &Spec) -> Result<View> {
        let has_caches = self.layout.items.values().any(|item| matches!(item, Item::Cache(_)));
        let (slot, lock) =
            has_caches.then(|| private::take_slot(&self.private)).transpose()?.unzip();
        let mut view = self.view(spec, &slot.unwrap_or_default(), lock)?;
        for Mount { kind, .. } in &view.plan.mounts {
            match kind {
                MountKind::Private { source } => private::make_directory(source)?,
                MountKind::Overlay { upper, work, part, .. } => {
                    private::make_directory(&part.under(upper))?;
                    private::make_directory(work)?;
                }
                _ => {}
            }
        }
        if let Some(listing) = &self.etc_listing {
            private::remember(&self.private, etc::LISTING, listing);
        }
        self.missing.iter().try_for_each(|path| private::make_directory(path))?;
        if view.is_container {
            // It may outlive the run, and so must its mount points.
            return Ok(view);
        }
        if denied_in_git::disguise(&self.workspace, &self.git_dir, &mut view.plan.guards) {
            // A stand-in can have the size and time that the index has, but no more of it.
            view.set_for_git(&[
                ("core.checkStat".into(), "minimal".into()),
                ("core.trustCtime".into(), "false".into()),
            ]);
        }
        // This only tidies, so a full disk need not stop the run.
        let _mount_points = mount_points::claim(&self.private, &self.mount_points()).ok();
        let settings = self.layout.items.iter().filter_map(|(path, item)| match item {
            Item::Settings(content) => {
                Some(Settings { path: self.private_place(path)?, content: content.clone() })
            }
            _ => None,
        });
        private::update_settings(&self.private, &settings.collect::<Vec<_>>())?;
        Ok(View { _mount_points, ..view })
    }

    /// Those in private directories, with the directories on the way to them.
    fn mount_points(&self) -> BTreeSet<PathBuf> {
        let mounts =
            self.layout.items.iter().filter(|(_, item)| !matches!(item, Item::Settings(_)));
        let mounts =
            mounts.map(|(path, _)| path).chain(self.relocation.as_ref().map(|it| &it.seen_at));
        let ways = mounts.flat_map(|path| path.ancestors().map_while(|at| self.private_place(at)));
        ways.collect()
    }

    /// Where `path` is kept within the sandbox's directory, if it is.
    fn private_place(&self, path: &Path) -> Option<PathBuf> {
        match self.layout.holder(path.parent()?)? {
            (top, Item::Private(name)) => Some(name.join(path.strip_prefix(top).ok()?)),
            _ => None,
        }
    }

    fn view(&self, spec: &Spec, slot: &Path, lock: Option<File>) -> Result<View> {
        let layout = &self.layout;
        let mut mounts = Vec::new();
        for (path, item) in &layout.items {
            if !matches!(item, Item::Settings(_)) || self.private_place(path).is_none() {
                mounts.push(Mount {
                    target: HostPath::new(path)?,
                    kind: match item {
                        Item::Bind(MountAccess::Read)
                            if spec.container.is_none() && layout.single_files.contains(path) =>
                        {
                            MountKind::Followed { source: HostPath::new(path)? }
                        }
                        item => self.kind(path, item, slot)?,
                    },
                });
            }
        }
        let guards = layout.guards.iter().filter(|(path, kind)| match layout.items.get(path) {
            Some(Item::File(_)) => *kind == MountGuardKind::ReadOnly,
            _ => layout.source_of(path).is_some(),
        });
        let guards = guards.map(|(path, kind)| {
            Ok(MountGuard { path: HostPath::new(path)?, kind: *kind, shown: None })
        });
        let uncovered = layout.uncovered.iter().filter(|(path, why)| match why {
            Why::PrivateHome | Why::Cache => layout.items.contains_key(path),
            Why::Grant => layout.is_writable(path),
        });
        let uncovered =
            uncovered.map(|(path, why)| Ok(Uncovered { path: HostPath::new(path)?, why: *why }));
        let mut roots: Vec<_> =
            layout.roots.iter().filter(|path| layout.is_writable(path)).collect();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        let keep_absent = layout.keep_absent.iter().filter(|path| layout.is_writable(path));
        let toolchains = layout.toolchains.iter().filter(|path| layout.items.contains_key(*path));
        let mut plan = ConfinementPlan {
            mounts,
            guards: guards.collect::<Result<_>>()?,
            env: self.env.clone().into_iter().collect(),
            cwd: HostPath::new(&self.cwd)?,
            argv: spec.argv.clone(),
            limits: spec.limits,
        };
        spec.container
            .as_ref()
            .map(|container| container.translate(self, &mut plan))
            .transpose()?;
        Ok(View {
            plan,
            is_container: spec.container.is_some(),
            roots: roots.into_iter().map(HostPath::new).collect::<Result<_>>()?,
            uncovered: uncovered.collect::<Result<_>>()?,
            keep_absent: keep_absent.map(HostPath::new).collect::<Result<_>>()?,
            toolchains: toolchains.map(HostPath::new).collect::<Result<_>>()?,
            user_settings: self.user_settings.clone(),
            relocation: self.relocation.clone(),
            git_wishes: self.git_wishes.clone(),
            _slot: lock,
            _mount_points: None,
            layout: layout.clone(),
        })
    }

    fn kind(&self, path: &Path, item: &Item, slot: &Path) -> Result<MountKind> {
        Ok(match item {
            Item::Bind(access) => MountKind::Bind { source: HostPath::new(path)?, access: *access },
            Item::Private(name) => {
                MountKind::Private { source: HostPath::new(self.private.join(name))? }
            }
            Item::Tmpfs => MountKind::Tmpfs,
            Item::Cache(cache) => {
                // An overlay takes as long to make as twenty binds, so those in the home share one.
                let (lower, part) = match RelPath::within(cache, &self.real_home) {
                    Some(part) => (&self.real_home, part),
                    None => (cache, RelPath::root()),
                };
                let layers = slot.join(caches::name_for(lower));
                MountKind::Overlay {
                    lower: HostPath::new(lower)?,
                    upper: HostPath::new(layers.join("upper"))?,
                    work: HostPath::new(layers.join("work"))?,
                    part,
                    fallback: Fallback::Empty,
                }
            }
            Item::Mask => MountKind::Mask,
            Item::Link(to) => MountKind::Symlink { to: to.into() },
            Item::Settings(content) | Item::File(content) => {
                MountKind::File { content: content.clone() }
            }
        })
    }
}
