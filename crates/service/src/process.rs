//! The life of a process that hosts services.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandkeep_bus::Advert;
use sandkeep_config::Environment;
use sandkeep_protocol::Service;
use sandkeep_rpc::{Link, adopt_state, connect_nats, environment};
use sandkeep_types::{Error, IoContext, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::{Serving, metrics};

/// Recursion over trees is bounded by their depth, which this leaves room for.
const STACK: usize = 16 << 20;

/// SIGTERM and SIGINT, which no longer end the process once this exists.
pub struct Termination([Signal; 2]);

impl Termination {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).cannot(|| "listen for signals");
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Logs to stderr what `SANDKEEP_LOG` asks for, such as `debug` or `sandkeep_service=debug`.
pub fn start_logging(default: &str) -> Result<()> {
    let wanted = std::env::var("SANDKEEP_LOG").ok().filter(|text| !text.is_empty());
    let filter: Targets = (wanted.as_deref().unwrap_or(default).parse())
        .map_err(|cause| Error::usage(format!("SANDKEEP_LOG is no tracing filter: {cause}")))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let lines = match std::env::var("SANDKEEP_LOG_FORMAT").as_deref() {
        Ok("json") => lines.json().flatten_event(true).with_span_list(false).boxed(),
        Ok("text" | "") | Err(_) => lines.boxed(),
        Ok(_) => return Err(Error::usage("SANDKEEP_LOG_FORMAT must be `text` or `json`")),
    };
    let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
    Ok(())
}

pub fn make_private_dir(dir: &Path) -> Result<()> {
    (DirBuilder::new().recursive(true).mode(0o700).create(dir))
        .cannot(|| format!("create {}", dir.display()))
}

/// Readies this process for work on the user's files, and runs `main`. Call it with one thread.
pub fn run_async(main: impl Future<Output = Result<()>>) -> Result<()> {
    if let Err(error) = sandkeep_confine::gain_owner_access() {
        tracing::warn!("a file without read permission will stop a checkpoint: {error}");
    }
    run_with_threads(main)
}

fn run_with_threads(main: impl Future<Output = Result<()>>) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).thread_stack_size(STACK).enable_all().build();
    runtime.cannot(|| "start threads")?.block_on(main)
}

/// The `main` of one service on NATS.
pub fn standalone(
    service: Service,
    start: impl AsyncFnOnce(Link, Environment) -> Result<Serving>,
) -> ExitCode {
    sandkeep_confine::keep_to_built_in_lookups();
    if let Some(argument) = std::env::args_os().nth(1) {
        println!(
            "sandkeep-{service} {}: Sandkeep's {service} service, for a cluster.\n\n\
             It takes no arguments, and runs until SIGTERM. Example:\n  \
             SANDKEEP_NATS_URL=nats://127.0.0.1:4222 SANDKEEP_HOME=/var/lib/sandkeep \
             sandkeep-{service}",
            env!("CARGO_PKG_VERSION")
        );
        let asked = ["-h", "--help", "-V", "--version"].iter().any(|flag| argument == *flag);
        return ExitCode::from(if asked { 0 } else { 2 });
    }
    // The others touch no file of the user's, and may have no directory at all.
    let is_of_a_node = matches!(service, Service::Snapshot | Service::Runtime);
    let serve = async {
        let mut termination = Termination::listen()?;
        let environment = environment()?;
        if is_of_a_node {
            adopt_state(&environment)?;
        }
        let link = connect_nats(&environment, true).await?.ok_or_else(|| {
            Error::usage("SANDKEEP_NATS_URL is not set")
                .hint("set it; on one machine `sandkeep` starts the services by itself")
        })?;
        let serving = start(link.clone(), environment).await?;
        let tally = Arc::clone(&serving.tally);
        if let Some(address) = std::env::var("SANDKEEP_METRICS").ok().filter(|it| !it.is_empty()) {
            let listener =
                TcpListener::bind(&address).await.and_then(|it| Ok((it.local_addr()?, it)));
            let (address, listener) =
                listener.cannot(|| format!("listen at SANDKEEP_METRICS={address}"))?;
            tracing::info!("health and metrics are at http://{address}");
            tokio::spawn(metrics::serve(listener, service, link.clone(), Arc::clone(&tally)));
        }
        let advert = Advert {
            name: format!("sandkeep-{service}"),
            version: env!("CARGO_PKG_VERSION"),
            metadata: [("node", link.node().to_string())].into(),
            endpoints: Arc::new(move || tally.endpoints()),
        };
        link.bus().advertise(advert).await?;
        tracing::info!(node = %link.node(), "the {service} service is ready");
        termination.requested().await;
        serving.drain().await;
        // Requests that were on their way are turned back meanwhile.
        let _ = tokio::time::timeout(Duration::from_secs(1), link.bus().log_id()).await;
        Ok(())
    };
    let run = |()| if is_of_a_node { run_async(serve) } else { run_with_threads(serve) };
    let Err(error) = start_logging("info").and_then(run) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("sandkeep-{service}: {error}");
    error.hint.iter().for_each(|hint| eprintln!("hint: {hint}"));
    ExitCode::FAILURE
}
