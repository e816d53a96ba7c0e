use super::*;

const CLAUDE: &str = "/h/.claude/settings.json";
const CODEX: &str = "/h/.codex/config.toml";
const KEYS: &str = "ANTHROPIC_API_KEY=a OPENAI_API_KEY=o GEMINI_API_KEY=g";

/// Its hosts and then its keys, or the error. A variable with `!` before it is passed by the user.
fn reach(command: &str, variables: &str, files: &[(&str, &str)]) -> String {
    let argv = Vec::from_iter(command.split_whitespace().map(OsString::from));
    let agent = crate::Invocation::of(&argv).unwrap().agent;
    let mut all =
        variables.split_whitespace().map(|it| it.trim_matches('!').split_once('=').unwrap());
    let all = Vec::from_iter(&mut all);
    let access = agent.provider(&UserChoices {
        arguments: &argv[1..],
        variables: &|name| Some(all.iter().find(|(key, _)| *key == name)?.1.into()),
        is_passed: &|name| variables.contains(&format!("!{name}=")),
        read: &|path| Some(files.iter().find(|(name, _)| path == Path::new(name))?.1.into()),
        home: "/h".as_ref(),
    });
    access.map_or_else(
        |error| error.message,
        |access| {
            let hosts = access.api.iter().cloned().chain(access.login_hosts(agent, false).unwrap());
            let keys = access.keys.iter().map(|(name, value)| format!("{name}={value}"));
            Vec::from_iter(hosts.map(|host| host.to_string()).chain(keys)).join(" ")
        },
    )
}

#[test]
fn each_vendor_gets_exactly_its_own_hosts_and_keys() {
    assert_eq!(
        Agent::ALL.map(|agent| reach(agent.name(), KEYS, &[])),
        [
            "api.anthropic.com:443 ANTHROPIC_API_KEY=a",
            "api.openai.com:443 OPENAI_API_KEY=o",
            "generativelanguage.googleapis.com:443 GEMINI_API_KEY=g",
        ]
    );
    assert_eq!(
        Agent::ALL.map(|agent| reach(agent.name(), "", &[])),
        [
            "api.anthropic.com:443 claude.ai:443 platform.claude.com:443",
            "api.openai.com:443 auth.openai.com:443 chatgpt.com:443",
            "generativelanguage.googleapis.com:443 accounts.google.com:443 \
             cloudcode-pa.googleapis.com:443 oauth2.googleapis.com:443 www.googleapis.com:443",
        ]
    );
}

#[test]
fn a_base_url_takes_the_place_of_the_vendors_hosts() {
    let at = |url| reach("claude", &format!("ANTHROPIC_BASE_URL={url}"), &[]);
    assert_eq!(at("https://gateway.test/v1"), "gateway.test:443");
    assert_eq!(at("http://localhost:81"), "localhost:81");
    assert!(at("http://[::1]:81").ends_with(":81"));
    assert!(at("https://gateway.test/?key=hush").contains("would see"));
    assert!(at("https://me:pw@gateway.test").contains("ANTHROPIC_BASE_URL"));
}

#[test]
fn claudes_settings_come_before_its_variables_and_the_administrators_before_the_users() {
    let own =
        "\u{feff}{ // OpenRouter\r\n\"env\": {\"ANTHROPIC_BASE_URL\": \"https://own.test/api\",
        \"ANTHROPIC_AUTH_TOKEN\": \"t\", \"ANTHROPIC_API_KEY\": \"\"}}";
    assert_eq!(reach("claude", KEYS, &[(CLAUDE, own)]), "own.test:443 ANTHROPIC_AUTH_TOKEN=t");
    let managed = (
        "/etc/claude-code/managed-settings.json",
        r#"{"env": {"ANTHROPIC_BASE_URL": "https://firm.test"}}"#,
    );
    assert!(reach("claude", KEYS, &[(CLAUDE, own), managed]).starts_with("firm.test:443"));
}

#[test]
fn a_cloud_is_reached_or_refused_by_name_and_never_replaced_by_the_vendor() {
    let with = |command, more: &str| reach(command, &format!("{KEYS} {more}"), &[]);
    assert_eq!(
        with("claude", "CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=eu-west-1 AWS_BEARER_TOKEN_BEDROCK=b"),
        "bedrock-runtime.eu-west-1.amazonaws.com:443 AWS_BEARER_TOKEN_BEDROCK=b"
    );
    assert!(
        with("claude", "CLAUDE_CODE_USE_BEDROCK=1 AWS_REGION=a.test/ AWS_BEARER_TOKEN_BEDROCK=b")
            .contains("no region")
    );
    assert!(with("claude", "CLAUDE_CODE_USE_BEDROCK=true").contains("Amazon Bedrock"));
    assert!(with("claude", "CLAUDE_CODE_USE_VERTEX=1").contains("Vertex AI"));
    assert!(with("gemini", "GOOGLE_GENAI_USE_VERTEXAI=true").contains("Vertex AI"));
    assert!(with("claude", "CLAUDE_CODE_USE_VERTEX=0").starts_with("api.anthropic.com"));
    assert_eq!(with("claude", "!CLAUDE_CODE_USE_VERTEX=1"), "");
    let in_settings = [(CLAUDE, r#"{"env": {"CLAUDE_CODE_USE_FOUNDRY": 1}}"#)];
    assert!(reach("claude", KEYS, &in_settings).contains("Microsoft Foundry"));
    let in_settings =
        [("/h/.gemini/settings.json", r#"{"security": {"auth": {"selectedType": "vertex-ai"}}}"#)];
    assert!(reach("gemini", KEYS, &in_settings).contains("Vertex AI"));
}

#[test]
fn codexs_provider_is_chosen_by_its_config_then_its_profile_then_its_arguments() {
    let config = "model_provider = 'a'
        [model_providers]
        a = {base_url = 'https://a.test/v1', env_key = 'A_KEY', env_http_headers = {X = 'X_KEY'}}
        b = {base_url = 'https://b.test', experimental_bearer_token = 'b', http_headers = {X-Title = 'app', Api-Key = 'h'}}
        c = {base_url = 'https://c.test', requires_openai_auth = true}
        q = {base_url = 'https://q.test', query_params = {api_key = 'q'}}
        d = {base_url = 'https://d.test', auth = {command = 'sign-in'}}";
    let files = [(CODEX, config), ("/h/.codex/work.config.toml", "model_provider = 'b'")];
    let with = |arguments| {
        reach(&format!("codex {arguments}"), &format!("{KEYS} A_KEY=a X_KEY=x"), &files)
    };
    assert_eq!(with("exec go"), "a.test:443 A_KEY=a X_KEY=x");
    assert_eq!(with("exec -- -p work"), "a.test:443 A_KEY=a X_KEY=x");
    assert_eq!(with("-p work"), "b.test:443 CODEX_PROVIDER_TOKEN=b CODEX_PROVIDER_HEADER_0=h");
    assert_eq!(with("--profile=work -c model_provider=c"), "c.test:443 OPENAI_API_KEY=o");
    assert_eq!(with("-cmodel_provider=\"openai\""), "api.openai.com:443 OPENAI_API_KEY=o");
    assert_eq!(with("--oss"), "localhost:11434");
    assert!(with("-c model_provider=q").contains("query_params"));
    assert!(with("-c model_provider=d").contains("`auth`"));
    assert!(with("-c model_provider=e").contains("no `base_url`"));
    assert!(reach("codex", KEYS, &files).contains("A_KEY"));
}
