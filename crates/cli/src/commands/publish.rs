use clap::Args;
use sandkeep_client::protocol::runs::WhichRuns;
use sandkeep_client::protocol::runtime::PublishPort;
use sandkeep_operations::runs::{self, Port};
use sandkeep_types::{Error, Result, RunId};
use serde::Serialize;

use crate::context::Context;
use crate::output::{answer, say};

#[derive(Args)]
#[command(
    after_help = "Example:\n  sandkeep run --service -- npm run dev &\n  sandkeep publish 3000"
)]
pub struct Publish {
    /// The port inside
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Of this run, by the start of its id [default: the newest service, or else the newest run]
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

#[derive(Serialize)]
struct Published {
    run: RunId,
    #[serde(flatten)]
    port: Port,
}

impl Publish {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let live = runs::find(&context.client, Some(&sandbox), WhichRuns::Live).await?.into_iter();
        let live = live.filter(|one| self.run.as_ref().is_none_or(|id| one.run.starts_with(id)));
        let run = live.max_by_key(|one| one.service).map(|one| one.run).ok_or_else(|| {
            Error::not_found(format!("no such run is live in {}", sandbox.name))
                .hint(format!("start one with {}", context.suggest("run --service -- CMD")))
        })?;
        let address = context.client.call(PublishPort { run, port: self.port }).await?;
        if context.client.is_remote() {
            say(format!("that address is on the node {}", sandbox.node));
        }
        let published = Published { run, port: Port::new(self.port, address) };
        answer(context.json, &published, &published.port.url)
    }
}
