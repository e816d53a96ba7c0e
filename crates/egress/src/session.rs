//! One connection from the sandbox, with every task that works for it.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Further connections wait in the kernel's queue.
const MAX_SESSIONS: usize = 1024;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Tasks that can be ended together.
#[derive(Clone)]
pub struct Tasks {
    pub runtime: Handle,
    end: CancellationToken,
    tracker: TaskTracker,
}

impl Tasks {
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, end: CancellationToken::new(), tracker: TaskTracker::new() }
    }

    /// Tasks that end with these, and may end sooner.
    pub fn child(&self) -> Self {
        Self { end: self.end.child_token(), ..Self::new(self.runtime.clone()) }
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let work = self.end.clone().run_until_cancelled_owned(work);
        self.tracker.spawn_on(async move { drop(work.await) }, &self.runtime);
    }

    pub fn cancel(&self) {
        self.end.cancel();
    }

    /// Returns when no task is left, and so none of their sockets.
    pub async fn ended(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, work: F) {
        self.spawn(work);
    }
}

pub struct Session {
    /// The addresses of the client's socket and of ours.
    pub ends: (SocketAddr, SocketAddr),
    /// The client's executable and its ancestors', once a rule has asked.
    pub programs: OnceCell<Option<Vec<PathBuf>>>,
    pub tasks: Tasks,
}

/// All sessions of a run.
#[derive(Clone)]
pub struct Sessions {
    pub tasks: Tasks,
    room: Arc<Semaphore>,
}

impl Sessions {
    pub fn new(runtime: Handle) -> Self {
        Self { tasks: Tasks::new(runtime), room: Arc::new(Semaphore::new(MAX_SESSIONS)) }
    }

    /// Gives each connection a session, for ever.
    pub async fn accept<F: Future<Output = ()> + Send + 'static>(
        self,
        listener: TcpListener,
        serve: impl Fn(Arc<Session>, TcpStream) -> F,
    ) {
        loop {
            let (stream, ends) = match next(&listener).await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Out of descriptors, most likely, which others' ends will cure.
                    tracing::debug!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    continue;
                }
            };
            let Ok(place) = Arc::clone(&self.room).acquire_owned().await else { return };
            let tasks = self.tasks.child();
            let session = Session { ends, programs: OnceCell::new(), tasks: tasks.clone() };
            tasks.spawn(serve(Arc::new(session), stream));
            let wait = async move {
                tasks.ended().await;
                drop(place);
            };
            self.tasks.tracker.spawn_on(wait, &self.tasks.runtime);
        }
    }
}

async fn next(listener: &TcpListener) -> io::Result<(TcpStream, (SocketAddr, SocketAddr))> {
    let (stream, peer) = listener.accept().await?;
    // The client has already chosen when to send; waiting again would only add delay.
    let _ = stream.set_nodelay(true);
    let local = stream.local_addr()?;
    Ok((stream, (peer, local)))
}
