use super::*;

const CLAUDE: &str = "/h/.claude/settings.json";
const CODEX: &str = "/h/.codex/config.toml";
const KEYS: &str = "ANTHROPIC_API_KEY=a OPENAI_API_KEY=o GEMINI_API_KEY=g";

/// Its hosts and then its keys, or the error. A variable with `!` before it is passed by the user.
fn reach(command: &str, variables: &str, files: &[(&str, &str)]) -> String {
    let argv = Vec::from_iter(command.split_whitespace().map(OsString::from));
    let agent = &Agent::built_in(argv[0].to_str().unwrap()).unwrap();
    let mut all =
        variables.split_whitespace().map(|it| it.trim_matches('!').split_once('=').unwrap());
    let all = Vec::from_iter(&mut all);
    let access = UserChoices {
        agent,
        variable_names: &Vec::from_iter(all.iter().map(|it| it.0.to_owned())),
        arguments: &argv[1..],
        variables: &|name| Some(all.iter().find(|(key, _)| *key == name)?.1.into()),
        is_passed: &|name| variables.contains(&format!("!{name}=")),
        read: &|path| Some(files.iter().find(|(name, _)| path == Path::new(name))?.1.into()),
        list: &|at| {
            files
                .iter()
                .map(|it| PathBuf::from(it.0))
                .filter(|it| it.parent() == Some(at))
                .collect()
        },
        home: "/h".as_ref(),
    }
    .provider();
    access.map_or_else(
        |error| error.message,
        |access| {
            let keys = access.keys.iter().map(|Key { variable, source, .. }| match source {
                KeySource::Text(value) | KeySource::Command(value) => format!("{variable}={value}"),
                KeySource::Aws { keys, region } => {
                    format!("signed:{}:{region}", keys.access_key_id)
                }
                KeySource::AwsProfile { profile, region } => format!("exported:{profile}:{region}"),
                KeySource::Google(_) => format!("{variable}=google"),
            });
            let told = format!("{:?} {:?}", access.env, access.settings);
            assert!(!told.contains("hush"), "{told}");
            Vec::from_iter(
                hosts(&access.traffic)
                    .iter()
                    .map(ToString::to_string)
                    .chain(keys)
                    .chain(access.left_out.clone()),
            )
            .join(" ")
        },
    )
}

#[test]
fn each_vendor_gets_exactly_its_own_hosts_and_keys() {
    assert_eq!(
        ["claude", "codex", "gemini"].map(|agent| reach(agent, KEYS, &[])),
        [
            "api.anthropic.com:443 ANTHROPIC_API_KEY=a",
            "api.openai.com:443 OPENAI_API_KEY=o",
            "generativelanguage.googleapis.com:443 GEMINI_API_KEY=g",
        ]
    );
    assert_eq!(reach("claude", "", &[]), "api.anthropic.com:443");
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
        "bedrock-runtime.eu-west-1.amazonaws.com:443 bedrock.eu-west-1.amazonaws.com:443 AWS_BEARER_TOKEN_BEDROCK=b"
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

#[test]
fn aws_keys_come_from_the_variables_the_profile_or_the_cli() {
    let files = [
        (
            "/h/.aws/credentials",
            "\u{feff}[default]\r\naws_access_key_id = FILE\r\naws_secret_access_key=hush\r\n",
        ),
        (
            "/h/.aws/config",
            "# mine\n[profile work]\nsso_session = firm\nregion = eu-west-2\n[default]\nregion=eu-west-1",
        ),
    ];
    let with = |more: &str| {
        reach("claude", &format!("CLAUDE_CODE_USE_BEDROCK=1 {more}"), &files)
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!(with(""), "signed:FILE:eu-west-1");
    assert_eq!(
        with("AWS_ACCESS_KEY_ID=ENV AWS_SECRET_ACCESS_KEY=hush AWS_REGION=us-west-2"),
        "signed:ENV:us-west-2"
    );
    assert_eq!(with("AWS_PROFILE=work"), "exported:work:eu-west-2");
    assert_eq!(with("!AWS_PROFILE=work"), "");
}

#[test]
fn vertex_is_reached_in_each_region_that_the_user_has_named() {
    let path = "/h/.config/gcloud/application_default_credentials.json";
    let user = r#"{"type": "authorized_user", "client_id": "a", "client_secret": "hush", "refresh_token": "hush"}"#;
    let variables =
        "CLAUDE_CODE_USE_VERTEX=1 CLOUD_ML_REGION=global VERTEX_REGION_CLAUDE_A=europe-west1";
    assert_eq!(
        reach("claude", variables, &[(path, user)]),
        "europe-west1-aiplatform.googleapis.com:443 aiplatform.googleapis.com:443 ANTHROPIC_AUTH_TOKEN=google"
    );
    assert!(
        reach("claude", variables, &[(path, r#"{"type": "external_account"}"#)])
            .contains("external_account")
    );
}

#[test]
fn an_agent_with_many_providers_reaches_those_that_the_user_has_set_up() {
    assert_eq!(reach("pi", "GROQ_API_KEY=g", &[]), "api.groq.com:443 GROQ_API_KEY=g");
    assert_eq!(
        reach("aider --openai-api-base http://localhost:81", "OPENAI_API_KEY=o", &[]),
        "localhost:81 OPENAI_API_KEY=o"
    );
    assert_eq!(
        reach(
            "copilot",
            "COPILOT_OFFLINE=false GH_TOKEN=a COPILOT_GITHUB_TOKEN=b COPILOT_PROVIDER_BASE_URL=https://a.test",
            &[]
        ),
        "a.test:443"
    );
    let config = r#"{"provider": {"firm": {"options": {"baseURL": "https://a.test/v1", "apiKey": "{env:MINE}",},},
        "anthropic": {"options": {"baseURL": "https://b.test"}}}}"#;
    let auth = r#"{"groq": {"type": "api", "key": "hush2"}, "openai": {"type": "oauth", "refresh": "hush"}, "odd": {"key": "hush"}}"#;
    let files = [
        ("/h/.config/opencode/opencode.jsonc", config),
        ("/h/.local/share/opencode/auth.json", auth),
    ];
    let reached = reach("opencode", "MINE=hush1 ANTHROPIC_API_KEY=a", &files);
    let expected = "b.test:443 api.groq.com:443 a.test:443 ANTHROPIC_API_KEY=a KEY_OPENCODE_GROQ_0=hush2 KEY_OPENCODE_FIRM_0=hush1 ";
    assert!(
        reached.starts_with(expected)
            && reached.contains("for openai")
            && reached.contains("for odd"),
        "{reached}"
    );
    let qwen = r#"{"env": {"K": "hush"}, "modelProviders": {"openai": [{"id": "m", "envKey": "K", "baseUrl": "https://a.test"}]}}"#;
    assert_eq!(reach("qwen", "", &[("/h/.qwen/settings.json", qwen)]), "a.test:443 K=hush");
    let aider = [(
        "/h/.aider.conf.yml",
        "# mine\r\nopenai-api-key: hush\r\nopenai-api-base: https://a.test\r\n",
    )];
    assert_eq!(reach("aider", "", &aider), "a.test:443 KEY_AIDER_OPENAI_0=hush");
}

#[test]
fn an_administrators_drop_in_and_aiders_own_variable_come_before_the_users_file() {
    let drop_in = (
        "/etc/claude-code/managed-settings.d/10-firm.json",
        r#"{"env": {"ANTHROPIC_BASE_URL": "https://firm.test"}}"#,
    );
    assert_eq!(reach("claude", "ANTHROPIC_BASE_URL=https://own.test", &[drop_in]), "firm.test:443");
    let file = [("/h/.aider.conf.yml", "openai-api-base: https://file.test")];
    assert_eq!(reach("aider", "AIDER_OPENAI_API_BASE=https://own.test", &file), "own.test:443");
    assert_eq!(reach("aider", "OPENAI_API_BASE=https://own.test", &file), "file.test:443");
    assert_eq!(
        reach(
            "pi",
            "",
            &[("/h/.pi/agent/auth.json", r#"{"a/b": {"type": "oauth", "access": "hush"}}"#)]
        ),
        "pi would have no provider without your login or key for a/b (Sandkeep cannot keep this agent's OAuth logins outside)"
    );
}

#[test]
fn a_key_from_a_file_or_a_command_is_fetched_outside() {
    let opencode = |key: &str| {
        let config = format!(
            r#"{{"provider": {{"a": {{"options": {{"baseURL": "https://a.test", "apiKey": "{key}"}}}}}}}}"#
        );
        reach("opencode", "", &[("/h/.config/opencode/opencode.json", &config)])
    };
    assert!(
        opencode("{file:~/key}").starts_with("a.test:443 KEY_OPENCODE_A_0=key=$(cat '/h/key')")
    );
    assert!(opencode("{file:key}").contains("cat '/h/.config/opencode/key'"));
    assert!(opencode("{env:UNSET}").contains("its variable is not set"));
    let models = r#"{"providers": {"a": {"baseUrl": "https://a.test", "apiKey": "!pass $HOME"}}}"#;
    assert_eq!(
        reach("pi", "HOME=/h", &[("/h/.pi/agent/models.json", models)]),
        "a.test:443 KEY_PI_A_0=pass $HOME"
    );
}

#[test]
fn a_gateway_in_front_of_a_cloud_gets_its_own_token_and_none_of_the_clouds() {
    let clouds = "AWS_REGION=eu-west-1 AWS_BEARER_TOKEN_BEDROCK=hush ANTHROPIC_AUTH_TOKEN=t";
    for cloud in ["BEDROCK", "VERTEX"] {
        let variables = format!(
            "{clouds} CLAUDE_CODE_USE_{cloud}=1 CLAUDE_CODE_SKIP_{cloud}_AUTH=1 ANTHROPIC_{cloud}_BASE_URL=https://firm.test"
        );
        assert_eq!(reach("claude", &variables, &[]), "firm.test:443 ANTHROPIC_AUTH_TOKEN=t");
    }
}

#[test]
fn gemini_reaches_vertex_with_a_key_or_as_the_user_has_granted() {
    let with = |more| reach("gemini", &format!("GOOGLE_GENAI_USE_VERTEXAI=true {more}"), &[]);
    assert_eq!(with("GOOGLE_API_KEY=k"), "aiplatform.googleapis.com:443 GOOGLE_API_KEY=k");
    assert_eq!(
        with("GOOGLE_API_KEY=k GOOGLE_VERTEX_BASE_URL=https://firm.test"),
        "firm.test:443 GOOGLE_API_KEY=k"
    );
    assert_eq!(with("GOOGLE_API_KEY=k !GOOGLE_APPLICATION_CREDENTIALS=/h/own.json"), "");
}

#[test]
fn settings_are_read_from_a_directory_that_was_moved_by_an_absolute_path() {
    let files = [("/moved/settings.json", r#"{"env": {"ANTHROPIC_BASE_URL": "https://a.test"}}"#)];
    assert_eq!(reach("claude", "CLAUDE_CONFIG_DIR=/moved", &files), "a.test:443");
    assert_eq!(reach("claude", "CLAUDE_CONFIG_DIR=moved", &files), "api.anthropic.com:443");
}

#[test]
fn only_the_secret_headers_of_a_provider_become_keys() {
    let models = r#"{"providers": {"a": {"baseUrl": "https://a.test", "headers": {
        "X-Api-Key": "hush", "X-Team": "blue", "X-Token": "${UNSET}"}}}}"#;
    assert_eq!(
        reach("pi", "", &[("/h/.pi/agent/models.json", models)]),
        "a.test:443 KEY_PI_A_0=hush"
    );
}

#[test]
fn no_command_is_run_for_a_providers_address() {
    let models = r#"{"providers": {"a": {"baseUrl": "!cat address", "apiKey": "k"}}}"#;
    let refusal = reach("pi", "", &[("/h/.pi/agent/models.json", models)]);
    assert!(refusal.ends_with("(write its address in the settings themselves)"), "{refusal}");
}

#[test]
fn a_mistake_in_yaml_is_named_by_its_line_and_not_quoted() {
    let refusal =
        reach("aider", "", &[("/h/.aider.conf.yml", "model: a\nopenai-api-key: hush: x\n")]);
    assert!(
        refusal.ends_with("it is no YAML, at line 2") && !refusal.contains("hush"),
        "{refusal}"
    );
}

#[test]
fn a_login_goes_to_the_users_gateway_in_place_of_the_vendor() {
    let agent = Agent::built_in("claude").unwrap();
    let traffic = |mut access: ProviderAccess| {
        access.use_login(&agent);
        Vec::from_iter(access.traffic.iter().map(ToString::to_string))
    };
    assert_eq!(traffic(ProviderAccess::default())[0], "POST api.anthropic.com:443/v1/messages");
    assert_eq!(traffic(ProviderAccess::at("https://firm.test", "").unwrap()), ["firm.test:443"]);
}
