//! What a sandbox's commands did, and taking that back.

use axum::Json;
use sandkeep_client::Client;
use sandkeep_operations::changes::{self, Changed, Fate, FileDiff};
use sandkeep_operations::restore::{Restoration, RestorationKind};
use sandkeep_operations::steps::{Listed, Listing, StepFilter};
use sandkeep_protocol::runtime::{Between, Restored, Sandbox, Steps};
use sandkeep_protocol::{CallOutcome, PathSet, Undone};
use sandkeep_types::{Error, RelPath, Result, Version};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::failure::{Body, Id, Outcome, Query};
use crate::user::User;

const MAX_STEPS: u16 = 1000;
const MAX_FILES: usize = 10_000;
const MAX_FILE_BYTES: u64 = 2 << 20;
const MAX_PATCH_BYTES: usize = 8 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WhichSteps {
    /// Only so many of the newest. At most 1,000 are listed in any case.
    last: Option<u16>,
}

/// With neither, it is the newest step that has changes which are not undone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Span {
    /// The `version` of one step.
    #[schemars(range(max = u32::MAX))]
    step: Option<u32>,
    /// The `before` of a step, for that one and all later ones. `step` goes first if both are given.
    #[schemars(range(max = u32::MAX))]
    since: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// As for `diff`.
    #[schemars(range(max = u32::MAX))]
    #[serde(default, deserialize_with = "whole_number")]
    step: Option<u32>,
    /// As for `diff`.
    #[schemars(range(max = u32::MAX))]
    #[serde(default, deserialize_with = "whole_number")]
    since: Option<u32>,
    /// Only say what would change.
    dry_run: Option<bool>,
    /// Go ahead although a later change is in the way.
    force: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Redo {
    dry_run: Option<bool>,
    force: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Step {
    /// The snapshot from before it.
    before: u64,
    /// The one after it. Null while it is open.
    version: Option<u64>,
    /// `command`, `terminal`, `write`, `mkdir`, `move` or `remove`. Null for a whole run, and for what was written between steps.
    tool: Option<String>,
    /// The command, or the paths.
    argument: String,
    started_at: String,
    failed: bool,
    undone: bool,
    /// The first hundred or so.
    files: Vec<FileChange>,
    /// How many more it changed.
    unlisted: u64,
    /// Why each connection or call was denied.
    denied: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct FileChange {
    /// Relative to the workspace.
    path: String,
    status: Status,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Status {
    Added,
    Modified,
    Deleted,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Diff {
    files: Vec<FileChange>,
    /// What changed in git directories, such as refs, hooks and settings, but for objects. `patch` has none of it.
    git_files: Vec<FileChange>,
    /// As `git apply` takes it.
    patch: String,
    /// The files that `patch` lacks: it has none over 2 MiB, no text that is not UTF-8, and 8 MiB in all.
    omitted: Vec<String>,
    /// There are more than 10,000 files, and only those are listed.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Reverted {
    /// What happened to each. At most 10,000 are listed.
    files: Vec<FileChange>,
    /// The snapshot from before this. Null if nothing was done.
    safety: Option<u64>,
}

/// To JSON Schema, `3.0` is an integer too.
fn whole_number<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    let whole = |number: f64| {
        Some(number as u32)
            .filter(|whole| f64::from(*whole) == number)
            .ok_or_else(|| de::Error::custom("it is not a snapshot's number"))
    };
    Option::deserialize(from)?.map(whole).transpose()
}

fn text(path: &RelPath) -> String {
    String::from_utf8_lossy(path.as_bytes()).into()
}

impl From<Changed> for FileChange {
    fn from(Changed { path, status }: Changed) -> Self {
        let status = match status {
            Fate::Added => Status::Added,
            Fate::Modified => Status::Modified,
            Fate::Deleted => Status::Deleted,
        };
        Self { path: text(&path), status }
    }
}

impl TryFrom<Listed> for Step {
    type Error = Error;

    fn try_from(Listed { step, changes, unlisted, ignored }: Listed) -> Result<Self> {
        let failed = match step.tool.as_deref() {
            None => step.exit_code.is_some_and(|code| code != 0),
            // A command that never said how it ended was killed with its sandbox's run.
            Some("command" | "terminal") => {
                step.outcome != CallOutcome::Done && step.version.is_some()
            }
            Some(_) => step.outcome == CallOutcome::Failed,
        };
        let connections = step.denied.into_iter().filter_map(|one| one.egress.denial);
        let denials = connections.chain(step.denied_tools.into_iter().filter_map(|one| one.denial));
        Ok(Self {
            before: step.from.0,
            version: step.version.map(|version| version.0),
            tool: step.tool,
            argument: step.argument.unwrap_or(step.command.join(" ")),
            started_at: step.started_at.to_string(),
            failed,
            undone: step.undone == Undone::Yes,
            files: changes?.into_iter().map(Into::into).collect(),
            unlisted: unlisted + ignored.iter().map(|one| one.count()).sum::<u64>(),
            denied: denials.map(|denial| format!("{}; {}", denial.reason, denial.hint)).collect(),
        })
    }
}

async fn newest(client: &Client, sandbox: &Sandbox, count: u16) -> Result<Vec<Listed>> {
    let filter = StepFilter {
        last: Some(count.min(MAX_STEPS).into()),
        folds: true,
        limit: Some(100),
        ..StepFilter::default()
    };
    let (mut listing, mut all) = (Listing::new(client, sandbox, filter), Vec::new());
    while let Some(listed) = listing.next().await? {
        all.push(listed);
    }
    Ok(all)
}

pub async fn log(
    user: User,
    Id(id): Id,
    Query(which): Query<WhichSteps>,
) -> Outcome<Json<Vec<Step>>> {
    let ((sandbox, client), _turn) = (user.sandbox(&id).await?, user.turn().await);
    let steps = newest(&client, &sandbox, which.last.unwrap_or(MAX_STEPS)).await?;
    Ok(Json(steps.into_iter().map(Step::try_from).collect::<Result<_>>()?))
}

impl Span {
    /// `None` if it names none, and no step has changes left.
    async fn steps(&self, client: &Client, sandbox: &Sandbox) -> Result<Option<Steps>> {
        let name = |number: u32| Version(number.into()).to_string();
        if let named @ Some(_) =
            self.step.map(name).map(Steps::EndingAt).or(self.since.map(name).map(Steps::Since))
        {
            return Ok(named);
        }
        let found = sandkeep_operations::steps::newest_with_changes(client, sandbox).await?;
        Ok(found.map(|version| Steps::EndingAt(version.to_string())))
    }
}

pub async fn diff(user: User, Id(id): Id, Query(span): Query<Span>) -> Outcome<Json<Diff>> {
    let ((sandbox, client), _turn, mut all) =
        (user.sandbox(&id).await?, user.turn().await, Diff::default());
    let between = match span.steps(&client, &sandbox).await? {
        Some(Steps::EndingAt(version)) => Between::StepEndingAt(version),
        Some(Steps::Since(version)) => Between::SnapshotAndNow(version),
        _ => return Ok(Json(all)),
    };
    let mut changes = changes::Diff::new(&client, &sandbox, between, PathSet::ALL).await?;
    while let Some(change) = changes.next().await? {
        all.truncated = all.files.len() == MAX_FILES;
        if all.truncated {
            break;
        }
        let room = MAX_PATCH_BYTES - all.patch.len();
        let patch =
            FileDiff::read(&client, &change, MAX_FILE_BYTES.min(room as u64)).await?.patch();
        match patch
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .filter(|patch| patch.len() <= room)
        {
            Some(patch) => all.patch += &patch,
            None => all.omitted.push(text(&change.path)),
        }
        all.files.push(Changed::from(&change).into());
    }
    all.git_files = changes.git_files.into_iter().map(Into::into).collect();
    Ok(Json(all))
}

async fn report(client: &Client, restored: Restored) -> Outcome<Json<Reverted>> {
    let (mut changes, mut files) =
        (client.changes(restored.trees, PathSet::ALL, false), Vec::new());
    while files.len() < MAX_FILES
        && let Some(change) = changes.next().await?
    {
        files.push(Changed::from(&change).into());
    }
    Ok(Json(Reverted { files, safety: restored.safety.map(|version| version.0) }))
}

pub async fn undo(
    user: User,
    Id(id): Id,
    Body(Undo { step, since, dry_run, force }): Body<Undo>,
) -> Outcome<Json<Reverted>> {
    let ((sandbox, client), _turn) = (user.sandbox(&id).await?, user.turn().await);
    let steps = Span { step, since }
        .steps(&client, &sandbox)
        .await?
        .ok_or_else(|| Error::not_found("no step has changes left to undo"))?;
    let undo = Restoration {
        sandbox: sandbox.id,
        kind: RestorationKind::Undo { steps, paths: PathSet::ALL, all: true },
        force: force == Some(true),
    };
    report(&client, undo.run(&client, dry_run == Some(true)).await?).await
}

pub async fn redo(
    user: User,
    Id(id): Id,
    Body(Redo { dry_run, force }): Body<Redo>,
) -> Outcome<Json<Reverted>> {
    let ((sandbox, client), _turn) = (user.sandbox(&id).await?, user.turn().await);
    let redo = Restoration {
        sandbox: sandbox.id,
        kind: RestorationKind::Redo,
        force: force == Some(true),
    };
    report(&client, redo.run(&client, dry_run == Some(true)).await?).await
}
