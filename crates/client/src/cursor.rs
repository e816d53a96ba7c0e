//! A reader's lasting place in the log. It is the reader's own file, so it takes no right to write
//! on the bus.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandkeep_rpc::{Link, LogMark};
use sandkeep_types::{Error, IoContext, Result, SandboxName, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Client;
use crate::trail::Trail;

const FORMAT: u64 = 2;
/// A file's time lags the clock by up to a tick of the kernel's.
const CLOCKS: Duration = Duration::from_millis(50);

pub(crate) struct Cursor {
    path: PathBuf,
    _lock: File,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u64,
    log: String,
    /// Of the last event that has been dealt with.
    seq: u64,
    /// Format 1 has none.
    #[serde(default)]
    marks: Vec<LogMark>,
}

impl Cursor {
    /// Nobody else can have it meanwhile.
    pub fn open(client: &Client, name: &SandboxName) -> Result<Self> {
        let directory = client.environment.state_dir.join("cursors");
        let path = directory.join(format!("{name}.json"));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        let lock = made.and_then(|()| File::create(path.with_extension("lock")));
        let lock = lock.cannot(|| format!("write in {}", directory.display()))?;
        lock.try_lock().map_err(|_| Error::conflict(format!("the cursor {name} is in use")))?;
        Ok(Self { path, _lock: lock })
    }

    /// `None` for a new one.
    pub async fn read(&self, link: &Link) -> Result<Option<Trail>> {
        let bytes = match fs::read(&self.path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.cannot(|| format!("read {}", self.path.display()))?,
        };
        let saved = serde_json::from_slice::<Saved>(&bytes).ok().filter(|it| it.format <= FORMAT);
        let Saved { log, seq, mut marks, .. } = saved.ok_or_else(|| {
            Error::refused(format!("the cursor in {} cannot be read", self.path.display()))
                .hint("delete that file to start over")
        })?;
        if marks.is_empty() && seq > 0 {
            marks.push(first_mark(link, &log, seq, &self.path).await?);
        }
        Ok(Some(Trail::of(log, marks)))
    }

    /// Whether a retention may have deleted events after `trail` since this was saved.
    pub async fn is_behind_retention(&self, link: &Link, trail: &Trail) -> Result<bool> {
        let Some(newest) = trail.marks().iter().map(|mark| mark.time).max() else {
            return Ok(false);
        };
        link.has_expired_unread(newest, written_at(&self.path).into(), 0).await
    }

    pub fn save(&self, trail: &Trail, seq: u64) -> Result<()> {
        let saved = Saved { format: FORMAT, log: trail.log.clone(), seq, marks: trail.marks() };
        let new = self.path.with_extension("new");
        let write = || {
            let mut file = File::create(&new)?;
            file.write_all(&serde_json::to_vec(&saved)?)?;
            file.sync_data()?;
            fs::rename(&new, &self.path)
        };
        write().cannot(|| format!("write {}", self.path.display()))
    }
}

fn written_at(file: &Path) -> SystemTime {
    file.metadata().and_then(|it| it.modified()).unwrap_or(SystemTime::now())
}

/// Format 1 has only the sequence. But its event was written before the cursor's file was, so a later
/// one in that place is another. The mark then gets a time that no event has.
async fn first_mark(link: &Link, log: &str, seq: u64, file: &Path) -> Result<LogMark> {
    let age = SystemTime::now().duration_since(written_at(file)).unwrap_or_default();
    let is_same_log = link.bus().log_id().await? == log;
    let found = link.at_or_after(seq).await?.filter(|event| {
        is_same_log && event.seq == seq && Timestamp::now().since(event.header.time) + CLOCKS >= age
    });
    Ok(found.map_or_else(|| LogMark::new(seq, Timestamp::now()), |event| LogMark::of(&event)))
}
