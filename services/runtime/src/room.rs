//! Whether a new sandbox fits on this node, and the directories that wait for one.
//!
//! Each such directory has an empty file of its name in `reserved/`, so that one which no sandbox came
//! for is also found after a crash.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use sandkeep_config::check_image;
use sandkeep_container::Engine;
use sandkeep_devcontainer::MountSource;
use sandkeep_fault::point;
use sandkeep_protocol::node::{
    AskForRoom, ContainerDemand, MakeWorkspaceDir, NodeState, RenewWorkspaceDir, Room,
};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::snapshot::Measure;
use sandkeep_protocol::users::{WORKSPACES_DIRECTORY, is_place_of, workspace_prefix};
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Error, HostPath, IoContext, Result, SandboxName, UserName, printable};

use crate::Runtime;
use crate::lifecycle::{name_taken, remove_tree};
use crate::owners::require_within;
use crate::standing::forgotten;

const DIRECTORY: &str = "reserved";
const LONGEST_LEASE: Duration = Duration::from_secs(3600);
/// For whoever reserved one before this service started to renew it.
const AFTER_RESTART: Duration = Duration::from_secs(20);

pub struct Reservations {
    directory: PathBuf,
    all: HashMap<HostPath, Reservation>,
}

struct Reservation {
    settings: Settings,
    until: Instant,
}

impl Reservations {
    pub fn read(state_dir: &Path) -> Result<Self> {
        let (directory, mut all) = (state_dir.join(DIRECTORY), HashMap::new());
        for marker in directory.read_dir().into_iter().flatten().flatten() {
            let path = state_dir.join(WORKSPACES_DIRECTORY).join(marker.file_name());
            let until = Instant::now() + AFTER_RESTART;
            all.insert(HostPath::new(path)?, Reservation { settings: Settings::default(), until });
        }
        Ok(Self { directory, all })
    }

    pub fn has(&self, path: &HostPath) -> bool {
        self.all.contains_key(path)
    }

    /// Whether the place that is held at `path` is enough for a sandbox with `wanted`.
    pub fn covers(&self, path: &HostPath, wanted: &Settings) -> bool {
        let held = self.all.get(path).map(|one| &one.settings);
        held.is_some_and(|held| {
            wanted.cpus <= held.cpus
                && wanted.memory <= held.memory
                && (wanted.paused || !held.paused)
        })
    }

    fn marker(&self, path: &Path) -> PathBuf {
        self.directory.join(path.file_name().unwrap_or_default())
    }

    /// The directory itself stays.
    pub fn remove(&mut self, path: &HostPath) {
        if self.all.remove(path).is_some() {
            let _ = fs::remove_file(self.marker(path));
        }
    }
}

pub fn not_reserved(path: &HostPath) -> Error {
    Error::not_found(format!("the node has given up the new directory {path}"))
        .hint("it had lost touch with this command; try again")
}

impl Runtime {
    /// The settings of each sandbox that is being made or moved here.
    pub async fn coming(
        &self,
        link: &Link,
        reserved: &Reservations,
        except: Option<&HostPath>,
    ) -> Result<Vec<Settings>> {
        let others = reserved.all.iter().filter(|(path, _)| Some(*path) != except);
        let mut coming = Vec::from_iter(others.map(|(_, it)| it.settings.clone()));
        for id in self.leftovers.arrivals() {
            let sandbox = self.known(link, id).await?.map(|entry| entry.sandbox);
            let sandbox = sandbox.filter(|it| !it.destroyed && !self.is_home_of(link, it));
            coming.extend(sandbox.map(|it| it.settings));
        }
        Ok(coming)
    }

    pub async fn require_in_service(&self, link: &Link) -> Result<()> {
        let node = link.node();
        match self.state(link).await? {
            NodeState::InService => Ok(()),
            NodeState::Forgotten => Err(forgotten(node)),
            NodeState::Drained => Err(Error::unavailable(format!("the node {node} is drained"))
                .hint(format!(
                    "use another; or `sandkeep nodes resume {node}` puts it in service"
                ))),
        }
    }

    /// Fails unless the node takes one more sandbox. Returns how many there are, with those that are coming.
    pub async fn require_room(
        &self,
        link: &Link,
        reserved: &Reservations,
        new: &Settings,
    ) -> Result<u64> {
        self.require_in_service(link).await?;
        self.require_capacity(link, reserved, new, None).await
    }

    /// The same for one that takes the place of what has the workspace `instead_of`.
    pub async fn require_capacity(
        &self,
        link: &Link,
        reserved: &Reservations,
        new: &Settings,
        instead_of: Option<&HostPath>,
    ) -> Result<u64> {
        let is_counted = |one: &Sandbox| {
            !one.destroyed && !reserved.has(&one.workspace) && Some(&one.workspace) != instead_of
        };
        let mut all = self.coming(link, reserved, instead_of).await?;
        all.extend(
            self.local_entries(link, is_counted).await?.into_iter().map(|it| it.sandbox.settings),
        );
        let sum = |of: fn(&Settings) -> Option<u64>| {
            all.iter()
                .chain([new])
                .filter(|it| !it.paused)
                .filter_map(of)
                .fold(0, u64::saturating_add)
        };
        let most = read_config(&self.environment)?.node.capacity;
        for (what, wanted, most) in [
            ("sandboxes", all.len() as u64 + 1, most.sandboxes.filter(|_| instead_of.is_none())),
            ("cpus", sum(|it| it.cpus.map(u64::from)), most.cpus),
            ("memory", sum(|it| it.memory), most.memory.map(|it| it.0)),
        ] {
            if let Some(most) = most.filter(|most| wanted > *most) {
                let most =
                    if what == "memory" { ByteSize(most).to_string() } else { most.to_string() };
                let node = link.node();
                return Err(Error::unavailable(format!("the node {node} is full, at its capacity of {most} for {what}"))
                    .hint(format!("try again when a sandbox has ended; the operator can raise `node.capacity.{what}` in its config.yaml")));
            }
        }
        Ok(all.len() as u64)
    }

    pub async fn ask_for_room(self: Arc<Self>, link: Link, call: AskForRoom) -> Result<Room> {
        let (node, config) = (link.node(), read_config(&self.environment)?);
        let settings = self.with_limits(&link, call.demand.settings)?;
        let load = self.require_room(&link, &*self.reservations.lock().await, &settings).await?;
        let usage = link.clone().patient(Duration::ZERO).call(Measure {}).await?;
        if usage.stored_bytes >= usage.room_bytes {
            return Err(Error::unavailable(format!("the disk of the node {node} is full"))
                .hint("free some space there, as `sandkeep snapshot prune` does"));
        }
        let lacks_image = match &call.demand.container {
            Some(demand) => self.require_engine_for(&link, demand).await?,
            None => false,
        };
        let capacity = config.node.capacity.sandboxes;
        Ok(Room { load, capacity, live_runs: self.live_runs(), lacks_image })
    }

    /// Returns whether the image has to be pulled, as it is for a gateway's user.
    pub async fn require_engine_for(&self, link: &Link, demand: &ContainerDemand) -> Result<bool> {
        let node = link.node();
        let lacks = |what: String| Error::not_found(format!("the node {node} has no {what}"));
        if let Some(image) = demand.image.as_ref().filter(|_| link.caller().is_some()) {
            check_image(image, &read_config(&self.environment)?.hosted.registries)?;
        }
        let engine = Engine::connect(&Engine::address()).await;
        let engine = engine
            .map_err(|_| lacks("container engine".into()).hint("its operator can start one"))?;
        for mount in &demand.mounts {
            let lacking = match mount {
                MountSource::Host(path) if !path.exists() => path.to_string(),
                MountSource::ForeignVolume(name) if !engine.has_volume(name).await? => {
                    format!("volume {}", printable(name))
                }
                _ => continue,
            };
            return Err(
                lacks(format!("{lacking}, which the container mounts")).hint("make it there")
            );
        }
        match &demand.image {
            Some(image) if engine.image(image).await?.is_none() => match link.caller() {
                Some(_) => Ok(true),
                None => Err(lacks(format!("image {}", printable(image))).hint("pull it there")),
            },
            _ => Ok(false),
        }
    }

    /// A path among the node's state where nothing is, and which nothing will be removed from.
    pub fn free_place(
        &self,
        reserved: &Reservations,
        owner: Option<&UserName>,
        name: &SandboxName,
    ) -> Result<HostPath> {
        make_private_dir(&self.forks_dir())?;
        let prefix = owner.map(workspace_prefix).unwrap_or_default();
        for name in (1..u32::MAX).map(|n| SandboxName::derive(name.as_str(), n)) {
            let path = HostPath::new(self.forks_dir().join(format!("{prefix}{name}")))?;
            if path.symlink_metadata().is_err()
                && !reserved.has(&path)
                && !self.leftovers.has(&path)
            {
                return Ok(path);
            }
        }
        Err(Error::refused(format!("there are too many directories named {name}")))
    }

    pub async fn make_workspace_dir(
        self: Arc<Self>,
        link: Link,
        call: MakeWorkspaceDir,
    ) -> Result<HostPath> {
        if self.by_name(&link, &call.name).await?.is_some_and(|entry| !entry.sandbox.destroyed) {
            return Err(name_taken(&call.name));
        }
        self.reserve(&link, call).await
    }

    pub async fn reserve(&self, link: &Link, call: MakeWorkspaceDir) -> Result<HostPath> {
        let settings = self.admit(link, call.settings).await?;
        let quota = match link.caller() {
            Some(user) => Some((user, link.quota_of(user).await?)),
            None => None,
        };
        let mut reserved = self.reservations.lock().await;
        if let Some((user, quota)) = quota {
            let theirs =
                reserved.all.iter().filter(|(path, _)| is_place_of(user, path, &self.state_dir));
            let all = theirs.map(|(_, it)| &it.settings).chain([&settings]);
            require_within(
                user,
                quota,
                &Vec::from_iter(all.map(|it| (it.cpus, it.memory, it.disk))),
            )
            .map_err(|error| {
                error.hint("they are making others already; try again when those are made")
            })?;
        }
        let load = self.require_room(link, &reserved, &settings).await?;
        if call.max_load.is_some_and(|most| load > most) {
            let node = link.node();
            return Err(Error::unavailable(format!(
                "the node {node} has got other sandboxes meanwhile"
            ))
            .hint("try again"));
        }
        let path = self.free_place(&reserved, link.caller(), &call.name)?;
        make_private_dir(&reserved.directory)?;
        fs::write(reserved.marker(&path), "").cannot(|| format!("reserve {path}"))?;
        let until = Instant::now() + call.lease.unwrap_or(LONGEST_LEASE).min(LONGEST_LEASE);
        reserved.all.insert(path.clone(), Reservation { settings, until });
        let made =
            point("make a workspace").map_err(Into::into).and_then(|()| fs::create_dir(&path));
        made.inspect_err(|_| reserved.remove(&path)).cannot(|| format!("create {path}"))?;
        Ok(path)
    }

    pub async fn require_reserved(&self, link: &Link, path: &HostPath) -> Result<()> {
        let is_theirs = link.caller().is_none_or(|user| is_place_of(user, path, &self.state_dir));
        match is_theirs && self.reservations.lock().await.has(path) {
            true => Ok(()),
            false => Err(not_reserved(path)),
        }
    }

    pub async fn renew_workspace_dir(
        self: Arc<Self>,
        link: Link,
        RenewWorkspaceDir { path, lease }: RenewWorkspaceDir,
    ) -> Result<()> {
        self.require_reserved(&link, &path).await?;
        if lease.is_zero() {
            return self.release(&link, &path).await;
        }
        let mut reserved = self.reservations.lock().await;
        let reservation = reserved.all.get_mut(&path).ok_or_else(|| not_reserved(&path))?;
        reservation.until = Instant::now() + lease.min(LONGEST_LEASE);
        Ok(())
    }

    /// Removes a reserved directory, unless a sandbox was made with it after all.
    pub async fn release(&self, link: &Link, path: &HostPath) -> Result<()> {
        // If this fails, it is tried again.
        if let Some(reservation) = self.reservations.lock().await.all.get_mut(path) {
            reservation.until = Instant::now();
        }
        self.release_if_expired(link, path).await
    }

    async fn release_if_expired(&self, link: &Link, path: &HostPath) -> Result<()> {
        let _creating = self.creating.lock().await;
        // It may have been used or renewed meanwhile.
        if self.reservations.lock().await.all.get(path).is_none_or(|one| one.until > Instant::now())
        {
            return Ok(());
        }
        let users = self.entries(link, |one| one.workspace == *path).await?;
        if !users.iter().any(|entry| entry.is_in_place()) {
            remove_tree(path.to_path_buf()).await?;
        }
        self.reservations.lock().await.remove(path);
        Ok(())
    }

    pub async fn release_expired(&self, link: &Link) -> Result<()> {
        let expired: Vec<_> = {
            let reserved = self.reservations.lock().await;
            let expired = reserved.all.iter().filter(|(_, one)| one.until <= Instant::now());
            expired.map(|(path, _)| path.clone()).collect()
        };
        let mut outcome = Ok(());
        for path in expired {
            outcome = outcome.and(self.release_if_expired(link, &path).await);
        }
        outcome
    }
}
