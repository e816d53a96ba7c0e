//! Events and requests about the log itself. Their header's `sandbox` means nothing.

use sandkeep_types::{SandboxId, Timestamp};

use crate::{calls, messages};

messages! {
    /// From now on new sandboxes are spread over this many streams.
    LogSplit { streams: u8 }

    /// A node is about to delete events that are past their retention.
    LogPruned {
        /// They are all older than this.
        before: Timestamp,
        events: u64,
    }

    /// The events before this one were put back from a backup.
    LogRestored {
        /// The id of the log that they were in.
        log: String,
        backup_time: Timestamp,
    }

    /// Applies the node's retention to the events of these sandboxes, and of those that it has purged.
    ExpireEvents { sandboxes: Vec<SandboxId>, of_purged: bool }
}

calls! { Snapshot:
    ExpireEvents = "expire_events" -> u64;
}
