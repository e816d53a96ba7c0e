use super::*;

fn words(text: &str) -> Vec<OsString> {
    text.split_whitespace().map(Into::into).collect()
}

fn agent_setup(agent: &str, arguments: &str, files: &[(&str, &str)]) -> Result<AgentSetup> {
    Situation {
        agent: &Agent::built_in(agent)?,
        variable_names: &[],
        mcp_servers: &[],
        apart: None,
        arguments: &words(arguments),
        variables: &|_| None,
        read: &|path| Some(files.iter().find(|(name, _)| path == Path::new(name))?.1.into()),
        own_file: &|path| {
            (files.iter().any(|(name, _)| path == Path::new(name)) && !path.starts_with("/w"))
                .then(|| path.into())
        },
        is_there: &|path| files.iter().any(|(name, _)| Path::new(name).starts_with(path)),
        list: &|at| {
            let all = files.iter().map(|(name, _)| PathBuf::from(name));
            all.filter(|path| path.parent() == Some(at)).collect()
        },
        is_passed: &|_| false,
        provider: &ProviderAccess::default(),
        home: "/h".as_ref(),
        workspace: "/w".as_ref(),
        cwd: "/w".as_ref(),
        placeholder: Some("held"),
        login: None,
        hooks: Some(Hooks {
            program: "/run/sandkeep-agent/sandkeep",
            guard: ([127, 0, 0, 1], 9).into(),
            approval: Duration::from_secs(45),
        }),
    }
    .agent_setup()
}

fn file(agent_setup: &AgentSetup, path: &str) -> String {
    let (_, content) = agent_setup.files.iter().find(|(at, _)| at.starts_with(path)).unwrap();
    String::from_utf8(content.clone()).unwrap()
}

#[test]
fn prompts_are_off_unless_the_user_has_chosen() {
    let added = |agent, arguments| agent_setup(agent, arguments, &[]).unwrap().arguments.len();
    assert_eq!([added("codex", "exec go"), added("gemini", "-p mcp")], [1, 1]);
    assert_eq!([added("codex", "-a never"), added("codex", "exec -- -a")], [0, 1]);
    assert_eq!([added("gemini", "--approval-mode=plan"), added("gemini", "mcp")], [0, 0]);
}

#[test]
fn the_users_settings_come_along_without_their_tokens() {
    let json = "\u{feff}{ // mine\r\n\"model\": \"kept\", \"apiKeyHelper\": \"echo hush\",
        \"env\": {\"MY_TOKEN\": \"hush\", \"DB\": \"pg://a:hush@b/\", \"MAX_TOKENS\": \"9000\"},
        \"mcpServers\": {\"a\": {\"args\": [\"hush\"]}}}";
    let toml = "model = 'kept'\nlimit = 9000\n[projects.'/hush']\ntrust_level = 'trusted'
        [model_providers.a]\nexperimental_bearer_token = 'hush'\nhttp_headers = {a = 'hush'}";
    for (agent, path, content) in [
        ("claude", "/h/.claude/settings.json", json),
        ("codex", "/h/.codex/config.toml", toml),
        ("gemini", "/h/.gemini/settings.json", json),
    ] {
        let inside = file(&agent_setup(agent, "", &[(path, content)]).unwrap(), path);
        assert!(inside.contains("kept") && inside.contains("9000"), "{inside}");
        assert!(!inside.contains("hush"), "{inside}");
        assert!(agent_setup(agent, "", &[(path, "[1")]).unwrap_err().message.contains(path));
    }
}

#[test]
fn the_hosts_managed_settings_stay_beside_ours() {
    let (codex, gemini) = ("/etc/codex/requirements.toml", "/etc/gemini-cli/settings.json");
    let files =
        [(codex, "[[hooks.PreToolUse]]\nmatcher = 'theirs'"), (gemini, r#"{"a":"theirs"}"#)];
    for (agent, path) in [("codex", codex), ("gemini", "/h/.gemini")] {
        let inside = file(&agent_setup(agent, "", &files).unwrap(), path);
        assert!(inside.contains("theirs") && inside.contains("guard hook"), "{inside}");
    }
}

#[test]
fn the_hook_outlasts_an_approval_and_the_vendor_outlasts_the_hook() {
    for (agent, path, timeout) in [
        ("claude", "/etc", "\"timeout\": 195,"),
        ("codex", "/etc", "timeout = 195\n"),
        ("gemini", "/h", "\"timeout\": 195000,"),
    ] {
        let inside = file(&agent_setup(agent, "", &[]).unwrap(), path);
        assert!(inside.contains("--deadline 165s || {") && inside.contains(timeout), "{inside}");
    }
}

#[test]
fn only_the_users_own_files_bring_others_in() {
    let settings = r#"{"statusLine": {"command": "sh \"$HOME/line.sh\" ~/token | ~/bin/tidy"},
        "hooks": {"Stop": [{"hooks": [{"command": ". ~/secrets.sh; notify"}, {"command": "python3 ~/post.py"}]}]}}"#;
    let files = [
        (
            "/h/.claude/CLAUDE.md",
            "\u{feff}@style.md\r\nSee @~/notes.md#top and @/w/a.md, not `@~/token`\n```\n@~/token\n```",
        ),
        ("/h/.claude/style.md", "@CLAUDE.md @deep.md @absent.md"),
        ("/h/.claude/deep.md", ""),
        ("/h/notes.md", "@/w/a.md @token"),
        ("/w/a.md", "@~/token"),
        ("/h/.claude/settings.json", settings),
        (
            "/h/line.sh",
            "source \"$(dirname $0)/lib.sh\"; . ./secrets.sh; grep -E 'API_KEY=|password'",
        ),
        ("/h/lib.sh", ""),
        ("/h/post.py", "TOKEN='hush-hush'"),
        ("/h/bin/tidy", "#!/bin/sh"),
        ("/h/token", "hush"),
        ("/h/secrets.sh", "TOKEN=hush"),
    ];
    let AgentSetup { shared, left_out, .. } = agent_setup("claude", "", &files).unwrap();
    assert_eq!(left_out.len(), 3, "{left_out:?}");
    let expected =
        "line.sh bin/tidy lib.sh .claude/style.md notes.md .claude/CLAUDE.md .claude/deep.md";
    assert_eq!(shared, Vec::from_iter(expected.split(' ').map(|it| Path::new("/h").join(it))));
}

#[test]
fn a_key_in_the_hosts_managed_settings_is_hidden() {
    let path = "/etc/claude-code/managed-settings.json";
    let files = [(path, r#"{"env": {"ANTHROPIC_AUTH_TOKEN": "hush", "A": "kept"}}"#)];
    let inside = file(&agent_setup("claude", "", &files).unwrap(), path);
    assert!(inside.contains("kept") && !inside.contains("hush"));
}

fn json_file(agent_setup: &AgentSetup, path: &str) -> Value {
    serde_json::from_str(&file(agent_setup, path)).unwrap()
}

#[test]
fn a_hook_with_arguments_is_started_by_ours_with_each_as_it_was() {
    let path = "/h/.qwen/settings.json";
    let handler = json!({ "command": "check", "args": ["two words"], "shell": "bash" });
    let settings =
        json!({ "hooks": { "PreToolUse": [{ "matcher": "bare" }, { "hooks": [handler] }] } });
    let setup = agent_setup("qwen", "", &[(path, &settings.to_string())]).unwrap();
    assert_eq!(setup.user_hooks, 1);
    let copied = &json_file(&setup, path)["hooks"]["PreToolUse"][0]["hooks"][0];
    assert_eq!([&copied["command"], &copied["shell"]], ["/bin/sh", "bash"]);
    let arguments = copied["args"].as_array().unwrap();
    assert!(arguments[1].as_str().unwrap().ends_with(r#"--agent qwen --deadline 165s -- "$@""#));
    assert_eq!(arguments[2..], ["sh", "check", "two words"]);
}

#[test]
fn a_hook_file_loses_a_hook_with_a_token_unless_the_project_has_it_anyway() {
    let hooks = r#"{"hooks": {"Stop": [{"bash": "TOKEN=hush-hush notify"}, {"bash": "kept"}]}}"#;
    let own = agent_setup("copilot", "", &[("/h/.copilot/hooks/a.json", hooks)]).unwrap();
    assert_eq!(own.left_out, ["a Stop hook of yours (it seems to hold a token)"]);
    assert_eq!(
        json_file(&own, "/h/.copilot/hooks/a.json")["hooks"]["Stop"],
        json!([{ "bash": "kept" }])
    );
    let projects = agent_setup("copilot", "", &[("/w/.github/hooks/a.json", hooks)]).unwrap();
    assert_eq!((projects.user_hooks, projects.left_out.len()), (2, 0));
}

#[test]
fn the_user_is_told_of_each_setting_that_stays_outside() {
    let line = |command: &str| json!({ "statusLine": { "command": command } }).to_string();
    let (claude, aider) = ("/h/.claude/settings.json", "/h/.aider.conf.yml");
    for (agent, path, content, expected) in [
        (
            "claude",
            claude,
            &*line("TOKEN=hush-hush show"),
            "your status line (it seems to hold a token)",
        ),
        (
            "claude",
            claude,
            &line("sh ~/show.sh"),
            "the script of your status line (it seems to hold a token)",
        ),
        (
            "aider",
            aider,
            "set-env: [A=hush]",
            "your setting set-env (export those variables instead)",
        ),
        (
            "aider",
            aider,
            "lint-cmd: sh ~/show.sh",
            "a script that ~/.aider.conf.yml names (it seems to hold a token)",
        ),
        ("aider", aider, "read: [/h]", "/h (grant it with --read)"),
    ] {
        let files = [(path, content), ("/h/show.sh", "TOKEN='hush-hush'")];
        let setup = agent_setup(agent, "", &files).unwrap();
        assert_eq!(setup.left_out, [expected]);
        assert!(setup.shared.is_empty() && !file(&setup, path).contains("hush"), "{content}");
    }
}

#[test]
fn a_state_file_is_not_written_into_a_directory_that_the_user_shares() {
    let state = |files| agent_setup("opencode", "", files).unwrap().state.len();
    assert_eq!([state(&[]), state(&[("/h/.config/opencode/node_modules/a.js", "")])], [2, 1]);
}
