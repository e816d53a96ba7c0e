//! What of a git config may go through while another setting in it is held.

use std::collections::{BTreeMap, HashMap};

use sandkeep_git::{Entry, GitConfig};
use sandkeep_types::RelPath;

use crate::names::{CONFIGS, is_among};

/// Each costs one judgement of the whole file.
const MAX_TRIES: usize = 64;

/// `new` without the lines that it adds to `old` and that are not harmless. The user's comments and
/// layout stay as they are. `None` if what is left is not harmless either, or has half a change.
pub fn harmless_part(
    path: &RelPath,
    old: Option<&[u8]>,
    new: &[u8],
    is_harmless: &dyn Fn(&[u8]) -> bool,
) -> Option<Vec<u8>> {
    if !is_among(path.name(), &CONFIGS) {
        return None;
    }
    let (old, lines) = (old.unwrap_or_default(), lines_of(new));
    let mut unmatched = HashMap::<_, usize>::new();
    for line in lines_of(old) {
        *unmatched.entry((line.header, line.text)).or_default() += 1;
    }
    let is_old = |at: usize| {
        let line = &lines[at];
        let left = unmatched.get_mut(&(line.header, line.text));
        left.filter(|left| **left > 0).map(|left| *left -= 1).is_some()
    };
    let mut kept: Vec<_> = (0..lines.len()).map(is_old).collect();
    let added = (0..lines.len()).filter(|at| !kept[*at] && lines[*at].header_at != Some(*at));
    let added: Vec<_> = added.collect();
    // The lines of one remote, branch or the like make sense only together.
    let go_together = |a: &usize, b: &usize| {
        lines[*a].header_at == lines[*b].header_at && lines[*a].header.contains(&b'"')
    };
    let text = |kept: &[bool]| -> Vec<u8> {
        let lines = lines.iter().zip(kept).filter(|(_, is_kept)| **is_kept);
        lines.flat_map(|(line, _)| line.text.iter().copied()).collect()
    };
    for group in added.chunk_by(go_together).take(MAX_TRIES) {
        let mut tried = kept.clone();
        for at in group.iter().flat_map(|at| lines[*at].header_at.into_iter().chain([*at])) {
            tried[at] = true;
        }
        if is_harmless(&text(&tried)) {
            kept = tried;
        }
    }
    let part = text(&kept);
    (!part.is_empty() && is_harmless(&part) && is_old_or_new([old, &part, new])).then_some(part)
}

struct Line<'a> {
    text: &'a [u8],
    /// The line that opens its section, and the index of that.
    header: &'a [u8],
    header_at: Option<usize>,
}

fn lines_of(text: &[u8]) -> Vec<Line<'_>> {
    let (mut header, mut header_at) = (&b""[..], None);
    let lines = text.split_inclusive(|byte| *byte == b'\n').enumerate().map(|(at, text)| {
        if text.trim_ascii_start().starts_with(b"[") {
            (header, header_at) = (text, Some(at));
        }
        Line { text, header, header_at }
    });
    lines.collect()
}

/// Whether each key of `part` has its old values or its new ones. A URL whose replacement is held,
/// for example, must not be lost meanwhile.
fn is_old_or_new(texts: [&[u8]; 3]) -> bool {
    let mut by_name = BTreeMap::<_, [Vec<Entry>; 3]>::new();
    for (side, text) in texts.into_iter().enumerate() {
        let Ok(config) = GitConfig::parse(text) else { return false };
        for entry in config.entries() {
            by_name.entry(entry.name()).or_default()[side].push(entry.clone());
        }
    }
    by_name.values().all(|[old, part, new]| part == old || part == new)
}

#[cfg(test)]
mod tests {
    use sandkeep_types::HostPath;

    use super::*;
    use crate::ProtectionRules;

    #[test]
    fn new_harmless_lines_go_through_beside_one_that_runs_code() {
        let (rules, path) =
            (ProtectionRules::new(&HostPath::new("/w").unwrap(), &[]), ".git/config");
        let path = RelPath::new(path).unwrap();
        let part = |old: &str, new: &str| {
            let old = Some(old.as_bytes());
            let is_harmless = |new: &[u8]| rules.is_harmless(&path, old, Some(new), &|_| false);
            harmless_part(&path, old, new.as_bytes(), &is_harmless).map(String::from_utf8)
        };
        let (old, branch) =
            ("# mine\n[core]\n\tbare = false\n", "[branch \"a\"]\n\trebase = true\n");
        let new = format!("{old}\thooksPath = .husky\n[alias]\n\tx = !sh\n{branch}");
        assert_eq!(part(old, &new), Some(Ok(format!("{old}{branch}"))));
        assert_eq!(part("[core]\npager = less\n", &format!("[core]\npager = sh\n{branch}")), None);

        let remote = |url: &str| format!("[remote \"a\"]\n\turl = {url}\n\tprune = true\n");
        let far = remote("https://other.test/a");
        assert_eq!(part(old, &format!("{old}{far}")), Some(Ok(old.to_owned())));
        assert_eq!(part(&remote("/tmp/a"), &far), None);
        let renamed = branch.replace("\"a\"", "\"b\"");
        assert_eq!(part(branch, &format!("{renamed}[alias]\nx = !sh\n")), Some(Ok(renamed)));
    }
}
