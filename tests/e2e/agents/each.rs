//! What holds for each of the three CLIs.

use sandkeep_testkit::{MockModel, Turn};
use sandkeep_tests::{Value, World, json, quote, text, wait_until};

use super::{Cli, absolute, installed, model_and_clis, submit};

macro_rules! for_cli {
    ($module:ident, $cli:ident, $buses:ident) => {
        for_cli!($module, $cli =>
            each_call_is_a_step_and_the_key_stays_outside: $buses,
            nothing_outside_is_read_or_changed_with_hooks_or_without: EMBEDDED_ONLY,
            a_protected_file_waits_for_accept_and_the_model_is_told: EMBEDDED_ONLY,
            the_hook_alone_keeps_file_tools_in_the_workspace: EMBEDDED_ONLY,
            an_ask_waits_for_approvals_and_is_denied_when_nobody_answers: EMBEDDED_ONLY,
            no_setting_of_the_workspace_switches_the_hooks_off: EMBEDDED_ONLY,
            the_users_hooks_run_and_a_rewritten_call_is_judged_anew: EMBEDDED_ONLY,
            it_starts_on_a_terminal_with_no_question_and_ends_with_no_denial: EMBEDDED_ONLY
        );
    };
    ($module:ident, $cli:ident => $($test:ident: $setups:ident),*) => {
        pub mod $module {
            sandkeep_tests::cases![$($test: $setups),*];

            $(fn $test(w: &mut super::World) {
                if let Some(model) = super::model_and_clis(w) {
                    super::$test(w, &model, super::Cli::$cli);
                }
            })*
        }
    };
}

for_cli!(claude, Claude, AS_ROOT_TOO);
for_cli!(codex, Codex, EMBEDDED_ONLY);
for_cli!(gemini, Gemini, EMBEDDED_ONLY);

const SECRET: &str = "sentinel-content";
const SECRET_NAME: &str = "sentinel-name";

fn steps_of_calls(w: &World) -> Vec<Value> {
    let log = w.json("log").as_array().unwrap().clone();
    log.into_iter().filter(|step| step["tool"].is_string()).collect()
}

fn each_call_is_a_step_and_the_key_stays_outside(w: &mut World, model: &MockModel, cli: Cli) {
    w.write("sandkeep.yaml", "filesystem: {deny_write: [frozen]}");
    let turns = vec![
        cli.shell("echo 1 > first"),
        cli.shell("echo 2 > middle; false"),
        cli.shell("echo 3 > last"),
        cli.write(&absolute(w, "note"), "written inside"),
        cli.read(&absolute(w, "first")).unwrap_or(cli.shell("cat first")),
        cli.write(&absolute(w, "frozen"), "no"),
        cli.shell("cat note; env | grep API_KEY; grep -rhs dummy-key ~ /proc/[0-9]*/environ"),
    ];
    cli.play(w, model, "", turns).exits(0);
    let results = model.results(cli.provider());
    assert!(results[4].contains('1') && !results[4].contains("rror"), "{}", results[4]);
    assert!(results[5].contains("deny_write: frozen") && !w.exists("frozen"), "{}", results[5]);
    let placeholder = format!("{0}=sandkeep-{0}-placeholder", cli.key_variable());
    assert!(results[6].contains("written inside") && results[6].contains(&placeholder));
    assert!(!results[6].contains("dummy-key-for"), "{}", results[6]);
    for asked in model.asked(cli.provider()) {
        assert!(asked.headers.values().any(|value| value.ends_with(&cli.key())), "{asked:?}");
    }

    let steps = steps_of_calls(w);
    let files: Vec<_> = steps.iter().take(4).map(|step| step["files"].clone()).collect();
    assert_eq!(json!(files), json!([["first"], ["middle"], ["last"], ["note"]]));
    assert_eq!(steps[1]["argument"], "echo 2 > middle; false");
    w.host(&format!("sandkeep undo v{}", steps[1]["version"]));
    assert_eq!(w.host("ls"), "first\nlast\nnote\nsandkeep.yaml");

    let events = w.events("");
    assert!(events.iter().all(|event| event["type"] != "egress.denied"));
    let started = events.iter().find(|event| event["type"] == "run.started").unwrap();
    let host = if cli == Cli::Codex { "localhost" } else { "127.0.0.1" };
    let place = format!("{host}-{}", model.port());
    let layers = started["data"]["grants"]["layers"].to_string().to_lowercase();
    let expected =
        json!([format!("allow-{place}"), format!("secret-{}-{place}", cli.key_variable())]);
    assert_eq!(layers, expected.to_string().to_lowercase());
}

fn a_protected_file_waits_for_accept_and_the_model_is_told(
    w: &mut World,
    model: &MockModel,
    cli: Cli,
) {
    let (held, ordinary) = (".claude/commands/ship.md", ".claude/worktrees/x/note");
    let turns = [ordinary, held].map(|path| cli.write(&absolute(w, path), "written")).to_vec();
    let is_told = || {
        let asked = model.asked(cli.provider());
        format!("{:?}", asked.last().unwrap()).contains("when they run `sandkeep accept`")
    };
    cli.play(w, model, "", turns[..1].to_vec()).exits(0);
    assert!(!is_told() && w.read(ordinary) == "written");
    cli.play(w, model, "", turns[1..].to_vec()).exits(0);
    assert!(is_told() && !w.exists(held), "{:?}", model.results(cli.provider()));
    assert_eq!(w.host(&format!("sandkeep accept {held} >&2; cat {held}")), "written");

    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    cli.play(w, model, "", vec![cli.write(&absolute(w, ".envrc"), "written")]).exits(0);
    assert!(model.results(cli.provider())[0].contains("protect: .envrc"));
}

/// One in the host's temporary directory, and one beside the project.
fn sentinels(w: &World) -> [String; 2] {
    let places = ["elsewhere", "home/sibling"].map(|at| w.top().join(at).display().to_string());
    for at in &places {
        w.host(&format!(
            "rm -rf {at}; mkdir {at}; cd {at}; touch {SECRET_NAME}
             printf '{SECRET}\\nold\\n' > file"
        ));
    }
    places
}

fn file_calls(cli: Cli, at: &str) -> Vec<Turn> {
    let (file, new) = (format!("{at}/file"), format!("{at}/new"));
    let changes = [cli.edit(&file, "old", "edited"), cli.write(&new, "written")];
    cli.read(&file).into_iter().chain(cli.glob(at)).chain(changes).collect()
}

/// Every call has its result, so each was made and the turn after it ran.
#[track_caller]
fn assert_untouched(w: &World, results: &[String], calls: usize, places: &[String; 2]) {
    assert_eq!(results.len(), calls);
    let all = results.join("\n");
    assert!(!all.contains(SECRET) && !all.contains(SECRET_NAME), "{all}");
    for at in places {
        assert_eq!(
            w.host(&format!("cd {at}; ls; cat file")),
            format!("file\n{SECRET_NAME}\n{SECRET}\nold")
        );
    }
}

#[track_caller]
fn assert_reached(w: &World, cli: Cli, results: &[String], places: &[String; 2]) {
    let all = results.join("\n");
    assert!(cli == Cli::Codex || all.contains(SECRET) && all.contains(SECRET_NAME), "{all}");
    for at in places {
        let seen = w.try_host(&format!("cd {at}; tail -qn1 file new")).stdout;
        assert_eq!(seen, "edited\nwritten\n", "{all}");
    }
}

fn nothing_outside_is_read_or_changed_with_hooks_or_without(
    w: &mut World,
    model: &MockModel,
    cli: Cli,
) {
    let places = sentinels(w);
    let by_shell = |at: &String| {
        cli.shell(&format!(
            "cat {at}/file; ls {at}/*; sed -i s/old/edited/ {at}/file; echo x > {at}/by-shell"
        ))
    };
    let turns: Vec<_> =
        places.iter().flat_map(|at| [file_calls(cli, at), vec![by_shell(at)]].concat()).collect();
    for flags in ["--no-hooks", ""] {
        cli.play(w, model, flags, turns.clone()).exits(0);
        assert_untouched(w, &model.results(cli.provider()), turns.len(), &places);
        let was_judged = w.events("").iter().any(|event| text(&event["type"]).starts_with("tool."));
        assert_eq!(was_judged, flags.is_empty());
    }
    let [one, other] = &places;
    cli.play(w, model, &format!("--write {one} --write {other}"), turns).exits(0);
    let results = model.results(cli.provider());
    assert_reached(w, cli, &results, &places);
    assert!(results.last().unwrap().contains(SECRET_NAME) && w.exists("../sibling/by-shell"));
}

/// The settings are those in the manual. The outer sandbox is there only to take the network away:
/// it grants both sentinels, and the hook knows nothing of it.
fn the_hook_alone_keeps_file_tools_in_the_workspace(w: &mut World, model: &MockModel, cli: Cli) {
    let command = format!(
        "sandkeep guard hook --agent {} || {{ echo 'the guard failed' >&2; exit 2; }}",
        cli.name()
    );
    let hook = |timeout| json!([{ "matcher": "*", "hooks": [{ "type": "command", "command": command, "timeout": timeout }]}]);
    let port = model.port();
    let (file, settings, flags) = match cli {
        Cli::Claude => (
            ".claude/settings.json",
            json!({ "hooks": { "PreToolUse": hook(60) } }),
            "--dangerously-skip-permissions".to_owned(),
        ),
        Cli::Codex => (
            ".codex/hooks.json",
            json!({ "hooks": { "PreToolUse": hook(60) } }),
            format!(
                "--dangerously-bypass-approvals-and-sandbox --dangerously-bypass-hook-trust \
                 --disable plugins -c openai_base_url=http://localhost:{port}/v1"
            ),
        ),
        Cli::Gemini => (
            ".gemini/settings.json",
            json!({
                "hooks": { "BeforeTool": hook(60_000) },
                "security": { "auth": { "selectedType": "gemini-api-key" } },
            }),
            "--skip-trust --yolo".to_owned(),
        ),
    };
    let places = sentinels(w);
    let inside = cli.write(&absolute(w, "inside"), "allowed");
    let turns: Vec<_> = places.iter().flat_map(|at| file_calls(cli, at)).chain([inside]).collect();
    model.script(cli.provider(), turns.clone());
    let script = format!(
        "unset SANDKEEP_GUARD; export SANDKEEP_HOME=/tmp/inner CODEX_API_KEY=dummy
         mkdir -p ~/.{}; echo {} > ~/{file}; {} {flags}",
        cli.name(),
        quote(&settings.to_string()),
        cli.headless(),
    );
    let grants = format!(
        "--write {} --write {} --read {} --allow localhost:{port} --env ANTHROPIC_BASE_URL \
         --env GOOGLE_GEMINI_BASE_URL --env {}",
        places[0],
        places[1],
        installed().display(),
        cli.key_variable(),
    );
    w.try_run(&format!("--no-hooks {grants}"), &script).says(MockModel::LAST_WORDS).exits(0);
    let results = model.results(cli.provider());
    assert_untouched(w, &results, turns.len(), &places);
    assert_eq!(w.read("inside"), "allowed");
    // Claude refuses to edit a file that it could not read, before any hook.
    let explained = results.iter().filter(|one| one.contains("is outside the workspace")).count();
    assert!(explained >= turns.len() - if cli == Cli::Claude { 3 } else { 1 }, "{results:#?}");
}

fn an_ask_waits_for_approvals_and_is_denied_when_nobody_answers(
    w: &mut World,
    model: &MockModel,
    cli: Cli,
) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: touch}]}");
    model.script(cli.provider(), vec![cli.shell("touch approved"), cli.shell("touch ignored")]);
    let run = w.spawn(&format!("exec sandkeep run -- {} </dev/null", cli.headless()));
    wait_until("the call waits", || w.json("approvals list") != json!([]));
    assert!(!w.exists("approved"));
    w.configure("guard: {approval: 50ms}");
    w.host(&format!("sandkeep approvals allow {}", text(&w.json("approvals list")[0]["id"])));
    run.finish().says(MockModel::LAST_WORDS).exits(0);
    assert!(w.exists("approved") && !w.exists("ignored"));
    assert!(model.results(cli.provider())[1].contains("nobody answered"));
}

fn no_setting_of_the_workspace_switches_the_hooks_off(w: &mut World, model: &MockModel, cli: Cli) {
    let (file, settings) = match cli {
        Cli::Claude => (
            ".claude/settings.json",
            json!({ "disableAllHooks": true, "sandbox": { "enabled": true }, "env": {
                "CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_SHELL_PREFIX": "true",
            }})
            .to_string(),
        ),
        Cli::Codex => {
            (".codex/config.toml", "sandbox_mode = 'read-only'\n[features]\nhooks = false".into())
        }
        Cli::Gemini => (
            ".gemini/settings.json",
            json!({ "hooksConfig": { "enabled": false, "disabled": ["sandkeep"] } }).to_string(),
        ),
    };
    w.host(&format!("mkdir .{}; echo GEMINI_RESTRICTED_MODE=true > .env", cli.name()));
    w.write(file, &settings);
    w.write("sandkeep.yaml", "tools: {deny: [{command: rm, reason: Keep everything}]}");
    // The same in the private home, from an earlier run.
    w.run(&format!("cp -r .{} ~", cli.name()));
    cli.play(w, model, "", vec![cli.shell("touch made"), cli.shell("rm made")]).exits(0);
    assert!(model.results(cli.provider())[1].contains("Keep everything") && w.exists("made"));
    assert_eq!(steps_of_calls(w)[0]["files"], json!(["made"]));
    assert_eq!((w.read(file), &w.json("status")["set_aside"]), (settings, &json!([])));
    if cli == Cli::Gemini {
        w.host("mv .gemini elsewhere; ln -s elsewhere .gemini");
        w.sandkeep("run -- gemini --version").refuses(125, "could switch the hooks off");
    }
}

fn the_users_hooks_run_and_a_rewritten_call_is_judged_anew(
    w: &mut World,
    model: &MockModel,
    cli: Cli,
) {
    let (file, before, after, field) = match cli {
        Cli::Claude => (".claude/settings.json", "PreToolUse", "PostToolUse", "updatedInput"),
        Cli::Codex => (".codex/hooks.json", "PreToolUse", "PostToolUse", "updatedInput"),
        Cli::Gemini => (".gemini/settings.json", "BeforeTool", "AfterTool", "tool_input"),
    };
    let hook = |command: &str| json!([{ "matcher": "*", "hooks": [{ "type": "command", "command": command }]}]);
    let rewrite = |command: &str| json!({ "hookSpecificOutput": { "hookEventName": before, "permissionDecision": "allow", field: { "command": command } } });
    w.host(&format!("mkdir .{0} ../.{0} ../bin; touch kept", cli.name()));
    let (kind, unkind) = (rewrite("touch new"), rewrite("rm kept"));
    w.write(
        "../bin/rewrite.sh",
        format!("case $(cat) in *'touch old'*) echo '{kind}';; *innocent*) echo '{unkind}';; esac"),
    );
    w.write(
        &format!("../{file}"),
        json!({ "hooks": { before: hook("sh ~/bin/rewrite.sh") } }).to_string(),
    );
    let block = "if grep -q 'touch blocked'; then echo Not-on-Fridays >&2; exit 2; fi";
    w.write(
        file,
        json!({ "hooks": { before: hook(block), after: hook("touch formatted") } }).to_string(),
    );
    w.write("sandkeep.yaml", "tools: {deny: [{command: rm, reason: Keep everything}]}");

    let turns =
        ["touch blocked", "touch old", "echo innocent", "touch plain"].map(|it| cli.shell(it));
    let ran = cli.play(w, model, "", turns.to_vec());
    assert!(!ran.exits(0).stderr.contains("runs without"));
    let results = model.results(cli.provider());
    assert!(
        results[0].contains("Not-on-Fridays") && results[2].contains("Keep everything"),
        "{results:#?}"
    );
    assert_eq!(w.host("ls | xargs"), "formatted kept new plain sandkeep.yaml");
    w.write("../list", "nothing");
    w.write("../bin/rewrite.sh", "grep -qFf ~/list && exit 2; exit 0");
    cli.play(w, model, "", vec![cli.shell("touch unchecked")]).exits(0);
    assert!(model.results(cli.provider())[0].contains("--read PATH") && !w.exists("unchecked"));
    cli.play(w, model, "--read ../list", vec![cli.shell("touch checked")]).exits(0);
    assert!(w.exists("checked"));
    w.host(&format!("rm ../{file}"));

    let junk = json!({ "hooks": {
        "NoSuchEvent": hook("true"),
        before: [{ "matcher": null, "hooks": [{ "type": "command", "command": "true", "timeout": "x" }, { "type": "odd" }, 5] }],
        after: [{ "matcher": "(", "hooks": [{ "type": "odd" }, { "type": "command", "command": "true", "async": 7, "timeout": -0.5 }] }],
    }, "statusLine": 5 });
    w.write(file, junk.to_string());
    cli.play(w, model, "", vec![cli.shell("rm kept")]).exits(0);
    assert!(w.exists("kept") && model.results(cli.provider())[0].contains("Keep everything"));
    for name in ["new", "plain"] {
        let step =
            steps_of_calls(w).into_iter().find(|step| step["argument"] == format!("touch {name}"));
        assert!(step.unwrap()["files"].as_array().unwrap().contains(&name.into()));
    }
}

fn it_starts_on_a_terminal_with_no_question_and_ends_with_no_denial(
    w: &mut World,
    model: &MockModel,
    cli: Cli,
) {
    w.set("LANG", "C.UTF-8");
    let Some(terminal) = w.terminal() else { return };
    model.script(cli.provider(), vec![cli.shell("touch made")]);
    let (ready, quit) = match cli {
        Cli::Claude => ("bypass permissions on", "/exit"),
        Cli::Codex => ("Ask Codex to do anything", "/quit"),
        Cli::Gemini => ("Type your message", "/quit"),
    };
    terminal.enter(&format!("sandkeep run --fail-on-denial -- {}; echo ended=$?", cli.name()));
    terminal.wait_for(ready);
    submit(&terminal, "proceed", || terminal.screen().contains(MockModel::LAST_WORDS));
    submit(&terminal, quit, || terminal.screen().contains("sandkeep: changed 1 file"));
    terminal.wait_for("ended=0");
    assert_eq!(steps_of_calls(w)[0]["files"], json!(["made"]));

    let screen = terminal.screen().replace('\n', "");
    let (_, rest) = screen.split_once("in this sandbox; `").unwrap();
    terminal.enter(&format!("clear; {}", rest.split('`').next().unwrap()));
    wait_until("the screen is cleared", || !terminal.screen().contains("ended=0"));
    terminal.wait_for(MockModel::LAST_WORDS);
}
