use std::fmt;

use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};

/// Keeps a NATS protocol line, which also holds a reply subject, well below its 4 KiB limit.
const MAX_LENGTH: usize = 512;

/// The exact address of a request or an event: tokens of `[A-Za-z0-9_-]`, joined by dots.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subject(String);

/// A set of subjects: `*` stands for one token, and a final `>` for one or more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Filter(String);

impl Subject {
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = text.into();
        if text.len() <= MAX_LENGTH && text.split('.').all(is_token) {
            return Ok(Self(text));
        }
        Err(Error::usage(format!(
            "{text:?} is not a subject: join words of letters, digits, `_` and `-` with dots, in \
             at most {MAX_LENGTH} bytes"
        )))
    }
}

impl Filter {
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = text.into();
        let fixed = text.strip_suffix(".>").unwrap_or(&text);
        let valid = text == ">" || fixed.split('.').all(|token| token == "*" || is_token(token));
        if valid && text.len() <= MAX_LENGTH {
            return Ok(Self(text));
        }
        Err(Error::usage(format!(
            "{text:?} is not a filter: write a subject of at most {MAX_LENGTH} bytes, with `*` for \
             any one word and a final `>` for all the rest"
        )))
    }

    pub fn matches(&self, subject: &Subject) -> bool {
        let mut tokens = subject.0.split('.');
        for wanted in self.0.split('.') {
            match tokens.next() {
                Some(_) if wanted == ">" => return true,
                Some(token) if wanted == "*" || wanted == token => {}
                _ => return false,
            }
        }
        tokens.next().is_none()
    }

    /// The text that every matching subject starts with.
    pub fn prefix(&self) -> &str {
        self.0.split(['*', '>']).next().unwrap_or_default()
    }
}

impl From<Subject> for Filter {
    fn from(subject: Subject) -> Self {
        Self(subject.0)
    }
}

/// A queue group is named like a subject.
pub fn check_group(group: &str) -> Result<()> {
    Subject::new(group).map(drop).map_err(|error| error.context("cannot name a queue group"))
}

fn is_token(token: &str) -> bool {
    !token.is_empty() && token.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}

macro_rules! text_traits {
    ($type:ty) => {
        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl TryFrom<String> for $type {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                Self::new(text)
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.0
            }
        }
    };
}

text_traits!(Subject);
text_traits!(Filter);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_cannot_hold_a_wildcard_or_break_a_protocol_line() {
        for bad in ["", "a.", ".a", "a..b", "a.*", "a.>", "a b", "a\r\n", "$JS", &"a".repeat(513)] {
            assert!(Subject::new(bad).is_err(), "{bad:?}");
        }
        assert!(Subject::new("a.B_9.c-d").is_ok());
    }

    #[test]
    fn a_wildcard_is_a_whole_token_and_the_open_one_comes_last() {
        for bad in ["", "a*", "a.>.b", "a>", ">.>", ".>", "a.**"] {
            assert!(Filter::new(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_filter_matches_token_by_token() {
        for (filter, subject, expected) in [
            ("a.b", "a.b", true),
            ("a.b", "a.bc", false),
            ("a.b", "a.b.c", false),
            ("a.*", "a.b", true),
            ("a.*", "a.b.c", false),
            ("*.*.c", "a.b.c", true),
            ("a.>", "a", false),
            ("a.>", "a.b.c", true),
            (">", "a", true),
        ] {
            let matches = Filter::new(filter).unwrap().matches(&Subject::new(subject).unwrap());
            assert_eq!(matches, expected, "{filter} on {subject}");
        }
    }
}
