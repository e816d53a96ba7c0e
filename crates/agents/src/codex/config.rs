//! Codex's layers of configuration, and the provider that they choose.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sandkeep_types::{Error, Result, printable};
use serde_json::{Value, json};

use crate::launch::{has_option, option_values};
use crate::settings::{is_secret, is_secret_header, load};
use crate::{KeySource, ProviderAccess, UserChoices};

const SYSTEM: &str = "/etc/codex/config.toml";
/// The variable that stands for a token which is written in the config.
const TOKEN: &str = "CODEX_PROVIDER_TOKEN";
/// With these, Codex gets or signs with a credential by itself.
const OWN_AUTHENTICATION: [&str; 3] = ["auth", "aws", "gateway_oauth"];

/// The user's config, and then the profile that the arguments name.
pub fn files(arguments: &[OsString], directory: &Path) -> Vec<PathBuf> {
    let profile = option_values(arguments, &["-p", "--profile"]).pop();
    let profile = profile.filter(|name| !name.contains('/')).map(|it| format!("{it}.config.toml"));
    ["config.toml".into()].into_iter().chain(profile).map(|name| directory.join(name)).collect()
}

/// Tables are merged. Anything else in `over` replaces what is there, lists too.
pub fn overlay(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (name, value) in over {
                overlay(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

/// What `-c KEY=VALUE` sets. A value that is no TOML is text.
fn of_argument(text: &str) -> Option<Value> {
    let (key, value) = text.split_once('=')?;
    let parsed = toml::from_str::<Value>(&format!("it = {value}"));
    let value = parsed.map_or_else(|_| value.trim().into(), |mut table| table["it"].take());
    Some(key.trim().rsplit('.').fold(value, |inner, name| json!({ name: inner })))
}

pub fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let UserChoices { arguments, variables, read, .. } = *choices;
    let mut config = load(read, SYSTEM.as_ref())?;
    for path in files(arguments, &choices.users_file("")) {
        overlay(&mut config, load(read, &path)?);
    }
    let given = option_values(arguments, &["-c", "--config"]);
    given.into_iter().filter_map(of_argument).for_each(|layer| overlay(&mut config, layer));
    let name = match has_option(arguments, &["--oss"]) {
        true => {
            let local = option_values(arguments, &["--local-provider"]).pop();
            local.or(config["oss_provider"].as_str()).unwrap_or("ollama")
        }
        false => config["model_provider"].as_str().unwrap_or("openai"),
    };
    let mut settings = json!({ "model_provider": name });
    let local = |port: u16| {
        let port = variables("CODEX_OSS_PORT").unwrap_or(port.to_string());
        let url = variables("CODEX_OSS_BASE_URL").unwrap_or(format!("http://localhost:{port}"));
        let access = ProviderAccess::at(&url, "CODEX_OSS_BASE_URL")?;
        Ok(access.passing(&["CODEX_OSS_PORT", "CODEX_OSS_BASE_URL"], variables))
    };
    let access = match name {
        "openai" => {
            let url = config["openai_base_url"].as_str();
            let chosen = url.map(Into::into).or(variables("OPENAI_BASE_URL"));
            chosen.into_iter().for_each(|url| settings["openai_base_url"] = url.into());
            ProviderAccess::of_vendor(choices.agent, url, variables)
        }
        "ollama" => local(11434),
        "lmstudio" => local(1234),
        _ => {
            let table = &mut settings["model_providers"][name];
            *table = config["model_providers"][name].clone();
            custom(choices, table)
                .map_err(|error| error.context(format!("Codex's provider `{}`", printable(name))))
        }
    }?;
    Ok(ProviderAccess { settings: Some(settings), ..access })
}

/// Leaves `table`, an entry of `model_providers`, with variables in place of its secrets.
fn custom(choices: &UserChoices, table: &mut Value) -> Result<ProviderAccess> {
    let variables = choices.variables;
    if let Some(way) = OWN_AUTHENTICATION.iter().find(|way| table.get(way).is_some()) {
        return Err(Error::refused(format!(
            "Sandkeep cannot keep the credentials of `{way}` outside the sandbox"
        ))
        .hint("give it an `env_key` instead"));
    }
    let mut query = table["query_params"].as_object().into_iter().flatten();
    if query.any(|(name, value)| is_secret(name, value) || name == "sig") {
        return Err(Error::refused("the sandbox would see the key in its `query_params`")
            .hint("give it as an `env_key` or a header instead"));
    }
    let url = table["base_url"].as_str().ok_or_else(|| {
        Error::refused("it has no `base_url`")
            .hint("define it under `model_providers` in your config.toml")
    })?;
    let mut access = match table["requires_openai_auth"] == true {
        true => ProviderAccess::of_vendor(choices.agent, Some(url), variables)?,
        false => ProviderAccess::at(url, "base_url")?,
    };
    let mut take = |key| table.as_object_mut().and_then(|fields| fields.remove(key));
    let (token, headers) = (take("experimental_bearer_token"), take("http_headers"));
    if let Some(name) = table["env_key"].as_str() {
        access.add_key(name, variables(name).map(KeySource::Text))?;
        if variables(name).is_none() {
            return Err(Error::not_found(format!("{name} is not set"))
                .hint("export it; its value stays outside the sandbox"));
        }
    } else if let Some(Value::String(token)) = token {
        access.add_key(TOKEN, Some(KeySource::Text(token)))?;
        table["env_key"] = TOKEN.into();
    }
    let named = table["env_http_headers"].as_object().into_iter().flatten();
    for name in named.filter_map(|(_, name)| name.as_str()) {
        access.add_key(name, variables(name).map(KeySource::Text))?;
    }
    let headers = headers.iter().filter_map(Value::as_object).flatten();
    let (secret, plain): (Vec<_>, _) = headers
        .partition(|(name, value)| is_secret_header(name, value.as_str().unwrap_or_default()));
    let mut variable_of = table["env_http_headers"].as_object().cloned().unwrap_or_default();
    for (number, (header, value)) in secret.into_iter().enumerate() {
        let name = format!("CODEX_PROVIDER_HEADER_{number}");
        access.add_key(&name, value.as_str().map(|it| KeySource::Text(it.into())))?;
        variable_of.insert(header.clone(), name.into());
    }
    table["env_http_headers"] = variable_of.into();
    table["http_headers"] =
        plain.into_iter().map(|(name, value)| (name.clone(), value.clone())).collect();
    Ok(access)
}
