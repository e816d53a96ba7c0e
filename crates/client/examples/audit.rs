//! A subscriber that prints each denial, and goes on where it stopped.
//!
//!     SANDKEEP_NATS_URL=$SANDKEEP_AUDITOR_URL cargo run -p sandkeep-client --example audit

use sandkeep_client::protocol::event::Data;
use sandkeep_client::types::Result;
use sandkeep_client::{Client, Launch, Read, Reading};

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(Launch::Program("sandkeep".into())).await?;
    let cursor = Some("denials".parse()?);
    let mut reader = client.reader(Reading { cursor, follow: true, ..Reading::default() }).await?;
    while let Some(read) = reader.next().await? {
        match read {
            Read::Event(event) => {
                let what = match &event.data {
                    Data::EgressDenied(denied) => &denied.0.host,
                    Data::ToolDenied(denied) => &denied.0.tool,
                    _ => continue,
                };
                println!("{} {} was denied {what:?}", event.seq, event.header.sandbox);
            }
            Read::Expired => eprintln!("some events may have been deleted unread"),
            Read::Pause => reader.save()?,
            Read::Rewound(to) => eprintln!("the log was restored; going on after {to}"),
        }
    }
    Ok(())
}
