//! Requests to the guard service.

use std::time::Duration;

use sandkeep_agents::ToolCall;
use sandkeep_policy::{Denial, Destination, RuleRef};
use sandkeep_policy_formats::Stack;
use sandkeep_types::{AgentName, ApprovalId, HostPath, RunId, SandboxId, SandboxName, Timestamp};
use serde::{Deserialize, Serialize};

use crate::event::{About, Settlement};
use crate::{calls, messages};

/// What a run finds at a path and beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathAccess {
    Readable,
    Writable,
    /// A directory of its own where the host has another, such as `/tmp`.
    Private,
    PrivateHome,
    #[serde(other)]
    Nothing,
}

messages! {
    /// Gives a verdict and puts it on record. An ask is settled before this returns.
    Judge {
        sandbox: About,
        call: ToolCall,
        /// The policy but for the sandbox's own layers, which the guard reads from the log.
        stack: Stack,
        /// Absent for a hook that is used alone.
        confined: Option<Confined>,
        /// How long an ask may wait for its answer.
        patience: Duration,
    }
    Confined {
        run: RunId,
        #[serde(rename = "sights")]
        access_map: Vec<(HostPath, PathAccess)>,
        /// A write broker holds what the run writes to a protected path, so that is allowed.
        #[serde(default)]
        brokered: bool,
    }

    /// One verdict on a tool call.
    ToolUse {
        run: Option<RunId>,
        agent: AgentName,
        tool: String,
        argument: String,
        rule: Option<RuleRef>,
        denial: Option<Denial>,
        approval: Option<ApprovalId>,
    }

    /// A call that waits for a person. For connections, `agent` is `sandkeep` and `tool` is `connect`.
    Approval {
        id: ApprovalId,
        sandbox_id: SandboxId,
        sandbox: SandboxName,
        run: Option<RunId>,
        agent: AgentName,
        tool: String,
        argument: String,
        /// Each simple command that the rule asks about, since `argument` is cut short.
        commands: Vec<String>,
        rule: RuleRef,
        reason: Option<String>,
        expires_at: Timestamp,
        /// Each `HOST:PORT` that a connection waits for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        destinations: Vec<Destination>,
    }

    /// Puts it on record, and returns its answer.
    AwaitApproval { approval: Approval }

    /// Those of every sandbox that still wait, oldest first.
    Approvals {}

    /// By a prefix of the id. The first answer counts.
    Settle { id: String, allow: bool }
}

calls! { Guard:
    Judge = "judge" -> Option<Denial>;
    AwaitApproval = "await_approval" -> Settlement;
    Approvals = "approvals" -> Vec<Approval>;
    Settle = "settle" -> Approval;
}
