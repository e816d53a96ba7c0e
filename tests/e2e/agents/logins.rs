//! Logins and cloud credentials stay outside, and Sandkeep renews them. The vendors' hosts are mocks.

use sandkeep_testkit::{MockModel, MockVendors};
use sandkeep_tests::{Value, World, cases, json};

use super::home::stand_in;
use super::{ALL, Cli, model_and_clis};

cases![
    claudes_login_is_renewed_once_for_all_sandboxes,
    codexs_login_is_renewed_once_for_all_sandboxes: EMBEDDED_ONLY,
    geminis_login_is_renewed_once_for_all_sandboxes: EMBEDDED_ONLY,
    a_login_reaches_no_connector_until_that_is_granted: EMBEDDED_ONLY,
    a_login_is_made_by_the_vendors_program_and_a_spent_one_says_what_to_do: EMBEDDED_ONLY,
    bedrock_requests_are_signed_outside: EMBEDDED_ONLY,
    vertex_gets_a_token_that_the_agent_never_has: EMBEDDED_ONLY,
    a_key_helper_runs_outside_and_secret_headers_stay_there: EMBEDDED_ONLY,
];

/// Its claims are `{"exp":1,"https://api.openai.com/auth":{"chatgpt_plan_type":"plus"}}`.
const EXPIRED_JWT: &str = "e30.eyJleHAiOjEsImh0dHBzOi8vYXBpLm9wZW5haS5jb20vYXV0aCI6eyJjaGF0Z3B0X3BsYW5fdHlwZSI6InBsdXMifX0.hush";
const SEARCH: &str = "env; grep -rhs 'hus[h]' ~ /run /etc/claude-code /proc/[0-9]*/environ";

/// No variable names a key or a provider, and the vendors' hosts are behind the user's proxy.
pub fn vendors(w: &mut World) -> Option<(MockModel, MockVendors)> {
    let model = model_and_clis(w)?;
    let vendors = MockVendors::start(&model);
    let urls = ["ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"];
    ALL.map(Cli::key_variable).into_iter().chain(urls).for_each(|name| w.set(name, ""));
    w.write("../ca.pem", std::fs::read(vendors.ca_file()).unwrap());
    w.set("SSL_CERT_FILE", "$TOP/home/ca.pem");
    w.set("HTTPS_PROXY", &vendors.url());
    Some((model, vendors))
}

/// As the vendor's program writes it, with an access token that has expired.
fn login_file(cli: Cli) -> (&'static str, Value) {
    match cli {
        Cli::Claude => (
            ".credentials.json",
            json!({ "claudeAiOauth": {
                "accessToken": "hush-old", "refreshToken": "hush-refresh-0", "expiresAt": 1,
                "scopes": ["user:inference", "user:profile", "user:mcp_servers"], "subscriptionType": "max",
            }}),
        ),
        Cli::Codex => (
            "auth.json",
            json!({ "auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": {
                "id_token": EXPIRED_JWT, "access_token": EXPIRED_JWT, "refresh_token": "hush-refresh-0", "account_id": "account",
            }}),
        ),
        Cli::Gemini => (
            "oauth_creds.json",
            json!({
                "access_token": "hush-old", "refresh_token": "hush-refresh-0", "id_token": "hush", "expiry_date": 1, "token_type": "Bearer",
            }),
        ),
    }
}

/// Where the first release kept it.
fn store_login(w: &World, cli: Cli) -> String {
    let (name, content) = login_file(cli);
    w.host(&format!("sandkeep list; mkdir -p $SANDKEEP_HOME/logins/{} ../.codex", cli.name()));
    w.write("../.codex/config.toml", "features.enable_request_compression = false");
    let path = format!("$SANDKEEP_HOME/logins/{}/{name}", cli.name());
    w.host(&format!("echo '{content}' > {path}"));
    path
}

fn is_renewed_once(w: &mut World, cli: Cli, client: &str) {
    let Some((model, vendors)) = vendors(w) else { return };
    let stored = store_login(w, cli);
    let spoil = format!("echo spoilt > ~/.{}/{}", cli.name(), login_file(cli).0);
    model.script(cli.provider(), vec![cli.shell(&format!("{SEARCH}; {spoil}; touch made"))]);
    w.host("mkdir ../second ../third");
    let start = |at| {
        w.spawn(&format!(
            "cd ../{at}; exec sandkeep run --fail-on-denial -- {} </dev/null",
            cli.headless()
        ))
    };
    for run in ["project", "second", "third"].map(start) {
        run.finish().says(MockModel::LAST_WORDS).exits(0);
    }
    let renewals = vendors.token_requests();
    assert!(renewals.len() == 1 && renewals[0].contains(client), "{renewals:?}");
    let result = model.results(cli.provider()).remove(0);
    assert!(
        result.contains("-placeholder") && !result.contains("hush") && w.exists("made"),
        "{result}"
    );
    assert!(w.host(&format!("cat {stored}")).contains("hush-refresh-1"));

    vendors.revoke_access_token();
    cli.play(w, &model, "--fail-on-denial", Vec::new()).exits(0);
    assert_eq!(vendors.token_requests().len(), 2);
    assert_eq!(
        w.host(&format!("stat -c %a {stored}; grep -o hush-refresh-. {stored}")),
        "600\nhush-refresh-2"
    );
    assert!(!format!("{:?}", w.events("--all")).contains("hush-"));
    assert!(vendors.seen().iter().all(|it| !it.target.contains("mcp")), "{:#?}", vendors.seen());
}

fn claudes_login_is_renewed_once_for_all_sandboxes(w: &mut World) {
    is_renewed_once(w, Cli::Claude, "9d1c250a-e61b-44d9-88ed-5944d1962f5e");
}

fn codexs_login_is_renewed_once_for_all_sandboxes(w: &mut World) {
    is_renewed_once(w, Cli::Codex, "app_EMoamEEZ73f0CkXaXp7hrann");
}

fn geminis_login_is_renewed_once_for_all_sandboxes(w: &mut World) {
    is_renewed_once(w, Cli::Gemini, ".apps.googleusercontent.com&client_secret=");
}

fn a_login_reaches_no_connector_until_that_is_granted(w: &mut World) {
    let Some((_model, vendors)) = vendors(w) else { return };
    for (cli, host, path) in [
        (Cli::Codex, "chatgpt.com", "backend-api/ps/mcp"),
        (Cli::Claude, "api.anthropic.com", "api/oauth/claude_cli"),
    ] {
        store_login(w, cli);
        w.host(&format!(
            "sed -i s/refresh-0/refresh-{}/ $SANDKEEP_HOME/logins/*/.*.json || true",
            vendors.token_requests().len()
        ));
        w.set("ANTHROPIC_BASE_URL", "https://api.anthropic.com");
        let name = cli.name();
        let post = format!(
            "curl -sd x -H \"Authorization: Bearer $SANDKEEP_LOGIN_{}\" https://{host}/{path}/echo",
            name.to_uppercase()
        );
        let refused = w.try_run(&format!("--agent {name}"), &post);
        assert!(
            refused.stdout.starts_with("sandkeep: ")
                && vendors.seen().iter().all(|it| !it.target.starts_with(host))
        );
        let answer = w.try_run(&format!("--agent {name} --allow {host}"), &post).ok();
        assert_eq!(answer, r#"{"sent":"Bearer *************"}"#);
    }
    let manual =
        std::fs::read_to_string(sandkeep_tests::repository().join("docs/providers.md")).unwrap();
    let command = manual
        .split("sandkeep run --allow api.anthropic.com")
        .nth(1)
        .unwrap()
        .split("\n```")
        .next()
        .unwrap();
    w.host(&format!("sandkeep run --fail-on-denial --allow api.anthropic.com {command} -p go"));
    assert!(vendors.seen().iter().any(|it| it.target.contains("/v1/mcp_servers")
        && it.headers["authorization"].contains("hush-access")));
}

fn a_login_is_made_by_the_vendors_program_and_a_spent_one_says_what_to_do(w: &mut World) {
    let Some((model, _vendors)) = vendors(w) else { return };
    let spent = login_file(Cli::Claude).1.to_string().replace("refresh-0", "refresh-9");
    stand_in(w, "claude", &format!("echo '{spent}' > $CLAUDE_CONFIG_DIR/.credentials.json"));
    stand_in(w, "codex", r#"echo '{"OPENAI_API_KEY": "hush-key"}' > $CODEX_HOME/auth.json"#);
    stand_in(w, "gemini", "exit 3");
    w.sandkeep("login gemini").says("personal Google accounts").refuses(1, "left no login");
    w.sandkeep("login aider").refuses(2, "keeps no login");
    let before = w.tree("..");
    w.host("sandkeep login claude; sandkeep login codex");
    w.assert_tree("..", &before);

    w.host("rm -r $TOP/stand-ins");
    w.sandkeep("run -- claude -p go").says("run `sandkeep login claude` again").exits(1);
    assert!(
        w.host("cat $SANDKEEP_HOME/logins/claude/.credentials.json").contains("hush-refresh-9")
    );
    Cli::Codex.play(w, &model, "--fail-on-denial", Vec::new()).exits(0);
    assert_eq!(model.asked(Cli::Codex.provider())[0].headers["authorization"], "Bearer hush-key");
    w.host("sandkeep login --forget codex");
    w.sandkeep("run -- codex --version").says("sandkeep login codex").exits(0);
}

fn bedrock_requests_are_signed_outside(w: &mut World) {
    let Some((model, vendors)) = vendors(w) else { return };
    w.set("ANTHROPIC_API_KEY", "hush-key");
    w.set("CLAUDE_CODE_USE_BEDROCK", "1");
    w.set("AWS_PROFILE", "work");
    w.sandkeep("run -- claude -p go").refuses(125, "Amazon Bedrock");
    w.host("mkdir ../.aws bin; printf '[profile work]\\nregion = eu-west-1\\nsso_session = firm\\n' > ../.aws/config");
    stand_in(
        w,
        "aws",
        r#"test "$4" = --profile=work; echo '{"AccessKeyId": "EXPORTED", "SecretAccessKey": "hush-secret", "SessionToken": "hush-session"}'"#,
    );
    // A run could have written this one.
    w.host("printf '#!/bin/sh\\ntouch $HOME/escaped\\n' > bin/aws; chmod +x bin/aws");
    w.set("PATH", "$TOP/home/project/bin:$PATH");
    Cli::Claude.play(w, &model, "--fail-on-denial", vec![Cli::Claude.shell(SEARCH)]).exits(0);
    assert!(!model.results(Cli::Claude.provider())[0].contains("hush") && !w.exists("../escaped"));
    for seen in vendors.seen() {
        assert!(seen.target.contains(".eu-west-1.amazonaws.com/"), "{seen:?}");
        assert!(
            seen.headers["authorization"].starts_with("AWS4-HMAC-SHA256 Credential=EXPORTED/"),
            "{seen:?}"
        );
        assert_eq!(seen.headers["x-amz-security-token"], "hush-session");
    }
    w.set("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key");
    Cli::Claude.play(w, &model, "--fail-on-denial", Vec::new()).exits(0);
    assert_eq!(vendors.seen().pop().unwrap().headers["authorization"], "Bearer bedrock-key");
}

fn vertex_gets_a_token_that_the_agent_never_has(w: &mut World) {
    let Some((model, vendors)) = vendors(w) else { return };
    ALL.into_iter().for_each(|cli| w.set(cli.key_variable(), "hush-key"));
    for pair in "CLAUDE_CODE_USE_VERTEX=1 GOOGLE_GENAI_USE_VERTEXAI=true CLOUD_ML_REGION=us-east5 GOOGLE_CLOUD_LOCATION=us-east5 GOOGLE_CLOUD_PROJECT=firm".split(' ') {
        let (name, value) = pair.split_once('=').unwrap();
        w.set(name, value);
    }
    for cli in ["claude", "gemini"] {
        w.sandkeep(&format!("run -- {cli} -p go")).refuses(125, "Vertex AI");
    }
    let user = json!({ "type": "authorized_user", "client_id": "a", "client_secret": "hush", "refresh_token": "hush-refresh-0", "quota_project_id": "payer" });
    let key = w.host(
        "mkdir -p ../.config/gcloud; openssl genpkey -algorithm RSA 2>/dev/null | tee ../key.pem",
    );
    let robot =
        json!({ "type": "service_account", "client_email": "robot@firm.test", "private_key": key });
    for (cli, credentials) in [(Cli::Claude, user), (Cli::Gemini, robot)] {
        w.write("../.config/gcloud/application_default_credentials.json", credentials.to_string());
        cli.play(w, &model, "--fail-on-denial", vec![cli.shell(SEARCH)]).exits(0);
        assert!(!model.results(cli.provider())[0].contains("hush"));
        let last = vendors.seen().pop().unwrap();
        assert!(last.target.starts_with("us-east5-aiplatform.googleapis.com/"), "{last:?}");
        assert!(last.target.contains("/projects/firm/locations/us-east5/publishers/"), "{last:?}");
        assert!(
            last.headers["authorization"].starts_with("Bearer hush-access-")
                && !format!("{last:?}").contains("hush-key")
        );
        assert_eq!(last.headers.contains_key("x-goog-user-project"), cli == Cli::Claude);
    }
    let renewals = vendors.token_requests();
    let (signed, signature) =
        renewals[1].split_once("assertion=").unwrap().1.rsplit_once('.').unwrap();
    let expected = w.host(&format!("printf %s {signed} | openssl dgst -sha256 -sign ../key.pem | basenc -w0 --base64url | tr -d ="));
    assert_eq!((renewals.len(), signature), (2, &*expected));
}

fn a_key_helper_runs_outside_and_secret_headers_stay_there(w: &mut World) {
    let Some((model, vendors)) = vendors(w) else { return };
    w.host(
        "mkdir ../.claude; echo hush-key > ../vault; echo 'cat ~/vault' | tee key.sh > ../key.sh",
    );
    let env = json!({ "ANTHROPIC_BASE_URL": "https://a.test", "ANTHROPIC_CUSTOM_HEADERS": "X-Team: tools\nX-Gateway-Key: hush-too" });
    let settings = |helper| json!({ "apiKeyHelper": helper, "env": env }).to_string();
    w.write("../.claude/settings.json", settings("sh ~/project/key.sh"));
    w.sandkeep("run -- claude -p go").refuses(125, "the run can write");
    w.write("../.claude/settings.json", settings("sh ~/key.sh"));
    Cli::Claude.play(w, &model, "--fail-on-denial", vec![Cli::Claude.shell(SEARCH)]).exits(0);
    assert!(!model.results(Cli::Claude.provider())[0].contains("hush"));
    let headers = vendors.seen().pop().unwrap().headers;
    let sent =
        ["authorization", "x-api-key", "x-team", "x-gateway-key"].map(|name| &*headers[name]);
    assert_eq!(sent, ["Bearer hush-key", "hush-key", "tools", "hush-too"]);
}
