//! Trees written as text: `file=content` (`|` is a line end), `dir/`, `link->target`, `cache!`,
//! `excluded?`. After a file's content, `%755` is its mode and `@5` its time.

use sandkeep_tree::{
    Dir, Draft, File, Holds, Mtime, Node, Skip, read_file, set, walk, write_dir, write_file,
};
use sandkeep_types::RelPath;

pub fn tree(objects: &Draft, text: &str) -> Dir {
    let empty = write_dir(objects, 0o755, &[]).unwrap();
    text.split_whitespace().fold(empty, |root, word| {
        let (path, node) = if let Some((path, content)) = word.split_once('=') {
            let (content, time) = content.split_once('@').unwrap_or((content, "0"));
            let (content, mode) = content.split_once('%').unwrap_or((content, "644"));
            let mode = u16::from_str_radix(mode, 8).unwrap();
            let mtime = Mtime { secs: time.parse().unwrap(), nanos: 0 };
            let content = content.replace('|', "\n").replace('~', " ");
            let (content, size) = write_file(objects, content.as_bytes(), 0).unwrap();
            let file = File { mode, size, mtime, content, link: None };
            (path, Node::File(file))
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
                    let text = String::from_utf8(read_file(objects, file).unwrap()).unwrap();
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
