//! An agent as its file describes it. `docs/agent-files.md` explains each key.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sandkeep_policy::EnvName;
use sandkeep_types::{AgentName, Error, Result, hidden_cause};
use serde::Deserialize;
use serde_json::Value;

use crate::tools::Tool;
use crate::{LoginFormat, Traffic, Variables};

/// Each name, with its file as JSON.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/built_in.rs"));
const MAX_FILE: usize = 256 << 10;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    pub name: AgentName,
    /// File names. With none, it is the agent's own name.
    #[serde(default)]
    pub programs: Vec<String>,
    /// On npm.
    #[serde(default)]
    pub packages: Vec<String>,
    pub install: Option<String>,
    /// The arguments that go on with the newest conversation.
    pub resume: Option<String>,
    /// Without this, a turn can be undone but not rewound.
    pub conversations: Option<crate::conversation::Conversations>,
    /// With one of these first it holds no conversation, and gets no arguments added.
    #[serde(default)]
    pub subcommands: Vec<String>,
    #[serde(default)]
    pub dialect: Dialect,
    /// Where its design leaves a way around the hooks.
    pub weakness: Option<String>,
    #[serde(default)]
    pub no_prompts: NoPrompts,
    #[serde(default)]
    pub hook_arguments: Vec<String>,

    /// Its directory in the home. Other paths start there, unless they begin with `~/` or `/`.
    #[serde(deserialize_with = "within_home")]
    pub directory: String,
    pub moved_by: Option<MovedBy>,
    /// What the user wrote or installed. `NAME/*` leaves the directory itself writable.
    #[serde(default)]
    pub shared: Vec<String>,
    /// The file of the user's instructions whose `@PATH` imports come along.
    pub imports: Option<String>,
    /// Files of `NAME=VALUE` lines that it reads. The first that sets a variable holds.
    #[serde(default)]
    pub env_files: Vec<String>,
    /// JSON files of hooks in Copilot CLI's form. A last `*` is each file.
    #[serde(default)]
    pub hook_files: Vec<String>,
    /// What else makes it run programs outside the sandbox.
    #[serde(default)]
    pub obeyed: Vec<String>,
    #[serde(default)]
    pub settings: Vec<SettingsFile>,
    #[serde(default)]
    pub mcp: Vec<McpSource>,
    /// JSON files that it writes itself, and what they must hold unless the user's own are shared.
    #[serde(default)]
    pub state: BTreeMap<String, Value>,

    #[serde(default)]
    pub providers: Vec<Provider>,
    pub login: Option<LoginFormat>,
    #[serde(default)]
    pub env: BTreeMap<EnvName, String>,
    /// The user's variables that it gets, unless they look secret. A last `*` is any ending.
    #[serde(default)]
    pub pass: Vec<String>,

    /// It takes `@` or `file://` off a path, and decodes its escapes.
    #[serde(default)]
    pub trims_paths: bool,
    #[serde(default)]
    pub tools: BTreeMap<String, Tool>,

    /// The file that a user or an administrator has added, with its content.
    #[serde(skip)]
    pub source: Option<(PathBuf, Vec<u8>)>,
}

/// How its hooks are installed and answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Claude,
    Codex,
    Gemini,
    /// A shell command that its `settings` install. It gets payloads like Claude's.
    Command,
    OpenCode,
    Pi,
    #[default]
    None,
}

/// What switches its permission prompts off.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NoPrompts {
    pub arguments: Vec<String>,
    pub env: BTreeMap<EnvName, String>,
    /// With one of these options, or of `arguments`, the user has chosen for themselves.
    pub unless: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MovedBy {
    pub variable: EnvName,
    /// What the agent adds to the variable's value.
    #[serde(default)]
    pub adds: String,
}

/// The sandbox gets a read-only copy, without its tokens.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsFile {
    pub file: Option<String>,
    /// In place of a file, this variable holds the settings as JSON.
    pub variable: Option<EnvName>,
    pub providers: Vec<ProviderSetting>,
    /// The fields that name files or directories, each as a [`ProviderSetting::at`].
    pub paths: Vec<String>,
    /// The fields whose text may name files as `{file:PATH}`.
    pub texts: Vec<String>,
    /// The fields that hold commands, whose scripts come along.
    pub commands: Vec<String>,
    /// Its `hooks` are in Claude's form.
    pub has_hooks: bool,
    pub set: Option<Value>,
    pub with_hooks: Option<Value>,
}

/// Where settings describe providers. Each field is a path of keys, joined by `/`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderSetting {
    /// `*` is each entry.
    pub at: String,
    /// The one among the agent's `providers` that an entry changes. By default it is the entry's own key.
    pub name: Option<String>,
    pub url: Option<String>,
    pub key: Option<String>,
    pub key_variable: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpSource {
    pub file: String,
    /// The keys that lead to the table of servers.
    pub at: Vec<String>,
}

/// It is reached if the user has a key for it, or has given it another address.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    pub name: String,
    /// The first that is set is the one in use.
    #[serde(default)]
    pub keys: Vec<EnvName>,
    pub url: Option<String>,
    #[serde(default)]
    pub url_variables: Vec<EnvName>,
    pub url_option: Option<String>,
    /// What else its key is for.
    #[serde(default)]
    pub hosts: Vec<Traffic>,
    /// The agent tells the kinds of key by these, so a placeholder starts as its key does.
    #[serde(default)]
    pub key_prefixes: Vec<String>,
    /// What to set if it is chosen, unless the user has set that.
    #[serde(default)]
    pub env: BTreeMap<EnvName, String>,
    /// What the agent does without because of `env`.
    pub lacks: Option<String>,
    /// If it is chosen, none of those after it is.
    #[serde(default)]
    pub excludes_later: bool,
}

fn within_home<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = String::deserialize(from)?;
    let path = text.strip_prefix("~/").unwrap_or(&text).trim_end_matches('/');
    match path.split('/').any(|name| ["", ".", ".."].contains(&name)) {
        true => Err(serde::de::Error::custom("give a directory within the home, such as .acme")),
        false => Ok(path.to_owned()),
    }
}

impl Agent {
    pub fn built_in(name: &str) -> Result<Self> {
        let found = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let (_, json) = found.ok_or_else(|| unknown(name, BUILT_IN.iter().map(|it| it.0)))?;
        serde_json::from_str(json).map_err(|cause| Error::failed(format!("{name}: {cause}")))
    }

    pub fn all_built_in() -> Result<Vec<Self>> {
        BUILT_IN.iter().map(|(name, _)| Self::built_in(name)).collect()
    }

    pub fn parse(path: &Path, content: Vec<u8>) -> Result<Self> {
        let fault = |what: String, hint: Option<String>| {
            let usual = "correct it or move it away; docs/agent-files.md explains each key";
            Error::failed(format!("the agent file {}: {what}", path.display()))
                .hint(hint.unwrap_or(usual.into()))
        };
        if content.len() > MAX_FILE {
            return Err(fault(format!("it is larger than {} KiB", MAX_FILE >> 10), None));
        }
        let agent: Self = serde_saphyr::from_slice(&content)
            .map_err(|cause| fault(cause.without_snippet().to_string(), hidden_cause(&content)))?;
        if agent.settings.iter().any(|it| it.file.is_some() == it.variable.is_some()) {
            return Err(fault(
                "each item of `settings` needs a `file` or a `variable`".into(),
                None,
            ));
        }
        if let Some(it) = agent
            .providers
            .iter()
            .find(|it| it.url.is_none() && it.url_variables.is_empty() && it.url_option.is_none())
        {
            return Err(fault(format!("the provider {:?} needs a `url`", it.name), None));
        }
        Ok(Self { source: Some((path.into(), content)), ..agent })
    }

    /// The name that a shell finds it by.
    pub fn program(&self) -> &str {
        self.programs.first().map_or(self.name.as_str(), String::as_str)
    }

    pub fn not_installed(&self) -> Error {
        let cure = self.install.as_ref().map(|command| format!("install it with `{command}`"));
        Error::not_found(format!("`{}` is not installed, or not on PATH", self.program()))
            .hint(cure.unwrap_or("install it, or give its whole path".into()))
    }

    /// The variables of all its providers' keys.
    pub fn keys(&self) -> impl Iterator<Item = &EnvName> {
        self.providers.iter().flat_map(|provider| &provider.keys)
    }

    /// Where the user has moved its directory, if they have.
    fn moved(&self, variables: Variables) -> Option<PathBuf> {
        let MovedBy { variable, adds } = self.moved_by.as_ref()?;
        let path = PathBuf::from(variables(variable.as_str())?);
        path.is_absolute().then(|| path.join(adds))
    }

    /// Where the path `name` of this file leads. One that starts with `../` lies beside the directory,
    /// or in it once that is moved.
    pub fn path(&self, name: &str, variables: Variables, home: &Path) -> PathBuf {
        match (name.strip_prefix("~/"), name.strip_prefix("../"), self.moved(variables)) {
            (Some(rest), ..) => home.join(rest),
            (_, Some(rest), None) => home.join(&self.directory).with_file_name(rest),
            (_, rest, moved) => {
                moved.unwrap_or_else(|| home.join(&self.directory)).join(rest.unwrap_or(name))
            }
        }
    }

    /// All of the user's that it obeys outside the sandbox.
    pub fn obeyed_names(&self) -> impl Iterator<Item = &str> {
        let settings = self.settings.iter().filter_map(|it| it.file.as_ref());
        let mcp = self.mcp.iter().map(|it| &it.file).filter(|name| !name.starts_with('{'));
        let all = self
            .obeyed
            .iter()
            .chain(&self.env_files)
            .chain(&self.shared)
            .chain(settings)
            .chain(mcp);
        all.map(|name| name.trim_end_matches("/*"))
    }
}

pub fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    Error::not_found(format!("{name:?} is no known agent"))
        .hint(format!("the known ones are {}", Vec::from_iter(known).join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_built_in_file_is_also_a_valid_file_of_the_users() {
        for agent in Agent::all_built_in().unwrap() {
            let path = format!("{}/definitions/{}.yaml", env!("CARGO_MANIFEST_DIR"), agent.name);
            let saved = std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
            let parsed = Agent::parse(path.as_ref(), format!("\u{feff}{saved}").into()).unwrap();
            assert_eq!(format!("{:?}", Agent { source: None, ..parsed }), format!("{agent:?}"));
        }
    }

    #[test]
    fn a_broken_file_gets_its_line_and_a_cure() {
        for (text, expected) in [
            ("name: a\ndirectory: .a\ndialekt: pi", "line 3"),
            ("name: a\n\ndirectory: ../a", "within the home"),
            ("name: a\ndirectory: .a\nproviders: [{name: b, keys: [1 2]}]", "line 3"),
            ("name: a\ndirectory: .a\nproviders: [{name: b}]", "needs a `url`"),
            ("name: a b\ndirectory: .a", "not a valid name"),
            ("", "a.yaml"),
        ] {
            let error = Agent::parse("a.yaml".as_ref(), text.into()).unwrap_err();
            assert!(error.message.contains(expected) && error.hint.is_some(), "{error}");
        }
    }
}
