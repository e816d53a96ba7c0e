//! Two states of a repository differ as git says that they do, however it has stored them.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sandkeep_git::{Commits, Files, RefChange, RefTarget, RepositoryDifference, compare};
use sandkeep_types::Result;

use crate::Scratch;

struct OnDisk {
    top: PathBuf,
    bytes_read: Cell<usize>,
}

impl Files for OnDisk {
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let path = self.top.join(OsStr::from_bytes(path));
        Ok(path.is_file().then(|| {
            let file = fs::File::open(path).unwrap();
            let left = file.metadata().unwrap().len().saturating_sub(offset);
            let mut bytes = vec![0; length.min(left as usize)];
            file.read_exact_at(&mut bytes, if left == 0 { 0 } else { offset }).unwrap();
            self.bytes_read.set(self.bytes_read.get() + bytes.len());
            bytes
        }))
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        let entries = fs::read_dir(self.top.join(OsStr::from_bytes(path))).into_iter().flatten();
        Ok(entries.map(|entry| entry.unwrap().file_name().into_vec()).collect())
    }
}

/// From the repository `old` to `new`, with the number of bytes that it took.
fn difference(scratch: &Scratch) -> (RepositoryDifference, usize) {
    let script = "for at in old new; do (cd $at/.git; find * -type f -exec cksum {} +); done \
        | sort | uniq -u | cut -d' ' -f3";
    let changed: Vec<_> = scratch.sh(script).split(|b| *b == b'\n').map(<[u8]>::to_vec).collect();
    let [old, new] = ["old/.git", "new/.git"]
        .map(|top| OnDisk { top: scratch.path(top), bytes_read: Cell::new(0) });
    (compare([&old, &new], &changed).unwrap(), old.bytes_read.get() + new.bytes_read.get())
}

fn describe(change: &RefChange) -> String {
    let target = |target: &Option<RefTarget>| match target {
        None => "nothing".to_owned(),
        Some(RefTarget::Ref(name)) => name.clone(),
        Some(RefTarget::Commit(commit)) => commit.subject.clone().unwrap_or("?".into()),
    };
    let list = |sign, commits: &Commits| -> String {
        let subjects = commits.newest.iter().map(|it| it.subject.as_deref().unwrap_or("?"));
        subjects.map(|subject| format!(" {sign}{subject}")).collect()
    };
    let RefChange { name, old, new, lost, gained } = change;
    format!("{name}: {} > {}{}{}", target(old), target(new), list('-', lost), list('+', gained))
}

/// Long messages that differ little, so that a pack holds commits as deltas.
const COMMIT: &str =
    r#"c() { for s; do git commit -q --allow-empty -m "$s" -m "$(seq 300)"; done; }"#;

#[test]
fn refs_and_their_commits_are_read_loose_and_packed_with_either_hash() {
    let cases: [(&str, &[&str]); 9] = [
        ("git reset -q HEAD~2", &["refs/heads/main: c > a -c -b"]),
        ("git reset -q HEAD~; c x y", &["refs/heads/main: c > y -c +y +x"]),
        ("git merge -q side -m m", &["refs/heads/main: c > m +m +s"]),
        ("git branch -qD side", &["refs/heads/side: s > nothing -s"]),
        (
            "git branch -m trunk",
            &[
                "HEAD: refs/heads/main > refs/heads/trunk",
                "refs/heads/main: c > nothing",
                "refs/heads/trunk: nothing > c",
            ],
        ),
        ("git checkout -q --detach; c x", &["HEAD: refs/heads/main > x +x"]),
        (
            "git tag -d v1; git tag -am note v2 side",
            &["refs/tags/v1: b > nothing", "refs/tags/v2: nothing > s"],
        ),
        (
            "git stash drop -q 'stash@{1}'",
            &["refs/stash: On main: two > On main: two -On main: one"],
        ),
        ("git pack-refs --all; git status", &[]),
    ];
    let storages = [
        ("sha1", "true"),
        (
            "sha1",
            "git gc -q --aggressive; git verify-pack -v .git/objects/pack/*.idx | grep -q chain",
        ),
        ("sha256", "git -c repack.useDeltaBaseOffset=false repack -qadf; git pack-refs --all"),
    ];
    for (hash, store) in storages {
        let Some(scratch) = Scratch::new() else { return };
        scratch.sh(&format!(
            "{COMMIT}; git init -q -b main --object-format={hash} old; cd old; c a b
            git tag -am note v1; git checkout -qb side; c s; git checkout -q main; c c
            for name in one two; do touch $name; git stash -qum $name; done; {store}"
        ));
        for (change, expected) in cases {
            let is_stash = change.contains("stash");
            let store = if is_stash { "true" } else { store };
            scratch.sh(&format!("{COMMIT}; rm -rf new; cp -a old new; cd new; {change}; {store}"));
            let found: Vec<_> = difference(&scratch).0.refs.iter().map(describe).collect();
            assert_eq!(found, expected, "{hash}, {store}: {change}");
        }
    }
}

#[test]
fn a_long_history_is_counted_as_git_counts_it_and_little_of_a_pack_is_read() {
    let Some(scratch) = Scratch::new() else { return };
    scratch.sh(
        r#"git init -q -b main old; cd old; head -c 4000000 /dev/urandom > big; git add big
        git commit -qm first; parent='from refs/heads/main^0'
        for n in $(seq 40); do
            printf 'commit refs/heads/main\ncommitter A <a@a.test> %s +0000\ndata <<E\n%s\033[2J\nE\n%s\n' \
                $(($(date +%s) + n)) $n "$parent"; parent=
        done | git fast-import --quiet
        git gc -q; cp -a . ../new; cd ../new; git update-ref refs/heads/main main~25"#,
    );
    let (found, bytes_read) = difference(&scratch);
    let lost = &found.refs[0].lost;
    assert_eq!((lost.count, lost.newest.len(), lost.partial), (25, 10, false));
    assert_eq!(lost.newest[0].id.as_bytes(), scratch.sh("git -C old rev-parse main").trim_ascii());
    let subject = lost.newest[0].subject.clone().unwrap();
    assert!(subject.starts_with("40") && !subject.contains('\x1b'), "{subject:?}");
    assert!(bytes_read < 400_000, "{bytes_read}");
}

#[test]
fn changed_keys_are_named_and_a_reftable_is_read() {
    let Some(scratch) = Scratch::new() else { return };
    scratch.sh("git init -q old; cp -a old new; git -C new remote add up ../old");
    assert_eq!(difference(&scratch).0.config, ["remote.up.fetch", "remote.up.url"]);
    if scratch
        .try_sh("rm -rf old new; git init -q -b main --ref-format=reftable old")
        .status
        .success()
    {
        scratch.sh("cp -a old new; git -C new commit -q --allow-empty -m a");
        assert_eq!(difference(&scratch).0.refs[0].name, "refs/heads/main");
        scratch.sh("truncate -s 30 new/.git/reftable/*.ref");
        assert_eq!(
            difference(&scratch).0,
            RepositoryDifference { unread_refs: true, ..Default::default() }
        );
    }
}

#[test]
fn a_damaged_pack_costs_subjects_and_never_a_panic() {
    let Some(scratch) = Scratch::new() else { return };
    scratch.sh(&format!(
        "{COMMIT}; git init -q -b main old; cd old; c a b c d; git gc -q --aggressive
        chmod u+w .git/objects/pack/*; cp -a . ../new; git -C ../new reset -q HEAD~3"
    ));
    let [old, new] = ["old/.git", "new/.git"]
        .map(|top| OnDisk { top: scratch.path(top), bytes_read: Cell::new(0) });
    let (mut random, mut unread) = (fastrand::Rng::with_seed(1), 0);
    for name in String::from_utf8(scratch.sh("ls old/.git/objects/pack/*.[ip]*")).unwrap().lines() {
        let sound = scratch.read(name);
        for _ in 0..300 {
            let mut bytes = sound.clone();
            (0..3).for_each(|_| bytes[random.usize(..sound.len())] = random.u8(..));
            fs::write(scratch.path(name), bytes).unwrap();
            let found = compare([&old, &new], &[b"refs/heads/main".to_vec()]).unwrap();
            unread += usize::from(found.refs[0].lost.partial);
        }
        fs::write(scratch.path(name), sound).unwrap();
    }
    assert!(unread > 0);
}

#[test]
fn many_refs_are_counted_and_a_long_subject_is_cut() {
    let Some(scratch) = Scratch::new() else { return };
    scratch.sh(&format!(
        "{COMMIT}; git init -q -b main old; (cd old; c a); cp -r old new; cd new
        c {}; for n in $(seq 24); do git tag v$n; done",
        "x".repeat(150)
    ));
    let (found, _) = difference(&scratch);
    assert_eq!((found.refs.len(), found.more_refs), (20, 5));
    let cut = "x".repeat(100) + "…";
    assert_eq!(describe(&found.refs[0]), format!("refs/heads/main: a > {cut} +{cut}"));
}
