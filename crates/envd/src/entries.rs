//! What the SDKs are told of a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
use sandkeep_types::Timestamp;
use serde::Serialize;

use crate::connect::{Fault, Outcome};

/// Starts the name of each extended attribute that holds an SDK's metadata.
const METADATA: &str = "user.e2b.";
/// The kernel's limit for an attribute, and for the list of their names.
const MAX_ATTRIBUTE: usize = 64 << 10;

pub type Metadata = BTreeMap<String, String>;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    /// For a link, that of its target.
    #[serde(rename = "type")]
    kind: Kind,
    path: String,
    size: u64,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: Timestamp,
    symlink_target: Option<String>,
    is_symlink: bool,
    metadata: Metadata,
}

#[derive(Clone, Serialize)]
enum Kind {
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    /// One that leads nowhere.
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Link,
}

/// The texts of `/etc/passwd` and `/etc/group`.
pub struct Accounts([String; 2]);

impl Accounts {
    pub fn read() -> Self {
        Self(["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap_or_default()))
    }

    pub fn entry(&self, path: &Path) -> Outcome<Entry> {
        let own = path.symlink_metadata().map_err(|cause| Fault::io("find", path, cause))?;
        let target = if own.is_symlink() { path.metadata().ok() } else { Some(own.clone()) };
        let (mode, letter) = (
            target.as_ref().unwrap_or(&own).mode() & 0o777,
            if own.is_symlink() {
                'l'
            } else if own.is_dir() {
                'd'
            } else {
                '-'
            },
        );
        let rights = "rwxrwxrwx"
            .char_indices()
            .map(|(at, right)| if mode & (0o400 >> at) == 0 { '-' } else { right });
        let name_in = |table: &str, id: u32| {
            let line = table.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()));
            line.and_then(|line| line.split(':').next()).map_or(id.to_string(), str::to_owned)
        };
        let leads_to = own
            .is_symlink()
            .then(|| path.canonicalize().or_else(|_| path.read_link()).unwrap_or_default());
        Ok(Entry {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            kind: target.map_or(Kind::Link, |target| {
                if target.is_dir() { Kind::Directory } else { Kind::File }
            }),
            path: path.to_string_lossy().into(),
            size: own.size(),
            mode,
            permissions: [letter].into_iter().chain(rights).collect(),
            owner: name_in(&self.0[0], own.uid()),
            group: name_in(&self.0[1], own.gid()),
            modified_time: own.modified().map_or(Timestamp::now(), Into::into),
            symlink_target: leads_to.map(|target| target.to_string_lossy().into()),
            is_symlink: own.is_symlink(),
            metadata: metadata_of(path),
        })
    }
}

fn metadata_of(path: &Path) -> Metadata {
    let mut names = Vec::with_capacity(MAX_ATTRIBUTE);
    let _ = listxattr(path, rustix::buffer::spare_capacity(&mut names));
    let pair = |name: &str| {
        let (key, mut value) = (name.strip_prefix(METADATA)?, Vec::with_capacity(MAX_ATTRIBUTE));
        getxattr(path, name, rustix::buffer::spare_capacity(&mut value)).ok()?;
        Some((key.to_owned(), String::from_utf8_lossy(&value).into()))
    };
    String::from_utf8_lossy(&names).split('\0').filter_map(pair).collect()
}

/// It takes the place of all that the file had.
pub fn set_metadata(file: &File, path: &Path, metadata: &Metadata) -> io::Result<()> {
    for key in metadata_of(path).into_keys().filter(|key| !metadata.contains_key(key)) {
        fremovexattr(file, format!("{METADATA}{key}"))?;
    }
    Ok(metadata.iter().try_for_each(|(key, value)| {
        fsetxattr(file, format!("{METADATA}{key}"), value.as_bytes(), XattrFlags::empty())
    })?)
}
