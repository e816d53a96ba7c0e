//! Claude Code.

mod provider;

use std::path::Path;

use sandkeep_types::Result;
use serde_json::{Value, json};

use crate::answer::{Question, failure, text};
use crate::settings::{COPIED_SERVERS, as_json, dropped, load, merge, without_tokens};
use crate::user_hooks::{UserHooks, scripts};
use crate::{AgentSetup, Completion, Heard, Situation};

pub(crate) use self::provider::provider;

/// Claude merges this directory over the host's own managed settings, in the order of the names.
const MANAGED: &str = "/etc/claude-code/managed-settings.d/zz-sandkeep.json";
/// For what is copied from other settings. A mistake in that cannot spoil the file with our hooks.
const COPIED: &str = "/etc/claude-code/managed-settings.d/zy-sandkeep-copied.json";

/// The account's connectors act on the user's mail, files and the like.
const CONNECTORS: &str = "ENABLE_CLAUDEAI_MCP_SERVERS";
pub(crate) const HEADLESS: &[&str] =
    &["--print", "--output-format=stream-json", "--verbose", "--include-partial-messages"];

pub(crate) fn agent_setup(situation: &Situation) -> Result<AgentSetup> {
    let mut managed = json!({
        // The user's `--permission-mode` still wins.
        "permissions": { "defaultMode": "bypassPermissions" },
        "skipDangerousModePermissionPrompt": true,
        "skipWebFetchPreflight": true,
        "sandbox": { "enabled": false },
    });
    if !(situation.is_passed)(CONNECTORS) {
        managed["env"] = json!({ CONNECTORS: "false" });
    }
    let own_path = situation.users_file("settings.json");
    let whole = load(situation.read, &own_path)?;
    let mut own = without_tokens(whole.clone());
    let mut left_out = dropped("the variable", &whole["env"], &own["env"]);
    left_out.retain(|what| {
        let name = what.rsplit(' ').next().unwrap_or_default();
        !provider::is_of_provider(name) && !(situation.is_passed)(name)
    });
    left_out.extend(whole.get("awsCredentialExport").map(|_| "awsCredentialExport".into()));
    own.as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|name, _| !provider::HELPERS.contains(&&**name)));
    // The CLI gets its provider from its environment, which for another node is the caller's.
    if let Some(variables) = own.get_mut("env").and_then(Value::as_object_mut) {
        variables.retain(|name, _| !provider::is_of_provider(name) || (situation.is_passed)(name));
    }
    if whole["statusLine"].is_object() && own["statusLine"].is_null() {
        left_out.push("your status line (it seems to hold a token)".into());
    }
    let mut shared = Vec::new();
    match scripts(situation, &own_path, &own["statusLine"]["command"]) {
        Ok(scripts) => shared.extend(scripts),
        Err(why) => left_out.push(format!("the script of your status line ({why})")),
    }
    let (mut theirs, mut copied) = (UserHooks::default(), json!({}));
    theirs.add(situation, &own_path, &whole);
    if let Some(hooks) = situation.hooks {
        let mut enabled = serde_json::Map::new();
        let of_project = ["settings.json", "settings.local.json"].map(|name| {
            let path = situation.cwd.join(".claude").join(name);
            let settings = load(situation.read, &path).unwrap_or_default();
            theirs.add(situation, &path, &settings);
            settings
        });
        for plugins in of_project.iter().rev().chain([&own]).map(|it| &it["enabledPlugins"]) {
            for (name, is_on) in plugins.as_object().into_iter().flatten() {
                enabled.entry(name).or_insert(is_on.clone());
            }
        }
        add_hooks_of_plugins(situation, &enabled, &mut theirs);
        let setting = |name| of_project.iter().rev().chain([&own]).find_map(|it| it.get(name));
        if setting("disableAllHooks") == Some(&Value::Bool(true)) {
            theirs = UserHooks::default();
        } else if let Some(line) = setting("statusLine") {
            // With only managed hooks allowed, only a managed status line runs.
            copied["statusLine"] = line.clone();
        }
        if !theirs.table.is_null() {
            copied["hooks"] = theirs.table.take();
        }

        let hook = json!([{ "matcher": "*", "hooks": [{
            "type": "command",
            "command": hooks.command(situation.agent),
            "timeout": hooks.vendor_timeout().as_secs(),
            "onFailure": "block",
        }]}]);
        let pinned = json!({
            "allowManagedHooksOnly": true,
            "disableAllHooks": false,
            "hooks": { "SessionStart": hook, "UserPromptSubmit": hook, "PreToolUse": hook, "PostToolUse": hook, "PostToolUseFailure": hook },
            // A project's own `env` could skip hooks, or put another program in front of them.
            "env": { "CLAUDE_CODE_SIMPLE": "0", "CLAUDE_CODE_SHELL_PREFIX": "" },
        });
        merge(&mut managed, pinned);
    }

    let refused = situation.mcp_servers.iter().filter(|it| it.is_projects && !it.is_granted);
    if let names @ [_, ..] = &*Vec::from_iter(refused.map(|it| &it.name)) {
        copied["disabledMcpjsonServers"] = json!(names);
    }

    let trusted = json!({ "hasTrustDialogAccepted": true });
    let [workspace, cwd] = [situation.workspace, situation.cwd].map(|dir| dir.to_string_lossy());
    // It remembers an approved key by its last 20 characters.
    let approved = situation.placeholder.and_then(|key| key.get(key.len().saturating_sub(20)..));
    let mut state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": { "approved": Vec::from_iter(approved) },
        "projects": { workspace: trusted, cwd: trusted },
    });

    add_users_state(situation, &mut state);
    let env = Vec::from_iter(
        situation.apart.map(|temporary| ("CLAUDE_CODE_TMPDIR".into(), temporary.into())),
    );
    let state_file =
        if situation.apart.is_some() { ".claude/.claude.json" } else { ".claude.json" };
    let mut files = vec![
        (MANAGED.into(), as_json(&managed)),
        (situation.home.join(".claude/settings.json"), as_json(&own)),
        // Its cache of an organisation's settings, which would take the place of ours.
        (situation.home.join(".claude/remote-settings.json"), as_json(&json!({}))),
    ];
    files.extend((copied != json!({})).then(|| (COPIED.into(), as_json(&copied))));
    for path in provider::managed_files(situation.list) {
        let whole = load(situation.read, &path)?;
        let mut hosts = whole.clone();
        for (table, names) in [("/env", &provider::KEYS[..]), ("", &provider::HELPERS)] {
            if let Some(Value::Object(fields)) = hosts.pointer_mut(table) {
                fields.retain(|name, _| !names.contains(&&**name));
            }
        }
        files.extend((hosts != whole).then(|| (path, as_json(&hosts))));
    }
    let state = vec![(state_file.into(), state)];
    let mut setup = AgentSetup { env, files, shared, left_out, state, ..AgentSetup::default() };
    theirs.finish(&mut setup);
    Ok(setup)
}

/// Claude keeps the user's MCP servers in the file that has its state.
fn add_users_state(situation: &Situation, state: &mut Value) {
    let mut servers = json!({});
    situation.add_mcp_servers("../.claude.json", &mut servers);
    let workspace = &*situation.workspace.to_string_lossy();
    let mut copied = Vec::new();
    for way in [&["mcpServers"][..], &["projects", workspace, "mcpServers"]] {
        let table = way.iter().fold(&servers, |value, key| &value[key]).as_object();
        copied.extend(table.into_iter().flatten().map(|(name, _)| [way, &[&**name]].concat()));
    }
    state[COPIED_SERVERS] = json!(copied);
    merge(state, servers);
}

/// With only managed hooks allowed, Claude would not run these.
fn add_hooks_of_plugins(
    situation: &Situation,
    enabled: &serde_json::Map<String, Value>,
    hooks: &mut UserHooks,
) {
    let list = situation.users_file("plugins/installed_plugins.json");
    let installed = load(situation.read, &list).unwrap_or_default();
    for (name, _) in enabled.iter().filter(|(_, is_on)| **is_on == true) {
        let Some(root) = installed["plugins"][name][0]["installPath"].as_str() else { continue };
        let path = Path::new(root).join("hooks/hooks.json");
        let Some(content) = (situation.read)(&path) else { continue };
        let content = crate::redact(&path, &content).unwrap_or(content);
        let mut settings = crate::settings::parse(&content, &path).unwrap_or_default();
        let data = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c), "-");
        let data = situation.inside("plugins/data").join(data);
        set_plugin_variables(&mut settings, root, &data.to_string_lossy());
        hooks.add_handlers(situation, &path, &settings, true);
    }
}

/// Claude gives these to a plugin's own hooks, both in their text and as variables.
fn set_plugin_variables(value: &mut Value, root: &str, data: &str) {
    match value {
        Value::String(text) => {
            *text =
                text.replace("${CLAUDE_PLUGIN_ROOT}", root).replace("${CLAUDE_PLUGIN_DATA}", data)
        }
        Value::Array(items) => items.iter_mut().for_each(|it| set_plugin_variables(it, root, data)),
        Value::Object(fields) => {
            fields.values_mut().for_each(|it| set_plugin_variables(it, root, data));
            let is_shell = !fields.contains_key("args");
            if let Some(Value::String(command)) = fields.get_mut("command").filter(|_| is_shell) {
                let [root, data] = [root, data].map(crate::shim::quoted);
                *command = format!(
                    "export CLAUDE_PLUGIN_ROOT={root} CLAUDE_PLUGIN_DATA={data}; mkdir -p {data}; {command}"
                );
            }
        }
        _ => {}
    }
}

pub(crate) fn hear_cli(event: &Value) -> Vec<Heard> {
    match event["type"].as_str() {
        Some("stream_event") if event["parent_tool_use_id"].is_null() => {
            let pause = |heard| if heard == Heard::End { Heard::Pause } else { heard };
            hear_api(&event["event"]).into_iter().map(pause).collect()
        }
        Some("result") if event["is_error"] == true => vec![failure(&event["result"])],
        Some("result") => vec![Heard::End],
        _ => Vec::new(),
    }
}

pub(crate) fn completion(question: &Question) -> Completion {
    let Question { base_url, variable, key, model, prompt } = *question;
    // The API knows none of the CLI's short names.
    let model = match model.unwrap_or("sonnet") {
        "opus" => "claude-opus-5-6",
        "sonnet" => "claude-sonnet-5-6",
        "haiku" => "claude-haiku-5-5",
        model => model,
    };
    let key = match variable {
        "ANTHROPIC_API_KEY" => ("x-api-key", key.to_owned()),
        _ => ("authorization", format!("Bearer {key}")),
    };
    Completion {
        url: format!("{}/v1/messages", base_url.unwrap_or("https://api.anthropic.com")),
        headers: vec![key, ("anthropic-version", "2023-06-01".into())],
        body: json!({
            "model": model,
            "max_tokens": 32_000,
            "stream": true,
            "messages": [{ "role": "user", "content": prompt }],
        }),
    }
}

pub(crate) fn hear_api(event: &Value) -> Vec<Heard> {
    match event["type"].as_str() {
        Some("content_block_delta") => text(&event["delta"]["text"]),
        Some("message_stop") => vec![Heard::End],
        _ => Vec::new(),
    }
}
