//! What a run left that the host would run.

use sandkeep_policy::HostPattern;
use sandkeep_tree::{
    Dir, Entry, File, Holds, Node, PathSet, Skip, align_known, changes, find, lookup, read_dir,
    write_file,
};
use sandkeep_types::{RelPath, Result};

use crate::layout::Layout;
use crate::{
    GuardKind, PathVerdict, Protection, ProtectionRules, Replacement, Shape, Shields, gitlinks,
    harmless_part,
};

/// One comparison of two trees.
struct Sweep<'a> {
    protection: &'a Protection<'a>,
    rules: ProtectionRules,
    before: Layout,
    now: Layout,
    shields: Shields,
}

impl Protection<'_> {
    /// What must be replaced in `present`, after a run that began with `opening`. What the run
    /// deleted stays deleted.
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
        let mut rules = self.survey(&before)?;
        // Which hosts the run was allowed is not known here, and a remote runs nothing.
        rules.allow_hosts([HostPattern::ANY]);
        let (sweep, mut found) = (Sweep { protection: self, rules, before, now, shields }, vec![]);
        sweep.directory(&RelPath::root(), Some(opening), present, false, &mut found)?;
        if shields == Shields::Held {
            let cover = self.cover(&sweep.before, false)?;
            found.retain(|replacement| !cover.shields(&replacement.path));
            for (path, _) in cover.mounted.iter().filter(|(_, it)| **it != GuardKind::Writable) {
                let linked = self.sweep_links(opening, present, path)?.into_iter();
                found.extend(linked.filter(|replacement| cover.shields(&replacement.path)));
            }
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found.dedup_by(|a, b| a.path == b.path);
        Ok(found)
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
}

impl Sweep<'_> {
    /// The node at `path`. A listing that cannot be read fails the walk, which reads it too.
    fn at(&self, layout: &Layout, path: &RelPath) -> Option<Node> {
        lookup(self.protection.objects, &layout.root, path).ok().flatten()
    }

    fn verdict(&self, layout: &Layout, path: &RelPath, node: &Node) -> PathVerdict {
        let shape = match node {
            Node::File(_) => Shape::File,
            Node::Symlink(_) | Node::Fifo { .. } => Shape::Other,
            Node::Dir(_) | Node::Skipped(_) => Shape::Directory,
        };
        self.rules.verdict(path, shape, &|path| self.at(layout, path).is_some())
    }

    /// `in_new_repository` is set beneath a directory that has just become a repository. What lay
    /// there before was never judged, so it counts as new.
    fn directory(
        &self,
        path: &RelPath,
        old: Option<&Dir>,
        new: &Dir,
        in_new_repository: bool,
        found: &mut Vec<Replacement>,
    ) -> Result<()> {
        let objects = self.protection.objects;
        let dirs = [old, Some(new)];
        let old = old.map(|dir| read_dir(objects, dir)).transpose()?.unwrap_or_default();
        let new = read_dir(objects, new)?;
        let is_git_dir = self.now.git_dirs.contains_key(path);
        let has_git = |entries: &[Entry]| find(entries, b".git").is_some();
        let in_new_repository = in_new_repository
            || is_git_dir && !self.before.git_dirs.contains_key(path)
            || has_git(&new) && !has_git(&old);
        let is_known = |node: &Option<&Node>| *node != Some(&Node::Skipped(Skip::Elsewhere));
        for (name, [was, is]) in
            align_known(dirs, [&old, &new]).filter(|(_, nodes)| nodes.iter().all(is_known))
        {
            let Some(node) = is.filter(|_| in_new_repository || !Node::alike(was, is)) else {
                continue;
            };
            let path = path.join(name);
            let verdict = self.verdict(&self.now, &path, node);
            let is_unjudged = || self.verdict(&self.before, &path, node) == PathVerdict::Ordinary;
            let was_judged = was.filter(|_| !in_new_repository || !is_unjudged());
            let replacement = match (verdict, node) {
                (PathVerdict::Ordinary, Node::Dir(dir)) => {
                    let exists = |path: &RelPath| self.at(&self.now, path).is_some();
                    // A directory without `.git` or `HEAD` in it is no repository.
                    let may_hold = dir.holds.has(Holds::GIT)
                        || self.rules.may_protect_beneath(&path, &|at| {
                            at.parent().as_ref() != Some(&path) && exists(at)
                        });
                    if may_hold {
                        let old = was.and_then(Node::as_dir);
                        self.directory(&path, old, dir, in_new_repository, found)?;
                    }
                    continue;
                }
                (PathVerdict::Ordinary, _) if is_git_dir && name == b"index" => {
                    if !self.hides_submodules(was, node)? {
                        continue;
                    }
                    was.cloned()
                }
                (PathVerdict::Ordinary, _) => continue,
                _ if self.is_unchanged(was_judged, node)? => continue,
                (PathVerdict::Judged, _) if self.is_harmless(&path, was_judged, node)? => continue,
                (PathVerdict::Judged, _) if was_judged.is_none() => {
                    self.harmless_part(&path, node)?
                }
                _ => was_judged.cloned(),
            };
            found.push(Replacement { path, node: replacement });
        }
        Ok(())
    }

    fn is_nondirectory(&self, path: &RelPath) -> bool {
        self.at(&self.now, path).is_some_and(|it| it.as_dir().is_none() && !it.is_uncaptured())
    }

    fn is_unchanged(&self, was: Option<&Node>, is: &Node) -> Result<bool> {
        Ok(match (was, is) {
            (Some(Node::Dir(was)), Node::Dir(is)) => {
                changes(self.protection.objects, [was, is], &PathSet::ALL)?.is_empty()
            }
            _ => Node::alike(was, Some(is)),
        })
    }

    fn is_harmless(&self, path: &RelPath, was: Option<&Node>, node: &Node) -> Result<bool> {
        if matches!(path.name(), b".git" | b"commondir") {
            let is_examined = self.leads_to_git_dir(path, node)?;
            // Only a broker protects a git directory that no snapshot holds.
            if is_examined || self.shields == Shields::Held {
                return Ok(is_examined);
            }
        }
        let [old, new] = [was, Some(node)].map(|node| self.protection.small_file(node));
        let (old, Some(new)) = (old?, new?) else { return Ok(false) };
        Ok(self.rules.is_harmless(path, old.as_deref(), Some(&new), &|at| self.is_nondirectory(at)))
    }

    fn leads_to_git_dir(&self, path: &RelPath, node: &Node) -> Result<bool> {
        let route = self.protection.pointer(&self.now.root, path, node)?;
        // A link on the way could be turned elsewhere later, with the pointer unchanged.
        Ok(!route.has_links() && route.end.is_some_and(|end| self.now.git_dirs.contains_key(&end)))
    }

    /// An index that cannot be read could name a submodule that no snapshot holds, and that only a
    /// broker would have protected.
    fn hides_submodules(&self, was: Option<&Node>, is: &Node) -> Result<bool> {
        let is_readable = |node: Option<&Node>| match node {
            Some(Node::File(index)) => {
                gitlinks(self.protection.objects, index).map(|links| links.is_some())
            }
            other => Ok(other.is_none()),
        };
        Ok(self.shields == Shields::Held && is_readable(was)? && !is_readable(Some(is))?)
    }

    /// A new config without the keys that are not harmless, so that its repository still works.
    fn harmless_part(&self, path: &RelPath, node: &Node) -> Result<Option<Node>> {
        let (Some(text), Node::File(file)) = (self.protection.small_file(Some(node))?, node) else {
            return Ok(None);
        };
        let is_harmless = |new: &[u8]| {
            self.rules.is_harmless(path, None, Some(new), &|at| self.is_nondirectory(at))
        };
        let Some(text) = harmless_part(path, None, &text, &is_harmless) else { return Ok(None) };
        let (content, size) = write_file(self.protection.objects, &*text, text.len() as u64)?;
        Ok(Some(Node::File(File { content, size, link: None, ..*file })))
    }
}
