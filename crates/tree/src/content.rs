//! A file's bytes as objects: one if it is small, else chunks cut by content and a list of them.
//!
//! Files are compared by digest, so these sizes and the cut points are part of the stored format.

use std::io::Read;

use fastcdc::v2020::FastCDC;
use sandkeep_types::{Digest, Error, IoContext, Result};

use crate::codec::digest_list;
use crate::{Class, File, ObjectSource, Sink};

const MAX_WHOLE: usize = 512 << 10;
const MIN_CHUNK: usize = 64 << 10;
const MEAN_CHUNK: usize = 256 << 10;
const MAX_CHUNK: usize = 1 << 20;
const WINDOW: usize = 3 * MAX_CHUNK;

/// In the list of a larger file, a chunk that repeats stands once.
const MAX_LISTED_IN_FULL: u64 = 256 << 30;
/// In a list, this and a number say how often the chunk before it comes in all.
const REPEATS: [u8; 24] = [0xff; 24];

/// A reader that can pass over holes.
pub trait Sparse: Read {
    /// How many of the next bytes are known to be zeros.
    fn zeros_ahead(&mut self) -> u64;

    fn skip(&mut self, length: u64);
}

struct Dense<R>(R);

impl<R: Read> Read for Dense<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> Sparse for Dense<R> {
    fn zeros_ahead(&mut self) -> u64 {
        0
    }

    fn skip(&mut self, _: u64) {}
}

/// The objects whose bytes, in order, are a file, each with how often it comes in a row.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Chunks(pub Vec<(Digest, u64)>);

impl Chunks {
    fn push(&mut self, digest: Digest, times: u64) {
        match self.0.last_mut() {
            Some((last, count)) if *last == digest => *count = count.saturating_add(times),
            _ => self.0.push((digest, times)),
        }
    }

    /// Without the repeats.
    pub fn objects(&self) -> impl DoubleEndedIterator<Item = Digest> {
        self.0.iter().map(|(digest, _)| *digest)
    }

    pub fn in_order(&self) -> impl Iterator<Item = Digest> {
        self.0.iter().flat_map(|(digest, times)| std::iter::repeat_n(*digest, *times as usize))
    }

    fn encode(&self, size: u64) -> Vec<u8> {
        let mut list = Vec::new();
        for (digest, times) in &self.0 {
            match *times > 1 && size > MAX_LISTED_IN_FULL {
                true => list.extend([&digest.0[..], &REPEATS, &times.to_le_bytes()].concat()),
                false => list.extend(digest.0.repeat(*times as usize)),
            }
        }
        list
    }

    fn decode(list: &[u8]) -> Option<Self> {
        let mut chunks = Self::default();
        for digest in digest_list(list)? {
            match digest.0.strip_prefix(&REPEATS) {
                None => chunks.push(digest, 1),
                Some(times) => chunks.0.last_mut()?.1 = u64::from_le_bytes(times.try_into().ok()?),
            }
        }
        Some(chunks)
    }
}

/// Stores all that `reader` gives, and returns its digest and size. `expected` only sizes a buffer.
pub fn write_file(sink: &dyn Sink, reader: impl Read, expected: u64) -> Result<(Digest, u64)> {
    write_sparse(sink, Dense(reader), expected)
}

/// As [`write_file`], and with the same result, but holes are not read.
pub fn write_sparse(sink: &dyn Sink, reader: impl Sparse, expected: u64) -> Result<(Digest, u64)> {
    write_changed(sink, reader, expected, &|_, _| Ok(Vec::new()))
}

/// Given an offset at which a file is cut, and the chunk before that, it returns stored chunks that are known
/// to come next, with their lengths.
pub type KnownChunks<'a> = &'a dyn Fn(u64, Digest) -> Result<Vec<(Digest, u64)>>;

/// As [`write_sparse`], and with the same result, but what is `known` is not read.
pub fn write_changed(
    sink: &dyn Sink,
    mut reader: impl Sparse,
    expected: u64,
    known: KnownChunks,
) -> Result<(Digest, u64)> {
    let mut window = Vec::with_capacity(expected.saturating_add(1).min(WINDOW as u64) as usize);
    let mut size = fill(&mut window, &mut reader)?;
    if window.len() <= MAX_WHOLE {
        return Ok((sink.put(Class::Content, &window)?, size));
    }
    let mut chunks = Chunks::default();
    loop {
        let ended = window.len() < WINDOW;
        let mut used = 0;
        for chunk in FastCDC::new(&window, MIN_CHUNK, MEAN_CHUNK, MAX_CHUNK) {
            // A cut made with less than a whole chunk in view would depend on the window.
            if !ended && window.len() - used < MAX_CHUNK {
                break;
            }
            chunks.push(sink.put(Class::Content, &window[used..used + chunk.length])?, 1);
            used += chunk.length;
        }
        if ended {
            return Ok((sink.put(Class::Listing, &chunks.encode(size))?, size));
        }
        window.drain(..used);
        let (cut, last) = (size - window.len() as u64, chunks.objects().next_back());
        for (digest, length) in last.map(|last| known(cut, last)).transpose()?.unwrap_or_default() {
            chunks.push(digest, 1);
            let unread = length - window.drain(..window.len().min(length as usize)).len() as u64;
            reader.skip(unread);
            size += unread;
        }
        // Zeros are cut at their greatest length, so to pass whole chunks of them moves no cut.
        let is_zeros = window.iter().all(|byte| *byte == 0);
        if is_zeros && let times @ 1.. = reader.zeros_ahead() / MAX_CHUNK as u64 {
            chunks.push(sink.put(Class::Content, &vec![0; MAX_CHUNK])?, times);
            reader.skip(times * MAX_CHUNK as u64);
            size += times * MAX_CHUNK as u64;
        }
        size += fill(&mut window, &mut reader)?;
    }
}

fn fill(window: &mut Vec<u8>, reader: &mut impl Read) -> Result<u64> {
    let room = (WINDOW - window.len()) as u64;
    reader.take(room).read_to_end(window).map(|length| length as u64).cannot(|| "read")
}

pub fn chunks(source: &dyn ObjectSource, file: &File) -> Result<Chunks> {
    if file.size <= MAX_WHOLE as u64 {
        return Ok(Chunks(vec![(file.content, 1)]));
    }
    Chunks::decode(&source.get(&file.content)?)
        .ok_or_else(|| Error::damaged(format!("the chunk list {} cannot be read", file.content)))
}

/// Up to `length` bytes from `offset`. No chunk after them is read.
pub fn read_part(
    source: &dyn ObjectSource,
    file: &File,
    offset: u64,
    length: usize,
) -> Result<Vec<u8>> {
    let (mut bytes, mut to_skip) = (Vec::new(), offset as usize);
    for chunk in chunks(source, file)?.in_order().take(file.size as usize / MIN_CHUNK + 1) {
        let chunk = source.get(&chunk)?;
        bytes.extend(chunk.iter().skip(to_skip).take(length - bytes.len()));
        to_skip = to_skip.saturating_sub(chunk.len());
        if bytes.len() == length {
            break;
        }
    }
    Ok(bytes)
}

/// The whole file in memory. The caller checks its size first.
pub fn read_file(source: &dyn ObjectSource, file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for chunk in chunks(source, file)?.in_order().take(file.size as usize / MIN_CHUNK + 1) {
        bytes.extend(source.get(&chunk)?);
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Draft, Mtime};

    fn store(objects: &Draft, bytes: &[u8]) -> File {
        let (content, size) = write_file(objects, bytes, 0).unwrap();
        File { mode: 0, size, mtime: Mtime::default(), content, link: None, attributes: None }
    }

    fn noise(len: usize) -> Vec<u8> {
        (0..len / 32 + 1).flat_map(|n| Digest::of(&(n as u64).to_le_bytes()).0).take(len).collect()
    }

    #[test]
    fn files_of_every_boundary_size_read_back() {
        let (objects, noise) = (Draft::default(), noise(WINDOW + 1));
        for len in [0, 1, MAX_WHOLE, MAX_WHOLE + 1, WINDOW - 1, WINDOW, WINDOW + 1] {
            let file = store(&objects, &noise[..len]);
            assert_eq!(file.size, len as u64);
            assert!(read_file(&objects, &file).unwrap() == noise[..len], "{len}");
        }
    }

    #[test]
    fn an_insertion_stores_only_the_chunks_around_it_and_the_cuts_never_move() {
        let objects = Draft::default();
        let mut bytes = noise(8 << 20);
        let before = store(&objects, &bytes);
        assert_eq!(format!("{:.16}", before.content), "e7487c12e0cdadb4");
        bytes.insert(fastrand::Rng::with_seed(1).usize(..1 << 20), 0);
        let old = chunks(&objects, &before).unwrap();
        let new = chunks(&objects, &store(&objects, &bytes)).unwrap();
        assert!(new.0.iter().filter(|chunk| !old.0.contains(chunk)).count() <= 2);
    }

    /// Some noise, a hole of this length, and more noise.
    struct Holed {
        at: u64,
        hole: u64,
        noise: Vec<u8>,
        knows_it: bool,
    }

    impl Read for Holed {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let edge = self.noise.len() as u64;
            let length = match self.at.checked_sub(edge + self.hole) {
                Some(after) => (&self.noise[after as usize..]).read(buffer)?,
                None if self.at < edge => (&self.noise[self.at as usize..]).read(buffer)?,
                None => std::io::repeat(0).take(edge + self.hole - self.at).read(buffer)?,
            };
            self.at += length as u64;
            Ok(length)
        }
    }

    impl Sparse for Holed {
        fn zeros_ahead(&mut self) -> u64 {
            let within = self.at.checked_sub(self.noise.len() as u64).filter(|_| self.knows_it);
            within.map_or(0, |within| self.hole.saturating_sub(within))
        }

        fn skip(&mut self, length: u64) {
            self.at += length;
        }
    }

    #[test]
    fn a_hole_is_stored_as_its_zeros_would_be_and_a_huge_one_in_a_short_list() {
        let objects = Draft::default();
        let store = |hole, edge, knows_it| {
            write_sparse(&objects, Holed { at: 0, hole, noise: noise(edge), knows_it }, 0).unwrap()
        };
        for (hole, edge) in [(9 << 20, 0), (7_654_321, 300_000), (5 << 20, 4096)] {
            assert_eq!(store(hole, edge, true), store(hole, edge, false));
        }
        let (content, size) = store(1 << 44, 5, true);
        assert!(size == (1 << 44) + 10 && objects.get(&content).unwrap().len() <= 4 * 32);
        let file =
            File { mode: 0, size, mtime: Mtime::default(), content, link: None, attributes: None };
        let length =
            |(digest, times): &(Digest, u64)| objects.get(digest).unwrap().len() as u64 * times;
        assert_eq!(chunks(&objects, &file).unwrap().0.iter().map(length).sum::<u64>(), size);
    }
}
