//! Reading the log for an audit: every event at least once, whatever happens to the log.

use futures_util::{FutureExt, TryStreamExt};
use sandkeep_bus::BoxStream;
use sandkeep_protocol::event::Event;
use sandkeep_protocol::subject;
use sandkeep_rpc::{Link, LogMark};
use sandkeep_types::{Error, ErrorKind, Position, Result, SandboxId, SandboxName};

use crate::Client;
use crate::cursor::Cursor;
use crate::trail::Trail;

/// A pause comes at least this often, in events.
const PAUSE_EVERY: u32 = 1000;

/// What to read.
#[derive(Default)]
pub struct Reading {
    /// Absent: every sandbox's events.
    pub sandbox: Option<SandboxId>,
    pub since: Position,
    /// Go on where the last reader with this cursor was saved.
    pub cursor: Option<SandboxName>,
    pub follow: bool,
}

pub enum Read {
    Event(Box<Event>),
    /// The time to finish with the events so far, and then to [`Reader::save`].
    Pause,
    /// The log was replaced, or put back from a copy. Reading goes on after this position, so a
    /// sequence may come again, with the same event or with another.
    Rewound(Position),
    /// The cursor lags so far that a retention may have deleted events which it has not had.
    Expired,
}

pub struct Reader {
    link: Link,
    filter: String,
    since: Position,
    follow: bool,
    cursor: Option<Cursor>,
    trail: Trail,
    /// Absent until the trail has been checked against the log.
    events: Option<BoxStream<'static, Result<Event>>>,
    /// What was read when a pause was due.
    held: Option<Result<Option<Event>>>,
    last: u64,
    since_pause: u32,
    is_behind: bool,
}

impl Client {
    pub async fn reader(
        &self,
        Reading { sandbox, since, cursor, follow }: Reading,
    ) -> Result<Reader> {
        let link = self.link.clone();
        require_reached(&link, &since).await?;
        let cursor = cursor.map(|name| Cursor::open(self, &name)).transpose()?;
        let saved = match &cursor {
            Some(cursor) => cursor.read(&link).await?,
            None => None,
        };
        let trail = match saved {
            Some(trail) => trail,
            None => Trail::of(link.bus().log_id().await?, Vec::new()),
        };
        let is_behind = match &cursor {
            Some(cursor) => cursor.is_behind_retention(&link, &trail).await?,
            None => false,
        };
        let filter = sandbox.map_or(subject::ALL_EVENTS.into(), |id| subject::event(id, ">"));
        let (events, held, last, since_pause) =
            (None, None, trail.position().seqs().last().unwrap_or(0), 0);
        Ok(Reader {
            link,
            filter,
            since,
            follow,
            cursor,
            trail,
            events,
            held,
            last,
            since_pause,
            is_behind,
        })
    }
}

/// Otherwise new events up to that sequence would be passed over.
pub async fn require_reached(link: &Link, position: &Position) -> Result<()> {
    for seq in position.seqs() {
        if link.at_or_after(seq).await?.is_none() {
            return Err(Error::conflict(format!(
                "the log ends before event {seq}: it was replaced, or put back from a copy"
            ))
            .hint(
                "read it from the start; `sandkeep events --cursor NAME` finds its place by itself",
            ));
        }
    }
    Ok(())
}

impl Reader {
    /// `None` at the end, which comes after a pause.
    pub async fn next(&mut self) -> Result<Option<Read>> {
        if std::mem::take(&mut self.is_behind) {
            self.since_pause = 1;
            return Ok(Some(Read::Expired));
        }
        let events = match &mut self.events {
            Some(events) => events,
            None if self.trail.check(&self.link).await? => return Ok(Some(self.rewound())),
            None => {
                let after = self.trail.position().seqs().chain(self.since.seqs()).collect();
                self.events.insert(self.link.events_after(&self.filter, &after, self.follow).await?)
            }
        };
        let is_due = self.since_pause >= PAUSE_EVERY;
        let ready =
            self.held.take().or_else(|| (!is_due).then(|| events.try_next().now_or_never())?);
        if !matches!(ready, Some(Ok(Some(_)))) && std::mem::take(&mut self.since_pause) > 0 {
            self.held = ready;
            return Ok(Some(Read::Pause));
        }
        let next = match ready {
            Some(next) => next,
            None => events.try_next().await,
        };
        match next {
            Ok(Some(event)) => {
                self.trail.add(LogMark::of(&event));
                (self.last, self.since_pause) = (event.seq, self.since_pause + 1);
                Ok(Some(Read::Event(Box::new(event))))
            }
            Ok(None) => Ok(None),
            Err(error)
                if error.kind == ErrorKind::Damaged && self.trail.check(&self.link).await? =>
            {
                Ok(Some(self.rewound()))
            }
            Err(error) => Err(error),
        }
    }

    fn rewound(&mut self) -> Read {
        let position = self.trail.position();
        (self.since, self.events, self.since_pause) = (Position::default(), None, 1);
        self.last = position.seqs().last().unwrap_or(0);
        Read::Rewound(position)
    }

    /// Writes the cursor, if there is one.
    pub fn save(&self) -> Result<()> {
        self.cursor.iter().try_for_each(|cursor| cursor.save(&self.trail, self.last))
    }
}
