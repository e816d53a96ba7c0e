use clap::{Args, ValueEnum};
use futures_util::{FutureExt, TryStreamExt};
use sandkeep_client::Cursor;
use sandkeep_protocol::event::{Event, TYPES};
use sandkeep_protocol::ocsf;
use sandkeep_types::{Result, SandboxName, TraceId, printable};

use crate::context::Context;
use crate::output::{DIM, Out};

/// A cursor is saved at least this often, in events.
const SAVE_EVERY: u32 = 1000;

/// Print the event log: as JSON lines, or briefly on a terminal
///
/// With --all, -n and --node only filter, so an auditor's credentials are enough.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep events --all --follow --json
  sandkeep events --all --follow --type egress --type tool.denied --cursor siem --format ocsf")]
pub struct Events {
    /// Go on printing events as they come
    #[arg(long)]
    follow: bool,
    /// Print only the events after this sequence number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    since: u64,
    /// Print the events of every sandbox
    #[arg(long)]
    all: bool,
    /// Print only this type of event, such as tool.denied, or this family, such as egress
    #[arg(long = "type", value_name = "TYPE", value_parser = kind)]
    kinds: Vec<String>,
    /// Print only what one command caused, by the `trace` of its events
    #[arg(long, value_name = "ID")]
    trace: Option<TraceId>,
    /// Continue where the last `events` with this cursor stopped. After a kill, a few events may come twice
    #[arg(long, value_name = "NAME")]
    cursor: Option<SandboxName>,
    /// Print each event as a line of JSON, or as an OCSF record
    #[arg(long, value_enum)]
    format: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
    Ocsf,
}

fn is_of(kind: &str, wanted: &str) -> bool {
    kind.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn kind(text: &str) -> Result<String, String> {
    let (wanted, known) = (text.to_lowercase(), TYPES.iter().map(|(kind, ..)| *kind));
    match known.clone().any(|kind| is_of(kind, &wanted)) {
        true => Ok(wanted),
        false => Err(format!("the types are {}", known.collect::<Vec<_>>().join(", "))),
    }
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
        let mut cursor: Option<Cursor> = match &self.cursor {
            Some(name) => Some(context.client.cursor(name).await?),
            None => None,
        };
        let (mut last, mut unsaved) = (self.since.max(cursor.as_ref().map_or(0, Cursor::seq)), 0);
        let mut events = context.client.events(sandbox.as_ref(), last, self.follow).await?;
        loop {
            let ready = (unsaved < SAVE_EVERY).then(|| events.try_next().now_or_never()).flatten();
            if !matches!(ready, Some(Ok(Some(_)))) && std::mem::take(&mut unsaved) > 0 {
                out.flush()?;
                cursor.as_mut().map(|cursor| cursor.save(last)).transpose()?;
            }
            let next = match ready {
                Some(next) => next,
                None => events.try_next().await,
            };
            let Some(event) = next? else { break };
            if self.wants(context, &event) {
                self.print(context, &mut out, &event)?;
            }
            (last, unsaved) = (event.seq, unsaved + 1);
        }
        out.finish()
    }

    fn wants(&self, context: &Context, Event { header, .. }: &Event) -> bool {
        (self.kinds.is_empty() || self.kinds.iter().any(|kind| is_of(&header.kind, kind)))
            && self.trace.is_none_or(|trace| header.trace == Some(trace))
            && (!self.all
                || context.name.as_ref().is_none_or(|name| *name == header.sandbox)
                    && context.node.as_ref().is_none_or(|node| *node == header.node))
    }

    fn print(&self, context: &Context, out: &mut Out, event: &Event) -> Result<()> {
        match self.format {
            Some(Format::Ocsf) => out.json(&ocsf::of(event)),
            None if out.is_terminal && !context.json => {
                let Event { seq, header, .. } = event;
                let stamp = out.paint(DIM, format!("{seq:>5} {}", header.time));
                out.line(format!("{stamp} {} {}", header.sandbox, printable(&header.kind)))
            }
            _ => out.json(event),
        }
    }
}
