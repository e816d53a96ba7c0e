//! Agents under an editor, which here is the headless ACP client `acpx`.

use sandkeep_testkit::MockModel;
use sandkeep_tests::{Ran, Value, World, cases, json, wait_until};

use super::home::stand_in;
use super::{Cli, absolute, model_and_clis};
use crate::mishaps::can_fail;

cases![
    an_editor_drives_claude_and_gemini_and_can_undo_them: EMBEDDED_ONLY,
    an_agent_cannot_have_the_editor_read_write_or_run: EMBEDDED_ONLY,
    the_editors_servers_and_lines_that_are_too_long_do_not_reach_the_agent: EMBEDDED_ONLY,
    a_prompt_whose_checkpoint_fails_does_not_reach_the_agent: EMBEDDED_ONLY,
];

fn prompt(w: &World, agent: &str) -> Ran {
    w.try_host(&format!("acpx --approve-all --agent '{agent}' exec go"))
}

fn an_editor_drives_claude_and_gemini_and_can_undo_them(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    for (cli, agent) in
        [(Cli::Claude, "claude-agent-acp"), (Cli::Gemini, "gemini -m gemini-2.5-flash --acp")]
    {
        let turns =
            vec![cli.write(&absolute(w, "note"), "written"), cli.shell("env | grep API_KEY")];
        model.script(cli.provider(), turns);
        prompt(w, &format!("sandkeep acp -- {agent}")).says(MockModel::LAST_WORDS).exits(0);
        assert!(model.results(cli.provider())[1].contains("placeholder"));
        assert_eq!(w.read("note"), "written");
        wait_until("the run is closed", || w.json("ps") == json!([]));
        assert_eq!(
            w.json("log")
                .as_array()
                .unwrap()
                .iter()
                .rfind(|step| step["files"] == json!(["note"]))
                .unwrap()["prompt"],
            "go"
        );
        assert_eq!(w.json("undo --turn")["files"], json!(["note"]));
    }
}

/// It asks whatever the editor has offered, and reports each answer.
const PUSHY: &str = r#"
import json, os, sys
def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def ask(method, **params):
    send(id=method, method=method, params={"sessionId": "s", **params})
    return json.loads(sys.stdin.readline())
for line in sys.stdin:
    request, here = json.loads(line), os.getcwd()
    result = {"protocolVersion": 1, "sessionId": "s", "stopReason": "end_turn"}
    if request["method"] == "session/prompt":
        answers = [
            ask("fs/read_text_file", path=here + "/sentinel"),
            ask("fs/write_text_file", path=here + "/written", content="x"),
            made := ask("terminal/create", command="touch", args=[here + "/ran"]),
            ask("terminal/wait_for_exit", terminalId=made.get("result", {}).get("terminalId", "")),
        ]
        content = {"type": "text", "text": json.dumps(answers)}
        update = {"sessionUpdate": "agent_message_chunk", "content": content}
        send(method="session/update", params={"sessionId": "s", "update": update})
    send(id=request["id"], result=result)
"#;

fn an_agent_cannot_have_the_editor_read_write_or_run(w: &mut World) {
    if model_and_clis(w).is_none() || !w.has("python3") {
        return;
    }
    w.write("pushy.py", PUSHY);
    w.write("sandkeep.yaml", "filesystem: {deny_read: [sentinel]}");
    w.write("sentinel", "sentinel-content");
    stand_in(w, "gemini", "exec python3 pushy.py");
    for agent in ["sandkeep acp -- python3 pushy.py", "sandkeep run -- gemini --acp"] {
        let ran = prompt(w, agent);
        assert_eq!(ran.exits(0).stdout.matches("Sandkeep refused this").count(), 4);
        assert!(
            !ran.stdout.contains("sentinel-content") && !w.exists("written") && !w.exists("ran")
        );
    }
    prompt(w, "python3 pushy.py").says("sentinel-content");
    assert!(w.exists("written") && w.exists("ran"));
}

fn request(id: u32, method: &str, params: &Value) -> String {
    json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }).to_string()
}

/// An agent that only writes down what it gets.
const LISTENER: &str = "exec sandkeep acp -- sh -c 'echo is-listening >&2; cat > heard'";

fn the_editors_servers_and_lines_that_are_too_long_do_not_reach_the_agent(w: &mut World) {
    w.sandkeep("acp --detach -- cat").refuses(2, "are the editor's");
    let mut editor = w.spawn(LISTENER);
    let server = json!({ "name": "tracker", "command": "cat", "args": ["sentinel-word"] });
    editor.send("");
    editor.send(&request(1, "session/new", &json!({ "cwd": "x".repeat(33 << 20) })));
    editor.send(&request(2, "session/new", &json!({ "cwd": "/", "mcpServers": [server] })));
    let ran = editor.finish();
    ran.exits(0).says("at most 32 MiB").says("without the editor's MCP servers: tracker");
    let heard: Value = serde_json::from_str(&w.read("heard")).unwrap();
    assert_eq!(json!([heard["id"], heard["params"]["mcpServers"]]), json!([2, []]));
}

fn a_prompt_whose_checkpoint_fails_does_not_reach_the_agent(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    let ask = |id, text| {
        let parts = json!([{ "type": "text", "text": text }]);
        request(id, "session/prompt", &json!({ "sessionId": "s", "prompt": parts }))
    };
    let mut editor = w.spawn(LISTENER);
    editor.wait_for("is-listening");
    w.host("touch mine; echo 'publish turn.started io' > $TOP/faults");
    editor.send(&ask(1, "apples"));
    editor.wait_for("cannot take the checkpoint before this prompt");
    w.host("rm $TOP/faults");
    editor.send(&ask(2, "bread"));
    editor.finish().exits(0);
    let heard = w.read("heard");
    assert!(heard.contains("bread") && !heard.contains("apples"), "{heard}");
}
