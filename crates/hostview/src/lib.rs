//! Decides what of the host a confined command sees, and turns that into a [`ConfinementPlan`].
//!
//! It reads the host's file system and writes only in the sandbox's private directory, but for the
//! time of git's index. It must not know the bus or snapshots, nor which workspace paths the host
//! would run: the caller adds those guards to the plan.

mod agent_files;
mod caches;
mod container;
mod denied_in_git;
mod denies;
mod environment;
mod etc;
mod git_config;
mod git_dir;
mod grants;
mod hard_links;
mod host;
mod hosted;
mod installs;
mod layout;
mod mount_points;
mod patterns;
mod private;
mod registries;
mod relocation;
mod ssh_config;
mod stage;
mod survey;
mod system;
mod toolchains;
mod user_settings;
mod view;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sandkeep_confine::Limits;
use sandkeep_policy::Policy;
use sandkeep_types::{HostPath, Result, printable};

pub use agent_files::{AgentFiles, Seen, amend_home, build_for_agent};
pub use container::{ContainerView, moved};
pub use git_config::GitWishes;
pub use git_dir::main_checkout;
pub use patterns::through_links;
pub use private::HOME as PRIVATE_HOME;
pub use relocation::Relocation;
pub use stage::{Staged, stage, take_slot};
pub use user_settings::UserSettings;
pub use view::{Uncovered, View, Why};

/// What a run wishes for.
pub struct Spec<'a> {
    pub workspace: HostPath,
    /// Where a fork is to be seen, which is its source's path.
    pub seen_at: Option<HostPath>,
    pub cwd: HostPath,
    pub argv: Vec<OsString>,
    /// The caller's whole environment.
    pub env: BTreeMap<OsString, OsString>,
    pub home: Option<HostPath>,
    /// This sandbox's lasting directory, for its private home and its changes to caches.
    pub private_dir: HostPath,
    /// Sandkeep's state and config: never visible, even under a grant. The workspace may lie inside.
    pub hidden: Vec<HostPath>,
    pub policy: &'a Policy,
    pub grants: RunGrants,
    pub limits: Limits,
    pub container: Option<ContainerView>,
    /// A write broker holds what the run writes to protected paths, so those need no mounts.
    pub has_broker: bool,
    /// Keys of git's section `user`, with the values that replace those of the host's global config.
    pub git_user: Vec<(String, String)>,
    /// The user's files that agents obey outside the sandbox. A name may start with `*`.
    pub obeyed: Vec<PathBuf>,
    /// The workspaces of the user's other sandboxes, where a run may have made any link.
    pub other_workspaces: Vec<HostPath>,
    /// For a gateway's user: where the workspace is seen, which is also the home. No grant counts.
    pub hosted_at: Option<HostPath>,
}

/// As typed on the command line. Paths are relative to the working directory.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct RunGrants {
    #[serde(with = "any_paths")]
    pub read: Vec<PathBuf>,
    #[serde(with = "any_paths")]
    pub write: Vec<PathBuf>,
    /// The same, but no snapshot is to hold them.
    #[serde(with = "any_paths")]
    pub write_uncovered: Vec<PathBuf>,
    #[serde(with = "any_paths")]
    pub sockets: Vec<PathBuf>,
    /// Without a value, the caller's is passed on.
    pub env: Vec<(OsString, Option<OsString>)>,
}

/// Serde's own form of a path must be UTF-8.
mod any_paths {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(paths: &[PathBuf], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
        Ok(Vec::<OsString>::deserialize(from)?.into_iter().map(PathBuf::from).collect())
    }
}

/// Makes the private directories that the plan names. Keep the view until the run has ended.
pub fn build(spec: &Spec) -> Result<View> {
    survey::survey(spec, None)?.realise(spec)
}

/// The view that [`build`] would give, with nothing created or locked.
pub fn describe(spec: &Spec) -> Result<View> {
    survey::survey(spec, None)?.describe(spec)
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}
