//! A backup's directory: an object store, and an index that says what in it is the backup.
//!
//! The index is replaced last and by a rename, so a backup that is cut short leaves the one before.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandkeep_fault::point;
use sandkeep_protocol::backup::ExportedSandbox;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::{Dir, decode, encode};
use sandkeep_rpc::LogMark;
use sandkeep_store::Store;
use sandkeep_types::{
    Digest, Error, HostPath, IoContext, NodeName, Partition, Result, Timestamp, count,
};
use serde::{Deserialize, Serialize};

use super::{Problem, Summary};

const FORMAT: &str = "sandkeep backup 1\n";

pub struct Directory {
    pub path: PathBuf,
    pub store: Store,
}

#[derive(Serialize, Deserialize)]
pub struct Index {
    pub created_at: Timestamp,
    pub log_id: String,
    pub is_of_cluster: bool,
    pub log: BTreeMap<Partition, LogCopy>,
    pub sandboxes: Vec<SandboxCopy>,
    /// Those that no backup has reached, since their node was down. The log alone has them.
    pub unreached: Vec<Sandbox>,
    /// By id, each as a tree with one tar file.
    pub images: BTreeMap<String, Dir>,
    /// Objects that their node had lost.
    pub lost: BTreeMap<NodeName, Vec<Digest>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LogCopy {
    /// Objects that each hold some records, oldest first.
    pub segments: Vec<Digest>,
    pub events: u64,
    pub newest: Option<LogMark>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxCopy {
    pub exported: ExportedSandbox,
    pub snapshots: u64,

    /// It was taken over from an earlier backup.
    pub is_stale: bool,
    /// Of its snapshots, and all else that its node's store must have.
    pub trees: Vec<Dir>,
    pub images: Vec<String>,
    /// Its workspace, and the other directories that undo covers.
    pub directories: Vec<(HostPath, Dir)>,
}

impl Index {
    /// All that `sandboxes` need.
    pub fn trees_of<'a>(&self, sandboxes: impl Iterator<Item = &'a SandboxCopy>) -> Vec<Dir> {
        let each = |one: &SandboxCopy| {
            let images = one.images.iter().filter_map(|image| self.images.get(image));
            let directories = one.directories.iter().map(|(_, tree)| tree);
            Vec::from_iter(one.trees.iter().chain(images).chain(directories).copied())
        };
        sandboxes.flat_map(each).collect()
    }

    /// What it is known to lack.
    pub fn gaps(&self) -> Vec<Problem> {
        let unreached = self.unreached.iter().map(|one| Problem {
            node: one.node.clone(),
            sandbox: Some(one.name.clone()),
            error: Error::not_found(
                "the backup has only its events, since it could never be reached",
            ),
        });
        let lost = self.lost.iter().map(|(node, objects)| {
            let error = Error::damaged(format!(
                "the backup lacks {} that its store had lost",
                count(objects.len(), "object")
            ));
            Problem::of_node(node, error.hint("`sandkeep snapshot verify` names the files"))
        });
        let images = self.sandboxes.iter().flat_map(|one| {
            let lacking = one.images.iter().filter(|image| !self.images.contains_key(*image));
            lacking.map(|image| {
                Problem::of(
                    &one.exported,
                    Error::not_found(format!("the backup lacks the image {image:.19}")),
                )
            })
        });
        let stale = self.sandboxes.iter().filter(|one| one.is_stale).map(
            |SandboxCopy { exported, .. }| {
                Problem::of(
                    exported,
                    Error::unavailable(format!("the backup has it only as of {}", exported.time)),
                )
            },
        );
        unreached.chain(stale).chain(lost).chain(images).collect()
    }

    pub fn segments(&self) -> impl Iterator<Item = Digest> {
        self.log.values().flat_map(|copy| copy.segments.iter().copied())
    }
}

impl Directory {
    /// It must be a backup's already, or be empty or missing.
    pub fn create(path: &Path) -> Result<Self> {
        let start = || {
            // Its parent may be missing because a disk is not mounted.
            if !path.exists() {
                DirBuilder::new().mode(0o700).create(path)?;
            }
            // A file system of its own has the second.
            let is_spare = |name| ["format.new", "lost+found"].iter().any(|spare| name == *spare);
            match path.read_dir()?.flatten().all(|entry| is_spare(entry.file_name())) {
                true => replace(&path.join("format"), FORMAT.as_bytes()),
                false => Ok(()),
            }
        };
        let started = start().cannot(|| format!("write in {}", path.display()));
        started.map_err(|error| {
            error.hint("its parent must exist and be writable; is its disk mounted?")
        })?;
        Self::open(path).map_err(|error| {
            error.hint("name a new or empty directory, or that of an earlier backup")
        })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        match fs::read(path.join("format")) {
            Ok(format) if format == FORMAT.as_bytes() => {}
            Ok(format) if format.starts_with(b"sandkeep backup ") => {
                return Err(Error::refused(format!("a newer Sandkeep made the backup in {shown}"))
                    .hint("upgrade Sandkeep"));
            }
            Err(cause) if cause.kind() != ErrorKind::NotFound || !path.exists() => {
                return Err(Error::io(format!("read {shown}"), cause)
                    .hint("check the path; is its disk mounted?"));
            }
            _ => {
                return Err(Error::refused(format!("{shown} is not a backup"))
                    .hint("a backup's directory has `format`, `index` and `objects`"));
            }
        }
        let store = Store::open(
            &std::path::absolute(path.join("objects")).cannot(|| format!("find {shown}"))?,
        )
        .map_err(|error| match error.kind {
            sandkeep_types::ErrorKind::Refused => {
                Error::conflict(format!("another command is using the backup in {shown}"))
                    .hint("wait until it has ended")
            }
            _ => error,
        })?;
        Ok(Self { path: path.to_owned(), store })
    }

    /// `None` until a backup has been finished.
    pub fn index(&self) -> Result<Option<Index>> {
        let path = self.path.join("index");
        let bytes = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.cannot(|| format!("read {}", path.display()))?,
        };
        let whole =
            bytes.split_last_chunk().filter(|(body, digest)| Digest::of(body).0 == **digest);
        whole
            .and_then(|(body, _)| decode(body).ok())
            .map(Some)
            .ok_or_else(|| self.damaged("its index cannot be read"))
    }

    pub fn finish(&self, index: &Index) -> Result<()> {
        let (body, path) = (encode(index)?, self.path.join("index"));
        let write = || {
            point("finish a backup")?;
            replace(&path, &[&body[..], &Digest::of(&body).0].concat())
        };
        write().cannot(|| format!("write {}", path.display()))
    }

    pub fn damaged(&self, how: impl std::fmt::Display) -> Error {
        Error::damaged(format!("the backup in {} is damaged: {how}", self.path.display()))
            .hint("use another copy of it, or make a new backup in a new directory")
    }

    pub fn summary(&self, index: &Index) -> Result<Summary> {
        Ok(Summary {
            created_at: index.created_at,
            sandboxes: index.sandboxes.len() as u64,
            snapshots: index.sandboxes.iter().map(|one| one.snapshots).sum(),
            images: index.images.len() as u64,
            events: index.log.values().map(|copy| copy.events).sum(),
            bytes: self.store.size()?,
        })
    }
}

fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let new = path.with_extension("new");
    let mut file = File::create(&new)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    fs::rename(&new, path)?;
    File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()
}
