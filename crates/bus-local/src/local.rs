use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use sandkeep_bus::{
    Answer, BoxStream, Bus, Bytes, Expect, Filter, ProgressSink, Record, Request, Seq, Subject,
    async_trait, check_size, log_replaced,
};
use sandkeep_types::{Error, Result};
use tokio::sync::{OwnedRwLockReadGuard, RwLock, oneshot};
use tokio::task::JoinHandle;

use crate::Backup;
use crate::broker::Broker;
use crate::log::{Append, Log};
use crate::pages::{self, Mode, Page, Pages, Query};

/// The bus within one process. The log is closed after the last clone and stream are dropped.
#[derive(Clone)]
pub struct LocalBus {
    pub(crate) broker: Arc<Broker>,
    log: Arc<Log>,
    /// Held shared by work on the log, which goes on even if its caller is cancelled.
    working: Arc<RwLock<()>>,
}

impl LocalBus {
    /// Makes the log if there is none. Only one process can have it open: another gets `Conflict`.
    pub fn open(log_file: &Path) -> Result<Self> {
        Log::open(log_file, None).map(Self::on)
    }

    /// The same with a second copy of the log, from which it is made again if it is lost or damaged.
    pub fn open_with(log_file: &Path, backup: Backup) -> Result<Self> {
        Log::open(log_file, Some(backup)).map(Self::on)
    }

    fn on(log: Log) -> Self {
        Self { broker: Arc::default(), log: Arc::new(log), working: Arc::default() }
    }

    /// Call it for each new client, who may then be told.
    pub(crate) async fn notice_losses(&self) {
        if self.log.has_lost_a_file()
            && let Err(error) = self.blocking(Log::replace_lost_files).await
        {
            tracing::warn!("{error}");
        }
    }

    /// Waits until the work that has begun on the log has ended and let go of it.
    pub(crate) async fn settle(&self) {
        drop(self.working.write().await);
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Log) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.start(self.admission().await, work).await.map_err(stopped)?
    }

    async fn admission(&self) -> OwnedRwLockReadGuard<()> {
        Arc::clone(&self.working).read_owned().await
    }

    fn start<T: Send + 'static>(
        &self,
        admission: OwnedRwLockReadGuard<()>,
        work: impl FnOnce(&Log) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let log = Arc::clone(&self.log);
        tokio::task::spawn_blocking(move || {
            let outcome = work(&log);
            drop(log);
            drop(admission);
            outcome
        })
    }
}

fn stopped(cause: impl Display) -> Error {
    Error::unavailable(format!("the event log stopped: {cause}"))
}

impl Pages for LocalBus {
    async fn page(&self, query: Query) -> Result<Page> {
        if query.log_id.is_some_and(|id| id != self.log.id()) {
            return Err(log_replaced());
        }
        let mut from = query.from;
        loop {
            if query.wait {
                // The sender lives as long as `self`.
                let _ = self.log.head().wait_for(|head| *head >= from).await;
            }
            let filter = query.filter.clone();
            let read =
                move |log: &Log| log.read(|view| Ok((view.page(&filter, from)?, view.head()?)));
            let ((records, next), head) = self.blocking(read).await?;
            if !query.wait || !records.is_empty() {
                return Ok(Page { records, next, head, log_id: self.log.id().to_owned() });
            }
            from = next;
        }
    }
}

#[async_trait]
impl Bus for LocalBus {
    async fn request(
        &self,
        subject: &Subject,
        payload: Bytes,
        progress: Option<ProgressSink>,
    ) -> Result<Bytes> {
        let mut answers = self.broker.dispatch(subject, &payload)?;
        loop {
            match (answers.next().await, &progress) {
                (Answer::Done(outcome), _) => return outcome,
                (Answer::Progress(report), Some(progress)) => progress(report),
                (Answer::Progress(_), None) => {}
            }
        }
    }

    async fn serve(&self, filter: &Filter, group: &str) -> Result<BoxStream<'static, Request>> {
        self.broker.serve(filter, group)
    }

    async fn append(&self, subject: &Subject, payload: Bytes, expect: Expect) -> Result<Seq> {
        check_size("event", subject, &payload)?;
        let (admission, (done, outcome)) = (self.admission().await, oneshot::channel());
        match self.log.enqueue(Append { subject: subject.clone(), payload, expect, done }) {
            true => drop(self.start(admission, Log::write_queue)),
            false => drop(admission),
        }
        outcome.await.map_err(stopped)?
    }

    async fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        let is_exact = filter.prefix() == filter.as_str();
        if is_exact && let Some(last) = self.log.glance(|view| view.last(filter)) {
            return Ok(last);
        }
        let filter = filter.clone();
        self.blocking(move |log| log.read(|view| view.last(&filter))).await
    }

    async fn follow(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        pages::stream(self, filter, from, Mode::Follow).await
    }

    async fn replay(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        pages::stream(self, filter, from, Mode::Replay).await
    }

    async fn delete(&self, seqs: &[Seq]) -> Result<()> {
        if seqs.is_empty() {
            return Ok(());
        }
        let seqs = seqs.to_vec();
        self.blocking(move |log| log.delete(&seqs)).await
    }

    async fn check_log(&self) -> Result<()> {
        self.blocking(Log::check).await
    }

    async fn log_id(&self) -> Result<String> {
        Ok(self.log.id().to_owned())
    }
}
