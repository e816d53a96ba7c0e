//! The config entries that are known to be harmless. Git gains keys that run programs with most
//! releases, so everything that is not listed here is risky.

use crate::Entry;

/// Keys with no subsection that are harmless whatever their value, by section.
const PLAIN: &[(&str, &str)] = &[
    ("apply", "ignorewhitespace whitespace"),
    ("author", "email name"),
    ("branch", "autosetupmerge autosetuprebase sort"),
    ("checkout", "guess workers"),
    ("column", "branch status tag ui"),
    ("commit", "cleanup gpgsign status verbose"),
    ("committer", "email name"),
    ("core", "abbrev autocrlf bare bigfilethreshold checkstat commentchar commitgraph compression"),
    ("core", "eol filemode fscache ignorecase logallrefupdates longpaths multipackindex"),
    ("core", "precomposeunicode preloadindex quotepath repositoryformatversion safecrlf"),
    ("core", "sharedrepository sparsecheckout sparsecheckoutcone splitindex symlinks trustctime"),
    ("core", "untrackedcache whitespace worktree"),
    ("diff", "algorithm colormoved colormovedws context indentheuristic mnemonicprefix noprefix"),
    ("diff", "renamelimit renames"),
    ("extensions", "compatobjectformat objectformat preciousobjects relativeworktrees"),
    ("extensions", "worktreeconfig"),
    ("feature", "manyfiles"),
    ("fetch", "parallel prune prunetags recursesubmodules writecommitgraph"),
    ("gc", "auto autodetach autopacklimit writecommitgraph"),
    ("grep", "extendedregexp linenumber patterntype"),
    ("gui", "encoding geometry wmstate"),
    ("i18n", "commitencoding logoutputencoding"),
    ("index", "skiphash sparse threads version"),
    ("init", "defaultbranch"),
    ("lfs", "concurrenttransfers fetchexclude fetchinclude locksverify repositoryformatversion"),
    ("log", "abbrevcommit date decorate excludedecoration follow"),
    ("maintenance", "auto strategy"),
    ("merge", "autostash conflictstyle ff log renamelimit renames stat"),
    ("pack", "compression threads"),
    ("pull", "ff rebase"),
    ("push", "autosetupremote default followtags"),
    ("rebase", "autosquash autostash updaterefs"),
    ("receive", "denydeletes denynonfastforwards"),
    ("rerere", "autoupdate enabled"),
    ("status", "branch relativepaths short showstash showuntrackedfiles"),
    ("submodule", "active fetchjobs recurse"),
    ("tag", "gpgsign sort"),
    ("user", "email name useconfigonly"),
    ("worktree", "guessremote userelativepaths"),
];

/// The same for keys under a subsection.
const NAMED: &[(&str, &str)] = &[
    ("branch", "description gh-merge-base rebase vscode-merge-base"),
    ("lfs", "access locksverify"),
    ("remote", "followremotehead gh-resolved mirror partialclonefilter promisor prune prunetags"),
    ("remote", "skipdefaultupdate skipfetchall tagopt"),
    ("submodule", "active fetchrecursesubmodules ignore shallow"),
];

/// What `git lfs install` writes.
const LFS_FILTER: [(&str, &str); 6] = [
    ("clean", "git-lfs clean -- %f"),
    ("smudge", "git-lfs smudge -- %f"),
    ("smudge", "git-lfs smudge --skip -- %f"),
    ("process", "git-lfs filter-process"),
    ("process", "git-lfs filter-process --skip"),
    ("required", "true"),
];

/// For any other scheme git runs `git-remote-<scheme>`.
const SCHEMES: &str = "file ftp ftps git git+ssh http https ssh ssh+git";

pub(crate) fn is_harmless(entry: &Entry) -> bool {
    let (section, key) = (entry.section.as_str(), entry.key.as_str());
    let value = String::from_utf8_lossy(entry.value.as_deref().unwrap_or_default());
    let listed = |table: &[(&str, &str)]| {
        table.iter().any(|(listed, keys)| *listed == section && is_one_of(key, keys))
    };
    let Some(name) = entry.subsection.as_deref().map(String::from_utf8_lossy) else {
        return match (section, key) {
            ("advice" | "color", _) => true,
            ("extensions", "partialclone") | ("remote", "pushdefault") => is_plain_remote(&value),
            // Newer versions take a URI here, which moves the refs elsewhere.
            ("extensions", "refstorage") => is_one_of(&value, "files reftable"),
            _ => listed(PLAIN),
        };
    };
    match (section, key) {
        ("color", _) => true,
        ("filter", _) => name == "lfs" && LFS_FILTER.contains(&(key, &*value)),
        // A remote with no URL is fetched from its name.
        ("remote", _) if !is_plain_remote(&name) => false,
        // A submodule's name is a path beneath `.git/modules`.
        ("submodule", _) if name.split(['/', '\\']).any(|part| part == "..") => false,
        ("remote", "url" | "pushurl") | ("submodule", "url") => is_plain_remote(&value),
        ("branch", "remote" | "pushremote") => is_plain_remote(&value),
        ("remote", "fetch" | "push") | ("branch", "merge") | ("submodule", "branch") => {
            !value.starts_with('-')
        }
        ("submodule", "update") => is_one_of(&value, "checkout merge none rebase"),
        _ => listed(NAMED),
    }
}

fn is_one_of(word: &str, words: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

/// Whether `remote`, a URL or the name of a remote, is reached with git's own transports and can
/// be taken for an option by none of them.
fn is_plain_remote(remote: &str) -> bool {
    // A newline, also an encoded one, has let a URL ask a credential helper for another host's.
    let lower = remote.to_ascii_lowercase();
    if remote.contains(char::is_control) || lower.contains("%0a") || lower.contains("%0d") {
        return false;
    }
    let is_scheme_char = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '-' | '.');
    if remote.trim_start_matches(is_scheme_char).starts_with("::") {
        return false;
    }
    let address = match remote.split_once("://") {
        Some((scheme, address)) if is_one_of(scheme, SCHEMES) => address,
        Some(_) => return false,
        None => remote,
    };
    // The user, host, port and path each become an argument of ssh.
    let authority = address.split('/').next().unwrap_or_default().to_ascii_lowercase();
    !authority.replace("%2d", "-").split(['@', ':', '[']).any(|part| part.starts_with('-'))
}
