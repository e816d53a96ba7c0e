//! The results, as a Markdown table and as JSON.

use std::collections::BTreeSet;
use std::{fmt, fs};

use serde::Serialize;

use super::lab::Lab;
use super::rows::{Job, Row, Unit};
use super::sample::{Pair, Summary};
use crate::Result;

#[derive(Serialize)]
pub struct Report {
    machine: String,
    versions: BTreeSet<String>,
    pub rows: Vec<Measured>,
}

#[derive(Serialize)]
pub struct Measured {
    #[serde(flatten)]
    pub row: &'static Row,
    sandkeep: Summary,
    peer: Option<Summary>,
    /// Of the medians.
    pub ratio: Option<f64>,
    met: Option<bool>,
    met_aim: Option<bool>,
    /// The share of the processors' time that the host of a virtual machine gave to others.
    stolen: f64,
}

/// The processors' time since the machine started.
pub struct Ticks {
    all: u64,
    stolen: u64,
}

impl Ticks {
    pub fn now() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat")?;
        let states = stat.split_whitespace().skip(1).take(8).map(str::parse);
        let states = states.map(|ticks| Ok(ticks?)).collect::<Result<Vec<u64>>>()?;
        Ok(Self { all: states.iter().sum(), stolen: *states.last().ok_or("/proc/stat is empty")? })
    }

    pub fn stolen_since(&self) -> Result<f64> {
        let now = Self::now()?;
        Ok(now.stolen.saturating_sub(self.stolen) as f64
            / now.all.saturating_sub(self.all).max(1) as f64)
    }
}

impl Report {
    pub fn new(lab: &Lab, jobs: &[&Job]) -> Result<Self> {
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let model = processors.lines().find_map(|line| line.strip_prefix("model name\t: "));
        let machine = format!(
            "{} cores of {}, Linux {}, load {} at the start",
            std::thread::available_parallelism()?,
            model.unwrap_or(std::env::consts::ARCH),
            rustix::system::uname().release().to_string_lossy(),
            fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default(),
        );
        let peers = jobs.iter().flat_map(|job| job.peers);
        let peers = peers.filter_map(|peer| Some([peer.program, peer.version?]));
        let versions = [["sandkeep", "--version"]].into_iter().chain(peers);
        let versions = versions.map(|words| {
            let said = lab.anywhere().run(&words)?.stdout;
            let mut numbers = said.split([' ', '\n', ',']).filter(|word| word.contains('.'));
            let number = numbers.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
            Ok(format!("{} {}", words[0], number.unwrap_or_default().trim_end_matches(')')))
        });
        Ok(Self { machine, versions: versions.collect::<Result<_>>()?, rows: Vec::new() })
    }

    pub fn add(&mut self, rows: &'static [Row], pairs: Vec<Pair>, stolen: f64) {
        self.rows.extend(rows.iter().zip(pairs).filter_map(|(row, pair)| {
            let (sandkeep, peer) = (Summary::of(&pair.ours)?, Summary::of(&pair.theirs));
            let ratio = peer.map(|peer| sandkeep.median / peer.median);
            let [met, met_aim] = [row.target, row.aim]
                .map(|bound| bound.map(|bound| ratio.unwrap_or(sandkeep.median) <= bound));
            Some(Measured { row, sandkeep, peer, ratio, met, met_aim, stolen })
        }));
    }

    pub fn meets_every_target(&self) -> bool {
        self.rows.iter().all(|row| row.met != Some(false))
    }
}

/// What to multiply by to show a figure of this size, and the symbol.
fn scale(unit: Unit, figure: f64) -> (f64, &'static str) {
    match unit {
        Unit::Seconds if figure < 1.0 => (1e3, "ms"),
        Unit::Seconds => (1.0, "s"),
        Unit::Bytes => (1e-6, "MB"),
    }
}

pub fn shown(ratio: f64) -> String {
    format!("{ratio:.*}", if ratio < 0.1 { 3 } else { 2 })
}

fn with_spread(unit: Unit, Summary { median, quartiles, .. }: Summary) -> String {
    let (factor, symbol) = scale(unit, median);
    let [median, low, high] = [median, quartiles[0], quartiles[1]].map(|figure| figure * factor);
    let places = usize::from(median < 100.0);
    format!("{median:.places$} {symbol} ({low:.places$}–{high:.places$})")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Work | Sandkeep | Beside | Peer | Ratio | Must | Aim | Samples | Stolen |")?;
        writeln!(f, "|---|---|---|---|---|---|---|---|---|")?;
        for Measured { row, sandkeep, peer, ratio, met, met_aim, stolen } in &self.rows {
            let bound = |bound: Option<f64>, met: &Option<bool>, missed: &str| {
                let (factor, symbol) =
                    if ratio.is_some() { (1.0, "") } else { scale(row.unit, bound?) };
                let figure = format!("{} {symbol}", (bound? * factor * 1e3).round() / 1e3);
                Some(format!("{}: {}", figure.trim_end(), if (*met)? { "met" } else { missed }))
            };
            let cells = [
                Some(row.work.to_owned()),
                Some(with_spread(row.unit, *sandkeep)),
                row.beside.map(str::to_owned),
                peer.map(|peer| with_spread(row.unit, peer)),
                ratio.map(shown),
                bound(row.target, met, "**missed**"),
                bound(row.aim, met_aim, "not met"),
                Some(sandkeep.samples.to_string()),
                Some(format!("{:.0}%", stolen * 100.0)),
            ];
            writeln!(f, "| {} |", cells.map(Option::unwrap_or_default).join(" | "))?;
        }
        writeln!(f, "\nMedians, with the quartiles. {}.", self.machine)?;
        write!(f, "{}.", Vec::from_iter(self.versions.iter().cloned()).join("; "))
    }
}
