//! Asking the user.

use std::io::{IsTerminal, stderr, stdin};

use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use sandkeep_types::{IoContext, Result};

use crate::output::say;

/// Whether somebody is at a terminal, with this process in its foreground.
pub fn can_ask() -> bool {
    stderr().is_terminal() && tcgetpgrp(stdin()).is_ok_and(|group| group == getpgrp())
}

/// Anything but a yes is a no. Call it only when stdin is a terminal.
pub fn agrees(question: &str) -> Result<bool> {
    say(format!("{question} [y/N]"));
    let mut reply = String::new();
    stdin().read_line(&mut reply).cannot(|| "read your answer")?;
    Ok(matches!(&*reply.trim().to_lowercase(), "y" | "yes"))
}
