//! The proxy that is a sandbox's only way out: tunnels, HTTP, TLS, DNS and credentials.
//!
//! Every verdict is the policy's. This crate must not know the bus, or where a policy comes from
//! and a [`Decision`] goes.
//!
//! The sandbox's network has only loopback. Programs that honour `HTTPS_PROXY` find the proxy
//! there. The others ask the DNS stub, which answers an allowed name with a loopback address where
//! a listener stands in for that host. Both kinds of socket are held by the supervisor.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use sandkeep_egress::{ProxySetup, Site};
//! use sandkeep_hostview::Spec;
//! use sandkeep_policy::Policy;
//!
//! # fn example(spec: Spec, policy: Arc<Policy>, next: Arc<Policy>) -> sandkeep_types::Result<()> {
//! let launcher = sandkeep_confine::Launcher::fork()?;
//! // Threads may start now. The proxy needs a runtime that goes on while this thread blocks.
//! let runtime = tokio::runtime::Runtime::new().unwrap();
//!
//! let egress = ProxySetup::new(policy, &spec.env, &["db.test=10.0.0.7".parse()?], Site::Native)?;
//! let mut view = sandkeep_hostview::build(&spec)?;
//! view.fit(egress.plan_additions()?)?;
//! let prepared = launcher.prepare(view.plan.clone())?;
//!
//! // While this queue is full, nothing new is let out.
//! let (sink, mut decisions) = tokio::sync::mpsc::channel(1024);
//! let feed = prepared.feed(&Site::Native.feed());
//! let proxy = egress.start(prepared.network(), feed, sink, runtime.handle())?;
//! let reporter = runtime.spawn(async move {
//!     while let Some(decision) = decisions.recv().await {
//!         println!("{decision:?}");
//!     }
//! });
//! println!("http://{}", proxy.publish("8080:3000".parse()?)?);
//! let live = proxy.clone();
//! runtime.spawn(async move { live.set_policy(next).await });
//!
//! let outcome = prepared.run()?;
//! // This closes the queue, so the reporter ends once it has had every decision.
//! runtime.block_on(proxy.stop());
//! runtime.block_on(reporter).unwrap();
//! # Ok(()) }
//! ```

mod asking;
mod authority;
mod body;
mod decision;
mod dial;
mod dns;
mod egress;
mod entrance;
mod forward;
mod gate;
mod headers;
mod inspect;
mod options;
mod peer;
mod proxy;
mod refusal;
mod refused;
mod renewing;
mod roots;
mod secrets;
mod session;
mod site;
mod stand_ins;
mod trust;
mod tunnel;
mod upstream;
mod wanted_port;
mod websocket;

pub use asking::{Asker, WaitingConnection};
pub use decision::Decision;
pub use egress::ProxySetup;
pub use options::{Pin, Publish};
pub use proxy::Proxy;
pub use site::Site;
