//! Requests that make a backup, and put one back.

use sandkeep_types::{
    Digest, Error, HostPath, NodeName, SandboxId, SandboxName, StreamId, Timestamp, Version,
};
use serde_bytes::ByteBuf;

use crate::{Dir, calls, messages};

/// The most bytes of objects in one message.
pub const OBJECT_BYTES: usize = 768 << 10;

messages! {
    /// Keeps every object in the store, for a minute or until it is released.
    KeepObjects { holder: StreamId, releases: bool }

    /// As many of these as fit one message. The first is read from `offset` on.
    ReadObjects { digests: Vec<Digest>, offset: u64 }
    /// An object, or a part of one.
    ObjectPart {
        /// Absent: it is missing or damaged.
        bytes: Option<ByteBuf>,
        /// The next part goes on with the same object.
        has_more: bool,
    }

    /// A last part that has more is kept for this holder's next request.
    WriteObjects { holder: StreamId, are_listings: bool, parts: Vec<ObjectPart> }

    /// Takes a checkpoint, and stores the private directories.
    ExportSandbox { sandbox: SandboxId }
    /// A sandbox at one moment.
    ExportedSandbox {
        sandbox: SandboxId,
        name: SandboxName,
        node: NodeName,
        state_dir: HostPath,
        workspace: HostPath,
        time: Timestamp,
        /// Its newest event at that moment.
        seq: u64,
        /// The snapshot that has its workspace, with its tree. Absent if it has no workspace.
        files: Option<(Version, Dir)>,
        private: Vec<(HostPath, Dir)>,
        /// What it needs beside its snapshots: the bases of merges, and its volumes.
        kept: Vec<Dir>,
        /// Why something is left out, or is not as it is now.
        faults: Vec<Error>,
    }

    /// Writes a directory of a backup, unless it has files. Returns whether it is now the backup's.
    FillDirectory {
        /// If it lies in the state directory `state_dir`, its place in this node's is meant.
        directory: HostPath,
        state_dir: HostPath,
        tree: Dir,
    }

    /// Gives this node's engine an image, from a tree that `ExportImage` made.
    LoadImage { image: String, tree: Dir }

    /// Makes a sandbox of a restored log this node's, with the directory that is now at its path.
    Reinstate { exported: ExportedSandbox }
}

calls! { Snapshot:
    KeepObjects = "keep_objects" -> ();
    ReadObjects = "read_objects" -> Vec<ObjectPart>;
    WriteObjects = "write_objects" -> ();
}

calls! { Runtime:
    ExportSandbox = "export_sandbox" -> ExportedSandbox;
    FillDirectory = "fill_directory" -> bool;
    LoadImage = "load_image" -> ();
    Reinstate = "reinstate" -> ();
}
