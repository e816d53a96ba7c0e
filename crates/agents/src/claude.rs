//! Claude Code.

mod imports;
mod provider;

use std::path::Path;

use sandkeep_types::{Result, printable};
use serde_json::{Value, json};

use crate::answer::{Question, failure, text};
use crate::hook::Reading;
use crate::settings::{as_json, dropped, load, merge, without_tokens};
use crate::user_hooks::{UserHooks, scripts};
use crate::{
    Agent, AgentSetup, CallEffect, Completion, Heard, PathUse, SharedLogin, Situation, Vendor,
};

pub(crate) use self::provider::provider;

pub(crate) const VENDOR: Vendor = Vendor {
    package: "@anthropic-ai/claude-code",
    keys: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
    base_url: "ANTHROPIC_BASE_URL",
    api_host: "api.anthropic.com",
    login_hosts: &["claude.ai", "platform.claude.com"],
    directory: ".claude",
    moved_by: ("CLAUDE_CONFIG_DIR", ""),
    belongings: &[
        "CLAUDE.md",
        "agents",
        "commands",
        "keybindings.json",
        "output-styles",
        "plugins/cache",
        "plugins/installed_plugins.json",
        "plugins/known_marketplaces.json",
        "plugins/marketplaces",
        "rules",
        "skills/*",
    ],
    settings: &["settings.json", "settings.local.json", "hooks", "../.claude.json"],
    login: (&["auth", "login"], ".credentials.json"),
    resume: "--continue",
    weakness: "Claude Code prefers an organisation's server-managed settings to the file that has \
               its hooks, unless they set managedSourcesBehavior to merge",
};

/// Claude merges this directory over the host's own managed settings, in the order of the names.
const MANAGED: &str = "/etc/claude-code/managed-settings.d/zz-sandkeep.json";
/// For what is copied from other settings. A mistake in that cannot spoil the file with our hooks.
const COPIED: &str = "/etc/claude-code/managed-settings.d/zy-sandkeep-copied.json";
const LOGIN: &str = "/run/sandkeep-agent/login";
/// The account's connectors act on the user's mail, files and the like.
const CONNECTORS: &str = "ENABLE_CLAUDEAI_MCP_SERVERS";
/// The user's choices of model, which would otherwise stay outside.
const PASSED: [&str; 5] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "CLAUDE_CODE_MAX_RETRIES",
];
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
    let own_path = situation.users_file(Agent::Claude, "settings.json");
    let whole = load(situation.read, &own_path)?;
    let mut own = without_tokens(whole.clone());
    let mut left_out = dropped("the variable", &whole["env"], &own["env"]);
    left_out.retain(|what| {
        let name = what.rsplit(' ').next().unwrap_or_default();
        !provider::VARIABLES.contains(&name) && !(situation.is_passed)(name)
    });
    left_out.extend(whole.get("apiKeyHelper").map(|_| "apiKeyHelper".into()));
    // The CLI gets its provider from its environment, which for another node is the caller's.
    if let Some(variables) = own.get_mut("env").and_then(Value::as_object_mut) {
        variables.retain(|name, _| {
            !provider::VARIABLES.contains(&&**name) || (situation.is_passed)(name)
        });
    }
    let state = load(situation.read, &situation.home.join(".claude.json")).unwrap_or_default();
    let local = &state["projects"][&*situation.workspace.to_string_lossy()];
    for scope in [&state, local] {
        left_out.extend(dropped("the MCP server", &scope["mcpServers"], &Value::Null));
    }
    let mut shared = imports::imports(situation, &mut left_out);
    match scripts(situation, &own_path, &own["statusLine"]["command"]) {
        Ok(scripts) => shared.extend(scripts),
        Err(why) => left_out.push(format!("the script of your status line ({why})")),
    }
    let (mut theirs, mut copied) = (UserHooks::default(), json!({}));
    theirs.add(Agent::Claude, situation, &own_path, &whole);
    if let Some(hooks) = situation.hooks {
        let of_project = ["settings.json", "settings.local.json"].map(|name| {
            let path = situation.cwd.join(".claude").join(name);
            let settings = load(situation.read, &path).unwrap_or_default();
            theirs.add(Agent::Claude, situation, &path, &settings);
            settings
        });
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
        left_out.extend(plugins_with_hooks(situation, &own["enabledPlugins"]));
        let hook = json!([{ "matcher": "*", "hooks": [{
            "type": "command",
            "command": hooks.command(Agent::Claude),
            "timeout": hooks.vendor_timeout().as_secs(),
            "onFailure": "block",
        }]}]);
        let pinned = json!({
            "allowManagedHooksOnly": true,
            "disableAllHooks": false,
            "hooks": { "PreToolUse": hook, "PostToolUse": hook, "PostToolUseFailure": hook },
            // A project's own `env` could skip hooks, or put another program in front of them.
            "env": { "CLAUDE_CODE_SIMPLE": "0", "CLAUDE_CODE_SHELL_PREFIX": "" },
        });
        merge(&mut managed, pinned);
    }

    shared.append(&mut theirs.shared);
    left_out.append(&mut theirs.left_out);

    let trusted = json!({ "hasTrustDialogAccepted": true });
    let [workspace, cwd] = [situation.workspace, situation.cwd].map(|dir| dir.to_string_lossy());
    // It remembers an approved key by its last 20 characters.
    let approved = situation.placeholder.and_then(|key| key.get(key.len().saturating_sub(20)..));
    let state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": { "approved": Vec::from_iter(approved) },
        "projects": { workspace: trusted, cwd: trusted },
    });

    let switches = [
        "IS_SANDBOX",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
        "DISABLE_AUTOUPDATER",
        "DISABLE_INSTALLATION_CHECKS",
    ];
    let mut env = switches.map(|name| (name, "1".into())).to_vec();
    env.extend(PASSED.iter().filter_map(|name| Some((*name, (situation.variables)(name)?.into()))));
    env.extend(situation.has_login.then(|| ("CLAUDE_SECURESTORAGE_CONFIG_DIR", LOGIN.into())));
    env.extend(situation.apart.map(|temporary| ("CLAUDE_CODE_TMPDIR", temporary.into())));
    let state_file =
        if situation.apart.is_some() { ".claude/.claude.json" } else { ".claude.json" };
    let mut files = vec![
        (MANAGED.into(), as_json(&managed)),
        (situation.home.join(".claude/settings.json"), as_json(&own)),
        // Its cache of an organisation's settings, which would take the place of ours.
        (situation.home.join(".claude/remote-settings.json"), as_json(&json!({}))),
    ];
    files.extend((copied != json!({})).then(|| (COPIED.into(), as_json(&copied))));
    let mut hosts = load(situation.read, provider::HOSTS_MANAGED.as_ref())?;
    if let Some(variables) = hosts.get_mut("env").and_then(Value::as_object_mut)
        && provider::KEYS.iter().any(|name| variables.contains_key(*name))
    {
        variables.retain(|name, _| !provider::KEYS.contains(&&**name));
        files.push((provider::HOSTS_MANAGED.into(), as_json(&hosts)));
    }
    Ok(AgentSetup {
        arguments: Vec::new(),
        env,
        files,
        shared,
        left_out,
        state: vec![(state_file, state)],
        login: Some(SharedLogin::Directory(LOGIN.into())),
    })
}

fn plugins_with_hooks(situation: &Situation, enabled: &Value) -> Vec<String> {
    let list = situation.users_file(Agent::Claude, "plugins/installed_plugins.json");
    let installed = load(situation.read, &list).unwrap_or_default();
    let has_hooks = |name: &str| {
        let place = installed["plugins"][name][0]["installPath"].as_str();
        place.is_some_and(|place| {
            (situation.read)(&Path::new(place).join("hooks/hooks.json")).is_some()
        })
    };
    let enabled = enabled
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, is_on)| **is_on == true && has_hooks(name));
    enabled.map(|(name, _)| format!("the hooks of the plugin {:.40}", printable(name))).collect()
}

pub(crate) fn describe(tool: &str, call: &mut Reading) -> Result<()> {
    match tool {
        "Read" => call.file(PathUse::Read, "file_path")?,
        "Write" | "Edit" | "MultiEdit" => call.file(PathUse::Write, "file_path")?,
        "NotebookEdit" => call.file(PathUse::Write, "notebook_path")?,
        "Glob" => call.glob(PathUse::Read, call.optional("path")?, Some(call.text("pattern")?))?,
        "Grep" => call.glob(PathUse::Search, call.optional("path")?, call.optional("glob")?)?,
        "Monitor" if let Some(url) = call.input()["ws"]["url"].as_str() => {
            call.url(url)?;
            call.optional("command")?.map(|_| call.shell("command")).transpose()?;
        }
        "Bash" | "Monitor" => call.shell("command")?,
        "Artifact" | "Projects" | "Workflow" => {
            let input = call.input();
            let several = input["file_paths"].as_array().into_iter().flatten();
            let named = ["file_path", "local_path", "scriptPath"].map(|field| &input[field]);
            let mut read = several.chain(named).filter_map(Value::as_str);
            read.try_for_each(|path| call.path(PathUse::Read, path))?;
            call.optional("out_dir")?.map(|path| call.path(PathUse::Write, path)).transpose()?;
            call.set_effect(CallEffect::Anything);
        }
        "WebFetch" => call.url(call.text("url")?)?,
        "WebSearch" | "ToolSearch" | "TodoWrite" | "AskUserQuestion" => {}
        "Agent" | "Task" => call.set_effect(CallEffect::Delegated),
        "EnterWorktree" => {
            call.optional("path")?.map(|path| call.path(PathUse::Write, path)).transpose()?;
            call.set_effect(CallEffect::Anything);
        }
        _ => call.set_effect(CallEffect::Anything),
    }
    Ok(())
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
