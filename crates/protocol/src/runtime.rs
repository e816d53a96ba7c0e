//! Requests to a node's runtime service.

pub use sandkeep_plan::Strategy;

mod choices;
mod methods;

pub use self::choices::{BackendKind, Between, Disposal, Steps};

use std::net::SocketAddr;
use std::time::SystemTime;

use sandkeep_execution::{End, ProcessId};
use sandkeep_journal::{CopyQuestion, Fingerprint};
use sandkeep_policy_formats::Difference;
use sandkeep_protect::{Guard, ProtectionRules};
use sandkeep_timeline::{Scope, Undone};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{
    Digest, Error, HostPath, Label, NodeName, RelPath, RunId, SandboxId, SandboxName, Timestamp,
    UserName, Version,
};

use crate::container::{Needs, NewContainer, ReadyContainer};
use crate::event::{Egress, Grants, RunFinished, WorkspaceRules};
use crate::guard::ToolUse;
use crate::policy::Revision;
use crate::review::Review;
use crate::settings::Settings;
use crate::snapshot::{Counted, Inspected, Notes, Scanned, Snapshot, Verified};
use crate::{CallOutcome, calls, messages};

messages! {
    /// Tells a directory from another that later takes its path.
    #[derive(Copy, PartialEq, Eq)]
    Identity { inode: u64, born: Option<SystemTime> }

    Sandbox {
        id: SandboxId,
        name: SandboxName,
        workspace: HostPath,
        backend: BackendKind,
        strategy: Strategy,
        node: NodeName,
        created_at: Timestamp,
        /// Only its snapshots are left.
        destroyed: bool,
        #[serde(default)]
        owner: Option<UserName>,
        /// How often it has changed nodes.
        #[serde(default)]
        moves: u32,
        #[serde(flatten)]
        settings: Settings,
    }

    /// The newest sandbox of this name that has not been purged, or else the one with this id.
    Named { name: SandboxName }

    /// The sandbox of the first of `directories` that has one. Paths have no links in them.
    Locate {
        directories: Vec<HostPath>,
        /// Where to make one if there is none.
        or_create: Option<NewWorkspace>,
    }
    NewWorkspace {
        path: HostPath,
        /// The caller's home directory, which cannot be a workspace.
        home: Option<HostPath>,
    }

    Create {
        name: SandboxName,
        workspace: NewWorkspace,
        container: Option<NewContainer>,
        #[serde(default)]
        settings: Settings,
    }

    /// One page of the sandboxes on every node, by id. An empty one is the end.
    ListSandboxes { after: Option<SandboxId> }

    Destroy { sandbox: SandboxId, purge: bool, #[serde(default)] workspace: Disposal }

    /// The sandboxes whose denies hold in this one too.
    Kin { sandbox: SandboxId }
    Relatives {
        /// Those whose workspaces hold this one's.
        enclosing: Vec<Sandbox>,
        /// The workspaces that it is a copy of, directly or not.
        origins: Vec<HostPath>,
    }

    /// Where this node keeps a sandbox's private home and caches.
    PrivateDir { sandbox: SandboxId }
    Private {
        path: HostPath,
        state_dir: HostPath,
        /// The answer waited for a restore, which may have changed the policy.
        #[serde(default)]
        waited: bool,
        /// Where the runs of a fork see its workspace.
        seen_at: Option<HostPath>,
    }

    /// Takes the opening checkpoint. The caller is a supervisor on this node.
    StartRun {
        sandbox: SandboxId,
        run: RunId,
        rules: WorkspaceRules,
        command: Vec<String>,
        cwd: HostPath,
        service: bool,
        #[serde(default)]
        detached: bool,
        /// Of the policy that the caller built the sandbox from. Another is a conflict.
        policy_digest: Digest,
        keep_absent: Vec<HostPath>,
        grants: Grants,
        supervisor: ProcessId,
        /// In a container, the supervisor again.
        init: ProcessId,
        container: Option<Needs>,
        /// A write broker records the run's writes, in a directory that the caller has made.
        #[serde(default)]
        brokered: bool,
        /// What it may write beside the workspace, and snapshots are to hold.
        #[serde(default)]
        roots: Vec<HostPath>,
    }
    Started {
        version: Version,
        guards: Vec<Guard>,
        /// What the write broker is to hold.
        #[serde(default)]
        rules: ProtectionRules,
        /// The first of the directories that snapshots leave out, such as build caches.
        #[serde(default)]
        left_out: Vec<RelPath>,
        container: Option<ReadyContainer>,
        /// Each checkpoint has to look at every file.
        #[serde(default)]
        unwatched: bool,
        /// The first of the files that there was no room for.
        #[serde(default)]
        unstored: Vec<RelPath>,
    }

    /// Takes the closing checkpoint. It may be sent again.
    FinishRun {
        sandbox: SandboxId,
        run: RunId,
        end: Option<End>,
        /// The watcher may have missed a change.
        full_scan: bool,
        /// The guard denied a call, and the reply is to list it.
        had_tool_denied: bool,
    }
    Finished {
        #[serde(flatten)]
        event: RunFinished,
        /// Where paths that were to stay absent have been moved.
        moved_aside: Vec<HostPath>,
        denied: Vec<Denied>,
        denied_tools: Vec<ToolUse>,
        /// The first of the paths that it wrote and that no snapshot has, but for build caches.
        #[serde(default)]
        not_covered: Vec<RelPath>,
        /// The first of its protected paths of which an earlier run's version was still waiting.
        #[serde(default)]
        superseded: Vec<(RelPath, RunId)>,
        /// Only for whoever finishes the run.
        #[serde(default)]
        review: Review,
        /// How many prompts it was given.
        #[serde(default)]
        turns: u32,
    }

    /// Takes a checkpoint and opens a step. The reply is the call's place among those of its run.
    BeginCall {
        sandbox: SandboxId,
        run: RunId,
        key: String,
        tool: String,
        argument: String,
        paths: Option<Vec<RelPath>>,
        /// It neither writes nor connects, so it need not wait for its checkpoint.
        #[serde(default)]
        only_reads: bool,
    }

    /// Closes the step with this key, with a checkpoint. If it is closed, it gets what it wrote since.
    EndCall {
        sandbox: SandboxId,
        run: RunId,
        key: String,
        #[serde(default)]
        outcome: CallOutcome,
    }

    /// Which files does the run's last checkpoint have whole? It waits for no lock.
    CheckCopies { sandbox: SandboxId, run: RunId, question: CopyQuestion }

    /// Puts a supervisor's verdicts on record, in order.
    ReportEgress { sandbox: SandboxId, verdicts: Vec<Egress> }
    ReportKeyUse { sandbox: SandboxId, used: crate::keys::KeyUsed }
    /// The first of several equal denials. A run keeps its first hundred kinds; the log has all.
    Denied {
        #[serde(flatten)]
        egress: Egress,
        count: u64,
    }

    RunSummary { run: RunId, command: Vec<String>, service: bool }

    /// Has a live run offer a port on a free one of the node's loopback.
    PublishPort { run: RunId, port: u16 }

    /// Returns once each live run goes by the sandbox's newest layers, or has failed to.
    Enforce { sandbox: SandboxId }
    Enforced {
        #[serde(flatten)]
        run: RunSummary,
        error: Option<Error>,
    }

    TakeSnapshot {
        sandbox: SandboxId,
        label: Option<Label>,
        /// What every run may write beside the workspace.
        #[serde(default)]
        roots: Vec<HostPath>,
    }

    /// A snapshot that expires, and that a restore does not take for the user's.
    TakeCheckpoint {
        sandbox: SandboxId,
        label: Option<Label>,
        /// What every run may write beside the workspace.
        #[serde(default)]
        roots: Vec<HostPath>,
    }

    DeleteSnapshot { sandbox: SandboxId, name: String }

    /// Applies retention to every sandbox on the node, and frees the space.
    Prune {}
    Pruned { snapshots: u64, freed_bytes: u64, stored_bytes: u64 }

    /// Verifies the store, and stores again what is damaged and a workspace still has.
    Heal { sandbox: Option<SandboxId> }

    /// One page of steps, oldest first. An empty one is the end.
    Log {
        sandbox: SandboxId,
        run: Option<String>,
        /// Only the steps since so many of the newest runs began, which are at least as many.
        newest: Option<u64>,
        skip: u64,
    }
    Step {
        run: RunId,
        command: Vec<String>,
        /// Both are there for a tool call.
        tool: Option<String>,
        argument: Option<String>,
        started_at: Timestamp,
        exit_code: Option<u8>,
        /// The checkpoints around it. A step that is still open has no second one.
        from: Version,
        version: Option<Version>,
        /// False for what a plain undo passes over: a service's writes, or a gap between calls
        /// whose writer is unknown.
        claimed: bool,
        /// It has all that changed while it was open, whoever changed it.
        #[serde(default)]
        writer_unknown: bool,
        undone: Undone,
        set_aside: Vec<RelPath>,
        denied: Vec<Denied>,
        denied_tools: Vec<ToolUse>,
        /// Of the prompt that it follows, with that prompt's first line.
        turn: Option<u32>,
        prompt: Option<String>,
        outcome: CallOutcome,
        /// The tree from before its run, whose rules say what git ignores.
        rules: Option<Dir>,
        /// Which of the changes between its trees are its own.
        scope: Scope,
        /// The workspace without it and with it. Absent once a checkpoint has been pruned.
        trees: Option<[Dir; 2]>,
        /// What of the container it changed: `/` for the root filesystem, and volumes by their place.
        #[serde(default)]
        container: Vec<HostPath>,
        /// What it wrote to and no snapshot has, such as a build cache.
        #[serde(default)]
        not_covered: Vec<RelPath>,
    }

    Compare { sandbox: SandboxId, between: Between }
    /// `rules` is as for a [`Step`].
    Compared { trees: [Dir; 2], scope: Scope, rules: Dir }

    InspectSandbox {
        sandbox: SandboxId,
        protected: Vec<RelPath>,
        /// As in [`WorkspaceRules`].
        #[serde(default)]
        hooks_paths: Vec<String>,
        /// What every run may write beside the workspace.
        #[serde(default)]
        roots: Vec<HostPath>,
    }
    Condition {
        scanned: Scanned,
        inspected: Inspected,
        guards: Vec<Guard>,
        policy: Revision,
        live_runs: Vec<RunId>,
        /// What [`Accept`] can bring in.
        set_aside: Vec<RelPath>,
    }

    Undo {
        sandbox: SandboxId,
        steps: Steps,
        paths: PathSet,
        all: bool,
        force: bool,
        dry_run: bool,
        /// Revert files whose writer is unknown, too. `paths` or `force` say the same.
        #[serde(default)]
        confirmed: bool,
    }

    Redo { sandbox: SandboxId, force: bool, dry_run: bool }

    RestoreSnapshot {
        sandbox: SandboxId,
        snapshot: Option<String>,
        dry_run: bool,
        /// Its root filesystem and volumes stay as they are.
        #[serde(default)]
        keeps_container: bool,
    }

    /// Restores a snapshot of `sandbox`, which may be another node's, into a sandbox on this node.
    Fork {
        sandbox: SandboxId,
        snapshot: Option<String>,
        /// Take a checkpoint now, in place of `snapshot`.
        of_present: bool,
        /// With `of_present`, the files to give it in place of the present ones.
        tree: Option<Dir>,
        name: SandboxName,
        /// Absent: a directory of the node's choosing.
        workspace: Option<NewWorkspace>,
        /// That directory, if the node has made it already.
        #[serde(default)]
        reserved: Option<HostPath>,
        /// The sandbox may exist, or the directory have files.
        force: bool,
        dry_run: bool,
        /// With `of_present`: what every run may write beside the workspace.
        #[serde(default)]
        roots: Vec<HostPath>,
        /// With `of_present`: the `sandkeep.yaml` that a worktree has its repository's trust for.
        #[serde(default)]
        trusted: Option<Digest>,
        /// For a new sandbox.
        #[serde(default)]
        settings: Settings,
    }

    /// Merges a fork into its source.
    Apply { fork: SandboxId, force: bool, dry_run: bool }

    /// Brings in what a run wrote to protected paths.
    Accept {
        sandbox: SandboxId,
        paths: Vec<RelPath>,
        /// The start of a run's id. Absent: the newest that wrote each path.
        #[serde(default)]
        run: Option<String>,
        force: bool,
        dry_run: bool,
    }

    Rebuild {
        sandbox: SandboxId,
        /// A container sandbox needs it: its definition, resolved anew.
        container: Option<NewContainer>,
    }

    /// What a pass through the restore path did, or with `dry_run` would do.
    Restored {
        sandbox: Sandbox,
        /// The snapshot that was restored, or the oldest that an undo went back to.
        snapshot: Option<Version>,
        /// The turn that was reverted, if one was asked for.
        turn: Option<u32>,
        /// How many turns the reverted runs have.
        prompts: u32,
        /// The runs that were reverted.
        runs: Vec<RunId>,
        /// Of the newest of them.
        command: Vec<String>,
        /// The workspace before and after.
        trees: [Dir; 2],
        changed: Counted,
        notes: Notes,
        /// Changes that no step claims or that a service made, and that stay.
        unclaimed: Vec<RelPath>,
        /// Some of what an undo reverts may be the user's own work.
        #[serde(default)]
        writer_unknown: bool,
        policy: Difference,
        /// As for [`Step`].
        #[serde(default)]
        container: Vec<HostPath>,
        /// What had to come from another node.
        #[serde(default)]
        moved_bytes: u64,
        /// The runs that were live while the policy changed.
        enforced: Vec<Enforced>,
        /// Snapshots of before and after. Absent if nothing was done.
        safety: Option<Version>,
        version: Option<Version>,
    }
}

calls! { Runtime:
    Named = "named" -> Sandbox;
    Locate = "locate" -> Option<Sandbox>;
    Create = "create" -> Sandbox;
    ListSandboxes = "list" -> Vec<Sandbox>;
    Destroy = "destroy" -> ();
    Kin = "kin" -> Relatives;
    PrivateDir = "private_dir" -> Private;
    StartRun = "start_run" -> Started;
    FinishRun = "finish_run" -> Finished;
    BeginCall = "begin_call" -> u32;
    EndCall = "end_call" -> ();
    CheckCopies = "check_copies" -> Vec<Fingerprint>;
    ReportEgress = "report_egress" -> ();
    ReportKeyUse = "report_key_use" -> ();
    PublishPort = "publish_port" -> SocketAddr;
    Enforce = "enforce" -> Vec<Enforced>;
    TakeSnapshot = "take_snapshot" -> Snapshot;
    TakeCheckpoint = "take_checkpoint" -> Snapshot;
    DeleteSnapshot = "delete_snapshot" -> Snapshot;
    Prune = "prune" -> Pruned;
    Heal = "heal" -> Verified;
    Log = "log" -> Vec<Step>;
    Compare = "compare" -> Option<Compared>;
    InspectSandbox = "status" -> Condition;
    Undo = "undo" -> Restored;
    Redo = "redo" -> Restored;
    RestoreSnapshot = "restore" -> Restored;
    Fork = "fork" -> Restored;
    Apply = "apply" -> Restored;
    Accept = "accept" -> Restored;
    Rebuild = "rebuild" -> Restored;
}
