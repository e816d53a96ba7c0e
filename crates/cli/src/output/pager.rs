//! The user's pager, as git starts it.

use std::io::{self, Write};
use std::process::{Child, Command, Stdio};

use sandkeep_types::Error;
use tokio::signal::unix::{SignalKind, signal};

/// It starts with the first byte, and has ended when this is dropped.
#[derive(Default)]
pub enum Pager {
    #[default]
    Waiting,
    Running(Child),
    Absent,
}

fn start() -> Option<Child> {
    let mut pager = match ["SANDKEEP_PAGER", "PAGER"].into_iter().find_map(std::env::var_os) {
        Some(line) if line.is_empty() || line == "cat" => return None,
        // By convention it is a shell command, and it is the user's own.
        Some(line) => {
            let mut shell = Command::new("sh");
            shell.arg("-c").arg(line);
            shell
        }
        None => Command::new("less"),
    };
    // Quit if all fits one screen, pass colours on, and leave the text on the screen.
    pager.env("LESS", std::env::var_os("LESS").unwrap_or("FRX".into()));
    let pager = pager.stdin(Stdio::piped()).spawn().ok()?;
    // Ctrl-C is the pager's: if this process ended, the shell and it would share the terminal.
    let _ = signal(SignalKind::interrupt());
    Some(pager)
}

/// Waits for it, and ends this process if the shell could not start it.
fn check(pager: &mut Child) {
    if pager.wait().is_ok_and(|status| matches!(status.code(), Some(126 | 127))) {
        let cure = "set SANDKEEP_PAGER or PAGER to a program, or to `cat` for none";
        super::fail(&Error::failed("the pager did not start").hint(cure), false);
        std::process::exit(1);
    }
}

impl Write for Pager {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if matches!(self, Self::Waiting) {
            *self = start().map_or(Self::Absent, Self::Running);
        }
        match self {
            Self::Running(pager) => {
                let written = pager.stdin.as_ref().map_or(Ok(0), |mut input| input.write(bytes));
                written.inspect_err(|_| check(pager))
            }
            _ => io::stdout().write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        if let Self::Running(pager) = self {
            check(pager);
        }
    }
}
