//! Which event logs have manifests for this store. Objects that one log does not need may be all
//! that is left of another's snapshots.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use sandkeep_config::Environment;
use sandkeep_protocol::{decode, encode};
use sandkeep_rpc::{Link, LogMark};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Digest, Error, IoContext, Result};

/// Returns this log's marker. A log that has gone back in time counts as another.
pub async fn note(environment: &Environment, link: &Link) -> Result<PathBuf> {
    let id = Digest::of(link.bus().log_id().await?.as_bytes());
    let dir = environment.state_dir.join("store/logs");
    let marker = dir.join(format!("{id:.16}"));
    let newest = fs::read(&marker).ok().and_then(|bytes| decode::<LogMark>(&bytes).ok());
    if let Some(newest) = newest
        && !newest.is_borne_out(link).await?
    {
        let later = marker.with_added_extension(format!("up-to-{}", newest.seq));
        fs::rename(&marker, later).cannot(|| format!("rename {}", marker.display()))?;
    }
    if !marker.exists() {
        make_private_dir(&dir)?;
        (fs::write(&marker, "").and_then(|()| File::open(&dir)?.sync_all()))
            .cannot(|| format!("create {}", marker.display()))?;
    }
    Ok(marker)
}

/// Not synced, and in place: a marker that is a few snapshots behind still serves.
pub fn advance(marker: &Path, newest: LogMark) -> Result<()> {
    let bytes = encode(&newest)?;
    (File::options().write(true).open(marker).and_then(|mut file| file.write_all(&bytes)))
        .cannot(|| format!("write {}", marker.display()))
}

pub async fn require_one(environment: &Environment, link: &Link) -> Result<()> {
    let ours = note(environment, link).await?;
    let markers = fs::read_dir(ours.with_file_name("")).cannot(|| "list the store's logs")?;
    match markers.flatten().map(|entry| entry.path()).find(|path| *path != ours) {
        None => Ok(()),
        Some(other) => Err(Error::refused(
            "no space was freed: the object store also holds the snapshots of another event log, \
             or of a later copy of this one",
        )
        .hint(format!("to give those up, delete {}", other.display()))),
    }
}
