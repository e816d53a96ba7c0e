//! The digest of an index follows what is staged, and nothing else.

use std::collections::HashSet;

use sandkeep_git::{merge_indexes, staged_digest};
use sandkeep_types::Digest;

use crate::Scratch;

fn repository(format: &str) -> Option<Scratch> {
    let scratch = Scratch::new()?;
    scratch.sh(&format!(
        "git init -q -b main --object-format={format}; mkdir -p dir/deep other; ln -s a link
        for f in a b dir/$(seq -s- 60) dir/deep/c other/d; do echo $f > $f; done
        git add .; git commit -qm first"
    ));
    Some(scratch)
}

fn digest_after(scratch: &Scratch, script: &str) -> Option<Digest> {
    scratch.sh(script);
    staged_digest(&scratch.read(".git/index"))
}

#[test]
fn refreshes_caches_and_versions_leave_it_equal() {
    for scratch in ["sha1", "sha256"].into_iter().filter_map(repository) {
        let first = digest_after(&scratch, "true").unwrap();
        for script in [
            "touch -d 2001-01-01 a; git status",
            "git update-index --index-version 4",
            "git -c core.untrackedCache=true status",
            "rm .git/index; git read-tree HEAD",
            "git -c index.threads=2 -c index.skipHash=true reset",
        ] {
            let before = scratch.read(".git/index");
            assert_eq!(digest_after(&scratch, script), Some(first), "{script}");
            assert_ne!(scratch.read(".git/index"), before, "{script}");
        }
    }
}

#[test]
fn every_change_of_what_is_staged_changes_it() {
    let Some(scratch) = repository("sha1") else { return };
    let mut seen = HashSet::new();
    for script in [
        "true",
        "echo more >> a; git add a",
        "git update-index --chmod=+x a",
        "git mv b c",
        "touch empty; git add --intent-to-add empty",
        "git add empty",
        "git update-index --assume-unchanged c",
        "git update-index --skip-worktree empty",
        r"printf '100644 %s 1\tconflict\n' $(git rev-parse HEAD:a) | git update-index --index-info",
        "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),conflict",
        "git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),$(seq -s/ 1200)",
        "git read-tree HEAD; git checkout -qf; git sparse-checkout set --sparse-index other",
        "git read-tree --empty",
    ] {
        assert!(seen.insert(digest_after(&scratch, script).expect(script)), "{script}");
    }
}

#[test]
fn a_split_index_has_none() {
    let Some(scratch) = repository("sha1") else { return };
    assert_eq!(digest_after(&scratch, "git update-index --split-index"), None);
}

#[test]
fn a_damaged_index_has_none_and_no_bytes_cause_a_panic() {
    let Some(scratch) = repository("sha1") else { return };
    for version in [2, 4] {
        scratch.sh(&format!("git update-index --index-version {version}"));
        let whole = scratch.read(".git/index");
        for at in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 0xff;
            assert_eq!(staged_digest(&damaged), None, "byte {at}");
            // With no checksum the damage reaches the parser, whose answer may be either.
            damaged[whole.len() - 20..].fill(0);
            staged_digest(&damaged);
            staged_digest(&whole[..at]);
        }
    }
}

#[test]
fn git_reads_a_merged_index_and_a_file_is_never_merged_with_a_directory() {
    for scratch in ["sha1", "sha256"].into_iter().filter_map(repository) {
        let with = |path: &str| {
            scratch.sh(&format!(
                "git read-tree HEAD; git update-index --add --cacheinfo 100644,$(git rev-parse HEAD:a),{path}"
            ));
            scratch.read(".git/index")
        };
        let [base, ours, theirs, beneath] = ["a", "ours", "theirs", "ours/inner"].map(with);
        assert_eq!(merge_indexes([&base, &ours, &beneath]), None);
        let merged = merge_indexes([&base, &ours, &theirs]).unwrap();
        std::fs::write(scratch.path(".git/index"), merged).unwrap();
        assert_eq!(scratch.sh("git fsck; git diff --cached --name-only"), b"ours\ntheirs\n");
    }
}
