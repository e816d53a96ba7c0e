//! Following a ref that somebody has packed while the run lasted.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_git::{Ref, encode_packed, parse_packed};
use sandkeep_tree::{Dir, Draft, Editor, Node, lookup, read_file};
use sandkeep_types::Result;

use super::{Stint, Version};
use crate::git_directory::edit;
use crate::merge::pick;
use crate::repository::Place;

const PACKED: &str = "packed-refs";
const MAX_READ: u64 = 32 << 20;

type Packed = BTreeMap<Vec<u8>, Ref>;

pub struct Packer<'a, 'b> {
    pub objects: &'a Draft<'a>,
    /// The earlier checkpoint.
    pub base: Dir,
    pub tree: &'b mut Editor<'a>,
}

impl Packer<'_, '_> {
    /// For a stint whose path now holds `now`, which it did not leave there. Returns what the path
    /// holds by value, or `None` if nothing of the stint is left to take back.
    pub fn unpack(&mut self, stint: &Stint, now: Version) -> Result<Option<Version>> {
        let (Some(git), Some(after)) = (&stint.git, &stint.after) else { return Ok(Some(now)) };
        let (repository, inner) = (&git.repository, stint.path.after(&git.repository));
        if !matches!(Place::of(&inner), Place::Ref(_)) && inner.as_bytes() != PACKED.as_bytes() {
            return Ok(Some(now));
        }
        let file = self.tree.node(&repository.join(PACKED))?;
        let (Some(text), Some(before), Some(left)) =
            (self.text(file.as_ref())?, self.text_of(&stint.before)?, self.text_of(after)?)
        else {
            return Ok(Some(now));
        };
        let (mut packed, name) = (parse_packed(&text), inner.as_bytes());
        let result = match (Ref::parse(&left), &now) {
            _ if name == PACKED.as_bytes() => {
                packed = merge([&parse_packed(&left), &packed, &parse_packed(&before)]);
                None
            }
            // The run only packed it.
            (None, _)
                if packed.get(name).is_some_and(|it| Some(it) == Ref::parse(&before).as_ref()) =>
            {
                return Ok(None);
            }
            (Some(value), Version::Absent) if packed.get(name) == Some(&value) => {
                let old = lookup(self.objects, &self.base, &repository.join(PACKED))?;
                packed.remove(name);
                packed.extend(
                    parse_packed(&self.text(old.as_ref())?.unwrap_or_default()).remove_entry(name),
                );
                Some(after.clone())
            }
            _ => return Ok(Some(now)),
        };
        edit(
            self.objects,
            self.tree,
            repository,
            vec![(PACKED.into(), Some(encode_packed(&text, &packed)))],
        )?;
        Ok(result)
    }

    /// No file is an empty one. `None` if it cannot be had.
    fn text(&self, node: Option<&Node>) -> Result<Option<Vec<u8>>> {
        match node {
            None => Ok(Some(Vec::new())),
            Some(Node::File(file)) if file.size <= MAX_READ => {
                read_file(self.objects, file).map(Some)
            }
            Some(_) => Ok(None),
        }
    }

    fn text_of(&self, version: &Version) -> Result<Option<Vec<u8>>> {
        match version {
            Version::Absent | Version::Leaf(_) => self.text(version.leaf()),
            _ => Ok(None),
        }
    }
}

/// On a conflict ours stays.
fn merge(sides: [&Packed; 3]) -> Packed {
    let names: BTreeSet<_> = sides.iter().flat_map(|side| side.keys()).collect();
    let merged = |name: &Vec<u8>| {
        let values = sides.map(|side| side.get(name));
        Some((name.clone(), pick(values).unwrap_or(values[1])?.clone()))
    };
    names.into_iter().filter_map(merged).collect()
}
