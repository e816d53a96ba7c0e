//! The newest output of a run, in a directory of segment files.
//!
//! A segment is named by the position of its first byte, counted over all segments that the run has
//! had. It holds frames: the stream (1 byte), a length (4) and that many bytes.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sandkeep_execution::{Chunk, Page, Stream};

const SEGMENT: u64 = 2 << 20;
const KEPT_SEGMENTS: usize = 8;
const HEADER: usize = 5;
pub(crate) const MAX_CHUNK: usize = 64 << 10;
/// It fits one message on the bus, also when every chunk is a single byte.
const MAX_PAGE: u64 = 128 << 10;

pub(crate) struct Recorder {
    directory: PathBuf,
    /// The positions of the segments on disk, oldest first.
    segments: VecDeque<u64>,
    newest: Option<File>,
    pub end: u64,
}

impl Recorder {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, segments: VecDeque::new(), newest: None, end: 0 }
    }

    /// `bytes` are at most [`MAX_CHUNK`]. After an error, the record is as it was.
    pub fn append(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if self.segments.back().is_none_or(|start| self.end - start >= SEGMENT) {
            self.newest = Some(File::create(self.directory.join(self.end.to_string()))?);
            self.segments.push_back(self.end);
        }
        if self.segments.len() > KEPT_SEGMENTS
            && let Some(oldest) = self.segments.pop_front()
        {
            let _ = fs::remove_file(self.directory.join(oldest.to_string()));
        }
        let (Some(file), Some(start)) = (&self.newest, self.segments.back()) else { return Ok(()) };
        let frame = [&[stream as u8][..], &(bytes.len() as u32).to_le_bytes(), bytes].concat();
        let offset = self.end - start;
        file.write_all_at(&frame, offset).inspect_err(|_| _ = file.set_len(offset))?;
        self.end += frame.len() as u64;
        Ok(())
    }

    /// Where to start reading for the last two to four megabytes.
    pub fn recent(&self) -> u64 {
        self.segments.iter().rev().take(2).copied().next_back().unwrap_or(0)
    }
}

/// The next whole frames from `position`, which is 0 or the `next` of an earlier page.
pub fn read_page(directory: &Path, position: u64) -> io::Result<Page> {
    loop {
        let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name()));
        let names = names.collect::<io::Result<Vec<_>>>()?;
        let starts = names.iter().filter_map(|name| name.to_str()?.parse::<u64>().ok());
        let holding = starts.clone().filter(|start| *start <= position).max();
        let Some(start) = holding.or(starts.clone().min()) else {
            return Ok(Page { next: position, ..Page::default() });
        };
        let mut file = match File::open(directory.join(start.to_string())) {
            // The run has just dropped it.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(position.saturating_sub(start)))?;
        file.take(MAX_PAGE).read_to_end(&mut bytes)?;
        let newest = starts.max().unwrap_or(start);
        let end =
            newest + fs::metadata(directory.join(newest.to_string())).map_or(0, |it| it.len());
        let page = Page {
            end,
            chunks: Vec::new(),
            follows_gap: start > position,
            next: position.max(start),
        };
        return Ok(with_frames(page, &bytes));
    }
}

fn with_frames(mut page: Page, mut bytes: &[u8]) -> Page {
    while let Some(([tag, length @ ..], rest)) = bytes.split_first_chunk::<HEADER>()
        && let Some((body, rest)) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)
    {
        let stream = if *tag == Stream::Stderr as u8 { Stream::Stderr } else { Stream::Stdout };
        match page.chunks.last_mut().filter(|last| last.stream == stream) {
            Some(last) => last.bytes.extend(body),
            None => page.chunks.push(Chunk { stream, bytes: body.to_vec().into() }),
        }
        page.next += (HEADER + body.len()) as u64;
        bytes = rest;
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_stay_apart_and_a_frame_that_is_half_written_waits() {
        let directory = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::new(directory.path().into());
        for (stream, text) in [(Stream::Stdout, "a"), (Stream::Stdout, "b"), (Stream::Stderr, "c")]
        {
            recorder.append(stream, text.as_bytes()).unwrap();
        }
        recorder.newest.as_ref().unwrap().write_all_at(&[1, 9, 0, 0, 0, 0], recorder.end).unwrap();
        let page = read_page(directory.path(), 0).unwrap();
        let chunks: Vec<_> = page.chunks.iter().map(|it| (it.stream, &it.bytes[..])).collect();
        assert_eq!(chunks, [(Stream::Stdout, &b"ab"[..]), (Stream::Stderr, b"c")]);
        assert_eq!(page.next, recorder.end);
        assert_eq!(read_page(directory.path(), page.next).unwrap().chunks, []);
    }

    #[test]
    fn only_the_newest_is_kept_and_a_reader_is_told_of_the_gap() {
        let directory = tempfile::tempdir().unwrap();
        let mut recorder = Recorder::new(directory.path().into());
        (0..=u8::MAX)
            .chain(0..100)
            .for_each(|n| recorder.append(Stream::Stdout, &[n; MAX_CHUNK]).unwrap());
        let (mut page, mut read) = (read_page(directory.path(), 0).unwrap(), Vec::new());
        assert!(page.follows_gap);
        while let [chunk] = &*page.chunks {
            read.extend(chunk.bytes.iter().step_by(MAX_CHUNK).copied());
            page = read_page(directory.path(), page.next).unwrap();
            assert!(!page.follows_gap);
        }
        assert_eq!(read, Vec::from_iter((128..=u8::MAX).chain(0..100)));
    }
}
