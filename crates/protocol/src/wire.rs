//! The encoding, and what all requests have in common.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use sandkeep_execution::ProcessId;
use sandkeep_types::{Error, NodeName, RelPath, Result, TraceId, UserName};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::messages;

/// The most bytes of paths in one list, so that a message with several lists still fits the bus.
const MAX_PATH_LIST: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Policy,
    Guard,
    Snapshot,
    Runtime,
    /// Not a service, but each run's own process.
    Supervisor,
}

/// A request. Its answer is a `Result<Self::Reply, Error>`, written `{"Ok": …}` or `{"Err": …}`.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const SERVICE: Service;
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doing {
    Capturing,
    Checking,
    Writing,
    #[serde(other)]
    Working,
}

messages! {
    /// How far a long request has come.
    Progress { doing: Doing, items: u64, bytes: u64 }

    /// What the embedded daemon says to each client.
    Greeting {
        version: String,
        /// When its binary was written, which orders builds of one version.
        built: SystemTime,
        process: ProcessId,
        node: NodeName,
    }
}

impl Service {
    pub fn is_per_node(self) -> bool {
        !matches!(self, Self::Policy | Self::Guard)
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Policy => "policy",
            Self::Guard => "guard",
            Self::Snapshot => "snapshot",
            Self::Runtime => "runtime",
            Self::Supervisor => "supervisor",
        })
    }
}

/// What a request or an event is put down to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cause {
    pub trace: Option<TraceId>,
    /// A gateway's user. Their new sandboxes are theirs, and the names that they give mean their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<UserName>,
}

/// Any request has its cause beside its own fields.
#[derive(Serialize)]
pub struct Traced<'a, C> {
    #[serde(flatten)]
    pub request: C,
    #[serde(flatten)]
    pub cause: &'a Cause,
}

/// MessagePack with named fields.
pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(value)
        .map_err(|cause| Error::failed(format!("cannot encode a message: {cause}")))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| Error::usage(format!("cannot decode a message: {cause}")))
}

/// The first of `paths`, as many as one list in a message may hold.
pub fn capped(paths: impl IntoIterator<Item = RelPath>) -> Vec<RelPath> {
    let mut size = 0;
    let fits = |path: &RelPath| {
        size += path.as_bytes().len() + 4;
        size <= MAX_PATH_LIST
    };
    paths.into_iter().take_while(fits).collect()
}

/// All of `paths` if one list may hold them, and else the fewest levels up that it may.
pub fn covering(paths: impl IntoIterator<Item = RelPath>) -> Vec<RelPath> {
    let mut paths = BTreeSet::from_iter(paths);
    loop {
        let list = capped(paths.iter().cloned());
        if list.len() == paths.len() {
            return list;
        }
        let deepest = paths.iter().map(|path| path.names().count()).max();
        let raise = |path: RelPath| match Some(path.names().count()) == deepest {
            true => path.parent().unwrap_or_default(),
            false => path,
        };
        paths = paths.into_iter().map(raise).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_paths_are_named_by_their_directories() {
        let path = |text: String| RelPath::new(text).unwrap();
        let hooks = |count| (0..count).map(|n| path(format!("a/hooks/{n}")));
        let all = |count| covering(hooks(count).chain([path("b".into())]));
        assert_eq!(all(100).len(), 101);
        assert_eq!(all(100_000), ["a/hooks", "b"].map(|text| path(text.into())));
    }
}
