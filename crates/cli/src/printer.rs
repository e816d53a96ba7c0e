//! Telling the user how an operation is going.

use sandkeep_operations::Observer;
use sandkeep_operations::launch::RunRequest;
use sandkeep_supervisor::{Report, RunObserver};
use sandkeep_types::{Error, Result};

use crate::commands::summary;
use crate::output::{Out, explain, say};
use crate::progress;

/// An agent's answer goes to stdout unless that is for JSON, and all else to stderr.
pub struct Printer {
    pub json: bool,
}

impl RunObserver for Printer {
    fn note(&self, text: &str) {
        say(text);
    }

    fn starting(&self) {
        progress::clear();
    }
}

impl Observer for Printer {
    fn ended(&self, request: &RunRequest, report: &Report) {
        summary::tell(request, report);
    }

    fn failed(&self, error: &Error) {
        explain(error);
    }

    fn answered(&self, text: &str) -> Result<()> {
        let (mut out, mut text) = (Out::new(), text.to_owned());
        text.retain(|c| {
            !self.json && (!out.is_terminal || !c.is_control() || c == '\n' || c == '\t')
        });
        out.bytes(text.as_bytes()).and_then(|()| out.flush())
    }
}
