//! Making the log again from its copy.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use redb::Database;
use sandkeep_types::{IoContext, Result, count};

use crate::log::explain;
use crate::{copy, tables};

/// Where a log's second copy is kept, and where it is said that the copy had to be used.
#[derive(Clone, Debug)]
pub struct Backup {
    pub directory: PathBuf,
    /// A file that gets a line for the user.
    pub notice: PathBuf,
}

impl Backup {
    /// Replaces the log at `path`, of which `what` says what was wrong. False if there is no copy.
    /// Without `id`, the copy is the newest.
    pub(crate) fn recover(&self, path: &Path, id: Option<&str>, what: &str) -> Result<bool> {
        let named = |id: &str| {
            Some((self.directory.join(id), id.to_owned())).filter(|(copy, _)| copy.exists())
        };
        let Some((copy, id)) = id.map_or_else(|| copy::newest(&self.directory), named) else {
            return Ok(false);
        };
        let (action, directory) =
            (|| format!("rebuild the event log {}", path.display()), path.parent().unwrap_or(path));
        let draft = tempfile::NamedTempFile::new_in(directory).cannot(action)?;
        let mut events = 0;
        let mut build = || -> Result<bool, redb::Error> {
            let database = Database::create(draft.path())?;
            tables::initialise(&database, &id)?;
            let transaction = database.begin_write()?;
            let is_whole = copy::read_all(&copy, |record| {
                events += 1;
                tables::put(&transaction, record.seq, &record.subject, &record.payload)
            })?;
            transaction.commit()?;
            database.close()?;
            Ok(is_whole)
        };
        let is_whole = build().map_err(|cause| explain("rebuild", path, cause))?;

        let mut notice = format!(
            "the event log {} {what}, and was rebuilt with {} from its copy in the store",
            path.display(),
            count(events as u64, "event")
        );
        if !is_whole {
            notice += "; that copy is damaged too, so some may be missing";
        }
        let old = path.with_added_extension("replaced");
        if fs::rename(path, &old).is_ok() {
            notice += &format!(". The old one is {}", old.display());
        }
        tracing::warn!("{notice}");
        let _ = fs::write(&self.notice, notice);
        draft.persist(path).map_err(std::io::Error::from).cannot(action)?;
        File::open(directory)
            .and_then(|directory| directory.sync_all())
            .cannot(action)
            .map(|()| true)
    }
}
