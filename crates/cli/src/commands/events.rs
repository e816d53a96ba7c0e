use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sandkeep_client::{Read, Reading};
use sandkeep_operations::audit::{self, LogVerified, PublicKey};
use sandkeep_protocol::event::{Event, TYPES};
use sandkeep_protocol::ocsf;
use sandkeep_types::{Position, Result, SandboxName, TraceId, count, printable};

use crate::context::Context;
use crate::output::{DIM, Out, answer, say, word};

const READING: [&str; 6] = ["follow", "since", "kinds", "trace", "cursor", "format"];

/// Print the event log: as JSON lines, or briefly on a terminal
///
/// With --all, -n and --node only filter, so an auditor's credentials are enough.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep events --all --follow --json
  sandkeep events --all --follow --type egress --type tool.denied --cursor siem --format ocsf
  sandkeep events --digest /mnt/audit/log.digest
  sandkeep events --verify /mnt/audit/log.digest")]
pub struct Events {
    /// Go on printing events as they come
    #[arg(long)]
    follow: bool,
    /// Print only the events after this sequence number. For a split log, give each stream's, with commas
    #[arg(long, value_name = "SEQ", default_value_t)]
    since: Position,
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
    /// Add the whole log's new events to the signed digest in this file, to be kept elsewhere
    #[arg(long, value_name = "FILE", conflicts_with_all = READING)]
    digest: Option<PathBuf>,
    /// Find the events that were changed, dropped or reordered since they went into this digest
    #[arg(long, value_name = "FILE", conflicts_with_all = READING, conflicts_with = "digest")]
    verify: Option<PathBuf>,
    /// With --verify, the key that --digest printed, if that was on another machine
    #[arg(long, value_name = "KEY", requires = "verify")]
    key: Option<PublicKey>,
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

fn verdict(found: &LogVerified) -> String {
    let mut lines: Vec<_> =
        found.tampering.iter().map(|one| format!("{} was {}", one.seq, word(&one.fault))).collect();
    lines.push(match found.tampered {
        0 => format!("No tampering. Intact: {}", count(found.intact, "event")),
        tampered => {
            format!("Tampered with: {}. Intact: {}", count(tampered, "event"), found.intact)
        }
    });
    if let Some(time) = found.restored_from.filter(|_| found.tampered > 0) {
        lines.push(format!("The log says that it was restored from a backup of {time}, which lacked all later events"));
    }
    if found.pruned > 0 {
        lines.push(format!("Pruned with their snapshots: {}", count(found.pruned, "manifest")));
    }
    if let Some(before) = found.expired_before {
        lines.push(format!(
            "Deleted by retention: {}, all from before {before}",
            count(found.expired, "event")
        ));
    }
    if let Some(time) = found.digested_at {
        lines.push(format!(
            "Newer than the digest of {time}, and not checked: {}",
            count(found.later, "event")
        ));
    }
    lines.join("\n")
}

impl Events {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        if let Some(file) = &self.digest {
            let made = audit::digest(&context.client, file).await?;
            let (events, added) = (count(made.events, "event"), made.added);
            let text =
                format!("The digest has {events}, {added} of them new. Its key is {}", made.key);
            return answer(context.json, &made, text);
        } else if let Some(file) = &self.verify {
            let found = audit::verify(&context.client, file, self.key).await?;
            return answer(context.json, &found, verdict(&found))
                .map(|_| (found.tampered > 0).into());
        }
        let mut out = Out::new();
        let sandbox = match (self.all, self.follow) {
            (true, _) => None,
            (false, true) => Some(context.find_or_create().await?),
            (false, false) => match context.find().await? {
                None => return out.finish(),
                found => found,
            },
        };
        let reading = Reading {
            sandbox: sandbox.map(|sandbox| sandbox.id),
            since: self.since.clone(),
            cursor: self.cursor.clone(),
            follow: self.follow,
        };
        let mut reader = context.client.reader(reading).await?;
        while let Some(read) = reader.next().await? {
            match read {
                Read::Event(event) if self.wants(context, &event) => {
                    self.print(context, &mut out, &event)?
                }
                Read::Event(_) => {}
                Read::Expired => say(
                    "events that this cursor has not had may have been deleted by their retention",
                ),
                Read::Pause => out.flush().and_then(|()| reader.save())?,
                Read::Rewound(position) => say(format_args!(
                    "the event log was replaced, or put back from a copy. Reading goes on after {position}; \
                     a later seq that you have had before may now be another event's"
                )),
            }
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
