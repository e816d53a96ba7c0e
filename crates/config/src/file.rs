//! `config.yaml`.

use std::time::Duration;

use bytesize::ByteSize;
use sandkeep_agents::Wishes;
use sandkeep_policy::{IpRange, PathPattern};
use sandkeep_types::{Error, HostPath, Result, hidden_cause};
use serde::{Deserialize, Deserializer};

pub const MAX_FILE: usize = 256 << 10;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "section")]
    pub snapshot: SnapshotSettings,
    #[serde(deserialize_with = "section")]
    pub retention: Retention,
    #[serde(deserialize_with = "section")]
    pub daemon: Daemon,
    #[serde(deserialize_with = "section")]
    pub container: Container,
    #[serde(deserialize_with = "section")]
    pub guard: Guard,
    #[serde(deserialize_with = "section")]
    pub agent: Wishes,
    #[serde(deserialize_with = "section")]
    pub node: Node,
    #[serde(deserialize_with = "section")]
    pub hosted: Hosted,
}

/// For the sandboxes of a gateway's users on this node.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hosted {
    /// Each gets these three, unless it asks for less.
    #[serde(deserialize_with = "number")]
    pub cpus: u32,
    pub memory: ByteSize,
    pub disk: ByteSize,
    /// The addresses beside public ones that their policies can allow.
    #[serde(deserialize_with = "items")]
    pub networks: Vec<IpRange>,
    /// Where a missing image may be pulled from.
    #[serde(deserialize_with = "items")]
    pub registries: Vec<String>,
}

impl Default for Hosted {
    fn default() -> Self {
        let (memory, disk) = (ByteSize::gib(2), ByteSize::gib(10));
        Self { cpus: 2, memory, disk, networks: Vec::new(), registries: vec!["docker.io".into()] }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    /// Workspaces and `--write` paths must lie beneath one of these. With none, any will do.
    #[serde(deserialize_with = "absolute")]
    pub roots: Vec<HostPath>,
    pub push: Push,
    #[serde(deserialize_with = "section")]
    pub capacity: Capacity,
}

/// The most that a node's sandboxes may have together. Absent: any amount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    #[serde(deserialize_with = "limit")]
    pub sandboxes: Option<u64>,
    /// These two are sums over the sandboxes that have such a limit.
    #[serde(deserialize_with = "limit")]
    pub cpus: Option<u64>,
    pub memory: Option<ByteSize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Container {
    /// A container that has had no run for this long is stopped.
    #[serde(with = "humantime_serde")]
    pub idle: Duration,
}

/// Which snapshots go to the cluster's object store unasked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Push {
    #[default]
    Never,
    Manual,
    /// Also each run's closing checkpoint.
    Runs,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SnapshotSettings {
    #[serde(deserialize_with = "items")]
    pub exclude: Vec<PathPattern>,
    #[serde(deserialize_with = "number")]
    pub max_entries: u64,
    /// The store's cap. Absent: by the size of its disk.
    pub max_size: Option<ByteSize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    #[serde(with = "humantime_serde")]
    pub checkpoints: Duration,
    #[serde(deserialize_with = "number")]
    pub runs: usize,
    #[serde(with = "humantime_serde")]
    pub safety: Duration,
    /// Absent: for good.
    #[serde(with = "humantime_serde")]
    pub events: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Daemon {
    #[serde(with = "humantime_serde")]
    pub idle: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    /// How long an ask waits for its answer.
    #[serde(with = "humantime_serde")]
    pub approval: Duration,
}

/// A heading with nothing under it is null to YAML.
fn section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// A dash with nothing after it is no item.
fn items<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    Ok(section::<D, Vec<Option<T>>>(from)?.into_iter().flatten().collect())
}

/// In quotes or not.
fn number<'de, D: Deserializer<'de>, T: std::str::FromStr>(from: D) -> Result<T, D::Error> {
    let text = Option::<String>::deserialize(from)?.unwrap_or_default();
    text.trim().replace('_', "").parse().map_err(|_| {
        serde::de::Error::custom(format!("{text:?} is not a whole number, such as 20"))
    })
}

fn limit<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    number(from).map(Some)
}

fn absolute<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<HostPath>, D::Error> {
    let paths = items::<D, String>(from)?.into_iter();
    paths.map(|path| HostPath::new(path).map_err(serde::de::Error::custom)).collect()
}

impl Default for Container {
    fn default() -> Self {
        Self { idle: Duration::from_secs(300) }
    }
}

impl Default for Guard {
    fn default() -> Self {
        Self { approval: Duration::from_secs(45) }
    }
}

impl Default for SnapshotSettings {
    fn default() -> Self {
        Self { exclude: Vec::new(), max_entries: 2_000_000, max_size: None }
    }
}

impl Default for Retention {
    fn default() -> Self {
        Self { checkpoints: 7 * DAY, runs: 20, safety: 30 * DAY, events: None }
    }
}

impl Default for Daemon {
    fn default() -> Self {
        Self { idle: Duration::from_secs(600) }
    }
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE {
            return Err(Error::refused(format!("it is larger than {} KiB", MAX_FILE >> 10)));
        }
        let config: Option<Self> = serde_saphyr::from_slice(bytes).map_err(|cause| Error {
            hint: hidden_cause(bytes),
            ..Error::failed(cause.to_string())
        })?;
        Ok(config.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = Config::parse(b"retention:\n  runs: 3\n  safety: 2d\n").unwrap();
        assert_eq!((clean.retention.runs, clean.retention.safety), (3, 2 * DAY));
        let saved =
            "\u{feff}# mine\r\n\r\nretention:\r\n  runs: 3 # few\r\n  safety: 2d\r\nsnapshot:\r\n";
        assert_eq!(Config::parse(saved.as_bytes()).unwrap(), clean);
        for empty in ["", "\n", "# nothing\n"] {
            assert_eq!(Config::parse(empty.as_bytes()).unwrap(), Config::default());
        }
    }

    #[test]
    fn a_number_in_quotes_and_an_empty_item_are_read_as_meant() {
        let config = Config::parse(b"retention: {runs: \"20\"}\nsnapshot:\n  exclude:\n    -\n    - out\nnode:\n  roots:\n    -\n").unwrap();
        assert_eq!(
            (config.retention.runs, config.snapshot.exclude.len(), config.node.roots.len()),
            (20, 1, 0)
        );
        let message = Config::parse(b"retention: {runs: many}").unwrap_err().message;
        assert!(message.contains("not a whole number") && message.contains("line 1"), "{message}");
    }

    #[test]
    fn a_misspelt_key_is_an_error_with_its_line_and_the_right_ones() {
        let message = Config::parse(b"snapshot:\n  exlude: [a]\n").unwrap_err().message;
        assert!(message.contains("line 2") && message.contains("exclude"), "{message}");
    }
}
