//! Root's files show as `nobody`'s to another user's run, and `ssh` refuses to include such a file. So the run
//! gets copies, which are its own.

use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::host::{Host, entries, read_small};
use crate::layout::{Item, Layout};

const DIRECTORY: &str = "/etc/ssh";
const MAX_FILES: usize = 32;

pub fn add(host: &Host, read: &impl Fn(&Path) -> Option<Vec<u8>>, layout: &mut Layout) {
    let config = Path::new(DIRECTORY).join("ssh_config");
    if geteuid().is_root() || layout.source_of(&config).is_none() {
        return;
    }
    let included = |content: &[u8]| included(content, DIRECTORY.as_ref(), &host.home);
    let mut pending = included(&read_small(&config).unwrap_or_default());
    for _ in 0..MAX_FILES {
        let Some(path) = pending.pop() else { return };
        if let Some(route) = host.trusted(&path).filter(|it| layout.source_of(&it.end).is_some())
            && let Some(content) = read(&path)
        {
            pending.extend(included(&content));
            layout.put(route.end, Item::File(content));
        }
    }
}

/// For a pattern, every file of its directory. A relative name is within `directory`.
pub fn included(config: &[u8], directory: &Path, home: &Path) -> Vec<PathBuf> {
    let text = String::from_utf8_lossy(config);
    let lines = text
        .lines()
        .map(str::split_whitespace)
        .filter_map(|mut words| words.next()?.eq_ignore_ascii_case("include").then_some(words));
    let path = |word: &str| {
        word.strip_prefix("~/").map_or_else(|| directory.join(word), |rest| home.join(rest))
    };
    let files = |word: &str| match path(word.trim_matches('"')) {
        pattern if word.contains(['*', '?']) => {
            Vec::from_iter(entries(pattern.parent().unwrap_or(&pattern)).map(|(path, _)| path))
        }
        path => vec![path],
    };
    lines.flatten().flat_map(files).collect()
}
