//! The three-way merge of the stash, whose entries are the lines of its log.

use std::collections::HashSet;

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

/// It stands between the author and the zone.
fn time_of(entry: &[u8]) -> Option<u64> {
    let about = entry.split(|byte| *byte == b'\t').next()?;
    str::from_utf8(about.rsplit(|byte| *byte == b' ').nth(1)?).ok()?.parse().ok()
}

/// The second log with the entries added and dropped that lead from the first to the third, and its
/// newest entry.
pub fn merge_stashes(logs: [&[u8]; 3]) -> (Vec<u8>, Option<ObjectId>) {
    let all = logs.map(entries);
    let [base, ours, theirs] = all.each_ref().map(|side| side.iter().collect::<HashSet<_>>());
    let wanted = all[2].iter().filter(|it| ours.contains(it) || !base.contains(it));
    let later = all[1].iter().filter(|it| !theirs.contains(it) && !base.contains(it));
    let mut merged: Vec<_> = wanted.chain(later).collect();
    merged.sort_by_key(|entry| time_of(entry));

    let (mut log, mut newest) = (Vec::new(), None);
    for entry in merged {
        let none = vec![b'0'; id_of(entry).len()];
        log.extend([newest.replace(id_of(entry)).unwrap_or(&none), b" ", entry, b"\n"].concat());
    }
    (log, newest.and_then(ObjectId::parse))
}
