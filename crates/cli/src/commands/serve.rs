use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use sandkeep_client::environment;
use sandkeep_gateway::Options;
use sandkeep_types::{IoContext, Result};
use serde::Serialize;

use crate::output::answer;

/// Serve the HTTP API, for E2B's SDKs and for the command line elsewhere
///
/// It serves this machine's sandboxes, or with SANDKEEP_NATS_URL the cluster's. Every request needs a
/// token from `sandkeep token create`. The sandboxes go on when it stops.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep serve
  sandkeep serve --listen 0.0.0.0:443 --tls-cert chain.pem --tls-key key.pem --ports-domain ports.example.net")]
pub struct Serve {
    /// The address and port. Beyond loopback it needs --tls-cert or --behind-proxy
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7700")]
    listen: SocketAddr,
    /// Serve HTTPS with the certificates in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The PEM file of that certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, since a proxy in front provides TLS
    #[arg(long, conflicts_with = "tls_cert")]
    behind_proxy: bool,
    /// Offer sandboxes' ports at names beneath this one, which must lead here [default: localhost]
    #[arg(long, value_name = "DOMAIN[:PORT]")]
    ports_domain: Option<String>,
}

#[derive(Serialize)]
struct Serving<'a> {
    url: &'a str,
}

impl Serve {
    pub fn execute(self, json: bool) -> Result<u8> {
        let Self { listen, tls_cert, tls_key, behind_proxy, ports_domain } = self;
        let options = Options {
            listen,
            tls: tls_cert.zip(tls_key).map(Into::into),
            is_behind_proxy: behind_proxy,
            ports_domain,
        };
        let announce =
            |url: &str| answer(json, &Serving { url }, format!("Serving at {url}")).map(drop);
        let runtime = tokio::runtime::Runtime::new().cannot(|| "start threads")?;
        let served = runtime.block_on(sandkeep_gateway::serve(environment()?, options, announce));
        // A timer panics once its runtime is shut down, and requests may still be under way.
        std::mem::forget(runtime);
        served.map(|()| 0)
    }
}
