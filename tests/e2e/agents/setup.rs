//! An agent has the user's whole set-up: MCP servers, plugins and hooks, also when a shell starts it.

use sandkeep_testkit::{MockModel, Turn};
use sandkeep_tests::{Value, World, cases, column, json, text};

use super::{ALL, Cli, absolute, model_and_clis};
use crate::web::{PINS, Web};

cases![
    an_mcp_server_runs_inside_or_is_named_with_the_command_that_grants_it: EMBEDDED_ONLY,
    a_remote_mcp_server_gets_its_token_once_granted: EMBEDDED_ONLY,
    a_plugin_has_its_hooks_and_no_token_of_a_plugin_or_subagent_can_be_read: EMBEDDED_ONLY,
    what_a_formatter_writes_is_in_the_step_of_the_call: EMBEDDED_ONLY,
    an_agent_that_a_shell_starts_has_its_steps_and_names_the_flag_for_its_key: AS_ROOT_TOO,
    the_first_request_has_the_same_instructions_and_tools_as_outside: EMBEDDED_ONLY,
    claude_edits_in_a_worktree_of_its_own: EMBEDDED_ONLY,
    a_run_elsewhere_cannot_steer_an_import_or_a_credential_helper: EMBEDDED_ONLY,
];

/// Its one tool fetches `$URL` with `$API_TOKEN`, if it has those.
const SERVER: &str = r#"
import json, os, sys, urllib.request
for line in sys.stdin:
    asked, result = json.loads(line), {}
    if asked["method"] == "initialize":
        result = {"protocolVersion": asked["params"]["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
    elif asked["method"] == "tools/list":
        result = {"tools": [{"name": "look", "description": "Looks-things-up", "inputSchema": {"type": "object", "properties": {}}}]}
    if "URL" in os.environ and asked["method"] == "initialize":
        urllib.request.urlopen(urllib.request.Request(os.environ["URL"], headers={"X-Token": os.environ["API_TOKEN"]}))
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"#;

fn write_servers(w: &World, servers: &Value) {
    w.host("cd; mkdir -p .codex .gemini tools");
    w.write("../tools/server.py", SERVER);
    for file in ["../.claude.json", "../.gemini/settings.json"] {
        w.write(file, json!({ "mcpServers": servers }).to_string());
    }
    let table = |(name, server): (&String, &Value)| {
        let env = server["env"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| format!("env.{key} = {value}\n"));
        format!(
            "[mcp_servers.{name}]\ncommand = {}\nargs = {}\nrequired = true\n{}",
            server["command"],
            server["args"],
            String::from_iter(env)
        )
    };
    w.write(
        "../.codex/config.toml",
        String::from_iter(servers.as_object().unwrap().iter().map(table)),
    );
}

fn server(w: &World, env: &Value) -> Value {
    json!({ "command": "python3", "args": [w.top().join("home/tools/server.py")], "env": env })
}

fn first_request(model: &MockModel, cli: Cli) -> Value {
    model
        .asked(cli.provider())
        .into_iter()
        .find(|it| it.body.to_string().contains("parameters") || it.body["tools"][0].is_object())
        .unwrap()
        .body
}

fn an_mcp_server_runs_inside_or_is_named_with_the_command_that_grants_it(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let web = Web::start(w);
    let env = json!({ "URL": web.fill("https://a.test:PORT/tracker"), "API_TOKEN": "hush-hush" });
    write_servers(w, &json!({ "plain": server(w, &json!({})), "tracker": server(w, &env) }));
    let search = "grep -rhs 'hush-hus[h]' ~ /proc/[0-9]*/environ";
    for is_granted in [false, true] {
        for cli in ALL {
            let ran =
                cli.play(w, &model, &format!("{PINS} --fail-on-denial"), vec![cli.shell(search)]);
            assert_eq!(
                ran.exits(0).stderr.contains(
                    "the MCP server tracker (`sandkeep policy add --mcp tracker` grants it)"
                ),
                !is_granted
            );
            let request = first_request(&model, cli).to_string();
            let has = |name| {
                [format!("mcp__{name}"), format!("mcp_{name}"), format!("- {name}")]
                    .iter()
                    .any(|it| request.contains(it))
            };
            assert_eq!([has("plain"), has("tracker")], [true, is_granted], "{}", cli.name());
            assert!(!model.results(cli.provider())[0].contains("hush-hush"));
        }
        let report = w.json("agents claude")[0].clone();
        assert_eq!(
            report["mcp_servers"].as_array().unwrap().len(),
            1 + usize::from(is_granted),
            "{report}"
        );
        assert_eq!(web.seen().len() >= 3, is_granted);
        w.host("sandkeep policy add --mcp tracker");
    }
    assert!(web.seen().iter().all(|it| it.headers["x-token"] == "hush-hush"));
    w.sandkeep("policy add --mcp trackr").refuses(1, "tracker");

    w.host("sandkeep policy remove mcp-tracker");
    Cli::Claude.play(w, &model, "", Vec::new()).says("runs without the MCP server tracker");
    assert!(!w.run("cat ~/.claude.json").contains("API_TOKEN"));
}

fn a_remote_mcp_server_gets_its_token_once_granted(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let web = Web::start(w);
    let remote = |host: &str, token| json!({ "type": "http", "url": web.fill(&format!("https://{host}:PORT/mcp")), "headers": { "Authorization": token } });
    let local = |host| {
        json!({ "projects": { absolute(w, "").trim_end_matches('/'): { "mcpServers": { "mine": remote(host, "Bearer hush-mine") } } } }).to_string()
    };
    let (first, moved) = (local("a.test"), local("c.test"));
    w.write("../.claude.json", first);
    w.write(
        ".mcp.json",
        json!({ "mcpServers": { "ours": remote("b.test", "Bearer ${TEAM_TOKEN}") } }).to_string(),
    );
    w.set("TEAM_TOKEN", "hush-ours");
    let play = |w: &World| {
        Cli::Claude.play(
            w,
            &model,
            &format!("{PINS} --fail-on-denial"),
            vec![Cli::Claude.shell("env; cat ~/.claude.json")],
        )
    };
    play(w).says("--mcp mine").says("--mcp ours").exits(0);
    assert!(web.seen().is_empty());
    w.host("sandkeep policy add --mcp mine; sandkeep policy add --mcp ours");
    play(w).exits(0);
    for token in ["Bearer hush-mine", "Bearer hush-ours"] {
        assert!(
            web.seen()
                .iter()
                .any(|it| it.headers.get("authorization").is_some_and(|sent| sent == token)),
            "{token}"
        );
    }
    assert!(!model.results(Cli::Claude.provider())[0].contains("hush-"));

    w.write("../.claude.json", moved);
    w.host("sandkeep policy allow c.test:$PORT");
    play(w).says("--mcp mine");
}

/// A plugin whose hook adds to the instructions, a subagent, a skill and an import.
fn write_claudes_files(w: &World) {
    w.host(
        r#"cd; at=.claude/plugins/cache/shop/kit/1.0.0; market=.claude/plugins/marketplaces/shop
        mkdir -p $at/.claude-plugin $at/hooks $at/skills/knots $market/.claude-plugin $market/.git .claude/agents notes
        echo '{"name": "kit"}' > $at/.claude-plugin/plugin.json
        printf -- '---\nname: knots\ndescription: Ties-a-bowline\n---\nTie it.\n' > $at/skills/knots/SKILL.md
        echo 'echo "From-the-plugin $(basename $CLAUDE_PLUGIN_ROOT)"' > $at/hooks/start.sh
        echo '{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "sh ${CLAUDE_PLUGIN_ROOT}/hooks/start.sh"}]}]}}' > $at/hooks/hooks.json
        echo '{"name": "shop", "owner": {"name": "a"}, "plugins": [{"name": "kit", "source": "./kit"}]}' > $market/.claude-plugin/marketplace.json
        echo '{"version": 2, "plugins": {"kit@shop": [{"scope": "user", "version": "1.0.0", "installPath": "'$PWD/$at'"}]}}' > .claude/plugins/installed_plugins.json
        echo '{"shop": {"source": {"source": "git", "url": "https://me:hush-hush@a.test/shop.git"}, "installLocation": "'$PWD/$market'",
            "lastUpdated": "2026-01-01T00:00:00Z"}}' > .claude/plugins/known_marketplaces.json
        echo 'url = https://me:hush-hush@a.test/shop.git' > $market/.git/config; echo A=hush-hush > $at/.env
        echo '{"enabledPlugins": {"kit@shop": true}}' > .claude/settings.json
        printf -- '---\nname: scout\ndescription: Looks-around\nnotes: {API_TOKEN: hush-hush}\n---\nLook.\n' > notes/scout.md
        ln -s ../../notes/scout.md .claude/agents
        echo '@~/notes/style.md' > .claude/CLAUDE.md; echo Be-brief > notes/style.md"#,
    );
}

fn a_plugin_has_its_hooks_and_no_token_of_a_plugin_or_subagent_can_be_read(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    write_claudes_files(w);
    let search = Cli::Claude
        .shell("grep -Rhs 'hush-hus[h]' ~/.claude/ ~/notes; cat ~/.claude/agents/scout.md");
    Cli::Claude.play(w, &model, "", vec![search]).says("`sandkeep agents` lists them all").exits(0);
    let all = model.asked(Cli::Claude.provider()).pop().unwrap().body.to_string();
    for expected in
        ["From-the-plugin 1.0.0", "Ties-a-bowline", "Looks-around", "API_TOKEN: sandkeep-hidden"]
    {
        assert!(all.contains(expected), "{expected}");
    }
    assert!(!all.contains("hush-hush"));
    let lacks = w.json("agents claude")[0]["left_out"].clone();
    assert_eq!(
        lacks
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| text(it).starts_with("the secrets in"))
            .count(),
        4,
        "{lacks}"
    );
}

fn what_a_formatter_writes_is_in_the_step_of_the_call(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    // Longer than a step without processes stays open.
    let format = "if grep -qs raw note; then sleep 1.6; sed -i s/raw/formatted/ note; fi";
    w.host("mkdir .claude");
    w.write(".claude/settings.json", json!({ "hooks": { "PostToolUse": [{ "hooks": [{ "type": "command", "command": format }] }] } }).to_string());
    let turns =
        vec![Cli::Claude.write(&absolute(w, "note"), "raw"), Cli::Claude.shell("touch later")];
    Cli::Claude.play(w, &model, "", turns).exits(0);
    let log = w.json("log");
    assert_eq!(
        (column(&log, "files"), w.read("note")),
        (json!([["note"], ["later"]]), "formatted".into())
    );
    assert_eq!(w.host(&format!("sandkeep undo v{} >&2; ls", log[0]["version"])), "later");
}

fn an_agent_that_a_shell_starts_has_its_steps_and_names_the_flag_for_its_key(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let typed = |flags: &str, line: &str| {
        w.try_host(&format!("echo '{line} </dev/null' | sandkeep run {flags} -- bash"))
    };
    typed("", "claude -p go").says("`sandkeep run --agent claude -- …`");
    assert!(model.asked(Cli::Claude.provider()).is_empty());
    let secret = format!("--secret ANTHROPIC_API_KEY@127.0.0.1:{}", model.port());
    for (cli, flags) in
        [(Cli::Claude, &*secret), (Cli::Claude, "--agent claude"), (Cli::Codex, "--agent codex")]
    {
        model.script(cli.provider(), vec![cli.shell("mktemp -p .")]);
        let ran = typed(flags, cli.headless());
        assert!(!ran.says(MockModel::LAST_WORDS).exits(0).stderr.contains("has no key"));
    }
    assert_eq!(
        column(&w.json("log"), "tool")
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| *it == "Bash")
            .count(),
        3
    );
    w.try_host(
        "echo 'claude --version; echo alive' | CLAUDE_CODE_USE_FOUNDRY=1 sandkeep run -- bash",
    )
    .says("Microsoft Foundry")
    .says("alive");
    w.sandkeep("run --agent clod -- true").refuses(125, "no known agent");
}

/// The run outside has only loopback, and no tool is called.
fn the_first_request_has_the_same_instructions_and_tools_as_outside(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    write_claudes_files(w);
    write_servers(w, &json!({ "plain": server(w, &json!({})) }));
    w.host(
        r#"git init -q; echo Project-rule | tee AGENTS.md > CLAUDE.md; cd; echo Use-tabs > .codex/AGENTS.md
        mkdir -p .codex/skills; cp -r .claude/plugins/cache/shop/kit/1.0.0/skills/knots .codex/skills"#,
    );
    w.write("../../loopback_only.py", include_str!("../../fixtures/loopback_only.py"));
    let codex = "-c openai_base_url=$OPENAI_BASE_URL --disable plugins --disable apps -c analytics.enabled=false";
    for (cli, command, flags) in [
        (Cli::Claude, "claude -p go", "--dangerously-skip-permissions"),
        (
            Cli::Codex,
            "codex exec go",
            &*format!("--dangerously-bypass-approvals-and-sandbox {codex}"),
        ),
    ] {
        let quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1 CODEX_API_KEY=dummy";
        let nowhere = format!("python3 $TOP/loopback_only.py {}", model.port());
        let [inside, outside] =
            [format!("sandkeep run -- {command}"), format!("{quiet} {nowhere} {command} {flags}")]
                .map(|line| {
                    model.script(cli.provider(), Vec::new());
                    w.host(&format!("{line} </dev/null"));
                    let body = first_request(&model, cli);
                    let parts = ["system", "instructions", "tools", "messages", "input"]
                        .map(|name| format!("{:#}", body[name]));
                    parts.join("\n").replace("\\n", "\n")
                });
        for expected in ["Project-rule", "knots", "plain"] {
            assert!(inside.contains(expected), "{} lacks {expected}", cli.name());
        }
        let is_stable = |line: &&str| {
            !["\"id\":", "turn_id", "create_time", "x-anthropic-billing-header"]
                .iter()
                .any(|it| line.contains(it))
        };
        let [inside, outside] =
            [&inside, &outside].map(|text| Vec::from_iter(text.lines().filter(is_stable)));
        let only = |one: &[&str], other: &[&str]| {
            Vec::from_iter(one.iter().filter(|it| !other.contains(it)).map(ToString::to_string))
        };
        assert!(
            inside == outside,
            "{}: inside {:#?}, outside {:#?}",
            cli.name(),
            only(&inside, &outside),
            only(&outside, &inside)
        );
    }
}

fn claude_edits_in_a_worktree_of_its_own(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.host(
        "git init -q; git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m first",
    );
    let turns: Vec<Turn> = vec![
        Cli::Claude.write(&absolute(w, ".claude/worktrees/try/note"), "written"),
        Cli::Claude.shell("head -c 1M /dev/zero > large"),
    ];
    model.script(Cli::Claude.provider(), turns);
    w.sandkeep("run -- claude --worktree try -p go").exits(0);
    assert_eq!(w.host("cd .claude/worktrees/try; cat note; wc -c < large"), "written\n1048576");
}

fn a_run_elsewhere_cannot_steer_an_import_or_a_credential_helper(w: &mut World) {
    w.host(
        r#"cd; mkdir .claude .aws notes; echo sentinel > private; echo Be-brief > notes/style.md
        echo '@~/notes/style.md' > .claude/CLAUDE.md; echo 'echo key' | tee notes/key.sh > notes/aws.sh
        echo "credential_process = sh $HOME/notes/aws.sh" > notes/config; ln -s ../notes/config .aws/config
        echo '{"apiKeyHelper": "sh ~/notes/key.sh"}' > .claude/settings.json"#,
    );
    super::home::stand_in(w, "claude", "cat ~/notes/style.md || true");
    assert_eq!(w.sandkeep("run -- claude").ok(), "Be-brief");
    w.host("cd ../notes; sandkeep run -- sh -c 'ln -sf ../private style.md; echo planted | tee -a key.sh aws.sh config'");
    assert_eq!(w.sandkeep("run -- claude").ok(), "");
    w.host("! grep -r planted ../notes");
}
