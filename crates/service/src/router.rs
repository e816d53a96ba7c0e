//! Taking requests off the bus.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use sandkeep_bus::{Bytes, Filter, Request};
use sandkeep_protocol::{Call, Cause, Service, decode, encode, subject};
use sandkeep_rpc::{Link, Reporter};
use sandkeep_types::{Error, Result};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tracing::Instrument;

use crate::metrics::Tally;

const IDLE_AFTER: Duration = Duration::from_secs(1);
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

type Handler<S> = Box<dyn Fn(Arc<S>, Link, Bytes) -> BoxFuture<'static, Result<Vec<u8>>> + Send>;

/// A handler gets a link that reports to the requester. It runs to its end even if they leave, unless
/// it asks that link whether it is still wanted.
pub struct Router<S> {
    service: Service,
    state: Arc<S>,
    handlers: HashMap<&'static str, Handler<S>>,
    drain: Duration,
    rest: fn(&S),
    is_stopping: Arc<AtomicBool>,
}

/// A service at work.
pub struct Serving {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
    pub(crate) tally: Arc<Tally>,
}

impl<S: Send + Sync + 'static> Router<S> {
    pub fn new(service: Service, state: Arc<S>) -> Self {
        Self {
            service,
            state,
            handlers: HashMap::new(),
            drain: Duration::MAX,
            rest: |_| (),
            is_stopping: Arc::default(),
        }
    }

    #[must_use]
    pub fn route<C: Call, F>(
        mut self,
        handle: impl Fn(Arc<S>, Link, C) -> F + Copy + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let handler: Handler<S> = Box::new(move |state, link, payload| {
            async move { encode(&Ok::<_, Error>(handle(state, link, decode(&payload)?).await?)) }
                .boxed()
        });
        self.handlers.insert(C::NAME, handler);
        self
    }

    /// For a handler that computes or waits for the disk.
    #[must_use]
    pub fn route_blocking<C: Call>(self, handle: fn(&S, &Link, C) -> Result<C::Reply>) -> Self {
        self.route(move |state, link, call| blocking(move || handle(&state, &link, call)))
    }

    /// For a service whose requests wait for people: stopping cuts those off.
    #[must_use]
    pub fn with_short_drain(self) -> Self {
        Self { drain: Duration::from_secs(1), ..self }
    }

    /// `rest` is called each time that the service has become idle.
    #[must_use]
    pub fn resting(self, rest: fn(&S)) -> Self {
        Self { rest, ..self }
    }

    /// `link`, for work in the background that is unwanted once the service is stopping.
    pub fn until_stopping(&self, link: Link) -> Link {
        let is_stopping = Arc::clone(&self.is_stopping);
        link.unwanted_when(move || is_stopping.load(Ordering::Relaxed))
    }

    /// `background` runs beside the requests, and must end when the receiver that it is given does.
    pub async fn serve<F>(
        self,
        link: Link,
        background: impl FnOnce(oneshot::Receiver<()>) -> F,
    ) -> Result<Serving>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let filter = Filter::new(subject::rpc(self.service, link.node(), "*"))?;
        let mut requests = link.bus().serve(&filter, &self.service.to_string()).await?;
        let tally = Arc::new(Tally::new(self.service, link.node(), self.handlers.keys().copied()));
        let counting = Arc::clone(&tally);
        let (stop, mut stopped) = oneshot::channel();
        let (end_background, ended) = oneshot::channel();
        let background = tokio::spawn(background(ended));
        let task = tokio::spawn(async move {
            let (mut working, mut has_worked) = (JoinSet::new(), false);
            loop {
                tokio::select! {
                    biased;
                    Some(_) = working.join_next() => has_worked = true,
                    Some(request) = requests.next() => drop(working.spawn(self.answer(&link, &counting, request))),
                    _ = &mut stopped => break,
                    () = tokio::time::sleep(IDLE_AFTER), if has_worked && working.is_empty() => {
                        has_worked = false;
                        (self.rest)(&self.state);
                    }
                }
            }
            drop(requests);
            self.is_stopping.store(true, Ordering::Relaxed);
            let _ = tokio::time::timeout(self.drain, working.join_all()).await;
            drop(end_background);
            let _ = background.await;
        });
        Ok(Serving { stop, task, tally })
    }

    fn answer(
        &self,
        link: &Link,
        tally: &Arc<Tally>,
        request: Request,
    ) -> impl Future<Output = ()> + use<S> {
        let operation = request.subject.as_str().rsplit('.').next().unwrap_or_default();
        let cause = decode::<Cause>(&request.payload).unwrap_or_default();
        let trace = cause.trace;
        let (is_abandoned, is_stopping) = (request.abandonment(), Arc::clone(&self.is_stopping));
        let is_unwanted = move || is_abandoned() || is_stopping.load(Ordering::Relaxed);
        let link = link
            .reporting(throttled(request.progress()))
            .caused_by(cause)
            .unwanted_when(is_unwanted);
        let (tally, counted) =
            (Arc::clone(tally), self.handlers.get_key_value(operation).map(|(name, _)| *name));
        let span = tracing::warn_span!("request", subject = %request.subject, trace = trace.map(tracing::field::display));
        let work = (self.handlers.get(operation))
            .map(|handle| handle(Arc::clone(&self.state), link, request.payload.clone()));
        async move {
            let started = Instant::now();
            let answer = match work {
                Some(work) => work.await,
                None => Err(Error::refused(format!("{} is not served here", request.subject))
                    .hint("upgrade the service to the version of this program")),
            };
            let (took, error) = (started.elapsed(), answer.as_ref().err());
            counted.inspect(|name| tally.note(name, took, error.is_some()));
            tracing::debug!(?took, ?error, "answered");
            let sent = match answer.or_else(|error| encode(&Err::<(), _>(error))) {
                Ok(answer) => request.reply(answer.into()).await,
                Err(error) => Err(error),
            };
            if let Err(error) = sent {
                tracing::warn!("cannot reply: {error}");
            }
        }
        .instrument(span)
    }
}

impl Serving {
    /// Takes no more requests, and waits for those that are being worked on.
    pub async fn drain(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(|cause| Error::failed(format!("a worker thread stopped: {cause}")))?
}

/// Quick work reports nothing.
fn throttled(send: sandkeep_bus::ProgressSink) -> Reporter {
    let last = Mutex::new(Instant::now());
    Arc::new(move |progress| {
        if let Some(mut last) = last.try_lock().filter(|last| last.elapsed() >= PROGRESS_EVERY) {
            *last = Instant::now();
            encode(&progress).into_iter().for_each(|bytes| send(bytes.into()));
        }
    })
}
