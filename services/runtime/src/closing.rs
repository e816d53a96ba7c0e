//! Closing a run: its last writes, the protected files that it held, and the check for those that it
//! left in the workspace all the same.

use std::time::Duration;

use sandkeep_confine::Process;
use sandkeep_policy_formats::PROJECT_FILE;
use sandkeep_protocol::covering;
use sandkeep_protocol::event::{Held, RunFinished, RunStarted, Writes};
use sandkeep_protocol::review::{Review, ReviewTrees};
use sandkeep_protocol::runtime::{FinishRun, Finished};
use sandkeep_protocol::snapshot::{ImportHeld, RenameAside, Snapshot, Sweep};
use sandkeep_protocol::{PathSet, Scope};
use sandkeep_timeline::{Action, Piece, SnapshotKind, Span};
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{
    Error, ErrorKind, HostPath, IoContext, RelPath, Result, RunId, Timestamp, some_of,
};

use crate::backend::Depth;
use crate::lifecycle::remove_tree;
use crate::locked_sandbox::{LockedSandbox, Present};
use crate::pieces::bare;
use crate::restore::{Beside, Rewrite};
use crate::timeline::{OpenRun, Timeline};

/// A run that was found dead this long after its start may have ended with the machine, days ago.
const LATE: Duration = Duration::from_secs(600);
/// What is renamed aside is swept again in its new place.
const MAX_SWEEPS: usize = 8;

/// A run that is being closed.
struct Closing {
    started: RunStarted,
    full_scan: bool,
    /// Its journal can be believed.
    attributed: bool,
    is_end_unseen: bool,
    held: Option<Held>,
    moved_aside: Vec<HostPath>,
}

struct Closed {
    checkpoint: Snapshot,
    writes: Option<Writes>,
    set_aside: Vec<RelPath>,
    changed: Review,
}

impl LockedSandbox<'_> {
    pub async fn close_dead_runs(&self) -> Result<()> {
        for open in self.open_runs().await?.into_iter().filter(|open| !open.is_alive()) {
            let (sandbox, run) = (self.sandbox().id, open.started.run);
            let call =
                FinishRun { sandbox, run, end: None, full_scan: true, had_tool_denied: false };
            let closed = self.close(open, call).await;
            closed.map_err(|error| error.context(format!("cannot close the run {run}")))?;
        }
        Ok(())
    }

    pub async fn close(&self, open: OpenRun, call: FinishRun) -> Result<Finished> {
        let (started, duration) = (&open.started, Timestamp::now().since(open.time));
        let was_watched = self.runtime.watched.lock().contains_key(&(call.sandbox, started.run));
        let is_end_unseen = call.end.is_none() && !was_watched;
        let late = is_end_unseen && duration > LATE;
        let mut closing = Closing {
            started: started.clone(),
            full_scan: call.full_scan,
            // A journal is never synced, so it does not outlast a power cut.
            attributed: started.brokered
                && started.init.is_of_this_boot()
                && self.journal_of(started.run).journal().exists(),
            is_end_unseen,
            moved_aside: move_aside(&started.keep_absent, started.run)?,
            held: if started.brokered { self.import_held(started.run).await? } else { None },
        };
        let mut closed = self.closing_checkpoint(&mut closing).await;
        let is_damage = |error: &Error| error.kind == ErrorKind::Damaged;
        // A scan after damage was found stores again what the workspace still has.
        if closed.as_ref().is_err_and(is_damage) {
            closed = self.closing_checkpoint(&mut closing).await;
        }
        if closed.as_ref().is_err_and(is_damage) && std::mem::take(&mut closing.attributed) {
            closed = self.closing_checkpoint(&mut closing).await;
        }
        let damaged = closed.as_ref().is_err_and(is_damage);
        if damaged {
            closing.started = from_nothing(started)?;
            closed = self.closing_checkpoint(&mut closing).await;
        }
        let Closed { checkpoint, writes, mut set_aside, changed } = match closed {
            Ok(closed) => closed,
            Err(error) => return Err(self.without_checkpoint(started, error).await),
        };
        let span = Span { from: started.version, to: checkpoint.version };
        let container = self.container_changes(&[span]).await?.pop().unwrap_or_default();
        let mut shared = false;
        for other in self.neighbours().await?.iter().filter(|o| o.sandbox().id != call.sandbox) {
            let ran = |all: &Timeline| {
                all.last_step_end >= Some(open.time)
                    || all.open.iter().any(|run| !run.started.service)
            };
            shared |= other.timeline(ran).await?;
        }
        let Closing { attributed, held, moved_aside, .. } = closing;
        set_aside.extend(held.iter().flat_map(|held| held.paths.clone()));
        let event = RunFinished {
            run: started.run,
            exit_code: call.end.as_ref().map(|end| end.exit_code()),
            end: call.end,
            stopped: self.runtime.stopping.lock().contains(&started.run),
            duration,
            version: checkpoint.version,
            files: changed.files,
            git_files: changed.git_files,
            set_aside: covering(set_aside),
            shared,
            late,
            damaged,
            container,
            attributed,
            writes,
            held,
        };
        self.append(&event).await?;
        self.runtime.watched.lock().remove(&(call.sandbox, started.run));
        self.runtime.stopping.lock().remove(&started.run);
        self.runtime.note_container(self.link, call.sandbox).await?;
        if started.brokered
            && let Err(error) = remove_tree(self.journal_of(started.run).0).await
        {
            tracing::warn!("{error}");
        }
        Ok(Finished { review: changed, ..self.finished(event, moved_aside).await? })
    }

    async fn import_held(&self, run: RunId) -> Result<Option<Held>> {
        if !self.journal_of(run).held().read_dir().is_ok_and(|mut all| all.next().is_some()) {
            return Ok(None);
        }
        self.link.call(ImportHeld { recording: self.recording_of(run)? }).await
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
    async fn closing_checkpoint(&self, closing: &mut Closing) -> Result<Closed> {
        let (run, opening) = (closing.started.run, closing.started.tree);
        if self.open_runs().await?.iter().all(|it| it.started.run == run || !it.is_alive()) {
            self.backend().await?.capture(Depth::ThenRest).await?;
        }
        let frozen = if closing.attributed { self.freeze(run, true).await? } else { None };
        let mut present = self.scan(closing.full_scan).await?;
        let mut writes = self.fold(frozen.as_ref(), &present, closing.is_end_unseen).await?;
        let recorded = |all: &Timeline| all.run(run)?.pieces.as_deref().map(bare);
        let mut pieces = self.timeline(recorded).await?.filter(|_| closing.attributed);
        if let Some((pieces, writes)) = pieces.as_mut().zip(writes.as_ref()) {
            pieces.extend(&writes.pieces);
        }

        let mut swept =
            self.link.call(self.sweep(closing, pieces.as_deref(), &present).await?).await?;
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
            closing.moved_aside.extend(renamed);
            present = self.scan(false).await?;
            swept = self.link.call(self.sweep(closing, pieces.as_deref(), &present).await?).await?;
        }
        let [from, to] = [present.scanned.tree, swept.clean];
        let trees = match &mut pieces {
            None => Some([opening, to]),
            Some(pieces) => {
                // To set aside takes back part of the run, and so belongs to it.
                if from != to {
                    let (offset, tree) = (frozen.map_or(0, |frozen| frozen.length()), from);
                    let writes = writes.get_or_insert(Writes { offset, tree, pieces: Vec::new() });
                    let piece = Piece { call: None, trees: [from, to], marks: None };
                    writes.pieces.push(piece);
                    pieces.push(piece);
                }
                self.combined(pieces).await?
            }
        };
        let changed = match trees.filter(|[old, new]| old != new) {
            None => Review::default(),
            Some(trees) => {
                self.link
                    .call(ReviewTrees {
                        trees,
                        paths: PathSet::ALL,
                        scope: Scope::default(),
                        rules: opening,
                    })
                    .await?
            }
        };

        if !swept.paths.is_empty() {
            let safety = self.snapshot_of(&present, SnapshotKind::SetAside, Some(run));
            let (action, beside) =
                (Action::SetAside { paths: swept.paths.clone() }, Beside::default());
            let (_, checkpoint) =
                self.rewrite(Rewrite { action, safety, from, to, beside }).await?;
            if writes.is_none() && closing.held.is_none() {
                return Ok(Closed { checkpoint, writes, set_aside: swept.paths, changed });
            }
            present.scanned.tree = checkpoint.tree;
        }
        let mut record = self.checkpoint_of(&present, run, writes.as_ref());
        record.kept.extend(closing.held.iter().flat_map(|held| held.trees));
        let checkpoint = self.link.call(record).await?;
        Ok(Closed { checkpoint, writes, set_aside: swept.paths, changed })
    }

    /// With the run's `pieces`, only its own writes are judged. Without, all since it began are.
    async fn sweep(
        &self,
        Closing { started, .. }: &Closing,
        pieces: Option<&[Piece]>,
        present: &Present,
    ) -> Result<Sweep> {
        let (baselines, exempt) = match pieces {
            Some(pieces) => (vec![self.without(present.scanned.tree, pieces).await?], vec![]),
            None => {
                let asked_for = |all: &Timeline| -> Vec<_> {
                    let since = all.restores_since(started.version).filter(|one| one.run.is_none());
                    since.map(|one| one.restore.span).collect()
                };
                let exempt = self.trees(&self.timeline(asked_for).await?, None).await?;
                (std::iter::once(started.tree).chain(started.baseline).collect(), exempt)
            }
        };
        Ok(Sweep {
            workspace: self.sandbox().workspace.clone(),
            rules: started.rules.clone(),
            baselines,
            present: present.scanned.tree,
            exempt: exempt.into_iter().flatten().collect(),
            is_attributed: pieces.is_some(),
            is_hosted: self.sandbox().owner.is_some(),
        })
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
