//! A `devcontainer.json`, read for one workspace.

use std::collections::BTreeSet;

use sandkeep_types::{HostPath, Result};

use crate::json::Node;
use crate::settings::{ON_CREATE, ON_START, Settings, stage};
use crate::variables::{Variables, absolute, base_name};
use crate::{Base, ContainerMount, Features, HostFacts, MountSource, Stage, mount, run_args};

/// Those that are read, less the lifecycle commands; then those that are for editors.
const KEYS: &str = "appPort build capAdd containerEnv containerUser context dockerFile features \
    forwardPorts image initializeCommand mounts overrideCommand overrideFeatureInstallOrder \
    privileged remoteEnv remoteUser runArgs securityOpt updateRemoteUserUID workspaceFolder \
    workspaceMount \
    $schema customizations extensions hostRequirements init name otherPortsAttributes \
    portsAttributes secrets settings shutdownAction userEnvProbe waitFor";

#[derive(Clone, Debug)]
pub struct Devcontainer {
    pub base: Base,
    pub features: Features,
    /// `initializeCommand`, which runs on the host.
    pub initialize: Option<Stage>,
    pub(crate) workspace_at: HostPath,
    pub(crate) folder: HostPath,
    /// `${containerWorkspaceFolder}`.
    pub(crate) folder_variable: String,
    pub(crate) settings: Settings,
    /// They win over the settings.
    pub(crate) run_args: Settings,
    /// The host's variables that were filled in while it was read.
    pub(crate) taken: BTreeSet<String>,
}

impl Devcontainer {
    pub fn parse(bytes: &[u8], host: HostFacts) -> Result<Self> {
        let top = Node::parse(bytes)?;
        let entries = top.entries()?;
        let mut variables = Variables::new(host, None);
        let usual = format!("/workspaces/{}", base_name(host.workspace));
        let written = variables.string_at(&top, "workspaceFolder")?;
        let folder_variable = written.clone().unwrap_or_else(|| usual.clone());
        variables.folder = Some(folder_variable.clone());

        let base = Base::read(&top, &variables)?;
        let mut settings = Settings::read(&top, &variables)?;
        for at in top.get("appPort").map_or(&[][..], Node::one_or_many) {
            settings.publish(at, &variables.fixed(at, at.scalar()?)?)?;
        }
        let workspace_at = match top.get("workspaceMount") {
            Some(at) => workspace_target(at, &variables)?,
            None => HostPath::new(usual)?,
        };
        let folder = match top.get("workspaceFolder").zip(written) {
            Some((at, written)) => {
                let folder = absolute(at, written)?;
                if !folder.starts_with(&workspace_at) {
                    settings.warn(at, format!("the workspace is elsewhere, at {workspace_at}"));
                }
                folder
            }
            None => workspace_at.clone(),
        };
        for (key, at) in entries {
            let mut known = KEYS.split(' ').chain(ON_CREATE).chain(ON_START);
            if key == "postAttachCommand" {
                settings.warn(at, "it is not run, since no editor attaches");
            } else if !known.any(|known| known == key) {
                settings.warn(at, "this key is unknown, and is skipped");
            }
        }
        Ok(Self {
            base,
            features: Features::read(&top, &settings, &variables)?,
            initialize: stage(&top, "initializeCommand", &variables)?,
            run_args: run_args::read(top.list_at("runArgs")?, &variables)?,
            workspace_at,
            folder,
            folder_variable,
            settings,
            taken: variables.taken.into_inner(),
        })
    }

    /// Whether its image has to be built.
    pub fn is_built(&self) -> bool {
        matches!(self.base, Base::Build(_)) || !self.features.is_empty()
    }
}

fn workspace_target(at: &Node, variables: &Variables) -> Result<HostPath> {
    let mount = (!at.string()?.is_empty()).then(|| mount::parse(at, variables)).transpose()?;
    match mount {
        Some(ContainerMount { source: MountSource::Workspace(path), target, read_only })
            if path.is_root() =>
        {
            match read_only {
                false => Ok(target),
                true => Err(at
                    .refuse("the workspace cannot be read-only")
                    .hint("remove `readonly`, and deny writes in a preset's `filesystem`")),
            }
        }
        _ => Err(at
            .refuse("its source must be the workspace, which is what snapshots and undo cover")
            .hint("write `source=${localWorkspaceFolder},target=…,type=bind`")),
    }
}
