//! Which provider the user has chosen for an agent, and with which credentials.
//!
//! Only the user's variables and arguments, and their own or the administrator's settings, are asked.
//! A project's settings can name another host, but nothing here allows it.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use sandkeep_policy::{Destination, EnvName, Url};
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::looks_secret;
use crate::{Agent, Dialect, Variables, claude, codex, described, gemini};

/// What the choice is read from.
pub struct UserChoices<'a> {
    pub agent: &'a Agent,
    /// Those after the program.
    pub arguments: &'a [OsString],
    pub variables: Variables<'a>,
    pub variable_names: &'a [String],
    /// Whether the user passes this variable into the sandbox themselves.
    pub is_passed: &'a dyn Fn(&str) -> bool,
    /// The content of a file of the host.
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    /// The entries of a directory of the host, by name.
    pub list: &'a dyn Fn(&Path) -> Vec<PathBuf>,
    pub home: &'a Path,
}

/// `HOST[:PORT]` for any traffic, or `METHOD HOST[:PORT]/PATH` for some requests alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    pub to: Destination,
    /// A method and a pattern of paths.
    pub requests: Option<(String, String)>,
}

/// Where a run of an agent may connect, and with which secrets. It has no `Debug`, since it holds those.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProviderAccess {
    /// Empty if the user grants the provider's hosts themselves.
    pub traffic: Vec<Traffic>,
    /// It is not the vendor's own address.
    pub is_custom: bool,
    /// The sandbox gets placeholders.
    pub keys: Vec<Key>,
    /// It takes the vendor's own kind of key or login.
    pub takes_vendors_key: bool,
    /// The variables that tell the CLI of this provider. None is a secret.
    pub env: Vec<(String, String)>,
    /// The same for the CLI's settings.
    pub settings: Option<Value>,
    pub left_out: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub variable: EnvName,
    pub source: KeySource,
    pub to: Vec<Destination>,
}

/// What the proxy puts in the place of a placeholder.
#[derive(Clone, Serialize, Deserialize)]
pub enum KeySource {
    Text(String),
    /// A shell command of the user's that prints it.
    Command(String),
    /// A signature for Amazon Bedrock.
    Aws {
        keys: AwsKeys,
        region: String,
    },
    /// The same, with the keys that the AWS CLI gets for this profile.
    AwsProfile {
        profile: String,
        region: String,
    },
    /// An access token for these Application Default Credentials.
    Google(GoogleCredentials),
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AwsKeys {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum GoogleCredentials {
    AuthorizedUser {
        client_id: String,
        client_secret: String,
        refresh_token: String,
        quota_project_id: Option<String>,
    },
    ServiceAccount {
        client_email: String,
        private_key: String,
    },
}

impl From<Destination> for Traffic {
    fn from(to: Destination) -> Self {
        Self { to, requests: None }
    }
}

impl FromStr for Traffic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, requests) = match text.split_once(' ') {
            None => (text, None),
            Some((method, url)) => {
                let (host, path) = url.split_once('/').unwrap_or((url, "**"));
                (host, Some((method.into(), format!("/{path}"))))
            }
        };
        Ok(Self { to: host.trim().parse::<Destination>()?.or_https(), requests })
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.requests {
            None => self.to.fmt(f),
            Some((method, path)) => write!(f, "{method} {}{path}", self.to),
        }
    }
}

sandkeep_types::serde_as_text!(Traffic);

impl UserChoices<'_> {
    pub(crate) fn users_file(&self, name: &str) -> PathBuf {
        self.agent.path(name, self.variables, self.home)
    }

    /// For a mode whose credentials cannot be kept outside. `switch` is the variable that selects it.
    pub(crate) fn unsupported(
        &self,
        mode: &str,
        switch: &str,
        instead: &str,
    ) -> Result<ProviderAccess> {
        if (self.is_passed)(switch) {
            return Ok(ProviderAccess::granted_by_user());
        }
        Err(Error::refused(format!(
            "{switch} selects {mode}, whose credentials Sandkeep cannot keep outside the sandbox"
        ))
        .hint(format!(
            "{instead}; or give `--env {switch}=1`, and grant its hosts and credentials yourself"
        )))
    }
}

impl ProviderAccess {
    pub(crate) fn granted_by_user() -> Self {
        Self { is_custom: true, ..Self::default() }
    }

    /// The API of the agent's first provider, or one like it at `url` or where its variable says.
    pub(crate) fn of_vendor(
        agent: &Agent,
        url: Option<&str>,
        variables: Variables,
    ) -> Result<Self> {
        let Some(vendor) = agent.providers.first() else { return Ok(Self::default()) };
        let names = Vec::from_iter(vendor.url_variables.iter().map(EnvName::as_str));
        let set = names.iter().find_map(|name| Some((variables(name)?, *name)));
        let custom = url.map(|url| (url.to_owned(), "the base URL")).or(set);
        let usual = (vendor.url.clone().unwrap_or_default(), "the provider's `url`");
        let (url, source) = custom.as_ref().unwrap_or(&usual);
        let mut access = Self::at(url, source)?.passing(&names, variables);
        for name in &vendor.keys {
            access.add_key(name.as_str(), variables(name.as_str()).map(KeySource::Text))?;
        }
        let is_custom = destination(&usual.0).ok().is_none_or(|to| hosts(&access.traffic) != [to]);
        Ok(Self { is_custom, takes_vendors_key: true, ..access })
    }

    pub(crate) fn at(url: &str, source: &str) -> Result<Self> {
        let to = destination(url).map_err(|error| error.context(source))?;
        Ok(Self { traffic: vec![to.into()], is_custom: true, ..Self::default() })
    }

    /// It is for all the traffic so far.
    pub(crate) fn add_key(&mut self, name: &str, source: Option<KeySource>) -> Result<()> {
        let variable: EnvName = name.parse()?;
        self.keys.retain(|known| known.variable != variable);
        let to = hosts(&self.traffic);
        self.keys.extend(source.map(|source| Key { variable, source, to }));
        Ok(())
    }

    #[must_use]
    pub(crate) fn passing(mut self, names: &[&str], variables: Variables) -> Self {
        self.env.extend(names.iter().filter_map(|name| Some(((*name).into(), variables(name)?))));
        self
    }

    pub fn lacks_key(&self, agent: &Agent) -> bool {
        let is_vendors = |key: &Key| agent.keys().any(|name| *name == key.variable);
        self.takes_vendors_key && !self.keys.iter().any(is_vendors)
    }

    /// Narrows the vendor's own address to what a login is for. Returns where its token may go.
    pub fn use_login(&mut self, agent: &Agent) -> Vec<Destination> {
        let mut allowed = agent.login.as_ref().map(|it| it.hosts.clone()).unwrap_or_default();
        if self.is_custom {
            let usual = agent.providers.first().and_then(|it| destination(it.url.as_ref()?).ok());
            allowed.retain(|one| Some(&one.to) != usual.as_ref());
            allowed.append(&mut self.traffic);
        }
        self.traffic = allowed;
        hosts(&self.traffic)
    }
}

/// Each once.
pub fn hosts(traffic: &[Traffic]) -> Vec<Destination> {
    let is_first = |(at, one): &(usize, &Traffic)| traffic[..*at].iter().all(|it| it.to != one.to);
    traffic.iter().enumerate().filter(is_first).map(|(_, one)| one.to.clone()).collect()
}

impl Agent {
    /// The commands in the user's settings that Sandkeep would run outside the sandbox, for keys.
    pub fn key_helpers(
        &self,
        variables: Variables,
        read: &dyn Fn(&Path) -> Option<Vec<u8>>,
        home: &Path,
    ) -> Vec<String> {
        if self.dialect != Dialect::Claude {
            return described::key_helpers(self, variables, read, home);
        }
        let settings = crate::settings::load(read, &self.path("settings.json", variables, home));
        Vec::from_iter(settings.unwrap_or_default()["apiKeyHelper"].as_str().map(Into::into))
    }
}

impl UserChoices<'_> {
    pub fn provider(&self) -> Result<ProviderAccess> {
        match self.agent.dialect {
            Dialect::Claude => claude::provider(self),
            Dialect::Codex => codex::provider(self),
            Dialect::Gemini => gemini::provider(self),
            _ => described::provider(self),
        }
    }
}

/// Whether a variable's value switches something on.
pub(crate) fn is_on(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

pub(crate) fn destination(url: &str) -> Result<Destination> {
    if looks_secret(url) {
        return Err(Error::refused("the sandbox would see the login or key in this URL")
            .hint("take it out, and give the key in its own variable"));
    }
    let Url { host, port, .. } = url.parse()?;
    let host = host.to_string();
    match host.contains(':') && !host.starts_with('[') {
        true => format!("[{host}]:{port}").parse(),
        false => format!("{host}:{port}").parse(),
    }
}

/// A variable's name for a secret that has none, made of `parts`.
pub(crate) fn variable_for(parts: &[&str]) -> Result<EnvName> {
    let name = parts.join("_").replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    name.to_ascii_uppercase().parse()
}

#[cfg(test)]
mod tests;
