//! The user's global git config and the files that it names, without credentials.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use sandkeep_confine::MountAccess;
use sandkeep_git::{Entry, GitConfig};

use crate::Spec;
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
    /// Where the run sees its git directory.
    seen_at: &'a Path,
    files: usize,
    kept: Vec<Entry>,
    ignores: Option<PathBuf>,
    /// The run has the host's programs, so a setting that names one works.
    has_host_tools: bool,
    named_files: Vec<PathBuf>,
    wishes: GitWishes,
}

/// What of the user's config holds only in a run that may use their keys.
#[derive(Clone, Debug, Default)]
pub struct GitWishes {
    /// Each of `commit.gpgsign` and the like that is on, in the repository or globally.
    pub signing: Vec<String>,
    /// The rules that turn a URL into an SSH one, as keys and values.
    pub over_ssh: Vec<(String, String)>,
}

/// Keys whose value is a file or a directory that git reads.
const NAMING_FILES: &str = "blame.ignorerevsfile commit.template core.attributesfile core.hookspath diff.orderfile gpg.ssh.allowedsignersfile init.templatedir mailmap.file";
/// These need what stays outside: credentials, keys, daemons or the host's own network.
const LEFT_OUT: &str = "core.askpass core.bare core.fsmonitor core.gitproxy core.sshcommand core.worktree credential. gpg. http. imap. include. includeif. maintenance. push.gpgsign sendemail. trace2.";
const SIGNING: [&str; 3] = ["commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated"];

/// `read` gives a file's content if the sandbox may learn it.
pub fn add(
    host: &Host,
    read: &impl Fn(&Path) -> Option<Vec<u8>>,
    git: &GitDirs,
    seen_at: &Path,
    spec: &Spec,
    layout: &mut Layout,
) -> GitWishes {
    let home = &host.real_home;
    let files = match host.path_var("GIT_CONFIG_GLOBAL") {
        Some(only) => vec![only],
        None => vec![host.xdg(".config/git/config"), host.home.join(".gitconfig")],
    };
    let ignores = Some(host.xdg(".config/git/ignore"));
    let mut reader = Reader {
        host,
        read,
        git,
        seen_at,
        files: 0,
        kept: vec![],
        ignores,
        has_host_tools: spec.container.is_none(),
        named_files: Vec::new(),
        wishes: GitWishes::default(),
    };
    files.iter().for_each(|file| reader.file(file, 0));
    let own = GitConfig::parse(&read_small(&git.common.join("config")).unwrap_or_default())
        .unwrap_or_default();
    own.entries().iter().for_each(|entry| _ = reader.wishes.note_signing(entry));
    for route in reader
        .named_files
        .iter()
        .filter_map(|path| host.trusted(path))
        .filter(|it| !host.is_too_wide(&it.end) && !host.is_tainted(&it.end))
    {
        layout.place(&route, Item::Bind(MountAccess::Read));
        // The ceiling bounds these as it does toolchains.
        layout.toolchains.push(route.end.clone());
        // A template's own config has not been filtered.
        if route.end.join("config").is_file() {
            layout.put(route.end.join("config"), Item::File(Vec::new()));
        }
    }
    if let Some(attributes) = read(&host.xdg(".config/git/attributes")) {
        layout.put(home.join(".config/git/attributes"), Item::Settings(attributes));
    }
    reader.kept.extend(spec.git_user.iter().map(|(key, value)| Entry {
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
    reader.wishes
}

impl GitWishes {
    /// Returns whether `entry` says if to sign.
    fn note_signing(&mut self, entry: &Entry) -> bool {
        let Some(key) = SIGNING.into_iter().find(|key| key.as_bytes() == entry.name()) else {
            return false;
        };
        let is_off = |value: &[u8]| {
            ["", "0", "false", "no", "off"]
                .iter()
                .any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
        };
        self.signing.retain(|known| known != key);
        self.signing.extend((!entry.value.as_deref().is_some_and(is_off)).then(|| key.into()));
        true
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
                (.., named) => self.take(entry, named),
            }
        }
    }

    /// `named` is its value, as a path.
    fn take(&mut self, entry: &Entry, named: Option<PathBuf>) {
        let (name, value) = (entry.name(), entry.value.as_deref().unwrap_or_default());
        let (name, text) = (String::from_utf8_lossy(&name), String::from_utf8_lossy(value));
        let is_ssh = |url: &[u8]| {
            url.starts_with(b"ssh:")
                || url.contains(&b':') && !url.windows(3).any(|it| it == b"://")
        };
        let is_plain = entry.is_harmless() && entry.subsection.is_none() && !text.contains("://");
        let rewrites_urls = matches!(&*entry.key, "insteadof" | "pushinsteadof");
        if self.wishes.note_signing(entry) || !is_plain && may_hold_secret(&name, &text) {
        } else if rewrites_urls && entry.subsection.as_deref().is_some_and(is_ssh) {
            self.wishes.over_ssh.push((name.into(), text.into()));
        } else if NAMING_FILES.split(' ').any(|key| key == name) {
            self.named_files
                .extend(named.filter(|_| self.has_host_tools && text.starts_with(['/', '~'])));
            self.kept.extend(self.has_host_tools.then(|| entry.clone()));
        } else if !LEFT_OUT.split(' ').any(|start| name.starts_with(start))
            && (self.has_host_tools || needs_no_program(entry))
        {
            self.kept.push(entry.clone());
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
                    if top.is_ok_and(|top| self.seen_at.starts_with(top.end)) {
                        return true;
                    } else if kind == "gitdir" {
                        return false;
                    }
                }
                matches(&with_tail(&pattern), self.seen_at.as_os_str().as_bytes(), kind != "gitdir")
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

fn may_hold_secret(name: &str, value: &str) -> bool {
    let key = name.rsplit('.').next().unwrap_or_default();
    let has_any = |text: &str, words: &str| {
        words.split(' ').any(|word| text.to_ascii_lowercase().contains(word))
    };
    let has_login = |text: &str| {
        text.split("://").skip(1).any(|rest| {
            rest.split('/').next().is_some_and(|it| it.contains('@') && !it.starts_with("git@"))
        })
    };
    let is_token = |word: &str| {
        word.len() >= 20
            && word.contains(|c: char| c.is_ascii_digit())
            && word.contains(char::is_alphabetic)
    };
    let has_token =
        |text: &str| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').any(is_token);
    name != "user.signingkey"
        && (!name.starts_with("alias.")
            && has_any(key, "apikey api-key auth cookie pass pwd secret token")
            || has_any(value, "authorization: bearer password= token= secret=")
            || [name, value].into_iter().any(|text| has_login(text) || has_token(text)))
}

fn needs_no_program(entry: &Entry) -> bool {
    match (&*entry.section, entry.subsection.as_deref(), &*entry.key) {
        ("safe", None, "directory" | "barerepository") => true,
        // Without these, a commit would hold the large files themselves.
        ("filter", Some(b"lfs"), _) => entry
            .value
            .as_deref()
            .is_some_and(|value| value.starts_with(b"git-lfs ") || value == b"true"),
        ("alias" | "color" | "url", ..) => true,
        (_, subsection, _) => subsection.is_none() && entry.is_harmless(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_told_by_its_key_or_its_form() {
        for (name, value) in [
            ("github.token", "x"),
            ("hub.oauthtoken", "x"),
            ("url.https://me:x@a.test/.insteadof", "a:"),
            ("alias.pr", "!curl -H 'Authorization: x'"),
            ("alias.up", "!tool ghp_0123456789abcdefghij"),
        ] {
            assert!(may_hold_secret(name, value), "{name}");
        }
        for (name, value) in [
            ("alias.authors", "shortlog -s"),
            ("core.pager", "delta --side-by-side"),
            ("url.ssh://git@a.test/.pushinsteadof", "https://a.test/"),
        ] {
            assert!(!may_hold_secret(name, value), "{name}");
        }
    }
}
