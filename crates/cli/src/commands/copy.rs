//! `sandkeep cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Args;
use sandkeep_operations::copy::{self, Own};
use sandkeep_types::{Error, Result, SandboxName, count};

use crate::context::Context;
use crate::output::{answer, size};

/// Copy files into or out of a sandbox's workspace, on any node
///
/// One side is NAME:PATH, where PATH starts at that sandbox's workspace. The other is a path on this
/// machine, or `-` for a tar archive on stdin or stdout. A directory is copied with all that it holds,
/// and DIR/. means only its contents. What you copy in counts as your own edit, so `undo` leaves it.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep cp data.csv api:input/
  sandkeep cp api:dist .
  git archive HEAD | sandkeep cp - api:

Commits move by git itself:
  git pull --upload-pack='sandkeep -n api run -- git upload-pack' . main")]
pub struct Cp {
    /// What to copy
    from: OsString,
    /// The directory to copy it into, or else its new name
    to: OsString,
}

/// `None` for a path on this machine. One that has a colon in it can be given as `./PATH`.
fn in_a_sandbox(argument: &OsStr) -> Option<(SandboxName, &Path)> {
    let (name, path) =
        argument.as_bytes().split_at(argument.as_bytes().iter().position(|byte| *byte == b':')?);
    Some((str::from_utf8(name).ok()?.parse().ok()?, OsStr::from_bytes(&path[1..]).as_ref()))
}

fn own(argument: &OsStr) -> Own {
    if argument == "-" { Own::Archive } else { Own::Path(argument.into()) }
}

impl Cp {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let copied = match (in_a_sandbox(&self.from), in_a_sandbox(&self.to)) {
            (None, Some((name, to))) => {
                let sandbox = context.named(name).await?;
                copy::upload(context.session(), own(&self.from), &sandbox, to).await?
            }
            (Some((name, from)), None) => {
                let sandbox = context.named(name).await?;
                copy::download(context.session(), &sandbox, from, own(&self.to)).await?
            }
            _ => return Err(Error::usage("exactly one side must be in a sandbox").hint(
                "write that side as NAME:PATH, and a path of this machine with a colon as ./PATH",
            )),
        };
        copied.tell_of_skipped(context.session().observer);
        match self.to == "-" {
            true => Ok(0),
            false => answer(
                context.json,
                &copied,
                format!("Copied {}, {}", count(copied.files, "file"), size(copied.bytes)),
            ),
        }
    }
}
