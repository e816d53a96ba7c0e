//! The log's file: making it, opening it, and opening it again after a failure. All of it blocks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, RwLock};
use redb::{Database, WriteTransaction};
use sandkeep_bus::{Bytes, Expect, Seq, Subject, log_replaced};
use sandkeep_types::{Error, ErrorKind, IoContext, Result};
use tokio::sync::{oneshot, watch};

use crate::Backup;
use crate::copy::LogCopy;
use crate::tables::{self, FORMAT, View};

const CACHE_BYTES: usize = 4 << 20;
/// redb believes the pages that it reads. Up to this size a check of the whole file is quick, and
/// is made at each start. Above it, each commit pays for a second sync and a copy of the allocator's
/// state, so that a crash calls for no such check.
const LARGE: u64 = 32 << 20;

pub(crate) struct Log {
    path: PathBuf,
    id: String,
    /// `None` after an error: redb refuses all work from then on, until it is opened again.
    database: RwLock<Option<Database>>,
    head: watch::Sender<Seq>,
    /// `None` while nobody is writing it out.
    queue: Mutex<Option<Vec<Append>>>,
    backup: Option<Backup>,
    /// Absent while it cannot be written.
    copy: Mutex<Option<LogCopy>>,
}

pub(crate) struct Append {
    pub subject: Subject,
    pub payload: Bytes,
    pub expect: Expect,
    pub done: oneshot::Sender<Result<Seq>>,
}

impl Log {
    pub fn open(path: &Path, backup: Option<Backup>) -> Result<Self> {
        let path = std::path::absolute(path).cannot(|| format!("find {}", path.display()))?;
        let (database, id, head) = open_or_recover(&path, !is_large(&path), backup.as_ref(), None)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))
            .cannot(|| format!("make the event log {} private", path.display()))?;
        let log = Self {
            path,
            id,
            backup,
            copy: Mutex::default(),
            database: RwLock::new(Some(database)),
            head: watch::Sender::new(head),
            queue: Mutex::default(),
        };
        log.update_copy(LogCopy::catch_up);
        Ok(log)
    }

    /// A failure costs only the copy's newest events, until the next time.
    fn update_copy(&self, update: fn(&mut LogCopy, &View) -> io::Result<()>) {
        let Some(backup) = &self.backup else { return };
        let (database, mut slot) = (self.database.read(), self.copy.lock());
        let Some(Ok(view)) = database.as_ref().map(View::of) else { return };
        let copy = slot.take().map_or_else(|| LogCopy::open(&backup.directory, &view), Ok);
        if let Err(cause) = copy.and_then(|copy| update(slot.insert(copy), &view)) {
            tracing::warn!(
                "cannot write the event log's copy in {}: {cause}",
                backup.directory.display()
            );
        }
    }

    /// Whether the log's file or its copy has been deleted while it was open.
    pub fn has_lost_a_file(&self) -> bool {
        self.backup.is_some()
            && (!self.path.exists()
                || self
                    .copy
                    .try_lock()
                    .is_some_and(|copy| copy.as_ref().is_some_and(LogCopy::is_deleted)))
    }

    /// Makes each of the two again from the other. With no copy to be had, the open file is all there is.
    pub fn replace_lost_files(&self) -> Result<()> {
        self.copy.lock().take_if(|copy| copy.is_deleted());
        self.update_copy(LogCopy::catch_up);
        let is_copied =
            self.copy.lock().as_ref().is_some_and(|copy| copy.head == *self.head.borrow());
        if is_copied && self.path.parent().is_some_and(Path::exists) && !self.path.exists() {
            self.check()?;
        }
        Ok(())
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The last sequence given out.
    pub fn head(&self) -> watch::Receiver<Seq> {
        self.head.subscribe()
    }

    /// Takes a place in the queue. If this returns true, the caller must [`Self::write_queue`].
    pub fn enqueue(&self, append: Append) -> bool {
        let mut queue = self.queue.lock();
        let has_writer = queue.is_some();
        queue.get_or_insert_default().push(append);
        !has_writer
    }

    /// All that gathers during one commit shares the next.
    pub fn write_queue(&self) {
        loop {
            let appends = {
                let mut queue = self.queue.lock();
                let Some(appends) = queue.take().filter(|appends| !appends.is_empty()) else {
                    return;
                };
                *queue = Some(Vec::new());
                appends
            };
            let seqs = self.commit(&appends);
            self.update_copy(LogCopy::catch_up);
            seqs.iter().flatten().flatten().max().inspect(|seq| self.advance(**seq));
            for (at, Append { subject, expect, done, .. }) in appends.into_iter().enumerate() {
                let seq = seqs.as_ref().map_err(Clone::clone);
                let _ =
                    done.send(seq.and_then(|all| all[at].ok_or_else(|| expect.conflict(&subject))));
            }
        }
    }

    fn commit(&self, appends: &[Append]) -> Result<Vec<Option<Seq>>> {
        self.with_database("write", |database| {
            let transaction = self.begin_write(database)?;
            let add =
                |one: &Append| tables::append(&transaction, &one.subject, &one.payload, one.expect);
            let seqs = appends.iter().map(add).collect::<Result<Vec<_>, _>>()?;
            match seqs.iter().any(Option::is_some) {
                true => transaction.commit()?,
                false => transaction.abort()?,
            }
            Ok(seqs)
        })
    }

    pub fn delete(&self, seqs: &[Seq]) -> Result<()> {
        self.with_database("write", |database| {
            let transaction = self.begin_write(database)?;
            tables::delete(&transaction, seqs)?;
            Ok(transaction.commit()?)
        })
    }

    /// Reads the whole file. If it is damaged and has no copy, all work fails from then on.
    pub fn check(&self) -> Result<()> {
        *self.database.write() = None;
        self.reopen()?;
        self.update_copy(LogCopy::check);
        Ok(())
    }

    pub fn read<T>(&self, read: impl FnOnce(&View) -> Result<T, redb::Error>) -> Result<T> {
        self.with_database("read", |database| read(&View::of(database)?))
    }

    /// For a few seeks, which cost less than a move to another thread. `None` where it would have
    /// to wait for the log, or after an error, which [`Self::read`] then deals with.
    pub fn glance<T>(&self, read: impl FnOnce(&View) -> Result<T, redb::Error>) -> Option<T> {
        read(&View::of(self.database.try_read()?.as_ref()?).ok()?).ok()
    }

    fn begin_write(&self, database: &Database) -> Result<WriteTransaction, redb::Error> {
        let mut transaction = database.begin_write()?;
        transaction.set_quick_repair(is_large(&self.path));
        Ok(transaction)
    }

    fn advance(&self, seq: Seq) {
        self.head.send_modify(|head| *head = seq.max(*head));
    }

    fn with_database<T>(
        &self,
        verb: &str,
        work: impl FnOnce(&Database) -> Result<T, redb::Error>,
    ) -> Result<T> {
        let outcome = loop {
            if let Some(database) = &*self.database.read() {
                break work(database);
            }
            self.reopen()?;
        };
        outcome.map_err(|cause| {
            *self.database.write() = None;
            explain(verb, &self.path, cause)
        })
    }

    fn reopen(&self) -> Result<()> {
        let mut slot = self.database.write();
        if slot.is_none() {
            let (database, id, head) =
                open_or_recover(&self.path, true, self.backup.as_ref(), Some(&self.id))?;
            if id != self.id {
                return Err(log_replaced());
            }
            // A commit that reported an error may have reached the disk all the same.
            self.advance(head);
            *slot = Some(database);
        }
        Ok(())
    }
}

/// `id` is known once the log has been open. Until then, one that is missing and has no copy is made.
fn open_or_recover(
    path: &Path,
    check: bool,
    backup: Option<&Backup>,
    id: Option<&str>,
) -> Result<(Database, String, Seq)> {
    let recover = |id, what| backup.map_or(Ok(false), |backup| backup.recover(path, id, what));
    let exists =
        path.try_exists().cannot(|| format!("look for the event log {}", path.display()))?;
    if !exists && !recover(id, "was missing")? && id.is_none() {
        create(path)?;
    }
    let is_recovered = match open_existing(path, check) {
        Err(error) if error.kind == ErrorKind::Damaged => {
            recover(id, "was damaged")?.then_some(()).ok_or(error)
        }
        Ok((database, id, head))
            if backup.is_some_and(|backup| head_of_copy(backup, &database) > Some(head)) =>
        {
            drop(database);
            backup
                .map_or(Ok(false), |backup| {
                    backup.recover(path, Some(&id), "lacked the newest events")
                })
                .map(drop)
        }
        opened => return opened,
    };
    is_recovered.and_then(|()| open_existing(path, false))
}

fn head_of_copy(backup: &Backup, database: &Database) -> Option<Seq> {
    LogCopy::open(&backup.directory, &View::of(database).ok()?).ok().map(|copy| copy.head)
}

/// Builds the file under another name, so that a crash or a full disk leaves no half-made log.
fn create(path: &Path) -> Result<()> {
    let action = || format!("create the event log {}", path.display());
    let directory = path.parent().unwrap_or(path);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory).cannot(action)?;
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(|cause| io::Error::other(cause.to_string())).cannot(action)?;
    let draft = tempfile::NamedTempFile::new_in(directory).cannot(action)?;
    let build = || -> Result<(), redb::Error> {
        let database = Database::create(draft.path())?;
        tables::initialise(&database, &hex::encode(id))?;
        Ok(database.close()?)
    };
    build().map_err(|cause| explain("create", path, cause))?;
    match draft.persist_noclobber(path) {
        Err(cause) if cause.error.kind() != io::ErrorKind::AlreadyExists => {
            Err(Error::io(action(), cause))
        }
        _ => File::open(directory).and_then(|directory| directory.sync_all()).cannot(action),
    }
}

fn is_large(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() > LARGE)
}

/// Damage is remembered in a file beside the log, since a write would give it a new checksum.
fn open_existing(path: &Path, check: bool) -> Result<(Database, String, Seq)> {
    let marker = path.with_added_extension("damaged");
    let opened = open_database(path, check || marker.exists());
    let _ = match &opened {
        Ok(_) => fs::remove_file(marker),
        Err(error) if error.kind == ErrorKind::Damaged => fs::write(marker, ""),
        Err(_) => Ok(()),
    };
    opened
}

fn open_database(path: &Path, check: bool) -> Result<(Database, String, Seq)> {
    let failed = |cause| explain("open", path, cause);
    let mut builder = Database::builder();
    let database =
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(check).open(path);
    let database = database.map_err(|cause| failed(cause.into()))?;
    let view = View::of(&database).map_err(failed)?;
    let format = view.format().map_err(failed)?;
    if format > FORMAT {
        return Err(Error::refused(format!(
            "the event log {} has format {format}, and this Sandkeep reads only up to {FORMAT}",
            path.display()
        ))
        .hint("use the newer Sandkeep that wrote it"));
    }
    let (id, head) = (view.id().map_err(failed)?, view.head().map_err(failed)?);
    drop(view);
    Ok((database, id, head))
}

pub(crate) fn explain(verb: &str, path: &Path, cause: redb::Error) -> Error {
    use redb::Error::{
        Corrupted, DatabaseAlreadyOpen, Io, PreviousIo, TableDoesNotExist, TableTypeMismatch,
    };

    let action = format!("{verb} the event log {}", path.display());
    let message = format!("cannot {action}: {cause}");
    let is_garbage = |cause: &io::Error| {
        matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
    };
    match cause {
        Io(cause) if !is_garbage(&cause) => Error::io(action, cause),
        Io(_) | Corrupted(_) | TableDoesNotExist(_) | TableTypeMismatch(_) => {
            Error::damaged(message)
                .hint("`sandkeep daemon stop`, then put back a copy of that file, or move it away to start with no history")
        }
        DatabaseAlreadyOpen => Error::conflict(format!("cannot {action}: it is in use"))
            .hint("stop the other Sandkeep daemon that has it open"),
        PreviousIo => {
            Error::failed(format!("cannot {action}: another write to it has just failed"))
                .hint("check that its disk has space, and try again")
        }
        _ => Error::failed(message),
    }
}
