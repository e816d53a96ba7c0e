//! What is said of the user's agents and MCP servers before any of them runs.

use sandkeep_tests::{World, cases, column, json};

use super::home::stand_in;

cases![
    without_a_sandbox_every_agent_is_listed_and_none_is_made: EMBEDDED_ONLY,
    an_mcp_server_that_cannot_be_granted_says_why: EMBEDDED_ONLY,
    a_shell_cannot_start_an_agent_whose_project_hooks_must_be_hidden: EMBEDDED_ONLY,
];

fn without_a_sandbox_every_agent_is_listed_and_none_is_made(w: &mut World) {
    stand_in(w, "codex", "true");
    let listed = w.sandkeep("agents");
    listed.exits(0).says("stand-ins/codex, a step for each tool call");
    if w.try_host("command -v gemini").code != 0 {
        listed.says("gemini is not installed; `npm install -g @google/gemini-cli`");
    }
    assert_eq!(w.json("list"), json!([]));
}

fn an_mcp_server_that_cannot_be_granted_says_why(w: &mut World) {
    let servers = json!({
        "boxed": { "command": "docker", "args": ["run", "server"] },
        "tracker": { "command": "cat", "env": { "TRACKER_TOKEN": "dummy-value" } },
    });
    w.write("../.claude.json", json!({ "mcpServers": servers }).to_string());
    w.sandkeep("policy add --user --mcp boxed").refuses(1, "since it needs a container engine");
    w.sandkeep("policy add --user --mcp tracker").refuses(2, "add `--host HOST`");
    assert!(!w.json("policy list --user").to_string().contains("mcp-"));
    w.host("sandkeep policy add --user --mcp tracker --host a.test; sandkeep run -- true");
    assert_eq!(column(&w.json("policy list"), "name"), json!(["base", "mcp-tracker"]));
}

fn a_shell_cannot_start_an_agent_whose_project_hooks_must_be_hidden(w: &mut World) {
    stand_in(w, "gemini", "echo started-$((1+1))");
    w.set("GEMINI_API_KEY", "dummy");
    let hooks = json!({ "BeforeTool": [{ "hooks": [{ "type": "command", "command": "true" }] }] });
    w.host("mkdir .gemini");
    w.write(".gemini/settings.json", json!({ "hooks": hooks }).to_string());
    let typed = |flags: &str| w.try_host(&format!("echo gemini | sandkeep run {flags} -- sh"));
    let refused = typed("");
    refused.says("must be shown .gemini/settings.json without its hooks").says("--agent gemini");
    assert_eq!((&*refused.stdout, &*typed("--agent gemini").ok()), ("", "started-2"));
}
