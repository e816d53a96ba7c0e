//! Patterns for files.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use sandkeep_types::{Error, Result};

use crate::glob::{Glob, Reach, escape};

/// Where a pattern starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    /// `/etc/ssl`
    Root,
    /// `~/.ssh`
    Home,
    /// `secrets`, `./secrets`, `**/.env`
    Workspace,
}

/// Where the anchors are on this machine. Both paths are absolute.
#[derive(Clone, Copy, Debug)]
pub struct Roots<'a> {
    pub home: &'a Path,
    pub workspace: &'a Path,
}

/// A path or a glob. A match covers all that is beneath it, so `secrets/**` is `secrets`.
///
/// `*`, `?` and `[a-z]` stay within a name and match a leading dot, `**` crosses directories, and
/// a backslash makes the next character plain. Matching is by spelling: the caller resolves links
/// and `..` first.
///
/// To find every match, start at [`base`](Self::base), stop at a path that
/// [`matches`](Self::matches), and enter a directory only if it
/// [`could_match_beneath`](Self::could_match_beneath).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern {
    text: String,
    anchor: Anchor,
    prefix: PathBuf,
    /// What follows the prefix.
    glob: Option<Glob>,
    /// Parts that are cut out of it, as srt's `allowRead` does to its `denyRead`.
    except: Vec<PathPattern>,
}

impl PathPattern {
    /// The pattern for exactly this path, whatever characters it has. A relative one starts at the
    /// workspace.
    pub fn literal(path: &Path) -> Result<Self> {
        let text = path.to_str().ok_or_else(|| {
            Error::usage(format!("{path:?} cannot stand in a policy, because it is not UTF-8"))
                .hint("name a directory above it")
        })?;
        let start = if path.is_absolute() { "" } else { "./" };
        Self::parse(&format!("{start}{}", escape(text)))
    }

    /// This pattern, less the literal ones among `holes`. A glob would leave open every file on the
    /// way to it, since by its spelling a file could be a directory.
    #[must_use]
    pub fn except(mut self, holes: impl IntoIterator<Item = Self>) -> Self {
        self.except.extend(holes.into_iter().filter(Self::is_literal));
        self
    }

    /// The pattern in its plainest spelling, without its holes.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// What it means in the workspace of `roots`, spelt from `/`.
    pub fn pinned(&self, roots: Roots<'_>) -> Result<Self> {
        let holes =
            self.except.iter().map(|hole| hole.pinned(roots)).collect::<Result<Vec<_>>>()?;
        let base = Self::literal(&self.base(roots))?;
        Ok(Self::parse(&format!("{}/{}", base.text, self.wild_names().join("/")))?.except(holes))
    }

    /// What it covers within the workspace of `roots`, spelt from there, so that it covers the same
    /// in a copy. `None` if that is nothing, or all.
    pub fn within_workspace(&self, roots: Roots<'_>) -> Option<Self> {
        (self.reach(roots.workspace, roots) == Reach::Above).then_some(())?;
        let (base, wild) = (self.base(roots), self.wild_names());
        let text = match base.strip_prefix(roots.workspace) {
            Ok(below) => format!("{}/{}", Self::literal(below).ok()?.text, wild.join("/")),
            Err(_) => {
                let passed = roots.workspace.strip_prefix(base).ok()?.components().count();
                let passed = wild.iter().take(passed).take_while(|name| **name != "**").count();
                format!("./{}", wild[passed..].join("/"))
            }
        };
        let holes = self.except.iter().filter_map(|hole| hole.within_workspace(roots));
        Some(Self::parse(&text).ok()?.except(holes))
    }

    /// The names from the first wildcard on.
    fn wild_names(&self) -> Vec<&str> {
        let text = self.text.strip_prefix('~').filter(|_| self.anchor == Anchor::Home);
        let names = text.unwrap_or(&self.text).split('/').filter(|name| !matches!(*name, "" | "."));
        names.skip(self.prefix.components().count()).collect()
    }

    /// For a message.
    pub fn describe(&self) -> String {
        sandkeep_types::printable(self.to_string().replace('\t', " "))
    }

    pub fn anchor(&self) -> Anchor {
        self.anchor
    }

    /// The names between the anchor and the first wildcard: relative, perhaps empty, with no `..`.
    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    /// Whether it matches its [`base`](Self::base) and all beneath, so that no walk is needed.
    pub fn is_literal(&self) -> bool {
        self.glob.is_none() && self.except.is_empty()
    }

    /// The anchor joined with the prefix. Every match is this path or lies beneath it.
    pub fn base(&self, roots: Roots<'_>) -> PathBuf {
        self.start(roots).components().chain(self.prefix.components()).collect()
    }

    /// Whether the absolute `path`, and so all beneath it, is covered.
    pub fn matches(&self, path: &Path, roots: Roots<'_>) -> bool {
        self.reach(path, roots) == Reach::Covered
    }

    /// Whether anything beneath the absolute `directory` could be covered.
    pub fn could_match_beneath(&self, directory: &Path, roots: Roots<'_>) -> bool {
        self.reach(directory, roots) != Reach::Apart
    }

    fn start<'a>(&self, roots: Roots<'a>) -> &'a Path {
        match self.anchor {
            Anchor::Root => Path::new("/"),
            Anchor::Home => roots.home,
            Anchor::Workspace => roots.workspace,
        }
    }

    fn reach(&self, path: &Path, roots: Roots<'_>) -> Reach {
        let mut parts = path.components();
        for wanted in self.start(roots).components().chain(self.prefix.components()) {
            match parts.next() {
                Some(part) if part == wanted => {}
                Some(_) => return Reach::Apart,
                None => return Reach::Above,
            }
        }
        let names = parts.map(|part| part.as_os_str().as_bytes());
        let mut reach = self.glob.as_ref().map_or(Reach::Covered, |glob| glob.reach(names));
        // A hole reopens a part of this pattern. One that is wider than the pattern, as `.` is
        // beside `.env`, reopens nothing, except that the workspace may lie within a hole.
        for hole in self.except.iter().filter(|x| self.text == "." || self.surrounds(x, roots)) {
            match hole.reach(path, roots) {
                Reach::Covered => return Reach::Apart,
                Reach::Above if reach == Reach::Covered => reach = Reach::Above,
                _ => {}
            }
        }
        reach
    }

    fn surrounds(&self, hole: &Self, roots: Roots<'_>) -> bool {
        let inner = hole.base(roots);
        inner.strip_prefix(self.base(roots)).is_ok_and(|rest| {
            let names = rest.iter().map(OsStrExt::as_bytes);
            self.glob.as_ref().is_none_or(|glob| glob.reach(names) == Reach::Covered)
        })
    }

    /// Parses one pattern, as a file or a flag has it.
    pub fn parse(text: &str) -> Result<Self> {
        let bad = |why: &str| Error::usage(format!("{text:?} is not a valid path: {why}"));
        let (anchor, rest) = match text.as_bytes() {
            [] => return Err(bad("it is empty").hint("write `.` for the workspace")),
            _ if text.contains(char::is_control) => return Err(bad("it has a control character")),
            [b'/', ..] => (Anchor::Root, text),
            [b'~'] | [b'~', b'/', ..] => (Anchor::Home, &text[1..]),
            [b'~', ..] => {
                return Err(bad("only your own home can be written with `~`")
                    .hint("write the whole path, or start with `./` for a name in the workspace"));
            }
            [b'$', ..] => {
                return Err(bad("variables are not expanded").hint(
                    "write `~` for the home, or start with `./` for a name in the workspace",
                ));
            }
            [b'!', ..] => {
                return Err(bad("a pattern cannot be negated")
                    .hint("narrow the other patterns, or start with `./` for a name with a `!`"));
            }
            _ => (Anchor::Workspace, text),
        };
        let mut names: Vec<&str> = rest.split('/').filter(|x| !matches!(*x, "" | ".")).collect();
        while names.pop_if(|name| *name == "**").is_some() {}
        let mut prefix = PathBuf::new();
        let mut glob = None;
        for (index, name) in names.iter().enumerate() {
            let part = Glob::new(name, Some('/'))?;
            match part.literal() {
                Some("." | "..") => {
                    return Err(bad("it has a `..`").hint("write it from `/` or from `~`"));
                }
                _ if glob.is_some() => {}
                Some(name) => prefix.push(name),
                None => glob = Some(Glob::new(&names[index..].join("/"), Some('/'))?),
            }
        }
        let names = names.join("/");
        let text = match anchor {
            Anchor::Root => format!("/{names}"),
            Anchor::Home if names.is_empty() => "~".to_owned(),
            Anchor::Home => format!("~/{names}"),
            Anchor::Workspace if names.is_empty() => ".".to_owned(),
            Anchor::Workspace if names.starts_with(['~', '$', '!']) => format!("./{names}"),
            Anchor::Workspace => names,
        };
        Ok(Self { text, anchor, prefix, glob, except: Vec::new() })
    }
}

/// No pattern can hold a tab, so this cannot be mistaken for part of one.
const EXCEPT: &str = "\texcept ";

impl FromStr for PathPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(EXCEPT);
        let pattern = Self::parse(parts.next().unwrap_or_default())?;
        Ok(pattern.except(parts.map(Self::parse).collect::<Result<Vec<_>>>()?))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)?;
        self.except.iter().try_for_each(|hole| write!(f, "{EXCEPT}{hole}"))
    }
}

crate::serde_as_text!(PathPattern);
