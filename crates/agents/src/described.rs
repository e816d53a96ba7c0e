//! The providers and the set-up of an agent whose file describes its settings in full.

use std::path::Path;

use sandkeep_policy::{Destination, EnvName};
use sandkeep_types::{Result, printable};
use serde_json::{Value, json};

use crate::definition::{Provider, ProviderSetting, SettingsFile};
use crate::launch::option_values;
use crate::provider::{destination, hosts, variable_for};
use crate::settings::{
    as_json, at, dropped, expand, is_secret_header, load, merge, parse, put, without_tokens,
};
use crate::user_hooks::UserHooks;
use crate::{
    Agent, AgentSetup, Key, KeySource, ProviderAccess, Situation, Traffic, UserChoices, Variables,
};

impl SettingsFile {
    fn label(&self) -> &str {
        self.file.as_deref().or(self.variable.as_ref().map(EnvName::as_str)).unwrap_or_default()
    }

    fn load(
        &self,
        agent: &Agent,
        variables: Variables,
        read: &dyn Fn(&Path) -> Option<Vec<u8>>,
        home: &Path,
    ) -> Result<Value> {
        match &self.file {
            Some(name) => load(read, &agent.path(name, variables, home)),
            None => {
                parse(variables(self.label()).unwrap_or_default().as_bytes(), self.label().as_ref())
            }
        }
    }
}

/// The paths in `settings` that `pattern` matches.
fn matches(settings: &Value, pattern: &str) -> Vec<Vec<String>> {
    pattern.split('/').filter(|key| !key.is_empty()).fold(vec![Vec::new()], |paths, key| {
        let next = |path: Vec<String>| {
            let keys = match (key, at(settings, &path.join("/"))) {
                ("*", Value::Object(fields)) => {
                    fields.keys().map(|key| key.replace('/', "~1")).collect()
                }
                ("*", Value::Array(items)) => (0..items.len()).map(|at| at.to_string()).collect(),
                (_, found) => Vec::from_iter(found.get(key).map(|_| key.to_owned())),
            };
            keys.into_iter().map(move |key| [&path[..], &[key]].concat())
        };
        paths.into_iter().flat_map(next).collect()
    })
}

/// One provider that the user has set up.
struct Chosen<'a> {
    name: String,
    known: Option<&'a Provider>,
    url: Option<String>,
    /// The address is from the agent's own option or variable, which its settings do not override.
    is_fixed: bool,
    keys: Vec<(EnvName, String)>,
}

struct Chooser<'a> {
    choices: &'a UserChoices<'a>,
    chosen: Vec<Chosen<'a>>,
    access: ProviderAccess,
}

pub fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let UserChoices { agent, variables, read, home, arguments, .. } = *choices;
    let mut chooser = Chooser { choices, chosen: Vec::new(), access: ProviderAccess::default() };
    for known in &agent.providers {
        let value = |name: &EnvName| Some((name.clone(), variables(name.as_str())?));
        let urls = Vec::from_iter(known.url_variables.iter().filter_map(value));
        let typed = known.url_option.as_ref().and_then(|it| option_values(arguments, &[it]).pop());
        let url = typed.map(Into::into).or(urls.first().map(|(_, url)| url.clone()));
        let is_own = |(name, _): &(EnvName, _)| {
            name.as_str().starts_with(&agent.name.as_str().to_uppercase())
        };
        let is_fixed = typed.is_some() || urls.first().is_some_and(is_own);
        let is_last = known.excludes_later && url.is_some();
        // Only the address in use has been checked for a key.
        let passed = urls.into_iter().filter(|(_, it)| Some(it) == url.as_ref());
        chooser.access.env.extend(passed.map(|(name, url)| (name.to_string(), url)));
        let keys = known.keys.iter().filter_map(value).collect();
        chooser.chosen.push(Chosen {
            name: known.name.clone(),
            known: Some(known),
            url,
            is_fixed,
            keys,
        });
        if is_last {
            break;
        }
    }
    let mut copies = json!({});
    for file in agent.settings.iter().filter(|file| !file.providers.is_empty()) {
        let settings = file.load(agent, variables, read, home)?;
        copies[file.label()] = chooser.read_settings(file, &settings)?;
    }
    let Chooser { chosen, mut access, .. } = chooser;
    for Chosen { name, known, url, keys, .. } in chosen {
        let usual = known.and_then(|it| it.url.as_ref()).filter(|_| !keys.is_empty());
        let Some(address) = url.as_ref().or(usual) else { continue };
        let to: Destination =
            destination(address).map_err(|it| it.context(format!("the provider {name:?}")))?;
        let more = known.iter().flat_map(|it| &it.hosts).filter(|_| url.is_none()).cloned();
        let traffic = Vec::from_iter([Traffic::from(to)].into_iter().chain(more));
        for (mut variable, mut value) in keys {
            let mut prefixes = known
                .iter()
                .flat_map(|it| &it.key_prefixes)
                .filter(|_| agent.keys().any(|it| *it == variable));
            if let Some(prefix) = prefixes.find(|prefix| value.starts_with(*prefix)) {
                let rest = variable_for(&[variable.as_str(), "rest"])?;
                access.env.push((variable.to_string(), format!("{prefix}{}", rest.placeholder())));
                (variable, value) = (rest, value.split_off(prefix.len()));
            }
            access.keys.push(Key { variable, source: KeySource::Text(value), to: hosts(&traffic) });
        }
        let is_unset = |name: &EnvName| variables(name.as_str()).is_none();
        if let Some(known) = known.filter(|it| it.env.keys().all(is_unset)) {
            access
                .env
                .extend(known.env.iter().map(|(name, value)| (name.to_string(), value.clone())));
            access.left_out.extend(known.lacks.clone());
        }
        access.traffic.extend(traffic);
        access.is_custom |= url.is_some();
    }
    Ok(ProviderAccess {
        takes_vendors_key: access.traffic.is_empty(),
        settings: Some(copies),
        ..access
    })
}

impl Chooser<'_> {
    /// Returns the parts of `settings` that describe providers, with placeholders for their secrets.
    fn read_settings(&mut self, file: &SettingsFile, settings: &Value) -> Result<Value> {
        let mut parts = json!({});
        for place in &file.providers {
            for path in matches(settings, &place.at) {
                let mut entry = at(settings, &path.join("/")).clone();
                let name = place
                    .name
                    .clone()
                    .or(path.last().map(|key| key.replace("~1", "/")))
                    .unwrap_or_default();
                // An item of a list has no name.
                let name = if name.parse::<usize>().is_ok() { path.join("-") } else { name };
                if entry["type"] == "oauth"
                    || !self.read_entry(place, &name, &mut entry, settings)?
                {
                    self.access
                        .left_out
                        .push(format!("your login or key for {:.40}", printable(&name)));
                    entry = Value::Null;
                }
                let Some(top) = path.first() else {
                    let fields = [&place.url, &place.key].into_iter().flatten();
                    for field in fields.filter(|it| !at(&entry, it).is_null()) {
                        put(&mut parts, field, at(&entry, field).clone());
                    }
                    continue;
                };
                if at(&parts, top).is_null() {
                    put(&mut parts, top, without_tokens(at(settings, top).clone()));
                }
                // Only at the top is a null taken out later.
                put(
                    &mut parts,
                    &path.join("/"),
                    if entry.is_null() && path.len() > 1 { json!({}) } else { entry },
                );
            }
        }
        Ok(parts)
    }

    /// Takes the secrets out of `entry`. Returns whether the sandbox can use it.
    fn read_entry(
        &mut self,
        place: &ProviderSetting,
        name: &str,
        entry: &mut Value,
        settings: &Value,
    ) -> Result<bool> {
        let UserChoices { agent, variables, .. } = *self.choices;
        let whole = std::mem::replace(entry, without_tokens(entry.clone()));
        let field =
            |path: &Option<String>| at(&whole, path.as_ref()?).as_str().filter(|it| !it.is_empty());
        let url = field(&place.url).map(|url| expand(url, variables, true));
        if url.is_none() && field(&place.key).or(field(&place.key_variable)).is_none() {
            return Ok(true);
        }
        if self.chosen.iter().all(|it| it.name != name) {
            self.chosen.push(Chosen {
                name: name.into(),
                known: None,
                url: None,
                is_fixed: false,
                keys: Vec::new(),
            });
        }
        let Some(chosen) = self.chosen.iter_mut().find(|it| it.name == name) else {
            return Ok(false);
        };
        if let Some((path, url)) = place.url.as_ref().zip(url) {
            put(entry, path, url.as_str().into());
            chosen.url = if chosen.is_fixed { chosen.url.take() } else { Some(url) };
        }
        if let Some(variable) = field(&place.key_variable) {
            let value = variables(variable).or(settings["env"][variable].as_str().map(Into::into));
            chosen.keys.extend(variable.parse().ok().zip(value));
            place.key_variable.iter().for_each(|path| put(entry, path, variable.into()));
        }
        // Headers stand beside the address.
        let beside =
            place.url.as_ref().and_then(|path| path.rsplit_once('/')).map_or("", |(up, _)| up);
        let headers = at(&whole, beside)["headers"].as_object().into_iter().flatten();
        let headers = headers
            .filter_map(|(name, value)| Some((name, expand(value.as_str()?, variables, true))));
        let headers = headers.map(|(name, value)| {
            (format!("{beside}/headers/{name}"), is_secret_header(name, &value), value)
        });
        let key = place
            .key
            .clone()
            .zip(field(&place.key))
            .map(|(path, key)| (path, true, expand(key, variables, true)));
        for (path, is_secret, mut value) in key.into_iter().chain(headers) {
            // A command or a file would have to give it.
            if value.starts_with('!') || value.contains("{file:") {
                return Ok(false);
            }
            if is_secret {
                let variable = variable_for(&[
                    "key",
                    agent.name.as_str(),
                    name,
                    &chosen.keys.len().to_string(),
                ])?;
                let secret = std::mem::replace(&mut value, variable.placeholder());
                chosen.keys.push((variable, secret));
            }
            put(entry, &path, value.into());
        }
        Ok(chosen.url.is_some() || chosen.known.is_some_and(|known| known.url.is_some()))
    }
}

pub fn agent_setup(situation: &Situation) -> Result<AgentSetup> {
    let Situation { agent, variables, read, home, .. } = *situation;
    let (mut setup, mut theirs) = (AgentSetup::default(), UserHooks::default());
    for file in &agent.settings {
        let whole = file.load(agent, variables, read, home)?;
        let mut copy = without_tokens(whole.clone());
        let providers =
            situation.provider.settings.iter().filter_map(|all| all[file.label()].as_object());
        providers.flatten().for_each(|(key, part)| copy[key] = part.clone());
        copy.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let is_a_key = |what: &String| {
            situation.provider.keys.iter().any(|it| what.ends_with(it.variable.as_str()))
        };
        setup.left_out.extend(
            dropped("the variable", &whole["env"], &copy["env"])
                .into_iter()
                .filter(|it| !is_a_key(it)),
        );
        for list in ["api-key", "set-env"].iter().filter(|name| whole.get(name).is_some()) {
            setup.left_out.push(format!("your setting {list} (export those variables instead)"));
        }
        situation.add_mcp_servers(file.label(), &mut copy);
        if let Some(name) =
            file.file.as_ref().filter(|_| file.has_hooks && whole["hooks"].is_object())
        {
            theirs.add(situation, &situation.users_file(name), &whole);
            copy["hooks"] = Some(theirs.table.take()).filter(Value::is_object).unwrap_or(json!({}));
        }
        let added =
            file.set.iter().chain(file.with_hooks.iter().filter(|_| situation.hooks.is_some()));
        added.for_each(|added| merge(&mut copy, situation.fill_all(added)));
        match &file.file {
            _ if copy == json!({}) && whole == json!({}) => {}
            Some(name) => setup.files.push((situation.inside(name), as_json(&copy))),
            None => setup.env.push((file.label().into(), copy.to_string().into())),
        }
    }
    theirs.finish(&mut setup);
    Ok(setup)
}
