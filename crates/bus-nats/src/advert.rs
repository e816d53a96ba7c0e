//! The NATS services API, for `nats service list`, `info` and `stats`.

use futures_util::{StreamExt, stream};
use sandkeep_bus::{Advert, EndpointStats};
use sandkeep_types::{Result, Timestamp};
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::log::random_id;
use crate::rpc::is_inbox;

pub(crate) async fn serve(connection: &Connection, advert: Advert) -> Result<()> {
    let (client, id, started) = (connection.client.clone(), random_id()?, Timestamp::now());
    let mut subscribers = Vec::new();
    for scope in [String::new(), format!(".{}", advert.name), format!(".{}.{id}", advert.name)] {
        let subscribed = client.subscribe(format!("$SRV.*{scope}")).await;
        subscribers.push(subscribed.map_err(|cause| connection.unreachable(cause))?);
    }
    let mut requests = stream::select_all(subscribers);
    tokio::spawn(async move {
        while let Some(request) = requests.next().await {
            let verb = request.subject.split('.').nth(1).unwrap_or_default().to_lowercase();
            let mut answer = json!({
                "type": format!("io.nats.micro.v1.{verb}_response"),
                "name": advert.name,
                "id": id,
                "version": advert.version,
                "metadata": advert.metadata,
            });
            let endpoints = || (advert.endpoints)().iter().map(item).collect();
            match &*verb {
                "ping" => {}
                "info" => (answer["description"], answer["endpoints"]) = (json!(""), endpoints()),
                "stats" => (answer["started"], answer["endpoints"]) = (json!(started), endpoints()),
                _ => continue,
            }
            if let Some(inbox) = request.reply.filter(|inbox| is_inbox(inbox)) {
                let _ = client.publish(inbox, answer.to_string().into()).await;
            }
        }
    });
    Ok(())
}

fn item(endpoint: &EndpointStats) -> Value {
    let nanos = endpoint.took.as_nanos() as u64;
    json!({
        "name": endpoint.name,
        "subject": endpoint.subject,
        "queue_group": endpoint.group,
        "num_requests": endpoint.requests,
        "num_errors": endpoint.errors,
        "last_error": "",
        "processing_time": nanos,
        "average_processing_time": nanos.checked_div(endpoint.requests).unwrap_or(0),
    })
}
