//! A file's bytes as objects: one if it is small, else chunks cut by content and a list of them.
//!
//! Files are compared by digest, so these sizes and the cut points are part of the stored format.

use std::io::Read;

use fastcdc::v2020::FastCDC;
use sandkeep_types::{Digest, Error, IoContext, Result};

use crate::codec::digest_list;
use crate::{Class, File, Sink, Source};

const MAX_WHOLE: usize = 512 << 10;
const MIN_CHUNK: usize = 64 << 10;
const MEAN_CHUNK: usize = 256 << 10;
const MAX_CHUNK: usize = 1 << 20;
const WINDOW: usize = 3 * MAX_CHUNK;

/// Stores all that `reader` gives, and returns its digest and size. `expected` only sizes a buffer.
pub fn write_file(sink: &dyn Sink, mut reader: impl Read, expected: u64) -> Result<(Digest, u64)> {
    let mut window = Vec::with_capacity(expected.saturating_add(1).min(WINDOW as u64) as usize);
    let mut fill = |window: &mut Vec<u8>| {
        let room = (WINDOW - window.len()) as u64;
        reader.by_ref().take(room).read_to_end(window).cannot(|| "read")
    };
    let mut size = fill(&mut window)? as u64;
    if window.len() <= MAX_WHOLE {
        return Ok((sink.put(Class::Content, &window)?, size));
    }
    let mut list = Vec::new();
    loop {
        let ended = window.len() < WINDOW;
        let mut used = 0;
        for chunk in FastCDC::new(&window, MIN_CHUNK, MEAN_CHUNK, MAX_CHUNK) {
            // A cut made with less than a whole chunk in view would depend on the window.
            if !ended && window.len() - used < MAX_CHUNK {
                break;
            }
            list.extend(sink.put(Class::Content, &window[used..used + chunk.length])?.0);
            used += chunk.length;
        }
        if ended {
            return Ok((sink.put(Class::Listing, &list)?, size));
        }
        window.drain(..used);
        size += fill(&mut window)? as u64;
    }
}

/// The objects whose bytes, in order, are the file.
pub fn chunks(source: &dyn Source, file: &File) -> Result<Vec<Digest>> {
    if file.size <= MAX_WHOLE as u64 {
        return Ok(vec![file.content]);
    }
    digest_list(&source.get(&file.content)?)
        .ok_or_else(|| Error::damaged(format!("the chunk list {} cannot be read", file.content)))
}

/// The whole file in memory. The caller checks its size first.
pub fn read_file(source: &dyn Source, file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for chunk in chunks(source, file)? {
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
        File { mode: 0, size, mtime: Mtime::default(), content, link: None }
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
        assert!(new.iter().filter(|chunk| !old.contains(chunk)).count() <= 2);
    }
}
