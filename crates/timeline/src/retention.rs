//! Which snapshots have had their time.

use std::collections::HashSet;
use std::time::Duration;

use sandkeep_types::{RunId, Timestamp, Version};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotKind {
    /// Taken before or after a step.
    Checkpoint,
    /// What a restore was about to overwrite.
    Safety,
    /// What a restore left.
    Restored,
    /// The workspace with what a run wrote to protected paths.
    SetAside,
    /// Taken by hand. A kind from a later release is kept as one of these is.
    #[serde(other)]
    Manual,
}

#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub version: Version,
    pub kind: SnapshotKind,
    pub created_at: Timestamp,
    pub run: Option<RunId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub checkpoints: Duration,
    /// This many of the newest runs keep their checkpoints at any age.
    pub runs: usize,
    pub safety: Duration,
}

/// This many of the newest runs can be undone however full the store is.
const RUNS_BEYOND_BUDGET: usize = 2;

/// Those of `stored`, which is oldest first, that may go when the store is over its budget.
pub fn dispensable(stored: &[Stored]) -> impl Iterator<Item = Version> {
    let recent = newest_runs(stored, RUNS_BEYOND_BUDGET);
    let older = stored.split_last().map_or(stored, |(_, older)| older).iter();
    let may_go = move |one: &&Stored| {
        one.kind == SnapshotKind::Checkpoint && !one.run.is_some_and(|run| recent.contains(&run))
    };
    older.filter(may_go).map(|snapshot| snapshot.version)
}

fn newest_runs(stored: &[Stored], count: usize) -> HashSet<RunId> {
    let mut recent = HashSet::new();
    for run in stored.iter().rev().filter_map(|snapshot| snapshot.run) {
        if recent.len() == count {
            break;
        }
        recent.insert(run);
    }
    recent
}

impl Retention {
    /// `stored` is oldest first. The newest always stays.
    pub fn expired(&self, stored: &[Stored], now: Timestamp) -> Vec<Version> {
        let recent = newest_runs(stored, self.runs);
        let is_expired = |snapshot: &&Stored| {
            let lifetime = match snapshot.kind {
                SnapshotKind::Manual => return false,
                SnapshotKind::Checkpoint => self.checkpoints,
                // A redo needs both ends of its undo.
                SnapshotKind::Safety | SnapshotKind::Restored | SnapshotKind::SetAside => {
                    self.safety
                }
            };
            now.since(snapshot.created_at) >= lifetime
                && !snapshot.run.is_some_and(|run| recent.contains(&run))
        };
        let older = stored.split_last().map_or(stored, |(_, older)| older);
        older.iter().filter(is_expired).map(|snapshot| snapshot.version).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    #[test]
    fn a_month_of_checkpoints_leaves_a_week_and_what_was_taken_by_hand() {
        let day = |n: u32| Timestamp::from(SystemTime::UNIX_EPOCH + DAY * n);
        let stored: Vec<_> = (1..=30)
            .map(|n| {
                let kind = match n {
                    2 => SnapshotKind::Manual,
                    3 => SnapshotKind::Safety,
                    _ => SnapshotKind::Checkpoint,
                };
                let run = (n > 3).then_some(RunId([n as u8; 8]));
                Stored { version: Version(n.into()), kind, created_at: day(n), run }
            })
            .collect();
        let kept = |runs, today| {
            let retention = Retention { checkpoints: DAY * 7, runs, safety: DAY * 30 };
            let expired = retention.expired(&stored, day(today));
            (1..=30).filter(|n| !expired.contains(&Version(*n))).collect::<Vec<_>>()
        };
        assert_eq!(kept(2, 30), [2, 3, 24, 25, 26, 27, 28, 29, 30]);
        assert_eq!(kept(2, 400), [2, 29, 30]);
        assert_eq!(kept(0, 400), [2, 30]);
    }
}
