//! Some of the events that a reader has had, by which it finds its place again in a log that has gone
//! back in time.

use std::collections::BTreeMap;

use sandkeep_rpc::{Finding, Link, LogMark};
use sandkeep_types::{Partition, Position, Result};

/// A partition's marks are thinned when there are this many.
const MAX_MARKS: usize = 96;

pub(crate) struct Trail {
    pub log: String,
    /// Oldest first.
    marks: BTreeMap<Partition, Vec<LogMark>>,
}

impl Trail {
    pub fn of(log: String, marks: Vec<LogMark>) -> Self {
        let mut trail = Self { log, marks: BTreeMap::new() };
        marks.into_iter().for_each(|mark| trail.add(mark));
        trail
    }

    pub fn marks(&self) -> Vec<LogMark> {
        self.marks.values().flatten().copied().collect()
    }

    pub fn position(&self) -> Position {
        self.marks.values().filter_map(|marks| Some(marks.last()?.seq)).collect()
    }

    /// Older marks lie ever further apart, so few are kept, and going back to one repeats only about
    /// as many events as the log has lost.
    pub fn add(&mut self, newest: LogMark) {
        let marks = self.marks.entry(newest.partition()).or_default();
        if marks.len() >= MAX_MARKS {
            let mut last = None;
            marks.retain(|mark| {
                let distance = newest.seq.saturating_sub(mark.seq).checked_ilog2();
                last.replace(distance) != Some(distance)
            });
        }
        marks.push(newest);
    }

    /// Drops the marks that the log no longer bears out. Returns whether it is another log, or was put
    /// back from a copy.
    pub async fn check(&mut self, link: &Link) -> Result<bool> {
        let log = link.bus().log_id().await?;
        let is_replaced = std::mem::replace(&mut self.log, log.clone()) != log;
        let mut has_gone_back = is_replaced;
        for marks in self.marks.values_mut() {
            // A deleted event proves nothing, so an older one decides.
            let (mut sure, mut is_doubted) = (0, is_replaced);
            for (index, mark) in marks.iter().enumerate().rev() {
                match mark.look_up(link).await? {
                    Finding::Same => {
                        sure = index + 1;
                        break;
                    }
                    Finding::Deleted => {}
                    Finding::Contradicted => is_doubted = true,
                }
            }
            if is_doubted {
                marks.truncate(sure);
                has_gone_back = true;
            }
        }
        Ok(has_gone_back)
    }
}

#[cfg(test)]
mod tests {
    use sandkeep_types::Timestamp;

    use super::*;

    #[test]
    fn few_marks_are_kept_and_one_lies_near_any_event() {
        let (mut trail, end) = (Trail::of(String::new(), Vec::new()), 1_000_000);
        (1..=end).for_each(|seq| trail.add(LogMark::new(seq, Timestamp::now())));
        let marks = trail.marks();
        assert!(marks.len() <= MAX_MARKS + 1);
        assert_eq!(trail.position().to_string(), "1000000");
        for lost in [1, 85, 1000, 50_000] {
            let found = marks.iter().map(|mark| mark.seq).rfind(|seq| *seq <= end - lost).unwrap();
            assert!(end - found <= 4 * lost + 1, "{lost} lost, {} repeated", end - found);
        }
    }
}
