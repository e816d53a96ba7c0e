//! A subscriber that prints each denial, and goes on where it stopped.
//!
//!     SANDKEEP_NATS_URL=$SANDKEEP_AUDITOR_URL cargo run -p sandkeep-client --example audit

use futures_util::TryStreamExt;
use sandkeep_client::protocol::event::Data;
use sandkeep_client::types::Result;
use sandkeep_client::{Client, Launch};

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(Launch::Program("sandkeep".into())).await?;
    let mut cursor = client.cursor(&"denials".parse()?).await?;
    let mut events = client.events(None, cursor.seq(), true).await?;
    while let Some(event) = events.try_next().await? {
        let what = match &event.data {
            Data::EgressDenied(denied) => &denied.0.host,
            Data::ToolDenied(denied) => &denied.0.tool,
            _ => continue,
        };
        println!("{} {} was denied {what:?}", event.seq, event.header.sandbox);
        cursor.save(event.seq)?;
    }
    Ok(())
}
