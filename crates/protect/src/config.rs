//! The verdict on a change to a repository's config.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_git::{Entry, GitConfig, RemoteAddress};
use sandkeep_policy::{Host, HostPattern};
use sandkeep_types::{Digest, RelPath};
use serde::{Deserialize, Serialize};

use crate::content::Followed;
use crate::rules::Paths;
use crate::{PathVerdict, ProtectionRules, Shape};

/// Each sandbox has its own directory here.
const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];

/// How a config makes git use another path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// More config. It is relative to the file that names it.
    Include,
    /// A directory of hooks. It is relative to the top of the checkout.
    Hooks,
}

/// The paths that `config` makes git read or run, as they are written.
pub fn references(config: &GitConfig) -> impl Iterator<Item = (Reference, &[u8])> {
    config.entries().iter().filter_map(|entry| {
        let reference = match (&*entry.section, &*entry.key) {
            ("include" | "includeif", "path") => Reference::Include,
            ("core", "hookspath") => Reference::Hooks,
            _ => return None,
        };
        Some((reference, entry.value.as_deref()?))
    })
}

/// The remotes and submodules of some configs. A URL can hold a password, so only digests are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Remotes {
    /// From a config's path and a remote's name to all of that remote's URLs.
    by_name: BTreeMap<Digest, Digest>,
    urls: BTreeSet<Digest>,
    hosts: BTreeSet<Host>,
}

impl Remotes {
    fn of(path: &RelPath, config: &GitConfig) -> Self {
        let mut remotes = Self::default();
        remotes.add(path, config);
        remotes
    }

    pub fn add(&mut self, path: &RelPath, config: &GitConfig) {
        let mut by_name = BTreeMap::<_, Vec<u8>>::new();
        for entry in config.entries().iter().filter(|entry| is_url(entry)) {
            let (name, url) = (entry.subsection.as_deref(), entry.value.as_deref());
            let (name, url) = (name.unwrap_or_default(), url.unwrap_or_default());
            let name = Digest::of(&[path.as_bytes(), entry.section.as_bytes(), name].join(&0));
            by_name.entry(name).or_default().extend([entry.key.as_bytes(), url, b""].join(&0));
            self.urls.insert(Digest::of(url));
            self.hosts.extend(host_of(url));
        }
        self.by_name.extend(by_name.into_iter().map(|(name, urls)| (name, Digest::of(&urls))));
    }

    /// Whether one of them has this URL, or one on the same host.
    fn vouch_for(&self, url: &[u8]) -> bool {
        self.urls.contains(&Digest::of(url))
            || host_of(url).is_some_and(|host| self.hosts.contains(&host))
    }

    /// Whether a remote of `self` has other URLs in `new`.
    fn are_redirected_by(&self, new: &Self) -> bool {
        new.by_name.iter().any(|(name, urls)| self.by_name.get(name).is_some_and(|old| old != urls))
    }
}

fn is_url(entry: &Entry) -> bool {
    entry.subsection.is_some()
        && matches!(
            (&*entry.section, &*entry.key),
            ("remote", "url" | "pushurl") | ("submodule", "url")
        )
}

/// All that `config` makes git take for the place of a repository. That includes the name of a
/// remote that has no URL.
fn locations(config: &GitConfig) -> BTreeSet<&[u8]> {
    let has_url = |entry: &&Entry| entry.section == "remote" && entry.key == "url";
    let defined = config.entries().iter().filter(has_url).flat_map(|it| it.subsection.as_deref());
    let defined: BTreeSet<_> = defined.collect();
    let named = config.entries().iter().flat_map(Entry::remotes);
    let urls = config.entries().iter().filter(|entry| is_url(entry));
    let urls = urls.flat_map(|entry| entry.value.as_deref());
    named.filter(|name| !defined.contains(name)).chain(urls).collect()
}

fn host_of(url: &[u8]) -> Option<Host> {
    match RemoteAddress::parse(url)? {
        RemoteAddress::Host(host) => host.parse().ok(),
        RemoteAddress::Path(_) => None,
    }
}

impl ProtectionRules {
    pub(crate) fn judge_config(
        &self,
        path: &RelPath,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Option<Followed> {
        let [old, new] = [old, new].map(|text| GitConfig::parse(text.unwrap_or_default()).ok());
        let (old, new) = (old?, new?);
        // The last value of a key counts, so their order is compared too.
        let [old_risky, new_risky] =
            [&old, &new].map(|config| config.entries().iter().filter(|it| !it.is_harmless()));
        let (before, after) = (Remotes::of(path, &old), Remotes::of(path, &new));
        if !old_risky.eq(new_risky)
            || before.are_redirected_by(&after)
            || self.remotes.are_redirected_by(&after)
        {
            return None;
        }
        let known: BTreeSet<_> = old.entries().iter().collect();
        // It would add to the URLs of a remote of the shared config.
        if path.name() != b"config"
            && new.entries().iter().any(|it| is_url(it) && !known.contains(it))
        {
            return None;
        }
        let (git_directory, mut followed) = (path.parent()?, BTreeSet::new());
        let checkout = new.get("core", "worktree");
        if let Some(text) = checkout.filter(|_| checkout != old.get("core", "worktree")) {
            followed.extend(self.judge_checkout(&git_directory, text)?);
        }
        for url in locations(&new).difference(&locations(&old)) {
            if !before.vouch_for(url) && !self.remotes.vouch_for(url) {
                followed.extend(self.judge_url(&git_directory, url)?);
            }
            if followed.len() > MAX_FOLLOWED {
                return None;
            }
        }
        Some(followed.into_iter().collect())
    }

    /// The workspace paths that a config which the user has vouched for leads git through.
    pub(crate) fn followed_by(&self, git_directory: &RelPath, config: &GitConfig) -> Followed {
        let remotes = locations(config).into_iter().map(|url| self.judge_url(git_directory, url));
        let checkout = config.get("core", "worktree");
        let checkout = checkout.map(|text| self.judge_checkout(git_directory, text));
        remotes.chain(checkout).flatten().flatten().take(MAX_FOLLOWED).collect()
    }

    fn judge_url(&self, git_directory: &RelPath, url: &[u8]) -> Option<Followed> {
        let RemoteAddress::Path(text) = RemoteAddress::parse(url)? else {
            let host = host_of(url)?;
            let allows = |pattern: &HostPattern| pattern.matches(&host);
            return self.hosts.iter().any(allows).then(Vec::new);
        };
        let (end, mut followed) = self.spell(&checkout_of(git_directory), text)?;
        // Git tries this name too.
        followed.extend(self.inside(&end.with_added_extension("git")));
        let is_own = self.inside(&end).is_some() || TEMPORARY.iter().any(|it| end.starts_with(it));
        (is_own && !text.starts_with(b"~")).then_some(followed)
    }

    /// Git writes a commit's files wherever `core.worktree` points. So that must be the repository's
    /// own checkout, or for a submodule a directory with nothing protected in it.
    fn judge_checkout(&self, git_directory: &RelPath, text: &[u8]) -> Option<Followed> {
        let (end, followed) = self.spell(git_directory, text)?;
        let end = self.inside(&end)?;
        let is_plain = || {
            let nothing = |_: &RelPath| false;
            // A file can stand only where no protected path leads through.
            let places = Self { followed: Paths::default(), ..self.clone() };
            !end.is_root()
                && places.verdict(&end, Shape::File, &nothing) == PathVerdict::Ordinary
                && !std::iter::successors(Some(end.clone()), RelPath::parent)
                    .any(|at| self.is_git_directory(&at))
        };
        let is_submodule = git_directory.names().any(|name| name == b"modules");
        (end.join(".git") == *git_directory || is_submodule && is_plain()).then_some(followed)
    }
}

/// More paths than any real config leads through.
const MAX_FOLLOWED: usize = 4096;

/// Where a relative URL starts. For a submodule this is its superproject, which is further up.
fn checkout_of(git_directory: &RelPath) -> RelPath {
    let upward = std::iter::successors(Some(git_directory.clone()), RelPath::parent);
    let dot_git = upward.filter(|at| at.name() == b".git").last();
    dot_git.and_then(|at| at.parent()).unwrap_or_else(|| git_directory.clone())
}
