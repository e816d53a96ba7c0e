//! A reader's lasting place in the log. It is the reader's own file, so it takes no right to write
//! on the bus.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use sandkeep_types::{Error, IoContext, Result, SandboxName};
use serde_json::{Value, json};

use crate::Client;

const FORMAT: u64 = 1;

pub struct Cursor {
    path: PathBuf,
    log: String,
    seq: u64,
    _lock: File,
}

impl Client {
    /// Nobody else can have it meanwhile.
    pub async fn cursor(&self, name: &SandboxName) -> Result<Cursor> {
        let directory = self.environment.state_dir.join("cursors");
        let path = directory.join(format!("{name}.json"));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        let lock = made.and_then(|()| File::create(path.with_extension("lock")));
        let lock = lock.cannot(|| format!("write in {}", directory.display()))?;
        lock.try_lock().map_err(|_| Error::conflict(format!("the cursor {name} is in use")))?;
        let (log, mut seq) = (self.link.bus().log_id().await?, 0);
        if path.exists() {
            let saved = fs::read(&path).cannot(|| format!("read {}", path.display()))?;
            let saved: Value = serde_json::from_slice(&saved).unwrap_or_default();
            let fault = |why| {
                Error::refused(format!("the cursor {name} {why}"))
                    .hint(format!("delete {} to start over", path.display()))
            };
            seq = saved["seq"]
                .as_u64()
                .filter(|_| saved["format"] == FORMAT)
                .ok_or_else(|| fault("cannot be read"))?;
            if saved["log"] != log {
                return Err(fault("is of another event log"));
            }
        }
        Ok(Cursor { path, log, seq, _lock: lock })
    }
}

impl Cursor {
    /// Of the last event that has been dealt with.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    pub fn save(&mut self, seq: u64) -> Result<()> {
        let new = self.path.with_extension("new");
        let write = || {
            let mut file = File::create(&new)?;
            file.write_all(
                json!({ "format": FORMAT, "log": self.log, "seq": seq }).to_string().as_bytes(),
            )?;
            file.sync_data()?;
            fs::rename(&new, &self.path)
        };
        write().cannot(|| format!("write {}", self.path.display())).map(|()| self.seq = seq)
    }
}
