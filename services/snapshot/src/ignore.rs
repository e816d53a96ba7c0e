//! What git ignores and what it has staged, by the files of one stored tree.

use std::collections::HashMap;
use std::rc::Rc;

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use sandkeep_git::{Staged, gitfile_target};
use sandkeep_tree::{Dir, Node, ObjectSource, lookup, read_file};
use sandkeep_types::RelPath;

const MAX_RULES: u64 = 1 << 20;
const MAX_INDEX: u64 = 256 << 20;

/// What holds within one directory.
#[derive(Default)]
struct Level {
    path: RelPath,
    /// Absent for the top of the workspace or of a checkout, where no outer rule holds.
    outer: Option<Rc<Level>>,
    patterns: Vec<Pattern>,
    /// The outermost ignored directory that is or holds it.
    ignored_by: Option<RelPath>,
    /// It is absent from the tree, and so has no rules of its own.
    node: Option<Dir>,
}

/// A file that cannot be read has no rules, so that more is shown and not less.
pub struct GitView<'a> {
    source: &'a dyn ObjectSource,
    tree: Dir,
    levels: HashMap<RelPath, Rc<Level>>,
    /// By the top of their checkout. `None` if the index cannot be read.
    indexes: HashMap<RelPath, Option<Staged>>,
}

impl Level {
    fn ignores(&self, path: &RelPath, is_directory: bool) -> bool {
        let inner = path.after(&self.path);
        let name_at = inner.as_bytes().iter().rposition(|byte| *byte == b'/').map(|at| at + 1);
        let matches = |pattern: &&Pattern| {
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            pattern.matches_repo_relative_path(
                inner.as_bytes().into(),
                name_at,
                Some(is_directory),
                Case::Sensitive,
                mode,
            )
        };
        match self.patterns.iter().rfind(matches) {
            Some(pattern) => !pattern.is_negative(),
            None => self.outer.as_ref().is_some_and(|outer| outer.ignores(path, is_directory)),
        }
    }

    fn checkout(&self) -> &Self {
        self.outer.as_ref().map_or(self, |outer| outer.checkout())
    }
}

impl<'a> GitView<'a> {
    pub fn new(source: &'a dyn ObjectSource, tree: Dir) -> Self {
        Self { source, tree, levels: HashMap::new(), indexes: HashMap::new() }
    }

    fn node(&self, within: Option<Dir>, path: impl AsRef<[u8]>) -> Option<Node> {
        lookup(self.source, &within?, &RelPath::new(path).ok()?).ok()?
    }

    fn content(&self, node: Option<Node>, limit: u64) -> Option<Vec<u8>> {
        let Node::File(file) = node? else { return None };
        (file.size <= limit).then(|| read_file(self.source, &file).ok())?
    }

    /// The git directory of the checkout whose top is `top`.
    fn git_directory(&self, top: &RelPath, node: Option<Dir>) -> Option<Dir> {
        let found = match self.node(node, ".git")? {
            Node::Dir(git) => return Some(git),
            file => self.content(Some(file), MAX_RULES)?,
        };
        let path = match gitfile_target(&found)? {
            target @ [b'/', ..] => RelPath::outside(std::str::from_utf8(target).ok()?.as_ref())?,
            target => top.resolve(target, "/".as_ref())?,
        };
        match lookup(self.source, &self.tree, &path).ok()?? {
            Node::Dir(git) => Some(git),
            _ => None,
        }
    }

    fn level(&mut self, path: &RelPath) -> Rc<Level> {
        if let Some(known) = self.levels.get(path) {
            return Rc::clone(known);
        }
        let outer = path.parent().map(|parent| self.level(&parent));
        let ignored_by = outer.as_ref().and_then(|it| {
            it.ignored_by.clone().or_else(|| it.ignores(path, true).then(|| path.clone()))
        });
        let node = match outer
            .as_ref()
            .map(|outer| self.node(outer.node.filter(|_| ignored_by.is_none()), path.name()))
        {
            None => Some(self.tree),
            Some(Some(Node::Dir(node))) => Some(node),
            Some(_) => None,
        };
        let outer = outer.filter(|_| self.node(node, ".git").is_none());
        let excludes =
            self.node(self.git_directory(path, node.filter(|_| outer.is_none())), "info/exclude");
        let files = [excludes, self.node(node, ".gitignore")]
            .map(|file| self.content(file, MAX_RULES).unwrap_or_default());
        let patterns = files
            .iter()
            .flat_map(|text| gix_ignore::parse(text, false))
            .map(|(pattern, ..)| pattern)
            .collect();
        let level = Rc::new(Level { path: path.clone(), outer, patterns, ignored_by, node });
        self.levels.insert(path.clone(), Rc::clone(&level));
        level
    }

    /// The outermost ignored directory that holds `path`, or else `path` if that is ignored itself.
    /// The rules alone are asked, and git does not apply them to what it tracks.
    pub fn ignored_by(&mut self, path: &RelPath, is_directory: bool) -> Option<RelPath> {
        let level = self.level(&path.parent().filter(|_| !path.is_outside())?);
        level.ignored_by.clone().or_else(|| level.ignores(path, is_directory).then(|| path.clone()))
    }

    /// The index of the checkout that holds `path`, with the path in there. `None` if it cannot be read.
    pub fn index(&mut self, path: &RelPath) -> Option<(&Staged, RelPath)> {
        let level = self.level(&path.parent()?);
        let Level { path: top, node, .. } = level.checkout();
        if !self.indexes.contains_key(top) {
            let staged =
                match self.git_directory(top, *node).map(|git| self.node(Some(git), "index")) {
                    None if self.node(*node, ".git").is_some() => None,
                    None | Some(None) => Some(Staged::default()),
                    Some(index) => {
                        self.content(index, MAX_INDEX).and_then(|index| Staged::read(&index))
                    }
                };
            self.indexes.insert(top.clone(), staged);
        }
        Some((self.indexes.get(top)?.as_ref()?, path.after(top)))
    }
}
