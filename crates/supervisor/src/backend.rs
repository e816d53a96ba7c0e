//! What differs between a native sandbox and a container, for a run's supervisor.
//!
//! The runtime service has the other half, which pauses, captures and swaps: its own `backend`.

use std::path::Path;

use async_trait::async_trait;
use sandkeep_client::Client;
use sandkeep_confine::{self as confine, ConfinementPlan, Launcher, Mount, ProcessId};
use sandkeep_egress::{ProxySetup, Site};
use sandkeep_hostview::View;
use sandkeep_journal::Directory;
use sandkeep_policy::Policy;
use sandkeep_protocol::container::Needs;
use sandkeep_protocol::runtime::{BackendKind, Private};
use sandkeep_protocol::{Guard, GuardKind};
use sandkeep_types::{Error, HostPath, Result, RunId};

use crate::container::Container;
use crate::native::Native;
use crate::view::ViewInputs;
use crate::{Job, Opened, Ran};

#[async_trait(?Send)]
pub trait Backend {
    /// Where the proxy listens inside.
    fn site(&self) -> Site;

    /// What the sandbox has of its own, in place of the host's system.
    fn own_view(&self, job: &Job, policy: &Policy) -> Option<sandkeep_hostview::ContainerView>;

    fn has_broker(&self) -> bool;

    /// Why there is no write broker, where the user would expect one.
    fn why_no_broker(&self) -> Option<&'static str>;

    fn agent_place(&self) -> Result<AgentPlace>;

    /// Begins to make the sandbox. That goes on while runtime takes the opening checkpoint.
    fn prepare(&mut self, starting: Starting, launcher: Result<Launcher>) -> Result<Prepared>;

    /// The run will not start. Returns the cause, if that lies in making the sandbox.
    fn abandon(&mut self) -> Option<Error>;

    /// Returns when the command has ended.
    async fn run(&mut self, opened: &Opened, view: &View, egress: ProxySetup) -> Result<Ran>;
}

/// How an agent and its hooks are set up in the sandbox.
pub struct AgentPlace {
    /// The shell command that starts `sandkeep` inside.
    pub hook_program: String,
    /// What puts that program there, unless it is there anyway.
    pub hook_mount: Option<Mount>,
    /// Where the agent is to keep its temporary files, if undo would take `/tmp` from under it.
    pub scratch: Option<&'static Path>,
    /// Whether a launcher such as `npx` may come from the host.
    pub has_host_tools: bool,
}

/// A run that is not on record yet.
pub struct Starting<'a> {
    pub client: &'a Client,
    pub job: &'a Job,
    pub run: RunId,
    pub inputs: &'a ViewInputs,
    pub view: &'a View,
}

/// What runtime must know of a sandbox that is being made.
pub struct Prepared {
    /// The process whose end is the end of all the run's.
    pub init: ProcessId,
    /// The write broker's, if the run has one.
    pub records: Option<Directory>,
    pub needs: Option<Needs>,
}

pub async fn of(client: &Client, job: &Job, private: &Private) -> Result<Box<dyn Backend>> {
    Ok(match job.sandbox.backend {
        BackendKind::Native => Box::new(Native::default()),
        _ => Box::new(Container::new(client, job, private).await?),
    })
}

/// The plan's own guards are the policy's denies, which no exception may open.
pub fn add_guards(
    plan: &mut ConfinementPlan,
    workspace: &HostPath,
    guards: &[Guard],
) -> Result<()> {
    let denies = plan.guards.len();
    for guard in guards {
        let path = HostPath::new(guard.path.under(workspace))?;
        let denies = || plan.guards[..denies].iter();
        let kind = match guard.kind {
            _ if denies().any(|deny| path.starts_with(&deny.path)) => continue,
            GuardKind::Writable => confine::MountGuardKind::Writable,
            _ => confine::MountGuardKind::ReadOnly,
        };
        plan.guards.push(confine::MountGuard { path, kind, shown: None });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use sandkeep_confine::{Limits, MountGuard, MountGuardKind};
    use sandkeep_types::RelPath;

    use super::*;

    #[test]
    fn no_exception_of_runtimes_opens_what_the_policy_denies() {
        let guard =
            |path: &str, kind| MountGuard { path: HostPath::new(path).unwrap(), kind, shown: None };
        let workspace = HostPath::new("/project").unwrap();
        let denied = guard("/project/keys", MountGuardKind::Hidden);
        let mut plan = ConfinementPlan {
            mounts: Vec::new(),
            guards: vec![denied.clone()],
            env: Vec::new(),
            cwd: workspace.clone(),
            argv: Vec::new(),
            limits: Limits::default(),
        };
        let open = ["keys/.git/objects", ".git/objects"]
            .map(|path| Guard { path: RelPath::new(path).unwrap(), kind: GuardKind::Writable });
        add_guards(&mut plan, &workspace, &open).unwrap();
        assert_eq!(plan.guards, [denied, guard("/project/.git/objects", MountGuardKind::Writable)]);
    }
}
