//! A second copy of the log, in a file that is only appended to. `docs/formats.md` describes it.
//!
//! It follows each commit and is not synced: it is needed only once the log itself is lost, and is
//! brought up to date from the log at each start.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use sandkeep_bus::{Record, Seq, Subject};
use sandkeep_types::Digest;

use crate::tables::View;

const MAGIC: &[u8; 4] = b"SKEV";
const CHECKSUM: usize = 8;
/// More than a subject and the largest payload.
const MAX_BODY: u32 = 2 << 20;

pub(crate) struct LogCopy {
    path: PathBuf,
    file: File,
    length: u64,
    /// The newest event in it.
    pub head: Seq,
}

/// The copy in `directory` that was written last, and the id of its log.
pub(crate) fn newest(directory: &Path) -> Option<(PathBuf, String)> {
    let copies = fs::read_dir(directory).ok()?.flatten().filter_map(|entry| {
        let id = entry.file_name().into_string().ok().filter(|name| hex::decode(name).is_ok())?;
        let about = entry.metadata().ok().filter(|about| about.len() > 0)?;
        Some((about.modified().ok()?, entry.path(), id))
    });
    copies.max().map(|(_, path, id)| (path, id))
}

/// Hands each whole event to `visit`, in order. Returns whether all of the file was whole.
pub(crate) fn read_all<E: From<io::Error>>(
    path: &Path,
    mut visit: impl FnMut(Record) -> Result<(), E>,
) -> Result<bool, E> {
    let (mut reader, mut is_whole) = (BufReader::new(File::open(path)?), true);
    let mut at = 0;
    while !reader.fill_buf()?.is_empty() {
        if let Some((record, length)) = read_frame(&mut reader) {
            visit(record)?;
            at += length;
        } else {
            reader.seek(SeekFrom::Start(at + 1))?;
            at += reader.skip_until(MAGIC[0])? as u64;
            is_whole = false;
            if !reader.fill_buf()?.is_empty() {
                reader.seek_relative(-1)?;
            }
        }
    }
    Ok(is_whole)
}

/// With the frame's length.
fn read_frame(from: &mut impl Read) -> Option<(Record, u64)> {
    let mut start = [0; 8];
    from.read_exact(&mut start).ok()?;
    let length = Some(u32::from_le_bytes(start.strip_prefix(MAGIC)?.try_into().ok()?))
        .filter(|it| *it <= MAX_BODY)?;
    let mut rest = vec![0; length as usize + CHECKSUM + 4];
    from.read_exact(&mut rest).ok()?;
    let (body, end) = rest.split_at(length as usize);
    let (seq, body) = Some(body)
        .filter(|body| Digest::of(body).0[..CHECKSUM] == end[..CHECKSUM])?
        .split_first_chunk()?;
    let (subject, payload) = body.split_at(body.iter().position(|byte| *byte == 0)?);
    let subject = Subject::new(str::from_utf8(subject).ok()?).ok()?;
    let record = Record {
        seq: Seq(u64::from_le_bytes(*seq)),
        subject,
        payload: payload[1..].to_vec().into(),
    };
    Some((record, (start.len() + rest.len()) as u64))
}

fn frame(Record { seq, subject, payload }: &Record) -> Vec<u8> {
    let body = [&seq.0.to_le_bytes()[..], subject.as_str().as_bytes(), &[0], payload].concat();
    let length = (body.len() as u32).to_le_bytes();
    [&MAGIC[..], &length, &body, &Digest::of(&body).0[..CHECKSUM], &length].concat()
}

impl LogCopy {
    /// One whose end is torn is written again.
    pub fn open(directory: &Path, log: &View) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = directory.join(log.id().map_err(io::Error::other)?);
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path)?;
        let mut copy = Self { length: file.metadata()?.len(), path, file, head: Seq(0) };
        match copy.last() {
            Some(last) => copy.head = last.seq,
            None if copy.length > 0 => copy.rewrite(log)?,
            None => {}
        }
        Ok(copy)
    }

    fn last(&self) -> Option<Record> {
        let (mut length, mut file) = ([0; 4], &self.file);
        file.read_exact_at(&mut length, self.length.checked_sub(4)?).ok()?;
        let whole = u64::from(u32::from_le_bytes(length)) + (8 + CHECKSUM + 4) as u64;
        file.seek(SeekFrom::Start(self.length.checked_sub(whole)?)).ok()?;
        read_frame(&mut file).map(|(record, _)| record)
    }

    pub fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|about| about.nlink() == 0)
    }

    /// Adds the events that it lacks. After an error it is whole, and lacks some still.
    pub fn catch_up(&mut self, log: &View) -> io::Result<()> {
        while let records @ [.., last] = &*log.after(self.head).map_err(io::Error::other)? {
            let frames: Vec<_> = records.iter().flat_map(frame).collect();
            self.file
                .write_all_at(&frames, self.length)
                .inspect_err(|_| _ = self.file.set_len(self.length))?;
            (self.length, self.head) = (self.length + frames.len() as u64, last.seq);
        }
        Ok(())
    }

    /// Writes it again if it is damaged, or has mostly events that were deleted. `log` must be sound.
    pub fn check(&mut self, log: &View) -> io::Result<()> {
        let mut count = 0;
        let is_whole = read_all::<io::Error>(&self.path, |_| {
            count += 1;
            Ok(())
        });
        let kept = log.count().map_err(io::Error::other)?;
        if is_whole.unwrap_or(false) && (kept..=2 * kept).contains(&count) {
            Ok(())
        } else {
            self.rewrite(log)
        }
    }

    fn rewrite(&mut self, log: &View) -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(&self.path))?;
        let mut new =
            Self { path: self.path.clone(), file: draft.reopen()?, length: 0, head: Seq(0) };
        new.catch_up(log)?;
        new.file.sync_data()?;
        draft.persist(&self.path)?;
        *self = new;
        Ok(())
    }
}
