use std::fmt;
use std::str::FromStr;

use crate::{Error, Result, Version};

const MAX_NAME: usize = 63;
const MAX_LABEL: usize = 200;

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                $check(text).map(|()| Self(text.to_owned()))
            }
        }

        crate::serde_as_text!($name);
    };
}

checked_text!(
    /// What the user calls a sandbox. It is safe as a file name.
    SandboxName, check_name
);
checked_text!(
    /// A machine that hosts sandboxes.
    NodeName, check_name
);
checked_text!(
    /// Somebody who works through a gateway.
    UserName, check_name
);
checked_text!(
    /// A coding agent, as its file names it.
    AgentName, check_name
);
checked_text!(
    /// An agent's own id for a conversation, or for a prompt in one. It is safe as an argument.
    ConversationId, check_name
);
checked_text!(
    /// What the user calls a snapshot.
    Label, check_label
);

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn check_name(text: &str) -> Result<()> {
    let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && text.len() <= MAX_NAME && text.chars().all(is_name_char) {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{text:?} is not a valid name: start with a letter or digit, and use at most {MAX_NAME} \
         letters, digits, `-`, `_` and `.`"
    )))
}

fn check_label(text: &str) -> Result<()> {
    let fault = if text.trim().is_empty() {
        "it is empty".to_owned()
    } else if text.len() > MAX_LABEL {
        format!("it is longer than {MAX_LABEL} bytes")
    } else if text.chars().any(char::is_control) {
        "it has a control character".to_owned()
    } else if text.parse::<Version>().is_ok() {
        "it reads as a snapshot number".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::usage(format!("{text:?} cannot be a label: {fault}")))
}

impl SandboxName {
    /// The valid name nearest to `text`. Attempts after the first get their number as a suffix.
    pub fn derive(text: &str, attempt: u32) -> Self {
        let stem: String = text
            .chars()
            .skip_while(|c| !c.is_ascii_alphanumeric())
            .map(|c| if is_name_char(c) { c } else { '-' })
            .take(MAX_NAME - 12)
            .collect();
        let stem = if stem.is_empty() { "sandbox".to_owned() } else { stem };
        Self(if attempt > 1 { format!("{stem}-{attempt}") } else { stem })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_be_a_path_or_a_wildcard() {
        for bad in ["", "..", "a/b", "-a", "a b", "*", ">", &"a".repeat(64)] {
            assert!(bad.parse::<SandboxName>().is_err(), "{bad}");
        }
        assert!("My_app-2.0".parse::<SandboxName>().is_ok());
    }

    #[test]
    fn any_directory_name_gives_a_valid_name() {
        for text in ["", ".config", "my project", "日本", &"x".repeat(300)] {
            for attempt in [1, u32::MAX] {
                check_name(SandboxName::derive(text, attempt).as_str()).unwrap();
            }
        }
        assert_eq!(SandboxName::derive("my project", 2).as_str(), "my-project-2");
    }

    #[test]
    fn a_label_cannot_be_mistaken_for_a_number() {
        assert!("v12".parse::<Label>().is_err());
        assert!("v1.2 release".parse::<Label>().is_ok());
    }
}
