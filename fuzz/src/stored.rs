//! What is read back from a disk or from the bus.

use std::fs;

use sandkeep_protocol::event::Event;
use sandkeep_protocol::{decode, encode, guard, ocsf, policy, runtime, snapshot};
use sandkeep_store::Store;
use sandkeep_tree::{
    Class, Dir, Draft, Entry, File, Holds, Mtime, Node, ObjectSource, Reach, Sink, Skip, reach,
    read_dir, write_dir, write_file,
};
use sandkeep_types::{Digest, RelPath};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::Target;

const OBJECTS: [&[u8]; 3] = [b"", b"one", &[7; 300]];
const EVENTS: &[u8] = include_bytes!("../../tests/fixtures/events-0.1.msgpack");

pub const PACKS: Target = Target { name: "packs", check: stored, seeds: stored_seeds };

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn stored_seeds() -> Vec<Vec<u8>> {
    let directory = scratch();
    let store = Store::open(directory.path()).unwrap();
    for object in OBJECTS {
        let batch = store.batch();
        batch.put(Class::Content, object).unwrap();
        batch.commit().unwrap();
    }
    let draft = Draft::default();
    let (content, size) = write_file(&draft, OBJECTS[1], 0).unwrap();
    let nodes = [
        Node::File(File {
            mode: 0o644,
            size,
            mtime: Mtime::default(),
            content,
            link: None,
            attributes: None,
        }),
        Node::Dir(write_dir(&draft, 0o755, &[]).unwrap()),
        Node::Symlink(b"target"[..].into()),
        Node::Fifo { mode: 0o600, attributes: None },
        Node::Skipped(Skip::Cache),
    ];
    let entries = (b'a'..).zip(nodes).map(|(name, node)| Entry { name: [name].into(), node });
    let top = write_dir(&draft, 0o755, &entries.collect::<Vec<_>>()).unwrap();
    vec![
        fs::read(directory.path().join("00000001.pack")).unwrap(),
        draft.get(&top.listing).unwrap(),
        b"[core]\n\tbare = false ; x\n[remote \"a\\\"b\"]\nurl = \"c\\n\" \\\n d\n[a.b]c".to_vec(),
        [&b"DIRC\0\0\0\x02\0\0\0\x01"[..], &[0; 26], b"\xe0\0", &[0; 32], b"\0\x01a", &[0; 21]]
            .concat(),
    ]
}

/// The input is a pack, a listing, and each of git's files that a run can write.
fn stored(input: &[u8]) {
    if input.starts_with(b"SK") {
        let directory = scratch();
        fs::write(directory.path().join("00000001.pack"), input).unwrap();
        let Ok(store) = Store::open(directory.path()) else { return };
        for object in OBJECTS {
            assert!(store.get(&Digest::of(object)).ok().is_none_or(|read| read == object));
        }
        return;
    }
    let draft = Draft::default();
    let top = Dir {
        mode: 0,
        listing: draft.put(Class::Listing, input).unwrap(),
        holds: Holds::NOTHING,
        attributes: None,
    };
    let _ = reach(&draft, &RelPath::root(), &top, &mut Reach::default());
    if let Ok(entries) = read_dir(&draft, &top) {
        assert!(entries.iter().all(|entry| RelPath::is_name(&entry.name)));
        assert!(entries.is_sorted_by(|a, b| a.name < b.name));
        assert_eq!(read_dir(&draft, &write_dir(&draft, 0, &entries).unwrap()).unwrap(), entries);
    }
    if let Ok(config) = sandkeep_git::GitConfig::parse(input) {
        let again = sandkeep_git::GitConfig::from_entries(config.entries().iter().cloned());
        if let Ok(again) = again {
            assert_eq!(
                sandkeep_git::GitConfig::parse(&again.to_bytes()).unwrap().entries(),
                config.entries()
            );
        }
    }
    let _ = (
        sandkeep_git::gitlinks(input),
        sandkeep_git::staged_digest(input),
        sandkeep_git::gitfile_target(input),
    );
}

pub const MESSAGES: Target = Target { name: "messages", check: message, seeds: message_seeds };

/// Each event, and its `data`, which has the fields of many a request.
fn message_seeds() -> Vec<Vec<u8>> {
    let (mut rest, mut seeds) = (EVENTS, Vec::new());
    while !rest.is_empty() {
        let whole = rest;
        rmp_serde::from_read::<_, IgnoredAny>(&mut rest).unwrap();
        let event = &whole[..whole.len() - rest.len()];
        seeds.extend([event.to_vec(), encode(&Event::decode(1, event).unwrap().data).unwrap()]);
    }
    seeds
}

fn is_stable<T: Serialize + DeserializeOwned>(input: &[u8]) {
    if let Ok(once) = decode::<T>(input).and_then(|value| encode(&value)) {
        assert_eq!(encode(&decode::<T>(&once).unwrap()).unwrap(), once);
    }
}

fn message(input: &[u8]) {
    if let Ok(event) = Event::decode(1, input) {
        serde_json::to_string(&event).unwrap();
        serde_json::to_string(&ocsf::of(&event)).unwrap();
    }
    is_stable::<guard::Judge>(input);
    is_stable::<policy::ChangeLayers>(input);
    is_stable::<policy::Revision>(input);
    is_stable::<runtime::Create>(input);
    is_stable::<runtime::FinishRun>(input);
    is_stable::<runtime::ReportEgress>(input);
    is_stable::<runtime::StartRun>(input);
    is_stable::<runtime::Undo>(input);
    is_stable::<snapshot::Manifest>(input);
    is_stable::<snapshot::PlanMerge>(input);
    is_stable::<sandkeep_agents::HookEvent>(input);
}
