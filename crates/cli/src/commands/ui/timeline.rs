//! Keeping the list of steps up to date.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, TryStreamExt};
use sandkeep_operations::steps::is_eventful;
use sandkeep_protocol::event::{Data, Event};
use sandkeep_protocol::runtime::{Log, Step};
use sandkeep_protocol::{PathSet, subject};
use sandkeep_types::{Error, Result, Version};

use super::Source;
use super::state::News;

/// A step that is still open changes with no event.
const POLL: Duration = Duration::from_secs(1);
const LEAST_REST: Duration = Duration::from_millis(100);
/// So many gaps are looked into between two looks at the events.
const GAPS_AT_ONCE: usize = 64;

/// How much of what is known has to be read again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    Nothing,
    Newest,
    All,
}

#[derive(Default)]
struct Timeline {
    /// Oldest first.
    steps: Vec<Arc<Step>>,
    /// Whether anything changed in a gap beside the files of the edits made meanwhile.
    gaps: HashMap<(Version, Option<Version>), bool>,
}

fn staleness(event: Option<Event>) -> Result<Stale> {
    Ok(match event.ok_or_else(|| Error::unavailable("the event log has ended"))?.data {
        Data::SandboxDestroyed(_) => return Err(Error::not_found("the sandbox was destroyed")),
        Data::SnapshotRestored(_) | Data::SnapshotPruned(_) => Stale::All,
        Data::RunStarted(_) | Data::RunCheckpointed(_) | Data::RunFinished(_) => Stale::Newest,
        Data::StepStarted(_)
        | Data::StepFinished(_)
        | Data::StepEndedLate(_)
        | Data::TurnStarted(_) => Stale::Newest,
        _ => Stale::Nothing,
    })
}

pub async fn follow(source: &Source) -> Result<()> {
    let (client, sandbox) = (&source.context.client, &source.sandbox);
    let (last, _) = client.link().last(subject::event(sandbox.id, ">")).await?;
    let mut events = client.events(Some(sandbox), last.map_or(0, |last| last.seq), true).await?;
    let (mut timeline, mut stale, mut read_at) = (Timeline::default(), Stale::All, Instant::now());
    let mut rest = Duration::ZERO;
    loop {
        if stale != Stale::Nothing {
            // Reading holds up the sandbox's checkpoints, so it gets a small share of the time.
            if stale == Stale::Newest {
                tokio::time::sleep(rest.saturating_sub(read_at.elapsed())).await;
            }
            while let Some(event) = events.try_next().now_or_never() {
                stale = stale.max(staleness(event?)?);
            }
            let start = Instant::now();
            timeline.read(source, stale).await?;
            rest = LEAST_REST.max(start.elapsed() * if stale == Stale::Newest { 4 } else { 0 });
            timeline.look_into_gaps(source).await;
            source.tell(News::Steps(timeline.worth_showing())).await;
            read_at = Instant::now();
        }
        let is_open = timeline.steps.last().is_some_and(|step| step.version.is_none());
        let has_gaps = timeline.unknown_gaps().next().is_some();
        stale = tokio::select! {
            biased;
            () = tokio::time::sleep_until((read_at + POLL).into()), if is_open => Stale::Newest,
            event = events.try_next() => staleness(event?)?,
            () = async {}, if has_gaps => {
                if timeline.look_into_gaps(source).await {
                    source.tell(News::Steps(timeline.worth_showing())).await;
                }
                Stale::Nothing
            }
        };
    }
}

impl Timeline {
    async fn read(&mut self, source: &Source, stale: Stale) -> Result<()> {
        // Steps are in the order of their ends, and a new one cannot end before a known one has.
        let newest = self.steps.iter().rev().find_map(|step| step.version);
        // While its run lasts, a call's background job can add to it.
        let open = self.steps.iter().filter(|step| step.version.is_none() && !step.writer_unknown);
        let live: Vec<_> = open.map(|step| step.run).collect();
        let is_settled = |step: &&Arc<Step>| {
            step.version.is_some() && step.version < newest && !live.contains(&step.run)
        };
        let kept =
            if stale == Stale::All { 0 } else { self.steps.iter().take_while(is_settled).count() };
        self.steps.truncate(kept);
        self.gaps.retain(|(_, end), _| end.is_some());
        loop {
            let log = Log {
                sandbox: source.sandbox.id,
                run: None,
                newest: None,
                skip: self.steps.len() as u64,
            };
            match source.context.client.call(log).await? {
                page if page.is_empty() => return Ok(()),
                page => self.steps.extend(page.into_iter().map(Arc::new)),
            }
            source.tell(News::Reading(self.steps.len())).await;
        }
    }

    /// As in `log`, a gap is shown only if something happened in it. `None` if that is not known.
    fn is_worth_showing(&self, step: &Step) -> Option<bool> {
        match step.trees {
            _ if is_eventful(step) => Some(true),
            Some([old, new]) if old != new => self.gaps.get(&(step.from, step.version)).copied(),
            _ => Some(false),
        }
    }

    /// Newest first.
    fn unknown_gaps(&self) -> impl Iterator<Item = &Arc<Step>> {
        self.steps.iter().rev().filter(|step| self.is_worth_showing(step).is_none())
    }

    /// Returns whether there is more to show.
    async fn look_into_gaps(&mut self, source: &Source) -> bool {
        let mut found = false;
        for gap in Vec::from_iter(self.unknown_gaps().take(GAPS_AT_ONCE).cloned()) {
            let Some(trees) = gap.trees else { continue };
            let changes = source.context.client.changes(trees, PathSet::ALL, false);
            // One that cannot be read is shown, and says so when it is selected.
            let has_some = !matches!(changes.within(gap.scope.clone()).next().await, Ok(None));
            self.gaps.insert((gap.from, gap.version), has_some);
            found |= has_some;
        }
        found
    }

    /// Newest first.
    fn worth_showing(&self) -> Vec<Arc<Step>> {
        let all = self.steps.iter().rev();
        all.filter(|step| self.is_worth_showing(step) == Some(true)).cloned().collect()
    }
}
