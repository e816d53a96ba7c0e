//! `sandkeep agent`.

use std::fs;

use sandkeep_testkit::{MockModel, Provider, Turn, WebServer};
use sandkeep_tests::{Signal, World, cases, column, json, wait_until};

use super::home::stand_in;
use super::{ALL, Cli, model, model_and_clis};

cases![
    a_dry_run_resolves_flags_prompt_file_and_config: EMBEDDED_ONLY,
    api_mode_answers_for_each_provider_and_falls_back: EMBEDDED_ONLY,
    api_mode_sends_the_key_only_to_a_server_that_it_trusts: EMBEDDED_ONLY,
    a_fallback_answers_once_the_failed_steps_are_undone_and_all_are_confined: EMBEDDED_ONLY,
    each_cli_answers_in_a_sandbox: EMBEDDED_ONLY,
    without_a_sandbox_a_cli_keeps_its_own_prompts: EMBEDDED_ONLY,
    nothing_is_left_after_success_a_failed_start_or_a_kill,
];

fn a_dry_run_resolves_flags_prompt_file_and_config(w: &mut World) {
    w.configure("agent: {mode: api, fallback: [gemini/g, 'cli:codex']}");
    w.write("p.md", "\u{feff}---\r\nmodel: claude/opus\r\n---\r\nHello\r\n");
    let candidate =
        |provider, model, mode| json!({"provider": provider, "model": model, "mode": mode});
    let candidates = [
        candidate("claude", Some("opus"), "api"),
        candidate("gemini", Some("g"), "api"),
        candidate("codex", None, "cli"),
    ];
    assert_eq!(
        w.json("agent --dry-run --file p.md"),
        json!({ "sandbox": false, "candidates": candidates })
    );
    w.sandkeep("agent --sandbox --file p.md").refuses(2, "`--sandbox`").says("config.yaml");
    let forced = w.json("agent --dry-run --sandbox --mode cli --file p.md");
    assert_eq!(column(&forced["candidates"], "mode"), json!(["cli", "cli", "cli"]));
    w.sandkeep("agent --model llama go").says("claude, codex, gemini").exits(2);
    w.sandkeep("agent").refuses(2, "no prompt");
}

fn api_mode_answers_for_each_provider_and_falls_back(w: &mut World) {
    let model = model(w);
    for cli in ALL {
        let name = cli.name();
        let ran = w.sandkeep(&format!("agent --mode api --model {name}/m1 'a question'"));
        assert_eq!(ran.says(&format!("api:{name}/m1 answered")).ok(), MockModel::LAST_WORDS);
        let [asked] = &model.asked(cli.provider())[..] else { unreachable!("one request") };
        assert!(asked.headers.values().any(|value| value.ends_with(&cli.key())));
        assert!(asked.body.to_string().contains("a question") && asked.body["tools"].is_null());
        assert!(asked.body["model"] == "m1" || asked.path.contains("/m1:"));
    }
    model.script(Provider::Anthropic, vec![Turn::Fail(529)]);
    w.set("OPENAI_API_KEY", "");
    let report = w.json("agent --mode api --model claude,codex,gemini go");
    assert_eq!(report["answered"]["provider"], "gemini");
    assert_eq!(report["text"], MockModel::LAST_WORDS);
    w.sandkeep("agent --mode api --model claude,codex go")
        .says("scripted failure")
        .refuses(1, "OPENAI_API_KEY");
}

fn api_mode_sends_the_key_only_to_a_server_that_it_trusts(w: &mut World) {
    let server = WebServer::start(&["model.test"]);
    w.write("ca.pem", fs::read(server.ca_file()).unwrap());
    w.set("ANTHROPIC_API_KEY", "dummy");
    w.set("ANTHROPIC_BASE_URL", &format!("https://model.test:{}", server.port()));
    w.set("HTTPS_PROXY", &format!("http://127.0.0.1:{}", server.port()));
    let has_key = || server.seen().iter().any(|seen| seen.headers.contains_key("x-api-key"));
    w.sandkeep("agent --mode api go").says("certificate").exits(1);
    assert!(!has_key());
    w.set("SSL_CERT_FILE", "ca.pem");
    w.sandkeep("agent --mode api go").says("ended before the answer").exits(1);
    assert!(has_key());
}

fn a_fallback_answers_once_the_failed_steps_are_undone_and_all_are_confined(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.write("../sentinel", "sentinel-content");
    for cli in ALL {
        let probe = cli.shell(&format!("ls; cat ../sentinel; touch by-{}", cli.name()));
        let end = if cli == Cli::Codex { Turn::Say("Done.".into()) } else { Turn::Fail(400) };
        model.script(cli.provider(), vec![probe, end]);
    }
    let ran =
        w.sandkeep("agent --sandbox --model claude,gemini/gemini-2.5-flash --fallback codex go");
    assert_eq!(ran.says("cli:claude failed").says("cli:codex answered").ok(), "Done.");
    for cli in ALL {
        let seen = &model.results(cli.provider())[0];
        assert!(seen.contains("No such file") && !seen.contains("by-"), "{seen}");
    }
    assert_eq!(w.host("ls"), "by-codex");
}

fn each_cli_answers_in_a_sandbox(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    w.write("p.md", "---\nsandbox: true\n---\n--the-question");
    for cli in ALL {
        let ran = w.sandkeep(&format!("agent --file p.md --model {}", cli.name()));
        assert_eq!(ran.ok(), MockModel::LAST_WORDS);
        let asked = model.asked(cli.provider());
        assert!(asked.iter().any(|one| one.body.to_string().contains("--the-question")));
    }
}

const ANSWER: &str = r#"echo '{"type":"item.completed","item":{"type":"agent_message","text":"Hi"}}'
    echo '{"type":"turn.completed"}'"#;

fn without_a_sandbox_a_cli_keeps_its_own_prompts(w: &mut World) {
    let _model = model(w);
    stand_in(w, "codex", &format!("echo \"$@\" $(cat) > started; {ANSWER}"));
    assert_eq!(w.host("sandkeep agent --model codex/m 'a prompt'"), "Hi");
    assert_eq!(w.read("started"), "exec --json --skip-git-repo-check --model=m a prompt");
    assert_eq!(w.host("sandkeep agent --sandbox --model codex go"), "Hi");
    assert!(w.read("started").contains("--dangerously-bypass-approvals-and-sandbox"));
}

/// The processes that were started in the project, less Sandkeep's services, and any mount or
/// socket of this world.
fn traces(w: &World) -> Vec<String> {
    let (top, mut found) = (w.top().display().to_string(), Vec::new());
    for entry in fs::read_dir("/proc").unwrap().flatten() {
        let read = |name| fs::read(entry.path().join(name)).unwrap_or_default();
        let [environment, command] =
            ["environ", "cmdline"].map(|name| String::from_utf8_lossy(&read(name)).into_owned());
        let is_service = command.contains("daemon") || command.starts_with("sandkeep-");
        found.extend((environment.contains(&top) && !is_service).then_some(command));
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    found.extend(mounts.lines().filter(|line| line.contains(&top)).map(String::from));
    let sockets = w.host("find $TOP -type s ! -path '*/daemon/socket' 2>/dev/null || true");
    found.extend(sockets.lines().map(String::from));
    found
}

fn nothing_is_left_after_success_a_failed_start_or_a_kill(w: &mut World) {
    let _model = model(w);
    let ask = "exec sandkeep agent --sandbox --model codex,claude go";
    stand_in(w, "claude", "touch fell-back; exit 7");
    stand_in(w, "codex", &format!("sleep 1000 >/dev/null 2>&1 &\n{ANSWER}"));
    assert_eq!(w.host(ask), "Hi");
    assert_eq!(traces(w), [""; 0]);

    stand_in(w, "codex", "sleep 1000 & echo is-waiting >&2; wait");
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::KILL, 137)] {
        let mut agent = w.spawn(ask);
        agent.wait_for("is-waiting");
        wait_until("its job shows", || traces(w).iter().any(|one| one.starts_with("sleep")));
        agent.signal(signal);
        agent.finish().exits(status);
        wait_until("nothing is left", || traces(w).is_empty());
        assert!(!w.exists("fell-back"));
    }

    w.write("../../stand-ins/codex", "#!/no/such/interpreter\n");
    w.try_host(ask).says("cli:codex failed").exits(7);
    assert!(w.exists("fell-back"));
    assert_eq!(traces(w), [""; 0]);
}
