//! The gateway: Sandkeep over HTTP, for E2B's SDKs, for programs, and for the command line.
//!
//! It is the boundary between users, and keeps nothing that another gateway would need. It must not know
//! how an operation is done, and must not believe what a client or a sandbox sends.

mod api;
mod bus;
mod e2b;
mod failure;
mod keys;
mod listener;
mod proxy;
mod user;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{any, get};
use parking_lot::Mutex;
use sandkeep_client::Client;
use sandkeep_config::Environment;
use sandkeep_operations::daemon;
use sandkeep_operations::signals::Interrupts;
use sandkeep_types::{Digest, Error, NodeName, Result, SandboxId, UserName};

use tokio_util::task::LocalPoolHandle;

use crate::failure::Failure;
use crate::listener::Listener;
use crate::user::Share;

/// In place of a node's name. No node has it, so each is reached over the bus, also one on this machine.
const NO_NODE: &str = "sandkeep-gateway";

pub struct Options {
    pub listen: SocketAddr,
    /// The files of a certificate chain and of its key.
    pub tls: Option<[PathBuf; 2]>,
    /// Something in front provides TLS.
    pub is_behind_proxy: bool,
    /// Names beneath it lead here, and stand for sandboxes' ports. It may end in a port.
    pub ports_domain: Option<String>,
}

struct Gateway {
    /// The operator's.
    client: Client,
    ports_domain: String,
    /// The one that last answered. Any node can look a sandbox up.
    node: Mutex<NodeName>,
    /// Each sandbox's, with how often it had moved. One that comes back from a lost node has another.
    secrets: Mutex<HashMap<(SandboxId, u32), Digest>>,
    /// Each user has a second, for the visitors of their public ports.
    shares: Mutex<HashMap<(UserName, bool), Arc<Share>>>,
    signers: tokio::sync::Mutex<Option<Arc<proxy::Signers>>>,
    /// Operations are not `Send`.
    threads: LocalPoolHandle,
}

type Shared = State<Arc<Gateway>>;

impl Gateway {
    /// The operator's client, for a node that is up.
    async fn operator(&self) -> Client {
        let node = self.node.lock().clone();
        let mut client = self.client.on_node(&node).on_any_node().await;
        // While none is up, a request must fail as unavailable, and not as if its sandbox were unknown.
        if client.node().as_str() == NO_NODE
            && let Some(down) = client.nodes().await.iter().flatten().next()
        {
            client = client.on_node(&down.name);
        }
        self.node.lock().clone_from(client.node());
        client
    }
}

/// Goes on until a signal ends it. `on_ready` is told the URL.
pub async fn serve(
    mut environment: Environment,
    options: Options,
    on_ready: impl FnOnce(&str) -> Result<()>,
) -> Result<()> {
    if !options.listen.ip().is_loopback() && options.tls.is_none() && !options.is_behind_proxy {
        return Err(Error::usage(format!(
            "at {} tokens would cross the network in plain text",
            options.listen
        ))
        .hint(
            "give --tls-cert and --tls-key; or --behind-proxy, if something in front provides TLS",
        ));
    }
    let (mut interrupts, listener) =
        (Interrupts::catch()?, Listener::bind(options.listen, options.tls.as_ref()).await?);
    environment.gateway = None;
    if environment.nats_url.is_some() {
        environment.node = NO_NODE.parse()?;
    }
    let client = daemon::connect(environment).await?.for_user(None)?;
    let gateway = Gateway {
        node: client.node().clone().into(),
        client,
        ports_domain: options
            .ports_domain
            .map_or(format!("localhost:{}", listener.address.port()), |it| it.to_lowercase()),
        secrets: Mutex::default(),
        shares: Mutex::default(),
        signers: None.into(),
        threads: LocalPoolHandle::new(2),
    };
    on_ready(&listener.url())?;
    tokio::select! {
        never = listener.serve(router(Arc::new(gateway))) => never,
        _ = interrupts.next() => Ok(()),
    }
}

fn router(gateway: Arc<Gateway>) -> Router {
    let with_token = api::router()
        .merge(e2b::router())
        .route(sandkeep_bus_gateway::frames::PATH, get(bus::upgrade));
    let document = axum::Json(api::openapi());
    with_token
        .route_layer(middleware::from_fn_with_state(Arc::clone(&gateway), user::with_token))
        .route("/openapi.json", get(async || document))
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/files", any(proxy::signed))
        .method_not_allowed_fallback(async || {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "that route does not take this method")
        })
        .fallback(async || {
            Failure::new(
                StatusCode::NOT_FOUND,
                "there is no such route; /openapi.json lists Sandkeep's own",
            )
        })
        .layer(middleware::from_fn_with_state(Arc::clone(&gateway), divert))
        .with_state(gateway)
}

/// What is meant for a sandbox's port never reaches a route of the gateway's, whatever its path.
async fn divert(State(gateway): Shared, request: Request, next: Next) -> Result<Response, Failure> {
    let address = proxy::Address::of(&gateway, request.headers())?;
    match address {
        Some(address) => address.forward(gateway, request).await,
        None => Ok(next.run(request).await),
    }
}
