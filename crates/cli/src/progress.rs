//! One line on the terminal that shows long work, and leaves no trace.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};

use sandkeep_client::Client;
use sandkeep_protocol::{Doing, Progress};

use crate::output::size;

const ERASE: &str = "\r\x1b[K";

static SHOWING: AtomicBool = AtomicBool::new(false);

pub fn shown(client: Client) -> Client {
    if stderr().is_terminal() { client.reporting(show) } else { client }
}

fn show(Progress { doing, items, bytes }: Progress) {
    let line = match doing {
        Doing::Capturing => format!("taking a snapshot: {items} files, {}", size(bytes)),
        Doing::Checking => format!("checking: {items} objects"),
        Doing::Writing => format!("writing: {items} files, {}", size(bytes)),
        Doing::Working => "working".to_owned(),
    };
    SHOWING.store(true, Ordering::SeqCst);
    let _ = stderr().write_all(format!("{ERASE}sandkeep: {line}").as_bytes());
}

pub fn clear() {
    if SHOWING.swap(false, Ordering::SeqCst) {
        let _ = stderr().write_all(ERASE.as_bytes());
    }
}
