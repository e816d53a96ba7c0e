//! What a file has beside its mode: extended attributes, ACLs, and an owner other than the user.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Names and values, in their stored form. `docs/formats.md` describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Attributes(ByteBuf);

/// What a user namespace shows in an ACL for a user or group that it does not map.
const UNMAPPED: [u8; 4] = [0xff; 4];
/// The tags of an ACL's entries that name a user or a group.
const NAMED_TAGS: [u8; 2] = [0x02, 0x08];

impl Attributes {
    pub const ACLS: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
    /// No extended attribute can have this name. Its value is a uid and a gid.
    pub const OWNER: &[u8] = b"owner";

    /// Whether snapshots hold the extended attribute `name`. The others take privileges to set.
    pub fn is_kept(name: &[u8]) -> bool {
        name.starts_with(b"user.") || Self::ACLS.contains(&name)
    }

    pub fn of(pairs: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort();
        let encode = |(name, value): (Vec<u8>, Vec<u8>)| {
            [name, vec![0], (value.len() as u32).to_le_bytes().into(), value].concat()
        };
        Self::from_bytes(pairs.into_iter().flat_map(encode).collect())
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.as_bytes();
        std::iter::from_fn(move || {
            let name = rest.split_off(..rest.iter().position(|byte| *byte == 0)?)?;
            let length = u32::from_le_bytes(*rest.split_off(..5)?.last_chunk()?);
            Some((name, rest.split_off(..length as usize)?))
        })
    }

    pub fn get(&self, wanted: &[u8]) -> Option<&[u8]> {
        self.iter().find_map(|(name, value)| (name == wanted).then_some(value))
    }

    pub fn encode_owner(user: u32, group: u32) -> (Vec<u8>, Vec<u8>) {
        (Self::OWNER.into(), [user.to_le_bytes(), group.to_le_bytes()].concat())
    }

    /// The uid and the gid.
    pub fn owner(&self) -> Option<(u32, u32)> {
        let (user, group) = self.get(Self::OWNER)?.split_first_chunk()?;
        Some((u32::from_le_bytes(*user), u32::from_le_bytes(*group.first_chunk()?)))
    }

    /// Completes what was read in a user namespace, where other users and groups have no ids, from
    /// another reading of the same file. An ACL's entry that cannot be completed is left out.
    #[must_use]
    pub fn with_ids_of(&self, known: &Self) -> Self {
        Self::of(self.iter().filter_map(|(name, value)| {
            let value = match name {
                Self::OWNER => known.get(name)?.into(),
                _ if Self::ACLS.contains(&name) => complete_acl(value, known.get(name)),
                _ => value.into(),
            };
            Some((name.into(), value))
        }))
    }
}

/// An ACL is a version (4 bytes) and entries, each a tag (2), rights (2) and an id (4).
fn complete_acl(seen: &[u8], known: Option<&[u8]>) -> Vec<u8> {
    let known = known.filter(|known| known.len() == seen.len());
    let mut acl: Vec<_> = seen.iter().take(4).copied().collect();
    for (at, entry) in (4..).step_by(8).zip(seen.get(4..).unwrap_or_default().chunks_exact(8)) {
        if !NAMED_TAGS.contains(&entry[0]) || entry[4..] != UNMAPPED {
            acl.extend(entry);
        } else if let Some(known) = known.filter(|known| known[at] == entry[0]) {
            acl.extend(entry[..4].iter().chain(&known[at + 4..at + 8]));
        }
    }
    acl
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_acl(entries: &[(u8, u8, u32)]) -> Attributes {
        let entries =
            entries.iter().flat_map(|(tag, rights, id)| [[*tag, 0, *rights, 0], id.to_le_bytes()]);
        let acl = [[2, 0, 0, 0]].into_iter().chain(entries).flatten().collect();
        Attributes::of([(b"user.note".into(), b"a\0b".into()), (Attributes::ACLS[0].into(), acl)])
    }

    #[test]
    fn an_unmapped_id_comes_from_the_other_reading_or_its_entry_goes() {
        let [owner, mask] = [(1, 6, u32::MAX), (16, 4, u32::MAX)];
        let seen = with_acl(&[owner, (2, 4, u32::MAX), mask]);
        let known = with_acl(&[owner, (2, 6, 33), (16, 6, u32::MAX)]);
        assert_eq!(seen.with_ids_of(&known), with_acl(&[owner, (2, 4, 33), mask]));
        assert_eq!(seen.with_ids_of(&Attributes::default()), with_acl(&[owner, mask]));
        assert_eq!(seen.get(b"user.note"), Some(&b"a\0b"[..]));
    }
}
