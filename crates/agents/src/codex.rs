//! Codex.

mod config;

use std::ffi::OsString;

use sandkeep_types::Result;
use serde_json::{Value, json};

use crate::answer::{Question, failure, text};
use crate::settings::{as_json, as_toml, dropped, load, merge, without_tokens};
use crate::user_hooks::UserHooks;
use crate::{AgentSetup, Completion, Heard, Situation};

pub(crate) use self::config::provider;

const REQUIREMENTS: &str = "/etc/codex/requirements.toml";
const NAMING_A_FILE: [&str; 3] =
    ["model_instructions_file", "experimental_compact_prompt_file", "model_catalog_json"];
pub(crate) const HEADLESS: &[&str] = &["exec", "--json", "--skip-git-repo-check"];

/// Its terminal interface looks for an announcement.
pub(crate) fn futile_host(arguments: &[OsString]) -> Option<&'static str> {
    arguments.iter().all(|word| word != "exec").then_some("raw.githubusercontent.com")
}

pub(crate) fn agent_setup(situation: &Situation) -> Result<AgentSetup> {
    let directory = situation.users_file("");
    let files = config::files(situation.arguments, &directory);
    let (mut own, mut shared) = (json!({}), Vec::new());
    for path in &files {
        let mut layer = load(situation.read, path)?;
        for key in NAMING_A_FILE.iter().filter(|_| (situation.own_file)(path).is_some()) {
            let named = layer[key].as_str().map(|text| situation.named(text, &directory));
            if let Some(real) = named.and_then(|path| (situation.own_file)(&path)) {
                layer[key] = real.to_string_lossy().into();
                shared.push(real);
            }
        }
        config::overlay(&mut own, layer);
    }
    let usual = load(situation.read, &directory.join("config.toml"))?;
    let left_out = dropped("your profile's MCP server", &own["mcp_servers"], &usual["mcp_servers"]);
    let mut theirs = UserHooks::default();
    if own["features"]["hooks"] != false {
        let project = [situation.workspace, situation.cwd].map(|at| at.join(".codex"));
        let project =
            project.iter().flat_map(|at| ["hooks.json", "config.toml"].map(|name| at.join(name)));
        let own = files.into_iter().chain([directory.join("hooks.json")]);
        for path in own.chain(project.filter(|_| situation.hooks.is_some())) {
            let settings = load(situation.read, &path).unwrap_or_default();
            theirs.add(situation, &path, &settings);
        }
    }
    let mut config = without_tokens(own);
    situation.add_mcp_servers("config.toml", &mut config);
    let trusted = json!({ "trust_level": "trusted" });
    let [workspace, cwd] = [situation.workspace, situation.cwd].map(|dir| dir.to_string_lossy());
    config["projects"] = json!({ workspace: trusted, cwd: trusted });
    let ours = json!({
        "sandbox_mode": "danger-full-access",
        "cli_auth_credentials_store": "file",
        "check_for_update_on_startup": false,
        "analytics": { "enabled": false },
        "feedback": { "enabled": false },
        "notice": { "hide_full_access_warning": true },
        // A server in the background would be shared by the runs of a sandbox.
        "features": { "daemon_auto_start": false, "daemon_updates": false },
    });
    merge(&mut config, ours);
    // The account's connectors act on the user's mail, files and the like. `--enable apps` overrides this.
    config["features"]["apps"] = false.into();
    // With a key it would ask chatgpt.com for the models, 20 times.
    config["features"]["api_key_model_discovery"] = false.into();
    if config["plugins"].is_null() {
        // It would fetch their catalogue at every start.
        merge(&mut config, json!({ "features": { "plugins": false } }));
    }
    config.as_object_mut().map(|fields| fields.remove("openai_base_url"));
    config::overlay(&mut config, situation.provider.settings.clone().unwrap_or(json!({})));
    let auth = situation.home.join(".codex/auth.json");
    // The first has the profile in it already.
    let contents = [as_toml(&config)?, Vec::new()];
    let inside = config::files(situation.arguments, &situation.home.join(".codex"));
    let mut files = Vec::from_iter(inside.into_iter().zip(contents));
    // Only `codex exec` takes a key from the environment.
    let key =
        situation.placeholder.map(|key| json!({"auth_mode": "apikey", "OPENAI_API_KEY": key}));
    files.extend(key.map(|key| (auth, as_json(&key))));

    if let Some(hooks) = situation.hooks {
        let hook = json!([{ "matcher": "*", "hooks": [{
            "type": "command",
            "command": hooks.command(situation.agent),
            "timeout": hooks.vendor_timeout().as_secs(),
        }]}]);
        let mut requirements = load(situation.read, REQUIREMENTS.as_ref())?;
        let pinned = json!({
            "allow_managed_hooks_only": true,
            "features": { "hooks": true },
            "hooks": theirs.with(json!({ "SessionStart": hook, "UserPromptSubmit": hook, "PreToolUse": hook, "PostToolUse": hook })),
        });
        merge(&mut requirements, pinned);
        files.push((REQUIREMENTS.into(), as_toml(&requirements)?));
    }
    let mut setup = AgentSetup { files, shared, left_out, ..AgentSetup::default() };
    theirs.finish(&mut setup);
    Ok(setup)
}

pub(crate) fn hear_cli(event: &Value) -> Vec<Heard> {
    match event["type"].as_str() {
        Some("item.completed") if event["item"]["type"] == "agent_message" => {
            [text(&event["item"]["text"]), vec![Heard::Pause]].concat()
        }
        Some("turn.completed") => vec![Heard::End],
        Some("turn.failed") => vec![failure(&event["error"]["message"])],
        _ => Vec::new(),
    }
}

pub(crate) fn completion(question: &Question) -> Completion {
    let Question { base_url, key, model, prompt, .. } = *question;
    Completion {
        url: format!("{}/responses", base_url.unwrap_or("https://api.openai.com/v1")),
        headers: vec![("authorization", format!("Bearer {key}"))],
        body: json!({
            "model": model.unwrap_or("gpt-6.3-astra"),
            "stream": true,
            "store": false,
            "input": [{ "role": "user", "content": prompt }],
        }),
    }
}

pub(crate) fn hear_api(event: &Value) -> Vec<Heard> {
    let response = &event["response"];
    match event["type"].as_str() {
        Some("response.output_text.delta") => text(&event["delta"]),
        Some("response.completed") => vec![Heard::End],
        Some("response.failed") => vec![failure(&response["error"]["message"])],
        Some("response.incomplete") => vec![failure(&response["incomplete_details"]["reason"])],
        Some("error") => vec![failure(&event["message"])],
        _ => Vec::new(),
    }
}
