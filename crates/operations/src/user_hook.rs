//! Running one of the user's own hooks for `guard hook`, which then reads its reply.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use sandkeep_agents::{MAX_PAYLOAD, OtherHook};
use sandkeep_console::exit_code;
use sandkeep_types::{Error, IoContext, Result};

fn read_all(from: Option<impl Read>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = from.map(|from| from.take(MAX_PAYLOAD as u64).read_to_end(&mut bytes));
    bytes
}

pub fn run(argv: &[OsString], payload: &[u8]) -> Result<OtherHook> {
    let (program, arguments) =
        argv.split_first().ok_or_else(|| Error::usage("no hook was named"))?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut hook = command.spawn().cannot(|| format!("start {}", program.display()))?;
    let (input, output, errors) = (hook.stdin.take(), hook.stdout.take(), hook.stderr.take());
    let (stdout, stderr) = std::thread::scope(|threads| {
        // A hook need not read its payload.
        std::thread::Builder::new()
            .spawn_scoped(threads, || input.map(|mut to| to.write_all(payload)))?;
        let stderr = std::thread::Builder::new().spawn_scoped(threads, || read_all(errors))?;
        std::io::Result::Ok((read_all(output), stderr.join().unwrap_or_default()))
    })
    .cannot(|| "start a thread")?;
    Ok(OtherHook { status: exit_code(hook.wait().cannot(|| "wait for a hook")?), stdout, stderr })
}
