//! `sandkeep` with no command.

use sandkeep_operations::block_on;
use sandkeep_types::Result;

use super::Request;
use super::status::Status;
use crate::Global;
use crate::context::Context;
use crate::output::answer;

const HOW_TO_START: &str = "\
This directory has no sandbox yet. In a project:

  sandkeep init             allow the registries that its lock files need
  sandkeep run -- claude    or any command: confined, with checkpoints
  sandkeep diff             see what it changed
  sandkeep undo             take that back, and keep your own edits

`sandkeep doctor` checks this machine, and `sandkeep --help` lists the rest.";

/// Unlike `status`, it makes no sandbox. Where there is none, its JSON is `null`.
pub fn welcome(global: Global) -> Result<u8> {
    block_on(async {
        let mut context = Context::connect(global).await?;
        match context.find().await? {
            Some(_) => Request::Status(Status::default()).execute(&mut context).await,
            None => answer(context.json, &(), HOW_TO_START),
        }
    })
}
