//! Reads and moves refs by value, whether they are loose, packed or in a reftable.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_types::Result;

use crate::object::ObjectId;
use crate::{Files, STASH_LOG, reftable};

const MAX_LOOSE: usize = 4096;
/// About 400,000 refs.
const MAX_PACKED: usize = 32 << 20;
const MAX_STASH_LOG: usize = 1 << 20;
/// The most entries beneath a name that a listing looks at.
const MAX_LISTED: usize = 512;
const PACKED: &[u8] = b"packed-refs";
pub const STASH: &[u8] = b"refs/stash";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Object(ObjectId),
    Symbolic(Vec<u8>),
}

/// Two are equal if their values are.
#[derive(Clone, Debug, Eq)]
pub struct Ref {
    pub value: Value,
    /// What an annotated tag leads to, where that is stored.
    pub(crate) peeled: Option<ObjectId>,
}

/// By full name. `None` deletes.
pub type Updates = BTreeMap<Vec<u8>, Option<Ref>>;

/// A path in the git directory, and its new content. `None` deletes.
pub type RefEdit = (Vec<u8>, Option<Vec<u8>>);

pub struct Refs<'a> {
    files: &'a dyn Files,
    /// Those that have no file of their own.
    listed: BTreeMap<Vec<u8>, Ref>,
    storage: Storage,
}

enum Storage {
    /// With the text of `packed-refs`.
    Files(Vec<u8>),
    Reftable(reftable::Stack),
}

impl Value {
    pub fn into_symbolic(self) -> Option<Vec<u8>> {
        if let Self::Symbolic(name) = self { Some(name) } else { None }
    }
}

impl PartialEq for Ref {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl From<ObjectId> for Ref {
    fn from(id: ObjectId) -> Self {
        Self { value: Value::Object(id), peeled: None }
    }
}

impl Ref {
    /// From the content of a loose ref.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let value = match text.trim_ascii().strip_prefix(b"ref:") {
            Some(target) => Value::Symbolic(target.trim_ascii().to_vec()),
            None => Value::Object(ObjectId::parse(text.trim_ascii())?),
        };
        Some(Self { value, peeled: None })
    }

    fn to_loose(&self) -> Vec<u8> {
        match &self.value {
            Value::Object(id) => format!("{id}\n").into(),
            Value::Symbolic(target) => [b"ref: ", &target[..], b"\n"].concat(),
        }
    }
}

impl<'a> Refs<'a> {
    /// `None` if they are too many, or in a reftable that cannot be read.
    pub fn open(files: &'a dyn Files) -> Result<Option<Self>> {
        if reftable::is_used(files)? {
            let open = |(stack, listed)| Self { files, listed, storage: Storage::Reftable(stack) };
            return Ok(reftable::read(files)?.map(open));
        }
        let text = files.read(PACKED, 0, MAX_PACKED + 1)?.unwrap_or_default();
        let is_whole = text.len() <= MAX_PACKED;
        Ok(is_whole.then(|| Self {
            files,
            listed: parse_packed(&text),
            storage: Storage::Files(text),
        }))
    }

    pub fn is_reftable(&self) -> bool {
        matches!(self.storage, Storage::Reftable(_))
    }

    pub fn get(&self, name: &[u8]) -> Result<Option<Ref>> {
        let loose = if self.is_reftable() { None } else { self.files.read(name, 0, MAX_LOOSE)? };
        Ok(loose.map_or_else(|| self.listed.get(name).cloned(), |text| Ref::parse(&text)))
    }

    pub(crate) fn value(&self, name: &[u8]) -> Result<Option<Value>> {
        Ok(self.get(name)?.map(|found| found.value))
    }

    /// The full name of the branch that is checked out.
    pub fn branch(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.value(b"HEAD")?.and_then(Value::into_symbolic))
    }

    /// The names whose values differ in `other`. `changed` has the paths in which the two differ.
    pub fn differences<'p>(
        &self,
        other: &Self,
        changed: impl IntoIterator<Item = &'p [u8]>,
    ) -> Result<BTreeSet<Vec<u8>>> {
        let loose = changed.into_iter().filter_map(|path| match path {
            STASH_LOG => Some(STASH.to_vec()),
            name => {
                (name.starts_with(b"refs/") && !name.ends_with(b".lock")).then(|| name.to_vec())
            }
        });
        let listed = self.listed.keys().chain(other.listed.keys());
        let listed = listed.filter(|name| self.listed.get(*name) != other.listed.get(*name));
        let mut found = BTreeSet::new();
        for name in loose.chain(listed.cloned()) {
            if !self.agrees_on(other, &name)? {
                found.insert(name);
            }
        }
        Ok(found)
    }

    pub fn agrees_on(&self, other: &Self, name: &[u8]) -> Result<bool> {
        Ok(self.get(name)? == other.get(name)?
            && (name != STASH || self.stashes()? == other.stashes()?))
    }

    /// Whether a ref that `updates` does not delete is a directory of `name`, or has it for one.
    pub fn is_in_the_way_of(&self, name: &[u8], updates: &Updates) -> Result<bool> {
        let above = (0..name.len()).filter(|at| name[*at] == b'/').map(|at| name[..at].to_vec());
        for other in above.chain(self.names_beneath(name)?) {
            if updates.get(&other) != Some(&None) && self.get(&other)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What to change in the git directory so that it has `updates`. `None` if they are too many.
    pub fn edits(&self, updates: &Updates) -> Option<Vec<RefEdit>> {
        let packed = match &self.storage {
            _ if updates.is_empty() => return Some(Vec::new()),
            Storage::Reftable(stack) => {
                return Some(stack.push(updates)?.map(|(path, new)| (path, Some(new))).into());
            }
            Storage::Files(packed) => packed,
        };
        let mut edits: Vec<_> = updates
            .iter()
            .map(|(name, new)| (name.clone(), new.as_ref().map(Ref::to_loose)))
            .collect();
        // A deletion may make way for a directory.
        edits.sort_by_key(|(_, new)| new.is_some());
        let mut left = self.listed.clone();
        left.retain(|name, _| updates.get(name) != Some(&None));
        edits.extend(
            (left.len() < self.listed.len())
                .then(|| (PACKED.into(), Some(encode_packed(packed, &left)))),
        );
        Some(edits)
    }

    /// Some of them may be directories.
    fn names_beneath(&self, name: &[u8]) -> Result<Vec<Vec<u8>>> {
        let prefix = [name, b"/"].concat();
        let listed = self.listed.range(prefix.clone()..).map(|(name, _)| name.clone());
        let (mut loose, mut next) = (vec![name.to_vec()], 0);
        while let Some(path) = loose.get(next).filter(|_| next < MAX_LISTED).cloned() {
            loose.extend(self.files.list(&path)?.iter().map(|name| [&*path, name].join(&b'/')));
            next += 1;
        }
        let listed = listed.take_while(|name| name.starts_with(&prefix)).take(MAX_LISTED);
        Ok(listed.chain(loose.into_iter().skip(1).take(MAX_LISTED)).collect())
    }

    /// What the first of the local branches point to.
    pub(crate) fn branch_tips(&self) -> Result<Vec<ObjectId>> {
        let mut tips = Vec::new();
        for name in self.names_beneath(b"refs/heads")? {
            if let Some(Value::Object(id)) = self.value(&name)? {
                tips.push(id);
            }
        }
        Ok(tips)
    }

    pub fn stash_log(&self) -> Result<Vec<u8>> {
        Ok(self.files.read(STASH_LOG, 0, MAX_STASH_LOG)?.unwrap_or_default())
    }

    /// Newest first. Only the log of `refs/stash` names the older ones.
    pub fn stashes(&self) -> Result<Vec<ObjectId>> {
        let log = self.stash_log()?;
        let ids = lines(&log).rev().filter_map(|line| line.split(|byte| *byte == b' ').nth(1));
        Ok(ids.filter_map(ObjectId::parse).collect())
    }
}

/// The refs in the text of `packed-refs`.
pub fn parse_packed(text: &[u8]) -> BTreeMap<Vec<u8>, Ref> {
    let mut all = Vec::<(Vec<u8>, Ref)>::new();
    for line in lines(text) {
        if let Some((id, name)) = split_at_first(line, b' ') {
            all.extend(
                ObjectId::parse(id)
                    .map(|id| (name.into(), Ref { value: Value::Object(id), peeled: None })),
            );
        } else if let Some((id, (_, tag))) = line.strip_prefix(b"^").zip(all.last_mut()) {
            tag.peeled = ObjectId::parse(id);
        }
    }
    all.into_iter().collect()
}

/// A `packed-refs` with `refs`, under the header of the `old` one.
pub fn encode_packed(old: &[u8], refs: &BTreeMap<Vec<u8>, Ref>) -> Vec<u8> {
    let header = lines(old).next().filter(|line| line.starts_with(b"#"));
    let mut text = header.map(|line| [line, b"\n"].concat()).unwrap_or_default();
    for (name, Ref { value, peeled }) in refs {
        if let Value::Object(id) = value {
            text.extend([format!("{id} ").as_bytes(), name, b"\n"].concat());
            text.extend(peeled.iter().flat_map(|id| format!("^{id}\n").into_bytes()));
        }
    }
    text
}

pub(crate) fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n')
}

pub(crate) fn split_at_first(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|byte| *byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}
