//! Named points at which a test makes a debug build die or fail. A release build has none.
//!
//! [`VARIABLE`] names a file. While that exists, each point that is passed adds its name as a line.
//! The first line says what happens at which: `7 kill`, `7 stop`, `7 io`, or `7 full`, which fails
//! every later point too. A point's name in place of the number means only the points of that name.
//! This crate must not know any other part of Sandkeep.

use std::cmp::Ordering;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};

use rustix::io::Errno;
use rustix::process::{Signal, getpid, kill_process};

pub const VARIABLE: &str = "SANDKEEP_FAULTS";

/// Call it just before a step that changes what is stored, and treat its error as that step's.
#[inline(always)]
pub fn point(name: impl Display) -> rustix::io::Result<()> {
    if cfg!(debug_assertions) { obey(&name) } else { Ok(()) }
}

fn obey(name: &dyn Display) -> rustix::io::Result<()> {
    let Some(Ok(lines)) = std::env::var_os(VARIABLE).map(|path| pass(path.as_ref(), name)) else {
        return Ok(());
    };
    let Some((at, action)) = lines.lines().next().and_then(|line| line.rsplit_once(' ')) else {
        return Ok(());
    };
    let order = match at.parse() {
        Ok(number) => lines.lines().count().cmp(&number),
        Err(_) if at == name.to_string() => Ordering::Equal,
        Err(_) => Ordering::Less,
    };
    match (action, order) {
        ("full", order) if order.is_ge() => Err(Errno::NOSPC),
        ("io", order) if order.is_eq() => Err(Errno::IO),
        ("kill" | "stop", order) if order.is_ge() => {
            kill_process(getpid(), if action == "kill" { Signal::KILL } else { Signal::STOP })?;
            // The signal may take a moment, and nothing past this point may happen meanwhile.
            loop {
                std::thread::park();
            }
        }
        _ => Ok(()),
    }
}

/// Returns the lines from before this one.
fn pass(path: &std::path::Path, name: &dyn Display) -> io::Result<String> {
    let (mut file, mut lines) =
        (File::options().read(true).append(true).open(path)?, String::new());
    file.lock()?;
    file.read_to_string(&mut lines)?;
    file.write_all(format!("{name}\n").as_bytes())?;
    Ok(lines)
}
