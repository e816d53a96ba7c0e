//! Asking one question, of a CLI or of its provider's API, and reading the answer as it comes.

use std::fmt;
use std::str::FromStr;

use sandkeep_types::{Error, Result, printable};
use serde::Serialize;
use serde_json::Value;

use crate::{Agent, Variables, claude, codex, gemini};

/// An agent that can be asked one question, by its CLI or its maker's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Vendor {
    Claude,
    Codex,
    Gemini,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Vendor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|agent| agent.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::usage(format!("`{}` is no known provider; those are {known}", printable(text)))
        })
    }
}

/// What one event of a stream means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Heard {
    Text(String),
    /// One message is over, and another may follow.
    Pause,
    /// The answer is whole.
    End,
    Failure(String),
}

/// One streamed completion, to be sent by POST. It has no `Debug`, since it holds the key.
pub struct Completion {
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
    pub body: Value,
}

/// What a vendor's module makes a [`Completion`] from.
pub(crate) struct Question<'a> {
    pub base_url: Option<&'a str>,
    pub variable: &'a str,
    pub key: &'a str,
    pub model: Option<&'a str>,
    pub prompt: &'a str,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Claude, Self::Codex, Self::Gemini];

    /// Also the name of its program.
    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Gemini => "gemini",
        }
    }

    pub fn not_installed(self) -> Error {
        Agent::built_in(self.name()).map_or_else(|error| error, |agent| agent.not_installed())
    }

    /// The arguments that make the CLI answer its stdin, with an event on each line of its stdout.
    pub fn headless(self, model: Option<&str>) -> Vec<String> {
        let fixed = match self {
            Self::Claude => claude::HEADLESS,
            Self::Codex => codex::HEADLESS,
            Self::Gemini => gemini::HEADLESS,
        };
        let model = model.map(|model| format!("--model={model}"));
        fixed.iter().map(|word| (*word).to_owned()).chain(model).collect()
    }

    pub fn hear_cli(self, line: &[u8]) -> Vec<Heard> {
        let event = serde_json::from_slice(line).unwrap_or_default();
        match self {
            Self::Claude => claude::hear_cli(&event),
            Self::Codex => codex::hear_cli(&event),
            Self::Gemini => gemini::hear_cli(&event),
        }
    }

    pub fn completion(
        self,
        variables: Variables,
        model: Option<&str>,
        prompt: &str,
    ) -> Result<Completion> {
        let agent = Agent::built_in(self.name())?;
        let keys = Vec::from_iter(agent.keys().map(|name| name.as_str()));
        let key = keys.iter().find_map(|name| Some((*name, variables(name)?)));
        let (variable, key) = key.ok_or_else(|| {
            Error::not_found(format!("API mode needs a key for {self}"))
                .hint(format!("export {}", keys.join(" or ")))
        })?;
        let base_url = agent
            .providers
            .iter()
            .flat_map(|it| &it.url_variables)
            .find_map(|it| variables(it.as_str()));
        let base_url = base_url.as_deref().map(|url| url.trim_end_matches('/'));
        let question = Question { base_url, variable, key: key.trim(), model, prompt };
        Ok(match self {
            Self::Claude => claude::completion(&question),
            Self::Codex => codex::completion(&question),
            Self::Gemini => gemini::completion(&question),
        })
    }

    /// `data` is that of one server-sent event, or the body of a refusal.
    pub fn hear_api(self, data: &[u8]) -> Vec<Heard> {
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        match self {
            _ if event["error"].is_object() => vec![failure(&event["error"]["message"])],
            Self::Claude => claude::hear_api(&event),
            Self::Codex => codex::hear_api(&event),
            Self::Gemini => gemini::hear_api(&event),
        }
    }
}

pub(crate) fn text(value: &Value) -> Vec<Heard> {
    value.as_str().map(|text| Heard::Text(text.to_owned())).into_iter().collect()
}

pub(crate) fn failure(message: &Value) -> Heard {
    Heard::Failure(crate::hook::short(message.as_str().unwrap_or("it gave no reason")))
}
