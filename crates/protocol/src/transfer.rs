//! Requests to the snapshot service that move objects through the cluster's object store.

use sandkeep_types::{Digest, HostPath, NodeName, ParcelId, SandboxId, Version};

use crate::event::About;
use crate::snapshot::Snapshot;
use crate::{Dir, calls, messages};

messages! {
    /// Some of what this node lacks of these trees. Ask until it is nothing.
    Missing { trees: Vec<Dir> }
    /// Listings come before any content, since they say what else is needed.
    WantedObjects { are_listings: bool, digests: Vec<Digest> }

    /// Packs these objects for another node.
    Dispatch { wanted: WantedObjects }
    Parcels { node: NodeName, ids: Vec<ParcelId> }

    /// Stores what is wanted of these parcels, and returns the size of those that it had to read.
    Receive {
        wanted: WantedObjects,
        parcels: Parcels,
        /// They were packed for this request alone.
        discard: bool,
    }

    /// Stores a directory with nothing left out but sockets and devices, or fails.
    ImportDirectory { directory: HostPath }

    /// Has the service learn of all snapshots of another node's sandbox, as it must before it gets that.
    CatchUp { sandbox: SandboxId }

    /// Packs what this node has not pushed yet.
    PushObjects { sandbox: About, snapshot: Snapshot, image: Option<Dir> }

    SnapshotPushed {
        version: Version,
        /// A container's image, as a tree with one tar file.
        image: Option<Dir>,
        /// Between them they have every object.
        parcels: Parcels,
        /// The size of those that are new.
        sent_bytes: u64,
    }
}

calls! { Snapshot:
    Missing = "missing" -> WantedObjects;
    Dispatch = "dispatch" -> Parcels;
    Receive = "receive" -> u64;
    ImportDirectory = "import_directory" -> Dir;
    CatchUp = "catch_up" -> ();
    PushObjects = "push" -> SnapshotPushed;
}
