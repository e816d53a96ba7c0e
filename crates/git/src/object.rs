//! Reads commits and tags, loose or packed, as `gitformat-pack` describes them.

use std::cell::Cell;
use std::fmt;

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush, MZStatus};
use sandkeep_types::Result;

use crate::{Files, delta};

/// A larger commit or tag counts as missing.
pub(crate) const MAX_OBJECT: usize = 1 << 20;
/// Git's default is 50, and it allows no more than this.
const MAX_DELTAS: usize = 4095;
const MAX_PACKS: usize = 256;
/// What one [`Objects`] may read and produce in all. After that every object counts as missing.
const MAX_WORK: usize = 256 << 20;
/// What a read counts as, beside its bytes.
const COST_OF_READ: usize = 256;
const PIECE: usize = 2048;

const INDEX_MAGIC: &[u8] = b"\xfftOc\0\0\0\x02";
const INDEX_IDS: u64 = 8 + 256 * 4;
const LARGE_OFFSET: u64 = 1 << 31;

/// The SHA-1 or SHA-256 name of an object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(pub(crate) Vec<u8>);

impl ObjectId {
    pub fn parse(text: &[u8]) -> Option<Self> {
        hex::decode(text).ok().filter(|id| matches!(id.len(), 20 | 32)).map(Self)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(&self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Commit,
    Tag,
}

pub(crate) type Object = (Kind, Vec<u8>);

/// The objects of some states of one repository. One that is damaged counts as missing.
pub(crate) struct Objects<'a> {
    states: &'a [&'a dyn Files],
    packs: Vec<Pack<'a>>,
    work: Cell<usize>,
}

struct Pack<'a> {
    files: &'a dyn Files,
    index: Vec<u8>,
    data: Vec<u8>,
    /// For each first byte, how many ids start with it or a lower one.
    fanout: Vec<u64>,
}

enum Packed {
    Whole(Kind),
    DeltaOf(u64),
    DeltaOfId(ObjectId),
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

impl<'a> Objects<'a> {
    pub fn open(states: &'a [&'a dyn Files]) -> Result<Self> {
        let mut packs = Vec::<Pack>::new();
        for &files in states {
            let names = files.list(b"objects/pack")?;
            for stem in names.iter().filter_map(|name| name.strip_suffix(b".idx")).take(MAX_PACKS) {
                let [index, data] =
                    [&b".idx"[..], b".pack"].map(|end| [&b"objects/pack/"[..], stem, end].concat());
                if packs.iter().any(|known| known.index == index) {
                    continue;
                }
                let header = files.read(&index, 0, INDEX_IDS as usize)?.unwrap_or_default();
                if let Some(table) = header.strip_prefix(INDEX_MAGIC) {
                    let fanout = table.chunks_exact(4).map(number).collect();
                    packs.push(Pack { files, index, data, fanout });
                }
            }
        }
        Ok(Self { states, packs, work: Cell::new(0) })
    }

    pub fn get(&self, id: &ObjectId) -> Result<Option<Object>> {
        for pack in &self.packs {
            if let Some(offset) = self.find(pack, id)? {
                return self.unpack(pack, offset, id.0.len());
            }
        }
        let path = format!("objects/{}/{}", hex::encode(&id.0[..1]), hex::encode(&id.0[1..]));
        for &files in self.states {
            let Some(bytes) = self.inflate(files, path.as_bytes(), 0)? else { continue };
            let mut parts = bytes.splitn(2, |byte| *byte == 0);
            let kind = match parts.next().and_then(|header| header.split(|b| *b == b' ').next()) {
                Some(b"commit") => Some(Kind::Commit),
                Some(b"tag") => Some(Kind::Tag),
                _ => None,
            };
            return Ok(kind.zip(parts.next().map(<[u8]>::to_vec)));
        }
        Ok(None)
    }

    fn spend(&self, work: usize) -> bool {
        self.work.set(self.work.get().saturating_add(work));
        self.work.get() <= MAX_WORK
    }

    /// It is short, or empty, at the end of the file or of the work allowed.
    fn read(&self, files: &dyn Files, path: &[u8], offset: u64, length: usize) -> Result<Vec<u8>> {
        if !self.spend(COST_OF_READ + length) {
            return Ok(Vec::new());
        }
        Ok(files.read(path, offset, length)?.unwrap_or_default())
    }

    /// Where `id` starts in the pack.
    fn find(&self, pack: &Pack, id: &ObjectId) -> Result<Option<u64>> {
        let (first, length) = (usize::from(id.0[0]), id.0.len());
        let (Some(&count), Some(&(mut high))) = (pack.fanout.get(255), pack.fanout.get(first))
        else {
            return Ok(None);
        };
        let mut low = first.checked_sub(1).map_or(0, |before| pack.fanout[before]);
        let read = |offset, length| self.read(pack.files, &pack.index, offset, length);
        while low < high {
            let middle = low.midpoint(high);
            match read(INDEX_IDS + middle * length as u64, length)?.cmp(&id.0) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => {
                    // After the ids come a checksum and then an offset for each.
                    let offsets = INDEX_IDS + count * (length as u64 + 4);
                    let offset = number(&read(offsets + middle * 4, 4)?);
                    return Ok(Some(match offset.checked_sub(LARGE_OFFSET) {
                        Some(large) => number(&read(offsets + count * 4 + large * 8, 8)?),
                        None => offset,
                    }));
                }
            }
        }
        Ok(None)
    }

    fn unpack(&self, pack: &Pack, mut offset: u64, id_length: usize) -> Result<Option<Object>> {
        let (mut deltas, mut held) = (Vec::<Vec<u8>>::new(), 0);
        while deltas.len() <= MAX_DELTAS && held <= 16 * MAX_OBJECT {
            let header = self.read(pack.files, &pack.data, offset, 64)?;
            let Some((packed, length)) = read_header(&header, offset, id_length) else { break };
            let start = offset.saturating_add(length as u64);
            let Some(bytes) = self.inflate(pack.files, &pack.data, start)? else { break };
            let base = match packed {
                Packed::Whole(kind) => {
                    let patch = |base: Vec<u8>, delta: &Vec<u8>| {
                        delta::apply(&base, delta).filter(|result| self.spend(result.len()))
                    };
                    return Ok(deltas.iter().rev().try_fold(bytes, patch).map(|it| (kind, it)));
                }
                Packed::DeltaOf(base) => Some(base),
                Packed::DeltaOfId(id) => self.find(pack, &id)?,
            };
            let Some(base) = base else { break };
            (offset, held) = (base, held + bytes.len());
            deltas.push(bytes);
        }
        Ok(None)
    }

    /// The zlib stream that starts at `offset`. Only as much of the file is read as it takes.
    fn inflate(&self, files: &dyn Files, path: &[u8], mut offset: u64) -> Result<Option<Vec<u8>>> {
        let mut input = self.read(files, path, offset, PIECE)?;
        if input.is_empty() {
            return Ok(None);
        }
        let mut state = InflateState::new_boxed(DataFormat::Zlib);
        let (mut plain, mut buffer) = (Vec::new(), [0; 4 * PIECE]);
        while plain.len() <= MAX_OBJECT {
            let step = inflate(&mut state, &input, &mut buffer, MZFlush::None);
            plain.extend(&buffer[..step.bytes_written]);
            match step.status {
                _ if !self.spend(step.bytes_written) => break,
                Ok(MZStatus::StreamEnd) => return Ok(Some(plain)),
                Ok(_) if step.bytes_consumed + step.bytes_written > 0 => {}
                _ => break,
            }
            offset = offset.saturating_add(step.bytes_consumed as u64);
            input = self.read(files, path, offset, PIECE)?;
        }
        Ok(None)
    }
}

/// What the entry at `offset` is, and the length of its header. Trees and blobs are not read.
fn read_header(header: &[u8], offset: u64, id_length: usize) -> Option<(Packed, usize)> {
    let size_length = header.iter().position(|byte| byte & 0x80 == 0)? + 1;
    let mut rest = &header[size_length..];
    let packed = match header[0] >> 4 & 7 {
        1 => Packed::Whole(Kind::Commit),
        4 => Packed::Whole(Kind::Tag),
        6 => Packed::DeltaOf(offset.checked_sub(delta::offset(&mut rest)? as u64)?),
        7 => Packed::DeltaOfId(ObjectId(rest.split_off(..id_length)?.to_vec())),
        _ => return None,
    };
    Some((packed, header.len() - rest.len()))
}
