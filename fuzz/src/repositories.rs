//! What a run can write that Sandkeep then judges or describes: protected paths, and git's files.

use std::collections::BTreeMap;

use sandkeep_git::{Files, GitConfig, compare};
use sandkeep_protect::{PathVerdict, ProtectionRules, Shape};
use sandkeep_types::{HostPath, RelPath, Result};

use crate::{Target, texts};

pub const PROTECTION: Target = Target {
    name: "protection",
    check: protection,
    seeds: || {
        texts(&[
            ".claude/worktrees/x/.vscode/tasks.json",
            "a/.git/modules/lib/b/hooks/x.sample",
            ".git/config\0[core]\npager = less\n\0[core]\npager = less\n[remote \"a\"]\nurl = git@a.test:b\n",
            ".git/modules/a/config\0\0[core]\nworktree = ../../../a\n[branch \"b\"]\nremote = /tmp/c\n",
            "a/.git\0\0gitdir: /w/b/../.git/worktrees/a\n",
            ".git/worktrees/a/commondir\0\0../..\n",
            ".git/rebase-merge/git-rebase-todo\0exec make\n\0pick 1 a\nexec make\n",
        ])
    },
};

/// A path, and after a NUL each its old and new content.
fn protection(input: &[u8]) {
    let mut parts = input.splitn(3, |byte| *byte == 0);
    let Some(Ok(path)) = parts.next().map(RelPath::new) else { return };
    let (old, new) = (parts.next(), parts.next());
    let named = [".claude", ".vscode", "ci/run"].map(|name| RelPath::new(name).unwrap());
    let mut rules = ProtectionRules::new(&HostPath::new("/w").unwrap(), &named);
    rules.allow_hosts(["a.test".parse().unwrap()]);
    rules.split_around([RelPath::new(".vscode/keys/a").unwrap()]);
    let exists = |path: &RelPath| path.as_bytes().starts_with(b"b");
    for shape in [Shape::File, Shape::Directory, Shape::Other] {
        let verdict = rules.verdict(&path, shape, &exists);
        if let PathVerdict::Held { top } = &verdict {
            assert!(path.starts_with(top) && !top.is_root());
        }
        // A link is never less protected than a file, and a walk reaches what only its place protects.
        if verdict != PathVerdict::Ordinary && shape == Shape::File {
            assert!(matches!(
                rules.verdict(&path, Shape::Other, &exists),
                PathVerdict::Held { .. }
            ));
            let parent = path.parent().unwrap_or_default();
            assert!(path.name() == b".git" || rules.may_protect_beneath(&parent, &exists));
        }
    }
    if rules.is_harmless(&path, old, new, &|_| false) && path.name() == b"config" && old != new {
        let [old, new] = [old, new].map(|text| GitConfig::parse(text.unwrap_or_default()).unwrap());
        assert!(new.entries().iter().all(|it| it.is_harmless() || old.entries().contains(it)));
    }
    rules.let_through(&path, old, new);
}

pub const GIT_OBJECTS: Target =
    Target { name: "git-objects", check: git_objects, seeds: || vec![pack()] };

const TIP: [u8; 20] = [1; 20];
const PARENT: [u8; 20] = [2; 20];
/// Where the parent starts in the pack. The tip is at 12.
const PARENT_AT: u8 = 100;

/// A commit that is a delta of its parent. It is not compressed, so that a fuzzer can see into it.
fn pack() -> Vec<u8> {
    let parent = b"committer a 1 +0000\n\nsubject\n";
    let header = format!("parent {}\n", "02".repeat(20));
    let sizes = [parent.len(), parent.len() + header.len(), header.len()].map(|size| size as u8);
    let delta = [&sizes, header.as_bytes(), &[0x90, parent.len() as u8]].concat();
    let stored = |bytes: &[u8]| miniz_oxide::deflate::compress_to_vec_zlib(bytes, 0);
    let mut pack = [&[0; 12][..], &[0x70], &PARENT, &stored(&delta)].concat();
    pack.resize(PARENT_AT.into(), 0);
    [pack, vec![0x10], stored(parent)].concat()
}

struct InMemory(BTreeMap<&'static [u8], Vec<u8>>);

impl Files for InMemory {
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let part =
            |bytes: &Vec<u8>| bytes.iter().skip(offset as usize).take(length).copied().collect();
        Ok(self.0.get(path).map(part))
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::from_iter((path == b"objects/pack").then(|| b"a.idx".to_vec())))
    }
}

/// The input is a pack with a sound index, and then also the packed refs and the index itself.
fn git_objects(input: &[u8]) {
    let fanout = (0..256_u32).flat_map(|first| first.min(2).to_be_bytes());
    let table = [&TIP[..], &PARENT, &[0; 8], &[0, 0, 0, 12, 0, 0, 0, PARENT_AT]].concat();
    let header: Vec<_> = b"\xfftOc\0\0\0\x02".iter().copied().chain(fanout).collect();
    for (index, packed) in [(&*table, &b""[..]), (input, input)] {
        let old = InMemory(BTreeMap::from([
            (&b"HEAD"[..], "01".repeat(20).into_bytes()),
            (b"packed-refs", packed.to_vec()),
            (b"objects/pack/a.idx", [&header, index].concat()),
            (b"objects/pack/a.pack", input.to_vec()),
        ]));
        let found = compare([&old, &InMemory(BTreeMap::new())], &[b"HEAD".to_vec()]).unwrap();
        let lost = &found.refs[0].lost;
        let subjects = lost.newest.iter().flat_map(|commit| &commit.subject);
        assert!(
            !subjects.chain(found.refs.iter().map(|it| &it.name)).any(|it| it.contains('\x1b'))
        );
        assert!(index != table || input != pack() || (lost.count, lost.partial) == (2, false));
    }
}
