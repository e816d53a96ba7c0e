//! Trees written as text: `file=content` (`|` is a line end), `dir/`, `link->target`, `cache!`,
//! `excluded?`. After a file's content, `%755` is its mode and `@5` its time, and `&` gives
//! it a second name. `.git/index^1,2` is what [`index`] makes of those numbers. `HEAD=main` names
//! that branch, and a digit in a file beneath `refs` stands for an object id.

use sandkeep_tree::{
    Dir, Draft, File, Holds, Mtime, Node, Skip, read_file, set, walk, write_dir, write_file,
};
use sandkeep_types::RelPath;

pub fn tree(objects: &Draft, text: &str) -> Dir {
    let empty = write_dir(objects, 0o755, &[]).unwrap();
    text.split_whitespace().fold(empty, |root, word| {
        let (path, node) = if let Some((path, content)) = word.split_once('=') {
            let link = content.ends_with('&').then_some(std::num::NonZeroU64::MIN);
            let content = content.trim_end_matches('&');
            let (content, time) = content.split_once('@').unwrap_or((content, "0"));
            let (content, mode) = content.split_once('%').unwrap_or((content, "644"));
            let mode = u16::from_str_radix(mode, 8).unwrap();
            let mtime = Mtime { secs: time.parse().unwrap(), nanos: 0 };
            let content = match content.parse::<u8>() {
                Ok(digit) if path.contains("refs/") => {
                    format!("{}\n", digit.to_string().repeat(40))
                }
                _ if path.ends_with("HEAD") && content == "main" => "ref: refs/heads/main\n".into(),
                _ => content.replace('|', "\n").replace('~', " "),
            };
            let (content, size) = write_file(objects, content.as_bytes(), 0).unwrap();
            let file = File { mode, size, mtime, content, link, attributes: None };
            (path, Node::File(file))
        } else if let Some((path, numbers)) = word.split_once('^') {
            let (id, time) = numbers.split_once(',').unwrap();
            (path, Node::File(index(objects, id.parse().unwrap(), time.parse().unwrap())))
        } else if let Some((path, target)) = word.split_once("->") {
            (path, Node::Symlink(target.as_bytes().into()))
        } else if let Some(path) = word.strip_suffix('!') {
            (path, Node::Skipped(Skip::Cache))
        } else if let Some(path) = word.strip_suffix('?') {
            (path, Node::Skipped(Skip::Configured))
        } else {
            (word.strip_suffix('/').unwrap(), Node::Dir(empty))
        };
        set(objects, &root, &RelPath::new(path).unwrap(), Some(node)).unwrap()
    })
}

pub fn show(objects: &Draft, root: &Dir) -> Vec<String> {
    let mut lines = Vec::new();
    walk(objects, &RelPath::root(), root, Holds::NOTHING, &mut |dir, entries| {
        lines.extend(entries.iter().map(|entry| {
            let what = match &entry.node {
                Node::File(file) => {
                    let text = read_file(objects, file).unwrap().escape_ascii().to_string();
                    format!("{text} {:o}", file.mode)
                }
                Node::Dir(_) => "/".to_owned(),
                other => format!("{other:?}"),
            };
            format!("{} {what}", dir.join(&entry.name))
        }));
        Ok(())
    })
    .unwrap();
    lines
}

/// An index that stages the submodule `part` at the commit `id`, as it was seen at `time`.
pub fn index(objects: &Draft, id: u8, time: u8) -> File {
    let parts: [&[u8]; 7] = [
        b"DIRC\0\0\0\x02\0\0\0\x01",
        &[time; 24],
        &0o160000_u32.to_be_bytes(),
        &[0; 12],
        &[id; 20],
        b"\0\x04part\0\0\0\0\0\0",
        &[0; 20],
    ];
    let (content, size) = write_file(objects, &*parts.concat(), 0).unwrap();
    File { mode: 0o644, size, mtime: Default::default(), content, link: None, attributes: None }
}
