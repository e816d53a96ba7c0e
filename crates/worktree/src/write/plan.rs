//! Which entries a write-back must swap.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::NonZeroU64;

use sandkeep_tree::{
    Dir, File, Holds, Metadata, Node, ObjectSource, align_known, lookup, read_dir, walk,
};
use sandkeep_types::{Digest, Error, RelPath, Result};

use super::swap::Swap;

/// The names of one inode. Inode numbers are reused, so the content and mode count too.
pub type Group = (NonZeroU64, Digest, u16);

pub fn group(file: &File) -> Option<Group> {
    Some((file.link?, file.content, file.mode))
}

pub struct Plan {
    pub swaps: Vec<Swap>,
    /// Directories that stay, with their old and new metadata, deepest first.
    pub modes: Vec<(RelPath, [Metadata; 2])>,
    /// For a group of hard links, a name that is already right.
    pub links: HashMap<Group, RelPath>,
    prefix: String,
}

impl Plan {
    pub fn new(source: &dyn ObjectSource, from: &Dir, to: &Dir, prefix: &str) -> Result<Self> {
        let mut plan = Self {
            swaps: Default::default(),
            modes: Default::default(),
            links: Default::default(),
            prefix: prefix.to_owned(),
        };
        plan.compare(source, &RelPath::root(), from, to)?;
        plan.relink(source, from, to)?;
        Ok(plan)
    }

    fn compare(
        &mut self,
        source: &dyn ObjectSource,
        path: &RelPath,
        from: &Dir,
        to: &Dir,
    ) -> Result<()> {
        if from.listing != to.listing {
            let (old, new) = (read_dir(source, from)?, read_dir(source, to)?);
            for (name, nodes) in align_known([Some(from), Some(to)], [&old, &new]) {
                if name == RelPath::HOST && !path.is_root() {
                    return Err(Error::damaged(format!("the listing of {path} leads out of it")));
                }
                match nodes {
                    [old, new] if Node::alike(old, new) => {}
                    [_, Some(Node::Skipped(_))] | [Some(Node::Skipped(_)), None] => {}
                    [Some(Node::Dir(old)), Some(Node::Dir(new))] => {
                        self.compare(source, &path.join(name), old, new)?;
                    }
                    [Some(old), _] if holds_uncaptured(old) => {
                        return Err(Error::refused(format!(
                            "{} is in the way, and holds something that no snapshot has",
                            path.join(name)
                        ))
                        .hint("move it away, and try again"));
                    }
                    [old, new] => self.push(path, name, old.cloned(), new.cloned()),
                }
            }
        }
        if from.metadata() != to.metadata() && !from.is_partial() && !to.is_partial() {
            self.modes.push((path.clone(), [from.metadata(), to.metadata()]));
        }
        Ok(())
    }

    fn push(&mut self, dir: &RelPath, name: &[u8], old: Option<Node>, new: Option<Node>) {
        let temporary = format!("{}{}", self.prefix, self.swaps.len()).into_bytes().into();
        self.swaps.push(Swap { dir: dir.clone(), name: name.into(), temporary, old, new });
    }

    /// Finds files with the right content that share an inode with the wrong names.
    fn relink(&mut self, source: &dyn ObjectSource, from: &Dir, to: &Dir) -> Result<()> {
        let (have, want) = (linked_files(source, from)?, linked_files(source, to)?);
        let swapped: HashSet<_> = self.swaps.iter().map(|swap| swap.dir.join(&swap.name)).collect();
        let stays = |path: &RelPath| {
            !std::iter::successors(Some(path.clone()), RelPath::parent)
                .any(|p| swapped.contains(&p))
        };
        // The group that each present inode is to stand for; `None` for a file on its own.
        let mut claims: HashMap<Group, Option<Group>> = HashMap::new();
        for path in want.keys().chain(have.keys().filter(|path| !want.contains_key(path))) {
            if !stays(path) {
                continue;
            }
            let has = have.get(path).and_then(group);
            let wants = want.get(path).and_then(group);
            let claim = has.and_then(|has| claims.get(&has));
            if claim.is_none() && wants.is_none_or(|wants| !self.links.contains_key(&wants)) {
                claims.extend(has.map(|has| (has, wants)));
                self.links.extend(wants.map(|wants| (wants, path.clone())));
            } else if wants.is_none() || claim != Some(&wants) {
                let nodes = (lookup(source, from, path)?, lookup(source, to, path)?);
                if let (old @ Some(Node::File(_)), new @ Some(Node::File(_))) = nodes {
                    self.push(&path.parent().unwrap_or_default(), path.name(), old, new);
                }
            }
        }
        Ok(())
    }
}

fn holds_uncaptured(node: &Node) -> bool {
    node.is_uncaptured() || node.as_dir().is_some_and(|dir| dir.holds.has(Holds::SKIPPED))
}

/// The files that have another name within the tree.
fn linked_files(source: &dyn ObjectSource, root: &Dir) -> Result<BTreeMap<RelPath, File>> {
    let mut groups: HashMap<Group, Vec<(RelPath, File)>> = HashMap::new();
    walk(source, &RelPath::root(), root, Holds::HARD_LINKS, &mut |dir, entries| {
        for entry in entries {
            if let Some((file, group)) = entry.node.as_file().and_then(|f| Some((f, group(f)?))) {
                groups.entry(group).or_default().push((dir.join(&entry.name), *file));
            }
        }
        Ok(())
    })?;
    Ok(groups.into_values().filter(|names| names.len() > 1).flatten().collect())
}
