//! Answers that change nothing: the log, what to compare, and the status.

use std::collections::HashMap;
use std::sync::Arc;

use sandkeep_protocol::runtime::{Between, Compare, Condition, Log, Status, Step};
use sandkeep_protocol::snapshot::{Guards, Inspect};
use sandkeep_protocol::{capped, encode};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Span};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, Result, RunId, SandboxId, Version};

use crate::Runtime;
use crate::desk::Desk;
use crate::timeline::Timeline;

const PAGE_STEPS: usize = 1000;
const PAGE_BYTES: usize = 512 << 10;

impl Runtime {
    /// The past can be read whatever has become of the workspace.
    async fn look<'a>(&'a self, link: &'a Link, sandbox: SandboxId) -> Result<Desk<'a>> {
        let desk = self.hold(link, sandbox).await?;
        if let Err(error) = desk.settle().await {
            tracing::warn!(%sandbox, "{error}");
        }
        Ok(desk)
    }

    pub async fn log(self: Arc<Self>, link: Link, call: Log) -> Result<Vec<Step>> {
        let desk = self.look(&link, call.sandbox).await?;
        let page = |timeline: &Timeline| -> Result<_> {
            let run = call.run.as_deref().map(|id| timeline.run_by_prefix(id)).transpose()?;
            Ok(steps(timeline, run, call.skip as usize))
        };
        let mut steps = desk.timeline(page).await??;
        let span = |step: &Step| Span { from: step.from, to: step.version.unwrap_or(Version::NOW) };
        let spans: Vec<_> = steps.iter().map(span).collect();
        let now = desk.now_if_needed(&spans).await.unwrap_or_default();
        for (step, trees) in steps.iter_mut().zip(desk.trees(&spans, now).await?) {
            step.trees = trees;
        }
        let mut size = 0;
        steps.retain(|step| {
            size += encode(step).map_or(0, |bytes| bytes.len());
            size < PAGE_BYTES
        });
        Ok(steps)
    }

    pub async fn compare(self: Arc<Self>, link: Link, call: Compare) -> Result<Option<[Dir; 2]>> {
        let desk = self.look(&link, call.sandbox).await?;
        let steps = desk.timeline(|timeline| timeline.history().steps()).await?;
        let version = async |name| desk.find(Some(name)).await.map(|found| found.snapshot.version);
        let span = match call.between {
            Between::LastRun => match steps.iter().rfind(|step| step.claimed).or(steps.last()) {
                Some(step) => step.span,
                None => return Ok(None),
            },
            Between::StepEndingAt(name) => {
                let end = desk.version_named(name).await?;
                let step = steps.iter().find(|step| step.span.to == end).ok_or_else(|| {
                    Error::not_found(format!("no step ended at {end}"))
                        .hint("`sandkeep log` lists the steps")
                })?;
                step.span
            }
            Between::SnapshotAndNow(from) => Span { from: version(from).await?, to: Version::NOW },
            Between::Snapshots(from, to) => {
                Span { from: version(from).await?, to: version(to).await? }
            }
        };
        let now = desk.now_if_needed(&[span]).await?;
        Ok(desk.kept_trees(&[span], now).await?.pop())
    }

    pub async fn status(self: Arc<Self>, link: Link, call: Status) -> Result<Condition> {
        let desk = self.enter(&link, call.sandbox).await?;
        let present = desk.scan(false).await?;
        let (tree, workspace) = (present.scanned.tree, desk.sandbox().workspace.clone());
        let waiting = desk.timeline(Timeline::set_aside).await?;
        let kept = desk.trees(&waiting.values().copied().collect::<Vec<_>>(), None).await?;
        let waiting = waiting.into_iter().zip(kept).filter(|(_, trees)| trees.is_some());
        Ok(Condition {
            inspected: link.call(Inspect { tree }).await?,
            guards: link.call(Guards { workspace, tree, protected: call.protected }).await?,
            scanned: present.scanned,
            policy: present.policy,
            live_runs: desk.open_runs().await?.iter().map(|open| open.started.run).collect(),
            set_aside: capped(waiting.map(|((path, _), _)| path)),
        })
    }
}

impl Desk<'_> {
    async fn now_if_needed(&self, spans: &[Span]) -> Result<Option<Dir>> {
        if spans.iter().all(|span| span.to != Version::NOW) {
            return Ok(None);
        }
        self.require_in_place()?;
        Ok(Some(self.scan(false).await?.scanned.tree))
    }
}

/// One page, without its trees.
fn steps(timeline: &Timeline, only: Option<RunId>, skip: usize) -> Vec<Step> {
    let runs: HashMap<_, _> = timeline.runs.iter().map(|run| (run.id, run)).collect();
    let applies: HashMap<_, _> = (timeline.restores.iter())
        .filter_map(|one| match &one.restore.action {
            Action::Apply { name, .. } => Some((one.restore.as_run()?, (one.time, name))),
            _ => None,
        })
        .collect();
    let describe = |step: sandkeep_timeline::Step| {
        let run = runs.get(&step.run);
        let (started_at, command) = match run {
            Some(run) => (run.time, run.command.clone()),
            None => {
                let (time, fork) = applies.get(&step.run)?;
                (*time, ["sandkeep", "apply", fork.as_str()].map(String::from).into())
            }
        };
        let end = run.and_then(|run| run.finished.as_ref());
        let closed_here = end.filter(|end| end.version == step.span.to);
        Some(Step {
            run: step.run,
            command,
            started_at,
            exit_code: if run.is_some() { end.and_then(|end| end.exit_code) } else { Some(0) },
            from: step.span.from,
            version: Some(step.span.to).filter(|to| *to != Version::NOW),
            claimed: step.claimed,
            undone: step.undone,
            set_aside: closed_here.map(|end| end.set_aside.clone()).unwrap_or_default(),
            denied: (run.filter(|run| run.span().to == step.span.to))
                .map(|run| run.denied.clone())
                .unwrap_or_default(),
            trees: None,
        })
    };
    let all = timeline.history().steps().into_iter();
    let wanted = all.filter(|step| only.is_none_or(|run| run == step.run));
    wanted.skip(skip).take(PAGE_STEPS).filter_map(describe).collect()
}
