//! `sandkeep mcp`, with the official client and with JSON-RPC by the line.

use sandkeep_tests::{
    Process, Signal, Value, World, cases, column, json, missing, text, wait_until,
};

use crate::agents::installed;
use crate::containers::create_with_a_volume;
use crate::projects::{mark, processes_with};
use crate::web::Web;

cases![
    the_official_client_runs_a_command_reads_the_diff_and_undoes_it,
    a_bad_request_gets_an_error_and_the_server_goes_on: EMBEDDED_ONLY,
    a_command_gets_its_words_its_input_and_its_timeout_and_long_output_is_cut: EMBEDDED_ONLY,
    no_argument_or_program_name_widens_the_policy: EMBEDDED_ONLY,
    a_diff_leaves_out_what_a_run_cannot_read,
    undo_and_redo_change_nothing_that_a_run_cannot_write,
    only_forks_that_it_made_are_within_reach_and_only_until_the_policy_narrows,
    a_run_ends_when_it_is_cancelled_or_stdin_closes_or_the_server_is_killed: EMBEDDED_ONLY,
    a_step_or_a_run_is_chosen_and_a_long_diff_names_the_rest: EMBEDDED_ONLY,
    in_a_container_an_undo_needs_its_paths: EMBEDDED_ONLY,
];

struct Server {
    process: Process,
    calls: u32,
}

impl Server {
    fn start(w: &World) -> Self {
        let mut server = Self { process: w.spawn("exec sandkeep mcp"), calls: 0 };
        let client = json!({ "name": "test", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        let id = server.request("initialize", hello);
        assert_eq!(server.reply(id)["result"]["serverInfo"]["name"], "sandkeep");
        server.process.send(r#"{"jsonrpc": "2.0", "method": "notifications/initialized"}"#);
        server
    }

    fn request(&mut self, method: &str, params: Value) -> u32 {
        self.calls += 1;
        let request =
            json!({ "jsonrpc": "2.0", "id": self.calls, "method": method, "params": params });
        self.process.send(&request.to_string());
        self.calls
    }

    fn replies(&self) -> Vec<Value> {
        self.process.output().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    #[track_caller]
    fn reply(&self, id: u32) -> Value {
        let find = || self.replies().into_iter().find(|reply| reply["id"] == id);
        wait_until(&format!("request {id} has its reply"), || find().is_some());
        find().unwrap()
    }

    fn begin(&mut self, tool: &str, arguments: Value) -> u32 {
        self.request("tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    #[track_caller]
    fn call(&mut self, tool: &str, arguments: Value, fails: bool) -> String {
        let id = self.begin(tool, arguments);
        let reply = self.reply(id);
        assert_eq!(reply["result"]["isError"], fails, "{reply}");
        text(&reply["result"]["content"][0]["text"]).to_owned()
    }

    #[track_caller]
    fn ok(&mut self, tool: &str, arguments: Value) -> String {
        self.call(tool, arguments, false)
    }

    #[track_caller]
    fn fails(&mut self, tool: &str, arguments: Value, why: &str) {
        let said = self.call(tool, arguments, true);
        assert!(said.contains(why), "expected {why:?} in {said}");
    }
}

fn sh(script: &str) -> Value {
    json!({ "command": ["sh", "-ec", script] })
}

fn the_official_client_runs_a_command_reads_the_diff_and_undoes_it(w: &mut World) {
    let python = installed().join("python/bin/python");
    if w.try_host(&format!("{} -m pip show --quiet mcp", python.display())).code != 0 {
        return missing("the MCP SDK that .ci/install-python installs");
    }
    w.write("../client.py", include_str!("mcp_client.py"));
    w.write("file", "old\n");
    let before = w.tree(".");
    for mode in ["auto", "legacy"] {
        let tools = w.host(&format!("{} ../client.py {mode}", python.display()));
        assert_eq!(tools, "run log diff snapshot undo redo fork");
        w.assert_tree(".", &before);
    }
    assert_eq!(column(&w.json("log"), "undone"), json!(["yes", "yes"]));
}

fn a_bad_request_gets_an_error_and_the_server_goes_on(w: &mut World) {
    let mut server = Server::start(w);
    let huge = "x".repeat(17 << 20);
    for line in ["{", "", "[]", &huge, r#"{"id": "mine", "method": "ping"}"#] {
        server.process.send(line);
    }
    for (method, params) in [
        ("tools/call", json!({ "name": "restore" })),
        ("tools/call", json!({ "name": "run", "arguments": 7 })),
        ("no/such", json!({})),
    ] {
        let id = server.request(method, params);
        assert!(server.reply(id)["error"]["message"].is_string(), "{method}");
    }
    let errors = Value::from(&server.replies()[1..5]);
    assert_eq!(column(&column(&errors, "error"), "code"), json!([-32700, -32600, -32600, -32600]));
    assert_eq!(column(&errors, "id"), json!([null, null, null, "mine"]));
    for (tool, arguments, why) in [
        ("run", json!({}), "missing field `command`"),
        ("run", json!({ "command": "ls" }), "expected a sequence"),
        ("run", json!({ "command": [] }), "needs at least the program"),
        ("run", json!({ "command": ["a\0"] }), "nul byte"),
        ("run", json!({ "command": ["true"], "timeout_seconds": 0 }), "nonzero"),
        ("diff", json!({ "to": "v1" }), "give `step`"),
        ("undo", json!({ "paths": ["../.gitconfig"] }), "outside the workspace"),
        ("undo", json!({}), "nothing to undo"),
        ("redo", json!({}), "no undo"),
    ] {
        server.fails(tool, arguments, why);
    }
    server.ok("run", sh("touch file"));
    assert!(server.ok("log", json!({})).contains("A file"));
    assert_eq!(server.process.finish().exits(0).stderr, "");
}

fn a_command_gets_its_words_its_input_and_its_timeout_and_long_output_is_cut(w: &mut World) {
    let mut server = Server::start(w);
    let said =
        server.ok("run", json!({ "command": ["printf", "<%s>", "a b", "$HOME; *", "", "--"] }));
    assert!(said.ends_with("--- stdout\n<a b><$HOME; *><><-->"), "{said}");
    server.ok("run", json!({ "command": ["tee", "file"], "stdin": "line\n".repeat(99_999) }));
    assert_eq!(w.read("file").lines().count(), 99_999);
    assert!(server.ok("diff", json!({})).contains("bytes are left out here"));
    server.fails("run", sh("echo oops >&2; exit 3"), "exit status 3");
    server.fails("run", json!({ "command": ["sleep", "600"], "timeout_seconds": 1 }), "timed out");
    let said = server.ok("run", json!({ "command": ["seq", "1000000"] }));
    assert!(said.len() < 40_000 && said.contains("\n1\n2\n") && said.ends_with("\n1000000\n"));
    assert!(said.contains("6856128 bytes are left out here"));
}

fn no_argument_or_program_name_widens_the_policy(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let web = Web::start(w);
    let (host, url) = (web.fill("localhost:PORT"), web.fill("http://localhost:PORT/"));
    w.set("ANTHROPIC_BASE_URL", &url);
    w.host(&format!("printf '#!/bin/sh\nexec curl -sf {url}' > claude; chmod +x claude"));
    let mut server = Server::start(w);
    server.fails("run", json!({ "command": ["./claude"] }), "exit status");
    server.fails("run", json!({ "command": ["env", "./claude"] }), "exit status");
    server.fails("run", json!({ "command": ["--allow", host, "curl", url] }), "exit status 127");
    server.fails("run", json!({ "command": ["curl", url], "allow": host }), "unknown field");
    server.fails("undo", json!({ "step": "--force" }), "not a snapshot number");
    w.host("sandkeep snapshot create --label mine");
    let taken = server.ok("snapshot", json!({ "label": "--help" })).replace("Created", "show");
    assert_eq!(w.json(&format!("snapshot {taken}"))["label"], "--help");
    assert_eq!(w.json("snapshot show")["label"], "mine");
    assert_eq!(web.connections(), 0);

    w.host(&format!("sandkeep policy allow {host}"));
    server.ok("run", json!({ "command": ["env", "./claude"] }));
    assert_eq!(web.connections(), 1);
}

fn a_diff_leaves_out_what_a_run_cannot_read(w: &mut World) {
    let mut server = Server::start(w);
    server.ok("snapshot", json!({}));
    w.host("mkdir keys; echo sentinel | tee keys/a gone real > open; ln -s real .env");
    server.ok("snapshot", json!({}));
    w.host("rm gone");
    let mut shown = |arguments| server.ok("diff", arguments).matches("+sentinel").count();
    let both = json!({ "from": "v1", "to": "v2" });
    assert_eq!(shown(both.clone()), 4);
    w.write("sandkeep.yaml", "filesystem: {deny_read: [keys, gone, .env]}");
    assert_eq!(shown(both.clone()), 1);
    assert_eq!(shown(json!({ "from": "v1", "paths": ["keys/a", "real"] })), 0);
    assert!(server.ok("diff", both).contains("denies reading them: .env, gone, keys/a, real"));
}

fn undo_and_redo_change_nothing_that_a_run_cannot_write(w: &mut World) {
    let mut server = Server::start(w);
    server.ok("run", sh("touch locked free"));
    w.write("sandkeep.yaml", "filesystem: {deny_write: [locked]}");
    server.fails("undo", json!({}), "would change locked,");
    server.ok("undo", json!({ "paths": ["free"], "dry_run": true }));
    assert!(w.exists("free"));
    server.ok("undo", json!({ "paths": ["free"] }));
    assert!(w.exists("locked") && !w.exists("free"));
    server.ok("redo", json!({}));
    assert!(w.exists("free"));

    w.host("git init -q sub; touch sub/.git/hooks/pre-commit");
    server.ok("run", sh("rm -r sub"));
    server.fails("undo", json!({}), "sub/.git/hooks");
    w.host("sandkeep undo; test -e sub/.git/hooks/pre-commit");
}

fn only_forks_that_it_made_are_within_reach_and_only_until_the_policy_narrows(w: &mut World) {
    w.host("sandkeep policy allow a.test; sandkeep run --fork theirs -- touch private");
    let mut server = Server::start(w);
    let touch = |fork| json!({ "command": ["touch", "tried"], "fork": fork });
    server.fails("run", touch("theirs"), "has made no fork");
    server.fails("diff", json!({ "from": "theirs" }), "not a snapshot number");
    server.fails("fork", json!({ "name": "v99" }), "would pass for a snapshot");
    server.fails("diff", json!({ "from": "v99" }), "no snapshot");
    server.fails("fork", json!({ "name": "theirs" }), "already a sandbox");
    server.ok("fork", json!({ "name": "try" }));
    w.host("sandkeep policy allow b.test");
    server.ok("run", touch("try"));
    assert!(server.ok("diff", json!({ "fork": "try" })).contains("b/tried") && !w.exists("tried"));
    w.host("sandkeep policy remove allow-a.test-443");
    server.fails("run", touch("try"), "a.test");
    assert_eq!(w.json("apply try")["files"], json!(["tried"]));

    server.ok("fork", json!({ "name": "again" }));
    w.host("sandkeep destroy again; mkdir ../other; sandkeep create again --workspace ../other");
    server.fails("run", touch("again"), "destroyed");
}

fn a_run_ends_when_it_is_cancelled_or_stdin_closes_or_the_server_is_killed(w: &mut World) {
    let mark = mark(w);
    for ending in ["cancel", "close", "kill"] {
        let mut server = Server::start(w);
        let script = format!("trap '' TERM; touch {ending}; sleep 600; : {mark}");
        let id = server.begin("run", sh(&script));
        wait_until("the run has begun", || w.exists(ending));
        assert!(server.ok("log", json!({})).contains("running") && processes_with(&mark) > 0);
        match ending {
            "cancel" => {
                let params = json!({ "requestId": id });
                let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params });
                server.process.send(&cancel.to_string());
            }
            "kill" => server.process.signal(Signal::KILL),
            _ => {
                server.process.finish().exits(0);
                server = Server::start(w);
            }
        }
        wait_until("the run's processes are gone", || processes_with(&mark) == 0);
        wait_until("only a server that was killed has ended", || {
            server.process.has_ended() == (ending == "kill")
        });
        assert_eq!(w.json("undo")["files"], json!([ending]));
    }
}

fn a_step_or_a_run_is_chosen_and_a_long_diff_names_the_rest(w: &mut World) {
    w.run("touch first");
    w.run("for n in 1 2 3; do seq 9000 > long$n; done; yes | head -c 9M > huge");
    let (log, mut server) = (w.json("log"), Server::start(w));
    let [first, second] = [0, 1].map(|step| format!("v{}", log[step]["version"]));
    let diff = server.ok("diff", json!({ "step": second }));
    assert!(diff.contains("huge") && diff.contains("long3") && diff.len() < 70_000, "{diff:.500}");
    server.call("undo", json!({ "step": first, "run": log[0]["run"] }), true);
    server.ok("undo", json!({ "step": first }));
    assert!(!w.exists("first") && w.exists("huge"));
    server.ok("undo", json!({ "run": log[1]["run"] }));
    assert_eq!(w.host("ls"), "");
    for number in 0..=16 {
        server.call("fork", json!({ "name": format!("fork{number}") }), number == 16);
    }
    w.host("sandkeep mcp < /dev/null");
}

fn in_a_container_an_undo_needs_its_paths(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    w.run("touch made");
    let mut server = Server::start(w);
    server.fails("undo", json!({}), "cannot be told from the user's");
    assert!(w.exists("made"));
    server.ok("undo", json!({ "paths": ["made"] }));
    assert!(!w.exists("made"));
}
