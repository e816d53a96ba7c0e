//! What a run left that the host would run.

use std::collections::BTreeMap;

use sandkeep_git::{Config, Entry as Setting};
use sandkeep_tree::{
    Dir, Entry, File, Holds, Node, PathSet, align, changes, find, lookup, read_dir, write_file,
};
use sandkeep_types::{RelPath, Result};

use super::layout::{CONFIGS, Layout};
use super::{GuardKind, Protection, Replacement, Shields};
use crate::gitlinks;

type Found = BTreeMap<RelPath, Option<Node>>;

impl Protection<'_> {
    /// What must be replaced in `present`, after a run that began with the guards of `opening`.
    pub fn sweep(
        &self,
        opening: &Dir,
        present: &Dir,
        shields: Shields,
    ) -> Result<Vec<Replacement>> {
        if opening == present {
            return Ok(Vec::new());
        }
        let (before, now) = (self.layout(opening)?, self.layout(present)?);
        let mut cover = self.cover(&before)?;
        if shields == Shields::Absent {
            let mounted = std::mem::take(&mut cover.mounted).into_iter();
            // Git's own files are judged below, by what they say.
            let is_gits = |path: &RelPath| {
                let names = [CONFIGS[0], CONFIGS[1], b"commondir", b"hooks", b"worktrees"];
                let mut way = std::iter::successors(Some(path.clone()), RelPath::parent);
                way.any(|at| {
                    names.contains(&at.name())
                        && at.parent().is_some_and(|dir| before.git_dirs.contains_key(&dir))
                })
            };
            cover.watched.extend(mounted.map(|(path, _)| path).filter(|path| !is_gits(path)));
        }
        let mut found = Found::new();
        for path in &cover.watched {
            self.sweep_watched(opening, present, path, &mut found)?;
        }
        for (path, node) in &now.pointers {
            let old = before.pointers.get(path);
            if !Node::alike(old, Some(node)) && !self.leads_to_git_dir(&now, path, node)? {
                found.insert(path.clone(), old.cloned());
            }
        }
        for (dir, entries) in &now.git_dirs {
            // What lay in a directory before it became a repository was never judged.
            let old = before.git_dirs.get(dir).map_or(&[][..], Vec::as_slice);
            self.sweep_git_dir(&now, dir, [old, entries], &mut found)?;
        }
        let mut replacements: Vec<Replacement> = Vec::new();
        for (path, node) in found {
            if !cover.shields(&path)
                && !replacements.last().is_some_and(|r| path.starts_with(&r.path))
            {
                replacements.push(Replacement { path, node });
            }
        }
        for (path, _) in cover.mounted.iter().filter(|(_, kind)| **kind != GuardKind::Writable) {
            replacements.extend(self.sweep_links(opening, present, path)?);
        }
        Ok(replacements)
    }

    /// A mount covers one name of a file, and a run can write it through another.
    fn sweep_links(&self, old: &Dir, new: &Dir, path: &RelPath) -> Result<Vec<Replacement>> {
        if !old.holds.has(Holds::HARD_LINKS) {
            return Ok(Vec::new());
        }
        let all = changes(self.objects, [old, new], &PathSet(vec![path.clone()]))?.into_iter();
        let linked = all.filter_map(|change| match (change.old, change.new) {
            (Some(Node::File(was @ File { link: Some(_), .. })), Some(_)) => Some(Replacement {
                path: change.path,
                node: Some(Node::File(File { link: None, ..was })),
            }),
            _ => None,
        });
        Ok(linked.collect())
    }

    fn sweep_watched(&self, old: &Dir, new: &Dir, path: &RelPath, found: &mut Found) -> Result<()> {
        let mut at = RelPath::root();
        for name in path.names() {
            at = at.join(name);
            let (was, is) = (lookup(self.objects, old, &at)?, lookup(self.objects, new, &at)?);
            let differs = match (&was, &is) {
                (_, None) => return Ok(()),
                (Some(Node::Dir(was)), Some(Node::Dir(is))) if at == *path => {
                    !changes(self.objects, [was, is], &PathSet::ALL)?.is_empty()
                }
                _ if at == *path => !Node::alike(was.as_ref(), is.as_ref()),
                // A new link on the way would lead the host to a file that nobody watches.
                (_, is) => matches!(is, Some(Node::Symlink(_))) && was != *is,
            };
            if differs {
                found.insert(at, was);
                break;
            }
        }
        Ok(())
    }

    fn leads_to_git_dir(&self, now: &Layout, path: &RelPath, node: &Node) -> Result<bool> {
        let route = self.pointer(&now.root, path, node)?;
        // A link on the way could be turned elsewhere later, with the pointer unchanged.
        Ok(route.links.is_empty() && route.end.is_some_and(|end| now.git_dirs.contains_key(&end)))
    }

    fn sweep_git_dir(
        &self,
        now: &Layout,
        dir: &RelPath,
        [old, new]: [&[Entry]; 2],
        found: &mut Found,
    ) -> Result<()> {
        for (name, [was, is]) in align([old, new]) {
            let Some(node) = is.filter(|_| !Node::alike(was, is)) else { continue };
            let path = dir.join(name);
            match (name, node) {
                (b"hooks", Node::Dir(hooks)) => {
                    let old = was.and_then(Node::as_dir).map(|dir| read_dir(self.objects, dir));
                    let old = old.transpose()?.unwrap_or_default();
                    for hook in read_dir(self.objects, hooks)? {
                        let was = find(&old, &hook.name);
                        if !hook.name.ends_with(b".sample") && !Node::alike(was, Some(&hook.node)) {
                            found.insert(path.join(&hook.name), was.cloned());
                        }
                    }
                }
                // One that cannot be read could hide a submodule.
                (b"index", _) if self.is_plain_index(was)? && !self.is_plain_index(is)? => {
                    found.insert(path, was.cloned());
                }
                (b"commondir", _) if self.leads_to_git_dir(now, &path, node)? => {}
                (b"hooks" | b"commondir", _) => drop(found.insert(path, was.cloned())),
                _ if CONFIGS.contains(&name) => {
                    let safe = self.safe_config(now, dir, was, node)?;
                    if safe.as_ref() != Some(node) {
                        found.insert(path, was.cloned().or(safe));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn is_plain_index(&self, node: Option<&Node>) -> Result<bool> {
        match node {
            Some(Node::File(index)) => Ok(gitlinks(self.objects, index)?.is_some()),
            other => Ok(other.is_none()),
        }
    }

    /// The config without its new risky keys: `node` itself if it has none.
    fn safe_config(
        &self,
        now: &Layout,
        dir: &RelPath,
        was: Option<&Node>,
        node: &Node,
    ) -> Result<Option<Node>> {
        let parse = |node| -> Result<_> {
            Ok(self.small_file(node)?.and_then(|text| Config::parse(&text).ok()))
        };
        let (Some(config), Node::File(file)) = (parse(Some(node))?, node) else { return Ok(None) };
        let trusted = parse(was)?.unwrap_or_default();
        let mut safe = Vec::new();
        for setting in config.entries() {
            if trusted.entries().contains(setting) || self.is_safe(now, dir, setting)? {
                safe.push(setting.clone());
            }
        }
        if safe.len() == config.entries().len() {
            return Ok(Some(node.clone()));
        }
        let Ok(text) = Config::from_entries(safe).map(|config| config.to_bytes()) else {
            return Ok(None);
        };
        let (content, size) = write_file(self.objects, &*text, text.len() as u64)?;
        Ok(Some(Node::File(File { content, size, link: None, ..*file })))
    }

    fn is_safe(&self, now: &Layout, dir: &RelPath, setting: &Setting) -> Result<bool> {
        if setting.name() != b"core.worktree" {
            return Ok(setting.is_harmless());
        }
        // Git writes wherever this points, so it must be a checkout that points back.
        let route = self.route(&now.root, dir, setting.value.as_deref().unwrap_or_default())?;
        let Some(back) = route.end.filter(|_| route.links.is_empty()) else { return Ok(false) };
        let back = back.join(".git");
        match now.pointers.get(&back) {
            Some(node) => Ok(self.pointer(&now.root, &back, node)?.end.as_ref() == Some(dir)),
            None => Ok(back == *dir),
        }
    }
}
