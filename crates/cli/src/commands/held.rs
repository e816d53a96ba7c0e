//! At the end of a run at a terminal: showing what it wrote to protected paths, and offering that.

use std::io::{Write, stderr, stdin};

use rustix::termios::{QueueSelector, tcflush};
use sandkeep_client::protocol::PathSet;
use sandkeep_client::protocol::runtime::{Accept, Sandbox};
use sandkeep_types::{IoContext, RelPath, Result, some_of};

use super::diff::{lines, patch_of};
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
    let accept = |dry_run| Accept {
        sandbox: sandbox.id,
        paths: paths.into(),
        run: None,
        force: false,
        dry_run,
    };
    let planned = client.call(accept(true)).await?;
    let (mut changes, mut shown) = (client.changes(planned.trees, PathSet::ALL, true), Vec::new());
    while let Some(change) = changes.next().await? {
        let patch = patch_of(client, &change, MAX_FILE).await?;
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
    // Another run may have ended meanwhile, with its own version of these paths.
    let again = client.call(accept(true)).await?;
    if !super::changes::are_the_same(client, planned.trees, again.trees).await? {
        say(format!("it has changed since; {} shows it", context.suggest("accept --dry-run PATH")));
        return Ok(());
    }
    client.call(accept(false)).await?;
    say(format!("accepted {}", some_of(paths)));
    Ok(())
}

fn is_binary(patch: &[u8]) -> bool {
    patch.split(|byte| *byte == b'\n').any(|line| line == b"GIT binary patch")
}
