//! Making and rebuilding sandboxes.

use std::fs;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandkeep_bus::Expect;
use sandkeep_protocol::container::{ContainerChanged, ContainerState, NewContainer, Volume};
use sandkeep_protocol::event::{
    About, EventData, Header, NameClaimed, SandboxCreated, SandboxDestroyed,
};
use sandkeep_protocol::moves::{AskAbout, Presence};
use sandkeep_protocol::node::NodeState;
use sandkeep_protocol::policy::Init;
use sandkeep_protocol::runtime::{
    BackendKind, Create, NewWorkspace, Private, PrivateDir, Rebuild, Restored, Sandbox,
};
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::subject;
use sandkeep_protocol::users::{WORKSPACES_DIRECTORY, is_place_of};
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_timeline::Action;
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, NodeName, Result, SandboxId, SandboxName, Timestamp,
};
use tokio::sync::MutexGuard;

use crate::Runtime;
use crate::locks::overlap;
use crate::registry::identity_of;
use crate::restore::Beside;
use crate::room::not_reserved;
use crate::standing::state_of;

/// In the state directory: it has a directory for each sandbox.
pub const PRIVATE_DIRECTORY: &str = "sandboxes";
/// After this long, a node that claimed a name or a quota, made no sandbox and does not answer is taken to have crashed.
const CLAIM_LIFETIME: Duration = Duration::from_secs(60);

/// Proof that nobody else on this node is making a sandbox.
pub type Creating<'a> = MutexGuard<'a, ()>;

/// What a new sandbox's backend starts as.
pub enum Start {
    Native,
    New(NewContainer),
    Restored(ContainerState),
}

impl Runtime {
    pub async fn create(self: Arc<Self>, link: Link, call: Create) -> Result<Sandbox> {
        let creating = self.creating.lock().await;
        let start = call.container.map_or(Start::Native, Start::New);
        let is_container = matches!(start, Start::New(_));
        let made = self
            .create_named(&link, &creating, call.name, &call.workspace, start, call.settings)
            .await;
        if is_container && made.is_err() {
            self.collect_later();
        }
        made
    }

    pub async fn create_unnamed(
        &self,
        link: &Link,
        creating: &Creating<'_>,
        workspace: &NewWorkspace,
    ) -> Result<Sandbox> {
        let stem = workspace.path.file_name().unwrap_or_default().to_string_lossy();
        let mut attempt = 1;
        loop {
            let name = SandboxName::derive(&stem, attempt);
            attempt += 1;
            // A destroyed sandbox's snapshots are still found by its name.
            if self.by_name(link, &name).await?.is_some() {
                continue;
            }
            match self
                .create_named(link, creating, name, workspace, Start::Native, Settings::default())
                .await
            {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                created => return created,
            }
        }
    }

    pub async fn create_named(
        &self,
        link: &Link,
        creating: &Creating<'_>,
        name: SandboxName,
        new: &NewWorkspace,
        start: Start,
        settings: Settings,
    ) -> Result<Sandbox> {
        if let Some(user) = link.caller() {
            if name.as_str().parse::<SandboxId>().is_ok() {
                return Err(Error::usage(format!("a sandbox named {name} would pass for an id"))
                    .hint("pick another name"));
            }
            let is_used = |one: &Sandbox| !one.destroyed && one.workspace == new.path;
            if !is_place_of(user, &new.path, &self.state_dir)
                || !self.local_entries(link, is_used).await?.is_empty()
            {
                return Err(Error::refused(
                    "a gateway's user cannot name a directory of the node's",
                )
                .hint("leave out --workspace; `--from DIR` uploads one of yours"));
            }
        }
        let settings = self.with_limits(link, settings)?;
        if new.path.parent() == Some(&self.forks_dir()) && !new.path.exists() {
            return Err(not_reserved(&new.path));
        }
        let resolved = new.path.canonicalize().cannot(|| format!("use {}", new.path))?;
        let workspace = HostPath::new(resolved)?;
        self.check_workspace(&workspace, new.home.as_deref())?;
        let identity = identity_of(&workspace)
            .ok_or_else(|| Error::refused(format!("{workspace} is not a directory")))?;
        let about = About { id: link.new_sandbox_id().await?, name };
        let _quota = match link.caller() {
            Some(user) => Some(self.claim_quota(link, creating, user, about.id, &settings).await?),
            None => None,
        };
        // A reserved directory has its place already.
        let reserved =
            Some(self.reservations.lock().await).filter(|it| !it.covers(&workspace, &settings));
        if let Some(reserved) = reserved {
            self.require_in_service(link).await?;
            let own = Some(&workspace).filter(|it| reserved.has(it));
            self.require_capacity(link, &reserved, &settings, own).await?;
        }
        let _changing = self.leftovers.changing(about.id);
        claim(link, &about).await?;
        let (_no_prune, state) = match start {
            Start::Native => (None, None),
            Start::Restored(state) => (None, Some(state)),
            Start::New(new) => {
                let lock = self.locks.workspace(&workspace).await;
                // Its image is copied now, and would stay if what follows failed.
                self.former_engines.lock().insert(new.engine.clone());
                (Some(lock), Some(self.first_state(about.id, new).await?))
            }
        };
        let backend = if state.is_some() { BackendKind::Container } else { BackendKind::Native };
        if let Some(state) = state {
            let first = ContainerChanged { state, seen: None, resting: false };
            self.timelines.append(link, &about, &first, Expect::Any).await?;
        }
        link.call(Init { sandbox: about.clone() }).await?;
        let created = SandboxCreated {
            workspace: workspace.clone(),
            identity,
            backend,
            owner: link.caller().cloned(),
            settings,
        };
        self.registry.append(link, &about, &created, Expect::Empty).await?;
        self.reservations.lock().await.remove(&workspace);
        Ok(self.entry(link, about.id).await?.sandbox)
    }

    pub fn check_workspace(&self, path: &HostPath, home: Option<&Path>) -> Result<()> {
        let home = home.and_then(|home| home.canonicalize().ok());
        let refuse = |why: &str, cure: &str| {
            Err(Error::refused(format!("{path} cannot be a workspace: {why}")).hint(cure))
        };
        let go_down = "change to a project's directory, or make one for this work";
        if path.parent().is_none() {
            refuse("it is the root directory", go_down)
        } else if home.as_deref() == Some(path) {
            refuse("it is your home directory, with your keys and settings", go_down)
        } else if home.is_some_and(|home| home.starts_with(path)) {
            refuse("it holds your home directory", go_down)
        } else if overlap(path, &self.state_dir) && path.parent() != Some(&self.forks_dir()) {
            let why = format!("it overlaps Sandkeep's own state in {}", self.state_dir);
            refuse(&why, "set SANDKEEP_HOME to a directory outside the project")
        } else {
            self.require_within_roots(path)
        }
    }

    pub fn forks_dir(&self) -> PathBuf {
        self.state_dir.join(WORKSPACES_DIRECTORY)
    }

    pub fn private_dir_of(&self, sandbox: SandboxId) -> PathBuf {
        self.state_dir.join(PRIVATE_DIRECTORY).join(sandbox.to_string())
    }

    pub async fn private_dir(self: Arc<Self>, link: Link, call: PrivateDir) -> Result<Private> {
        // Whoever asks is about to write there, which must not be lost to a move.
        let waited = self.leftovers.is_changing(call.sandbox)
            || self.timelines.read(&link, call.sandbox, |all| all.pending.is_some()).await?;
        if waited {
            self.look(&link, call.sandbox).await?;
        }
        let entry = self.entry(&link, call.sandbox).await;
        // A run that was starting as the sandbox went may have made the directory again.
        if entry
            .as_ref()
            .is_err_and(|error| matches!(error.kind, ErrorKind::Conflict | ErrorKind::NotFound))
            && self.private_dir_of(call.sandbox).exists()
        {
            self.leftovers.add_stray(call.sandbox).await?;
        }
        let entry = entry?;
        crate::backup::require_files_restored(&link, &entry).await?;
        let workspace = entry.sandbox.workspace;
        let path = HostPath::new(self.private_dir_of(call.sandbox))?;
        let seen_at =
            self.timelines.read(&link, call.sandbox, crate::timeline::Timeline::seen_at).await?;
        let seen_at = seen_at.filter(|at| *at != workspace);
        Ok(Private { seen_at, path, state_dir: self.state_dir.clone(), waited })
    }

    /// A native backend is made afresh for every run. What lasts of it is its package caches, which
    /// start again from the host's, and its private home, which stays as a volume would.
    pub async fn rebuild(self: Arc<Self>, link: Link, call: Rebuild) -> Result<Restored> {
        let locked = self.enter(&link, call.sandbox).await?;
        locked.require_no_live_run("rebuild").await?;
        let present = locked.scan(true).await?;
        let unchanged = locked.plan_nothing(&present);
        let container = match (call.container, &present.container) {
            (None, None) => None,
            (Some(new), Some(now)) => {
                let mut state = self.first_state(call.sandbox, new).await?;
                let kept = state.creation.definition.volumes().filter_map(|(name, at)| {
                    let tree = now.contents.volumes.get(name)?.tree;
                    Some((name.clone(), Volume { at: at.clone(), tree }))
                });
                state.contents.volumes = kept.collect();
                Some(state)
            }
            _ => {
                return Err(Error::usage(
                    "a container, and no other sandbox, is rebuilt from an image",
                ));
            }
        };
        let beside = Beside { container, policy: None };
        let done = locked.carry_out(Action::Rebuild, present, unchanged, beside, false).await?;
        remove_tree(self.private_dir_of(call.sandbox).join("caches")).await?;
        Ok(done)
    }
}

pub fn name_taken(name: &SandboxName) -> Error {
    Error::conflict(format!("there is already a sandbox named {name}"))
        .hint(format!("pick another name, or `sandkeep destroy {name}`"))
}

async fn claim(link: &Link, about: &About) -> Result<()> {
    let (claim, expect) = link.last(subject::name(&about.name, link.caller())).await?;
    if let Some(claim) = claim
        && !has_lapsed(link, &claim.header).await?
    {
        return Err(name_taken(&about.name));
    }
    link.append(about, &NameClaimed {}, expect).await.map(drop)
}

/// Whether the sandbox that a name was claimed for has been destroyed, or will never be made.
async fn has_lapsed(link: &Link, claim: &Header) -> Result<bool> {
    let id = claim.sandbox_id;
    let has = async |kind| Ok::<_, Error>(link.last(subject::event(id, kind)).await?.0.is_some());
    if has(SandboxDestroyed::TYPE).await? {
        return Ok(true);
    } else if has(SandboxCreated::TYPE).await? {
        return Ok(false);
    } else if claim.node == *link.node() {
        return Ok(true);
    }
    Ok(!is_under_way(link, &claim.node, id, claim.time).await?
        && !has(SandboxCreated::TYPE).await?)
}

/// Whether another node may still be making or changing a sandbox, as it began to at `since`.
pub async fn is_under_way(
    link: &Link,
    node: &NodeName,
    sandbox: SandboxId,
    since: Timestamp,
) -> Result<bool> {
    Ok(match link.on(node).patient(Duration::ZERO).call(AskAbout { sandbox }).await {
        Ok(presence) => presence == Presence::Changing,
        Err(_) if state_of(link, node).await?.0 == NodeState::Forgotten => false,
        Err(_) => Timestamp::now().since(since) <= CLAIM_LIFETIME,
    })
}

pub async fn remove_tree(dir: PathBuf) -> Result<()> {
    blocking(move || {
        let removed = fs::remove_dir_all(&dir).or_else(|cause| match cause.kind() {
            PermissionDenied => open_up(dir.clone()).and_then(|()| fs::remove_dir_all(&dir)),
            _ => Err(cause),
        });
        match removed {
            Err(cause) if cause.kind() == NotFound => Ok(()),
            removed => removed.cannot(|| format!("remove {}", dir.display())),
        }
    })
    .await
}

/// Gives the owner all rights to each directory, as a service outside a user namespace needs them.
fn open_up(top: PathBuf) -> std::io::Result<()> {
    let mut pending = vec![top];
    while let Some(directory) = pending.pop() {
        if directory.symlink_metadata()?.is_dir() {
            fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))?;
            pending.extend(directory.read_dir()?.flatten().map(|entry| entry.path()));
        }
    }
    Ok(())
}
