//! A sandbox's steps, with the files that each changed.

use sandkeep_client::Client;
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::runtime::{Denied, Log, Sandbox, Step};
use sandkeep_protocol::{PathSet, Undone};
use sandkeep_types::{ErrorKind, HostPath, RelPath, Result, RunId, Timestamp, Version};
use serde::Serialize;

use crate::changes::{self, Changed};

#[derive(Default)]
pub struct StepFilter {
    /// The start of a run's id.
    pub run: Option<String>,
    pub denied_only: bool,
    pub paths: PathSet,
}

pub struct Listed {
    pub step: Step,
    /// After damage to one step's checkpoints, the others can still be listed.
    pub changes: Result<Vec<Changed>>,
}

/// The steps that are worth showing, oldest first.
pub struct Listing<'a> {
    client: &'a Client,
    request: Log,
    filter: StepFilter,
    page: std::vec::IntoIter<Step>,
}

fn was_denied(step: &Step) -> bool {
    step.denied.len() + step.denied_tools.len() > 0
}

/// Whether a step is worth showing even if it changed no file. The others are gaps between calls.
pub fn is_eventful(step: &Step) -> bool {
    step.claimed
        || was_denied(step)
        || step.set_aside.len() + step.container.len() + step.not_covered.len() > 0
}

impl<'a> Listing<'a> {
    pub fn new(client: &'a Client, sandbox: &Sandbox, filter: StepFilter) -> Self {
        let request = Log { sandbox: sandbox.id, run: filter.run.clone(), skip: 0 };
        Self { client, request, filter, page: Default::default() }
    }

    pub async fn next(&mut self) -> Result<Option<Listed>> {
        loop {
            if self.page.len() == 0 {
                self.page = self.client.call(self.request.clone()).await?.into_iter();
                self.request.skip += self.page.len() as u64;
            }
            let Some(step) = self.page.next() else { return Ok(None) };
            if self.filter.denied_only && !was_denied(&step) {
                continue;
            }
            let paths = self.filter.paths.clone();
            let changes = match step.trees {
                Some(trees) => {
                    changes::list(
                        self.client.changes(trees, paths, false).within(step.scope.clone()),
                    )
                    .await
                }
                None => Ok(Vec::new()),
            };
            match changes {
                Err(error) if error.kind != ErrorKind::Damaged => return Err(error),
                Ok(none)
                    if none.is_empty()
                        && !(is_eventful(&step) && self.filter.paths.0.is_empty()) => {}
                changes => return Ok(Some(Listed { step, changes })),
            }
        }
    }
}

/// An item of `log`.
#[derive(Serialize)]
pub struct StepItem {
    run: RunId,
    version: Option<Version>,
    from: Version,
    command: Vec<String>,
    tool: Option<String>,
    argument: Option<String>,
    started_at: Timestamp,
    exit_code: Option<u8>,
    files: Vec<RelPath>,
    container: Vec<HostPath>,
    set_aside: Vec<RelPath>,
    not_covered: Vec<RelPath>,
    denied: Vec<Denied>,
    denied_tools: Vec<ToolUse>,
    claimed: bool,
    writer_unknown: bool,
    undone: Undone,
    expired: bool,
}

impl Listed {
    pub fn into_item(self) -> Result<StepItem> {
        let step = self.step;
        Ok(StepItem {
            files: self.changes?.into_iter().map(|one| one.path).collect(),
            expired: step.trees.is_none(),
            run: step.run,
            version: step.version,
            from: step.from,
            command: step.command,
            tool: step.tool,
            argument: step.argument,
            started_at: step.started_at,
            exit_code: step.exit_code,
            container: step.container,
            set_aside: step.set_aside,
            not_covered: step.not_covered,
            denied: step.denied,
            denied_tools: step.denied_tools,
            claimed: step.claimed,
            writer_unknown: step.writer_unknown,
            undone: step.undone,
        })
    }
}
