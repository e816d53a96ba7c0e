//! Commands on runs that somebody else has started.

use std::io::stderr;

use clap::Args;
use futures_util::future::try_join_all;
use sandkeep_console::{Chunk, Modes, Stream};
use sandkeep_operations::runs;
use sandkeep_operations::signals::{Interrupts, status_after};
use sandkeep_protocol::runs::{Reader, RunStatus, WhichRuns};
use sandkeep_types::{Error, Result, RunId, some_of};
use serde::Serialize;

use crate::context::Context;
use crate::output::{Out, age, answer, quoted, say};

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep ps --all --json")]
pub struct Ps {
    /// List the runs of every sandbox. That is the default in a directory that has no sandbox
    #[arg(long)]
    all: bool,
}

/// Print what a detached run has printed: its stdout to stdout, and its stderr to stderr
///
/// A run that has a terminal prints everything to that, which counts as stdout. The newest 14 MiB or
/// so are kept.
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep run --detach -- make\n  sandkeep output --follow")]
pub struct Output {
    /// The run's id, or the start of it [default: this sandbox's newest detached run]
    run: Option<String>,
    /// Keep printing until the run has ended
    #[arg(long)]
    follow: bool,
}

#[derive(Args)]
#[command(after_help = "Example:\n  id=$(sandkeep run --detach -- make)\n  sandkeep wait $id")]
pub struct Wait {
    /// The run's id, or the start of it
    run: String,
}

/// End runs: SIGTERM, and SIGKILL five seconds later
///
/// Each gets its closing checkpoint, and can be undone like any other.
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep stop 3f9c")]
pub struct Stop {
    /// Each run's id, or the start of it
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<String>,
}

/// `output --json`. With `--follow` there is one for each part that arrives.
#[derive(Serialize)]
struct Printed {
    run: RunId,
    stdout: String,
    stderr: String,
    /// Some output before this is no longer kept.
    truncated: bool,
}

impl Ps {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = if self.all || context.is_off_the_nodes().await {
            None
        } else {
            context.find().await?
        };
        let (live, mut out) = (runs::list(&context.client, sandbox.as_ref()).await?, Out::new());
        if sandbox.is_none()
            && let down @ [_, ..] = &*runs::nodes_down(&context.client).await?
        {
            say(format!("the runs of nodes that are down are not listed: {}", some_of(down)));
        }
        if context.json {
            out.json(&live)?;
        } else if live.is_empty() {
            say(sandbox.map_or("no run is live".into(), |it| {
                format!("no run is live in {}; `--all` looks in every sandbox", it.name)
            }));
        } else {
            let mut rows = vec![
                ["RUN", "SANDBOX", "STARTED", "DETACHED", "PORTS", "COMMAND"].map(String::from),
            ];
            for one in &live {
                let ports = one.ports.iter().map(|it| format!("{}:{}", it.host_port, it.port));
                rows.push([
                    one.run.to_string(),
                    one.sandbox.to_string(),
                    age(one.started_at),
                    if one.detached { "yes" } else { "no" }.into(),
                    Vec::from_iter(ports).join(","),
                    format!("{:.60}", Vec::from_iter(one.command.iter().map(quoted)).join(" ")),
                ]);
            }
            out.table(&rows)?;
        }
        out.finish()
    }
}

/// The run that was named, or else the newest detached one among `which` of this sandbox.
pub async fn meant(
    context: &mut Context,
    run: Option<&str>,
    which: WhichRuns,
) -> Result<RunStatus> {
    if let Some(start) = run {
        return runs::named(&context.client, start).await;
    }
    let (sandbox, live) =
        (context.existing().await?, if matches!(which, WhichRuns::Live) { "live, " } else { "" });
    let found = runs::find(&context.client, Some(&sandbox), which).await?;
    found.into_iter().rfind(|status| status.detached).ok_or_else(|| {
        Error::not_found(format!("{} has no {live}detached run", sandbox.name)).hint(format!(
            "{} starts one, and `sandkeep ps --all` lists those of every sandbox",
            context.suggest("run --detach -- CMD")
        ))
    })
}

impl Output {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let run = meant(context, self.run.as_deref(), WhichRuns::NewestDetached).await?;
        let output = runs::Output::of(&context.client, &run)?;
        match context.json {
            true => print_json(output, run.run, self.follow).await,
            false => print(output, self.follow).await,
        }
    }
}

fn reader(follow: bool) -> Reader {
    if follow { Reader::Following } else { Reader::Once }
}

/// An interrupt ends it with the status that a shell would report.
pub async fn print(mut output: runs::Output<'_>, follow: bool) -> Result<u8> {
    let (mut modes, mut outs) = (Modes::default(), [Out::new(), Out::to(stderr())]);
    let screen = outs.iter().position(|out| out.is_terminal);
    // A pipe that nobody reads must not keep a signal from ending this process.
    let interrupts = (outs[0].is_terminal).then(Interrupts::catch).transpose()?;
    let copy = async {
        loop {
            let read = output.next(reader(follow)).await?;
            if read.page.follows_gap {
                say("the output before this is no longer kept");
            }
            for Chunk { stream, bytes } in &read.page.chunks {
                let out = &mut outs[usize::from(*stream == Stream::Stderr)];
                match out.is_terminal {
                    true => out.bytes(&modes.follow_and_filter(bytes))?,
                    false => out.bytes(bytes)?,
                }
                out.flush()?;
            }
            if read.is_last {
                return Ok(0);
            }
        }
    };
    let status = match interrupts {
        None => copy.await,
        Some(mut interrupts) => tokio::select! {
            status = copy => status,
            signal = interrupts.next() => Ok(status_after(signal.as_raw())),
        },
    };
    if let Some(out) = screen.map(|at| &mut outs[at]) {
        out.bytes(modes.leaving().as_bytes()).and_then(|()| out.flush())?;
    }
    status
}

async fn print_json(mut output: runs::Output<'_>, run: RunId, follow: bool) -> Result<u8> {
    let (mut out, mut chunks, mut truncated) = (Out::new(), Vec::new(), false);
    loop {
        let read = output.next(reader(follow)).await?;
        let is_over = read.is_last;
        if read.page.follows_gap {
            chunks.clear();
            truncated = true;
        }
        chunks.extend(read.page.chunks);
        if if follow { !chunks.is_empty() } else { is_over } {
            let [stdout, stderr] = [Stream::Stdout, Stream::Stderr].map(|stream| {
                let own = chunks.iter().filter(|chunk| chunk.stream == stream);
                String::from_utf8_lossy(&Vec::from_iter(
                    own.flat_map(|chunk| chunk.bytes.iter().copied()),
                ))
                .into_owned()
            });
            out.json(&Printed { run, stdout, stderr, truncated: std::mem::take(&mut truncated) })?;
            out.flush()?;
            chunks.clear();
        }
        if is_over {
            return out.finish();
        }
    }
}

impl Wait {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let ended =
            runs::wait(&context.client, &runs::named(&context.client, &self.run).await?).await?;
        if context.json {
            answer(true, &ended, "")?;
        }
        Ok(ended.exit_code)
    }
}

impl Stop {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let client = &context.client;
        let named = try_join_all(self.runs.iter().map(|start| runs::named(client, start))).await?;
        let ended = try_join_all(named.iter().map(|run| runs::stop(client, run))).await?;
        let line = |(status, ended): (&RunStatus, &runs::EndedRun)| match status.is_live {
            true => format!("Stopped {}, with status {}", ended.run, ended.exit_code),
            false => format!("{} had ended already, with status {}", ended.run, ended.exit_code),
        };
        answer(context.json, &ended, Vec::from_iter(named.iter().zip(&ended).map(line)).join("\n"))
    }
}
