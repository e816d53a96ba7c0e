//! The users of a gateway: their tokens and quotas.

use std::path::Path;

use sandkeep_types::{Digest, NodeName, SandboxId, SandboxName, Timestamp, UserName};

use crate::event::About;
use crate::{calls, messages};

/// Where a hosted sandbox, which is one that has an owner, sees its workspace. It is also its home.
pub const HOSTED_WORKSPACE: &str = "/home/user";
/// The port inside at which a hosted sandbox serves commands and files, as E2B's `envd` does.
pub const ENVD_PORT: u16 = 49983;
/// In its answer to `/health`: whether any process runs beside it.
pub const HAS_PROCESSES_HEADER: &str = "sandkeep-has-processes";
/// In a sandbox's private directory. A client sends a port as two bytes, and gets one byte once it
/// is connected to that port inside.
pub const PORTS_SOCKET: &str = "ports";
/// Beside it: the variables that the sandbox was made with, which may be secret.
pub const VARIABLES_FILE: &str = "variables";

/// In a node's state directory: it holds the workspaces that the node has made.
pub const WORKSPACES_DIRECTORY: &str = "forks";

/// Starts the name of each directory that a node makes for the user. No sandbox's name has an `@`.
pub fn workspace_prefix(user: &UserName) -> String {
    format!("{user}@")
}

/// Whether `path` is one of the directories that the node with `state_dir` makes for `user`.
pub fn is_place_of(user: &UserName, path: &Path, state_dir: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    path.parent() == Some(&state_dir.join(WORKSPACES_DIRECTORY))
        && name.starts_with(workspace_prefix(user).as_bytes())
}

/// Stands for a user: it has their quota, and the layers that their new sandboxes start with.
pub fn account(user: &UserName) -> About {
    let digest = Digest::of(format!("account of {user}").as_bytes());
    let id = SandboxId(std::array::from_fn(|at| digest.0[at]));
    About { id, name: user.as_str().parse().unwrap_or_else(|_| SandboxName::derive("user", 1)) }
}

messages! {
    /// In its header, `sandbox_id` is the token's id and `sandbox` its user.
    TokenCreated {
        user: UserName,
        /// Of the token, which is stored nowhere.
        hash: Digest,
        read_only: bool,
        expires_at: Option<Timestamp>,
    }
    TokenRevoked {
        /// The restore of a backup revoked it, and not the operator.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        by_restore: bool,
    }

    /// The most that a user's sandboxes may have together. In its header, `sandbox` is the user.
    #[derive(Copy)]
    Quota {
        /// A paused one counts, and so does a destroyed one whose snapshots are kept.
        sandboxes: u64,
        /// This and `memory` count only those that can run.
        cpus: Option<u64>,
        /// Bytes.
        memory: Option<u64>,
        disk: Option<u64>,
    }

    /// Nodes take turns to append this, so that no two give away the same part of a user's quota. In its
    /// header, `sandbox` is the user.
    QuotaClaimed {
        /// The writer's is last. The others were still under way.
        claims: Vec<QuotaClaim>,
    }
    /// A sandbox that a node is about to make or resume.
    QuotaClaim {
        sandbox: SandboxId,
        node: NodeName,
        time: Timestamp,
        cpus: Option<u32>,
        memory: Option<u64>,
        disk: Option<u64>,
    }

    CreateToken { id: SandboxId, token: TokenCreated }
    RevokeToken { id: SandboxId, user: UserName }
    SetQuota { user: UserName, quota: Quota }

    /// The secret from which gateways derive the keys to a sandbox. It stays the same when that moves.
    SandboxKey { sandbox: SandboxId }
}

impl Default for Quota {
    fn default() -> Self {
        Self { sandboxes: 100, cpus: None, memory: None, disk: None }
    }
}

calls! { Policy:
    CreateToken = "create_token" -> ();
    RevokeToken = "revoke_token" -> ();
    SetQuota = "set_quota" -> ();
}

calls! { Runtime:
    SandboxKey = "sandbox_key" -> Digest;
}
