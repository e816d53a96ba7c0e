//! Gemini CLI.

use std::path::Path;

use percent_encoding::percent_decode_str;
use sandkeep_types::{Error, Result};
use serde_json::{Value, json};

use crate::answer::{Question, failure, text};
use crate::hook::Reading;
use crate::launch::has_option;
use crate::provider::is_on;
use crate::settings::{as_json, dropped, load, merge, without_tokens};
use crate::user_hooks::UserHooks;
use crate::{
    Agent, AgentSetup, CallEffect, Completion, Heard, PathUse, ProviderAccess, SharedLogin,
    Situation, UserChoices, Vendor,
};

pub(crate) const VENDOR: Vendor = Vendor {
    package: "@google/gemini-cli",
    keys: &["GEMINI_API_KEY"],
    base_url: "GOOGLE_GEMINI_BASE_URL",
    api_host: "generativelanguage.googleapis.com",
    login_hosts: &[
        "accounts.google.com",
        "cloudcode-pa.googleapis.com",
        "oauth2.googleapis.com",
        "www.googleapis.com",
    ],
    directory: ".gemini",
    moved_by: ("GEMINI_CLI_HOME", ".gemini"),
    belongings: &["GEMINI.md", "agents", "commands", "extensions/*", "policies", "skills/*"],
    settings: &["settings.json", "hooks", ".env"],
    login: (&[], "oauth_creds.json"),
    resume: "--resume latest",
    weakness: "Gemini CLI takes managed settings only from root, so settings that a run writes to \
               .gemini can switch its hooks off if it restarts within that run",
};

const SETTINGS: &str = ".gemini/settings.json";
const SYSTEM: &str = "/etc/gemini-cli/settings.json";
const SYSTEM_DEFAULTS: &str = "/etc/gemini-cli/system-defaults.json";
const NO_FILE: &str = "/run/sandkeep-agent/none.json";
const SUBCOMMANDS: [&str; 9] =
    ["mcp", "extensions", "extension", "skills", "skill", "hooks", "hook", "gemma", "models"];
const VERTEX: &str = "GOOGLE_GENAI_USE_VERTEXAI";
const PASSED: [&str; 2] = ["GEMINI_MODEL", "GOOGLE_CLOUD_PROJECT"];
pub(crate) const HEADLESS: &[&str] = &["--output-format=stream-json"];

pub(crate) fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let variables = choices.variables;
    let mut settings = load(choices.read, SYSTEM_DEFAULTS.as_ref())?;
    for path in [choices.users_file(Agent::Gemini, "settings.json"), SYSTEM.into()] {
        merge(&mut settings, load(choices.read, &path)?);
    }
    if is_on(variables(VERTEX)) || settings["security"]["auth"]["selectedType"] == "vertex-ai" {
        return choices.unsupported(
            "Vertex AI",
            VERTEX,
            "use a gateway, with GOOGLE_GEMINI_BASE_URL",
        );
    }
    let url = variables(VENDOR.base_url);
    let access =
        ProviderAccess::of_vendor(Agent::Gemini, url.as_deref(), VENDOR.base_url, variables)?;
    Ok(access.passing(&[VENDOR.base_url], variables))
}

/// Gemini skips a system file that root does not own, and in a user namespace root owns none. So
/// the host's system settings and ours are laid over the user's, and over a copy of the project's.
pub(crate) fn agent_setup(situation: &Situation) -> Result<AgentSetup> {
    let system = load(situation.read, SYSTEM.as_ref())?;
    let mut own = load(situation.read, SYSTEM_DEFAULTS.as_ref())?;
    let own_path = situation.users_file(Agent::Gemini, "settings.json");
    let mut users = load(situation.read, &own_path)?;
    let mut theirs = UserHooks::default();
    theirs.add(Agent::Gemini, situation, &own_path, &users);
    if situation.hooks.is_some() {
        users.as_object_mut().map(|fields| fields.remove("hooks"));
    }
    let mut left_out = dropped("the MCP server", &users["mcpServers"], &Value::Null);
    merge(&mut own, without_tokens(users));
    let quiet = json!({
        "general": { "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
        "privacy": { "usageStatisticsEnabled": false },
        "ide": { "enabled": false, "hasSeenNudge": true },
        "hooksConfig": { "notifications": false },
    });
    merge(&mut own, quiet);
    if situation.placeholder.is_some() || situation.has_login {
        let way = if situation.placeholder.is_some() { "gemini-api-key" } else { "oauth-personal" };
        merge(&mut own, json!({ "security": { "auth": { "selectedType": way } } }));
    }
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
            "command": hooks.command(Agent::Gemini),
            "timeout": hooks.vendor_timeout().as_secs() * 1000,
        }]}]);
        theirs.add(Agent::Gemini, situation, &path, &project);
        let is_enabled =
            [&project, &own].into_iter().find_map(|it| it["hooksConfig"]["enabled"].as_bool());
        if is_enabled == Some(false) {
            theirs = UserHooks::default();
        }
        if let skipped @ Value::Array(_) = &project["hooksConfig"]["disabled"] {
            merge(&mut own, json!({ "hooksConfig": { "disabled": skipped } }));
        }
        let pinned = theirs.with(json!({ "BeforeTool": hook, "AfterTool": hook }));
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

    // A project's `.env` can set only the variables that are not set yet.
    let env = [
        ("GEMINI_CLI_HOME", situation.home),
        ("GEMINI_CLI_SYSTEM_SETTINGS_PATH", Path::new(NO_FILE)),
        ("GEMINI_CLI_SYSTEM_DEFAULTS_PATH", Path::new(NO_FILE)),
    ];
    let mut env = env.map(|(name, path)| (name, path.into())).to_vec();
    let switches = [
        ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
        ("GEMINI_RESTRICTED_MODE", "false"),
        ("GEMINI_SANDBOX", "false"),
        ("GEMINI_TELEMETRY_ENABLED", "false"),
    ];
    env.extend(switches.map(|(name, value)| (name, value.into())));
    env.extend(PASSED.iter().filter_map(|name| Some((*name, (situation.variables)(name)?.into()))));
    let first = situation.arguments.first().and_then(|word| word.to_str());
    let has_chosen = first.is_some_and(|word| SUBCOMMANDS.contains(&word))
        || has_option(situation.arguments, &["-y", "--yolo", "--approval-mode"]);
    left_out.append(&mut theirs.left_out);
    Ok(AgentSetup {
        shared: theirs.shared,
        arguments: Vec::from_iter((!has_chosen).then_some("--approval-mode=yolo")),
        env,
        files,
        left_out,
        login: Some(SharedLogin::File(situation.home.join(".gemini/oauth_creds.json"))),
        ..AgentSetup::default()
    })
}

fn drop_hooks(settings: &mut Value) {
    if let Some(fields) = settings.as_object_mut() {
        fields.retain(|name, _| name != "hooks" && name != "hooksConfig");
    }
}

pub(crate) fn describe(tool: &str, call: &mut Reading) -> Result<()> {
    match tool {
        "read_file" => file(call, PathUse::Read, "file_path")?,
        "write_file" => file(call, PathUse::Write, "file_path")?,
        "replace" => {
            file(call, PathUse::Write, "file_path")?;
            call.find_if_absent(call.text("file_path")?)?;
        }
        "list_directory" => file(call, PathUse::Read, "dir_path")?,
        "glob" => {
            call.glob(PathUse::Read, call.optional("dir_path")?, Some(call.text("pattern")?))?
        }
        "grep_search" | "search_file_content" => {
            call.glob(
                PathUse::Search,
                call.optional("dir_path")?,
                call.optional("include_pattern")?,
            )?;
        }
        "read_many_files" => {
            let include = &call.input()["include"];
            for pattern in include.as_array().map_or(std::slice::from_ref(include), Vec::as_slice) {
                call.glob(PathUse::Search, None, pattern.as_str())?;
            }
        }
        "run_shell_command" => {
            call.shell("command")?;
            call.directory(call.optional("dir_path")?)?;
        }
        "web_fetch" => {
            let text = [call.optional("prompt")?, call.optional("url")?].into_iter().flatten();
            text.flat_map(str::split_whitespace)
                .filter_map(url_in)
                .try_for_each(|url| call.url(url))?;
        }
        "google_web_search" | "write_todos" => {}
        "invoke_agent" => call.set_effect(CallEffect::Delegated),
        _ => call.set_effect(CallEffect::Anything),
    }
    Ok(())
}

/// After the hook, Gemini takes `file://`, or `@` and any slashes, off a path and decodes its escapes.
fn file(call: &mut Reading, access: PathUse, field: &str) -> Result<()> {
    call.file(access, field)?;
    let spelt = call.text(field)?.trim();
    let mention = spelt.strip_prefix('@').map(|rest| rest.trim_start_matches(['/', '\\']));
    let url = spelt.trim_start_matches('@').strip_prefix("file://");
    for bare in [Some(spelt), mention, url].into_iter().flatten() {
        let decoded = percent_decode_str(bare).decode_utf8_lossy();
        [bare, &decoded].into_iter().try_for_each(|path| call.also(access, path))?;
    }
    Ok(())
}

/// Without the punctuation of the sentence around it.
fn url_in(word: &str) -> Option<&str> {
    let before = word[..word.find("://")?].trim_end_matches(|c: char| c.is_ascii_alphabetic());
    Some(word[before.len()..].trim_end_matches(['.', ',', ';', ':', '!', ')', '>', '"', '\'']))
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
