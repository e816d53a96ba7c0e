//! What a service remembers of the log, so that it need not read all of it at each start.
//!
//! The index holds one small fact for each event that matters, under the key of a sandbox and the
//! event's sequence. A sandbox's events are read, and its facts folded into its state, only when it is
//! first asked for. So a service starts at once, and never reads the history of other nodes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_fault::point;
use sandkeep_protocol::event::{About, Event, EventData};
use sandkeep_protocol::{decode, encode, subject};
use sandkeep_rpc::{Link, LogMark};
use sandkeep_types::{Error, ErrorKind, Partition, Position, Result, SandboxId, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::make_private_dir;

/// These two are shorter than any fact's key.
const LOG_ID: &[u8] = b"log";
const LOG_MARK: &[u8] = b"witness";
const CACHE_BYTES: u64 = 1 << 20;
const MAX_FOLDED: usize = 64;
const MAX_SCOPES: usize = 16_384;
/// The scope of a state that is made of every sandbox's events.
const EVERYONE: SandboxId = SandboxId([0; 12]);
/// Up to this many events are quicker to read than to filter.
const SHORT_REPLAY: u64 = 64;

pub trait Projection: Default + Send + 'static {
    /// A change to `Fact` needs a new name, which starts a new index.
    const NAME: &'static str;
    /// The types of event that can give a fact, or with `*` their families. A long replay reads
    /// only these.
    const TYPES: &'static [&'static str];
    type Fact: Serialize + DeserializeOwned;

    /// What `event` says, and to whose state: its sandbox's, or with an id of all zeros everyone's.
    fn fact(event: Event) -> Option<(SandboxId, Self::Fact)>;

    fn apply(&mut self, seq: u64, fact: Self::Fact);
}

#[derive(Serialize, Deserialize)]
struct Progress {
    /// All facts up to here are there.
    position: Position,
    /// When they were read. An event after that may have been deleted unseen, by a retention.
    time: Timestamp,
}

pub struct Index<P> {
    /// Before a scope's facts, under the sequence 0, is its [`Progress`].
    facts: sled::Tree,
    /// Each state with the position of its newest facts.
    folded: Mutex<HashMap<SandboxId, (Position, P)>>,
    /// The newest event that the facts or a position may reflect.
    log_mark: Mutex<Option<LogMark>>,
    /// It rises whenever the log may have events that are not here.
    epoch: AtomicU64,
    /// The epoch in which each scope's events were last read.
    read_in: Mutex<HashMap<SandboxId, Arc<tokio::sync::Mutex<u64>>>>,
}

fn key(scope: SandboxId, seq: u64) -> Vec<u8> {
    [&scope.0[..], &seq.to_be_bytes()].concat()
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
        let stored = facts.get(LOG_MARK).map_err(broken)?;
        let index = Self {
            facts,
            folded: Default::default(),
            log_mark: stored.and_then(|bytes| decode(&bytes).ok()).into(),
            epoch: 1.into(),
            read_in: Default::default(),
        };
        index.check_log(link).await.map(|()| index)
    }

    /// Starts over unless the log is the one that the facts are from, and has not gone back in time.
    async fn check_log(&self, link: &Link) -> Result<()> {
        let log = link.bus().log_id().await?;
        let is_same = self.facts.get(LOG_ID).map_err(broken)?.is_some_and(|id| id == log);
        let is_valid = match self.log_mark() {
            Some(log_mark) if is_same => log_mark.is_borne_out(link).await?,
            _ => is_same,
        };
        if !is_valid {
            let mut folded = self.folded.lock();
            self.facts.clear().map_err(broken)?;
            folded.clear();
            self.log_mark.lock().take();
            self.facts.insert(LOG_ID, log.as_str()).map_err(broken)?;
            self.doubt();
        }
        Ok(())
    }

    /// From now on every state has all events so far, those of other nodes too. The states in use
    /// are brought up to date at once, which spares the next start that work.
    pub async fn catch_up(&self, link: &Link) -> Result<()> {
        self.doubt();
        self.check_log(link).await?;
        let in_use: Vec<_> = self.folded.lock().keys().copied().collect();
        for scope in in_use {
            self.load(link, scope).await?;
        }
        Ok(())
    }

    /// As [`Self::catch_up`], for one sandbox.
    pub async fn catch_up_on(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        self.read_in.lock().remove(&sandbox);
        self.load(link, sandbox).await
    }

    pub fn log_mark(&self) -> Option<LogMark> {
        *self.log_mark.lock()
    }

    fn advance(&self, to: LogMark) -> Result<()> {
        let mut log_mark = self.log_mark.lock();
        if log_mark.is_none_or(|newest| newest.is_before(to)) {
            self.facts.insert(LOG_MARK, encode(&to)?).map_err(broken)?;
            *log_mark = Some(to);
        }
        Ok(())
    }

    fn doubt(&self) {
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }

    /// Reads a scope's new events, unless that has been done in this epoch.
    async fn load(&self, link: &Link, scope: SandboxId) -> Result<()> {
        let wanted = self.epoch.load(Ordering::SeqCst);
        let read_in = {
            let mut all = self.read_in.lock();
            if all.len() >= MAX_SCOPES {
                all.clear();
            }
            Arc::clone(all.entry(scope).or_default())
        };
        let mut read_in = read_in.lock().await;
        if *read_in < wanted {
            let epoch = self.epoch.load(Ordering::SeqCst);
            self.replay(link, scope).await?;
            *read_in = epoch;
        }
        Ok(())
    }

    async fn replay(&self, link: &Link, scope: SandboxId) -> Result<()> {
        let partitions = match scope {
            EVERYONE => link.partitions().await?,
            sandbox => vec![Partition::of_sandbox(sandbox)],
        };
        let began = Timestamp::now();
        let before = match self.progress(scope)? {
            Some(Progress { position, time })
                if scope == EVERYONE
                    && link
                        .has_expired_unread(time, time, position.of(Partition::FIRST))
                        .await? =>
            {
                self.forget(scope, &mut self.folded.lock())?;
                Position::default()
            }
            last => last.map(|last| last.position).unwrap_or_default(),
        };
        let replay =
            |partition| self.replay_partition(link, scope, partition, before.of(partition));
        let ends = try_join_all(partitions.into_iter().map(replay).collect::<Vec<_>>()).await?;
        let after: Position = ends.into_iter().collect();
        if after != before {
            self.facts
                .insert(key(scope, 0), encode(&Progress { position: after, time: began })?)
                .map_err(broken)?;
        }
        Ok(())
    }

    /// Returns the sequence up to which it has read.
    async fn replay_partition(
        &self,
        link: &Link,
        scope: SandboxId,
        partition: Partition,
        after: u64,
    ) -> Result<u64> {
        let filter = |kind| match (scope, kind) {
            (EVERYONE, ">") => subject::within(partition, subject::ALL_EVENTS),
            (EVERYONE, _) => subject::within(partition, &subject::everyones(kind)),
            _ => subject::event(scope, kind),
        };
        let Some(newest) = link.last(filter(">")).await?.0.filter(|newest| newest.seq > after)
        else {
            return Ok(after);
        };
        self.advance(LogMark::of(&newest))?;
        let filters = match newest.seq - after {
            ..=SHORT_REPLAY => vec![filter(">")],
            _ => P::TYPES.iter().map(|kind| filter(kind)).collect(),
        };
        self.note_in_order(link, &filters, after + 1..=newest.seq).await?;
        Ok(newest.seq)
    }

    async fn note_in_order(
        &self,
        link: &Link,
        filters: &[String],
        wanted: RangeInclusive<u64>,
    ) -> Result<()> {
        let from = *wanted.start();
        let opening = filters.iter().map(|filter| async move {
            // A look is cheaper than a replay that finds nothing.
            let Some(first) = link.next(filter, from).await? else {
                return Ok((None, futures_util::stream::empty().boxed()));
            };
            let rest = link.partition_events(filter, first.seq + 1, false).await?;
            Ok::<_, Error>((Some(first), rest))
        });
        let mut streams = try_join_all(opening.collect::<Vec<_>>()).await?;
        loop {
            let seq = |next: &Option<Event>| next.as_ref().map_or(u64::MAX, |event| event.seq);
            let oldest = streams.iter_mut().min_by_key(|(next, _)| seq(next));
            let Some((next, events)) = oldest.filter(|(next, _)| seq(next) <= *wanted.end()) else {
                return Ok(());
            };
            next.take().map(|event| self.note(event)).transpose()?;
            *next = events.try_next().await?;
        }
    }

    /// Notes one type of a sandbox's events, which another service writes.
    pub async fn hear_of<D: EventData>(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        self.load(link, sandbox).await?;
        let read = self.progress(sandbox)?.map(|last| last.position).unwrap_or_default();
        let from = read.of(Partition::of_sandbox(sandbox)) + 1;
        self.note_in_order(link, &[subject::event(sandbox, D::TYPE)], from..=u64::MAX - 1).await
    }

    fn progress(&self, scope: SandboxId) -> Result<Option<Progress>> {
        Ok(self.facts.get(key(scope, 0)).map_err(broken)?.and_then(|bytes| decode(&bytes).ok()))
    }

    fn forget(
        &self,
        scope: SandboxId,
        folded: &mut HashMap<SandboxId, (Position, P)>,
    ) -> Result<()> {
        folded.remove(&scope);
        let mut keys = self.facts.scan_prefix(scope.0).keys();
        keys.try_for_each(|key| self.facts.remove(key?).map(drop)).map_err(broken)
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
            self.doubt();
        }
        noted.map(drop)
    }

    fn note(&self, event: Event) -> Result<()> {
        let (seq, log_mark, sandbox) = (event.seq, LogMark::of(&event), event.header.sandbox_id);
        let is_named = |kind: &&str| event.header.kind.starts_with(kind.trim_end_matches('*'));
        let is_listed = P::TYPES.iter().any(is_named);
        let Some((scope, fact)) = P::fact(event) else { return Ok(()) };
        debug_assert!(is_listed, "{} lacks the type of event {seq}", P::NAME);
        debug_assert!([EVERYONE, sandbox].contains(&scope), "{} misfiles event {seq}", P::NAME);
        let key = key(scope, seq);
        let mut folded = self.folded.lock();
        if self.facts.contains_key(&key).map_err(broken)? {
            return Ok(());
        }
        point("index an event").map_err(|cause| broken(std::io::Error::from(cause).into()))?;
        self.advance(log_mark)?;
        self.facts.insert(key, encode(&fact)?).map_err(broken)?;
        match folded.get_mut(&scope) {
            Some((newest, state)) if newest.of(Partition::of_seq(seq)) < seq => {
                newest.advance(seq);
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
        self.load(link, scope).await?;
        let mut folded = self.folded.lock();
        if folded.len() >= MAX_FOLDED && !folded.contains_key(&scope) {
            folded.clear();
        }
        let (_, state) = match folded.entry(scope) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(self.fold(scope).inspect_err(|_| {
                let _ = self.forget(scope, &mut HashMap::new());
                self.doubt();
            })?),
        };
        Ok(look(state))
    }

    fn fold(&self, scope: SandboxId) -> Result<(Position, P)> {
        let (mut newest, mut state) = (Position::default(), P::default());
        for entry in self.facts.range(key(scope, 1)..=key(scope, u64::MAX)) {
            let (key, fact) = entry.map_err(broken)?;
            let seq = key.last_chunk().copied().map_or(0, u64::from_be_bytes);
            newest.advance(seq);
            state.apply(seq, decode(&fact)?);
        }
        Ok((newest, state))
    }
}
