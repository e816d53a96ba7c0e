//! The events of the log.

use std::time::Duration;

use sandkeep_execution::{End, ProcessId};
use sandkeep_policy::{Denial, LayerName, PathPattern, RuleRef};
use sandkeep_timeline::{Action, Piece};
use sandkeep_tree::Dir;
use sandkeep_types::{
    ApprovalId, Digest, Error, HostPath, NodeName, RelPath, RestoreId, Result, RunId, SandboxId,
    SandboxName, Timestamp, TraceId, UserName, Version,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::container::{ContainerChanged, ContainerState};
use crate::guard::{Approval, ToolUse};
use crate::keys::KeyUsed;
use crate::log::{LogPruned, LogRestored, LogSplit};
use crate::moves::SandboxMoved;
use crate::node::{NodeChanged, NodeStarted};
use crate::plan::{PlanMoved, PlanStarted, PlanStepFinished, PlanStepStarted};
use crate::policy::Revision;
use crate::runtime::{BackendKind, Identity};
use crate::settings::Settings;
use crate::snapshot::Manifest;
use crate::transfer::SnapshotPushed;
use crate::turns::{ConversationChosen, TurnStarted};
use crate::users::{Quota, QuotaClaimed, TokenCreated, TokenRevoked};
use crate::{CallOutcome, Cause, Service, decode, encode, messages};

/// The version of the envelope and of all data in it.
pub const FORMAT: u32 = 1;

messages! {
    /// Which sandbox an event is about.
    About { id: SandboxId, name: SandboxName }

    /// Who wrote an event, and when.
    Header {
        format: u32,
        time: Timestamp,
        sandbox_id: SandboxId,
        sandbox: SandboxName,
        node: NodeName,
        #[serde(rename = "type")]
        kind: String,
        /// The same for all that one command caused.
        trace: Option<TraceId>,
        /// The user who caused it through a gateway. Null for anybody else, and for what a service does unasked.
        #[serde(default)]
        caller: Option<UserName>,
    }

    NameClaimed {}

    SandboxCreated {
        workspace: HostPath,
        identity: Identity,
        backend: BackendKind,
        #[serde(default)]
        owner: Option<UserName>,
        #[serde(default)]
        settings: Settings,
    }

    SandboxDestroyed {
        purged: bool,
        /// Its workspace, which Sandkeep had made, went with it.
        #[serde(default)]
        workspace_deleted: bool,
        /// Its node was forgotten, and it could not be brought back.
        #[serde(default)]
        lost: bool,
    }

    /// The workspace was found at another path, or a restore made a new one at the old path.
    WorkspaceAdopted { identity: Identity, moved_to: Option<HostPath> }

    PolicyTrusted { digest: Option<Digest> }

    /// One verdict of a run's proxy. It has no header, query or body.
    Egress {
        run: RunId,
        host: String,
        /// Absent for a lookup, unless the program's command line shows it.
        port: Option<u16>,
        /// Where the name led, if it was denied for that private address.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<String>,
        /// Both are there where the request was inspected.
        method: Option<String>,
        path: Option<String>,
        /// Known only where a rule has `binaries`.
        program: Option<HostPath>,
        rule: Option<RuleRef>,
        /// Why the policy is against it.
        denial: Option<Denial>,
        /// It passed in spite of `denial`, since that rule only audits.
        audited: bool,
    }

    SnapshotPruned { versions: Vec<Version> }

    RunStarted {
        run: RunId,
        /// Cut short, and with control characters escaped.
        command: Vec<String>,
        cwd: HostPath,
        service: bool,
        /// It was started with `--detach`.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        detached: bool,
        /// The opening checkpoint, and its tree.
        version: Version,
        tree: Dir,
        /// The opening tree of the oldest run that this one overlaps.
        baseline: Option<Dir>,
        policy_digest: Digest,
        rules: WorkspaceRules,
        /// Paths outside the workspace that the run must not leave behind.
        keep_absent: Vec<HostPath>,
        grants: Grants,
        supervisor: ProcessId,
        init: ProcessId,
        /// A write broker tells its writes from everybody else's. Otherwise the writer is unknown.
        #[serde(default)]
        brokered: bool,
        /// What it may write beside the workspace, and snapshots hold.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        roots: Vec<HostPath>,
    }

    /// What a run may not write in its workspace.
    #[derive(Default)]
    WorkspaceRules {
        protected: Vec<RelPath>,
        denied: Vec<PathPattern>,
        /// What `~` means in those patterns.
        home: Option<HostPath>,
        /// Each relative `core.hooksPath` of the user's global and system git config.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        hooks_paths: Vec<String>,
    }

    /// What one run was given beyond its policy.
    #[derive(Default)]
    Grants {
        read: Vec<HostPath>,
        write: Vec<HostPath>,
        sockets: Vec<HostPath>,
        /// Only the names.
        env: Vec<String>,
        /// From `--preset`, `--allow`, `--secret` and a trusted `sandkeep.yaml`.
        layers: Vec<LayerName>,
    }

    RunFinished {
        run: RunId,
        /// Absent if the supervisor died, or the sandbox could not be built.
        end: Option<End>,
        exit_code: Option<u8>,
        /// `stop` or `destroy --force` asked it to end.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        stopped: bool,
        duration: Duration,
        /// The closing checkpoint.
        version: Version,
        /// Changed paths outside git directories, and within them.
        files: u64,
        git_files: u64,
        set_aside: Vec<RelPath>,
        /// Another sandbox ran in the same workspace meanwhile.
        shared: bool,
        /// Nobody saw it end, and it was closed so much later that the user may have worked meanwhile.
        #[serde(default)]
        late: bool,
        /// The opening checkpoint could no longer be read, so all in the workspace counts as new.
        #[serde(default)]
        damaged: bool,
        /// What of the container changed: `/` for the root filesystem, and volumes by their place.
        #[serde(default)]
        container: Vec<HostPath>,
        /// Its pieces have all that it wrote. Otherwise the writer of what changed is unknown.
        #[serde(default)]
        attributed: bool,
        #[serde(default)]
        writes: Option<Writes>,
        #[serde(default)]
        held: Option<Held>,
    }

    /// What a checkpoint took from a write broker's journal. Its snapshot keeps the pieces' trees.
    Writes {
        /// How much of the journal has been read.
        offset: u64,
        /// What the scan found, which the journal's next records refer to.
        tree: Dir,
        /// Oldest first.
        pieces: Vec<Piece>,
    }

    /// What a run wrote to protected paths, which never reached the workspace. The closing checkpoint
    /// keeps it.
    Held {
        /// Only those paths, as the user had them and as the run left them.
        trees: [Dir; 2],
        /// Those that differ, or their directories if they are too many.
        paths: Vec<RelPath>,
    }

    /// A checkpoint of a live run that opens or closes no step, such as before an undo.
    RunCheckpointed { run: RunId, version: Version, writes: Writes }

    /// A tool call is about to run.
    StepStarted {
        run: RunId,
        /// Its place among the run's calls, from 0.
        call: u32,
        key: String,
        tool: String,
        argument: String,
        /// The files that it says it writes. Absent: it names none.
        paths: Option<Vec<RelPath>>,
        version: Version,
        /// What the run wrote before it.
        #[serde(default)]
        writes: Option<Writes>,
    }

    StepFinished {
        run: RunId,
        call: u32,
        version: Version,
        #[serde(default)]
        writes: Option<Writes>,
        /// `failed`, `interrupted`, `refused`, or `unfinished` if the agent has not said that it ended. Absent otherwise.
        #[serde(default, skip_serializing_if = "CallOutcome::is_done")]
        outcome: CallOutcome,
    }

    /// A call that was closed as `unfinished` has ended after all.
    StepEndedLate { run: RunId, call: u32, outcome: CallOutcome }

    ApprovalSettled { id: ApprovalId, settlement: Settlement }

    /// The intent. It holds all that is needed to finish after a crash.
    RestoreStarted {
        restore: RestoreId,
        action: Action,
        safety: Version,
        /// What the workspace holds, and what it is to hold.
        from: Dir,
        to: Dir,
        /// The layers to end with, if they are to change.
        policy: Option<Revision>,
        /// The container as it is, and as it is to be, if it is to be replaced.
        container: Option<Box<[ContainerState; 2]>>,
        /// The run that this is the end of.
        run: Option<RunId>,
        /// Those that the two trees have beside the workspace.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        roots: Vec<HostPath>,
    }

    /// The restore was rolled back, or given up for another.
    RestoreFailed { restore: RestoreId, error: Error }

    SnapshotRestored {
        restore: RestoreId,
        action: Action,
        safety: Version,
        /// The snapshot of the result.
        version: Version,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EgressAllowed(pub Egress);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EgressDenied(pub Egress);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ToolAllowed(pub ToolUse);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ToolDenied(pub ToolUse);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Settlement {
    Allowed,
    Expired,
    #[serde(other)]
    Denied,
}

impl Egress {
    pub fn is_denied(&self) -> bool {
        self.denial.is_some() && !self.audited
    }
}

/// The `data` of one type of event.
pub trait EventData: Serialize + DeserializeOwned + Send + Sync {
    const TYPE: &'static str;
}

macro_rules! event_types {
    ($($variant:ident($data:ty) = $name:literal by $owner:ident,)*) => {
        /// Each type, the only service that may write it, and the name of its data.
        pub const TYPES: &[(&str, Service, &str)] = &[$(($name, Service::$owner, stringify!($data))),*];

        $(impl EventData for $data {
            const TYPE: &'static str = $name;
        })*

        #[derive(Clone, Debug, Serialize)]
        #[serde(untagged)]
        #[non_exhaustive]
        #[allow(clippy::large_enum_variant, reason = "events are read one at a time")]
        pub enum Data {
            $($variant($data),)*
            /// A type that a later release added.
            Unknown(serde_json::Value),
        }

        impl Data {
            fn decode(kind: &str, payload: &[u8]) -> Result<Self> {
                match kind {
                    $($name => data(payload).map(Self::$variant),)*
                    _ => Ok(Self::Unknown(data(payload).unwrap_or_default())),
                }
            }
        }
    };
}

event_types! {
    NameClaimed(NameClaimed) = "name.claimed" by Runtime,
    NodeStarted(NodeStarted) = "node.started" by Runtime,
    NodeChanged(NodeChanged) = "node.changed" by Runtime,
    SandboxCreated(SandboxCreated) = "sandbox.created" by Runtime,
    SandboxMoved(SandboxMoved) = "sandbox.moved" by Runtime,
    SandboxDestroyed(SandboxDestroyed) = "sandbox.destroyed" by Runtime,
    SettingsChanged(Settings) = "settings.changed" by Runtime,
    WorkspaceAdopted(WorkspaceAdopted) = "workspace.adopted" by Runtime,
    ContainerChanged(ContainerChanged) = "container.changed" by Runtime,
    PolicyChanged(Revision) = "policy.changed" by Policy,
    PolicyTrusted(PolicyTrusted) = "policy.trusted" by Policy,
    TokenCreated(TokenCreated) = "token.created" by Policy,
    TokenRevoked(TokenRevoked) = "token.revoked" by Policy,
    QuotaChanged(Quota) = "quota.changed" by Policy,
    QuotaClaimed(QuotaClaimed) = "quota.claimed" by Runtime,
    EgressAllowed(EgressAllowed) = "egress.allowed" by Runtime,
    EgressDenied(EgressDenied) = "egress.denied" by Runtime,
    SnapshotCreated(Manifest) = "snapshot.created" by Snapshot,
    SnapshotPushed(SnapshotPushed) = "snapshot.pushed" by Snapshot,
    SnapshotPruned(SnapshotPruned) = "snapshot.pruned" by Snapshot,
    RunStarted(RunStarted) = "run.started" by Runtime,
    RunFinished(RunFinished) = "run.finished" by Runtime,
    RunCheckpointed(RunCheckpointed) = "run.checkpointed" by Runtime,
    StepStarted(StepStarted) = "step.started" by Runtime,
    StepFinished(StepFinished) = "step.finished" by Runtime,
    StepEndedLate(StepEndedLate) = "step.ended_late" by Runtime,
    TurnStarted(TurnStarted) = "turn.started" by Runtime,
    ConversationChosen(ConversationChosen) = "turn.conversation_chosen" by Runtime,
    KeyUsed(KeyUsed) = "key.used" by Runtime,
    ToolAllowed(ToolAllowed) = "tool.allowed" by Guard,
    ToolDenied(ToolDenied) = "tool.denied" by Guard,
    ApprovalRequested(Approval) = "approval.requested" by Guard,
    ApprovalSettled(ApprovalSettled) = "approval.settled" by Guard,
    PlanStarted(PlanStarted) = "plan.started" by Runtime,
    PlanMoved(PlanMoved) = "plan.moved" by Runtime,
    PlanStepStarted(PlanStepStarted) = "plan.step_started" by Runtime,
    PlanStepFinished(PlanStepFinished) = "plan.step_finished" by Runtime,
    RestoreStarted(RestoreStarted) = "restore.started" by Runtime,
    RestoreFailed(RestoreFailed) = "restore.failed" by Runtime,
    SnapshotRestored(SnapshotRestored) = "snapshot.restored" by Runtime,
    LogSplit(LogSplit) = "log.split" by Policy,
    LogPruned(LogPruned) = "log.pruned" by Snapshot,
    LogRestored(LogRestored) = "log.restored" by Snapshot,
}

/// An event as read from the log.
#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub seq: u64,
    #[serde(flatten)]
    pub header: Header,
    pub data: Data,
}

impl Event {
    pub fn decode(seq: u64, payload: &[u8]) -> Result<Self> {
        let damaged = |cause| Error::damaged(format!("event {seq} cannot be read: {cause}"));
        let header: Header = decode(payload).map_err(damaged)?;
        if header.format > FORMAT {
            return Err(Error::refused(format!("a newer Sandkeep wrote event {seq}"))
                .hint("upgrade Sandkeep"));
        }
        Ok(Self { seq, data: Data::decode(&header.kind, payload).map_err(damaged)?, header })
    }
}

/// The payload of a new event.
pub fn envelope<D: EventData>(
    about: &About,
    node: &NodeName,
    cause: &Cause,
    data: &D,
) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Envelope<'a, D> {
        #[serde(flatten)]
        header: Header,
        data: &'a D,
    }
    let header = Header {
        format: FORMAT,
        time: Timestamp::now(),
        sandbox_id: about.id,
        sandbox: about.name.clone(),
        node: node.clone(),
        kind: D::TYPE.to_owned(),
        trace: cause.trace,
        caller: cause.caller.clone(),
    };
    encode(&Envelope { header, data })
}

/// The `data` of an event whose type is known.
pub fn data<D: DeserializeOwned>(payload: &[u8]) -> Result<D> {
    #[derive(Deserialize)]
    struct Body<D> {
        data: D,
    }
    decode::<Body<D>>(payload).map(|body| body.data)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written<D: EventData>(data: &D) -> Event {
        let about = About { id: SandboxId([7; 12]), name: "app".parse().unwrap() };
        Event::decode(
            5,
            &envelope(&about, &"n1".parse().unwrap(), &Cause::default(), data).unwrap(),
        )
        .unwrap()
    }

    #[test]
    fn an_event_has_the_fields_that_scripts_read() {
        let destroyed = SandboxDestroyed { purged: true, workspace_deleted: false, lost: false };
        let json = serde_json::to_value(written(&destroyed)).unwrap();
        assert_eq!(json["seq"], 5);
        assert_eq!(json["sandbox"], "app");
        assert_eq!(json["type"], "sandbox.destroyed");
        assert_eq!(json["data"]["purged"], true);
        assert!(json["time"].as_str().unwrap().ends_with('Z'));
    }

    #[test]
    fn a_type_from_a_later_release_is_passed_on() {
        #[derive(Serialize, Deserialize)]
        struct Later {
            answer: u8,
        }
        impl EventData for Later {
            const TYPE: &'static str = "later.type";
        }
        assert!(matches!(written(&Later { answer: 1 }).data, Data::Unknown(v) if v["answer"] == 1));
    }
}
