//! The two ends of a run.

use std::sync::Arc;
use std::time::Duration;

use sandkeep_policy_formats::PROJECT_FILE;
use sandkeep_protocol::event::{RunFinished, RunStarted, ToolDenied};
use sandkeep_protocol::runtime::{FinishRun, Finished, StartRun, Started};
use sandkeep_protocol::snapshot::{Count, Counted, Guards, RenameAside, Snapshot, Sweep};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, SnapshotKind, Span};
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, RelPath, Result, RunId, Timestamp, printable, some_of,
};

use crate::Runtime;
use crate::container::Depth;
use crate::desk::Desk;
use crate::restore::{Beside, Rewrite};
use crate::timeline::{OpenRun, Timeline};

/// A run that was found dead this long after its start may have ended with the machine, days ago.
const LATE: Duration = Duration::from_secs(600);
/// What is renamed aside is swept again in its new place.
const MAX_SWEEPS: usize = 8;
/// The most characters of a command that go on record.
const MAX_COMMAND: usize = 1000;

struct Closed {
    checkpoint: Snapshot,
    set_aside: Vec<RelPath>,
    changed: Counted,
}

impl Runtime {
    pub async fn start_run(self: Arc<Self>, link: Link, call: StartRun) -> Result<Started> {
        if !call.supervisor.is_alive() || !call.init.is_alive() {
            return Err(Error::refused(format!("node {} cannot see this process", link.node()))
                .hint("run the command on that node, in the same pid namespace as its services"));
        }
        call.grants.write.iter().try_for_each(|path| self.require_within_roots(path))?;
        let desk = self.enter(&link, call.sandbox).await?;
        self.require_within_roots(&desk.sandbox().workspace)?;
        let scan = async || {
            let present = desk.scan(false).await;
            present.map_err(|error| error.context("cannot take the opening checkpoint"))
        };
        let mut present = scan().await?;
        if present.policy.digest != call.policy_digest {
            return Err(Error::conflict("the policy changed while the run was starting")
                .hint("run the command again"));
        }
        let (run, workspace) = (call.run, desk.sandbox().workspace.clone());
        let guards = |tree| {
            link.call(Guards {
                workspace: workspace.clone(),
                tree,
                protected: call.rules.protected.clone(),
                hooks_paths: call.rules.hooks_paths.clone(),
                brokered: call.brokered,
            })
        };
        let container = match (desk.dock().await?, &call.container) {
            (None, None) => None,
            (Some(dock), Some(needs)) => {
                Some(dock.board(needs, &guards(present.scanned.tree).await?.guards).await?)
            }
            _ => return Err(Error::usage("the run was put together for another backend")),
        };
        if container.as_ref().is_some_and(|container| container.fresh) {
            present = scan().await?;
        }
        let tree = present.scanned.tree;
        let mut overlapped = Vec::new();
        for other in desk.neighbours().await? {
            if other.sandbox().workspace == workspace && other.entry.is_in_place() {
                overlapped.extend(other.open_runs().await?);
            }
        }
        let oldest = overlapped.into_iter().min_by_key(|open| open.seq).map(|open| open.started);
        let (guarded, opening) = tokio::try_join!(
            guards(tree),
            desk.record(&present, SnapshotKind::Checkpoint, Some(run)),
        )?;
        let processes = [call.supervisor.clone(), call.init.clone()];
        let started = RunStarted {
            run,
            command: cut_short(&call.command),
            cwd: call.cwd,
            service: call.service,
            version: opening.version,
            tree,
            baseline: oldest.map(|oldest| oldest.baseline.unwrap_or(oldest.tree)),
            policy_digest: call.policy_digest,
            rules: call.rules,
            keep_absent: call.keep_absent,
            grants: call.grants,
            supervisor: call.supervisor,
            init: call.init,
            brokered: call.brokered,
        };
        self.watched.lock().insert((call.sandbox, run), Some(processes));
        desk.append(&started).await?;
        Ok(Started {
            version: opening.version,
            guards: guarded.guards,
            rules: guarded.rules,
            left_out: guarded.left_out,
            container,
            unwatched: !present.scanned.watched,
        })
    }

    pub async fn finish_run(self: Arc<Self>, link: Link, call: FinishRun) -> Result<Finished> {
        let desk = self.enter(&link, call.sandbox).await?;
        let run = call.run;
        if call.had_tool_denied {
            self.timelines.hear_of::<ToolDenied>(&link, call.sandbox).await?;
        }
        if let Some(open) = desk.open_runs().await?.into_iter().find(|o| o.started.run == run) {
            let finished = desk.close(open, call).await?;
            self.push_later(&link, desk.sandbox().id, finished.event.version);
            return Ok(finished);
        }
        let ended = |all: &Timeline| all.run(run)?.finished.clone();
        let event = desk.timeline(ended).await?;
        let event = event.ok_or_else(|| Error::not_found(format!("there is no run {run}")))?;
        desk.finished(event, Vec::new()).await
    }
}

impl Desk<'_> {
    async fn finished(&self, event: RunFinished, moved_aside: Vec<HostPath>) -> Result<Finished> {
        let denials = |all: &Timeline| {
            all.run(event.run).map(|run| (run.all_denied(), run.denied_tools.clone()))
        };
        let (denied, denied_tools) = self.timeline(denials).await?.unwrap_or_default();
        Ok(Finished { event, moved_aside, denied, denied_tools })
    }

    pub async fn close_dead_runs(&self) -> Result<()> {
        for open in self.open_runs().await?.into_iter().filter(|open| !open.is_alive()) {
            let (sandbox, run) = (self.sandbox().id, open.started.run);
            let call = FinishRun {
                sandbox,
                run,
                end: None,
                full_scan: true,
                had_tool_denied: false,
                staged: Vec::new(),
            };
            let closed = self.close(open, call).await;
            closed.map_err(|error| error.context(format!("cannot close the run {run}")))?;
        }
        Ok(())
    }

    async fn close(&self, open: OpenRun, call: FinishRun) -> Result<Finished> {
        let (started, duration) = (&open.started, Timestamp::now().since(open.time));
        let was_watched = self.runtime.watched.lock().contains_key(&(call.sandbox, started.run));
        let late = call.end.is_none() && !was_watched && duration > LATE;
        let mut moved_aside = move_aside(&started.keep_absent, started.run)?;
        let mut closed = self.closing_checkpoint(started, &call, &mut moved_aside).await;
        let is_damage = |error: &Error| error.kind == ErrorKind::Damaged;
        // A scan after damage was found stores again what the workspace still has.
        if closed.as_ref().is_err_and(is_damage) {
            closed = self.closing_checkpoint(started, &call, &mut moved_aside).await;
        }
        let damaged = closed.as_ref().is_err_and(is_damage);
        if damaged {
            closed =
                self.closing_checkpoint(&from_nothing(started)?, &call, &mut moved_aside).await;
        }
        let Closed { checkpoint: closing, set_aside, changed } = match closed {
            Ok(closed) => closed,
            Err(error) => return Err(self.without_checkpoint(started, error).await),
        };
        let span = Span { from: started.version, to: closing.version };
        let container = self.container_changes(&[span]).await?.pop().unwrap_or_default();
        let mut shared = false;
        for other in self.neighbours().await?.iter().filter(|o| o.sandbox().id != call.sandbox) {
            let ran = |all: &Timeline| {
                all.last_step_end > open.seq || all.open.iter().any(|run| !run.started.service)
            };
            shared |= other.timeline(ran).await?;
        }
        let event = RunFinished {
            run: started.run,
            exit_code: call.end.as_ref().map(|end| end.exit_code()),
            end: call.end,
            duration,
            version: closing.version,
            files: changed.files,
            git_files: changed.git_files,
            set_aside,
            shared,
            late,
            damaged,
            container,
        };
        self.append(&event).await?;
        self.runtime.watched.lock().remove(&(call.sandbox, started.run));
        self.finished(event, moved_aside).await
    }

    /// Does what can be done about protected paths without a scan, and returns `error` with a way out.
    async fn without_checkpoint(&self, started: &RunStarted, error: Error) -> Error {
        if error.kind == ErrorKind::Unavailable {
            return error;
        }
        let renamed = self.rename_aside(started.rules.protected.clone(), Some(started.tree)).await;
        let copy = format!(
            "`sandkeep snapshot restore {} --to NAME` makes a copy of the workspace from before the run",
            started.version
        );
        let renamed = renamed.ok().filter(|paths| !paths.is_empty());
        let renamed =
            renamed.map(|paths| format!("new protected paths were renamed to {}", some_of(&paths)));
        let hints: Vec<_> = error.hint.clone().into_iter().chain([copy]).chain(renamed).collect();
        error.hint(hints.join("; "))
    }

    async fn rename_aside(
        &self,
        paths: Vec<RelPath>,
        unless_in: Option<Dir>,
    ) -> Result<Vec<HostPath>> {
        let workspace = &self.sandbox().workspace;
        let renamed =
            self.link.call(RenameAside { workspace: workspace.clone(), paths, unless_in }).await?;
        renamed.iter().map(|path| HostPath::new(path.under(workspace))).collect()
    }

    /// First sets aside what the run left that the host would run.
    async fn closing_checkpoint(
        &self,
        started: &RunStarted,
        call: &FinishRun,
        moved_aside: &mut Vec<HostPath>,
    ) -> Result<Closed> {
        if self.open_runs().await?.iter().all(|it| it.started.run == started.run || !it.is_alive())
        {
            self.capture_container(Depth::ThenRest).await?;
        }
        let mut present = self.scan(call.full_scan).await?;
        let run = Some(started.run);
        let baselines: Vec<_> = std::iter::once(started.tree).chain(started.baseline).collect();
        let asked_for = |all: &Timeline| -> Vec<_> {
            let since = all.restores_since(started.version).filter(|one| one.run.is_none());
            since.map(|one| one.restore.span).collect()
        };
        let exempt = self.trees(&self.timeline(asked_for).await?, None).await?;
        let mut sweep = Sweep {
            workspace: self.sandbox().workspace.clone(),
            rules: started.rules.clone(),
            baselines,
            present: present.scanned.tree,
            exempt: exempt.into_iter().flatten().collect(),
            staged: call.staged.clone(),
        };
        let mut swept = self.link.call(sweep.clone()).await?;
        let mut paused = None;
        for _ in 0..MAX_SWEEPS {
            let renamed = match swept.strays.is_empty() {
                true => Vec::new(),
                false => self.rename_aside(swept.strays.clone(), None).await?,
            };
            // The other runs could change the workspace between the scan and the writing.
            let must_pause = paused.is_none() && !swept.paths.is_empty();
            let has_paused = must_pause && paused.insert(self.pause().await?).any();
            if renamed.is_empty() && !has_paused {
                break;
            }
            moved_aside.extend(renamed);
            present = self.scan(false).await?;
            sweep.present = present.scanned.tree;
            swept = self.link.call(sweep.clone()).await?;
        }
        let changed = match swept.clean == started.tree {
            true => Counted::default(),
            false => self.link.call(Count { trees: [started.tree, swept.clean] }).await?,
        };
        if swept.paths.is_empty() {
            let checkpoint = self.record(&present, SnapshotKind::Checkpoint, run).await?;
            return Ok(Closed { checkpoint, set_aside: Vec::new(), changed });
        }
        let mut safety = self.snapshot_of(&present, SnapshotKind::SetAside, run);
        safety.tree = swept.aside;
        let action = Action::SetAside { paths: swept.paths.clone() };
        let (from, to) = (present.scanned.tree, swept.clean);
        let beside = Beside::default();
        let (_, checkpoint) = self.rewrite(Rewrite { action, safety, from, to, beside }).await?;
        Ok(Closed { checkpoint, set_aside: swept.paths, changed })
    }
}

/// With no checkpoint to vouch for them, all protected paths are set aside. But the denies stay in
/// force: the project's file cannot widen the policy, and what they cover is mostly the user's.
fn from_nothing(started: &RunStarted) -> Result<RunStarted> {
    let mut rules = started.rules.clone();
    rules.denied.clear();
    rules.protected.retain(|path| path.as_bytes() != PROJECT_FILE.as_bytes());
    let tree = write_dir(&Discard, started.tree.mode, &[])?;
    Ok(RunStarted { tree, baseline: None, rules, ..started.clone() })
}

/// These lie outside every snapshot, so they are renamed and never deleted.
fn move_aside(paths: &[HostPath], run: RunId) -> Result<Vec<HostPath>> {
    let present = paths.iter().filter(|path| path.symlink_metadata().is_ok());
    let moved = present.map(|path| {
        let new = path.with_added_extension(format!("set-aside-{run}-{:.4}", RunId::random()?));
        std::fs::rename(path, &new).cannot(|| format!("move {path} aside"))?;
        HostPath::new(new)
    });
    moved.collect()
}

fn cut_short(command: &[String]) -> Vec<String> {
    let (mut words, mut room) = (Vec::new(), MAX_COMMAND);
    for word in command.iter().map(printable) {
        let length = word.chars().count() + 1;
        if length > room {
            words.push(word.chars().take(room).chain(['…']).collect());
            break;
        }
        room -= length;
        words.push(word);
    }
    words
}
