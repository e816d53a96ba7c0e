//! Joining this terminal to that of a detached run.

use std::io::{IsTerminal, Write, stderr, stdout};
use std::time::Duration;

use clap::Args;
use rustix::process::Signal;
use sandkeep_client::Client;
use sandkeep_console::{Modes, RawMode, cancellable_stdin, terminal_size};
use sandkeep_operations::runs::{self, Output};
use sandkeep_operations::signals::{Interrupts, status_after};
use sandkeep_protocol::runs::{
    AttachRun, Attached, Reader, Resize, RunStatus, SendKeys, WhichRuns,
};
use sandkeep_types::{Error, IoContext, Result};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::runs::{meant, print};
use crate::context::Context;
use crate::output::{answer, say};

/// `Ctrl-\`, as it is sent plainly, in kitty's keyboard protocol and with xterm's `modifyOtherKeys`.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1c", b"\x1b[92;5u", b"\x1b[27;5;92~"];
/// Reads of the keyboard that may wait for a run which is not reading.
const MAX_WAITING_READS: usize = 1024;

/// Join the terminal of a detached run, with its scrollback. Ctrl-\ leaves it running again
///
/// Several terminals can be attached at once. If the run ends meanwhile, this exits with its status.
/// A run that has no terminal is only watched, and Ctrl-C leaves it too.
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep run --detach -- claude\n  sandkeep attach")]
pub struct Attach {
    /// The run's id, or the start of it [default: this sandbox's newest live, detached run]
    run: Option<String>,
}

/// This terminal, while the run's output has it. Dropping it makes it the shell's again.
struct Screen {
    /// Absent if stdin is no terminal.
    raw_mode: Option<RawMode>,
    modes: Modes,
}

impl Screen {
    fn take() -> Result<Self> {
        Ok(Self { raw_mode: RawMode::enter()?, modes: Modes::default() })
    }

    fn show(&mut self, bytes: &[u8]) -> Result<()> {
        self.modes.follow(bytes);
        stdout().write_all(bytes).and_then(|()| stdout().flush()).cannot(|| "write to the terminal")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        if stdout().is_terminal() {
            let _ = self.show(self.modes.leaving().as_bytes());
        }
    }
}

impl Attach {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let run = &meant(context, self.run.as_deref(), WhichRuns::Live).await?;
        join(context, run).await
    }
}

/// Until the user detaches or the run ends. Returns the exit status.
pub async fn join(context: &Context, run: &RunStatus) -> Result<u8> {
    let client = &context.client.on_node(&run.sandbox.node);
    let mut output = Output::of(client, run)?;
    if !run.is_live {
        let cure = format!("`sandkeep output {}` shows what it printed", run.run);
        return Err(Error::refused(format!("run {} has ended", run.run)).hint(cure));
    }
    // It may be ending, or its services restarting.
    let attached = loop {
        match client.call(AttachRun { run: run.run }).await {
            Ok(attached) => break Some(attached),
            Err(_) if !runs::named(client, &run.run.to_string()).await?.is_live => break None,
            Err(_) => {}
        }
    };
    output.position = attached.as_ref().map_or(0, |it| it.scrollback[0]);
    match attached.filter(|it| it.has_terminal) {
        None => {
            if stdout().is_terminal() {
                say(
                    "this run has no terminal, so this only shows its output; Ctrl-\\ leaves it running",
                );
            }
            match print(output, true).await? {
                0 => {}
                status if status == status_after(Signal::QUIT.as_raw()) => return Ok(0),
                status => return Ok(status),
            }
        }
        Some(attached) => {
            let has_ended = tokio::select! {
                shown = show(client, run, output, attached) => shown.map(|()| true)?,
                left = pass_keys(client, run) => left.map(|()| false)?,
            };
            if !has_ended {
                let _ = writeln!(stderr());
                say(format!("detached; `sandkeep attach {}` goes back", run.run));
                return Ok(0);
            }
        }
    }
    let ended = runs::wait(client, run).await?;
    if context.json {
        answer(true, &ended, "")?;
    }
    Ok(ended.exit_code)
}

/// Until the run's output has ended.
async fn show(
    client: &Client,
    run: &RunStatus,
    mut output: Output<'_>,
    attached: Attached,
) -> Result<()> {
    let mut resizes = signal(SignalKind::window_change()).cannot(|| "catch signals")?;
    let (mut screen, mut old) = (Screen::take()?, attached.prelude.into_bytes());
    while output.position < attached.scrollback[1]
        && let chunks @ [_, ..] = &*output.next(Reader::Once).await?.page.chunks
    {
        chunks.iter().for_each(|chunk| old.extend(chunk.bytes.iter()));
    }
    screen.show(&Modes::default().follow_and_filter(&old))?;
    drop(old);

    let reader = if screen.raw_mode.is_some() { Reader::Attached } else { Reader::Following };
    let resize = async |redraw| {
        if let Some(size) = terminal_size() {
            let _ = client.call(Resize { run: run.run, size, redraw }).await;
        }
    };
    let follow_size = async {
        resize(true).await;
        loop {
            resizes.recv().await;
            resize(false).await;
        }
    };
    let follow_output = async {
        loop {
            let read = output.next(reader).await?;
            read.page.chunks.iter().try_for_each(|chunk| screen.show(&chunk.bytes))?;
            if read.is_last {
                return Ok(());
            }
        }
    };
    tokio::select! {
        ended = follow_output => ended,
        never = follow_size => never,
    }
}

/// Until the user detaches, or this process is told to end.
async fn pass_keys(client: &Client, run: &RunStatus) -> Result<()> {
    let (mut interrupts, (typed, mut waiting)) =
        (Interrupts::catch()?, mpsc::channel(MAX_WAITING_READS));
    let read = async {
        let (mut input, mut buffer) = (cancellable_stdin(), [0; 4096]);
        while let Ok(length @ 1..) = input.read(&mut buffer).await {
            let keys = &buffer[..length];
            let is_detach = |at: &usize| DETACH_KEYS.iter().any(|key| keys[*at..].starts_with(key));
            let detach = (0..length).find(is_detach);
            let _ = typed.send(keys[..detach.unwrap_or(length)].to_vec()).await;
            if detach.is_some() {
                // What was typed just before still goes out, if the run takes it.
                drop(typed);
                return tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
        std::future::pending().await
    };
    let send = async {
        while let Some(mut keys) = waiting.recv().await {
            // After an error they may have arrived, and a key is better lost than pressed twice.
            while !keys.is_empty()
                && let Ok(taken) =
                    client.call(SendKeys { run: run.run, keys: keys.clone().into() }).await
            {
                keys.drain(..keys.len().min(taken as usize));
                if !keys.is_empty() {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            }
        }
    };
    tokio::select! {
        () = read => {}
        () = send => {}
        _ = interrupts.next() => {}
    }
    Ok(())
}
