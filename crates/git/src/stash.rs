//! The three-way merge of the stash, whose entries are the lines of its log.

use std::collections::{HashMap, HashSet};

use crate::ObjectId;
use crate::refs::{lines, split_at_first};

pub const STASH_LOG: &[u8] = b"logs/refs/stash";

/// A line without the id of the entry before it, which changes when that one is dropped.
fn entries(log: &[u8]) -> Vec<&[u8]> {
    lines(log).filter_map(|line| Some(split_at_first(line, b' ')?.1)).collect()
}

fn id_of(entry: &[u8]) -> &[u8] {
    split_at_first(entry, b' ').map_or(entry, |(id, _)| id)
}

/// The second log with the entries added and dropped that lead from the first to the third, and its
/// newest entry.
pub fn merge_stashes(logs: [&[u8]; 3]) -> (Vec<u8>, Option<ObjectId>) {
    let all = logs.map(entries);
    let [base, ours, theirs] = all.each_ref().map(|side| side.iter().collect::<HashSet<_>>());
    // An entry that comes back follows the last of those before it that ours has too.
    let (mut following, mut last) = (HashMap::<_, Vec<_>>::new(), None);
    for entry in &all[2] {
        if ours.contains(entry) {
            last = Some(entry);
        } else if !base.contains(entry) {
            following.entry(last).or_default().push(entry);
        }
    }
    let mut merged = following.remove(&None).unwrap_or_default();
    for entry in &all[1] {
        merged.extend((theirs.contains(entry) || !base.contains(entry)).then_some(entry));
        merged.extend(following.remove(&Some(entry)).unwrap_or_default());
    }

    let (mut log, mut newest) = (Vec::new(), None);
    for entry in merged {
        let none = vec![b'0'; id_of(entry).len()];
        log.extend([newest.replace(id_of(entry)).unwrap_or(&none), b" ", entry, b"\n"].concat());
    }
    (log, newest.and_then(ObjectId::parse))
}
