//! Events and requests about the log itself. Their header's `sandbox` means nothing.

use sandkeep_types::Timestamp;

use crate::messages;

messages! {
    /// From now on new sandboxes are spread over this many streams.
    LogSplit { streams: u8 }

    /// A node is about to delete events that are past their retention.
    LogPruned {
        /// They are all older than this.
        before: Timestamp,
        events: u64,
    }
}
