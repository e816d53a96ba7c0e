//! A sandbox's steps, with the files that each changed.

use sandkeep_client::Client;
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::review::Ignored;
use sandkeep_protocol::runtime::{Denied, Log, Sandbox, Step};
use sandkeep_protocol::turns::{ListTurns, Turn};
use sandkeep_protocol::{CallOutcome, PathSet, Undone};
use sandkeep_types::{ErrorKind, HostPath, RelPath, Result, RunId, Timestamp, Version};
use serde::Serialize;

use crate::changes::{self, Changed};

/// The newest steps are first looked for in at least so many runs.
const FEWEST_RUNS: u64 = 8;

#[derive(Default)]
pub struct StepFilter {
    /// The start of a run's id.
    pub run: Option<String>,
    pub denied_only: bool,
    pub paths: PathSet,
    /// Only so many of the newest.
    pub last: Option<usize>,
    /// Only count what git ignores.
    pub folds: bool,
    /// With `folds`, list about so many files of a step, and count the others.
    pub limit: Option<u64>,
}

pub struct Listed {
    pub step: Step,
    /// After damage to one step's checkpoints, the others can still be listed.
    pub changes: Result<Vec<Changed>>,
    pub ignored: Vec<Ignored>,
    pub unlisted: u64,
}

/// The steps that are worth showing, oldest first.
pub struct Listing<'a> {
    client: &'a Client,
    request: Log,
    filter: StepFilter,
    page: std::vec::IntoIter<Step>,
    /// With `last`, those that are left, newest first.
    newest: Option<Vec<Listed>>,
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
        let request = Log { sandbox: sandbox.id, run: filter.run.clone(), newest: None, skip: 0 };
        Self { client, request, filter, page: Default::default(), newest: None }
    }

    pub async fn next(&mut self) -> Result<Option<Listed>> {
        let Some(last) = self.filter.last else {
            while let Some(step) = self.next_step().await? {
                if let listed @ Some(_) = self.list(step).await? {
                    return Ok(listed);
                }
            }
            return Ok(None);
        };
        let mut runs =
            if self.filter.run.is_some() { u64::MAX } else { (last as u64).max(FEWEST_RUNS) };
        while self.newest.is_none() {
            (self.request.newest, self.request.skip) = (Some(runs), 0);
            let (mut steps, mut newest) = (Vec::new(), Vec::new());
            while let Some(step) = self.next_step().await? {
                steps.push(step);
            }
            let is_all = (steps.len() as u64) < runs;
            while newest.len() < last
                && let Some(step) = steps.pop()
            {
                newest.extend(self.list(step).await?);
            }
            self.newest = (is_all || newest.len() == last).then_some(newest);
            runs = runs.saturating_mul(8);
        }
        Ok(self.newest.as_mut().and_then(Vec::pop))
    }

    async fn next_step(&mut self) -> Result<Option<Step>> {
        if self.page.len() == 0 {
            self.page = self.client.call(self.request.clone()).await?.into_iter();
            self.request.skip += self.page.len() as u64;
        }
        Ok(self.page.next())
    }

    /// `None` if it is not worth showing.
    async fn list(&self, step: Step) -> Result<Option<Listed>> {
        let StepFilter { denied_only, paths, folds, limit, .. } = &self.filter;
        if *denied_only && !was_denied(&step) {
            return Ok(None);
        }
        let (mut changes, mut ignored, mut unlisted) = (Ok(Vec::new()), Vec::new(), 0);
        if let Some(trees) = step.trees {
            // A path that the user has named is shown, ignored or not.
            let rules = step.rules.filter(|_| *folds && paths.0.is_empty());
            let mut all = self
                .client
                .changes(trees, paths.clone(), false)
                .within(step.scope.clone())
                .folding(rules)
                .limited(*limit);
            (changes, ignored, unlisted) =
                (changes::list(&mut all).await, all.ignored, all.unlisted);
        }
        match changes {
            Err(error) if error.kind != ErrorKind::Damaged => Err(error),
            Ok(none)
                if none.is_empty()
                    && ignored.is_empty()
                    && !(is_eventful(&step) && paths.0.is_empty()) =>
            {
                Ok(None)
            }
            changes => Ok(Some(Listed { step, changes, ignored, unlisted })),
        }
    }
}

/// The snapshot that ends the newest step which changed anything, covered or not, and is not undone.
pub async fn newest_with_changes(client: &Client, sandbox: &Sandbox) -> Result<Option<Version>> {
    for step in client
        .steps(sandbox.id, None)
        .await?
        .into_iter()
        .rev()
        .filter(|step| step.undone != Undone::Yes)
    {
        let Some((trees, version)) = step.trees.zip(step.version) else { continue };
        if step.container.len() + step.not_covered.len() > 0
            || client.changes(trees, PathSet::ALL, false).within(step.scope).next().await?.is_some()
        {
            return Ok(Some(version));
        }
    }
    Ok(None)
}

/// A sandbox's turns, read a page at a time.
pub struct Turns<'a> {
    client: &'a Client,
    request: ListTurns,
    page: Vec<Turn>,
}

impl<'a> Turns<'a> {
    pub fn new(client: &'a Client, sandbox: &Sandbox) -> Self {
        Self {
            client,
            request: ListTurns { sandbox: sandbox.id, after: u32::MAX },
            page: Vec::new(),
        }
    }

    pub async fn get(&mut self, number: u32) -> Result<Option<&Turn>> {
        let before = number.saturating_sub(1);
        let after = before - before % ListTurns::PAGE;
        if std::mem::replace(&mut self.request.after, after) != after {
            self.page = self.client.call(self.request.clone()).await?;
        }
        Ok(self.page.get((before - after) as usize))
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
    turn: Option<u32>,
    prompt: Option<String>,
    /// Absent for a step that is no call.
    outcome: Option<CallOutcome>,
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
            outcome: step.tool.is_some().then_some(step.outcome),
            turn: step.turn,
            prompt: step.prompt,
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
