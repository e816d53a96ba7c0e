//! What the guard must know of a run's view, in the host's paths.

use sandkeep_agents::{CallTarget, ToolCall};
use sandkeep_confine::{self as confine, ConfinementPlan, MountKind};
use sandkeep_hostview::{Relocation, moved};
use sandkeep_protocol::guard::PathAccess;
use sandkeep_types::HostPath;

pub struct AccessMap {
    pub all: Vec<(HostPath, PathAccess)>,
    /// For a container: each place that shows a path of the host, and that path.
    binds: Option<Vec<(HostPath, HostPath)>>,
    relocation: Option<Relocation>,
}

impl AccessMap {
    pub fn native(plan: &ConfinementPlan, relocation: Option<Relocation>) -> Self {
        Self { all: access_map(plan), binds: None, relocation }
    }

    pub fn in_container(plan: &ConfinementPlan) -> Self {
        let (mut all, mut binds) = (Vec::new(), Vec::new());
        for mount in &plan.mounts {
            if let MountKind::Bind { source, access } = &mount.kind {
                let is_read_only = *access == confine::MountAccess::Read;
                all.push((
                    source.clone(),
                    if is_read_only { PathAccess::Readable } else { PathAccess::Writable },
                ));
                binds.push((mount.target.clone(), source.clone()));
            }
        }
        Self { all, binds: Some(binds), relocation: None }
    }

    /// A container's own files are left out: they are the run's, and no rule is about them.
    pub fn on_host(&self, mut call: ToolCall) -> ToolCall {
        for path in call.targets.iter_mut().flat_map(|target| [&mut target.spelt, &mut target.real])
        {
            if let Some(Ok(real)) =
                self.relocation.as_ref().map(|it| HostPath::new(it.on_host(path)))
            {
                *path = real;
            }
        }
        let Some(binds) = &self.binds else { return call };
        let of = |path: &HostPath| {
            let holders = binds.iter().filter(|(at, _)| path.starts_with(at));
            let (at, source) = holders.max_by_key(|(at, _)| at.as_bytes().len())?;
            HostPath::new(moved(path, at, source)?).ok()
        };
        let target = |CallTarget { access, spelt, real }: &CallTarget| {
            let real = of(real)?;
            Some(CallTarget {
                access: *access,
                spelt: of(spelt).unwrap_or_else(|| real.clone()),
                real,
            })
        };
        call.targets = call.targets.iter().filter_map(target).collect();
        call
    }
}

/// What the run has at each path.
fn access_map(plan: &ConfinementPlan) -> Vec<(HostPath, PathAccess)> {
    let home = plan.env.iter().find(|(name, _)| name == "HOME").map(|(_, home)| home);
    let home = home.map(|home| std::fs::canonicalize(home).unwrap_or_else(|_| home.into()));
    let own = [
        ("/proc", PathAccess::Readable),
        ("/sys", PathAccess::Readable),
        ("/dev", PathAccess::Writable),
    ];
    let own = own
        .into_iter()
        .filter_map(|(path, path_access)| Some((HostPath::new(path).ok()?, path_access)));
    let mounts = plan.mounts.iter().filter_map(|mount| {
        let path_access = match mount.kind {
            MountKind::Symlink { .. } => return None,
            MountKind::Mask => PathAccess::Nothing,
            MountKind::Private { .. } if home.as_deref() == Some(&*mount.target) => {
                PathAccess::PrivateHome
            }
            MountKind::Private { .. } | MountKind::Tmpfs => PathAccess::Private,
            MountKind::Bind { access: confine::MountAccess::Read, .. } => PathAccess::Readable,
            MountKind::Bind { .. } | MountKind::Overlay { .. } => PathAccess::Writable,
            _ => PathAccess::Readable,
        };
        Some((mount.target.clone(), path_access))
    });
    own.chain(mounts).collect()
}
