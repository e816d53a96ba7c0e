//! A sandbox's files on a node that may be about to lose it, or may never get it.
//!
//! Before a move or a destroy is on record, each node notes in `leftovers/` what it would then have to
//! remove. The log decides afterwards, also after a crash. Files go only once the sandbox is destroyed, or
//! the node that has it says that it is whole.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sandkeep_fault::point;
use sandkeep_protocol::event::{Data, EventData, SandboxDestroyed};
use sandkeep_protocol::moves::{AskAbout, Presence};
use sandkeep_protocol::node::NodeState;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::{decode, encode, subject};
use sandkeep_rpc::Link;
use sandkeep_service::make_private_dir;
use sandkeep_types::{ErrorKind, HostPath, IoContext, Result, SandboxId};
use serde::{Deserialize, Serialize};

use crate::Runtime;
use crate::lifecycle::remove_tree;
use crate::locks::{Locks, WorkspaceLock};
use crate::registry::Entry;

const DIRECTORY: &str = "leftovers";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// The sandbox has lived here.
    Here,
    /// A copy, from the node that has the sandbox.
    Node,
    /// A copy of a pushed snapshot.
    Pushed,
}

/// It stands for the sandbox's private directory too.
#[derive(Clone, Serialize, Deserialize)]
pub struct Leftover {
    pub workspace: Option<HostPath>,
    pub origin: Origin,
    /// How often the sandbox had moved by then.
    moves: u32,
}

pub struct Leftovers {
    directory: PathBuf,
    all: Mutex<HashMap<SandboxId, Leftover>>,
    /// The sandboxes that this node is making, moving away or destroying, once for each such request.
    changing: Mutex<Vec<SandboxId>>,
    turns: Locks,
}

pub struct Changing<'a>(&'a Leftovers, SandboxId);

enum Verdict {
    Remove,
    /// It is the sandbox's own.
    Keep,
    /// It may be the last copy of a sandbox whose node was lost.
    Spare,
    /// Destroyed, with a workspace that stays.
    RemovePrivate,
    Wait,
}

impl Leftover {
    pub fn of(entry: &Entry, workspace: Option<HostPath>) -> Self {
        Self { workspace, origin: Origin::Here, moves: entry.sandbox.moves }
    }
}

impl Leftovers {
    /// A note that a crash left unreadable removes nothing.
    pub fn read(state_dir: &Path) -> Self {
        let directory = state_dir.join(DIRECTORY);
        let read = |note: fs::DirEntry| {
            Some((
                note.file_name().to_str()?.parse().ok()?,
                decode(&fs::read(note.path()).ok()?).ok()?,
            ))
        };
        let all = directory.read_dir().into_iter().flatten().flatten().filter_map(read).collect();
        Self {
            directory,
            all: Mutex::new(all),
            changing: Mutex::default(),
            turns: Locks::default(),
        }
    }

    fn path(&self, sandbox: SandboxId) -> PathBuf {
        self.directory.join(sandbox.to_string())
    }

    /// Keeps out whoever else would look at the sandbox's note.
    pub async fn turn(&self, sandbox: SandboxId) -> Result<WorkspaceLock> {
        Ok(self.turns.workspace(&HostPath::new(self.path(sandbox))?).await)
    }

    pub async fn add(&self, sandbox: SandboxId, leftover: Leftover) -> Result<()> {
        self.note(&self.turn(sandbox).await?, sandbox, leftover)
    }

    /// For a private directory that is here although its sandbox is not.
    pub async fn add_stray(&self, sandbox: SandboxId) -> Result<()> {
        let turn = self.turn(sandbox).await?;
        if self.all.lock().contains_key(&sandbox) {
            return Ok(());
        }
        self.note(&turn, sandbox, Leftover { workspace: None, origin: Origin::Here, moves: 0 })
    }

    /// A full disk does not stop a destroy, which may be what frees it.
    pub fn note(
        &self,
        _turn: &WorkspaceLock,
        sandbox: SandboxId,
        leftover: Leftover,
    ) -> Result<()> {
        let (path, bytes) = (self.path(sandbox), encode(&leftover)?);
        self.all.lock().insert(sandbox, leftover);
        let write = |()| fs::write(&path, bytes).cannot(|| format!("write {}", path.display()));
        if let Err(error) = make_private_dir(&self.directory).and_then(write) {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    pub fn has(&self, workspace: &HostPath) -> bool {
        self.all.lock().values().any(|one| one.workspace.as_ref() == Some(workspace))
    }

    pub fn sandboxes(&self) -> Vec<SandboxId> {
        self.all.lock().keys().copied().collect()
    }

    pub fn arrivals(&self) -> Vec<SandboxId> {
        let all = self.all.lock();
        all.iter().filter(|(_, one)| one.origin != Origin::Here).map(|(id, _)| *id).collect()
    }

    /// Until this is dropped, no node removes its copy.
    pub fn changing(&self, sandbox: SandboxId) -> Changing<'_> {
        self.changing.lock().push(sandbox);
        Changing(self, sandbox)
    }

    pub fn is_changing(&self, sandbox: SandboxId) -> bool {
        self.changing.lock().contains(&sandbox)
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        let mut all = self.0.changing.lock();
        if let Some(at) = all.iter().position(|one| *one == self.1) {
            all.swap_remove(at);
        }
    }
}

async fn end_of(link: &Link, sandbox: SandboxId) -> Result<Option<SandboxDestroyed>> {
    let (newest, _) = link.last(subject::event(sandbox, SandboxDestroyed::TYPE)).await?;
    Ok(match newest.map(|event| event.data) {
        Some(Data::SandboxDestroyed(end)) => Some(end),
        _ => None,
    })
}

impl Runtime {
    pub async fn ask_about(self: Arc<Self>, link: Link, call: AskAbout) -> Result<Presence> {
        // First, since what it is changing is on record by the time that it stops.
        if self.leftovers.is_changing(call.sandbox) {
            return Ok(Presence::Changing);
        }
        match self.entry(&link, call.sandbox).await {
            Ok(entry) if entry.sandbox.destroyed || entry.is_in_place() => Ok(Presence::Whole),
            Err(error)
                if error.kind == ErrorKind::Unavailable
                    && self.standing.last_read() != NodeState::Forgotten =>
            {
                Err(error)
            }
            _ => Ok(Presence::Absent),
        }
    }

    /// Whether another live sandbox here has that directory.
    pub async fn is_used_beside(
        &self,
        link: &Link,
        id: SandboxId,
        path: &HostPath,
    ) -> Result<bool> {
        let is_other = |one: &Sandbox| {
            one.id != id
                && !one.destroyed
                && one.workspace.starts_with(path)
                && self.is_home_of(link, one)
        };
        Ok(self.entries(link, is_other).await?.iter().any(Entry::is_in_place))
    }

    pub async fn clear_leftovers(&self, link: &Link) -> Result<()> {
        let all = self.leftovers.sandboxes().into_iter().map(|id| self.clear_leftover(link, id));
        join_all(all).await.into_iter().collect()
    }

    /// Does what the log says about a sandbox's note, if it says that yet.
    pub async fn clear_leftover(&self, link: &Link, id: SandboxId) -> Result<()> {
        let turn = self.leftovers.turn(id).await?;
        self.clear_in_turn(link, &turn, id, None).await
    }

    /// `presence` is what the sandbox's node would say, if that is known.
    pub async fn clear_in_turn(
        &self,
        link: &Link,
        _turn: &WorkspaceLock,
        id: SandboxId,
        presence: Option<Presence>,
    ) -> Result<()> {
        let Some(leftover) = self.leftovers.all.lock().get(&id).cloned() else { return Ok(()) };
        let (private, verdict) =
            (self.private_dir_of(id), self.judge(link, id, &leftover, presence).await?);
        match verdict {
            Verdict::Wait => return Ok(()),
            Verdict::Keep => {}
            Verdict::Spare => {
                let kept = leftover.workspace.as_deref().unwrap_or(&private).display();
                tracing::warn!(%id, "{kept} stays, as it may be the last copy of a sandbox whose node was lost");
            }
            Verdict::Remove | Verdict::RemovePrivate => {
                point("remove a sandbox's files").cannot(|| "remove a sandbox's files")?;
                remove_tree(private).await?;
                if let Some(path) =
                    leftover.workspace.filter(|_| matches!(verdict, Verdict::Remove))
                    && !self.is_used_beside(link, id, &path).await?
                {
                    remove_tree(path.to_path_buf()).await?;
                }
            }
        }
        let _ = fs::remove_file(self.leftovers.path(id));
        self.leftovers.all.lock().remove(&id);
        Ok(())
    }

    async fn judge(
        &self,
        link: &Link,
        id: SandboxId,
        leftover: &Leftover,
        presence: Option<Presence>,
    ) -> Result<Verdict> {
        if self.leftovers.is_changing(id) {
            return Ok(Verdict::Wait);
        }
        let is_spare = leftover.origin == Origin::Pushed;
        let Some(entry) = self.find_anywhere(link, id).await? else {
            return Ok(match end_of(link, id).await? {
                Some(end) if end.lost && !is_spare => Verdict::Spare,
                Some(end) if end.purged => Verdict::Remove,
                // It is of another event log.
                _ => Verdict::Wait,
            });
        };
        let sandbox = &entry.sandbox;
        Ok(if self.is_home_of(link, sandbox) {
            match sandbox.destroyed {
                false => Verdict::Keep,
                true if end_of(link, id).await?.is_some_and(|end| end.workspace_deleted) => {
                    Verdict::Remove
                }
                true => Verdict::RemovePrivate,
            }
        } else if is_spare {
            Verdict::Remove
        } else if entry.recovered_by > leftover.moves {
            Verdict::Spare
        } else {
            let there = link.on(&sandbox.node).patient(Duration::ZERO);
            let presence = match presence {
                None => there.call(AskAbout { sandbox: id }).await.ok(),
                known => known,
            };
            if presence == Some(Presence::Whole) { Verdict::Remove } else { Verdict::Wait }
        })
    }
}
