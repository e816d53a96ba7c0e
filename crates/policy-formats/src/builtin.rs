//! The presets that come with Sandkeep.

use sandkeep_policy::{Format, Layer, LayerName, LayerOrigin};
use sandkeep_types::{Error, Result, did_you_mean};

macro_rules! presets {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../presets/", $name, ".yaml")))),*]
    };
}

const PRESETS: &[(&str, &str)] = presets![
    "anthropic",
    "cargo",
    "debian",
    "gemini",
    "github",
    "github-write",
    "gitlab",
    "gitlab-write",
    "go",
    "huggingface",
    "maven",
    "npm",
    "openai",
    "pypi",
    "rubygems"
];

/// What people call a preset that has another name.
const GUESSES: &[(&[&str], &str)] = &[
    (&["claude"], "anthropic"),
    (&["rust", "crates", "crates.io", "rustup"], "cargo"),
    (&["apt", "ubuntu"], "debian"),
    (&["google"], "gemini"),
    (&["golang"], "go"),
    (&["hf"], "huggingface"),
    (&["java", "gradle"], "maven"),
    (&["node", "yarn", "pnpm", "bun"], "npm"),
    (&["codex"], "openai"),
    (&["python", "pip", "uv"], "pypi"),
    (&["ruby", "gem", "bundler"], "rubygems"),
];

fn layer(name: LayerName, content: &str) -> Layer {
    Layer {
        name,
        origin: LayerOrigin::Builtin,
        format: Format::Preset,
        content: content.to_owned(),
    }
}

/// The layer that every sandbox has.
pub fn base() -> Layer {
    layer(LayerName::base(), include_str!("../../policy/presets/base.yaml"))
}

/// The presets that can be added, by name. The base is not among them.
pub fn builtins() -> Vec<Layer> {
    PRESETS.iter().map(|(name, content)| layer(LayerName::derive(name), content)).collect()
}

/// The built-in preset called `name`, which may be the base.
pub fn builtin(name: &str) -> Result<Layer> {
    let word = name.to_ascii_lowercase();
    if word == LayerName::base().as_str() {
        return Ok(base());
    }
    if let Some((name, content)) = PRESETS.iter().find(|(name, _)| *name == word) {
        return Ok(layer(LayerName::derive(name), content));
    }
    let names = || PRESETS.iter().map(|(name, _)| *name);
    let guess = GUESSES.iter().find(|(words, _)| words.contains(&&*word)).map(|(_, name)| *name);
    let guess = did_you_mean(guess.unwrap_or(name), names());
    Err(Error::not_found(format!("there is no built-in preset {name:?}{guess}")).hint(format!(
        "the built-in ones are {}; add a file with `sandkeep policy add --from-file FILE`",
        names().collect::<Vec<_>>().join(", ")
    )))
}

pub(crate) fn is_taken(name: &LayerName) -> bool {
    builtin(name.as_str()).is_ok()
}
