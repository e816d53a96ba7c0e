//! Taking what the write brokers of live runs have recorded into checkpoints.
//!
//! A broker is frozen, the workspace is scanned, and the records since the last checkpoint are folded
//! into pieces. Once those are on record the broker is told so, and its run goes on.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use sandkeep_confine::{Process, ProcessId};
use sandkeep_journal::{BrokerRequest, Directory, Reply, read_frame, write_frame};
use sandkeep_protocol::event::{RunCheckpointed, Writes};
use sandkeep_protocol::snapshot::{Fold, RecordSnapshot, Recording};
use sandkeep_timeline::{Piece, SnapshotKind};
use sandkeep_tree::Dir;
use sandkeep_types::{HostPath, IoContext, Result, RunId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::lifecycle::remove_tree;
use crate::locked_sandbox::{LockedSandbox, Paused, Present};
use crate::timeline::{OpenRun, Timeline};

/// A broker answers when its current call is done, which may be the copy of a large file.
const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_FOR_DEATH: Duration = Duration::from_millis(50);
/// A supervisor makes its run's directory just before the run is on record.
const ORPHANED_AFTER: Duration = Duration::from_secs(3600);

/// A run's journal, which does not grow until this is dropped.
pub struct Frozen {
    pub run: RunId,
    pub recording: Recording,
    /// The bytes that no checkpoint has taken yet.
    range: [u64; 2],
    /// The tree of the checkpoint that took those before.
    base: Dir,
    /// Absent once the broker has ended.
    connection: Option<std::os::unix::net::UnixStream>,
    is_on_record: bool,
}

/// A workspace in which no run writes until this is dropped, and whose runs' writes are on record.
pub struct Quiesced {
    _frozen: Vec<Frozen>,
    _paused: Paused,
}

/// The pieces of live runs that no checkpoint has yet.
pub type Unrecorded = Vec<(RunId, Vec<Piece>)>;

impl Frozen {
    pub fn has_news(&self) -> bool {
        self.range[0] < self.range[1]
    }

    pub fn length(&self) -> u64 {
        self.range[1]
    }

    /// Call it once an event has the [`Writes`].
    pub fn commit(&mut self) {
        self.is_on_record = self.has_news();
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // A broker that does not hear this only keeps more than it needs to.
        if let Some(connection) = self.connection.as_mut().filter(|_| self.is_on_record) {
            let _ = write_frame(connection, &BrokerRequest::Commit);
        }
    }
}

impl LockedSandbox<'_> {
    pub fn journal_of(&self, run: RunId) -> Directory {
        Directory::of(&self.runtime.private_dir_of(self.sandbox().id), run)
    }

    pub fn recording_of(&self, run: RunId) -> Result<Recording> {
        let directory = HostPath::new(self.journal_of(run).0)?;
        Ok(Recording { workspace: self.sandbox().workspace.clone(), directory })
    }

    pub async fn brokered_runs(&self) -> Result<Vec<RunId>> {
        let open = |all: &Timeline| {
            let brokered = all.open.iter().filter(|open| open.started.brokered);
            brokered.map(|open| open.started.run).collect()
        };
        self.timeline(open).await
    }

    /// `None` unless the run is open and has a broker. Only with `checkpoint` may it be committed.
    pub async fn freeze(&self, run: RunId, checkpoint: bool) -> Result<Option<Frozen>> {
        let state = |all: &Timeline| {
            let is_it = |open: &&OpenRun| open.started.run == run && open.started.brokered;
            all.open.iter().find(is_it).map(|open| (open.started.init.clone(), open.folded))
        };
        let Some((init, (offset, base))) = self.timeline(state).await? else { return Ok(None) };
        let directory = self.journal_of(run);
        let answer = ask_to_freeze(&directory, &init, checkpoint).await;
        let (connection, length) =
            match answer.cannot(|| format!("bring the writes of run {run} up to date"))? {
                Some((connection, length)) => (Some(connection), length),
                None => (None, fs::metadata(directory.journal()).map_or(0, |file| file.len())),
            };
        let (recording, range) = (self.recording_of(run)?, [offset, length]);
        Ok(Some(Frozen { run, recording, range, base, connection, is_on_record: false }))
    }

    async fn freeze_all(&self, checkpoint: bool) -> Result<Vec<Frozen>> {
        let mut all = Vec::new();
        for run in self.brokered_runs().await? {
            all.extend(self.freeze(run, checkpoint).await?);
        }
        Ok(all)
    }

    /// `None` if there are no new records. `present` was scanned while the journal was frozen.
    pub async fn fold(
        &self,
        frozen: Option<&Frozen>,
        present: &Present,
        is_end_unseen: bool,
    ) -> Result<Option<Writes>> {
        let Some(frozen) = frozen.filter(|frozen| frozen.has_news()) else { return Ok(None) };
        let (recording, range, tree) =
            (frozen.recording.clone(), frozen.range, present.scanned.tree);
        let fold = Fold { recording, range, trees: [frozen.base, tree], is_end_unseen };
        Ok(Some(Writes { offset: range[1], tree, pieces: self.link.call(fold).await? }))
    }

    /// A checkpoint of `run` that keeps the trees of `writes`.
    pub fn checkpoint_of(
        &self,
        present: &Present,
        run: RunId,
        writes: Option<&Writes>,
    ) -> RecordSnapshot {
        let mut record = self.snapshot_of(present, SnapshotKind::Checkpoint, Some(run));
        let pieces = writes.iter().flat_map(|writes| &writes.pieces);
        record.kept.extend(pieces.flat_map(Piece::all_trees).filter(|tree| *tree != record.tree));
        record.kept.dedup();
        record
    }

    /// Puts the run's new writes on record, if it has any.
    pub async fn record_writes(&self, frozen: &mut Frozen, present: &Present) -> Result<()> {
        let Some(writes) = self.fold(Some(frozen), present, false).await? else { return Ok(()) };
        let record = self.checkpoint_of(present, frozen.run, Some(&writes));
        let version = self.link.call(record).await?.version;
        self.append(&RunCheckpointed { run: frozen.run, version, writes }).await?;
        frozen.commit();
        Ok(())
    }

    /// Scans, so that a snapshot of the result falls between the pieces of each live run.
    pub async fn scan_between_pieces(&self, full: bool) -> Result<Present> {
        Ok(self.scan_frozen(self.freeze_all(true).await?, full).await?.0)
    }

    async fn scan_frozen(
        &self,
        mut all: Vec<Frozen>,
        full: bool,
    ) -> Result<(Present, Vec<Frozen>)> {
        let present = self.scan(full).await?;
        for frozen in &mut all {
            self.record_writes(frozen, &present).await?;
        }
        Ok((present, all))
    }

    /// Scans before a pass through the restore path, which no piece may span. A dry run stops nobody.
    pub async fn quiesce(&self, full: bool, dry_run: bool) -> Result<(Present, Option<Quiesced>)> {
        let full = full || self.has_unknown_writer().await?;
        if dry_run {
            return Ok((self.scan(full).await?, None));
        }
        let (paused, mut frozen) = (self.pause().await?, Vec::new());
        for other in self.neighbours().await? {
            if other.sandbox().id != self.sandbox().id && other.entry.is_in_place() {
                let theirs = other.freeze_all(true).await?;
                frozen.extend(match theirs.iter().any(Frozen::has_news) {
                    true => other.scan_frozen(theirs, false).await?.1,
                    false => theirs,
                });
            }
        }
        let (present, own) = self.scan_frozen(self.freeze_all(true).await?, full).await?;
        frozen.extend(own);
        Ok((present, Some(Quiesced { _frozen: frozen, _paused: paused })))
    }

    /// Scans, and works out what the live runs have written. It records nothing.
    pub async fn scan_with_pieces(&self) -> Result<(Present, Unrecorded)> {
        self.require_in_place()?;
        let all = self.freeze_all(false).await?;
        let (present, mut unrecorded) = (self.scan(false).await?, Vec::new());
        for frozen in &all {
            let writes = self.fold(Some(frozen), &present, false).await?;
            unrecorded.extend(writes.map(|writes| (frozen.run, writes.pieces)));
        }
        Ok((present, unrecorded))
    }

    /// A live run without a broker may have written through a new hard link, which the watcher misses.
    async fn has_unknown_writer(&self) -> Result<bool> {
        let mut found = false;
        for locked in self.neighbours().await? {
            found |=
                locked.timeline(|all| all.open.iter().any(|one| !one.started.brokered)).await?;
        }
        Ok(found)
    }

    /// Removes the directories of runs that a crash kept from starting, or from being cleared away.
    pub async fn remove_orphaned_journals(&self) -> Result<()> {
        let any = self.journal_of(RunId([0; 8])).0;
        for entry in
            any.parent().and_then(|all| all.read_dir().ok()).into_iter().flatten().flatten()
        {
            let is_over = |all: &Timeline| {
                let run = entry.file_name().to_str()?.parse().ok()?;
                all.run(run).map(|run| run.finished.is_some())
            };
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if self.timeline(is_over).await?.unwrap_or_else(|| age() > Some(ORPHANED_AFTER)) {
                remove_tree(entry.path()).await?;
            }
        }
        Ok(())
    }
}

/// The connection that holds the broker still, and the journal's length. `None` if it has ended.
async fn ask_to_freeze(
    directory: &Directory,
    broker: &ProcessId,
    checkpoint: bool,
) -> io::Result<Option<(std::os::unix::net::UnixStream, u64)>> {
    let mut asking = std::pin::pin!(exchange(directory, BrokerRequest::Freeze { checkpoint }));
    let began = Instant::now();
    while broker.is_alive() {
        match tokio::time::timeout(LOOK_FOR_DEATH, &mut asking).await {
            Ok(Ok((stream, Reply::Frozen(length)))) => {
                return Ok(Some((stream.into_std()?, length)));
            }
            Ok(Ok((_, Reply::Failed(errno)))) => return Err(io::Error::from_raw_os_error(errno)),
            Ok(Ok(_)) => return Err(ErrorKind::InvalidData.into()),
            Ok(Err(cause)) if has_hung_up(&cause) => break,
            Ok(Err(cause)) => return Err(cause),
            Err(_) if began.elapsed() > PATIENCE => return Err(ErrorKind::TimedOut.into()),
            Err(_) => {}
        }
    }
    Ok(None)
}

async fn exchange(
    directory: &Directory,
    request: BrokerRequest,
) -> io::Result<(UnixStream, Reply)> {
    // The socket's own path may be too long for an address.
    let parent = fs::File::open(&directory.0)?;
    let address = format!("/proc/self/fd/{}/{}", parent.as_raw_fd(), Directory::SOCKET);
    let (mut stream, mut bytes) = (UnixStream::connect(address).await?, Vec::new());
    write_frame(&mut bytes, &request)?;
    stream.write_all(&std::mem::take(&mut bytes)).await?;
    while stream.read_buf(&mut bytes).await? > 0 {
        if let Some(reply) = read_frame(&mut bytes.as_slice())? {
            return Ok((stream, reply));
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

fn has_hung_up(cause: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        cause.kind(),
        BrokenPipe | ConnectionRefused | ConnectionReset | NotFound | UnexpectedEof
    )
}
