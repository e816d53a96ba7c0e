//! Streams of events, made of pages that the reader asks for one at a time.
//!
//! The reader holds the cursor and the log holds nothing. So a slow reader costs one page, and a
//! reader that reconnects only has to ask again.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkeep_bus::{BoxStream, Filter, Record, Seq};
use sandkeep_types::{ErrorKind, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub filter: Filter,
    pub from: Seq,
    /// Whether to wait for a matching event rather than answer with none.
    pub wait: bool,
    /// The log that `from` belongs to, once it is known.
    pub log_id: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page {
    pub records: Vec<Record>,
    pub next: Seq,
    pub head: Seq,
    pub log_id: String,
}

pub(crate) trait Pages: Clone + Send + Sync + 'static {
    fn page(&self, query: Query) -> impl Future<Output = Result<Page>> + Send;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Follow,
    Replay,
}

/// Pauses that grow, between attempts at something that may work later.
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_millis(10))
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = (self.0 * 2).min(Duration::from_secs(1));
    }
}

struct Cursor<P> {
    pages: P,
    query: Query,
    end: Seq,
    records: std::vec::IntoIter<Record>,
}

pub(crate) async fn stream<P: Pages>(
    pages: &P,
    filter: &Filter,
    from: Seq,
    mode: Mode,
) -> Result<BoxStream<'static, Result<Record>>> {
    let first = Query { filter: filter.clone(), from, wait: false, log_id: None };
    let page = pages.page(first.clone()).await?;
    let wait = mode == Mode::Follow;
    let cursor = Cursor {
        pages: pages.clone(),
        query: Query { from: page.next, wait, log_id: Some(page.log_id), ..first },
        end: if wait { Seq(u64::MAX) } else { page.head },
        records: page.records.into_iter(),
    };
    Ok(stream::try_unfold(cursor, Cursor::next).fuse().boxed())
}

impl<P: Pages> Cursor<P> {
    async fn next(mut self) -> Result<Option<(Record, Self)>> {
        let mut backoff = Backoff::new();
        loop {
            if let Some(record) = self.records.next() {
                return Ok((record.seq <= self.end).then_some((record, self)));
            }
            if self.query.from > self.end {
                return Ok(None);
            }
            match self.pages.page(self.query.clone()).await {
                Ok(page) => (self.records, self.query.from) = (page.records.into_iter(), page.next),
                Err(error)
                    if self.query.wait
                        && matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed) =>
                {
                    tracing::debug!(%error, "waiting to go on following the log");
                    backoff.pause().await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
