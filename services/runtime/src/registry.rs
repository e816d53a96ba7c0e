//! Which sandboxes there are, and finding one.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_protocol::encode;
use sandkeep_protocol::event::{Data, Event, WorkspaceAdopted};
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::node::NodeState;
use sandkeep_protocol::runtime::{
    Identity, Kin, ListSandboxes, Locate, Named, Relatives, Sandbox, Strategy,
};
use sandkeep_protocol::settings::Settings;
use sandkeep_rpc::Link;
use sandkeep_service::Projection;
use sandkeep_types::{Error, HostPath, Result, SandboxId, SandboxName, did_you_mean};
use serde::{Deserialize, Serialize};

use crate::Runtime;
use crate::standing::forgotten;
use crate::timeline::Timeline;

/// The registry is one state, kept under this key.
const EVERY_SANDBOX: SandboxId = SandboxId([0; 12]);
const PAGE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Entry {
    pub sandbox: Sandbox,
    pub identity: Identity,
    /// Its workspaces on the nodes that it has left.
    pub former: Vec<HostPath>,
    /// Which of its moves, from 1, last brought it back from a lost node. Otherwise 0.
    pub recovered_by: u32,
    /// The sequence of its creation, which orders those of one millisecond.
    seq: u64,
}

/// Every sandbox that has not been purged.
#[derive(Default)]
pub struct Registry(BTreeMap<SandboxId, Entry>);

#[derive(Serialize, Deserialize)]
pub enum Fact {
    Created(Sandbox, Identity),
    Configured(SandboxId, Settings),
    Adopted(SandboxId, Identity, Option<HostPath>),
    Moved(SandboxId, Box<SandboxMoved>),
    Destroyed { id: SandboxId, purged: bool },
}

impl Projection for Registry {
    const NAME: &'static str = "registry-4";
    const TYPES: &'static [&'static str] = &["sandbox.*", "settings.*", "workspace.*"];
    type Fact = Fact;

    fn fact(Event { header, data, .. }: Event) -> Option<(SandboxId, Fact)> {
        let id = header.sandbox_id;
        let fact = match data {
            Data::SandboxCreated(created) => {
                let sandbox = Sandbox {
                    id,
                    name: header.sandbox,
                    workspace: created.workspace,
                    backend: created.backend,
                    strategy: Strategy::Snapshot,
                    node: header.node,
                    created_at: header.time,
                    destroyed: false,
                    owner: created.owner,
                    moves: 0,
                    settings: created.settings,
                };
                Fact::Created(sandbox, created.identity)
            }
            Data::SettingsChanged(settings) => Fact::Configured(id, settings),
            Data::WorkspaceAdopted(adopted) => {
                Fact::Adopted(id, adopted.identity, adopted.moved_to)
            }
            Data::SandboxMoved(moved) => {
                Fact::Moved(id, Box::new(SandboxMoved { container: None, ..moved }))
            }
            Data::SandboxDestroyed(end) => Fact::Destroyed { id, purged: end.purged },
            _ => return None,
        };
        Some((EVERY_SANDBOX, fact))
    }

    fn apply(&mut self, seq: u64, fact: Fact) {
        match fact {
            Fact::Created(sandbox, identity) => {
                let entry = Entry { sandbox, identity, former: Vec::new(), recovered_by: 0, seq };
                self.0.insert(entry.sandbox.id, entry);
            }
            Fact::Moved(id, moved) => {
                self.0.entry(id).and_modify(|entry| {
                    let sandbox = &mut entry.sandbox;
                    entry.former.push(std::mem::replace(&mut sandbox.workspace, moved.workspace));
                    (sandbox.node, entry.identity) = (moved.to, moved.identity);
                    sandbox.moves += 1;
                    if moved.recovered.is_some() {
                        entry.recovered_by = sandbox.moves;
                    }
                });
            }
            Fact::Configured(id, settings) => {
                self.0.entry(id).and_modify(|entry| entry.sandbox.settings = settings);
            }
            Fact::Adopted(id, identity, moved_to) => {
                self.0.entry(id).and_modify(|entry| {
                    entry.identity = identity;
                    entry.sandbox.workspace = moved_to.unwrap_or(entry.sandbox.workspace.clone());
                });
            }
            Fact::Destroyed { id, purged: true } => drop(self.0.remove(&id)),
            Fact::Destroyed { id, purged: false } => {
                self.0.entry(id).and_modify(|entry| entry.sandbox.destroyed = true);
            }
        }
    }
}

/// `None` unless `path` is a directory. Device numbers change between boots, so they are left out.
pub fn identity_of(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().filter(|metadata| metadata.is_dir())?;
    identity_of_any(path)
}

pub fn identity_of_any(path: &Path) -> Option<Identity> {
    let metadata = path.symlink_metadata().ok()?;
    Some(Identity { inode: metadata.ino(), born: metadata.created().ok() })
}

impl Entry {
    /// Whether the directory at the workspace's path is the one that the sandbox was made for.
    pub fn is_in_place(&self) -> bool {
        identity_of(&self.sandbox.workspace) == Some(self.identity)
    }
}

impl Runtime {
    /// Oldest first.
    pub async fn entries(
        &self,
        link: &Link,
        wanted: impl Fn(&Sandbox) -> bool,
    ) -> Result<Vec<Entry>> {
        let pick = |all: &Registry| -> Vec<_> {
            all.0.values().filter(|entry| wanted(&entry.sandbox)).cloned().collect()
        };
        let mut entries = self.registry.read(link, EVERY_SANDBOX, pick).await?;
        entries.sort_by_key(|entry| (entry.sandbox.created_at, entry.seq));
        if self.is_only_node {
            entries.iter_mut().for_each(|entry| entry.sandbox.node = link.node().clone());
        }
        Ok(entries)
    }

    /// Those on this node.
    pub async fn local_entries(
        &self,
        link: &Link,
        wanted: impl Fn(&Sandbox) -> bool,
    ) -> Result<Vec<Entry>> {
        if self.state(link).await? == NodeState::Forgotten {
            return Ok(Vec::new());
        }
        self.entries(link, |sandbox| self.is_home_of(link, sandbox) && wanted(sandbox)).await
    }

    pub fn is_home_of(&self, link: &Link, sandbox: &Sandbox) -> bool {
        self.is_only_node || sandbox.node == *link.node()
    }

    /// How many here have not been destroyed.
    pub async fn count_local(&self, link: &Link) -> Result<u64> {
        let is_counted =
            |entry: &&Entry| !entry.sandbox.destroyed && self.is_home_of(link, &entry.sandbox);
        let count = |all: &Registry| all.0.values().filter(is_counted).count() as u64;
        self.registry.read(link, EVERY_SANDBOX, count).await
    }

    /// On whichever node. Only what this node has done itself is sure to be known.
    pub async fn known(&self, link: &Link, id: SandboxId) -> Result<Option<Entry>> {
        let mut entry =
            self.registry.read(link, EVERY_SANDBOX, |all| all.0.get(&id).cloned()).await?;
        if let Some(entry) = entry.as_mut().filter(|_| self.is_only_node) {
            entry.sandbox.node = link.node().clone();
        }
        Ok(entry)
    }

    /// On whichever node it is now. `None` once it has been purged.
    pub async fn find_anywhere(&self, link: &Link, id: SandboxId) -> Result<Option<Entry>> {
        self.state(link).await?;
        let is_here = |entry: &Entry| self.is_home_of(link, &entry.sandbox);
        let mut entry = self.known(link, id).await?;
        if !entry.as_ref().is_some_and(is_here) {
            self.refresh(link).await?;
            entry = self.known(link, id).await?;
        }
        // The node that it came from recorded its move.
        if let Some(moves @ 1..) =
            entry.as_ref().filter(|it| is_here(it)).map(|it| it.sandbox.moves)
            && self.timelines.read(link, id, |all: &Timeline| all.moves < moves).await?
        {
            self.timelines.catch_up_on(link, id).await?;
        }
        Ok(entry)
    }

    /// As [`Self::find_anywhere`], with its timeline up to date.
    pub async fn entry_anywhere(&self, link: &Link, id: SandboxId) -> Result<Entry> {
        let entry = self.find_anywhere(link, id).await?;
        let entry = entry.ok_or_else(|| Error::not_found(format!("there is no sandbox {id}")))?;
        if !self.is_home_of(link, &entry.sandbox) {
            self.timelines.catch_up_on(link, id).await?;
        }
        Ok(entry)
    }

    /// One on this node. It is a conflict if it has moved to another.
    pub async fn entry(&self, link: &Link, id: SandboxId) -> Result<Entry> {
        let node = link.node();
        match self.find_anywhere(link, id).await? {
            Some(entry) if self.is_home_of(link, &entry.sandbox) => match self.state(link).await? {
                NodeState::Forgotten => Err(forgotten(node)),
                _ => Ok(entry),
            },
            Some(Entry { sandbox: Sandbox { name, node, moves: 1.., .. }, .. }) => {
                Err(Error::conflict(format!("{name} has moved to the node {node}"))
                    .hint("try again"))
            }
            _ => Err(Error::not_found(format!("node {node} has no sandbox {id}"))
                .hint("`sandkeep list` shows each one's node")),
        }
    }

    /// Takes in what other nodes have done.
    pub async fn refresh(&self, link: &Link) -> Result<()> {
        if self.is_only_node { Ok(()) } else { self.registry.catch_up(link).await }
    }

    pub async fn by_name(&self, link: &Link, name: &SandboxName) -> Result<Option<Entry>> {
        self.refresh(link).await?;
        let id = name.as_str().parse().ok();
        // An operator means a user's sandbox by its id.
        let is_meant = |one: &Sandbox| {
            one.name == *name && one.owner.as_ref() == link.caller()
                || Some(one.id) == id && link.may_see(one.owner.as_ref())
        };
        // Two nodes' clocks may differ, but only the newest can be alive.
        Ok(self.entries(link, is_meant).await?.into_iter().max_by_key(|it| !it.sandbox.destroyed))
    }

    pub async fn named(self: Arc<Self>, link: Link, call: Named) -> Result<Sandbox> {
        let name = call.name;
        if let Some(entry) = self.by_name(&link, &name).await? {
            return Ok(entry.sandbox);
        }
        let all = self
            .entries(&link, |one| !one.destroyed && one.owner.as_ref() == link.caller())
            .await?;
        let guess = did_you_mean(name.as_str(), all.iter().map(|entry| &entry.sandbox.name));
        Err(Error::not_found(format!("there is no sandbox named {name}{guess}")).hint(format!(
            "`sandkeep list` shows the sandboxes, and `sandkeep create {name}` makes this one"
        )))
    }

    pub async fn locate(self: Arc<Self>, link: Link, call: Locate) -> Result<Option<Sandbox>> {
        let Some(new) = call.or_create else {
            return self.nearest(&link, &call.directories, true).await;
        };
        let creating = self.creating.lock().await;
        match self.nearest(&link, &call.directories, false).await? {
            None => self.create_unnamed(&link, &creating, &new).await.map(Some),
            found => Ok(found),
        }
    }

    /// `or_displaced` also takes a sandbox whose directory was replaced, so that it can say so.
    async fn nearest(
        &self,
        link: &Link,
        directories: &[HostPath],
        or_displaced: bool,
    ) -> Result<Option<Sandbox>> {
        let wanted = |one: &Sandbox| !one.destroyed && directories.contains(&one.workspace);
        let entries = self.local_entries(link, wanted).await?;
        let found = directories.iter().find_map(|directory| {
            let mut here = entries.iter().filter(|entry| entry.sandbox.workspace == *directory);
            let displaced = here.clone().next_back().filter(|_| or_displaced);
            here.find(|entry| entry.is_in_place()).or(displaced)
        });
        match found {
            Some(entry) => Ok(Some(entry.sandbox.clone())),
            None => self.follow_move(link, directories).await,
        }
    }

    /// Finds a sandbox whose directory was renamed to one of these, and whose old path is free.
    async fn follow_move(&self, link: &Link, directories: &[HostPath]) -> Result<Option<Sandbox>> {
        let entries = self.local_entries(link, |sandbox| !sandbox.destroyed).await?;
        for path in directories {
            // An inode alone is soon used again.
            let Some(identity) = identity_of(path).filter(|one| one.born.is_some()) else {
                continue;
            };
            let is_it = |one: &&Entry| one.identity == identity && !one.sandbox.workspace.exists();
            let Some(entry) = entries.iter().find(is_it) else { continue };
            self.check_workspace(path, None)?;
            let locked = self.hold(link, entry.sandbox.id).await?;
            let moved = WorkspaceAdopted { identity, moved_to: Some(path.clone()) };
            self.registry.append(link, &locked.about(), &moved, Expect::Any).await?;
            return Ok(Some(self.entry(link, entry.sandbox.id).await?.sandbox));
        }
        Ok(None)
    }

    pub async fn kin(self: Arc<Self>, link: Link, call: Kin) -> Result<Relatives> {
        let own =
            self.known(&link, call.sandbox).await?.filter(|it| self.is_home_of(&link, &it.sandbox));
        let Some(Entry { sandbox: Sandbox { workspace: own, .. }, former, .. }) = own else {
            return Ok(Relatives { enclosing: Vec::new(), origins: Vec::new() });
        };
        let holds = |one: &Sandbox| {
            !one.destroyed && one.workspace != own && own.starts_with(&one.workspace)
        };
        let enclosing =
            self.local_entries(&link, holds).await?.into_iter().filter(Entry::is_in_place);
        let (mut origins, mut line, mut at) = (former, vec![call.sandbox], call.sandbox);
        while let Some((source, _)) = self.timelines.read(&link, at, Timeline::origin).await?
            && let Some(entry) = self.known(&link, source).await?
            && !line.contains(&source)
        {
            origins.extend([entry.sandbox.workspace].into_iter().chain(entry.former));
            line.push(source);
            at = source;
        }
        Ok(Relatives { enclosing: enclosing.map(|entry| entry.sandbox).collect(), origins })
    }

    pub async fn list(self: Arc<Self>, link: Link, call: ListSandboxes) -> Result<Vec<Sandbox>> {
        self.refresh(&link).await?;
        let entries = self
            .entries(&link, |one| Some(one.id) > call.after && link.may_see(one.owner.as_ref()))
            .await?;
        let mut sandboxes: Vec<_> = entries.into_iter().map(|entry| entry.sandbox).collect();
        sandboxes.sort_by_key(|sandbox| sandbox.id);
        let mut size = 0;
        let fits = |sandbox: &Sandbox| {
            size += encode(sandbox).map_or(0, |bytes| bytes.len());
            size < PAGE_BYTES
        };
        Ok(sandboxes.into_iter().take_while(fits).collect())
    }
}
