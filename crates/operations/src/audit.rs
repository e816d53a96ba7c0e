//! Evidence of tampering: a signed digest of the log that an auditor keeps, and the check against it.
//!
//! The key is the auditor's own, so nobody who controls the cluster can make a digest agree with a
//! changed log.

mod digest_file;
mod verify;

use std::path::Path;

use futures_util::TryStreamExt;
use sandkeep_client::Client;
use sandkeep_types::{Error, Position, Result};
use serde::Serialize;

pub use self::digest_file::PublicKey;
use self::digest_file::{Entry, MAX_ENTRIES, Segments, Signer, Writer};
pub use self::verify::{Fault, LogVerified, Tampering, verify};

#[derive(Serialize)]
pub struct Digested {
    pub events: u64,
    /// How many of them are new in it.
    pub added: u64,
    /// What it is signed with, for `--key`.
    pub key: PublicKey,
}

/// Adds the events that the digest in `file` lacks, or makes it. What it has is never changed.
pub async fn digest(client: &Client, file: &Path) -> Result<Digested> {
    let (link, signer) = (client.link(), Signer::of(client)?);
    let (mut writer, mut events) = (Writer::beside(file, &signer)?, 0);
    let mut covered = Position::default();
    if file.exists() {
        let mut segments = Segments::open(file, signer.public_key())?;
        while let Some(segment) = segments.next()? {
            events += segment.entries.len() as u64;
            segment.entries.last().inspect(|last| covered.advance(last.seq));
        }
        writer.continue_after(segments)?;
        verify::require_continued(client, file, signer.public_key(), &covered).await?;
    }
    let before = events;
    for partition in link.partitions().await? {
        let records = link.records(partition, covered.of(partition)).await?;
        let mut chunks = records.try_chunks(MAX_ENTRIES).map_err(|failed| failed.1);
        while let Some(records) = chunks.try_next().await? {
            events += records.len() as u64;
            writer.add(
                records
                    .iter()
                    .map(|it| Entry::of(it.seq.0, it.subject.as_str(), &it.payload))
                    .collect(),
            )?;
        }
    }
    if events == 0 {
        return Err(Error::not_found("the log has no event yet"));
    }
    writer.finish()?;
    Ok(Digested { events, added: events - before, key: signer.public_key() })
}
