use clap::Args;
use sandkeep_operations::runs;
use sandkeep_types::{Error, Result};

use crate::context::Context;
use crate::output::answer;

#[derive(Args)]
#[command(
    after_help = "Example:\n  sandkeep run --service -- npm run dev &\n  sandkeep publish 3000"
)]
pub struct Publish {
    /// The port that a program in the sandbox listens on
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The run's id, or the start of it [default: the newest service, or else the newest run]
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

impl Publish {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let published =
            runs::publish(context.session(), &sandbox, self.run.as_deref(), self.port).await?;
        let published = published.ok_or_else(|| {
            Error::not_found(format!(
                "no {}run is live in {}",
                if self.run.is_some() { "such " } else { "" },
                sandbox.name
            ))
            .hint(format!("start one with {}", context.suggest("run --service -- CMD")))
        })?;
        answer(context.json, &published, &published.port.url)
    }
}
