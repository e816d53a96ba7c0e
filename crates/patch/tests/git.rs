//! Holds patches, merges and counts to the real git, on seeded random input.

#![cfg(test)]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Output};

use fastrand::Rng;
use sandkeep_patch::{Kind, PatchSide, line_counts, merge, write_patch};
use tempfile::TempDir;

type File = (Kind, Vec<u8>);
type Tree = BTreeMap<Vec<u8>, File>;

const NAMES: &[&[u8]] = &[
    b"plain",
    b"two words",
    b" spaces around ",
    b"\"quoted\" and\\slashed",
    b"tab\tline\nreturn\r",
    b"\x01\x07\x08\x0b\x0c\x1b\x7f",
    b"not \xff\xfe utf-8",
    "gr\u{fc}\u{df}e".as_bytes(),
    b"-dash",
    b"dated 2020-01-01 00:00:00 +0000",
];

/// A scratch directory, or `None` if there is no git.
fn scratch() -> Option<TempDir> {
    if Command::new("git").arg("--version").output().is_err() {
        sandkeep_testkit::missing("git on PATH");
        return None;
    }
    Some(tempfile::tempdir().unwrap())
}

fn git(directory: &Path, arguments: &[&str]) -> Output {
    let mut git = Command::new("git");
    git.args(arguments).current_dir(directory).env_clear();
    git.env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    git.env("GIT_CEILING_DIRECTORIES", directory.parent().unwrap()).output().unwrap()
}

/// Few `kinds` make many equal lines, and so many equally short diffs.
fn line(rng: &mut Rng, kinds: u32) -> Vec<u8> {
    let kind = rng.u32(..kinds);
    let awkward = ["\n", "\r\n", "-- a/x\n", "++ b/x\r\n", "\\ \n", "@@ -1 +1 @@\n", "\t}\n"];
    awkward.get(kind as usize).map_or(format!("line {kind}\n"), |line| line.to_string()).into()
}

fn text(rng: &mut Rng, kinds: u32) -> Vec<u8> {
    let mut text: Vec<u8> = (0..rng.usize(..40)).flat_map(|_| line(rng, kinds)).collect();
    if rng.u8(..4) == 0 {
        text.pop();
    }
    text
}

fn edit(rng: &mut Rng, text: &[u8], kinds: u32) -> Vec<u8> {
    let mut lines: Vec<_> = text.split_inclusive(|b| *b == b'\n').map(<[u8]>::to_vec).collect();
    for _ in 0..rng.usize(..4) {
        let start = rng.usize(..=lines.len());
        let end = lines.len().min(start + rng.usize(..3));
        let inserted: Vec<_> = (0..rng.usize(..3)).map(|_| line(rng, kinds)).collect();
        lines.splice(start..end, inserted);
    }
    lines.concat()
}

fn file(rng: &mut Rng, earlier: Option<&File>) -> Option<File> {
    let kind = if rng.bool() { Kind::File } else { Kind::Executable };
    Some(match (rng.u8(..12), earlier) {
        (0 | 1, _) => return None,
        (2, _) => (Kind::Symlink, rng.choice(NAMES).unwrap().to_vec()),
        (3, _) => (kind, Vec::new()),
        (4, _) => (kind, (0..rng.usize(..300)).map(|_| rng.u8(..)).chain([0]).collect()),
        // A NUL this late leaves it text.
        (5, _) => (kind, [&[b'x'; 8000][..], b"\n\0\n", &text(rng, 12)].concat()),
        (6, Some((_, content))) => (kind, content.clone()),
        (_, Some((_, content))) => (kind, edit(rng, content, 12)),
        (_, None) => (kind, text(rng, 12)),
    })
}

fn side(file: Option<&File>) -> Option<PatchSide<'_>> {
    file.map(|(kind, content)| PatchSide { kind: *kind, content })
}

fn write_tree(root: &Path, tree: &Tree) {
    fs::create_dir(root).unwrap();
    for (name, (kind, content)) in tree {
        let path = root.join(OsStr::from_bytes(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *kind == Kind::Symlink {
            symlink(OsStr::from_bytes(content), path).unwrap();
        } else {
            fs::write(&path, content).unwrap();
            let mode = if *kind == Kind::Executable { 0o755 } else { 0o644 };
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
    }
}

fn read_tree(root: &Path) -> Tree {
    let (mut tree, mut paths) = (Tree::new(), vec![root.to_owned()]);
    while let Some(path) = paths.pop() {
        let found = fs::symlink_metadata(&path).unwrap();
        let file = if found.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        } else if found.is_symlink() {
            (Kind::Symlink, fs::read_link(&path).unwrap().into_os_string().into_vec())
        } else if found.permissions().mode() & 0o100 == 0 {
            (Kind::File, fs::read(&path).unwrap())
        } else {
            (Kind::Executable, fs::read(&path).unwrap())
        };
        tree.insert(path.strip_prefix(root).unwrap().as_os_str().as_bytes().to_vec(), file);
    }
    tree
}

#[test]
fn git_apply_turns_the_old_tree_into_the_new_one() {
    let Some(scratch) = scratch() else { return };
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let (mut old, mut new, mut patch) = (Tree::new(), Tree::new(), Vec::new());
        for directory in [&b""[..], b"x b/"] {
            for path in NAMES.iter().map(|name| [directory, name].concat()) {
                old.extend(file(rng, None).map(|file| (path.clone(), file)));
                new.extend(file(rng, old.get(&path)).map(|file| (path.clone(), file)));
                write_patch(&mut patch, &path, side(old.get(&path)), side(new.get(&path)));
            }
        }
        let root = scratch.path().join(seed.to_string());
        write_tree(&root, &old);
        fs::write(scratch.path().join("patch"), patch).unwrap();
        let applied = git(&root, &["apply", "--whitespace=nowarn", "../patch"]);
        assert_eq!(String::from_utf8_lossy(&applied.stderr), "", "seed {seed}");
        assert!(read_tree(&root) == new, "seed {seed}");
    }
}

#[test]
fn a_binary_patch_applies_in_reverse() {
    let Some(scratch) = scratch() else { return };
    let (old, new) = ((Kind::File, b"\0old".to_vec()), (Kind::File, vec![0; 100_000]));
    let (root, mut patch) = (scratch.path().join("tree"), Vec::new());
    write_patch(&mut patch, b"f", side(Some(&old)), side(Some(&new)));
    write_tree(&root, &Tree::from([(b"f".to_vec(), new)]));
    fs::write(scratch.path().join("patch"), patch).unwrap();
    git(&root, &["apply", "--reverse", "../patch"]);
    assert_eq!(read_tree(&root), Tree::from([(b"f".to_vec(), old)]));
}

#[test]
fn equal_sides_make_no_patch() {
    let (same, mut patch) = (Some(PatchSide { kind: Kind::File, content: b"a\n" }), Vec::new());
    write_patch(&mut patch, b"f", same, same);
    write_patch(&mut patch, b"f", None, None);
    assert_eq!(patch, b"");
}

#[test]
fn a_merge_has_the_outcome_of_git_merge_file() {
    let Some(scratch) = scratch() else { return };
    let (mut clean, mut conflicts) = (0, 0);
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let kinds = [4, 12, 100_000][seed as usize % 3];
        let base = text(rng, kinds);
        let shared = if rng.bool() { edit(rng, &base, kinds) } else { base.clone() };
        let (ours, theirs) = (edit(rng, &shared, kinds), edit(rng, &shared, kinds));
        for (name, content) in [("base", &base), ("ours", &ours), ("theirs", &theirs)] {
            fs::write(scratch.path().join(name), content).unwrap();
        }
        let by_git = git(scratch.path(), &["merge-file", "--stdout", "ours", "base", "theirs"]);
        let expected = by_git.status.success().then_some(by_git.stdout);
        *if expected.is_some() { &mut clean } else { &mut conflicts } += 1;
        assert_eq!(merge(&base, &ours, &theirs), expected, "seed {seed}");
    }
    assert!(clean > 300 && conflicts > 300, "{clean} clean merges and {conflicts} conflicts");
}

#[test]
fn line_counts_are_those_of_git_diff() {
    let Some(scratch) = scratch() else { return };
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let Some(old) = file(rng, None) else { continue };
        let Some(new) = file(rng, Some(&old)).filter(|new| new.1 != old.1) else { continue };
        fs::write(scratch.path().join("old"), &old.1).unwrap();
        fs::write(scratch.path().join("new"), &new.1).unwrap();
        let listed = git(scratch.path(), &["diff", "--no-index", "--numstat", "old", "new"]);
        let listed = String::from_utf8(listed.stdout).unwrap();
        let mut counts = listed.split('\t').map(|count| count.parse().ok());
        let expected = counts.next().unwrap().zip(counts.next().unwrap());
        assert_eq!(line_counts(&old.1, &new.1), expected, "seed {seed}");
    }
}
