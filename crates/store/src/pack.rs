//! The stored form of a pack. `docs/formats.md` describes it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sandkeep_tree::Class;
use sandkeep_types::Digest;

pub const PACK_MAGIC: [u8; 8] = *b"SKPACK\0\x01";
const FRAME_MAGIC: [u8; 4] = *b"SKFR";
/// Magic, class, object count, payload length and payload checksum.
const FIXED: usize = 4 + 1 + 4 + 4 + CHECKSUM;
const CHECKSUM: usize = 8;
pub const ROW: usize = 32 + 4;
pub const MAX_FRAME_OBJECTS: usize = 4096;

/// A frame's table of contents.
pub struct Header {
    pub class: Class,
    /// Each object's digest and length, in the order of the payload.
    pub objects: Vec<(Digest, u32)>,
    pub payload_at: u64,
    pub payload_len: u32,
    pub checksum: Checksum,
}

pub type Checksum = [u8; CHECKSUM];

pub fn checksum(bytes: &[u8]) -> Checksum {
    let mut sum = [0; CHECKSUM];
    sum.copy_from_slice(&blake3::hash(bytes).as_bytes()[..CHECKSUM]);
    sum
}

/// The bytes that go in front of `payload`, whose checksum is `sum`.
pub fn encode_header(
    class: Class,
    objects: &[(Digest, u32)],
    payload: &[u8],
    sum: Checksum,
) -> Vec<u8> {
    let mut out = Vec::with_capacity(FIXED + objects.len() * ROW + CHECKSUM);
    out.extend(FRAME_MAGIC);
    out.push(u8::from(class == Class::Listing));
    out.extend((objects.len() as u32).to_le_bytes());
    out.extend((payload.len() as u32).to_le_bytes());
    out.extend(sum);
    for (digest, len) in objects {
        out.extend(digest.0);
        out.extend(len.to_le_bytes());
    }
    out.extend(checksum(&out));
    out
}

/// A frame with no objects, written after a sync: all that precedes it reached the disk.
pub fn seal() -> Vec<u8> {
    encode_header(Class::Content, &[], &[], checksum(&[]))
}

/// The whole frames of a pack, in order. Damage costs only the frames that it hit.
///
/// A power cut can leave a good header in front of a lost payload, so frames after the last seal
/// are checked against their checksum, and synced, before anything comes to depend on them.
pub fn read_headers(file: &File) -> io::Result<Vec<Header>> {
    let len = file.metadata()?.len();
    let (mut headers, mut sealed) = (Vec::new(), 0);
    let mut at = PACK_MAGIC.len() as u64;
    while at < len {
        let Some(header) = read_header(file, at, len)? else {
            at = next_magic(file, at + 1, len)?;
            continue;
        };
        at = header.payload_at + u64::from(header.payload_len);
        if header.objects.is_empty() {
            sealed = headers.len();
        } else {
            headers.push(header);
        }
    }
    let unsealed = headers.split_off(sealed);
    if !unsealed.is_empty() {
        file.sync_data()?;
    }
    for header in unsealed {
        if checksum(&read_at(file, header.payload_at, header.payload_len as usize)?)
            == header.checksum
        {
            headers.push(header);
        }
    }
    Ok(headers)
}

pub fn read_at(file: &File, at: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, at)?;
    Ok(bytes)
}

fn read_header(file: &File, at: u64, len: u64) -> io::Result<Option<Header>> {
    // Most frames of a checkpoint hold a few objects, so one read usually has the whole header.
    let mut bytes = read_at(file, at, (len - at).min(512) as usize)?;
    let Some(size) = header_size(&bytes).filter(|size| at + *size as u64 <= len) else {
        return Ok(None);
    };
    if size > bytes.len() {
        bytes = read_at(file, at, size)?;
    }
    let header = decode_header(&bytes[..size], at + size as u64);
    Ok(header.filter(|header| header.payload_at + u64::from(header.payload_len) <= len))
}

fn header_size(bytes: &[u8]) -> Option<usize> {
    let count = bytes.strip_prefix(&FRAME_MAGIC)?.get(1..)?.first_chunk()?;
    let count = u32::from_le_bytes(*count) as usize;
    (count <= MAX_FRAME_OBJECTS).then_some(FIXED + count * ROW + CHECKSUM)
}

fn decode_header(bytes: &[u8], payload_at: u64) -> Option<Header> {
    let (body, sum) = bytes.split_last_chunk()?;
    if checksum(body) != *sum {
        return None;
    }
    let (fixed, rows) = body.split_at_checked(FIXED)?;
    let row = |row: &[u8; ROW]| {
        Some((Digest(*row.first_chunk()?), u32::from_le_bytes(*row.last_chunk()?)))
    };
    Some(Header {
        class: if fixed[4] == 1 { Class::Listing } else { Class::Content },
        objects: rows.as_chunks().0.iter().map(row).collect::<Option<_>>()?,
        payload_at,
        payload_len: u32::from_le_bytes(*fixed[9..].first_chunk()?),
        checksum: *fixed.last_chunk()?,
    })
}

/// Where the next frame might start, or `len`.
fn next_magic(file: &File, mut at: u64, len: u64) -> io::Result<u64> {
    while at + FRAME_MAGIC.len() as u64 <= len {
        let block = read_at(file, at, (len - at).min(64 << 10) as usize)?;
        if let Some(found) = block.windows(FRAME_MAGIC.len()).position(|w| w == FRAME_MAGIC) {
            return Ok(at + found as u64);
        }
        at += (block.len() - FRAME_MAGIC.len() + 1) as u64;
    }
    Ok(len)
}
