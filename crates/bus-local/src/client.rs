use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use sandkeep_bus::{
    BoxStream, Bus, Bytes, Expect, Filter, ProgressSink, Record, Request, Seq, Subject,
    async_trait, check_group, check_size,
};
use sandkeep_types::{Error, Result};
use tokio::io::BufReader;

use crate::link::{Incoming, Link, Pending};
use crate::pages::{self, Backoff, Mode, Page, Pages, Query};
use crate::socket;
use crate::wire::{self, Call, Hello, Returned};

/// A daemon can exit just as it is reached, so each step gets a few tries.
const ATTEMPTS: usize = 3;
const HELLO_DEADLINE: Duration = Duration::from_secs(30);

/// Launches the daemon, and returns once it listens. It must not use the bus that calls it.
pub type Starter = Arc<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// The bus of a [`Server`](crate::Server) in another process.
///
/// It starts no thread. A call that finds the connection gone makes a new one. Clones and streams
/// share the connection, which ends with the last of them.
#[derive(Clone)]
pub struct SocketBus(Arc<Shared>);

struct Shared {
    socket: PathBuf,
    start: Option<Starter>,
    /// The latest connection and what its server said first.
    current: Mutex<(Hello, Option<Arc<Link>>)>,
    /// Held while connecting, so that calls at the same time start one daemon.
    connecting: tokio::sync::Mutex<()>,
}

impl SocketBus {
    /// Connects, with the help of `start` if nobody listens.
    ///
    /// This works with a daemon of any wire version, so that its greeting can be read. If the
    /// version is not ours, every call is `Refused`.
    pub async fn connect(socket: &Path, start: Option<Starter>) -> Result<Self> {
        let bus = Self(Arc::new(Shared {
            socket: socket.to_owned(),
            start,
            current: Default::default(),
            connecting: Default::default(),
        }));
        bus.link().await?;
        Ok(bus)
    }

    /// The greeting of the daemon that was connected to last.
    pub fn greeting(&self) -> Bytes {
        self.0.current.lock().0.greeting.clone()
    }

    /// Whether that daemon has our wire version.
    pub fn is_compatible(&self) -> bool {
        self.0.current.lock().0.version == wire::VERSION
    }

    /// Drops the connection, as if it had broken. The next call makes a new one.
    pub fn disconnect(&self) {
        if let Some(link) = self.0.current.lock().1.take() {
            link.close();
        }
    }

    /// Drops the connection and makes a new one now.
    pub async fn reconnect(&self) -> Result<()> {
        self.disconnect();
        self.link().await.map(drop)
    }

    async fn link(&self) -> Result<(u32, Arc<Link>)> {
        let _connecting = self.0.connecting.lock().await;
        if let (hello, Some(link)) = &*self.0.current.lock()
            && link.is_open()
        {
            return Ok((hello.version, Arc::clone(link)));
        }
        for attempt in 0..=ATTEMPTS {
            if let Some((hello, link)) = self.dial().await? {
                let (version, link) = (hello.version, Arc::new(link));
                *self.0.current.lock() = (hello, Some(Arc::clone(&link)));
                return Ok((version, link));
            }
            match &self.0.start {
                Some(start) if attempt < ATTEMPTS => start().await?,
                _ => break,
            }
        }
        Err(Error::unavailable(format!("no daemon listens on {}", self.0.socket.display())))
    }

    /// `None` if nobody listens, or the daemon was just leaving.
    async fn dial(&self) -> Result<Option<(Hello, Link)>> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};

        let socket = self.0.socket.display();
        match tokio::time::timeout(HELLO_DEADLINE, greet(&self.0.socket)).await {
            Ok(Ok(connected)) => Ok(Some(connected)),
            Ok(Err(cause)) => match cause.kind() {
                NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof => Ok(None),
                _ => Err(Error::io(format_args!("connect to the daemon on {socket}"), cause)),
            },
            Err(_) => Err(Error::unavailable(format!("the daemon on {socket} does not answer"))
                .hint("it may be suspended: continue or end its process")),
        }
    }

    /// Sends `call` at most once.
    async fn send(&self, call: &Call) -> Result<Pending> {
        for _ in 0..ATTEMPTS {
            let (version, link) = self.link().await?;
            if version != wire::VERSION {
                return Err(Error::refused(format!(
                    "the daemon on {} has wire version {version}, and this program has {}",
                    self.0.socket.display(),
                    wire::VERSION
                ))
                .hint("use the newer of the two versions of Sandkeep"));
            }
            if let Some(pending) = link.send(call.clone()).await {
                return Ok(pending);
            }
        }
        Err(self.lost())
    }

    async fn call(
        &self,
        call: Call,
        progress: Option<ProgressSink>,
    ) -> Result<(Returned, Pending)> {
        let once_only = matches!(call, Call::Request { .. } | Call::Append { .. });
        for _ in 0..ATTEMPTS {
            let (mut pending, mut may_have_begun) = (self.send(&call).await?, true);
            while let Some(incoming) = pending.next().await {
                match (incoming, &progress) {
                    (Incoming::Done(outcome), _) => return Ok((outcome?, pending)),
                    (Incoming::Progress(report), Some(progress)) => progress(report),
                    (Incoming::NotBegun, _) => may_have_begun = false,
                    _ => {}
                }
            }
            if once_only && may_have_begun {
                break;
            }
        }
        Err(self.lost())
    }

    /// The next request of a `Serve` call, which is made again whenever its connection ends.
    async fn next_request(&self, serve: &Call, pending: &mut Pending) -> Request {
        let mut backoff = Backoff::new();
        loop {
            if let Some(Incoming::Request(request)) = pending.next().await {
                return request;
            }
            match self.call(serve.clone(), None).await {
                Ok((_, again)) => *pending = again,
                Err(error) => {
                    tracing::debug!(%error, "waiting to go on serving");
                    backoff.pause().await;
                }
            }
        }
    }

    fn lost(&self) -> Error {
        wire::unanswered(&format!("the daemon on {}", self.0.socket.display()))
    }

    fn misanswered(&self) -> Error {
        Error::failed(format!("the daemon on {} answered another call", self.0.socket.display()))
    }
}

async fn greet(path: &Path) -> io::Result<(Hello, Link)> {
    let mut backoff = Backoff::new();
    let stream = loop {
        match socket::connect(path).await {
            // The daemon's backlog is full.
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => backoff.pause().await,
            outcome => break outcome?,
        }
    };
    if !socket::is_same_user(&stream) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's"));
    }
    let (from, to) = stream.into_split();
    let mut from = BufReader::new(from);
    Ok((Hello::read(&mut from).await?, Link::new(from, to)))
}

impl Pages for SocketBus {
    async fn page(&self, query: Query) -> Result<Page> {
        match self.call(Call::Page { query }, None).await?.0 {
            Returned::Page(page) => Ok(page),
            _ => Err(self.misanswered()),
        }
    }
}

#[async_trait]
impl Bus for SocketBus {
    async fn request(
        &self,
        subject: &Subject,
        payload: Bytes,
        progress: Option<ProgressSink>,
    ) -> Result<Bytes> {
        check_size("request", subject, &payload)?;
        match self.call(Call::Request { subject: subject.clone(), payload }, progress).await?.0 {
            Returned::Reply(reply) => Ok(reply),
            _ => Err(self.misanswered()),
        }
    }

    async fn serve(&self, filter: &Filter, group: &str) -> Result<BoxStream<'static, Request>> {
        check_group(group)?;
        let serve = Call::Serve { filter: filter.clone(), group: group.to_owned() };
        let (_, pending) = self.call(serve.clone(), None).await?;
        let state = (self.clone(), serve, pending);
        let requests = stream::unfold(state, |(bus, serve, mut pending)| async {
            Some((bus.next_request(&serve, &mut pending).await, (bus, serve, pending)))
        });
        Ok(requests.boxed())
    }

    async fn append(&self, subject: &Subject, payload: Bytes, expect: Expect) -> Result<Seq> {
        check_size("event", subject, &payload)?;
        match self.call(Call::Append { subject: subject.clone(), payload, expect }, None).await?.0 {
            Returned::Seq(seq) => Ok(seq),
            _ => Err(self.misanswered()),
        }
    }

    async fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        match self.call(Call::Last { filter: filter.clone() }, None).await?.0 {
            Returned::Last(record) => Ok(record),
            _ => Err(self.misanswered()),
        }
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
        for seqs in seqs.chunks(wire::MAX_DELETES) {
            self.call(Call::Delete { seqs: seqs.to_vec() }, None).await?;
        }
        Ok(())
    }

    async fn log_id(&self) -> Result<String> {
        match self.call(Call::LogId, None).await?.0 {
            Returned::LogId(id) => Ok(id),
            _ => Err(self.misanswered()),
        }
    }
}
