use super::*;

fn words(text: &str) -> Vec<OsString> {
    text.split_whitespace().map(Into::into).collect()
}

/// Its hosts and then its keys.
fn reach(agent: Agent, variables: &[(&str, &str)], has_login: bool) -> Result<String> {
    let get = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.to_owned());
    let ProviderAccess { api, login_hosts, keys } = agent.reach(&get, has_login)?;
    let hosts = [api].into_iter().chain(login_hosts).map(|host| host.to_string());
    Ok(hosts.chain(keys.iter().map(ToString::to_string)).collect::<Vec<_>>().join(" "))
}

fn agent_setup(agent: Agent, arguments: &str, files: &[(&str, &str)]) -> Result<AgentSetup> {
    agent.agent_setup(&Situation {
        apart: None,
        arguments: &words(arguments),
        variables: &|_| None,
        read: &|path| Some(files.iter().find(|(name, _)| path == Path::new(name))?.1.into()),
        is_there: &|_| false,
        home: "/h".as_ref(),
        workspace: "/w".as_ref(),
        cwd: "/w".as_ref(),
        placeholder: Some("held"),
        has_login: false,
        hooks: Some(Hooks {
            program: "/run/sandkeep-agent/sandkeep",
            guard: ([127, 0, 0, 1], 9).into(),
            approval: Duration::from_secs(45),
        }),
    })
}

fn file(agent_setup: &AgentSetup, path: &str) -> String {
    let (_, content) = agent_setup.files.iter().find(|(at, _)| at.starts_with(path)).unwrap();
    String::from_utf8(content.clone()).unwrap()
}

#[test]
fn an_agent_is_known_by_its_file_name_or_its_package() {
    for (command, expected) in [
        ("claude -p x", Some((Agent::Claude, 1))),
        ("./bin/codex exec", Some((Agent::Codex, 1))),
        ("npx -y @google/gemini-cli@latest -p x", Some((Agent::Gemini, 3))),
        ("npx @openai/codex-sdk", None),
        ("echo claude", None),
        ("", None),
    ] {
        assert_eq!(Agent::of_command(&words(command)), expected, "{command}");
    }
}

#[test]
fn each_provider_gets_exactly_its_own_hosts_and_keys() {
    let keys = [("ANTHROPIC_API_KEY", "a"), ("OPENAI_API_KEY", "o"), ("GEMINI_API_KEY", "g")];
    assert_eq!(
        Agent::ALL.map(|agent| reach(agent, &keys, true).unwrap()),
        [
            "api.anthropic.com:443 ANTHROPIC_API_KEY",
            "api.openai.com:443 OPENAI_API_KEY",
            "generativelanguage.googleapis.com:443 GEMINI_API_KEY",
        ]
    );
    assert_eq!(
        Agent::ALL.map(|agent| reach(agent, &[], true).unwrap()),
        [
            "api.anthropic.com:443 claude.ai:443 platform.claude.com:443",
            "api.openai.com:443 auth.openai.com:443 chatgpt.com:443",
            "generativelanguage.googleapis.com:443 accounts.google.com:443 \
             cloudcode-pa.googleapis.com:443 oauth2.googleapis.com:443 www.googleapis.com:443",
        ]
    );
}

#[test]
fn a_base_url_takes_the_place_of_the_providers_hosts() {
    let at = |url| reach(Agent::Claude, &[("ANTHROPIC_BASE_URL", url)], false);
    assert_eq!(at("https://gateway.test/v1").unwrap(), "gateway.test:443");
    assert_eq!(at("http://localhost:81").unwrap(), "localhost:81");
    assert!(at("http://[::1]:81").unwrap().ends_with(":81"));
    assert!(at("https://me:pw@gateway.test").unwrap_err().message.contains("ANTHROPIC_BASE_URL"));
}

#[test]
fn prompts_are_off_unless_the_user_has_chosen() {
    let added = |agent, arguments| agent_setup(agent, arguments, &[]).unwrap().arguments.len();
    assert_eq!([added(Agent::Codex, "exec go"), added(Agent::Gemini, "-p mcp")], [1, 1]);
    assert_eq!([added(Agent::Codex, "-a never"), added(Agent::Codex, "exec -- -a")], [0, 1]);
    assert_eq!([added(Agent::Gemini, "--approval-mode=plan"), added(Agent::Gemini, "mcp")], [0, 0]);
}

#[test]
fn the_users_settings_come_along_without_their_tokens() {
    let json = "\u{feff}{ // mine\r\n\"model\": \"kept\", \"apiKeyHelper\": \"echo hush\",
        \"env\": {\"MY_TOKEN\": \"hush\", \"DB\": \"pg://a:hush@b/\", \"MAX_TOKENS\": \"9000\"},
        \"mcpServers\": {\"a\": {\"args\": [\"hush\"]}}}";
    let toml = "model = 'kept'\nlimit = 9000\n[projects.'/hush']\ntrust_level = 'trusted'
        [model_providers.a]\nexperimental_bearer_token = 'hush'\nhttp_headers = {a = 'hush'}";
    for (agent, path, content) in [
        (Agent::Claude, "/h/.claude/settings.json", json),
        (Agent::Codex, "/h/.codex/config.toml", toml),
        (Agent::Gemini, "/h/.gemini/settings.json", json),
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
    for (agent, path) in [(Agent::Codex, codex), (Agent::Gemini, "/h/.gemini")] {
        let inside = file(&agent_setup(agent, "", &files).unwrap(), path);
        assert!(inside.contains("theirs") && inside.contains("guard hook"), "{inside}");
    }
}

#[test]
fn the_hook_outlasts_an_approval_and_the_vendor_outlasts_the_hook() {
    for (agent, path, timeout) in [
        (Agent::Claude, "/etc", "\"timeout\": 195,"),
        (Agent::Codex, "/etc", "timeout = 195\n"),
        (Agent::Gemini, "/h", "\"timeout\": 195000,"),
    ] {
        let inside = file(&agent_setup(agent, "", &[]).unwrap(), path);
        assert!(inside.contains("--deadline 165s || {") && inside.contains(timeout), "{inside}");
    }
}
