//! The verdict on the new content of a file that git obeys.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use sandkeep_git::{GitConfig, gitfile_target};
use sandkeep_types::RelPath;

use crate::ProtectionRules;
use crate::names::is_among;

/// For any other strategy git runs `git-merge-<strategy>`.
const STRATEGIES: [&str; 6] = ["octopus", "ort", "ours", "recursive", "resolve", "subtree"];

/// The workspace paths that a harmless file leads git through. Each must be a directory or
/// nothing, since git follows a link, and a file that starts with `gitdir:`.
pub(crate) type Followed = Vec<RelPath>;

impl ProtectionRules {
    /// A larger file is never harmless, so nobody need read more than one byte past this.
    pub const MAX_JUDGED: usize = 1 << 20;

    /// Whether the host may see `new` in place of `old` at a [judged](crate::Verdict::Judged)
    /// `path`. `None` is no file. `is_nondirectory` asks whether the workspace now has a link, a
    /// file or the like at a path.
    pub fn is_harmless(
        &self,
        path: &RelPath,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
        is_nondirectory: &dyn Fn(&RelPath) -> bool,
    ) -> bool {
        self.judge(path, old, new).is_some_and(|followed| !followed.iter().any(is_nondirectory))
    }

    /// Call this when a harmless change has gone through. It was harmless because of where it
    /// leads, so from now on a link or a file on that way is held.
    pub fn let_through(&mut self, path: &RelPath, old: Option<&[u8]>, new: Option<&[u8]>) {
        self.followed.extend(self.judge(path, old, new).unwrap_or_default());
    }

    /// `None` unless the change is harmless.
    fn judge(&self, path: &RelPath, old: Option<&[u8]>, new: Option<&[u8]>) -> Option<Followed> {
        if [old, new].iter().flatten().any(|text| text.len() > Self::MAX_JUDGED) {
            return None;
        }
        let directory = path.parent()?;
        match (path.name(), new) {
            _ if old == new => Some(Vec::new()),
            (b"config" | b"config.worktree", _) => self.judge_config(path, old, new),
            (_, None) => Some(Vec::new()),
            (name @ (b".git" | b"commondir"), Some(new)) => {
                self.judge_pointer(&directory, pointer_target(name, new)?)
            }
            (b"git-rebase-todo", Some(new)) => {
                let known: HashSet<_> = exec_lines(old.unwrap_or_default()).collect();
                exec_lines(new).all(|line| known.contains(line)).then(Vec::new)
            }
            (b"alternates", Some(new)) => {
                let (objects, known) = (
                    directory.parent()?,
                    HashSet::<_>::from_iter(old.unwrap_or_default().split(|byte| *byte == b'\n')),
                );
                let mut added = new
                    .split(|byte| *byte == b'\n')
                    .filter(|line| !line.is_empty() && !known.contains(line));
                added
                    .all(|line| {
                        self.spell(&objects, line)
                            .is_some_and(|(end, _)| self.inside(&end).is_some())
                    })
                    .then(Vec::new)
            }
            (b"strategy", Some(new)) => {
                is_among(new.strip_suffix(b"\n").unwrap_or(new), &STRATEGIES).then(Vec::new)
            }
            (b"opts", Some(new)) => {
                let options = GitConfig::parse(new).ok()?;
                let mut strategies = options.entries().iter().filter(|it| it.key == "strategy");
                strategies
                    .all(|it| it.value.as_ref().is_some_and(|name| is_among(name, &STRATEGIES)))
                    .then(Vec::new)
            }
            _ => None,
        }
    }

    fn judge_pointer(&self, from: &RelPath, text: &[u8]) -> Option<Followed> {
        // A relative pointer moves with its directory. One that only goes up to a `.git` then
        // still leads to the user's own repository, or to a protected one.
        let first = text.split(|byte| *byte == b'/').find(|name| !matches!(*name, b"." | b".."));
        if !text.starts_with(b"/") && first.is_some_and(|name| name != b".git") {
            return None;
        }
        let (end, followed) = self.spell(from, text)?;
        self.is_git_directory(&self.inside(&end)?).then_some(followed)
    }

    /// Where `text` leads from `from` on the host, if no link is on the way.
    pub(crate) fn spell(&self, from: &RelPath, text: &[u8]) -> Option<(PathBuf, Followed)> {
        if text.is_empty() || text.len() > MAX_PATH || text.contains(&0) {
            return None;
        }
        let workspace = self.workspace.as_ref()?;
        let (mut at, mut followed) = (from.under(workspace), Vec::new());
        let mut is_elsewhere = false;
        for part in Path::new(OsStr::from_bytes(text)).components() {
            match part {
                // The host may have a link there, whose parent is not the one that is spelt.
                Component::ParentDir if is_elsewhere => return None,
                Component::ParentDir => drop(at.pop()),
                Component::CurDir => {}
                part => {
                    at.push(part);
                    let inside = self.inside(&at);
                    let is_on_the_way =
                        self.roots.iter().chain([workspace]).any(|root| root.starts_with(&at));
                    is_elsewhere = inside.is_none() && !is_on_the_way;
                    followed.extend(inside.filter(|path| !path.is_root()));
                }
            }
        }
        Some((at, followed))
    }

    pub(crate) fn inside(&self, path: &Path) -> Option<RelPath> {
        RelPath::covered(path, self.workspace.as_ref()?, &self.roots)
    }
}

/// The kernel takes no longer path.
const MAX_PATH: usize = 4096;

/// The path in a `.git` file, or in a `commondir` or `gitdir`.
pub(crate) fn pointer_target<'a>(name: &[u8], content: &'a [u8]) -> Option<&'a [u8]> {
    match name {
        b".git" => gitfile_target(content),
        _ => content.strip_suffix(b"\n").filter(|text| !matches!(text, [.., b'\r' | b'\n'])),
    }
}

/// The lines of a rebase's to-do list that git could take for `exec` or its short form.
fn exec_lines(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = list.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_start);
    lines.filter(|line| line.starts_with(b"exec") || line.starts_with(b"x"))
}

#[cfg(test)]
mod tests;
