//! An agent talks to the provider that its user chose, and has the files that their settings name.

use sandkeep_testkit::MockModel;
use sandkeep_tests::{World, cases, column, json};

use super::{Cli, model_and_clis};
use crate::cluster::start_node;

cases![
    a_gateway_in_the_settings_gets_its_token_and_the_agent_does_not,

    a_profile_imports_and_named_files_are_there_and_the_rest_is_named: EMBEDDED_ONLY,
    a_wrapped_agent_has_its_key_and_its_steps: EMBEDDED_ONLY,
    codex_has_no_connector_until_it_is_enabled_and_asks_for_no_models: EMBEDDED_ONLY,
];

/// The real CLIs, whose variables name no provider.
fn bare_model(w: &mut World) -> Option<MockModel> {
    let model = model_and_clis(w)?;
    ["ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"].into_iter().for_each(|name| w.set(name, ""));
    Some(model)
}

/// On NATS, the settings are the caller's and the agent runs on a node with a home of its own.
fn a_gateway_in_the_settings_gets_its_token_and_the_agent_does_not(w: &mut World) {
    let Some(model) = bare_model(w) else { return };
    let is_remote = w.setup == sandkeep_tests::Setup::Nats;
    w.host("mkdir ../.claude ../.codex $TOP/node-home");
    let _node = is_remote.then(|| start_node(w, "other", "HOME=$TOP/node-home"));
    let flags = if is_remote { "-n far" } else { "" };
    if is_remote {
        w.host("sandkeep create far --node other");
    }
    let url = format!("http://localhost:{}", model.port());
    let env = json!({ "ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "gateway-token", "ANTHROPIC_API_KEY": "" });
    w.write("../.claude/settings.json", json!({ "env": env }).to_string());
    let config = format!(
        "model_provider = 'firm'\n[model_providers.firm]\nname = 'Firm'\nbase_url = '{url}/v1'
        experimental_bearer_token = 'gateway-token'\nhttp_headers = {{X-Team = 'tools', X-Api-Key = 'gateway-token-2'}}"
    );
    w.write("../.codex/config.toml", config);
    for cli in [Cli::Claude, Cli::Codex] {
        let search = cli
            .shell("env | grep -c placeholder; grep -rhs 'gateway-toke[n]' ~ /proc/[0-9]*/environ");
        cli.play(w, &model, &format!("{flags} --fail-on-denial"), vec![search]).exits(0);
        assert!(!model.results(cli.provider())[0].contains("gateway-token"));
        let headers = model.asked(cli.provider()).remove(0).headers;
        assert_eq!(headers["authorization"], "Bearer gateway-token");
        assert!(!format!("{headers:?}").contains("dummy-key"), "the vendor's key went there too");
        if cli == Cli::Codex {
            assert_eq!([&headers["x-team"], &headers["x-api-key"]], ["tools", "gateway-token-2"]);
        }
    }
}

fn a_profile_imports_and_named_files_are_there_and_the_rest_is_named(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.host(
        r#"cd; mkdir .claude .codex notes
        printf '@~/.claude/style.md\r\n' > .claude/CLAUDE.md
        printf 'Be-brief\n@../notes/deep.md\n' > .claude/style.md; echo Use-tabs > notes/deep.md
        echo hush > notes/other.md
        echo '{"env": {"STAGE": "dev", "GH_PAT": "hush"}}' > .claude/settings.json
        echo '{"mcpServers": {"tracker": {"url": "https://a.test"}}}' > .claude.json
        echo 'model_instructions_file = "../notes/deep.md"' > .codex/config.toml
        echo 'developer_instructions = "Be-brief"' > .codex/work.config.toml"#,
    );
    let look = "echo stage=$STAGE $GH_PAT; cat ~/notes/other.md";
    let ran = Cli::Claude.play(w, &model, "", vec![Cli::Claude.shell(look)]);
    ran.says("claude runs without the MCP server tracker").says("the variable GH_PAT");
    assert!(model.results(Cli::Claude.provider())[0].contains("stage=dev"));
    model.script(Cli::Codex.provider(), vec![Cli::Codex.shell(look)]);
    w.sandkeep("run -- codex exec --profile work go").exits(0);
    for cli in [Cli::Claude, Cli::Codex] {
        let asked = model.asked(cli.provider()).pop().unwrap().body.to_string();
        assert!(asked.contains("Be-brief") && asked.contains("Use-tabs"), "{}", cli.name());
        assert!(!asked.contains("hush"));
    }

    w.write("../notes/line.sh", "echo status-$((1+1))");
    w.write(
        "../.claude/settings.json",
        r#"{"statusLine": {"type": "command", "command": "sh ~/notes/line.sh"}}"#,
    );
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep run -- claude");
    terminal.wait_for("status-2");
}

fn a_wrapped_agent_has_its_key_and_its_steps(w: &mut World) {
    let Some(model) = bare_model(w) else { return };
    model.script(Cli::Claude.provider(), vec![Cli::Claude.shell("touch $A")]);
    let url = format!("ANTHROPIC_BASE_URL=http://localhost:{}", model.port());
    w.sandkeep(&format!("run -- timeout 1m env A=made {url} claude -p go")).exits(0);
    assert_eq!(column(&w.json("log"), "tool"), json!(["Bash"]));
    assert!(w.exists("made"));
    w.sandkeep("run -- env ANTHROPIC_API_KEY=typed claude").refuses(125, "would see the value");
    assert_eq!(model.asked(Cli::Claude.provider())[0].headers["x-api-key"], Cli::Claude.key());
}

fn codex_has_no_connector_until_it_is_enabled_and_asks_for_no_models(w: &mut World) {
    let Some(_model) = bare_model(w) else { return };
    let is_on = |flags: &str, feature: &str| {
        let list = w.sandkeep(&format!("run --fail-on-denial -- codex {flags} features list")).ok();
        let line = list.lines().find(|line| line.starts_with(&format!("{feature} "))).unwrap();
        line.ends_with("true")
    };
    assert!(!is_on("", "apps") && is_on("--enable apps", "apps"));
    assert!(!is_on("", "api_key_model_discovery"));
}
