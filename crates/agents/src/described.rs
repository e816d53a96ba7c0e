//! The providers and the set-up of an agent whose file describes its settings in full.

use std::path::{Path, PathBuf};

use sandkeep_policy::{Destination, EnvName};
use sandkeep_types::{Error, Result, printable};
use serde_json::{Value, json};

use crate::definition::{Provider, ProviderSetting, SettingsFile};
use crate::launch::{has_option, option_values};
use crate::named_files::{self, file_references};
use crate::provider::{destination, hosts, variable_for};
use crate::settings::{
    as_json, at, dropped, expand, is_secret_header, load, matches, merge, parse, put,
    without_tokens,
};
use crate::shim::quoted;
use crate::user_hooks::UserHooks;
use crate::{
    Agent, AgentSetup, Key, KeySource, ProviderAccess, Situation, Traffic, UserChoices, Variables,
};

impl SettingsFile {
    fn label(&self) -> &str {
        self.file.as_deref().or(self.variable.as_ref().map(EnvName::as_str)).unwrap_or_default()
    }

    /// Where the paths in it start, on the host.
    fn directory(&self, agent: &Agent, variables: Variables, home: &Path) -> PathBuf {
        let file = self.file.as_ref().map(|name| agent.path(name, variables, home));
        file.as_deref().and_then(Path::parent).unwrap_or(home).into()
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

/// One provider that the user has set up.
struct Chosen<'a> {
    name: String,
    known: Option<&'a Provider>,
    url: Option<String>,
    /// The address is from the agent's own option or variable, which its settings do not override.
    is_fixed: bool,
    keys: Vec<(EnvName, KeySource)>,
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
        let keys = known
            .keys
            .iter()
            .filter_map(value)
            .map(|(name, key)| (name, KeySource::Text(key)))
            .collect();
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
        for (mut variable, mut source) in keys {
            let mut prefixes = known
                .iter()
                .flat_map(|it| &it.key_prefixes)
                .filter(|_| agent.keys().any(|it| *it == variable));
            if let KeySource::Text(value) = &mut source
                && let Some(prefix) = prefixes.find(|prefix| value.starts_with(*prefix))
            {
                let rest = variable_for(&[variable.as_str(), "rest"])?;
                access.env.push((variable.to_string(), format!("{prefix}{}", rest.placeholder())));
                (variable, *value) = (rest, value.split_off(prefix.len()));
            }
            access.keys.push(Key { variable, source, to: hosts(&traffic) });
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
    // It might fall back on a provider that the user did not choose.
    if let Some(lack) = access.left_out.first().filter(|_| access.traffic.is_empty())
        && agent.holds_conversation(arguments)
        && !has_option(arguments, &["--help", "-h", "--version", "-v"])
    {
        let name = &agent.name;
        return Err(Error::refused(format!("{name} would have no provider without {lack}")).hint(
            "export an API key for that provider; docs/providers.md lists what is supported",
        ));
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
                if let Some(why) = self.read_entry(file, place, &name, &mut entry, settings)? {
                    let name = printable(&name);
                    self.access.left_out.push(format!("your login or key for {name:.40} ({why})"));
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

    /// Takes the secrets out of `entry`. Returns why the sandbox cannot use it, if it cannot.
    fn read_entry(
        &mut self,
        file: &SettingsFile,
        place: &ProviderSetting,
        name: &str,
        entry: &mut Value,
        settings: &Value,
    ) -> Result<Option<&'static str>> {
        let UserChoices { agent, variables, home, .. } = *self.choices;
        if entry["type"] == "oauth" {
            return Ok(Some("Sandkeep cannot keep this agent's OAuth logins outside"));
        }
        let whole = std::mem::replace(entry, without_tokens(entry.clone()));
        let field =
            |path: &Option<String>| at(&whole, path.as_ref()?).as_str().filter(|it| !it.is_empty());
        let url = field(&place.url).map(|url| expand(url, variables, true));
        if url.is_none() && field(&place.key).or(field(&place.key_variable)).is_none() {
            return Ok(None);
        }
        if url.as_ref().is_some_and(|url| helper(url, "/".as_ref(), home).is_some()) {
            return Ok(Some("write its address in the settings themselves"));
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
            return Ok(None);
        };
        if let Some((path, url)) = place.url.as_ref().zip(url) {
            put(entry, path, url.as_str().into());
            chosen.url = if chosen.is_fixed { chosen.url.take() } else { Some(url) };
        }
        if let Some(variable) = field(&place.key_variable) {
            let value = variables(variable).or(settings["env"][variable].as_str().map(Into::into));
            chosen.keys.extend(variable.parse().ok().zip(value.map(KeySource::Text)));
            place.key_variable.iter().for_each(|path| put(entry, path, variable.into()));
        }
        // Headers stand beside the address.
        let beside =
            place.url.as_ref().and_then(|path| path.rsplit_once('/')).map_or("", |(up, _)| up);
        let headers = at(&whole, beside)["headers"].as_object().into_iter().flatten();
        let headers = headers.filter_map(|(name, value)| {
            Some((format!("{beside}/headers/{name}"), Some(name), value.as_str()?))
        });
        let key = place.key.clone().zip(field(&place.key)).map(|(path, key)| (path, None, key));
        for (path, header, written) in key.into_iter().chain(headers) {
            let mut value = expand(written, variables, true);
            let source = match helper(written, &file.directory(agent, variables, home), home) {
                Some(command) => Some(KeySource::Command(command)),
                None if value.contains("{env:") || value.contains("${") => {
                    if header.is_none() {
                        return Ok(Some("its variable is not set"));
                    }
                    None
                }
                None => header
                    .is_none_or(|name| is_secret_header(name, &value))
                    .then(|| KeySource::Text(value.clone())),
            };
            if let Some(source) = source {
                let number = chosen.keys.len().to_string();
                let variable = variable_for(&["key", agent.name.as_str(), name, &number])?;
                value = variable.placeholder();
                chosen.keys.push((variable, source));
            }
            put(entry, &path, value.into());
        }
        let has_address =
            chosen.url.is_some() || chosen.known.is_some_and(|known| known.url.is_some());
        Ok((!has_address).then_some("give its address in the agent's settings"))
    }
}

/// The shell command that prints `value`, if that is Pi's `!COMMAND` or has OpenCode's `{file:PATH}`.
fn helper(value: &str, directory: &Path, home: &Path) -> Option<String> {
    if let Some(command) = value.strip_prefix('!') {
        return Some(command.into());
    }
    let name = file_references(value).next()?;
    let (before, after) = value.split_once(&format!("{{file:{name}}}"))?;
    let path = name.strip_prefix("~/").map_or(directory.join(name), |rest| home.join(rest));
    let [before, path, after] = [before, &path.to_string_lossy(), after].map(quoted);
    Some(format!("key=$(cat {path}) && printf %s {before} \"$key\" {after}"))
}

/// The commands that Sandkeep would run outside the sandbox for the keys in the agent's settings.
pub fn key_helpers(
    agent: &Agent,
    variables: Variables,
    read: &dyn Fn(&Path) -> Option<Vec<u8>>,
    home: &Path,
) -> Vec<String> {
    let choices = UserChoices {
        agent,
        arguments: &["--help".into()],
        variables,
        variable_names: &[],
        is_passed: &|_| false,
        read,
        list: &|_| Vec::new(),
        home,
    };
    let keys = provider(&choices).into_iter().flat_map(|access| access.keys);
    keys.filter_map(|key| if let KeySource::Command(line) = key.source { Some(line) } else { None })
        .collect()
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
        named_files::bring_along(situation, file, &mut copy, &mut setup);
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
    for pattern in &agent.hook_files {
        theirs.add_files(situation, pattern, &mut setup);
    }
    theirs.finish(&mut setup);
    Ok(setup)
}
