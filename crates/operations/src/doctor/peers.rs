//! The servers that Sandkeep talks to, reached as any command reaches them.

use sandkeep_client::Client;
use sandkeep_config::Environment;
use sandkeep_container::Engine;
use sandkeep_protocol::guard::Approvals;
use sandkeep_protocol::node::Health;
use sandkeep_protocol::policy::{Get, user_wide};
use sandkeep_types::{Result, printable};

use super::distribution::{Distribution, Package};
use super::finding::{Finding, State};
use crate::daemon;

/// NATS, and the services that are on it or in the daemon. The URL may hold a password.
pub async fn bus(environment: &Environment) -> [Finding; 2] {
    let client = daemon::connect(environment.clone()).await;
    let nats = match (&environment.nats_url, &client) {
        (None, _) => Finding::new("nats", State::Absent, "only a cluster needs it"),
        (Some(_), Ok(_)) => Finding::new("nats", State::Ok, "connected to SANDKEEP_NATS_URL"),
        (Some(_), Err(error)) => Finding::of_error("nats", State::Failed, error.clone()),
    };
    let services = match client {
        Ok(client) => Finding::needed("services", ask_each_service(&client).await),
        Err(_) if nats.state == State::Failed => {
            Finding::new("services", State::Skipped, "they are reached through NATS")
        }
        Err(error) => Finding::of_error("services", State::Failed, error),
    };
    [nats, services]
}

async fn ask_each_service(client: &Client) -> Result<String> {
    // A machine that is only a client has no services of its own.
    let is_node = client.nodes().await?.iter().any(|node| node.name == *client.node());
    let client = &if is_node || !client.is_clustered() {
        client.clone()
    } else {
        client.on_any_node().await
    };
    // Runtime asks its snapshot service in turn.
    let node = client.call(Health {}).await?;
    client.call(Get { sandbox: user_wide().id }).await?;
    client.call(Approvals {}).await?;
    Ok(format!("all four answer on the node {}, at version {}", node.name, node.version))
}

pub async fn docker(distribution: &Distribution) -> Finding {
    let address = Engine::address();
    match Engine::connect(&address).await {
        Ok(_) => Finding::new("docker", State::Ok, format!("answers at {}", printable(address))),
        Err(error) => {
            let error = distribution.needing(Package::Docker, error);
            Finding::of_error("docker", State::Absent, error.context("for containers only"))
        }
    }
}
