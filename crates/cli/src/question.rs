//! Asking the user.

use std::io::stdin;

use sandkeep_types::{IoContext, Result};

use crate::output::say;

/// Anything but a yes is a no. Call it only when stdin is a terminal.
pub fn agrees(question: &str) -> Result<bool> {
    say(format!("{question} [y/N]"));
    let mut reply = String::new();
    stdin().read_line(&mut reply).cannot(|| "read your answer")?;
    Ok(matches!(&*reply.trim().to_lowercase(), "y" | "yes"))
}
