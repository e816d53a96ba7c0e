//! Who answers a prompt, and how: from the flags, the prompt file and the config.

use std::fmt;
use std::str::FromStr;

use sandkeep_types::{Error, Result, printable};
use serde::{Deserialize, Serialize};

use crate::Vendor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", try_from = "String")]
pub enum AgentMode {
    Cli,
    Api,
}

/// `[MODE:]PROVIDER[/MODEL]`, or several joined by commas.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Spelling")]
pub struct Selector(Vec<Choice>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a selector such as claude/opus, or a list of them")]
enum Spelling {
    One(String),
    List(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Choice {
    mode: Option<AgentMode>,
    provider: Vendor,
    model: Option<String>,
}

/// What one source asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wishes {
    pub sandbox: Option<bool>,
    pub mode: Option<AgentMode>,
    pub model: Option<Selector>,
    pub fallback: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WishSource {
    Flags,
    /// By its path, as the user is to read it.
    File(String),
}

/// API mode has no sandboxed form, and CLI mode has none that leaves the sandbox open to doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    SandboxedCli,
    BareCli,
    Api,
}

/// Only [`resolve`] makes one, so none exists without the sandbox setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    provider: Vendor,
    model: Option<String>,
    way: Way,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Resolution {
    pub sandbox: bool,
    /// In the order to try them. There is at least one.
    pub candidates: Vec<Candidate>,
}

/// Of each setting the first source that has it holds, but any of them turns the sandbox on.
pub fn resolve(sources: &[(WishSource, Wishes)]) -> Result<Resolution> {
    fn first<'a, T>(
        sources: &'a [(WishSource, Wishes)],
        field: impl Fn(&'a Wishes) -> Option<T>,
    ) -> Option<(&'a WishSource, T)> {
        sources.iter().find_map(|(source, wishes)| Some((source, field(wishes)?)))
    }
    let sandbox = first(sources, |wishes| wishes.sandbox.filter(|is_on| *is_on));
    let mode = first(sources, |wishes| wishes.mode);
    let model = first(sources, |wishes| wishes.model.as_ref().filter(|all| !all.0.is_empty()));
    let fallback = first(sources, |wishes| wishes.fallback.as_ref());
    let named = [("model", model), ("fallback", fallback)].into_iter().flat_map(|(key, found)| {
        found.into_iter().flat_map(move |(source, all)| all.0.iter().map(move |x| (key, source, x)))
    });

    if let Some((asker, _)) = sandbox {
        let by_mode = mode.filter(|(_, mode)| *mode == AgentMode::Api);
        let by_selector = named.clone().find(|(.., choice)| choice.mode == Some(AgentMode::Api));
        let api = (by_mode.map(|(source, mode)| source.spell("mode", mode)))
            .or(by_selector.map(|(key, source, choice)| source.spell(key, choice)));
        if let Some(api) = api {
            let sandbox = match asker {
                WishSource::Flags => "`--sandbox`".to_owned(),
                file => file.spell("sandbox", true),
            };
            return Err(Error::usage(format!(
                "{sandbox} asks for a sandbox, which needs CLI mode, but {api} asks for API mode"
            ))
            .hint("drop one of the two; API mode runs no tools, so there is nothing to confine"));
        }
    }
    let usual = Choice { mode: None, provider: Vendor::Claude, model: None };
    let choices = model.is_none().then_some(&usual).into_iter().chain(named.map(|(.., one)| one));
    let candidates = choices.map(|choice| {
        let way = match (sandbox, choice.mode.or(mode.map(|(_, mode)| mode))) {
            (Some(_), _) => Way::SandboxedCli,
            (None, Some(AgentMode::Api)) => Way::Api,
            (None, Some(AgentMode::Cli) | None) => Way::BareCli,
        };
        Candidate { provider: choice.provider, model: choice.model.clone(), way }
    });
    Ok(Resolution { sandbox: sandbox.is_some(), candidates: candidates.collect() })
}

impl WishSource {
    fn spell(&self, key: &str, value: impl fmt::Display) -> String {
        match self {
            Self::Flags => format!("`--{key} {value}`"),
            Self::File(path) => format!("`{key}: {value}` in {path}"),
        }
    }
}

impl Candidate {
    pub fn provider(&self) -> Vendor {
        self.provider
    }

    /// `None` is the provider's default.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    pub fn way(&self) -> Way {
        self.way
    }

    fn mode(&self) -> AgentMode {
        if self.way == Way::Api { AgentMode::Api } else { AgentMode::Cli }
    }
}

impl Serialize for Candidate {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({ "provider": self.provider, "model": self.model, "mode": self.mode() })
            .serialize(to)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Choice { mode: Some(self.mode()), provider: self.provider, model: self.model.clone() }
            .fmt(f)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.mode.iter().try_for_each(|mode| write!(f, "{mode}:"))?;
        write!(f, "{}", self.provider)?;
        self.model.iter().try_for_each(|model| write!(f, "/{model}"))
    }
}

impl fmt::Display for AgentMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Api { "api" } else { "cli" })
    }
}

impl FromStr for AgentMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "cli" => Ok(Self::Cli),
            "api" => Ok(Self::Api),
            _ => Err(Error::usage(format!("`{}` is no mode; those are cli, api", printable(text)))),
        }
    }
}

impl TryFrom<String> for AgentMode {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Choice {
    type Err = Error;

    /// A model's name may have `:` and `/` of its own.
    fn from_str(text: &str) -> Result<Self> {
        let (head, model) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b.trim())));
        let (mode, provider) = head.split_once(':').map_or((None, head), |(a, b)| (Some(a), b));
        let is_odd = |c: char| c.is_whitespace() || c.is_control() || "?#".contains(c);
        if model.is_some_and(|model| model.is_empty() || model.contains(is_odd)) {
            let text = printable(text);
            return Err(Error::usage(format!("`{text}` has no model's name after its `/`")));
        }
        Ok(Self {
            mode: mode.map(str::parse).transpose()?,
            provider: provider.trim().parse()?,
            model: model.map(String::from),
        })
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}

impl Selector {
    /// One after the other. `None` if there are none.
    pub fn join(selectors: Vec<Self>) -> Option<Self> {
        (!selectors.is_empty()).then(|| Self(selectors.into_iter().flat_map(|x| x.0).collect()))
    }
}

impl TryFrom<Spelling> for Selector {
    type Error = Error;

    fn try_from(spelling: Spelling) -> Result<Self> {
        match spelling {
            Spelling::One(text) => text.parse(),
            Spelling::List(texts) if texts.is_empty() => Ok(Self(Vec::new())),
            Spelling::List(texts) => texts.join(",").parse(),
        }
    }
}

#[cfg(test)]
mod tests;
