//! How each event changes a timeline.

use super::{CallRecord, OpenRun, RestoreRecord, RunRecord, Timeline, Waiting};
use crate::turn_records::TurnRecord;
use sandkeep_protocol::CallOutcome;
use sandkeep_protocol::container::ContainerChanged;
use sandkeep_protocol::event::{
    Data, Egress, Event, RestoreStarted, RunCheckpointed, RunFinished, RunStarted,
    SnapshotRestored, StepEndedLate, StepFinished, StepStarted, Writes,
};
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::runtime::Denied;
use sandkeep_protocol::turns::{ConversationChosen, TurnStarted};
use sandkeep_service::Projection;
use sandkeep_timeline::{Action, PastRestore, Span};
use sandkeep_types::{RelPath, RunId, SandboxId, Timestamp, Version};
use serde::{Deserialize, Serialize};

const MAX_KINDS_DENIED: usize = 100;

#[derive(Serialize, Deserialize)]
pub enum Fact {
    RunStarted(Timestamp, Box<RunStarted>),
    RunFinished(Box<RunFinished>),
    RunCheckpointed(RunCheckpointed),
    RestoreStarted(Box<RestoreStarted>),
    RestoreFailed,
    Container(Box<ContainerChanged>),
    Moved(Box<SandboxMoved>),
    Denied(Egress),
    ToolDenied(ToolUse),
    StepStarted(Timestamp, StepStarted),
    StepFinished(StepFinished),
    StepEndedLate(StepEndedLate),
    TurnStarted(Timestamp, TurnStarted),
    ConversationChosen(ConversationChosen),
    Restored(Timestamp, Box<SnapshotRestored>),
}

impl Projection for Timeline {
    const NAME: &'static str = "timelines-6";
    const TYPES: &'static [&'static str] = &[
        "run.*",
        "step.*",
        "turn.*",
        "restore.*",
        "snapshot.restored",
        "sandbox.moved",
        "container.*",
        "egress.denied",
        "tool.denied",
    ];
    type Fact = Fact;

    fn fact(Event { header, data, .. }: Event) -> Option<(SandboxId, Fact)> {
        let fact = match data {
            Data::RunStarted(started) => Fact::RunStarted(header.time, Box::new(started)),
            Data::RunFinished(finished) => Fact::RunFinished(Box::new(finished)),
            Data::RunCheckpointed(checkpointed) => Fact::RunCheckpointed(checkpointed),
            Data::RestoreStarted(intent) => Fact::RestoreStarted(Box::new(intent)),
            Data::EgressDenied(denied) => Fact::Denied(denied.0),
            Data::ToolDenied(denied) => Fact::ToolDenied(denied.0),
            Data::StepStarted(started) => Fact::StepStarted(header.time, started),
            Data::StepFinished(finished) => Fact::StepFinished(finished),
            Data::StepEndedLate(ended) => Fact::StepEndedLate(ended),
            Data::TurnStarted(started) => Fact::TurnStarted(header.time, started),
            Data::ConversationChosen(chosen) => Fact::ConversationChosen(chosen),
            Data::ContainerChanged(changed) => Fact::Container(Box::new(changed)),
            Data::SandboxMoved(moved) => Fact::Moved(Box::new(moved)),
            Data::RestoreFailed(_) => Fact::RestoreFailed,
            Data::SnapshotRestored(restored) => Fact::Restored(header.time, Box::new(restored)),
            _ => return None,
        };
        Some((header.sandbox_id, fact))
    }

    fn apply(&mut self, _: u64, fact: Fact) {
        match fact {
            Fact::RunStarted(time, started) => {
                let RunStarted { run: id, service, version: opening, .. } = *started;
                let (command, roots) = (started.command.clone(), started.roots.clone());
                self.roots.extend(roots.clone());
                self.runs.push(RunRecord {
                    id,
                    command,
                    time,
                    service,
                    detached: started.detached,
                    supervisor: started.supervisor.clone(),
                    opening,
                    roots,
                    finished: None,
                    calls: Vec::new(),
                    turns: Vec::new(),
                    pieces: started.brokered.then(Vec::new),
                    denied: Vec::new(),
                    denied_tools: Vec::new(),
                });
                let folded = (0, started.tree);
                self.open.push(OpenRun { time, started: *started, folded, quiet_at: opening });
            }
            Fact::RunCheckpointed(RunCheckpointed { run, version, writes }) => {
                self.note_checkpoint(run, version, Some(writes));
            }
            Fact::RunFinished(finished) => {
                self.note_checkpoint(finished.run, finished.version, finished.writes.clone());
                if let Some(held) = &finished.held {
                    let snapshots = Span { from: finished.version, to: finished.version };
                    self.note_waiting(
                        &held.paths,
                        Waiting { run: Some(finished.run), snapshots, held: Some(held.trees) },
                    );
                }
                self.open.retain(|open| open.started.run != finished.run);
                if let Some(run) = self.runs.iter_mut().rfind(|run| run.id == finished.run) {
                    run.pieces.take_if(|_| !finished.attributed);
                    let end = (!run.service).then(|| run.time.after(finished.duration));
                    run.finished = Some(*finished);
                    self.last_step_end = self.last_step_end.max(end);
                }
            }
            Fact::RestoreStarted(intent) => {
                self.roots.extend(intent.roots.clone());
                self.pending = Some(*intent);
            }
            Fact::Denied(egress) => {
                if let Some(run) = self.run_mut(egress.run) {
                    let open = run.calls.last_mut().filter(|call| call.closing.is_none());
                    note(
                        open.map_or(&mut run.denied, |call| &mut call.denied),
                        Denied { egress, count: 1 },
                    );
                }
            }
            Fact::ToolDenied(denied) => {
                if let Some(run) = denied.run.and_then(|run| self.run_mut(run)) {
                    run.denied_tools.push(denied);
                    run.denied_tools.truncate(MAX_KINDS_DENIED);
                }
            }
            Fact::StepStarted(time, mut started) => {
                self.note_checkpoint(started.run, started.version, started.writes.take());
                if let Some(run) = self.run_mut(started.run) {
                    run.calls.push(CallRecord {
                        started,
                        time,
                        closing: None,
                        outcome: CallOutcome::Unfinished,
                        denied: Vec::new(),
                    });
                }
            }
            Fact::StepFinished(StepFinished { run, call, version, writes, outcome }) => {
                self.note_checkpoint(run, version, writes);
                if let Some(call) =
                    self.run_mut(run).and_then(|run| run.calls.get_mut(call as usize))
                {
                    (call.closing, call.outcome) = (Some(version), outcome);
                }
            }
            Fact::StepEndedLate(StepEndedLate { run, call, outcome }) => {
                if let Some(call) =
                    self.run_mut(run).and_then(|run| run.calls.get_mut(call as usize))
                {
                    call.outcome = outcome;
                }
            }
            Fact::TurnStarted(
                time,
                TurnStarted { run, agent, conversation, version, writes, .. },
            ) => {
                self.note_checkpoint(run, version, writes);
                let (number, open) = (
                    self.turns.all.len() as u32 + 1,
                    self.open.iter().find(|it| it.started.run == run),
                );
                if let Some((cwd, record)) =
                    open.map(|it| it.started.cwd.clone()).zip(self.run_mut(run))
                {
                    record.turns.push(number);
                    let first_call = record.calls.len() as u32;
                    self.turns.start(TurnRecord {
                        number,
                        run,
                        agent,
                        conversation,
                        cwd,
                        time,
                        opening: version,
                        first_call,
                    });
                }
            }
            Fact::ConversationChosen(chosen) => self.turns.choose(chosen),
            Fact::Container(changed) => self.container = Some(*changed),
            Fact::Moved(moved) => {
                let absent = |state| ContainerChanged { state, seen: None, resting: false };
                (self.container, self.seen_since_move) =
                    (moved.container.map(absent), moved.seen_at);
                self.moves += 1;
                if moved.recovered.is_some() {
                    self.recovered_from = self.recovered_from.max(moved.recovered);
                    self.roots.clear();
                    self.runs.iter_mut().for_each(|run| run.roots.clear());
                    self.restores.iter_mut().for_each(|restore| restore.roots.clear());
                    self.waiting.retain(|path, _| !path.is_outside());
                    self.superseded.retain(|(path, ..)| !path.is_outside());
                }
            }
            Fact::RestoreFailed => self.pending = None,
            Fact::Restored(time, restored) => {
                let SnapshotRestored { restore: id, action, safety, version } = *restored;
                let restore = PastRestore { id, action, span: Span { from: safety, to: version } };
                let (run, roots) = self
                    .pending
                    .take()
                    .map(|intent| (intent.run, intent.roots))
                    .unwrap_or_default();
                self.turns.restored(&restore);
                match &restore.action {
                    Action::SetAside { paths } => {
                        self.note_waiting(
                            paths,
                            Waiting { run, snapshots: restore.span, held: None },
                        );
                    }
                    Action::Accept { paths } => {
                        paths.iter().for_each(|path| _ = self.waiting.remove(path));
                    }
                    _ => {}
                }
                for open in self.open.iter_mut().filter(|_| run.is_none()) {
                    open.quiet_at = version;
                }
                self.restores.push(RestoreRecord { restore, time, run, roots });
            }
        }
    }
}

pub(super) fn note(list: &mut Vec<Denied>, new: Denied) {
    let is_same = |Denied { egress: old, .. }: &&mut Denied| {
        let new = &new.egress;
        (&old.host, old.port, &old.method, &old.path)
            == (&new.host, new.port, &new.method, &new.path)
    };
    if let Some(known) = list.iter_mut().find(is_same) {
        known.count += new.count;
    } else if list.len() < MAX_KINDS_DENIED {
        list.push(new);
    }
}

impl Timeline {
    fn note_checkpoint(&mut self, id: RunId, version: Version, writes: Option<Writes>) {
        let Some(open) = self.open.iter_mut().find(|open| open.started.run == id) else { return };
        let span = Span { from: std::mem::replace(&mut open.quiet_at, version), to: version };
        let Some(writes) = writes else { return };
        open.folded = (writes.offset, writes.tree);
        if let Some(run) = self.run_mut(id)
            && let Some(mut pieces) = run.pieces.take()
        {
            run.extend(&mut pieces, &writes.pieces, span);
            run.pieces = Some(pieces);
        }
    }

    fn note_waiting(&mut self, paths: &[RelPath], source: Waiting) {
        for path in paths {
            let old = self.waiting.insert(path.clone(), source).filter(|old| old.run != source.run);
            self.superseded.extend(old.map(|old| (path.clone(), old, source.run)));
        }
    }

    fn run_mut(&mut self, id: RunId) -> Option<&mut RunRecord> {
        self.runs.iter_mut().rfind(|run| run.id == id)
    }
}
