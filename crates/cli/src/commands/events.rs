use clap::{Args, ValueEnum};
use futures_util::TryStreamExt;
use sandkeep_types::{Result, printable};

use crate::context::Context;
use crate::output::{DIM, Out};

/// Print the event log: as JSON lines, or briefly on a terminal
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep events --all --follow --json")]
pub struct Events {
    /// Go on printing events as they come
    #[arg(long)]
    follow: bool,
    /// Only events after this sequence number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    since: u64,
    /// Of every sandbox
    #[arg(long)]
    all: bool,
    #[arg(long, value_enum)]
    format: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
}

impl Events {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let mut out = Out::new();
        let sandbox = match (self.all, self.follow) {
            (true, _) => None,
            (false, true) => Some(context.find_or_create().await?),
            (false, false) => match context.find().await? {
                None => return out.finish(),
                found => found,
            },
        };
        let brief = out.is_terminal && !context.json && self.format.is_none();
        let mut events = context.client.events(sandbox.as_ref(), self.since, self.follow).await?;
        while let Some(event) = events.try_next().await? {
            if brief {
                let stamp = out.paint(DIM, format!("{:>5} {}", event.seq, event.header.time));
                out.line(format!(
                    "{stamp} {} {}",
                    event.header.sandbox,
                    printable(&event.header.kind)
                ))?;
            } else {
                out.json(&event)?;
            }
            if self.follow {
                out.flush()?;
            }
        }
        out.finish()
    }
}
