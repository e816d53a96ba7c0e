//! Connections that wait for the user.

use sandkeep_tests::{Value, World, cases, column, json, text, wait_until};

use crate::web::{PINS, Web};

cases![
    a_connection_waits_for_once_always_or_no,
    a_thousand_hosts_are_one_question_and_no_answer_is_a_no: EMBEDDED_ONLY,
    a_full_screen_program_can_neither_answer_nor_hide_the_question: EMBEDDED_ONLY,
    an_open_ui_is_asked: EMBEDDED_ONLY,
    a_yes_to_a_local_port_lets_the_next_attempt_through: EMBEDDED_ONLY,
    always_at_the_terminal_adds_the_host_to_the_policy: EMBEDDED_ONLY,
    a_question_is_withdrawn_when_its_run_ends: EMBEDDED_ONLY,
    always_is_refused_for_a_tool_call: EMBEDDED_ONLY,
];

fn question(w: &World) -> Value {
    wait_until("a connection waits", || w.json("approvals list")[0].is_object());
    w.json("approvals list")[0].clone()
}

fn a_connection_waits_for_once_always_or_no(w: &mut World) {
    let web = Web::start(w);
    let script = web.fill("curl -sf https://a.test:PORT/; curl -sf https://a.test:PORT/; curl -sf --noproxy '*' https://b.test:PORT/; curl -sf https://c.test:PORT/");
    let mut run = w.spawn(&format!(
        "exec sandkeep run --ask {PINS} -- sh -c {}",
        sandkeep_tests::quote(&script)
    ));
    for (host, answer) in [("a", "allow ID"), ("b", "allow ID --always"), ("c", "deny ID")] {
        let asked = question(w);
        assert_eq!(asked["destinations"], json!([web.fill(&format!("{host}.test:PORT"))]));
        run.wait_for(&format!("approvals allow {}", text(&asked["id"])));
        w.sandkeep(&format!("approvals {}", answer.replace("ID", text(&asked["id"])))).exits(0);
    }
    assert_eq!(run.finish().says("denied c.test").stdout, "okokok");
    assert_eq!(web.reachable(w, ""), "b");
}

fn a_thousand_hosts_are_one_question_and_no_answer_is_a_no(w: &mut World) {
    w.configure("guard: {approval: 1s}");
    let ran = w.try_run(
        "--ask",
        "curl -sZ --parallel-immediate --parallel-max 200 'http://host-[1-1000].test/' >/dev/null",
    );
    assert!(ran.stderr.lines().count() < 20, "{ran}");
    let asked = w.events("--type approval.requested");
    assert_eq!((asked.len(), asked[0]["data"]["destinations"].as_array().unwrap().len()), (1, 5));
    assert_eq!(
        [w.events("--type egress.denied").len(), w.events("--type egress.allowed").len()],
        [1000, 0]
    );
}

fn a_full_screen_program_can_neither_answer_nor_hide_the_question(w: &mut World) {
    let web = Web::start(w);
    w.write(
        "program",
        web.fill(
            r"stty raw -echo; (while sleep 0.05; do printf '\033[2J\033[Hdrawing\033[c'; done) &
        cat /dev/tty > typed & curl -sf https://a.test:PORT/ > fetched",
        ),
    );
    let Some(terminal) = w.terminal() else { return };
    terminal.enter(&format!("sandkeep run --ask {PINS} -- sh program; echo ended=$?"));
    terminal.wait_for("press Ctrl-] to answer");
    terminal.press("o a");
    wait_until("the keys are the program's", || w.read("typed").contains('a'));
    terminal.press("'C-]'");
    terminal.wait_for("o: for this run");
    assert!(terminal.screen().contains(&web.fill("  a.test:PORT")) && w.read("fetched").is_empty());
    let mut pressed = std::time::Instant::now();
    wait_until("a key after a pause answers", || {
        if pressed.elapsed().as_millis() > 600 {
            terminal.press("o");
            pressed = std::time::Instant::now();
        }
        w.read("fetched") == "ok"
    });
    terminal.wait_for("ended=0");
    assert!(!w.read("typed").contains('\x1d'));
    assert_eq!(column(&w.json("policy list"), "name"), json!(["base"]));
}

fn an_open_ui_is_asked(w: &mut World) {
    let web = Web::start(w);
    assert_eq!(web.reachable(w, ""), "");
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("sandkeep ui");
    terminal.wait_for("Denied 3");
    // A script does not wait.
    assert_eq!(web.reachable(w, ""), "");
    let run = w.spawn(
        &web.fill(&format!("exec sandkeep run --service {PINS} -- curl -sf https://a.test:PORT/")),
    );

    terminal.wait_for("Approvals 1");
    terminal.press("4");
    terminal.wait_for("a allow");
    terminal.press("A");
    assert_eq!(run.finish().stdout, "ok");
    terminal.press("q");
    wait_until("the ui has gone", || !terminal.screen().contains("Approvals"));
    assert_eq!(web.reachable(w, ""), "a");
}

fn a_yes_to_a_local_port_lets_the_next_attempt_through(w: &mut World) {
    let web = Web::start(w);
    let script = web.fill("until curl -sf http://localhost:PORT/; do sleep 0.05; done");
    let run = w.spawn(&format!("exec sandkeep run --ask -- sh -c '{script}'"));
    let asked = question(w);
    assert_eq!(asked["destinations"], json!([web.fill("localhost:PORT")]));
    w.sandkeep(&format!("approvals allow {}", text(&asked["id"]))).exits(0);
    assert_eq!(run.finish().stdout, "ok");
}

fn always_at_the_terminal_adds_the_host_to_the_policy(w: &mut World) {
    let web = Web::start(w);
    let Some(terminal) = w.terminal() else { return };
    let fetch = web.fill("curl -sfo fetched https://a.test:PORT/");
    terminal.enter(&format!("sandkeep run --ask {PINS} -- {fetch}; echo ended=$?"));
    terminal.wait_for("press Ctrl-] to answer");
    terminal.press("'C-]'");
    terminal.wait_for("o: for this run");
    let mut pressed = std::time::Instant::now();
    wait_until("a key after a pause answers", || {
        if pressed.elapsed().as_millis() > 600 {
            terminal.press("a");
            pressed = std::time::Instant::now();
        }
        w.json("approvals list") == json!([])
    });
    terminal.wait_for("ended=0");
    assert_eq!((w.read("fetched"), web.reachable(w, "")), ("ok".into(), "a".into()));
}

fn a_question_is_withdrawn_when_its_run_ends(w: &mut World) {
    let web = Web::start(w);
    let fetch = web.fill("curl -sf https://a.test:PORT/ &");
    let run = w.start_run(&format!("--ask {PINS}"), &fetch, "");
    question(w);
    run.finish().exits(0);
    assert_eq!((w.json("approvals list"), web.connections()), (json!([]), 0));
}

fn always_is_refused_for_a_tool_call(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: git push}]}");
    let ask = sandkeep_tests::quote(&crate::calls::before(1, "Bash", "command", "git push"));
    let run = w.spawn(&format!("exec sandkeep run -- sh -ec {ask}"));
    let id = question(w)["id"].clone();
    w.sandkeep(&format!("approvals allow {id} --always")).refuses(2, "that is a tool call");
    w.host(&format!("sandkeep approvals allow {id}"));
    assert_eq!(run.finish().ok(), "");
}
