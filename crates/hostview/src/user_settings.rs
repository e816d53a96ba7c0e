//! Where the user's own git, SSH and agent settings lead into the workspace, as they do when it is
//! their repository of dotfiles. Tools on the host obey those files, so they are protected.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandkeep_git::GitConfig;
use sandkeep_protect::{Reference, references};
use sandkeep_types::RelPath;

use crate::host::{Host, entries, read_small};

/// More config files than any user has.
const MAX_CONFIGS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct UserSettings {
    /// The workspace paths that they lead to or through.
    pub paths: Vec<RelPath>,
    /// Each relative `core.hooksPath`, which names a directory in every repository.
    pub hooks_paths: Vec<String>,
}

struct Finder<'a> {
    host: &'a Host<'a>,
    paths: BTreeSet<RelPath>,
    hooks_paths: BTreeSet<String>,
}

pub fn find(host: &Host, obeyed: &[PathBuf]) -> UserSettings {
    let mut finder = Finder { host, paths: BTreeSet::new(), hooks_paths: BTreeSet::new() };
    finder.git();
    finder.keys();
    for path in obeyed {
        let ending = path.file_name().and_then(|name| name.as_encoded_bytes().strip_prefix(b"*"));
        match ending.zip(path.parent()) {
            None => finder.follow_with_entries(path),
            Some((ending, directory)) => {
                let matches =
                    |path: &PathBuf| path.as_os_str().as_encoded_bytes().ends_with(ending);
                entries(directory)
                    .map(|(path, _)| path)
                    .filter(matches)
                    .for_each(|path| drop(finder.follow(&path)));
            }
        }
    }
    let Finder { paths, hooks_paths, .. } = finder;
    UserSettings { paths: Vec::from_iter(paths), hooks_paths: Vec::from_iter(hooks_paths) }
}

impl Finder<'_> {
    /// Returns where `path` leads, if anything is there.
    fn follow(&mut self, path: &Path) -> Option<PathBuf> {
        let route = self.host.route(path).ok()?;
        let way = route.links.iter().map(|(link, _)| link).chain([&route.end]);
        let inside = way.filter_map(|path| RelPath::within(path, &self.host.workspace));
        self.paths.extend(inside.filter(|path| !path.is_root()));
        route.found.map(|_| route.end)
    }

    /// Tools such as `stow` link each entry of a directory by itself.
    fn follow_with_entries(&mut self, path: &Path) {
        let Some(end) = self.follow(path) else { return };
        for (link, _) in entries(&end).filter(|(_, kind)| kind.is_symlink()) {
            self.follow(&link);
        }
    }

    /// These can name a program, or say which host a key is for.
    fn keys(&mut self) {
        let home = &self.host.home;
        let (directory, mut files) = (home.join(".ssh"), vec![home.join(".ssh/config")]);
        for next in 0..MAX_CONFIGS {
            let Some(file) = files.get(next).cloned() else { break };
            let text = self.follow(&file).and_then(|end| read_small(&end)).unwrap_or_default();
            files.extend(crate::ssh_config::included(&text, &directory, home));
        }
        for name in [".ssh/known_hosts", ".gnupg/gpg.conf", ".gnupg/gpg-agent.conf"] {
            self.follow(&home.join(name));
        }
    }

    /// Every include counts, since its condition may hold for some repository in the workspace.
    fn git(&mut self) {
        let host = self.host;
        let usual = [host.xdg(".config/git/config"), host.home.join(".gitconfig")];
        let moved = ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"].map(|name| host.path_var(name));
        let mut files = vec![PathBuf::from("/etc/gitconfig")];
        files.extend(usual.into_iter().chain(moved.into_iter().flatten()));
        for next in 0..MAX_CONFIGS {
            let Some(file) = files.get(next).cloned() else { break };
            let text = self.follow(&file).and_then(|end| read_small(&end)).unwrap_or_default();
            for (reference, value) in references(&GitConfig::parse(&text).unwrap_or_default()) {
                let path = host.git_path(value, file.parent().unwrap_or(&file));
                match (reference, value) {
                    (Reference::Include, _) => files.push(path),
                    (Reference::Hooks, [b'/' | b'~', ..]) => self.follow_with_entries(&path),
                    (Reference::Hooks, _) => {
                        self.hooks_paths.insert(String::from_utf8_lossy(value).into_owned());
                    }
                }
            }
        }
    }
}
