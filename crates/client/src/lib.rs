//! Sandkeep for programs: every request, on the embedded bus or on a cluster.
//!
//! It must not know how a service does its work, nor anything of Linux, and prints nothing.
//!
//! ```no_run
//! # async fn example() -> sandkeep_client::types::Result<()> {
//! use sandkeep_client::protocol::runtime::TakeSnapshot;
//! use sandkeep_client::{Client, Launch};
//!
//! let client = Client::connect(Launch::Program("sandkeep".into())).await?;
//! let sandbox = client.sandbox_for("/srv/app".as_ref()).await?;
//! let taken = client.call(TakeSnapshot { sandbox: sandbox.id, label: None, roots: vec![] }).await?;
//! println!("{}", taken.version);
//! # Ok(()) }
//! ```

mod cursor;
mod daemon;

mod nodes;
mod pages;
mod place;
mod placement;
mod reader;
mod trail;

pub use crate::reader::{Read, Reader, Reading, require_reached};
pub use sandkeep_protocol as protocol;
pub use sandkeep_rpc::{environment, read_config};
pub use sandkeep_types as types;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkeep_bus::BoxStream;
use sandkeep_bus_gateway::GatewayBus;
use sandkeep_config::{CALLER, Environment, GatewayAccess, TRACE};
use sandkeep_protocol::event::Event;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::{Call, Cause, Greeting, Progress, subject};
use sandkeep_rpc::{Link, connect_nats};
use sandkeep_types::{Error, ErrorKind, NodeName, Result, SandboxId, TraceId, UserName};

pub use crate::daemon::{Launch, daemon_greeting};
pub use crate::nodes::ClusterNode;
pub use crate::pages::Changes;
pub use crate::place::{home, new_workspace};
pub use crate::placement::Reserved;

const SERVICE_RESTART: Duration = Duration::from_secs(2);
/// A daemon that is leaving serves nothing new while it finishes its work. Another then starts.
const DAEMON_DRAIN: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    link: Link,
    environment: Arc<Environment>,
    /// What the embedded daemon said when this connected.
    greeting: Option<Arc<Greeting>>,
    announcements: Arc<tokio::sync::Mutex<nodes::Announcements>>,
}

impl Client {
    /// Connects to what the `SANDKEEP_*` variables name.
    pub async fn connect(launch: Launch) -> Result<Self> {
        Self::connect_to(environment()?, launch).await
    }

    pub async fn connect_to(environment: Environment, launch: Launch) -> Result<Self> {
        let (link, greeting) = if let Some(GatewayAccess { url, token }) = &environment.gateway {
            let (bus, node) = GatewayBus::connect(url, token).await?;
            (Link::new(Arc::new(bus), node), None)
        } else if let Some(link) = connect_nats(&environment, false).await? {
            (link.patient(SERVICE_RESTART), None)
        } else {
            let (link, greeting) = daemon::connect(&environment, launch).await?;
            (link.patient(DAEMON_DRAIN), Some(Arc::new(greeting)))
        };
        let trace = variable(TRACE)?.map_or_else(TraceId::random, Ok)?;
        let link = link.caused_by(Cause { trace: Some(trace), caller: variable(CALLER)? });
        Ok(Self {
            link,
            environment: Arc::new(environment),
            greeting,
            announcements: Arc::default(),
        })
    }

    pub fn greeting(&self) -> Option<&Greeting> {
        self.greeting.as_deref()
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// The user's `config.yaml`, as it is now.
    pub fn config(&self) -> Result<sandkeep_config::Config> {
        sandkeep_rpc::read_config(&self.environment)
    }

    /// For what has no method here, such as following one type of event.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The node that requests go to.
    pub fn node(&self) -> &NodeName {
        self.link.node()
    }

    #[must_use]
    pub fn on_node(&self, node: &NodeName) -> Self {
        Self { link: self.link.on(node), ..self.clone() }
    }

    /// For one request of a gateway's user, or with `None` of the operator's.
    pub fn for_user(&self, user: Option<&UserName>) -> Result<Self> {
        let cause = Cause { trace: Some(TraceId::random()?), caller: user.cloned() };
        Ok(Self { link: self.link.clone().caused_by(cause), ..self.clone() })
    }

    /// `reporter` hears how far long requests have come. It must not block.
    #[must_use]
    pub fn reporting(&self, reporter: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { link: self.link.reporting(Arc::new(reporter)), ..self.clone() }
    }

    pub async fn call<C: Call>(&self, request: C) -> Result<C::Reply> {
        match self.link.call(request).await {
            Err(error) if self.is_unserved::<C>(&error) => {
                Err(self.explain(C::SERVICE, error).await)
            }
            reply => reply,
        }
    }

    /// As [`Self::call`], for a request that is safe to repeat. It outlasts a restart of the services,
    /// and the election of a leader by NATS.
    pub async fn insist<C: Call + Clone>(
        &self,
        request: C,
        patience: Duration,
    ) -> Result<C::Reply> {
        let mut failing = None;
        loop {
            match self.call(request.clone()).await {
                Err(error)
                    if error.kind == ErrorKind::Unavailable
                        && failing.get_or_insert_with(Instant::now).elapsed() < patience =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                reply => return reply,
            }
        }
    }

    /// What a child process needs, beside this one's variables, to be a client like this one.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        self.environment
            .variables()
            .into_iter()
            .chain(self.link.variables().map(|(name, value)| (name, value.into())))
            .collect()
    }

    /// The events of one sandbox, or of all, that come after the sequence `since`.
    pub async fn events(
        &self,
        sandbox: Option<&Sandbox>,
        since: u64,
        follow: bool,
    ) -> Result<BoxStream<'static, Result<Event>>> {
        let of_one = |id: SandboxId| subject::event(id, ">");
        let filter = sandbox.map_or(subject::ALL_EVENTS.into(), |sandbox| of_one(sandbox.id));
        self.link.events(&filter, since.saturating_add(1), follow).await
    }
}

fn variable<T: std::str::FromStr<Err = Error>>(name: &str) -> Result<Option<T>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(|error: Error| error.context(name))).transpose()
}
