//! The two ends of a run.

use std::sync::Arc;

use sandkeep_confine::Process;
use sandkeep_protect::ProtectionRules;
use sandkeep_protocol::event::{RunFinished, RunStarted, ToolDenied};
use sandkeep_protocol::runtime::{FinishRun, Finished, Sandbox, StartRun, Started};
use sandkeep_protocol::snapshot::{Guarded, Guards};
use sandkeep_protocol::{Call, Dir};
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_types::{Error, HostPath, Result, printable};

use crate::Runtime;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::Timeline;

/// The most characters of a command that go on record.
const MAX_COMMAND: usize = 1000;
/// Each has the sandbox's whole limits.
const MAX_HOSTED_RUNS: usize = 8;

impl Runtime {
    pub async fn start_run(self: Arc<Self>, link: Link, call: StartRun) -> Result<Started> {
        if !call.supervisor.is_alive() || !call.init.is_alive() {
            return Err(Error::refused(format!("node {} cannot see this process", link.node()))
                .hint("run the command on that node, in the same pid namespace as its services"));
        }
        call.grants.write.iter().try_for_each(|path| self.require_within_roots(path))?;
        let locked = self.enter_with(&link, call.sandbox, &call.roots).await?;
        self.require_within_roots(&locked.sandbox().workspace)?;
        locked.require_room_for_run().await?;
        let scan = async || {
            let present = locked.scan(false).await;
            present.map_err(|error| error.context("cannot take the opening checkpoint"))
        };
        let mut present = scan().await?;
        // A write broker keeps a file that no snapshot has from being destroyed.
        if !call.brokered {
            present.require_stored()?;
        }
        if present.policy.digest != call.policy_digest {
            return Err(Error::conflict("the policy changed while the run was starting")
                .hint("run the command again"));
        }
        let (run, workspace) = (call.run, locked.sandbox().workspace.clone());
        let container = locked.backend().await?.prepare(&call, present.scanned.tree).await?;
        if container.as_ref().is_some_and(|container| container.fresh) {
            present = scan().await?;
        }
        let tree = present.scanned.tree;
        let mut overlapped = Vec::new();
        for other in locked.neighbours().await? {
            if other.sandbox().workspace == workspace && other.entry.is_in_place() {
                overlapped.extend(other.open_runs().await?);
            }
        }
        let oldest = overlapped.into_iter().min_by_key(|open| open.time).map(|open| open.started);
        let (guarded, opening) = tokio::try_join!(
            locked.guards_for(&call, tree),
            locked.record(&present, SnapshotKind::Checkpoint, Some(run)),
        )?;
        if call.detached {
            self.drop_old_output(&link, call.sandbox).await?;
        }
        let processes = [call.supervisor.clone(), call.init.clone()];
        let started = RunStarted {
            run,
            command: cut_short(&call.command),
            cwd: call.cwd,
            service: call.service,
            detached: call.detached,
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
            roots: call.roots,
        };
        self.watched.lock().insert((call.sandbox, run), Some(processes));
        locked.append(&started).await?;
        Ok(Started {
            version: opening.version,
            guards: guarded.guards,
            rules: guarded.rules,
            left_out: guarded.left_out,
            container,
            unwatched: !present.scanned.watched,
            unstored: present.scanned.unstored,
        })
    }

    pub async fn finish_run(self: Arc<Self>, link: Link, call: FinishRun) -> Result<Finished> {
        let locked = self.enter(&link, call.sandbox).await?;
        let run = call.run;
        if call.had_tool_denied {
            self.timelines.hear_of::<ToolDenied>(&link, call.sandbox).await?;
        }
        if let Some(open) = locked.open_runs().await?.into_iter().find(|o| o.started.run == run) {
            let finished = locked.close(open, call).await?;
            self.push_later(&link, locked.sandbox().id, finished.event.version);
            return Ok(finished);
        }
        let ended = |all: &Timeline| all.run(run)?.finished.clone();
        let event = locked.timeline(ended).await?;
        let event = event.ok_or_else(|| Error::not_found(format!("there is no run {run}")))?;
        locked.finished(event, Vec::new()).await
    }
}

impl LockedSandbox<'_> {
    /// What of `tree` the run must not change.
    pub async fn guards_for(&self, run: &StartRun, tree: Dir) -> Result<<Guards as Call>::Reply> {
        let guards = Guards {
            workspace: self.sandbox().workspace.clone(),
            tree,
            protected: run.rules.protected.clone(),
            hooks_paths: run.rules.hooks_paths.clone(),
            brokered: run.brokered,
        };
        let guarded = self.link.call(guards).await?;
        Ok(match self.sandbox().owner {
            Some(_) => Guarded {
                guards: Vec::new(),
                rules: ProtectionRules::hosted(&self.sandbox().workspace),
                ..guarded
            },
            None => guarded,
        })
    }

    async fn require_room_for_run(&self) -> Result<()> {
        let Sandbox { name, owner, settings, .. } = self.sandbox();
        if settings.has_expired() {
            Err(Error::refused(format!("the time of {name} is up")).hint("make another sandbox"))
        } else if settings.paused {
            Err(Error::refused(format!("{name} is paused"))
                .hint("`connect` in an E2B SDK resumes it"))
        } else if owner.is_some() && self.open_runs().await?.len() >= MAX_HOSTED_RUNS {
            Err(Error::refused(format!(
                "{name} has {MAX_HOSTED_RUNS} live runs, which is the limit"
            ))
            .hint("wait for one to end, or `sandkeep stop` it"))
        } else {
            self.runtime.require_disk_room(self.sandbox()).await
        }
    }

    pub async fn finished(
        &self,
        event: RunFinished,
        moved_aside: Vec<HostPath>,
    ) -> Result<Finished> {
        let denials = |all: &Timeline| {
            all.run(event.run).map(|run| (run.all_denied(), run.denied_tools.clone()))
        };
        let (denied, denied_tools) = self.timeline(denials).await?.unwrap_or_default();
        let pieces = |all: &Timeline| all.run(event.run)?.pieces.clone();
        let not_covered = self
            .uncovered(&self.timeline(pieces).await?.unwrap_or_default(), false)
            .await
            .unwrap_or_default();
        let superseded = self.timeline(|all| all.superseded_by(event.run)).await?;
        let turns =
            self.timeline(|all| all.run(event.run).map_or(0, |run| run.turns.len() as u32)).await?;
        Ok(Finished {
            event,
            moved_aside,
            denied,
            denied_tools,
            not_covered,
            superseded,
            review: Default::default(),
            turns,
        })
    }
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
