use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident, $bytes:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $bytes]);

        impl $name {
            pub fn random() -> Result<Self> {
                let mut bytes = [0; $bytes];
                getrandom::fill(&mut bytes)
                    .map_err(|cause| Error::failed(format!("cannot get random bytes: {cause}")))?;
                Ok(Self(bytes))
            }

            /// Whether `prefix`, in either letter case, starts this id.
            pub fn starts_with(&self, prefix: &str) -> bool {
                !prefix.is_empty() && self.to_string().starts_with(&prefix.to_ascii_lowercase())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let mut bytes = [0; $bytes];
                hex::decode_to_slice(text, &mut bytes).map_err(|_| {
                    Error::usage(format!("{text:?} is not an id of {} hex digits", $bytes * 2))
                })?;
                Ok(Self(bytes))
            }
        }

        crate::serde_as_text!($name);
    };
}

random_id!(
    /// A sandbox for all of its life, whatever takes its name later.
    SandboxId, 12
);
random_id!(
    /// One snapshot, in any sandbox.
    SnapshotId, 12
);
random_id!(
    /// One run of a command.
    RunId, 8
);
random_id!(
    /// One pass through the restore path.
    RestoreId, 8
);

random_id!(
    /// One command of a user's, through all the services.
    TraceId, 16
);
random_id!(
    /// A command that a node runs for a client elsewhere.
    StreamId, 12
);
random_id!(
    /// Some objects in the cluster's object store.
    ParcelId, 12
);
random_id!(
    /// One tool call that waits for a person.
    ApprovalId, 6
);

/// A snapshot's number within its sandbox, written `vN`. It starts at 1 and never shifts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(pub u64);

impl Version {
    /// Later than every snapshot: the present.
    pub const NOW: Self = Self(u64::MAX);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("v{}", self.0))
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.strip_prefix(['v', 'V'])
            .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))
            .and_then(|digits| digits.parse().ok())
            .map(Self)
            .ok_or_else(|| Error::usage(format!("{text:?} is not a snapshot number such as v3")))
    }
}
