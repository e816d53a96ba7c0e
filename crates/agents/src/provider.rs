//! Which provider the user has chosen for an agent, and with which credentials.
//!
//! Only the user's variables and arguments, and their own or the administrator's settings, are asked.
//! A project's settings can name another host, but nothing here allows it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sandkeep_policy::{Destination, EnvName, Url};
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::settings::looks_secret;
use crate::{Agent, Variables, claude, codex, gemini};

/// What the choice is read from.
pub struct UserChoices<'a> {
    /// Those after the program.
    pub arguments: &'a [OsString],
    pub variables: Variables<'a>,
    /// Whether the user passes this variable into the sandbox themselves.
    pub is_passed: &'a dyn Fn(&str) -> bool,
    /// The content of a file of the host.
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    pub home: &'a Path,
}

/// Where a run of an agent may connect, and with which secrets. It has no `Debug`, since it holds those.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProviderAccess {
    /// The keys are bound to this alone. Absent if the user grants the provider's hosts themselves.
    pub api: Option<Destination>,
    /// It is not the vendor's own address.
    pub is_custom: bool,
    /// With their values. The sandbox gets placeholders.
    pub keys: Vec<(EnvName, String)>,
    /// It takes the vendor's own kind of key or login.
    pub takes_vendors_key: bool,
    /// The variables that tell the CLI of this provider. None is a secret.
    pub env: Vec<(String, String)>,
    /// The same for the CLI's settings.
    pub settings: Option<Value>,
}

impl UserChoices<'_> {
    pub(crate) fn users_file(&self, agent: Agent, name: &str) -> PathBuf {
        agent.host_directory(self.variables, self.home).join(name)
    }

    /// For a mode whose credentials cannot be kept outside. `switch` is the variable that selects it.
    pub(crate) fn unsupported(
        &self,
        mode: &str,
        switch: &str,
        instead: &str,
    ) -> Result<ProviderAccess> {
        if (self.is_passed)(switch) {
            return Ok(ProviderAccess { is_custom: true, ..ProviderAccess::default() });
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
    /// The vendor's API, or one like it at `url`, which was read from `source`.
    pub(crate) fn of_vendor(
        agent: Agent,
        url: Option<&str>,
        source: &str,
        variables: Variables,
    ) -> Result<Self> {
        let vendor = agent.vendor();
        let usual = format!("https://{}", vendor.api_host);
        let mut access = Self::at(url.unwrap_or(&usual), source)?;
        for name in vendor.keys {
            access.add_key(name, variables(name))?;
        }
        Ok(Self { is_custom: url.is_some(), takes_vendors_key: true, ..access })
    }

    pub(crate) fn at(url: &str, source: &str) -> Result<Self> {
        let api = Some(destination(url).map_err(|error| error.context(source))?);
        Ok(Self { api, is_custom: true, ..Self::default() })
    }

    pub(crate) fn add_key(&mut self, name: &str, value: Option<String>) -> Result<()> {
        let name: EnvName = name.parse()?;
        self.keys.retain(|(known, _)| *known != name);
        self.keys.extend(value.map(|value| (name, value)));
        Ok(())
    }

    #[must_use]
    pub(crate) fn passing(mut self, names: &[&str], variables: Variables) -> Self {
        self.env.extend(names.iter().filter_map(|name| Some(((*name).into(), variables(name)?))));
        self
    }

    /// The first of its keys that is of the vendor's own kind.
    pub fn vendors_key(&self, agent: Agent) -> Option<&EnvName> {
        let mut names = self.keys.iter().map(|(name, _)| name).filter(|_| self.takes_vendors_key);
        names.find(|name| agent.vendor().keys.contains(&name.as_str()))
    }

    /// With a key there is no need of a login, and so none of its hosts.
    pub fn login_hosts(&self, agent: Agent, has_login: bool) -> Result<Vec<Destination>> {
        let lacks_key = self.takes_vendors_key && self.vendors_key(agent).is_none();
        let hosts = agent.vendor().login_hosts.iter();
        let hosts = hosts.filter(|_| lacks_key && (has_login || !self.is_custom));
        hosts.map(|host| host.parse().map(Destination::or_https)).collect()
    }
}

impl Agent {
    pub fn provider(self, choices: &UserChoices) -> Result<ProviderAccess> {
        match self {
            Self::Claude => claude::provider(choices),
            Self::Codex => codex::provider(choices),
            Self::Gemini => gemini::provider(choices),
        }
    }
}

/// Whether a variable's value switches something on.
pub(crate) fn is_on(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

fn destination(url: &str) -> Result<Destination> {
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

#[cfg(test)]
mod tests;
