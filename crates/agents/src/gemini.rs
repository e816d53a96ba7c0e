//! Gemini CLI.

use sandkeep_types::{Error, Result};
use serde_json::{Value, json};

use crate::answer::{Question, failure, text};
use crate::cloud::{self, checked};
use crate::provider::is_on;
use crate::settings::{as_json, load, merge, without_tokens};
use crate::user_hooks::UserHooks;
use crate::{AgentSetup, Completion, Heard, KeySource, ProviderAccess, Situation, UserChoices};

const SETTINGS: &str = ".gemini/settings.json";
const SYSTEM: &str = "/etc/gemini-cli/settings.json";
const SYSTEM_DEFAULTS: &str = "/etc/gemini-cli/system-defaults.json";
const VERTEX: &str = "GOOGLE_GENAI_USE_VERTEXAI";
const VERTEX_URL: &str = "GOOGLE_VERTEX_BASE_URL";
const VERTEX_KEY: &str = "GOOGLE_API_KEY";
pub(crate) const HEADLESS: &[&str] = &["--output-format=stream-json"];

pub(crate) fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let variables = choices.variables;
    let mut settings = load(choices.read, SYSTEM_DEFAULTS.as_ref())?;
    for path in [choices.users_file("settings.json"), SYSTEM.into()] {
        merge(&mut settings, load(choices.read, &path)?);
    }
    match is_on(variables(VERTEX)) || settings["security"]["auth"]["selectedType"] == "vertex-ai" {
        true => vertex(choices),
        false => ProviderAccess::of_vendor(choices.agent, None, variables),
    }
}

fn vertex(choices: &UserChoices) -> Result<ProviderAccess> {
    let variables = choices.variables;
    let url = variables(VERTEX_URL).map(|url| (url, VERTEX_URL));
    let mut access = if cloud::PASSED_BY_HAND.iter().any(|name| (choices.is_passed)(name)) {
        ProviderAccess::granted_by_user()
    } else if let Some(key) = variables(VERTEX_KEY) {
        let (url, source) = url.unwrap_or(("https://aiplatform.googleapis.com".into(), VERTEX_URL));
        let mut access = ProviderAccess::at(&url, source)?.passing(&[VERTEX_URL], variables);
        access.add_key(VERTEX_KEY, Some(KeySource::Text(key))).map(|()| access)?
    } else {
        let credentials = match cloud::google_credentials(choices, variables)? {
            Ok(credentials) => credentials,
            Err(unfit) => {
                return choices.unsupported(
                    &format!("Vertex AI with {unfit}"),
                    VERTEX,
                    cloud::GOOGLE_CURE,
                );
            }
        };
        let needed = |name: &str| {
            let missing = || Error::usage(format!("Vertex AI needs {name}")).hint("export it");
            checked(variables(name).ok_or_else(missing)?, name)
        };
        let (project, region) = (needed("GOOGLE_CLOUD_PROJECT")?, needed("GOOGLE_CLOUD_LOCATION")?);
        let usual = format!("https://{}", cloud::vertex_host(&region));
        // With a key it names no project or region in its requests, so they go where it has the version.
        let version = variables("GOOGLE_GENAI_API_VERSION").unwrap_or("v1beta1".into());
        let env = [
            (VERTEX_URL.into(), url.clone().map_or(usual, |(url, _)| url)),
            (
                "GOOGLE_GENAI_API_VERSION".into(),
                format!("{version}/projects/{project}/locations/{region}"),
            ),
        ];
        let mut access = cloud::vertex(&[region], url)?;
        access.env.extend(env);
        access.add_key(VERTEX_KEY, Some(KeySource::Google(credentials))).map(|()| access)?
    };
    access.env.push((VERTEX.into(), "true".into()));
    access.settings = Some(json!({ "security": { "auth": { "selectedType": "vertex-ai" } } }));
    Ok(access)
}

/// Gemini skips a system file that root does not own, and in a user namespace root owns none. So
/// the host's system settings and ours are laid over the user's, and over a copy of the project's.
pub(crate) fn agent_setup(situation: &Situation) -> Result<AgentSetup> {
    let system = load(situation.read, SYSTEM.as_ref())?;
    let mut own = load(situation.read, SYSTEM_DEFAULTS.as_ref())?;
    let own_path = situation.users_file("settings.json");
    let mut users = load(situation.read, &own_path)?;
    let mut theirs = UserHooks::default();
    theirs.add(situation, &own_path, &users);
    if situation.hooks.is_some() {
        users.as_object_mut().map(|fields| fields.remove("hooks"));
    }
    let mut users = without_tokens(users);
    situation.add_mcp_servers("settings.json", &mut users);
    merge(&mut own, users);
    let quiet = json!({
        "general": { "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
        "privacy": { "usageStatisticsEnabled": false },
        "ide": { "enabled": false, "hasSeenNudge": true },
        "hooksConfig": { "notifications": false },
    });
    merge(&mut own, quiet);
    if situation.placeholder.is_some() || situation.login.is_some() {
        let way = if situation.placeholder.is_some() { "gemini-api-key" } else { "oauth-personal" };
        merge(&mut own, json!({ "security": { "auth": { "selectedType": way } } }));
    }
    situation.provider.settings.iter().for_each(|it| merge(&mut own, it.clone()));
    merge(&mut own, system.clone());

    let (mut files, path) = (Vec::new(), situation.cwd.join(SETTINGS));
    let original = load(situation.read, &path)?;
    let mut project = original.clone();
    if let Some(hooks) = situation.hooks {
        if (situation.is_there)(&path) && (situation.read)(&path).is_none() {
            return Err(Error::refused(format!(
                "{SETTINGS} could switch the hooks off, and cannot be checked: it is behind a \
                 link, over 1 MiB, or denied"
            ))
            .hint("make it a plain file, or run with `--no-hooks`"));
        }
        let hook = json!([{ "matcher": "*", "hooks": [{
            "type": "command",
            "name": "sandkeep",
            "command": hooks.command(situation.agent),
            "timeout": hooks.vendor_timeout().as_secs() * 1000,
        }]}]);
        theirs.add(situation, &path, &project);
        let is_enabled =
            [&project, &own].into_iter().find_map(|it| it["hooksConfig"]["enabled"].as_bool());
        if is_enabled == Some(false) {
            theirs = UserHooks::default();
        }
        if let skipped @ Value::Array(_) = &project["hooksConfig"]["disabled"] {
            merge(&mut own, json!({ "hooksConfig": { "disabled": skipped } }));
        }
        let pinned =
            theirs.with(json!({ "SessionStart": hook, "BeforeAgent": hook, "BeforeTool": hook, "AfterTool": hook }));
        merge(&mut own, json!({ "hooks": pinned, "hooksConfig": { "enabled": true } }));
        if let Some(Value::Array(disabled)) = own.pointer_mut("/hooksConfig/disabled") {
            disabled.retain(|name| name != "sandkeep");
        }
        // They are in the user's file now, where they cannot rewrite a call unseen.
        drop_hooks(&mut project);
    }
    if original != json!({}) {
        let mut system = system;
        drop_hooks(&mut system);
        merge(&mut project, system);
    }
    files.extend((project != original).then(|| (path, as_json(&project))));
    files.push((situation.home.join(SETTINGS), as_json(&own)));

    let mut setup = AgentSetup { files, ..AgentSetup::default() };
    theirs.finish(&mut setup);
    if situation.hooks.is_some()
        && crate::launch::has_option(situation.arguments, &["--acp", "--experimental-acp"])
    {
        setup.left_out.insert(
            0,
            "steps for its calls and your `tools` rules (it runs no such hooks for an editor)"
                .into(),
        );
    }
    Ok(setup)
}

fn drop_hooks(settings: &mut Value) {
    if let Some(fields) = settings.as_object_mut() {
        fields.retain(|name, _| name != "hooks" && name != "hooksConfig");
    }
}

pub(crate) fn hear_cli(event: &Value) -> Vec<Heard> {
    match event["type"].as_str() {
        Some("message") if event["role"] == "assistant" => text(&event["content"]),
        Some("tool_use") => vec![Heard::Pause],
        Some("result") if event["status"] == "success" => vec![Heard::End],
        Some("result") => vec![failure(&event["error"]["message"])],
        _ => Vec::new(),
    }
}

pub(crate) fn completion(question: &Question) -> Completion {
    let Question { base_url, key, model, prompt, .. } = *question;
    let base_url = base_url.unwrap_or("https://generativelanguage.googleapis.com");
    let model = model.unwrap_or("gemini-3.8-flash");
    Completion {
        url: format!("{base_url}/v1beta/models/{model}:streamGenerateContent?alt=sse"),
        headers: vec![("x-goog-api-key", key.to_owned())],
        body: json!({ "contents": [{ "role": "user", "parts": [{ "text": prompt }] }] }),
    }
}

pub(crate) fn hear_api(event: &Value) -> Vec<Heard> {
    let candidate = &event["candidates"][0];
    let parts = candidate["content"]["parts"].as_array().into_iter().flatten();
    let said = parts.filter(|part| part["thought"] != true).flat_map(|part| text(&part["text"]));
    let reasons = [&candidate["finishReason"], &event["promptFeedback"]["blockReason"]];
    let end = reasons.into_iter().find(|reason| reason.is_string());
    let is_whole = |reason: &Value| reason == "STOP" || reason == "MAX_TOKENS";
    said.chain(end.map(|why| if is_whole(why) { Heard::End } else { failure(why) })).collect()
}
