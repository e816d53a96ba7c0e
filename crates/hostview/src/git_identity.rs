//! The user's git identity, habits and global ignores, without credentials or programs to run.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use sandkeep_git::{Entry, GitConfig};

use crate::git_dir::GitDirs;
use crate::host::{Host, read_small};
use crate::layout::{Item, Layout};

/// Git follows includes this deep.
const MAX_DEPTH: usize = 10;
/// Or a file that includes itself several times would be read for ever.
const MAX_FILES: usize = 64;

struct Reader<'a, R> {
    host: &'a Host<'a>,
    read: &'a R,
    git: &'a GitDirs,
    files: usize,
    kept: Vec<Entry>,
    ignores: Option<PathBuf>,
}

/// `read` gives a file's content if the sandbox may learn it.
pub fn add(
    host: &Host,
    read: &impl Fn(&Path) -> Option<Vec<u8>>,
    git: &GitDirs,
    user: &[(String, String)],
    layout: &mut Layout,
) {
    let home = &host.real_home;
    let files = match host.path_var("GIT_CONFIG_GLOBAL") {
        Some(only) => vec![only],
        None => vec![host.xdg(".config/git/config"), host.home.join(".gitconfig")],
    };
    let ignores = Some(host.xdg(".config/git/ignore"));
    let mut reader = Reader { host, read, git, files: 0, kept: vec![], ignores };
    files.iter().for_each(|file| reader.file(file, 0));
    reader.kept.extend(user.iter().map(|(key, value)| Entry {
        section: "user".into(),
        subsection: None,
        key: key.clone(),
        value: Some(value.clone().into()),
    }));

    if let Some(ignores) = reader.ignores.and_then(|path| read(&path)) {
        layout.put(home.join(".config/git/ignore"), Item::Settings(ignores));
    }
    // The other checkouts' files are read-only, and `git gc` would stop when it came to tidy those.
    for key in ["reflogexpire", "reflogexpireunreachable", "worktreepruneexpire"] {
        let (section, key, value) = ("gc".into(), key.into(), Some(b"never".into()));
        reader.kept.extend((git.own != git.common).then_some(Entry {
            section,
            subsection: None,
            key,
            value,
        }));
    }
    if let Ok(config) = GitConfig::from_entries(reader.kept)
        && !config.entries().is_empty()
    {
        layout.put(home.join(".gitconfig"), Item::Settings(config.to_bytes()));
    }
}

impl<R: Fn(&Path) -> Option<Vec<u8>>> Reader<'_, R> {
    fn file(&mut self, path: &Path, depth: usize) {
        self.files += 1;
        let Some(route) = self.host.trusted(path) else { return };
        let text = (self.read)(path).filter(|_| depth <= MAX_DEPTH && self.files <= MAX_FILES);
        let Some(Ok(config)) = text.as_deref().map(GitConfig::parse) else { return };
        // When the workspace is the user's dotfiles, its sandbox chooses what this file names.
        let may_name_files = !self.host.is_tainted(&route.end);
        let directory = path.parent().unwrap_or(path);
        for entry in config.entries() {
            let named = entry.value.as_deref().filter(|_| may_name_files);
            let named = named.map(|value| self.host.git_path(value, directory));
            match (&*entry.section, entry.subsection.as_deref(), &*entry.key, named) {
                ("include", None, "path", Some(named)) => self.file(&named, depth + 1),
                ("includeif", Some(condition), "path", Some(named))
                    if self.holds(&String::from_utf8_lossy(condition), directory) =>
                {
                    self.file(&named, depth + 1);
                }
                ("core", None, "excludesfile", named) => self.ignores = named,
                _ if is_kept(entry) => self.kept.push(entry.clone()),
                _ => {}
            }
        }
    }

    fn holds(&self, condition: &str, directory: &Path) -> bool {
        let with_tail = |pattern: &str| match pattern.ends_with('/') {
            true => format!("{pattern}**"),
            false => pattern.to_owned(),
        };
        match condition.split_once(':') {
            Some((kind @ ("gitdir" | "gitdir/i"), pattern)) => {
                let escaped = |top: &Path| globset::escape(&top.to_string_lossy());
                let pattern = match pattern.split_once('/') {
                    Some(("~", rest)) => format!("{}/{rest}", escaped(&self.host.real_home)),
                    Some((".", rest)) => format!("{}/{rest}", escaped(directory)),
                    Some(("", _)) => pattern.to_owned(),
                    _ => format!("**/{pattern}"),
                };
                // The usual form needs no matcher, and may be spelt through a link.
                if pattern.ends_with('/') && !pattern.contains(['*', '?', '[', '\\']) {
                    let top = self.host.route(Path::new(&pattern));
                    if top.is_ok_and(|top| self.git.own.starts_with(top.end)) {
                        return true;
                    } else if kind == "gitdir" {
                        return false;
                    }
                }
                matches(&with_tail(&pattern), self.git.own.as_os_str().as_bytes(), kind != "gitdir")
            }
            Some(("onbranch", pattern)) => {
                let head = read_small(&self.git.own.join("HEAD")).unwrap_or_default();
                let branch = head.trim_ascii_end().strip_prefix(b"ref: refs/heads/");
                branch.is_some_and(|branch| matches(&with_tail(pattern), branch, false))
            }
            Some(("hasconfig", rest)) => {
                rest.strip_prefix("remote.*.url:").is_some_and(|pattern| {
                    let text = read_small(&self.git.common.join("config")).unwrap_or_default();
                    let config = GitConfig::parse(&text).unwrap_or_default();
                    let urls =
                        config.entries().iter().filter(|e| e.section == "remote" && e.key == "url");
                    urls.filter_map(|url| url.value.as_deref())
                        .any(|url| matches(pattern, url, false))
                })
            }
            _ => false,
        }
    }
}

/// Git's own kind of pattern, in which braces mean nothing.
fn matches(pattern: &str, text: &[u8], ignore_case: bool) -> bool {
    let pattern = pattern.replace('{', "[{]").replace('}', "[}]");
    let glob =
        GlobBuilder::new(&pattern).literal_separator(true).case_insensitive(ignore_case).build();
    glob.is_ok_and(|glob| glob.compile_matcher().is_match(OsStr::from_bytes(text)))
}

fn is_kept(entry: &Entry) -> bool {
    match (&*entry.section, entry.subsection.as_deref(), &*entry.key) {
        // No signing key is inside, so every commit would fail.
        (_, _, "gpgsign") | ("core", _, "bare" | "worktree") => false,
        ("safe", None, "directory" | "barerepository") => true,
        // Without these, a commit would hold the large files themselves.
        ("filter", Some(b"lfs"), _) => entry
            .value
            .as_deref()
            .is_some_and(|value| value.starts_with(b"git-lfs ") || value == b"true"),
        ("color", ..) => true,
        (_, subsection, _) => subsection.is_none() && entry.is_harmless(),
    }
}
