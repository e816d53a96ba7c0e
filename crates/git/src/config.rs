//! A config file's entries, read as git reads them and written back.
//!
//! gix-config 0.63 does not agree with git 2.47. Under the header `[core "pager\0"]`, with a NUL
//! byte, it reports a key by its own name, where git sets `core.pager`. It also refused 80 of 1,521
//! random texts that git takes, and would add 33 crates to the build.

use sandkeep_types::{Error, Result};

use crate::{parse, risk};

/// One git config file. Includes are entries like any other, and are not followed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GitConfig {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// In lower case. Empty for a key above the first header.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    /// In lower case.
    pub key: String,
    /// `None` for a key with no `=`, which git reads as true.
    pub value: Option<Vec<u8>>,
}

impl Entry {
    /// The name that `git config --list` prints.
    pub fn name(&self) -> Vec<u8> {
        match (&*self.section, &self.subsection) {
            ("", None) => self.key.clone().into_bytes(),
            (section, None) => format!("{section}.{}", self.key).into_bytes(),
            (section, Some(sub)) => [section.as_bytes(), sub, self.key.as_bytes()].join(&b'.'),
        }
    }

    pub(crate) fn write_line(&self, text: &mut Vec<u8>) {
        text.push(b'\t');
        text.extend(self.key.as_bytes());
        if let Some(value) = &self.value {
            text.extend(b" = ");
            quote(text, value);
        }
        text.push(b'\n');
    }

    /// Whether this is known not to make git run a program, or read or write outside the repository.
    ///
    /// The caller judges the [remotes](Self::remotes), the path in `core.worktree`, and the
    /// `config.worktree` files that `extensions.worktreeConfig` makes git read.
    pub fn is_harmless(&self) -> bool {
        risk::is_harmless(self)
    }

    /// What in this entry git can take for the URL of a repository. The name of a remote is one
    /// too, since git fetches a remote that has no URL from its name.
    pub fn remotes(&self) -> impl Iterator<Item = &[u8]> {
        let name = self.subsection.as_deref().filter(|_| self.section == "remote");
        let names_one = matches!(
            (&*self.section, &*self.key),
            ("remote", "url" | "pushurl" | "pushdefault")
                | ("submodule", "url")
                | ("branch", "remote" | "pushremote")
                | ("extensions", "partialclone")
        );
        name.into_iter().chain(self.value.as_deref().filter(|_| names_one))
    }
}

impl GitConfig {
    /// Reads `text` as git does. It is stricter in two ways: a section's name may hold no NUL
    /// byte, and the names of all entries may not add up to more than 16 MiB.
    pub fn parse(text: &[u8]) -> Result<Self> {
        parse::entries(text)
            .map(|all| Self { entries: all.into_iter().map(|(entry, _)| entry).collect() })
    }

    /// Fails for entries that no config file can hold, or that would be read back as others.
    pub fn from_entries(entries: impl IntoIterator<Item = Entry>) -> Result<Self> {
        let config = Self { entries: entries.into_iter().collect() };
        if Self::parse(&config.to_bytes()).is_ok_and(|read_back| read_back == config) {
            return Ok(config);
        }
        Err(Error::usage(
            "these entries cannot be written as a git config: sections and keys take lower-case \
             letters, digits and `-`, a subsection no newline, and nothing a NUL byte",
        ))
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The last value of a key that has no subsection. A key with no `=` gives `true`.
    pub fn get(&self, section: &str, key: &str) -> Option<&[u8]> {
        let entry = self.entries.iter().rfind(|entry| {
            entry.subsection.is_none()
                && entry.section.eq_ignore_ascii_case(section)
                && entry.key.eq_ignore_ascii_case(key)
        })?;
        Some(entry.value.as_deref().unwrap_or(b"true"))
    }

    /// A config file that holds the same entries in the same order.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut text = Vec::new();
        let mut current = ("", None);
        for entry in &self.entries {
            let header = (entry.section.as_str(), entry.subsection.as_deref());
            if header != current {
                current = header;
                text.push(b'[');
                text.extend(entry.section.as_bytes());
                if let Some(subsection) = &entry.subsection {
                    text.push(b' ');
                    quote(&mut text, subsection);
                }
                text.extend(b"]\n");
            }
            entry.write_line(&mut text);
        }
        text
    }
}

fn quote(text: &mut Vec<u8>, raw: &[u8]) {
    text.push(b'"');
    for &byte in raw {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', byte]),
            b'\n' => text.extend(b"\\n"),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
}
