//! The three-way merge of one file.

use sandkeep_git::merge_configs;
use sandkeep_tree::{Draft, File, read_file, write_file};
use sandkeep_types::{MAX_TEXT, Result};

/// How a content that both sides have changed is merged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Syntax {
    Binary,
    Lines,
    /// By line, and failing that by key: git adds every new section at the end.
    GitConfig,
}

/// The side that differs from the base. `None` if both do, in different ways.
pub(crate) fn pick<T: PartialEq + Copy>([base, ours, theirs]: [T; 3]) -> Option<T> {
    if base == ours { Some(theirs) } else { (base == theirs || ours == theirs).then_some(ours) }
}

/// `ours` with the changes that lead from `base` to `theirs`. `None` if they conflict.
pub(crate) fn merge_files(
    objects: &Draft,
    sides: [&File; 3],
    syntax: Syntax,
) -> Result<Option<File>> {
    let Some(metadata) = pick(sides.map(File::metadata)) else { return Ok(None) };
    let (content, size) = match pick(sides.map(|file| (file.content, file.size))) {
        Some(one_side) => one_side,
        None if syntax == Syntax::Binary || sides.iter().any(|file| file.size > MAX_TEXT) => {
            return Ok(None);
        }
        None => {
            let [base, ours, theirs] = sides.map(|file| read_file(objects, file));
            let (base, ours, theirs) = (base?, ours?, theirs?);
            let by_key =
                || merge_configs([&base, &ours, &theirs]).filter(|_| syntax == Syntax::GitConfig);
            let Some(text) = sandkeep_patch::merge(&base, &ours, &theirs).or_else(by_key) else {
                return Ok(None);
            };
            write_file(objects, &*text, text.len() as u64)?
        }
    };
    Ok(Some(File { size, content, ..sides[1].with(metadata) }))
}
