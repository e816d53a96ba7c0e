//! What a service remembers of the log, so that it need not read all of it at each start.
//!
//! The index holds one small fact for each event that matters, under the key of a sandbox and the
//! event's sequence. A sandbox's facts are folded into its state when it is first asked for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::TryStreamExt;
use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_protocol::event::{About, Event, EventData};
use sandkeep_protocol::{decode, encode, subject};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, ErrorKind, Result, SandboxId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::make_private_dir;

/// Shorter than any fact's key.
const CURSOR: &[u8] = b"cursor";
const CACHE_BYTES: u64 = 1 << 20;
const MAX_FOLDED: usize = 64;

pub trait Projection: Default + Send + 'static {
    /// A change to `Fact` needs a new name, which starts a new index.
    const NAME: &'static str;
    type Fact: Serialize + DeserializeOwned;

    /// What `event` says, and to whose state.
    fn fact(event: Event) -> Option<(SandboxId, Self::Fact)>;

    fn apply(&mut self, seq: u64, fact: Self::Fact);
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    log: String,
    /// Every event up to this one has been noted.
    seq: u64,
}

pub struct Index<P> {
    facts: sled::Tree,
    /// Each state with the sequence of its newest fact.
    folded: Mutex<HashMap<SandboxId, (u64, P)>>,
    /// An event of ours may be in the log and not here.
    stale: AtomicBool,
    catching_up: tokio::sync::Mutex<()>,
}

/// One that will not open is made again. On a full disk it lives in memory.
pub fn open_database(dir: &Path) -> Result<sled::Db> {
    dir.parent().map(make_private_dir).transpose()?;
    let config = || sled::Config::new().cache_capacity(CACHE_BYTES).segment_size(64 << 10);
    let again = |cause| {
        tracing::warn!("rebuilding the index {}: {cause}", dir.display());
        std::fs::remove_dir_all(dir)?;
        config().path(dir).open()
    };
    let opened = config().path(dir).open().or_else(|cause| match cause {
        sled::Error::Io(cause) if cause.to_string().contains("acquire lock") => Err(cause.into()),
        cause => again(cause),
    });
    opened.or_else(|_| config().temporary(true).open()).map_err(broken)
}

fn broken(cause: sled::Error) -> Error {
    Error::unavailable(format!("cannot use a service's index: {cause}"))
        .hint("restart the service (`sandkeep daemon stop`); it rebuilds the index from the log")
}

/// Every state, from the log itself: for decisions that a damaged index must not sway.
pub async fn fold_log<P: Projection>(link: &Link, filter: &str) -> Result<HashMap<SandboxId, P>> {
    let mut states = HashMap::<_, P>::new();
    let mut events = link.events(filter, 0, false).await?;
    while let Some(event) = events.try_next().await? {
        let seq = event.seq;
        if let Some((scope, fact)) = P::fact(event) {
            states.entry(scope).or_default().apply(seq, fact);
        }
    }
    Ok(states)
}

impl<P: Projection> Index<P> {
    pub async fn open(database: &sled::Db, link: &Link) -> Result<Self> {
        let facts = database.open_tree(P::NAME).map_err(broken)?;
        let (folded, stale, catching_up) = Default::default();
        let index = Self { facts, folded, stale, catching_up };
        index.catch_up(link).await?;
        Ok(index)
    }

    /// Notes all events so far, those of other nodes too.
    pub async fn catch_up(&self, link: &Link) -> Result<()> {
        let _one_at_a_time = self.catching_up.lock().await;
        self.stale.store(false, Ordering::SeqCst);
        self.replay(link).await.inspect_err(|_| self.stale.store(true, Ordering::SeqCst))
    }

    async fn replay(&self, link: &Link) -> Result<()> {
        let log = link.bus().log_id().await?;
        let saved = self.facts.get(CURSOR).map_err(broken)?;
        let saved = saved.and_then(|bytes| decode::<Cursor>(&bytes).ok());
        let (newest, _) = link.last(subject::ALL_EVENTS.into()).await?;
        let end = newest.map_or(0, |event| event.seq);
        let mut cursor = match saved {
            Some(cursor) if cursor.log == log && cursor.seq <= end => cursor,
            _ => {
                let mut folded = self.folded.lock();
                self.facts.clear().map_err(broken)?;
                folded.clear();
                Cursor { log, seq: 0 }
            }
        };
        if cursor.seq < end {
            let mut events = link.events(subject::ALL_EVENTS, cursor.seq + 1, false).await?;
            while let Some(event) = events.try_next().await? {
                cursor.seq = event.seq;
                self.note(event)?;
            }
        }
        self.facts.insert(CURSOR, encode(&cursor)?).map(drop).map_err(broken)
    }

    /// Adds an event to the log and notes it.
    pub async fn append<D: EventData>(
        &self,
        link: &Link,
        about: &About,
        data: &D,
        expect: Expect,
    ) -> Result<()> {
        let appended = link.append(about, data, expect).await;
        let noted = appended.map(|event| self.note(event));
        if !matches!(noted, Ok(Ok(())) | Err(Error { kind: ErrorKind::Conflict, .. })) {
            self.stale.store(true, Ordering::SeqCst);
        }
        noted.map(drop)
    }

    fn note(&self, event: Event) -> Result<()> {
        let seq = event.seq;
        let Some((scope, fact)) = P::fact(event) else { return Ok(()) };
        let key = [&scope.0[..], &seq.to_be_bytes()].concat();
        let mut folded = self.folded.lock();
        if self.facts.insert(key, encode(&fact)?).map_err(broken)?.is_some() {
            return Ok(());
        }
        match folded.get_mut(&scope) {
            Some((newest, state)) if *newest < seq => {
                *newest = seq;
                state.apply(seq, fact);
            }
            _ => drop(folded.remove(&scope)),
        }
        Ok(())
    }

    pub async fn read<T>(
        &self,
        link: &Link,
        scope: SandboxId,
        look: impl FnOnce(&P) -> T,
    ) -> Result<T> {
        if self.stale.load(Ordering::SeqCst) {
            self.catch_up(link).await?;
        }
        let mut folded = self.folded.lock();
        if folded.len() >= MAX_FOLDED && !folded.contains_key(&scope) {
            folded.clear();
        }
        let (_, state) = match folded.entry(scope) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(self.fold(scope).inspect_err(|_| {
                let _ = self.facts.remove(CURSOR);
                self.stale.store(true, Ordering::SeqCst);
            })?),
        };
        Ok(look(state))
    }

    fn fold(&self, scope: SandboxId) -> Result<(u64, P)> {
        let (mut newest, mut state) = (0, P::default());
        for entry in self.facts.scan_prefix(scope.0) {
            let (key, fact) = entry.map_err(broken)?;
            newest = key.last_chunk().copied().map_or(0, u64::from_be_bytes);
            state.apply(newest, decode(&fact)?);
        }
        Ok((newest, state))
    }
}
