//! The files of the host that the user's own instructions import.

use std::path::PathBuf;

use sandkeep_types::printable;

use crate::Situation;

/// The agents follow imports this deep.
const MAX_DEPTH: usize = 5;
const MAX_IMPORTS: usize = 256;

/// What the file `name` imports with `@PATH`, and what those import in turn.
pub fn imports(situation: &Situation, name: &str, left_out: &mut Vec<String>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut level = vec![situation.users_file(name)];
    for depth in 0..MAX_DEPTH {
        for file in std::mem::take(&mut level) {
            let Some((real, content)) = (situation.own_file)(&file).zip((situation.read)(&file))
            else {
                continue;
            };
            let beside = real.parent().unwrap_or(&real);
            // A file elsewhere may be in another sandbox's workspace, so it brings in only its neighbours.
            let is_users = depth == 0 || real.starts_with(situation.users_file(""));
            let may_name = |it: PathBuf| {
                is_users
                    || it.starts_with(beside) && it.extension().is_some_and(|kind| kind == "md")
            };
            for text in mentions(&String::from_utf8_lossy(&content)) {
                // The agents differ in where they start from if `file` is a link.
                let places =
                    [beside, file.parent().unwrap_or(beside)].map(|it| situation.named(text, it));
                let Some(path) = places.into_iter().find(|it| (situation.own_file)(it).is_some())
                else {
                    continue;
                };
                let is_new = found.len() < MAX_IMPORTS && !found.contains(&path);
                let Some(target) = (situation.own_file)(&path).filter(|_| is_new) else { continue };
                if !may_name(target) {
                    left_out.push(format!(
                        "the import {:.80} (name it in your {name} itself)",
                        printable(text)
                    ));
                } else {
                    found.push(path.clone());
                    level.push(path);
                }
            }
        }
    }
    found
}

/// Each word that starts with `@`, outside code.
fn mentions(markdown: &str) -> impl Iterator<Item = &str> {
    let prose = markdown.split("```").step_by(2).flat_map(str::lines);
    let prose = prose.flat_map(|line| line.split('`').step_by(2));
    let words = prose.flat_map(|text| text.trim_start_matches('\u{feff}').split_whitespace());
    words.filter_map(|word| word.strip_prefix('@')?.split('#').next())
}
