use super::*;

const FILES: [&str; 5] =
    ["/h/one.py", "/h/tool/package.json", "/h/tool/dist/main.js", "/h/Documents", "/h"];

fn server(agent: &str, path: &str, content: String) -> McpServer {
    let settings = McpSettings {
        variables: &|name| (name == "MY_TOKEN").then(|| "hush-hush".into()),
        read: &|asked| (asked == Path::new(path)).then(|| content.clone().into()),
        exists: &|path| FILES.iter().any(|it| path == Path::new(it)),
        home: "/h".as_ref(),
        workspace: "/w".as_ref(),
    };
    Agent::built_in(agent).unwrap().mcp_servers(&settings).unwrap().remove(0)
}

fn needs(server: &McpServer) -> String {
    let McpServer { hosts, usual_host, secrets, registry, paths, obstacle, .. } = server;
    assert!(obstacle.is_some() || !server.entry.to_string().contains("hush"), "{}", server.entry);
    let all = hosts
        .iter()
        .chain(usual_host)
        .map(ToString::to_string)
        .chain(secrets.iter().map(|it| it.1.clone()));
    let all = all
        .chain(registry.map(|it| it.0.into()))
        .chain(paths.iter().map(|it| it.display().to_string()));
    obstacle.map_or(Vec::from_iter(all).join(" "), Into::into)
}

#[test]
fn what_a_server_needs_is_read_from_its_entry_and_its_secrets_are_taken_out() {
    for (entry, expected) in [
        (
            json!({ "command": "python3", "args": ["/h/one.py", "--port", "8000"], "env": { "LEVEL": "debug", "MAX_TOKENS": "9" } }),
            "",
        ),
        (
            json!({ "url": "https://a.test/mcp", "headers": { "Authorization": "Bearer ${MY_TOKEN}", "X-Team": "a" } }),
            "a.test:443 hush-hush",
        ),
        (
            json!({ "command": "npx", "args": ["-y", "@modelcontextprotocol/server-github"], "env": { "GITHUB_TOKEN": "hush-hush" } }),
            "api.github.com:443 hush-hush npm",
        ),
        (
            json!({ "command": "jira", "env": { "URL": "https://j.test", "JIRA_PAT": "${UNSET:-hush-hush}" } }),
            "j.test:443 hush-hush",
        ),
        (
            json!({ "command": "a", "args": ["--api-key", "hush-hush", "--token=hush-too", "x"] }),
            "hush-hush hush-too",
        ),
        (
            json!({ "command": "a", "args": ["http://localhost:81", "--header", "Authorization: Bearer hush-hush"] }),
            "localhost:81 hush-hush",
        ),
        (
            json!({ "command": "node", "args": ["/h/tool/dist/main.js", "~/Documents", "/w/a"] }),
            "/h/tool /h/Documents",
        ),
        (
            json!({ "command": "a", "args": ["postgres://me:hush@db.test/a"] }),
            "the sandbox would see the secret in its URL",
        ),
        (
            json!({ "url": "https://a.test/s/0a1b2c3d4e5f6a7b8c9d/mcp" }),
            "the sandbox would see the secret in its URL",
        ),
        (
            json!({ "command": "sh", "args": ["-c", "TOKEN=hush-hush serve"] }),
            "its command seems to hold a token",
        ),
        (
            json!({ "command": "a", "args": ["--header=Authorization: Bearer hush-hush", "-p", "${MY_TOKEN}"] }),
            "hush-hush hush-hush",
        ),
        (
            json!({ "command": "a", "args": ["--api-key hush-hush"] }),
            "its command seems to hold a token",
        ),
        (
            json!({ "command": "a", "env": { "SENTRY_TOKEN": "hush-hush", "SENTRY_HOST": "own.test" } }),
            "hush-hush",
        ),
        (
            json!({ "command": "a", "env": { "OTHER_KEY": "hush-too", "SENTRY_TOKEN": "hush-hush" } }),
            "hush-too hush-hush",
        ),
        (
            json!({ "command": "a", "env": { "HEADERS": r#"{"Authorization": "Bearer hush-hush", "Version": "1"}"# } }),
            "hush-hush",
        ),
        (json!({ "command": "docker", "args": ["run"] }), "it needs a container engine"),
        (json!({ "command": "a", "args": ["/h"] }), "it needs your whole home directory"),
    ] {
        let file = json!({ "projects": { "/w": { "mcpServers": { "a": entry } } } });
        assert_eq!(
            needs(&server("claude", "/h/.claude.json", file.to_string())),
            expected,
            "{entry}"
        );
    }
}

#[test]
fn codex_and_opencode_name_their_secrets_in_their_own_ways() {
    let toml = "[mcp_servers.a]\nurl = 'https://a.test'\nbearer_token_env_var = 'MY_TOKEN'";
    assert_eq!(
        needs(&server("codex", "/h/.codex/config.toml", toml.into())),
        "a.test:443 hush-hush"
    );
    let local = json!({ "mcp": { "my db": { "command": ["uvx", "a"], "environment": { "KEY": "{env:MY_TOKEN}" } } } });
    let local = server("opencode", "/h/.config/opencode/opencode.json", local.to_string());
    assert_eq!(needs(&local), "hush-hush pypi");
    assert!(local.lack().unwrap().contains("--mcp 'my db' --host HOST"));
}

#[test]
fn a_projects_server_asks_for_the_variable_that_it_names() {
    let file = json!({ "mcpServers": { "a": { "url": "https://a.test", "headers": { "Authorization": "Bearer ${MY_TOKEN}" } } } });
    let server = server("claude", "/w/.mcp.json", file.to_string());
    assert_eq!(Vec::from_iter(server.secrets.iter().map(|it| it.0.as_str())), ["MY_TOKEN"]);
}

#[test]
fn what_no_grant_would_make_safe_is_an_obstacle() {
    for (entry, expected) in [
        (
            json!({ "url": "https://a.test", "headersHelper": "sign" }),
            "its headersHelper would run outside",
        ),
        (
            json!({ "command": "a", "env": { "A": "{file:~/a}" } }),
            "it reads a file; give that value as {env:NAME}",
        ),
        (
            json!({ "command": "a", "env": { "A_KEY": "hush\nhush" } }),
            "one of its secrets is no token that the proxy could send",
        ),
    ] {
        let file = json!({ "mcpServers": { "a": entry } }).to_string();
        assert_eq!(needs(&server("claude", "/h/.claude.json", file)), expected);
    }
}

#[test]
fn a_servers_directory_must_be_granted_and_its_numbers_stay() {
    let entry = json!({ "command": "a", "cwd": "~/Documents", "env": { "PORT": 81 } });
    let file = json!({ "mcpServers": { "off": { "disabled": true }, "on": entry } });
    let server = server("claude", "/h/.claude.json", file.to_string());
    assert_eq!((needs(&server), server.entry), ("/h/Documents".into(), entry));
}

#[test]
fn a_script_comes_along_unless_it_holds_a_token() {
    let file = json!({ "mcpServers": { "a": { "command": "python3", "args": ["/h/one.py", "/w/data"] } } });
    let with = |script: &str| {
        let settings = McpSettings {
            variables: &|_| None,
            read: &|path| match path.to_str()? {
                "/h/.claude.json" => Some(file.to_string().into()),
                "/h/one.py" => Some(script.into()),
                _ => None,
            },
            exists: &|path| path == "/h/one.py" || path == "/w/data",
            home: "/h".as_ref(),
            workspace: "/w".as_ref(),
        };
        let server = Agent::built_in("claude").unwrap().mcp_servers(&settings).unwrap().remove(0);
        (needs(&server), server.programs)
    };
    assert_eq!(with("serve()"), (String::new(), vec!["/h/one.py".into()]));
    assert_eq!(with("TOKEN='hush-hush'"), ("its script seems to hold a token".into(), Vec::new()));
}
