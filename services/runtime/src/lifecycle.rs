//! Making, rebuilding and destroying sandboxes.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandkeep_bus::Expect;
use sandkeep_protocol::container::{ContainerChanged, ContainerState, NewContainer, Volume};
use sandkeep_protocol::event::{About, Data, NameClaimed, SandboxCreated, SandboxDestroyed};
use sandkeep_protocol::policy::Init;
use sandkeep_protocol::runtime::{
    BackendKind, Create, Destroy, NewWorkspace, Private, PrivateDir, Rebuild, Restored, Sandbox,
};
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::snapshot::{Forget, Which};
use sandkeep_protocol::subject;
use sandkeep_protocol::users::{WORKSPACES_DIRECTORY, is_place_of};
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_timeline::{Action, SnapshotKind};
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, Result, SandboxId, SandboxName, Timestamp, Version,
};
use tokio::sync::MutexGuard;

use crate::Runtime;
use crate::locks::overlap;
use crate::registry::identity_of;
use crate::restore::Beside;

/// After this long, a node that claimed a name and made no sandbox is taken to have crashed.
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
        self.create_named(&link, &creating, call.name, &call.workspace, start, call.settings).await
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
        _: &Creating<'_>,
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
        let settings = self.admit(link, settings).await?;
        let resolved = new.path.canonicalize().cannot(|| format!("use {}", new.path))?;
        let workspace = HostPath::new(resolved)?;
        self.check_workspace(&workspace, new.home.as_deref())?;
        let identity = identity_of(&workspace)
            .ok_or_else(|| Error::refused(format!("{workspace} is not a directory")))?;
        let about = About { id: SandboxId::random()?, name };
        claim(link, &about).await?;
        let (_no_prune, state) = match start {
            Start::Native => (None, None),
            Start::Restored(state) => (None, Some(state)),
            Start::New(new) => {
                let lock = self.locks.workspace(&workspace).await;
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
            workspace,
            identity,
            backend,
            owner: link.caller().cloned(),
            settings,
        };
        self.registry.append(link, &about, &created, Expect::Empty).await?;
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
        self.state_dir.join(format!("sandboxes/{sandbox}"))
    }

    pub async fn private_dir(self: Arc<Self>, link: Link, call: PrivateDir) -> Result<Private> {
        let waited = self.timelines.read(&link, call.sandbox, |all| all.pending.is_some()).await?;
        if waited {
            self.look(&link, call.sandbox).await?;
        }
        let path = HostPath::new(self.private_dir_of(call.sandbox))?;
        let seen_at =
            self.timelines.read(&link, call.sandbox, crate::timeline::Timeline::seen_at).await?;
        Ok(Private { seen_at, path, state_dir: self.state_dir.clone(), waited })
    }

    pub async fn destroy(self: Arc<Self>, link: Link, call: Destroy) -> Result<()> {
        let locked = self.hold(&link, call.sandbox).await?;
        locked.require_no_live_run("destroy").await?;
        let is_hosted = locked.sandbox().owner.is_some();
        if !locked.sandbox().destroyed && locked.entry.is_in_place() {
            locked.settle().await?;
            // Its workspace goes with it.
            if is_hosted && !call.purge {
                let present = locked.scan(false).await?;
                present.require_stored()?;
                locked.record(&present, SnapshotKind::Checkpoint, None).await?;
            }
        }
        let workspace = Some(locked.sandbox().workspace.to_path_buf())
            .filter(|_| is_hosted && locked.entry.is_in_place());
        let (about, backend) = (locked.about(), locked.backend().await?);
        let engine = backend.engine().map(str::to_owned);
        if !locked.sandbox().destroyed {
            backend.destroy(call.purge).await?;
        }
        drop(backend);
        if call.purge {
            let (which, keep_from) = (Which::All, Version::NOW);
            link.call(Forget { sandbox: about.clone(), which, keep_from, keep: Vec::new() })
                .await?;
        }
        if call.purge || !locked.sandbox().destroyed {
            let destroyed = SandboxDestroyed { purged: call.purge };
            self.registry.append(&link, &about, &destroyed, Expect::Any).await?;
        }
        remove_tree(self.private_dir_of(call.sandbox)).await?;
        if let Some(workspace) = workspace {
            remove_tree(workspace).await?;
        }
        drop(locked);
        // To collect objects holds up the whole node, and hosted sandboxes come and go all the time.
        if call.purge && is_hosted && engine.is_none() {
            self.purged_at.lock().get_or_insert_with(std::time::Instant::now);
        } else if call.purge {
            self.try_to_free_space(&link, engine.as_deref()).await;
        }
        Ok(())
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
    if let Some(claim) = claim.map(|event| event.header) {
        let (fate, _) = link.last(subject::event(claim.sandbox_id, "sandbox.*")).await?;
        let is_free = match fate {
            Some(event) => matches!(event.data, Data::SandboxDestroyed(_)),
            None => {
                claim.node == *link.node() || Timestamp::now().since(claim.time) > CLAIM_LIFETIME
            }
        };
        if !is_free {
            return Err(name_taken(&about.name));
        }
    }
    link.append(about, &NameClaimed {}, expect).await.map(drop)
}

pub async fn remove_tree(dir: PathBuf) -> Result<()> {
    blocking(move || match std::fs::remove_dir_all(&dir) {
        Err(cause) if cause.kind() == NotFound => Ok(()),
        removed => removed.cannot(|| format!("remove {}", dir.display())),
    })
    .await
}
