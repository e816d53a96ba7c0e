//! Comparing the log with a digest, and telling what was pruned from what was tampered with.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use futures_util::TryStreamExt;
use sandkeep_client::Client;
use sandkeep_protocol::event::{Data, Event};

use sandkeep_types::{Error, Partition, Position, Result, Timestamp, Version};
use serde::Serialize;

use super::digest_file::{Entry, Lifetime, PublicKey, Segments, Signer, sandbox_tag};

const MAX_LISTED: usize = 1000;
/// Past this many events that differ, the rest are only counted.
const MAX_SUSPECTS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Changed,
    Dropped,
    /// It is in the log, but under another sequence.
    Reordered,
    Inserted,
}

#[derive(Serialize)]
pub struct Tampering {
    pub seq: u64,
    pub fault: Fault,
}

#[derive(Default, Serialize)]
pub struct LogVerified {
    /// When the digest was last added to.
    pub digested_at: Option<Timestamp>,
    pub intact: u64,
    /// Manifests that went with their snapshots, which the log has on record.
    pub pruned: u64,
    /// Events that went by a retention, which the log has on record.
    pub expired: u64,
    /// None of those was newer than this.
    pub expired_before: Option<Timestamp>,
    /// The log says that it was restored from a backup of this time.
    pub restored_from: Option<Timestamp>,
    /// Events that came after the digest's. Nothing is known of them.
    pub later: u64,
    pub tampered: u64,
    /// The first of those.
    pub tampering: Vec<Tampering>,
}

/// What the log says has been deleted from it.
#[derive(Default)]
struct Deletions {
    snapshots: HashSet<(u64, Version)>,
    before: Option<Timestamp>,
    /// The sandboxes that have events, and were not purged.
    present: HashSet<u64>,
    restored_from: Option<Timestamp>,
}

impl Deletions {
    async fn read(client: &Client) -> Result<Self> {
        let (mut all, mut purged) = (Self::default(), Vec::new());
        for partition in client.link().partitions().await? {
            let mut records = client.link().records(partition, 0).await?;
            while let Some(record) = records.try_next().await? {
                // One that was made unreadable accounts for nothing.
                let Ok(Event { header, data, .. }) = Event::decode(record.seq.0, &record.payload)
                else {
                    continue;
                };
                let sandbox = sandbox_tag(header.sandbox_id);
                all.present.insert(sandbox);
                match data {
                    Data::SnapshotPruned(it) => {
                        all.snapshots.extend(it.versions.into_iter().map(|one| (sandbox, one)))
                    }
                    Data::LogPruned(it) => all.before = all.before.max(Some(it.before)),
                    Data::LogRestored(it) => all.restored_from = Some(it.backup_time),
                    Data::SandboxDestroyed(it) if it.purged => purged.push(sandbox),
                    _ => {}
                }
            }
        }
        purged.iter().for_each(|sandbox| _ = all.present.remove(sandbox));
        Ok(all)
    }

    /// Counts a missing event, if they account for it.
    fn account_for(&self, entry: &Entry, report: &mut LogVerified) -> bool {
        let may_expire = match entry.lifetime {
            Lifetime::WithSnapshot(version)
                if self.snapshots.contains(&(entry.sandbox, version)) =>
            {
                report.pruned += 1;
                return true;
            }
            Lifetime::WithSnapshot(_) | Lifetime::WithItsSandbox => {
                !self.present.contains(&entry.sandbox)
            }
            Lifetime::ByRetention => true,
            Lifetime::Never => false,
        };
        let has_expired =
            may_expire && self.before.is_some_and(|before| entry.millis < before.millis());
        if has_expired {
            (report.expired, report.expired_before) = (report.expired + 1, self.before);
        }
        has_expired
    }
}

#[derive(Default)]
struct Comparison {
    report: LogVerified,
    /// The digest's entries that the log does not bear out, each with whether its place is empty.
    lacking: Vec<(Entry, bool)>,
    /// The log's events that the digest does not have there, each with whether it has none there.
    strange: Vec<(Entry, bool)>,
}

impl Comparison {
    async fn add(
        &mut self,
        client: &Client,
        mut digest: Segments,
        partition: Partition,
        known: &Deletions,
    ) -> Result<()> {
        let link = client.link();
        let mut records = match link.partitions().await?.contains(&partition) {
            true => Some(link.records(partition, 0).await?),
            false => None,
        };
        let mut next = async || -> Result<Option<Entry>> {
            let Some(records) = &mut records else { return Ok(None) };
            Ok(records
                .try_next()
                .await?
                .map(|it| Entry::of(it.seq.0, it.subject.as_str(), &it.payload)))
        };
        let mut found = next().await?;
        while let Some(segment) = digest.next()? {
            for wanted in
                segment.entries.into_iter().filter(|it| Partition::of_seq(it.seq) == partition)
            {
                while let Some(extra) = found.filter(|found| found.seq < wanted.seq) {
                    self.note_strange(extra, true);
                    found = next().await?;
                }
                match found.filter(|found| found.seq == wanted.seq) {
                    None if known.account_for(&wanted, &mut self.report) => {}
                    None => self.note_lacking(wanted, true),
                    Some(there) => {
                        if there == wanted {
                            self.report.intact += 1;
                        } else {
                            self.note_lacking(wanted, false);
                            self.note_strange(there, false);
                        }
                        found = next().await?;
                    }
                }
            }
        }
        while let Some(later) = found {
            self.report.later += 1;
            // An event may have been moved to the end.
            if !self.lacking.is_empty() {
                self.note_strange(later, false);
            }
            found = next().await?;
        }
        Ok(())
    }

    fn note_lacking(&mut self, entry: Entry, is_empty: bool) {
        match self.lacking.len() < MAX_SUSPECTS {
            true => self.lacking.push((entry, is_empty)),
            false => self.report.tampered += 1,
        }
    }

    fn note_strange(&mut self, entry: Entry, is_extra: bool) {
        match self.strange.len() < MAX_SUSPECTS {
            true => self.strange.push((entry, is_extra)),
            false => self.report.tampered += u64::from(is_extra),
        }
    }

    fn conclude(self, deletions: &Deletions) -> LogVerified {
        let Self { mut report, lacking, strange } = self;
        let hashes =
            |all: &[(Entry, bool)]| all.iter().map(|(it, _)| it.hash).collect::<HashSet<_>>();
        let (elsewhere, wanted, mut found) = (hashes(&strange), hashes(&lacking), Vec::new());
        for (entry, is_empty) in lacking {
            let fault = match (elsewhere.contains(&entry.hash), is_empty) {
                (true, _) => Fault::Reordered,
                (false, false) => Fault::Changed,
                (false, true) if deletions.account_for(&entry, &mut report) => continue,
                (false, true) => Fault::Dropped,
            };
            found.push(Tampering { seq: entry.seq, fault });
        }
        let inserted =
            strange.iter().filter(|(it, is_extra)| *is_extra && !wanted.contains(&it.hash));
        found.extend(inserted.map(|(it, _)| Tampering { seq: it.seq, fault: Fault::Inserted }));
        found.sort_by_key(|one| one.seq);
        report.tampered += found.len() as u64;
        found.truncate(MAX_LISTED);
        LogVerified { tampering: found, restored_from: deletions.restored_from, ..report }
    }
}

/// Without a `key`, the digest must be signed with this reader's own.
pub async fn verify(client: &Client, file: &Path, key: Option<PublicKey>) -> Result<LogVerified> {
    let own = || Ok::<_, Error>(Signer::existing(client)?.map(|signer| signer.public_key()));
    let key = key.map_or_else(own, |key| Ok(Some(key)))?.ok_or_else(|| {
        Error::usage("no digest was signed with this state directory")
            .hint("give --key with the key that `events --digest` printed")
    })?;
    let mut comparison = Comparison::default();
    let mut partitions = BTreeSet::from_iter(client.link().partitions().await?);
    let mut segments = Segments::open(file, key)?;
    while let Some(segment) = segments.next()? {
        partitions.extend(segment.entries.first().map(|entry| Partition::of_seq(entry.seq)));
        comparison.report.digested_at = Some(segment.time);
    }
    let known = Deletions::read(client).await?;
    for partition in partitions {
        comparison.add(client, Segments::open(file, key)?, partition, &known).await?;
    }
    // More may have been pruned meanwhile.
    let known = if comparison.lacking.is_empty() { known } else { Deletions::read(client).await? };
    Ok(comparison.conclude(&known))
}

/// A digest goes on only in the log that it was made of. `covered` is where it ends.
pub(super) async fn require_continued(
    client: &Client,
    file: &Path,
    key: PublicKey,
    covered: &Position,
) -> Result<()> {
    let (link, mut segments) = (client.link(), Segments::open(file, key)?);
    while let Some(segment) = segments.next()? {
        let is_last = |last: &&Entry| covered.of(Partition::of_seq(last.seq)) == last.seq;
        let Some(last) = segment.entries.last().filter(is_last) else { continue };
        let found = link.at_or_after(last.seq).await?;
        if !found.is_some_and(|it| it.seq > last.seq || it.header.time.millis() == last.millis) {
            return Err(Error::conflict(format!(
                "the log no longer has event {}, with which {} ends",
                last.seq,
                file.display()
            ))
            .hint("`sandkeep events --verify` says what differs; after a restore, keep that digest and start a new one"));
        }
    }
    Ok(())
}
