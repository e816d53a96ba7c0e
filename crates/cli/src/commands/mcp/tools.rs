//! Each tool's call, and its answer as text for a model.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use sandkeep_client::Client;
use sandkeep_operations::changes::FileDiff;
use sandkeep_operations::paths::in_sandbox;
use sandkeep_operations::runs::EndedRun;
use sandkeep_operations::steps::StepFilter;
use sandkeep_operations::untrusted::Untrusted;
use sandkeep_operations::worker::Streams;
use sandkeep_operations::{Silent, snapshots};
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::{Between, Restored, Sandbox, Steps};
use sandkeep_types::{Error, Result, RunId, Version, some_of};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use super::excerpt::{Excerpt, LIMIT, SharedExcerpt};
use super::requests::{Action, DEFAULT_TIMEOUT_SECONDS, Request};
use crate::commands::diff::lines;
use crate::commands::undo::{nothing_to_undo, redo_wording, undo_wording};
use crate::commands::{log, restored};
use crate::context::Context;
use crate::output::Out;

const MAX_PATCHED: u64 = 8 << 20;
const TIMED_OUT: u8 = 124;

pub struct Tools {
    client: Client,
    untrusted: Untrusted,
}

pub struct Answer {
    pub text: String,
    pub failed: bool,
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        let hint = error.hint.as_ref().map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        Self { text: format!("{error}{hint}"), failed: true }
    }
}

impl Tools {
    pub fn new(client: Client, own: Sandbox) -> Self {
        Self { untrusted: Untrusted::new(client.clone(), own), client }
    }

    pub async fn call(&self, request: Request, stop: impl Future<Output = ()>) -> Result<Answer> {
        let (untrusted, sandbox) = (&self.untrusted, &self.untrusted.sandbox(request.fork).await?);
        let context = &Context::of(&self.client, sandbox);
        let from_top = |paths: Vec<PathBuf>| {
            in_sandbox(
                sandbox,
                &Vec::from_iter(paths.iter().map(|path| sandbox.workspace.join(path))),
            )
        };
        // What the command line would print is cut to a length that a model can read.
        let excerpt = SharedExcerpt::default();
        let mut out = Out::plain(excerpt.clone());
        let remarks = match request.action {
            Action::Run { command, stdin, timeout_seconds } => {
                let seconds = timeout_seconds.map_or(DEFAULT_TIMEOUT_SECONDS, Into::into);
                return self
                    .run(sandbox, command, stdin, Duration::from_secs(seconds.into()), stop)
                    .await;
            }
            Action::Diff { step, from, to, paths } => {
                return self.diff(sandbox, between(step, from, to)?, from_top(paths)?).await;
            }
            Action::Fork { name } => return Ok(forked(&untrusted.fork(sandbox, name).await?)),
            Action::Snapshot { label } => {
                let taken = snapshots::checkpoint(context.session(), sandbox, label).await?;
                return Ok(Answer { text: format!("Created {}", taken.version), failed: false });
            }
            Action::Log { run, paths } => {
                let filter = StepFilter {
                    run: run.map(|run| run.to_string()),
                    denied_only: false,
                    last: None,
                    limit: None,
                    folds: false,
                    paths: from_top(paths)?,
                };
                let remark = log::write(&mut out, context, Some(sandbox), filter).await;
                Vec::from_iter(remark?)
            }
            Action::Undo { step, run, paths, dry_run } => {
                let undone =
                    untrusted.undo(sandbox, steps(step, run)?, from_top(paths)?, dry_run).await?;
                if undone.runs.is_empty() {
                    return Err(nothing_to_undo(context, &undone));
                }
                restored::write(&mut out, context, &undone, undo_wording(&undone)).await?
            }
            Action::Redo { dry_run } => {
                restored::write(
                    &mut out,
                    context,
                    &untrusted.redo(sandbox, dry_run).await?,
                    redo_wording(),
                )
                .await?
            }
        };
        remarks.iter().try_for_each(|remark| out.line(format!("sandkeep: {remark}")))?;
        out.finish().map(|_| Answer { text: excerpt.text(), failed: false })
    }

    async fn run(
        &self,
        sandbox: &Sandbox,
        command: Vec<String>,
        input: String,
        timeout: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<Answer> {
        let streams =
            Streams { stdin: Stdio::piped(), stdout: Stdio::piped(), stderr: Stdio::piped() };
        let command = command.into_iter().map(Into::into).collect();
        let mut worker = self.untrusted.start_run(sandbox, command, timeout, streams).await?;
        let (stdout, stderr) =
            (drain(worker.process.stdout.take()), drain(worker.process.stderr.take()));
        let stdin = worker.process.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // It need not read it.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
        };
        let end = worker.finish(&Silent, async {
            stop.await;
            Signal::TERM
        });
        let (ended, stdout, stderr, ()) = tokio::join!(end, stdout, stderr, feed);
        let mut answer = ended.map_or_else(Answer::from, |EndedRun { exit_code, run, .. }| {
            let cure = if exit_code == TIMED_OUT {
                "; `timeout_seconds` gives a command longer"
            } else {
                ""
            };
            Answer {
                text: format!("exit status {exit_code} (run {run}){cure}"),
                failed: exit_code != 0,
            }
        });
        for (name, excerpt) in [("stdout", stdout), ("stderr", stderr)] {
            if !excerpt.is_empty() {
                let _ = write!(answer.text, "\n--- {name}\n{excerpt}");
            }
        }
        Ok(answer)
    }

    async fn diff(&self, sandbox: &Sandbox, between: Between, paths: PathSet) -> Result<Answer> {
        let mut diff = self.untrusted.diff(sandbox, between, paths).await?;
        let (mut text, mut too_large, mut more) = (String::new(), Vec::new(), Vec::new());
        while let Some(change) = diff.next().await? {
            if text.len() >= LIMIT {
                more.push(change.path);
            } else if let Some(patch) =
                FileDiff::read(&self.client, &change, MAX_PATCHED).await?.patch()
            {
                let mut excerpt = Excerpt::default();
                lines(&patch).for_each(|(_, line)| excerpt.push((line + "\n").as_bytes()));
                text += &excerpt.to_string();
            } else {
                too_large.push(change.path);
            }
        }
        for (paths, why) in [
            (diff.denied, "since the policy denies reading them".to_owned()),
            (too_large, format!("as larger than {} MiB", MAX_PATCHED >> 20)),
            (more, "for length; ask for them with `paths`".to_owned()),
        ] {
            if !paths.is_empty() {
                let _ = writeln!(text, "[sandkeep: left out {why}: {}]", some_of(&paths));
            }
        }
        Ok(Answer {
            text: if text.is_empty() { "No file changed".into() } else { text },
            failed: false,
        })
    }
}

fn between(step: Option<Version>, from: Option<Version>, to: Option<Version>) -> Result<Between> {
    match [step, from, to].map(|version| version.map(|version| version.to_string())) {
        [None, None, None] => Ok(Between::LastRun),
        [Some(step), None, None] => Ok(Between::StepEndingAt(step)),
        [None, Some(from), None] => Ok(Between::SnapshotAndNow(from)),
        [None, Some(from), Some(to)] => Ok(Between::Snapshots(from, to)),
        _ => Err(Error::usage("give `step`, or `from`, or `from` and `to`")),
    }
}

fn steps(step: Option<Version>, run: Option<RunId>) -> Result<Steps> {
    match (step, run) {
        (Some(_), Some(_)) => Err(Error::usage("give `step` or `run`, not both")),
        (Some(step), None) => Ok(Steps::EndingAt(step.to_string())),
        (None, Some(run)) => Ok(Steps::OfRun(run.to_string())),
        (None, None) => Ok(Steps::Newest),
    }
}

fn forked(Restored { sandbox: Sandbox { name, workspace, .. }, version, .. }: &Restored) -> Answer {
    let start = version.map(|at| format!(", starting at {at}")).unwrap_or_default();
    let text = format!(
        "Made the fork {name} in {workspace}{start}. The user can merge it with `sandkeep \
         apply {name}`, and end it with `sandkeep destroy {name}`."
    );
    Answer { text, failed: false }
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> Excerpt {
    let (mut excerpt, mut buffer) = (Excerpt::default(), vec![0; 64 << 10]);
    if let Some(mut pipe) = pipe {
        while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
            excerpt.push(&buffer[..length]);
        }
    }
    excerpt
}
