//! One file's part of a git-style patch: its headers, and the choice of hunks.

use crate::{binary, lines, unified};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Executable,
    Symlink,
}

/// A file before or after a change. A symlink's content is its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchSide<'a> {
    pub kind: Kind,
    pub content: &'a [u8],
}

impl Kind {
    fn mode(self) -> &'static str {
        match self {
            Self::File => "100644",
            Self::Executable => "100755",
            Self::Symlink => "120000",
        }
    }
}

/// Appends what `git apply` needs to turn `old` into `new`, which is nothing if they are equal.
///
/// `path` is relative, with `/` between its names. `None` stands for no file.
pub fn write_patch(out: &mut Vec<u8>, path: &[u8], old: Option<PatchSide>, new: Option<PatchSide>) {
    let modes = match (old.map(|side| side.kind), new.map(|side| side.kind)) {
        _ if old == new => return,
        (Some(from), Some(to)) if (from == Kind::Symlink) != (to == Kind::Symlink) => {
            write_patch(out, path, old, None);
            return write_patch(out, path, None, new);
        }
        (Some(from), Some(to)) if from != to => {
            format!("old mode {}\nnew mode {}\n", from.mode(), to.mode())
        }
        (None, Some(to)) => format!("new file mode {}\n", to.mode()),
        (Some(from), None) => format!("deleted file mode {}\n", from.mode()),
        _ => String::new(),
    };
    let [old_name, new_name] =
        ["a/", "b/"].map(|side| quote(if path.starts_with(b"/") { "" } else { side }, path));
    out.extend(format!("diff --git {old_name} {new_name}\n{modes}").bytes());

    let (before, after) = (old.map(|side| side.content), new.map(|side| side.content));
    if before == after {
        return;
    }
    let kept_mode = old.filter(|_| modes.is_empty()).map(|side| format!(" {}", side.kind.mode()));
    let kept_mode = kept_mode.unwrap_or_default();
    out.extend(format!("index {}..{}{kept_mode}\n", blob_id(before), blob_id(after)).bytes());

    let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());
    if lines::is_binary(before) || lines::is_binary(after) {
        binary::write_hunks(out, before, after);
    } else if before != after {
        let (from, to) = (label(old, &old_name), label(new, &new_name));
        out.extend(format!("--- {from}\n+++ {to}\n").bytes());
        unified::write_hunks(out, before, after);
    }
}

/// In full, since git takes a binary patch with no less.
fn blob_id(content: Option<&[u8]>) -> String {
    let Some(content) = content else { return "0".repeat(40) };
    let mut hasher = sha1_smol::Sha1::from(format!("blob {}\0", content.len()));
    hasher.update(content);
    hasher.digest().to_string()
}

fn label(side: Option<PatchSide>, name: &str) -> String {
    match side {
        None => "/dev/null".to_owned(),
        // The tab shows where the name ends.
        Some(_) if name.contains(' ') => format!("{name}\t"),
        Some(_) => name.to_owned(),
    }
}

/// As a C string if the name holds anything but plain printable ASCII.
fn quote(prefix: &str, path: &[u8]) -> String {
    let mut name = prefix.to_owned();
    for &byte in path {
        match byte {
            b'"' | b'\\' => name.extend(['\\', byte.into()]),
            0x07..=0x0d => name.extend(['\\', b"abtnvfr"[usize::from(byte - 0x07)].into()]),
            b' '..=b'~' => name.push(byte.into()),
            _ => name.push_str(&format!("\\{byte:03o}")),
        }
    }
    if name.contains('\\') { format!("\"{name}\"") } else { name }
}
