//! Showing a fork at its source's path, so that all that knows an absolute path works in it.
//!
//! The view is planned in the host's paths, as for any sandbox. It is put in the run's only when it is mounted.

use std::path::{Path, PathBuf};

use sandkeep_confine::{ConfinementPlan, Mount, MountAccess, MountKind};
use sandkeep_types::{HostPath, Result};

use crate::host::Host;
use crate::layout::{Item, Layout};
use crate::{Spec, moved};

#[derive(Clone, Debug)]
pub struct Relocation {
    pub real: PathBuf,
    pub seen_at: PathBuf,
}

impl Relocation {
    /// `None` also if the run is granted something of the source, or of the directory that holds the fork.
    pub(crate) fn of(spec: &Spec, host: &Host, layout: &Layout) -> Option<Self> {
        let seen_at = spec.seen_at.as_deref().filter(|_| spec.container.is_none())?;
        let route = host
            .route(seen_at)
            .ok()
            .filter(|route| route.links.is_empty() && !host.is_too_wide(&route.end))?;
        let has_room = match layout.holder(seen_at) {
            Some((_, Item::Bind(access))) => *access == MountAccess::Read && route.is_dir(),
            holder => !holder.is_some_and(|(_, item)| item.shows_host()),
        };
        let is_granted = layout
            .granted
            .iter()
            .chain(&layout.roots)
            .any(|path| path.starts_with(seen_at) || host.workspace.starts_with(path));
        let is_shown =
            host.workspace.parent().is_some_and(|parent| layout.source_of(parent).is_some());
        (has_room && !is_granted && !is_shown)
            .then(|| Self { real: host.workspace.clone(), seen_at: route.end })
    }

    /// What `PATH` or a setting names in the source now means the fork's own copy.
    pub(crate) fn clear_place(&self, layout: &mut Layout) {
        layout.items.retain(|path, _| !path.starts_with(&self.seen_at));
        layout.guards.retain(|(path, _)| !path.starts_with(&self.seen_at));
    }

    pub fn inside(&self, path: &Path) -> PathBuf {
        moved(path, &self.real, &self.seen_at).unwrap_or_else(|| path.into())
    }

    pub fn on_host(&self, path: &Path) -> PathBuf {
        moved(path, &self.seen_at, &self.real).unwrap_or_else(|| path.into())
    }

    /// The real path stays, as a link.
    pub fn apply(&self, plan: &mut ConfinementPlan) -> Result<()> {
        let targets = plan.mounts.iter_mut().map(|mount| &mut mount.target);
        for path in targets
            .chain(plan.guards.iter_mut().map(|guard| &mut guard.path))
            .chain([&mut plan.cwd])
        {
            *path = HostPath::new(self.inside(path))?;
        }
        plan.mounts.push(Mount {
            target: HostPath::new(&self.real)?,
            kind: MountKind::Symlink { to: self.seen_at.clone().into() },
        });
        plan.mounts.sort_by(|a, b| Path::cmp(&a.target, &b.target));
        Ok(())
    }
}
