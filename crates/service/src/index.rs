//! What a service remembers of the log, so that it need not read all of it at each start.
//!
//! The index holds one small fact for each event that matters, under the key of a sandbox and the
//! event's sequence. A sandbox's facts are folded into its state when it is first asked for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_fault::point;
use sandkeep_protocol::event::{About, Event, EventData};
use sandkeep_protocol::{decode, encode, subject};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, ErrorKind, Result, SandboxId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{LogMark, make_private_dir};

/// These two are shorter than any fact's key.
const CURSOR: &[u8] = b"cursor";
const LOG_MARK: &[u8] = b"witness";
const CACHE_BYTES: u64 = 1 << 20;
const MAX_FOLDED: usize = 64;
/// Up to this many events are quicker to read than to filter.
const SHORT_REPLAY: u64 = 64;

pub trait Projection: Default + Send + 'static {
    /// A change to `Fact` needs a new name, which starts a new index.
    const NAME: &'static str;
    /// The types of event that can give a fact, or with `*` their families. A long replay reads
    /// only these.
    const TYPES: &'static [&'static str];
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
    /// The newest event that the facts or the cursor may reflect.
    log_mark: Mutex<Option<LogMark>>,
    /// How often an event of ours may have gone into the log and not here, and how many of those
    /// times a finished replay has made good.
    doubts: AtomicU64,
    settled: AtomicU64,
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
        let stored = facts.get(LOG_MARK).map_err(broken)?;
        let log_mark = stored.and_then(|bytes| decode::<LogMark>(&bytes).ok());
        if let Some(log_mark) = log_mark
            && !log_mark.is_borne_out(link).await?
        {
            facts.remove(CURSOR).map_err(broken)?;
        }
        let index = Self {
            facts,
            folded: Default::default(),
            log_mark: log_mark.into(),
            doubts: Default::default(),
            settled: Default::default(),
            catching_up: Default::default(),
        };
        index.catch_up(link).await?;
        Ok(index)
    }

    /// Notes all events so far, those of other nodes too.
    pub async fn catch_up(&self, link: &Link) -> Result<()> {
        let _one_at_a_time = self.catching_up.lock().await;
        let doubts = self.doubts.load(Ordering::SeqCst);
        self.replay(link).await.inspect_err(|_| self.doubt())?;
        self.settled.store(doubts, Ordering::SeqCst);
        Ok(())
    }

    pub fn log_mark(&self) -> Option<LogMark> {
        *self.log_mark.lock()
    }

    fn advance(&self, to: LogMark) -> Result<()> {
        let mut log_mark = self.log_mark.lock();
        if log_mark.is_none_or(|newest| newest.seq < to.seq) {
            self.facts.insert(LOG_MARK, encode(&to)?).map_err(broken)?;
            *log_mark = Some(to);
        }
        Ok(())
    }

    fn doubt(&self) {
        self.doubts.fetch_add(1, Ordering::SeqCst);
    }

    async fn replay(&self, link: &Link) -> Result<()> {
        let log = link.bus().log_id().await?;
        let (newest, _) = link.last(subject::ALL_EVENTS.into()).await?;
        let end = newest.as_ref().map_or(0, |event| event.seq);
        let mut cursor = match self.cursor()? {
            Some(cursor) if cursor.log == log && cursor.seq <= end => cursor,
            _ => {
                let mut folded = self.folded.lock();
                self.facts.clear().map_err(broken)?;
                folded.clear();
                self.log_mark.lock().take();
                Cursor { log, seq: 0 }
            }
        };
        newest.iter().try_for_each(|event| self.advance(LogMark::of(event)))?;
        let filters = match end - cursor.seq {
            0 => Vec::new(),
            1..=SHORT_REPLAY => vec![subject::ALL_EVENTS.to_owned()],
            _ => P::TYPES.iter().map(|kind| subject::everyones(kind)).collect(),
        };
        self.note_in_order(link, &filters, cursor.seq + 1..=end).await?;
        cursor.seq = end;
        self.facts.insert(CURSOR, encode(&cursor)?).map(drop).map_err(broken)
    }

    async fn note_in_order(
        &self,
        link: &Link,
        filters: &[String],
        wanted: RangeInclusive<u64>,
    ) -> Result<()> {
        let from = *wanted.start();
        let opening = filters.iter().map(|filter| async move {
            let mut events = link.events(filter, from, false).await?;
            Ok::<_, Error>((events.try_next().await?, events))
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
        let from = self.cursor()?.map_or(0, |cursor| cursor.seq) + 1;
        self.note_in_order(link, &[subject::event(sandbox, D::TYPE)], from..=u64::MAX - 1).await
    }

    fn cursor(&self) -> Result<Option<Cursor>> {
        Ok(self.facts.get(CURSOR).map_err(broken)?.and_then(|bytes| decode(&bytes).ok()))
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
        let (seq, log_mark) = (event.seq, LogMark::of(&event));
        let is_named = |kind: &&str| event.header.kind.starts_with(kind.trim_end_matches('*'));
        let is_listed = P::TYPES.iter().any(is_named);
        let Some((scope, fact)) = P::fact(event) else { return Ok(()) };
        debug_assert!(is_listed, "{} lacks the type of event {seq}", P::NAME);
        let key = [&scope.0[..], &seq.to_be_bytes()].concat();
        let mut folded = self.folded.lock();
        if self.facts.contains_key(&key).map_err(broken)? {
            return Ok(());
        }
        point("index an event").map_err(|cause| broken(std::io::Error::from(cause).into()))?;
        self.advance(log_mark)?;
        self.facts.insert(key, encode(&fact)?).map_err(broken)?;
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
        if self.doubts.load(Ordering::SeqCst) != self.settled.load(Ordering::SeqCst) {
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
                self.doubt();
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
