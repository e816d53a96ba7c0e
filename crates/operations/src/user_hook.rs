//! What `guard hook` does on the machine: finding its agent, and running one of the user's own hooks.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use sandkeep_agents::{Agent, MAX_PAYLOAD, OtherHook};
use sandkeep_console::exit_code;
use sandkeep_types::{Error, IoContext, Result};

/// By its name, or by the path of its file. Inside a sandbox a run could write the user's agent files,
/// so there a name is always that of a built-in one.
pub fn agent(name: &str, is_confined: bool) -> Result<Agent> {
    let source = match name.contains('/') {
        true => Some((name.into(), std::fs::read(name).cannot(|| format!("read {name}"))?)),
        false if is_confined => None,
        false => sandkeep_supervisor::find_agent(name)?.source.clone(),
    };
    source.map_or_else(
        || Agent::built_in(name),
        |(path, content): (std::path::PathBuf, _)| Agent::parse(&path, content),
    )
}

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
