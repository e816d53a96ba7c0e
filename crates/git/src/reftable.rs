//! Reads and writes the refs of a reftable, as git's `technical/reftable` describes it. Logs are
//! neither read nor written.

use std::collections::BTreeMap;

use sandkeep_types::Result;

use crate::object::ObjectId;
use crate::refs::{Ref, Updates, Value, lines};
use crate::{Files, delta};

const LIST: &[u8] = b"reftable/tables.list";
const MAX_LIST: usize = 64 << 10;
/// Of all tables together.
const MAX_BYTES: usize = 64 << 20;
const MAX_NAME: usize = 4096;
const MAX_BLOCK: usize = (1 << 24) - 1;
/// The magic, the version, the block size and the first and last update index.
const HEADER: usize = 4 + 1 + 3 + 8 + 8;
/// Where the other sections start. A table of refs alone has zeros there.
const FOOTER_POSITIONS: usize = 5 * 8;

/// What it takes to put one more table on a stack of them.
pub(crate) struct Stack {
    list: Vec<u8>,
    last_update: u64,
    /// Version 2 names its hash after the header. Version 1 has SHA-1.
    hash: Vec<u8>,
}

pub(crate) fn is_used(files: &dyn Files) -> Result<bool> {
    files.read(LIST, 0, 0).map(|list| list.is_some())
}

type ByName = BTreeMap<Vec<u8>, Ref>;

/// `None` if a table is missing, damaged or too large.
pub(crate) fn read(files: &dyn Files) -> Result<Option<(Stack, ByName)>> {
    let list = files.read(LIST, 0, MAX_LIST)?.unwrap_or_default();
    let mut stack = Stack { list: list.clone(), last_update: 0, hash: Vec::new() };
    let (mut refs, mut room) = (BTreeMap::new(), MAX_BYTES);
    for name in lines(&list).filter(|name| !name.is_empty()) {
        let table = files.read(&[b"reftable/", name].concat(), 0, room)?.unwrap_or_default();
        room -= table.len();
        if stack.add(&table, &mut refs, &mut room).is_none() {
            return Ok(None);
        }
    }
    Ok(Some((stack, refs)))
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    let mut bytes = vec![value as u8 & 0x7f];
    while value >= 0x80 {
        value = (value >> 7) - 1;
        bytes.push(0x80 | value as u8);
    }
    out.extend(bytes.iter().rev());
}

impl Stack {
    /// Names repeat their prefixes, so they count against `room` too.
    fn add(
        &mut self,
        table: &[u8],
        refs: &mut BTreeMap<Vec<u8>, Ref>,
        room: &mut usize,
    ) -> Option<()> {
        let header = table.get(..HEADER).filter(|header| header.starts_with(b"REFT"))?;
        self.hash = if header[4] == 1 { Vec::new() } else { table.get(HEADER..HEADER + 4)?.into() };
        self.last_update = self.last_update.max(number(&header[16..]));
        let id_length = if self.hash == b"s256" { 32 } else { 20 };
        let block_size = (number(&header[5..8]) as usize).max(1);
        // The first block's length counts the header.
        let (mut start, mut skipped) = (0, HEADER + self.hash.len());
        while *table.get(start + skipped)? == b'r' {
            let length = number(table.get(start + skipped + 1..)?.get(..3)?) as usize;
            let (block, restarts) = table.get(start..start + length)?.split_last_chunk::<2>()?;
            let mut records =
                block.get(skipped + 4..block.len().checked_sub(3 * number(restarts) as usize)?)?;
            let mut name = Vec::new();
            while !records.is_empty() {
                match record(&mut records, &mut name, id_length)? {
                    Some(found) => refs.insert(name.clone(), found),
                    None => refs.remove(&name),
                };
                *room = room.checked_sub(name.len())?;
            }
            let is_padded = *table.get(start + length)? == 0;
            (start, skipped) = (start + if is_padded { block_size.max(length) } else { length }, 0);
        }
        Some(())
    }

    /// A new table with `updates`, and the list with it. `None` if they do not fit one block.
    pub fn push(&self, updates: &Updates) -> Option<[(Vec<u8>, Vec<u8>); 2]> {
        let update = self.last_update.checked_add(1)?;
        let version = if self.hash.is_empty() { 1 } else { 2 };
        let index = update.to_be_bytes();
        let header = [&b"REFT"[..], &[version, 0, 0, 0], &index, &index, &self.hash].concat();
        let mut table = [&header[..], b"r\0\0\0"].concat();
        let first = table.len();
        for (name, new) in updates {
            let (kind, value) = match new {
                None => (0, Vec::new()),
                Some(Ref { value: Value::Object(id), peeled: None }) => (1, id.0.clone()),
                Some(Ref { value: Value::Object(id), peeled: Some(peeled) }) => {
                    (2, [&id.0[..], &peeled.0].concat())
                }
                Some(Ref { value: Value::Symbolic(target), .. }) => {
                    let mut value = Vec::new();
                    push_varint(&mut value, target.len());
                    (3, [value, target.clone()].concat())
                }
            };
            table.push(0);
            push_varint(&mut table, name.len() << 3 | kind);
            table.extend([&name[..], &[0], &value].concat());
        }
        // One restart point: the first record.
        table.extend([0, 0, first as u8, 0, 1]);
        let length = Some(table.len()).filter(|length| *length <= MAX_BLOCK)? as u32;
        table[first - 3..first].copy_from_slice(&length.to_be_bytes()[1..]);
        let footer = [header, vec![0; FOOTER_POSITIONS]].concat();
        table.extend(footer.iter().chain(&crc32fast::hash(&footer).to_be_bytes()));

        let name = format!("0x{update:012x}-0x{update:012x}-{:08x}.ref", crc32fast::hash(&table));
        let list = [&self.list, name.as_bytes(), b"\n"].concat();
        Some([(format!("reftable/{name}").into(), table), (LIST.into(), list)])
    }
}

/// Makes `name` the next record's. The inner `None` is a deletion.
fn record(bytes: &mut &[u8], name: &mut Vec<u8>, id_length: usize) -> Option<Option<Ref>> {
    let (kept, length_and_kind) = (delta::offset(bytes)?, delta::offset(bytes)?);
    name.truncate(kept);
    name.extend(bytes.split_off(..length_and_kind >> 3)?);
    delta::offset(bytes).filter(|_| name.len() <= MAX_NAME)?;
    let mut id = || bytes.split_off(..id_length).map(|id| ObjectId(id.into()));
    let (value, peeled) = match length_and_kind & 7 {
        0 => return Some(None),
        1 => (Value::Object(id()?), None),
        2 => (Value::Object(id()?), Some(id()?)),
        3 => {
            let length = delta::offset(bytes)?;
            (Value::Symbolic(bytes.split_off(..length)?.into()), None)
        }
        _ => return None,
    };
    Some(Some(Ref { value, peeled }))
}
