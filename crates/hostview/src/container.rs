//! The view of a run in a container, which has its own system and gets only what is granted.
//!
//! The survey goes by the host's paths. Here its plan is put in the container's terms.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Permission;
use sandkeep_confine::container_init::{HOME, OWN_DIRECTORY, slot_directory};
use sandkeep_confine::{ConfinementPlan, Mount, MountAccess, MountKind};
use sandkeep_types::{Error, HostPath, Result};

use crate::layout::Item;
use crate::survey::Survey;

/// A policy that names one of these, or something beneath, means the container's own.
const SYSTEM: [&str; 14] = [
    "/bin",
    "/etc",
    "/gnu",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix",
    "/run",
    "/sbin",
    "/usr",
    "/var/cache",
    "/var/lib",
    "/var/log",
];
/// The image may be set up for another user than the one who owns the workspace.
const GIT_CONFIG: &str = "[include]\n\tpath = /etc/gitconfig\n[safe]\n\tdirectory = *\n";

#[derive(Clone, Debug)]
pub struct ContainerView {
    pub workspace_at: HostPath,
    /// Where a run starts that was started at the top of the workspace.
    pub folder: HostPath,
    /// Its own variables.
    pub env: Vec<(OsString, OsString)>,
    /// Tells this run from the others that are live in it.
    pub slot: u8,
}

/// Returns whether `path`, in a policy, stands for a part of the container's own system.
pub fn is_own(path: &Path) -> bool {
    ["/opt", "/var"].iter().any(|own| path == Path::new(own))
        || SYSTEM.iter().any(|own| path.starts_with(own))
}

fn is_within_rights(path: &Path, access: MountAccess) -> bool {
    let needed =
        if access == MountAccess::Read { Permission::READ_OK } else { Permission::WRITE_OK };
    rustix::fs::access(path, needed).is_ok()
}

/// `path`, with `to` in place of `from` if it starts with that.
pub fn moved(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

impl ContainerView {
    pub(crate) fn place_of(&self, path: &Path, workspace: &Path) -> PathBuf {
        moved(path, workspace, &self.workspace_at).unwrap_or_else(|| path.to_owned())
    }

    pub(crate) fn start_of(&self, cwd: &Path, workspace: &Path) -> PathBuf {
        if cwd == workspace { self.folder.to_path_buf() } else { self.place_of(cwd, workspace) }
    }

    /// The guards keep the host's paths.
    pub(crate) fn translate(&self, survey: &Survey, plan: &mut ConfinementPlan) -> Result<()> {
        let Survey { layout, workspace, .. } = survey;
        let slot = slot_directory(self.slot);
        let mut mounts = Vec::new();
        let mut add = |target: PathBuf, kind| -> Result<()> {
            mounts.push(Mount { target: HostPath::new(target)?, kind });
            Ok(())
        };
        let mut program = survey.program.as_ref().map(|(_, path)| self.place_of(path, workspace));
        for Mount { target, kind } in std::mem::take(&mut plan.mounts) {
            match kind {
                // At its own path it would cover what the image has installed there.
                MountKind::Bind { .. } if layout.toolchains.iter().any(|one| **one == *target) => {
                    let name = if target.is_dir() { "agent/node_modules" } else { "agent/program" };
                    let at = Path::new(OWN_DIRECTORY).join(name);
                    let within = |(_, path): &(_, PathBuf)| moved(path, &target, &at);
                    if let Some(path) = survey.program.as_ref().and_then(within) {
                        program = Some(path);
                        add(at, kind)?;
                    }
                }
                MountKind::Bind { access: MountAccess::Device, .. } => {
                    return Err(Error::refused(format!(
                        "a run cannot add {target} to a container"
                    ))
                    .hint("a devcontainer can have it, with `--device` in its runArgs"));
                }
                MountKind::Bind { access, .. } if !is_within_rights(&target, access) => {
                    return Err(Error::refused(format!(
                        "{target} cannot be granted, since you lack that access yourself"
                    ))
                    .hint("root in a container would have it"));
                }
                MountKind::Mask => {
                    return Err(Error::refused(format!(
                        "a container cannot hide {target} and also show what lies beneath it"
                    ))
                    .hint("grant less, or use a native sandbox"));
                }
                MountKind::Symlink { to } => {
                    if target.starts_with(HOME) && layout.source_of(to.as_ref()).is_some() {
                        let source = HostPath::new(to)?;
                        add(
                            target.to_path_buf(),
                            MountKind::Bind { source, access: MountAccess::Read },
                        )?;
                    }
                }
                MountKind::File { .. }
                    if matches!(layout.items.get(&*target), Some(Item::Settings(_))) => {}
                kind => add(self.place_of(&target, workspace), kind)?,
            }
        }

        let mut config = GIT_CONFIG.as_bytes().to_vec();
        let settings = |name: &str| match layout.items.get(&survey.real_home.join(name)) {
            Some(Item::Settings(content)) => Some(content.clone()),
            _ => None,
        };
        if let Some(content) = settings(".config/git/ignore") {
            config
                .extend(format!("[core]\n\texcludesFile = {}/gitignore\n", slot.display()).bytes());
            add(slot.join("gitignore"), MountKind::File { content })?;
        }
        config.extend(settings(".gitconfig").unwrap_or_default());
        add(slot.join("gitconfig"), MountKind::File { content: config })?;
        if plan.env.iter().all(|(name, _)| name != "GIT_CONFIG_SYSTEM") {
            plan.env.push(("GIT_CONFIG_SYSTEM".into(), slot.join("gitconfig").into()));
        }

        // Last on PATH, so that the image's own copy comes first.
        if let Some(((name, _), to)) = survey.program.as_ref().zip(program) {
            add(slot.join("bin").join(name), MountKind::Symlink { to: to.into() })?;
            for (_, path) in plan.env.iter_mut().filter(|(name, _)| name == "PATH") {
                let more =
                    [path.as_encoded_bytes(), b":", slot.as_os_str().as_encoded_bytes(), b"/bin"];
                *path = OsString::from_vec(more.concat());
            }
        }
        (plan.mounts, plan.cwd) = (mounts, HostPath::new(self.start_of(&plan.cwd, workspace))?);
        Ok(())
    }
}
