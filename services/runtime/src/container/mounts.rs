//! A container's mounts: those of its definition, those that a run needs, and the guards.

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use sandkeep_confine::{self as confine, MountGuardKind};
use sandkeep_container::{Attach, Attachment};
use sandkeep_devcontainer::MountSource;
use sandkeep_protocol::container::{ContainerState, Needs};
use sandkeep_protocol::{Guard, GuardKind as Protection};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Error, HostPath, IoContext, Result};

pub fn has_no_link(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| real == path)
}

/// All but the guards.
pub fn attachments(
    workspace: &HostPath,
    state: &ContainerState,
    needs: &Needs,
) -> Result<Vec<Attachment>> {
    let definition = &state.creation.definition;
    // The engine mounts by path, as root, and a sandbox can write some of these.
    let host = |path: PathBuf| match has_no_link(&path) {
        true => HostPath::new(path).map(Attach::Host),
        false => Err(Error::refused(format!(
            "cannot mount {} in the container: it is gone, or a part of it is a symlink",
            HostPath::new(path)?
        ))
        .hint("put the file or directory itself back there")),
    };
    let mut all = BTreeMap::new();
    let mut add = |target: &HostPath, what, read_only| {
        all.insert(target.clone(), Attachment { target: target.clone(), what, read_only });
    };
    for mount in &definition.mounts {
        let what = match &mount.source {
            MountSource::Volume(name) => Attach::Volume {
                name: name.clone(),
                fill: !state.contents.volumes.contains_key(name),
            },
            MountSource::ForeignVolume(name) => Attach::ForeignVolume(name.clone()),
            MountSource::Host(path) => host(path.to_path_buf())?,
            MountSource::Workspace(path) => host(path.under(workspace))?,
            MountSource::Tmpfs => Attach::Tmpfs,
        };
        add(&mount.target, what, mount.read_only);
    }
    add(&definition.workspace_at, host(workspace.to_path_buf())?, false);
    for bind in &needs.binds {
        add(&bind.target, host(bind.source.to_path_buf())?, !bind.writable);
    }
    needs.tmpfs.iter().for_each(|target| add(target, Attach::Tmpfs, false));
    Ok(all.into_values().collect())
}

/// The policy's denies, and where none reaches, the protected paths.
pub fn merge_guards(
    workspace: &HostPath,
    denies: &[confine::MountGuard],
    protected: &[Guard],
) -> BTreeMap<PathBuf, MountGuardKind> {
    let protected = protected.iter().map(|guard| match guard.kind {
        Protection::Writable => (guard.path.under(workspace), MountGuardKind::Writable),
        Protection::ReadOnly => (guard.path.under(workspace), MountGuardKind::ReadOnly),
    });
    let protected = protected.filter(|(path, _)| denies.iter().all(|d| !path.starts_with(&d.path)));
    let mut all = BTreeMap::<_, MountGuardKind>::new();
    for (path, kind) in protected.chain(denies.iter().map(|d| (d.path.to_path_buf(), d.kind))) {
        all.entry(path).and_modify(|known| *known = kind.max(*known)).or_insert(kind);
    }
    // Nothing can be mounted on a link. One that is replaced is set aside when the run ends.
    all.retain(|path, _| has_no_link(path));
    all
}

/// What covers a hidden path. Root can open any file, but not a socket.
pub struct Blanks {
    file: HostPath,
    directory: HostPath,
}

impl Blanks {
    pub fn under(private: &Path) -> Result<Self> {
        let top = private.join("blanks");
        let (file, directory) = (HostPath::new(top.join("f"))?, HostPath::new(top.join("d"))?);
        if !file.exists() {
            make_private_dir(&directory)?;
            // A socket's path must be short.
            let make = || {
                let top = std::fs::File::open(&top)?;
                UnixListener::bind(format!(
                    "/proc/self/fd/{}/f",
                    std::os::fd::AsRawFd::as_raw_fd(&top)
                ))
            };
            make().cannot(|| format!("create {file}"))?;
        }
        Ok(Self { file, directory })
    }
}

/// A mount for each guard wherever `attachments` show it, with the path that it guards. The
/// directories on the way are mounted on themselves, so that they cannot be renamed.
pub fn guard(
    attachments: &[Attachment],
    guards: &BTreeMap<PathBuf, MountGuardKind>,
    blanks: &Blanks,
) -> Result<Vec<(Attachment, PathBuf)>> {
    let mut all = BTreeMap::new();
    for holder in attachments {
        let Attach::Host(source) = &holder.what else { continue };
        let beneath = guards.keys().filter(|path| path.starts_with(source));
        let ways =
            beneath.flat_map(|path| path.ancestors().take_while(|at| at.starts_with(source)));
        for path in ways {
            let rest = path.strip_prefix(source).unwrap_or(path);
            let target = HostPath::new(holder.target.iter().chain(rest).collect::<PathBuf>())?;
            let innermost = attachments.iter().rfind(|one| target.starts_with(&one.target));
            let above: Vec<_> = path.ancestors().skip(1).filter_map(|at| guards.get(at)).collect();
            if innermost.is_some_and(|one| one.target != holder.target)
                || above.contains(&&MountGuardKind::Hidden)
            {
                continue;
            }
            let (shown, read_only) = match (guards.get(path), above.first()) {
                (Some(MountGuardKind::Hidden), _) if path.is_dir() => {
                    (blanks.directory.clone(), true)
                }
                (Some(MountGuardKind::Hidden), _) => (blanks.file.clone(), true),
                _ if holder.read_only => continue,
                (Some(MountGuardKind::ReadOnly), _) => (HostPath::new(path)?, true),
                (Some(MountGuardKind::Writable), _)
                | (None, None | Some(MountGuardKind::Writable))
                    if target != holder.target =>
                {
                    (HostPath::new(path)?, false)
                }
                _ => continue,
            };
            let attachment =
                Attachment { target: target.clone(), what: Attach::Host(shown), read_only };
            all.insert(target, (attachment, path.to_owned()));
        }
    }
    Ok(all.into_values().collect())
}
