//! Agents under an editor, which here is the headless ACP client `acpx`.

use sandkeep_testkit::MockModel;
use sandkeep_tests::{Ran, World, cases, json, wait_until};

use super::home::stand_in;
use super::{Cli, absolute, model_and_clis};

cases![
    an_editor_drives_claude_and_gemini_and_can_undo_them: EMBEDDED_ONLY,
    an_agent_cannot_have_the_editor_read_write_or_run: EMBEDDED_ONLY,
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
