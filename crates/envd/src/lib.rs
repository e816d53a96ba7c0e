//! The server of commands and files inside a hosted sandbox. It speaks the protocol of E2B's `envd`.
//!
//! It is the sandbox's command, so it can do nothing that the sandbox cannot, and nothing outside trusts
//! it. It must not know users, tokens or the bus.

mod connect;
mod entries;
mod files;
mod process;
mod processes;
mod steps;
mod transfer;
mod watch;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use sandkeep_protocol::users::{ENVD_PORT, HAS_PROCESSES_HEADER};
use sandkeep_types::{IoContext, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::connect::{Code, Fault};
use crate::processes::Processes;
use crate::watch::Watchers;

/// With no connection, process or watcher for this long, it ends. The next request starts another.
const IDLE: Duration = Duration::from_secs(30);

struct Envd {
    /// The workspace. Relative paths start there.
    home: PathBuf,
    processes: Processes,
    watchers: Watchers,
}

type Shared = State<Arc<Envd>>;

impl Envd {
    fn path(&self, typed: &str) -> PathBuf {
        let path = Path::new(typed);
        self.home.join(path.strip_prefix("~").unwrap_or(path)).components().collect()
    }
}

/// The whole life of the server.
pub fn serve() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.cannot(|| "start envd")?;
    let served = runtime.block_on(listen()).cannot(|| "serve commands and files");
    runtime.shutdown_background();
    served
}

async fn listen() -> std::io::Result<()> {
    let envd = Arc::new(Envd {
        home: std::env::current_dir()?,
        processes: Processes::new()?,
        watchers: Watchers::default(),
    });
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, ENVD_PORT)).await?;
    let (router, mut connections, mut busy_at) =
        (router(Arc::clone(&envd)), JoinSet::new(), Instant::now());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(connections.spawn(answer(stream, router.clone()))),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
            Some(_) = connections.join_next() => busy_at = Instant::now(),
            () = tokio::time::sleep_until((busy_at + IDLE).into()) => {
                if connections.is_empty() && !envd.processes.has_any() && envd.watchers.is_empty() {
                    return Ok(());
                }
                busy_at = Instant::now();
            }
        }
    }
}

async fn answer(mut stream: TcpStream, router: Router) {
    // This byte tells the gateway that the connection was taken, so that it may send its request.
    if stream.set_nodelay(true).is_ok() && stream.write_u8(0).await.is_ok() {
        let (stream, service) = (TokioIo::new(stream), TowerToHyperService::new(router));
        let _ = hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await;
    }
}

fn router(envd: Arc<Envd>) -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::update))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/SendSignal", post(process::send_signal))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/filesystem.Filesystem/Stat", post(files::stat))
        .route("/filesystem.Filesystem/ListDir", post(files::list))
        .route("/filesystem.Filesystem/MakeDir", post(files::make_directory))
        .route("/filesystem.Filesystem/Move", post(files::rename))
        .route("/filesystem.Filesystem/Remove", post(files::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .fallback(async || {
            Fault::new(Code::Unimplemented, "Sandkeep's sandboxes have no such method")
        })
        .layer(middleware::from_fn(check_user))
        .with_state(envd)
}

async fn health(State(envd): Shared) -> impl IntoResponse {
    (StatusCode::NO_CONTENT, [(HAS_PROCESSES_HEADER, envd.processes.has_any().to_string())])
}

/// A sandbox has one user, and both of the names that E2B's templates have mean that one.
async fn check_user(request: Request, next: Next) -> Response {
    let basic =
        request.headers().get("authorization").and_then(|it| it.as_bytes().strip_prefix(b"Basic "));
    let in_header =
        basic.and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let in_query = request.uri().query().into_iter().flat_map(|query| query.split('&'));
    let mut named = in_query
        .filter_map(|pair| pair.strip_prefix("username="))
        .chain(in_header.as_deref().and_then(|it| it.split(':').next()));
    let unknown = named.find(|name| !matches!(*name, "" | "user" | "root")).map(str::to_owned);
    drop(named);
    match unknown {
        Some(name) => Fault::new(
            Code::InvalidArgument,
            format!("the sandbox has no user {name:.40}; leave it out, or say `user`"),
        )
        .into_response(),
        None => next.run(request).await,
    }
}
