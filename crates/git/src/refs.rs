//! Reads loose and packed refs, and the list of stashes.

use std::collections::BTreeMap;

use sandkeep_types::Result;

use crate::Files;
use crate::object::ObjectId;

const MAX_LOOSE: usize = 4096;
/// About 400,000 refs. Of a larger file, the rest is not read.
const MAX_PACKED: usize = 32 << 20;
const MAX_STASH_LOG: usize = 1 << 20;
/// The most entries of `refs/heads` that a listing of branches looks at.
const MAX_LISTED: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Object(ObjectId),
    Symbolic(Vec<u8>),
}

pub(crate) struct Refs<'a> {
    files: &'a dyn Files,
    pub packed: BTreeMap<Vec<u8>, ObjectId>,
}

impl<'a> Refs<'a> {
    pub fn open(files: &'a dyn Files) -> Result<Self> {
        let text = files.read(b"packed-refs", 0, MAX_PACKED)?.unwrap_or_default();
        // The header, and the lines that give a tag's commit, start with no id.
        let packed = lines(&text).filter_map(|line| {
            let (id, name) = split_at_first(line, b' ')?;
            Some((name.to_vec(), ObjectId::parse(id)?))
        });
        Ok(Self { files, packed: packed.collect() })
    }

    pub fn get(&self, name: &[u8]) -> Result<Option<Value>> {
        let Some(text) = self.files.read(name, 0, MAX_LOOSE)? else {
            return Ok(self.packed.get(name).cloned().map(Value::Object));
        };
        Ok(match text.trim_ascii().strip_prefix(b"ref:") {
            Some(target) => Some(Value::Symbolic(target.trim_ascii().to_vec())),
            None => ObjectId::parse(text.trim_ascii()).map(Value::Object),
        })
    }

    /// What the first of the local branches point to.
    pub fn branch_tips(&self) -> Result<Vec<ObjectId>> {
        let packed = self.packed.keys().filter(|name| name.starts_with(b"refs/heads/"));
        let mut names: Vec<_> = packed.take(MAX_LISTED).cloned().collect();
        let (mut loose, mut next) = (vec![b"refs/heads".to_vec()], 0);
        while let Some(path) = loose.get(next).filter(|_| next < MAX_LISTED).cloned() {
            loose.extend(self.files.list(&path)?.iter().map(|name| [&*path, name].join(&b'/')));
            names.push(path);
            next += 1;
        }
        let mut tips = Vec::new();
        for name in names {
            if let Some(Value::Object(id)) = self.get(&name)? {
                tips.push(id);
            }
        }
        Ok(tips)
    }

    /// Newest first. Only the log of `refs/stash` names the older ones.
    pub fn stashes(&self) -> Result<Vec<ObjectId>> {
        let log = self.files.read(b"logs/refs/stash", 0, MAX_STASH_LOG)?.unwrap_or_default();
        let ids = lines(&log).rev().filter_map(|line| line.split(|byte| *byte == b' ').nth(1));
        Ok(ids.filter_map(ObjectId::parse).collect())
    }
}

pub(crate) fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n')
}

pub(crate) fn split_at_first(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|byte| *byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}
