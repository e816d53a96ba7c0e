//! Reading part of a file without its holes.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;

use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, pread};
use sandkeep_tree::Sparse;

pub struct FileRange<'a> {
    file: BorrowedFd<'a>,
    at: u64,
    end: u64,
    /// Hears how many bytes each read gave, and can stop the reading.
    on_read: &'a dyn Fn(u64) -> io::Result<()>,
}

impl<'a> FileRange<'a> {
    pub fn new(file: BorrowedFd<'a>, offset: u64, length: u64) -> Self {
        Self { file, at: offset, end: offset.saturating_add(length), on_read: &|_| Ok(()) }
    }

    #[must_use]
    pub(crate) fn reporting(self, on_read: &'a dyn Fn(u64) -> io::Result<()>) -> Self {
        Self { on_read, ..self }
    }
}

impl Read for FileRange<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.end - self.at).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let length = pread(self.file, &mut buffer[..wanted], self.at)?;
        self.at += length as u64;
        (self.on_read)(length as u64).map(|()| length)
    }
}

impl Sparse for FileRange<'_> {
    fn zeros_ahead(&mut self) -> u64 {
        let data = match seek(self.file, SeekFrom::Data(self.at)) {
            Err(Errno::NXIO) => seek(self.file, SeekFrom::End(0)),
            found => found,
        };
        data.map_or(0, |data| data.min(self.end).saturating_sub(self.at))
    }

    fn skip(&mut self, length: u64) {
        self.at += length;
    }
}
