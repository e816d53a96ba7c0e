//! Requests to a node's snapshot service.
//!
//! A tree that is in no manifest lasts only until the next prune, which runtime keeps out while it
//! works with one. The empty tree is always there.

mod methods;

use sandkeep_journal::{CopyQuestion, Fingerprint};
use sandkeep_policy::PathPattern;
use sandkeep_protect::{Guard, ProtectionRules};
use sandkeep_timeline::{Piece, SnapshotKind, Style};
use sandkeep_tree::{Dir, PathSet, Skip};
use sandkeep_types::{
    Digest, HostPath, Label, RelPath, RestoreId, RunId, SandboxId, SnapshotId, Timestamp, Version,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::container::{ContainerState, Contents, Creation};
use crate::event::{About, Held, WorkspaceRules};
use crate::policy::Revision;
use crate::{calls, messages};

messages! {
    Snapshot {
        id: SnapshotId,
        version: Version,
        label: Option<Label>,
        kind: SnapshotKind,
        created_at: Timestamp,
        run: Option<RunId>,
        policy_digest: Digest,
        tree: Dir,
        container: Option<Box<Contents>>,
        /// Other trees that stay in the store as long as it does: a run's pieces and held files.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        kept: Vec<Dir>,
        /// The roots that its tree has beside the workspace.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        roots: Vec<HostPath>,
    }

    /// The data of `snapshot.created`: all that a restore needs beside the objects.
    Manifest {
        #[serde(flatten)]
        snapshot: Snapshot,
        /// The patterns that were left out. What they matched is marked in the tree too.
        exclusions: Vec<PathPattern>,
        policy: Revision,
        creation: Option<Creation>,
        /// Its tree has the files' attributes. Otherwise a restore leaves those as they are.
        #[serde(default)]
        has_attributes: bool,
    }

    /// Stores a file of the node, and answers with a tree that holds it alone under that name.
    Import { file: HostPath }

    /// Stores the workspace's objects. It writes no event.
    Scan {
        sandbox: SandboxId,
        workspace: HostPath,
        /// Look at every entry, not only at what the watcher saw.
        full: bool,
        /// Nothing can exclude these.
        protected: Vec<RelPath>,
        /// No cache tag can exclude what this covers. Absent: the sandbox's newest snapshot.
        previous: Option<Dir>,
        /// The live runs whose brokers may have put mount points into the workspace.
        #[serde(default)]
        live: Vec<Recording>,
        /// The sandbox's other roots. One within another, or within the workspace, adds nothing.
        #[serde(default)]
        roots: Vec<Root>,
    }
    Scanned {
        tree: Dir,
        exclusions: Vec<PathPattern>,
        entries: u64,
        bytes: u64,
        watched: bool,
        /// The first of those. The tree leaves them out, as it does a socket.
        #[serde(default)]
        mount_points: Vec<RelPath>,
        /// Those that the tree has.
        #[serde(default)]
        roots: Vec<HostPath>,
        /// The first of the files that there was no room for.
        #[serde(default)]
        unstored: Vec<RelPath>,
    }
    /// With `is_new`, a root that is too large to cover is refused.
    Root { path: HostPath, is_new: bool }

    /// Where a run's write broker keeps its files.
    Recording { workspace: HostPath, directory: HostPath }

    /// Works out from some bytes of a journal what the run wrote between two scans. Oldest first.
    Fold {
        recording: Recording,
        range: [u64; 2],
        trees: [Dir; 2],
        /// The run died unwatched, so others may have written on in the files that it had open.
        is_end_unseen: bool,
    }

    /// Two trees that differ by what all of these pairs do, which are oldest first.
    Combine { pairs: Vec<[Dir; 2]> }

    /// Stores the protected files of a run that has ended, and removes its mount points.
    ImportHeld { recording: Recording }

    /// Makes a snapshot of a stored tree.
    RecordSnapshot {
        sandbox: About,
        kind: SnapshotKind,
        label: Option<Label>,
        run: Option<RunId>,
        tree: Dir,
        exclusions: Vec<PathPattern>,
        policy: Revision,
        container: Option<ContainerState>,
        #[serde(default)]
        kept: Vec<Dir>,
        #[serde(default)]
        roots: Vec<HostPath>,
        /// Where the newest snapshot is a checkpoint of the same run and state, give that one.
        or_newest: bool,
    }

    /// One page, oldest first. An empty one is the end.
    ListSnapshots { sandbox: SandboxId, after: Version }

    /// By number, label or id prefix. Absent: the newest taken by hand, or else the newest.
    Find { sandbox: SandboxId, name: Option<String> }

    /// The tree of each, unless it was pruned.
    Trees { sandbox: SandboxId, versions: Vec<Version> }

    /// What the container held in each, unless it was pruned.
    Containers { sandbox: SandboxId, versions: Vec<Version> }

    /// Those of these images that no snapshot needs.
    Unneeded { images: Vec<String>, #[serde(default)] in_transit: Vec<SandboxId> }

    /// One page of changes. An index in which git only noted new file times is no change.
    DiffTrees {
        trees: [Dir; 2],
        paths: PathSet,
        after: Option<RelPath>,
        /// Send small files' content along, outside git directories.
        contents: bool,
    }
    DiffPage { changes: Vec<Change>, more: bool }
    Change { path: RelPath, old: Option<Side>, new: Option<Side> }
    Side {
        kind: EntryKind,
        mode: u16,
        size: u64,
        digest: Option<Digest>,
        /// Always there for a link: its target.
        content: Option<ByteBuf>,
    }

    /// Counts what [`DiffTrees`] would list.
    Count { trees: [Dir; 2] }

    /// Whether two trees differ in more than modes and attributes.
    DifferInContent { trees: [Dir; 2] }

    /// The first of the paths that these marks of pieces say no snapshot has.
    FindUncovered { marks: Vec<Dir>, with_caches: bool }
    #[derive(Copy, Default, PartialEq, Eq)]
    Counted { files: u64, git_files: u64 }

    /// What going from the first tree to the second does to refs and settings of git.
    CompareRepositories { trees: [Dir; 2] }
    /// The shallowest first.
    #[derive(Default)]
    Repositories { changed: Vec<ChangedRepository>, more: bool }
    /// `path` is that of its git directory.
    ChangedRepository { path: RelPath, difference: sandkeep_git::RepositoryDifference }

    /// One part of a file's content. An empty one is the end.
    Read { digest: Digest, size: u64, part: u64 }

    /// Applies each merge in turn to `present`. It writes no file.
    PlanMerge {
        present: Dir,
        merges: Vec<Merge>,
        style: Style,
        force: bool,
        /// Also removes the temporary names that this restore left when it was cut short.
        leftovers_of: Option<RestoreId>,
    }
    Merge {
        base: Dir,
        theirs: Dir,
        paths: PathSet,
        /// These stay as they are.
        except: Vec<RelPath>,
        exclusions: Vec<PathPattern>,
        /// Those of the piece that this takes back.
        #[serde(default)]
        marks: Option<Dir>,
        /// Theirs was stored without attributes, so ours keeps its own.
        #[serde(default)]
        keeps_attributes: bool,
        /// A ref of theirs that cannot move becomes a branch beneath this name.
        #[serde(default)]
        rescue: Option<String>,
    }
    Planned { tree: Dir, changed: Counted, notes: Notes }
    /// Long lists are cut short.
    #[derive(Default)]
    Notes {
        conflicts: Vec<RelPath>,
        /// Git directories whose refs and index stay, because they have moved since.
        kept_repositories: Vec<RelPath>,
        /// The refs and indexes that stay in those, where they can be told.
        #[serde(default)]
        kept_refs: Vec<RelPath>,
        /// Paths that stay because their content was never captured.
        not_covered: Vec<RelPath>,
        /// Excluded paths that have left their place, where the plan deletes a directory.
        displaced: Vec<RelPath>,
        /// Protected paths that stay as they are.
        withheld: Vec<RelPath>,
        /// Build caches and excluded paths that the run wrote to.
        #[serde(default)]
        left_out: Vec<RelPath>,
        /// The branches that were made for [`Merge::rescue`].
        #[serde(default)]
        rescued: Vec<RelPath>,
    }

    /// Reads every object that writing `to` over `from` brings or displaces, and fails if one is damaged.
    Check { from: Dir, to: Dir }

    /// Fails if a process is writing a file that going from one tree to the other would replace,
    /// or one of `others`.
    RefuseInUse { workspace: HostPath, trees: [Dir; 2], others: Vec<RelPath> }

    /// Reads back a file of `tree` and some around it. The answer has those that are whole.
    CheckFiles { tree: Dir, question: CopyQuestion }

    /// What a fork gets of a tree: no other root, but a copy of the repository of `workspace`.
    DetachRoots { tree: Dir, workspace: Option<HostPath> }

    /// `git_directory` is the root that was copied.
    DetachedTree { tree: Dir, git_directory: Option<HostPath> }

    /// Two trees of a fork, with their repository in the places that `present` has it in.
    AttachGitDirectory { trees: [Dir; 2], present: Dir, workspace: HostPath }

    /// `present` with the workspace's own part of a repository that other checkouts share, if it has one.
    RestoreCheckout { snapshot: Dir, present: Dir, workspace: HostPath }

    RestoredCheckout { tree: Dir, git_directory: RelPath }

    /// The second tree, with what the first has of the repository's worktrees outside the workspace.
    SpareCheckouts { trees: [Dir; 2], workspace: HostPath }

    /// Makes those roots of `tree` that have gone again, empty.
    MakeRoots { tree: Dir }

    /// After an error of the kind `unavailable` the workspace may be half written.
    Write {
        workspace: HostPath,
        trees: [Dir; 2],
        keep_times: bool,
        restore: RestoreId,
        /// A directory on that node which has many of the same files.
        #[serde(default)]
        like: Option<HostPath>,
    }

    /// What keeps a run from changing what the host would run.
    Guards {
        workspace: HostPath,
        tree: Dir,
        protected: Vec<RelPath>,
        /// As in [`WorkspaceRules`].
        #[serde(default)]
        hooks_paths: Vec<String>,
        /// The run has a write broker, which stands in for most mounts.
        #[serde(default)]
        brokered: bool,
    }
    Guarded { guards: Vec<Guard>, rules: ProtectionRules, left_out: Vec<RelPath> }

    /// Finds what a run left that the host would run, or that a deny covers.
    Sweep {
        workspace: HostPath,
        rules: WorkspaceRules,
        /// The trees to judge against.
        baselines: Vec<Dir>,
        present: Dir,
        /// Changes that the user asked for meanwhile.
        exempt: Vec<[Dir; 2]>,
        /// The baselines lack only the run's own writes, so the other roots can be judged too.
        #[serde(default)]
        is_attributed: bool,
        /// No host's tools will run what is there, so only the denies count.
        #[serde(default)]
        is_hosted: bool,
    }
    /// `clean` is the present without what the run left at `paths`.
    Swept {
        clean: Dir,
        paths: Vec<RelPath>,
        /// These must go too, if they exist, but no tree holds them whole: see [`RenameAside`].
        strays: Vec<RelPath>,
    }

    /// Gives each path that exists a name that no tool looks for, and returns those.
    RenameAside { workspace: HostPath, paths: Vec<RelPath>, unless_in: Option<Dir> }

    /// Takes out of a planned tree what it would put in force that the host would run.
    Vet {
        workspace: HostPath,
        protected: Vec<RelPath>,
        /// Trees whose protected paths were the user's own.
        baselines: Vec<Dir>,
        /// Paths that the user has accepted.
        accepted: Vec<RelPath>,
        present: Dir,
        wanted: Dir,
    }
    /// `changed` is there if anything was withheld.
    Vetted { tree: Dir, changed: Option<Counted>, withheld: Vec<RelPath> }

    Inspect { tree: Dir }
    Inspected { left_out: Vec<LeftOut>, usage: Usage }

    Measure {}

    #[derive(Copy)]
    Usage {
        stored_bytes: u64,
        cap_bytes: u64,
        /// The most that the store can hold and leave the disk its reserve.
        room_bytes: u64,
    }

    /// The oldest checkpoints of each sandbox that must go for the store to be within its budget.
    FindSurplus { needs: Vec<RetentionNeeds> }

    /// The snapshots that must stay, as for [`Forget`].
    RetentionNeeds { sandbox: SandboxId, keep_from: Version, keep: Vec<Version> }

    /// Reads the next pack back, if one is due. The answer is how many of its objects are damaged.
    Scrub {}
    LeftOut { path: RelPath, why: Skip }

    /// Drops snapshots. Their objects stay until [`Collect`].
    Forget {
        sandbox: About,
        which: Which,
        /// This one and all later ones stay.
        keep_from: Version,
        keep: Vec<Version>,
    }

    /// Frees the objects that no manifest needs, nor any of `keep`.
    Collect {
        keep: Vec<Dir>,
        /// These stay too, if the node has them whole.
        #[serde(default)]
        bases: Vec<Dir>,
        /// The snapshots of a sandbox that has left this node stay only if it is among these.
        #[serde(default)]
        in_transit: Vec<SandboxId>,
    }
    Collected { freed_bytes: u64, stored_bytes: u64 }

    /// Reads every object of a sandbox's snapshots, or of all on the node.
    Verify { sandbox: Option<SandboxId> }
    Verified {
        snapshots: u64,
        objects: u64,
        damaged_objects: u64,
        damaged: Vec<Damage>,
        /// Those that were damaged, and that runtime has stored again from a workspace.
        #[serde(default)]
        healed_objects: u64,
        /// Runtime looks for those.
        #[serde(default)]
        lost_images: Vec<LostImage>,
    }
    /// A container's root filesystem that its engine no longer has.
    LostImage { sandbox: SandboxId, image: String, versions: Vec<Version> }
    /// Long lists are cut short.
    Damage { sandbox: SandboxId, version: Version, paths: Vec<RelPath> }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Directory,
    Symlink,
    #[serde(other)]
    Special,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Which {
    /// Those that retention does not keep.
    Expired,
    These(Vec<Version>),
    All,
}

calls! { Snapshot:
    Scan = "scan" -> Scanned;
    Import = "import" -> Dir;
    Fold = "fold" -> Vec<Piece>;
    Combine = "combine" -> [Dir; 2];
    ImportHeld = "import_held" -> Option<Held>;
    Containers = "containers" -> Vec<Option<Contents>>;
    Unneeded = "unneeded" -> Vec<String>;
    RecordSnapshot = "record" -> Snapshot;
    ListSnapshots = "list" -> Vec<Snapshot>;
    Find = "find" -> Manifest;
    Trees = "trees" -> Vec<Option<Dir>>;
    DiffTrees = "diff" -> DiffPage;
    Count = "count" -> Counted;
    Read = "read" -> ByteBuf;
    PlanMerge = "plan" -> Planned;
    Check = "check" -> ();
    Write = "write" -> ();
    CompareRepositories = "compare_repositories" -> Repositories;
    Guards = "guards" -> Guarded;
    Sweep = "sweep" -> Swept;
    RenameAside = "rename_aside" -> Vec<RelPath>;
    Vet = "vet" -> Vetted;
    Inspect = "inspect" -> Inspected;
    Forget = "forget" -> u64;
    Collect = "collect" -> Collected;
    Verify = "verify" -> Verified;
    DifferInContent = "differ_in_content" -> bool;
    FindUncovered = "uncovered" -> Vec<RelPath>;
    RefuseInUse = "refuse_in_use" -> ();
    CheckFiles = "check_files" -> Vec<Fingerprint>;
    DetachRoots = "detach" -> DetachedTree;
    AttachGitDirectory = "attach" -> [Dir; 2];
    RestoreCheckout = "restore_checkout" -> Option<RestoredCheckout>;
    SpareCheckouts = "spare_checkouts" -> Dir;
    MakeRoots = "make_roots" -> ();
    Measure = "measure" -> Usage;
    FindSurplus = "find_surplus" -> Vec<(SandboxId, Vec<Version>)>;
    Scrub = "scrub" -> Option<u64>;
}
