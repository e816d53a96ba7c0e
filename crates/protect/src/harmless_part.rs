//! What of a git config may go through while another setting in it is held.

use std::collections::HashMap;

use sandkeep_types::RelPath;

/// Each costs one judgement of the whole file.
const MAX_NEW_LINES: usize = 64;

/// `new` without the lines that it adds to `old` and that are not harmless. The user's comments and
/// layout stay as they are. `None` if what is left is not harmless either.
pub fn harmless_part(
    path: &RelPath,
    old: Option<&[u8]>,
    new: &[u8],
    is_harmless: &dyn Fn(&[u8]) -> bool,
) -> Option<Vec<u8>> {
    if !matches!(path.name(), b"config" | b"config.worktree") {
        return None;
    }
    let mut unmatched = HashMap::<&[u8], usize>::new();
    lines_of(old.unwrap_or_default()).for_each(|line| *unmatched.entry(line).or_default() += 1);
    let lines: Vec<_> = lines_of(new).collect();
    let is_old = |line: &&[u8]| {
        unmatched.get_mut(*line).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
    };
    let mut kept: Vec<_> = lines.iter().map(is_old).collect();
    let is_header = |index: usize| lines[index].trim_ascii_start().starts_with(b"[");
    let added: Vec<_> = (0..lines.len()).filter(|at| !kept[*at] && !is_header(*at)).collect();
    let text = |kept: &[bool]| -> Vec<u8> {
        let lines = lines.iter().zip(kept).filter(|(_, is_kept)| **is_kept);
        lines.flat_map(|(line, _)| line.iter().copied()).collect()
    };
    for at in added.into_iter().take(MAX_NEW_LINES) {
        let mut tried = kept.clone();
        for index in (0..at).rfind(|index| is_header(*index)).into_iter().chain([at]) {
            tried[index] = true;
        }
        if is_harmless(&text(&tried)) {
            kept = tried;
        }
    }
    Some(text(&kept)).filter(|part| !part.is_empty() && is_harmless(part))
}

fn lines_of(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}

#[cfg(test)]
mod tests {
    use sandkeep_types::HostPath;

    use super::*;
    use crate::Rules;

    #[test]
    fn new_harmless_lines_go_through_beside_one_that_runs_code() {
        let (rules, path) = (Rules::new(&HostPath::new("/w").unwrap(), &[]), ".git/config");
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
    }
}
