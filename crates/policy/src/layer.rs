//! A layer as events and manifests hold it.

use std::fmt;
use std::str::FromStr;

use sandkeep_types::{Digest, Error, Result};
use serde::{Deserialize, Serialize};

const MAX_NAME: usize = 128;

/// One named policy document. It is enough, alone, to get the same rules back in any release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub name: LayerName,
    pub origin: LayerOrigin,
    pub format: Format,
    /// The exact text of its file.
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerOrigin {
    Builtin,
    Custom,
}

/// How to read a layer's content. A release that changes what a text means adds a variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// Ours, which includes NemoClaw's.
    Preset,
    /// A whole OpenShell policy.
    Openshell,
    /// srt's settings.
    Srt,
}

impl Layer {
    pub fn digest(&self) -> Digest {
        let origin = match self.origin {
            LayerOrigin::Builtin => "builtin",
            LayerOrigin::Custom => "custom",
        };
        let format = match self.format {
            Format::Preset => "preset",
            Format::Openshell => "openshell",
            Format::Srt => "srt",
        };
        Digest::of([self.name.as_str(), origin, format, &self.content].join("\n").as_bytes())
    }
}

/// The digest of a set of layers: the same for equal layers in any order.
pub fn digest(layers: &[Layer]) -> Digest {
    let mut digests: Vec<[u8; 32]> = layers.iter().map(|layer| layer.digest().0).collect();
    digests.sort_unstable();
    digests.dedup();
    Digest::of(digests.as_flattened())
}

/// What a layer is called. It is safe as a file name and as a shell word.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LayerName(String);

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

impl LayerName {
    /// That of the layer which every sandbox has.
    pub fn base() -> Self {
        Self("base".to_owned())
    }

    /// The valid name nearest to `text`.
    pub fn derive(text: &str) -> Self {
        let name: String = text
            .chars()
            .skip_while(|c| !c.is_ascii_alphanumeric())
            .map(|c| if is_name_char(c) { c } else { '-' })
            .take(MAX_NAME)
            .collect();
        Self(if name.is_empty() { "policy".to_owned() } else { name })
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for LayerName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = Self::derive(text);
        if name.0 == text {
            return Ok(name);
        }
        Err(Error::usage(format!("{text:?} is not a valid name for a preset")).hint(format!(
            "start with a letter or digit, and use at most {MAX_NAME} letters, digits, `-`, `_` \
             and `.`, as in `{name}`"
        )))
    }
}

impl fmt::Display for LayerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::serde_as_text!(LayerName);
