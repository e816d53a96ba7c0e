#![allow(clippy::unwrap_used)]

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use sandkeep_store::Store;
use sandkeep_tree::{Class, ObjectSource, Sink};
use sandkeep_types::{Digest, ErrorKind};

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 20_000];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn commit(store: &Store, seed: u64) -> Digest {
    let batch = store.batch();
    let digest = batch.put(Class::Content, &noise(seed)).unwrap();
    batch.commit().unwrap();
    digest
}

fn first_pack(dir: &Path) -> PathBuf {
    dir.join("00000001.pack")
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn committed_objects_survive_a_restart_and_are_stored_once() {
    let dir = tempfile::tempdir().unwrap();
    let digest = commit(&Store::open(dir.path()).unwrap(), 1);
    let store = Store::open(dir.path()).unwrap();
    assert_eq!(store.get(&digest).unwrap(), noise(1));
    commit(&store, 1);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    assert_eq!(Store::open(dir.path()).err().unwrap().kind, ErrorKind::Refused);
}

#[test]
fn an_unsealed_frame_with_a_lost_payload_is_not_believed() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let (kept, torn) = (commit(&store, 1), commit(&store, 2));
    drop(store);
    edit(&first_pack(dir.path()), |bytes| {
        let end = bytes.len();
        bytes[end - 4096..].fill(0);
    });
    let store = Store::open(dir.path()).unwrap();
    assert!(store.contains(&kept));
    assert!(!store.contains(&torn));
}

#[test]
fn a_flipped_byte_costs_at_most_its_own_frame_and_heals_when_the_content_comes_again() {
    for at in [7, 10, 30, 5000] {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let (hit, spared) = (commit(&store, 1), commit(&store, 2));
        drop(store);
        edit(&first_pack(dir.path()), |bytes| bytes[at] ^= 0x40);

        let store = Store::open(dir.path()).unwrap();
        let bad = store.check([hit, spared], &|_| ()).unwrap();
        assert_eq!(store.verify([hit, spared], &|_| ()).unwrap(), bad);
        assert_eq!(bad, if at < 8 { vec![] } else { vec![hit] }, "byte {at}");
        commit(&store, 1);
        drop(store);
        assert_eq!(Store::open(dir.path()).unwrap().get(&hit).unwrap(), noise(1));
    }
}

#[test]
fn a_pack_of_a_newer_format_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(first_pack(dir.path()), b"SKPACK\0\x02 something else").unwrap();
    assert!(Store::open(dir.path()).err().unwrap().message.contains("newer"));
}

#[test]
fn collecting_keeps_the_live_objects_and_frees_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let all: Vec<_> = (0..10).map(|seed| commit(&store, seed)).collect();
    let collected = store.collect(&HashSet::from([all[3]])).unwrap();
    assert!(collected.freed_bytes > 9 * 20_000 && collected.stored_bytes < 21_000);
    assert!(!store.contains(&all[0]));
    drop(store);
    assert_eq!(Store::open(dir.path()).unwrap().get(&all[3]).unwrap(), noise(3));
}

#[test]
fn collecting_keeps_an_older_copy_when_the_newest_is_lost() {
    let dir = tempfile::tempdir().unwrap();
    let digest = commit(&Store::open(dir.path()).unwrap(), 1);
    let newest = dir.path().join("00000002.pack");
    fs::copy(first_pack(dir.path()), &newest).unwrap();
    edit(&newest, |bytes| bytes[10_000] ^= 1);
    let store = Store::open(dir.path()).unwrap();
    assert_eq!(store.get(&digest).unwrap_err().kind, ErrorKind::Damaged);
    store.collect(&HashSet::from([digest])).unwrap();
    assert_eq!(store.get(&digest).unwrap(), noise(1));
}
