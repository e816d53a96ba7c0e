//! Samples, and what is said of them.

use serde::Serialize;

/// Sandkeep's samples of one row, and its peer's.
#[derive(Default)]
pub struct Pair {
    pub ours: Vec<f64>,
    pub theirs: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    /// The lower and the upper one.
    pub quartiles: [f64; 2],
    pub samples: usize,
}

impl Summary {
    pub fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let place = share * last as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        let quartiles = [quantile(0.25), quantile(0.75)];
        Some(Self { median: quantile(0.5), quartiles, samples: sorted.len() })
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Ours,
    Theirs,
}

/// Each side goes first in every other round, so that neither always meets the other's wake.
pub fn turns(rounds: u32) -> impl Iterator<Item = Side> {
    [Side::Ours, Side::Theirs, Side::Theirs, Side::Ours]
        .into_iter()
        .cycle()
        .take(2 * rounds as usize)
}

impl Pair {
    pub fn push(&mut self, side: Side, sample: f64) {
        match side {
            Side::Ours => self.ours.push(sample),
            Side::Theirs => self.theirs.push(sample),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_outlier_moves_neither_the_median_nor_the_quartiles() {
        let summary = Summary::of(&[3.0, 900.0, 1.0, 4.0, 2.0]);
        assert_eq!(summary, Some(Summary { median: 3.0, quartiles: [2.0, 4.0], samples: 5 }));
    }

    #[test]
    fn the_median_of_two_lies_between_them_and_of_none_is_absent() {
        assert_eq!(Summary::of(&[1.0, 2.0]).map(|summary| summary.median), Some(1.5));
        assert_eq!(Summary::of(&[]), None);
    }
}
