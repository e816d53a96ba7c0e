//! The parts of a log that is split, and a reader's place in all of them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, SandboxId};

/// A partition's sequences start at its number times this, so no two events have the same one.
const SEQUENCES: u64 = 10_000_000_000_000;
/// These end the id of a sandbox that is not in the first partition, followed by its partition.
const ID_MARK: [u8; 4] = [0x5a, 0x9d, 0xc3, 0x7e];

/// One part of the log, with its own order. All the events of a sandbox are in one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Partition(pub u8);

impl Partition {
    /// The whole of a log that is not split. It also has every event that is about no sandbox.
    pub const FIRST: Self = Self(0);
    pub const MAX_COUNT: u8 = 32;

    pub fn of_seq(seq: u64) -> Self {
        Self((seq / SEQUENCES).try_into().unwrap_or(u8::MAX))
    }

    /// An id names its partition, so adding partitions moves no sandbox, and finding one takes no lookup.
    pub fn of_sandbox(SandboxId([.., a, b, c, d, number]): SandboxId) -> Self {
        match [a, b, c, d] == ID_MARK && number < Self::MAX_COUNT {
            true => Self(number),
            false => Self::FIRST,
        }
    }

    /// The sequence before its first event's.
    pub fn base(self) -> u64 {
        u64::from(self.0) * SEQUENCES
    }

    /// A new id in any of `count` partitions, each as likely as the others.
    pub fn spread_id(count: u8) -> Result<SandboxId> {
        let SandboxId(mut id) = SandboxId::random()?;
        let [.., a, b, c, d, last] = &mut id;
        let number = (u16::from_le_bytes([*a, *b]) % u16::from(count.max(1))) as u8;
        if number > 0 {
            ([*a, *b, *c, *d], *last) = (ID_MARK, number);
        }
        Ok(SandboxId(id))
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The sequence of the last event that was read in each partition. It is written with commas.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position(BTreeMap<Partition, u64>);

impl Position {
    pub fn advance(&mut self, seq: u64) {
        if seq > self.of(Partition::of_seq(seq)) {
            self.0.insert(Partition::of_seq(seq), seq);
        }
    }

    pub fn of(&self, partition: Partition) -> u64 {
        self.0.get(&partition).copied().unwrap_or(partition.base())
    }

    pub fn seqs(&self) -> impl Iterator<Item = u64> {
        self.0.values().copied()
    }
}

impl FromIterator<u64> for Position {
    fn from_iter<I: IntoIterator<Item = u64>>(seqs: I) -> Self {
        let mut position = Self::default();
        seqs.into_iter().for_each(|seq| position.advance(seq));
        position
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seqs: Vec<_> = self.seqs().map(|seq| seq.to_string()).collect();
        f.pad(&if seqs.is_empty() { "0".into() } else { seqs.join(",") })
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(|seq| seq.trim().parse()).collect::<Result<_, _>>().map_err(|_| {
            Error::usage(format!("{text:?} is not an event's seq, or several joined by commas"))
        })
    }
}

crate::serde_as_text!(Position);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_ids_are_spread_over_the_partitions_that_there_are() {
        let mut counts = [0; 4];
        for _ in 0..4000 {
            counts[usize::from(Partition::of_sandbox(Partition::spread_id(4).unwrap()).0)] += 1;
        }
        assert!(counts.iter().all(|count| (700..1300).contains(count)), "{counts:?}");
        assert_eq!(Partition::of_sandbox(Partition::spread_id(1).unwrap()), Partition::FIRST);
    }

    #[test]
    fn a_position_has_the_newest_sequence_of_each_partition() {
        let position: Position = "20000000000007, 5,3".parse().unwrap();
        assert_eq!(position.to_string(), "5,20000000000007");
        let all = [0, 1, 2].map(|number| position.of(Partition(number)));
        assert_eq!(all, [5, SEQUENCES, 2 * SEQUENCES + 7]);
        assert_eq!("0".parse::<Position>().unwrap(), Position::default());
        assert!(["", "1,", "-1", "x"].iter().all(|bad| bad.parse::<Position>().is_err()));
    }

    #[test]
    fn every_sequence_is_exact_as_a_json_number() {
        assert!(Partition(Partition::MAX_COUNT).base() < 1 << 53);
    }
}
