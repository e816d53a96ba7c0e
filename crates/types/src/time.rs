use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::Error;

/// A moment, written in RFC 3339 to the millisecond, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(Duration);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Since 1970.
    pub fn millis(self) -> u64 {
        self.0.as_millis() as u64
    }

    /// Never later than a time can be written.
    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        const YEAR_9000: Duration = Duration::from_secs(221_845_392_000);
        Self(self.0.saturating_add(wait).min(YEAR_9000))
    }

    /// Never before 1970.
    #[must_use]
    pub fn before(self, age: Duration) -> Self {
        Self(self.0.saturating_sub(age))
    }

    /// How long after `earlier` this is; zero if it is not after it.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let exact = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(Duration::new(exact.as_secs(), exact.subsec_millis() * 1_000_000))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + self.0).fmt(f)
    }
}

impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        humantime::parse_rfc3339(text)
            .map(Self::from)
            .map_err(|cause| Error::usage(format!("{text:?} is not a time: {cause}")))
    }
}

crate::serde_as_text!(Timestamp);
