//! At the end of a run at a terminal: showing what it wrote to protected paths, and offering that.

use std::io::{Write, stderr, stdin};

use rustix::termios::{QueueSelector, tcflush};
use sandkeep_operations::changes::FileDiff;
use sandkeep_operations::restore::{Confirmed, Restoration, RestorationKind};
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{IoContext, RelPath, Result, some_of};

use super::diff::lines;
use crate::context::Context;
use crate::output::say;
use crate::question::{agrees, can_ask};

/// More than this is not read at a prompt, so it is left to `accept --dry-run`.
const MAX_LINES: usize = 200;
const MAX_FILE: u64 = 64 << 10;

pub async fn offer(context: &Context, sandbox: &Sandbox, paths: &[RelPath]) -> Result<()> {
    if paths.is_empty() || !can_ask() {
        return Ok(());
    }
    let client = &context.client;
    let accept =
        Restoration::new(sandbox.id, RestorationKind::Accept { paths: paths.into(), run: None });
    let planned = accept.preview(client).await?;
    let (mut changes, mut shown) = (client.changes(planned.trees, PathSet::ALL, true), Vec::new());
    while let Some(change) = changes.next().await? {
        let patch = FileDiff::read(client, &change, MAX_FILE).await?.patch();
        let Some(patch) = patch.filter(|patch| !is_binary(patch)) else { return Ok(()) };
        shown.extend(lines(&patch).map(|(_, line)| line));
        if shown.len() > MAX_LINES {
            return Ok(());
        }
    }
    if shown.is_empty() {
        return Ok(());
    }
    writeln!(stderr(), "{}", shown.join("\n")).cannot(|| "show what was set aside")?;
    // What was typed for the command, or what it had the terminal type, is no answer.
    let _ = tcflush(stdin(), QueueSelector::IFlush);
    if !agrees("Your own tools will run this, outside the sandbox. Accept it?")? {
        return Ok(());
    }
    say(match accept.confirm(client, planned.trees).await? {
        Confirmed::Done(_) => format!("accepted {}", some_of(paths)),
        // Another run has ended meanwhile, with its own version of these paths.
        Confirmed::Changed(_) => {
            format!("it has changed since; {} shows it", context.suggest("accept --dry-run PATH"))
        }
    });
    Ok(())
}

fn is_binary(patch: &[u8]) -> bool {
    patch.split(|byte| *byte == b'\n').any(|line| line == b"GIT binary patch")
}
