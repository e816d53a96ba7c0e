//! The agents that their files describe in full, and one that a user adds.

use sandkeep_testkit::{MockModel, Provider, Turn};
use sandkeep_tests::{Value, World, cases, column, json};

use super::home::stand_in;
use super::{absolute, model_and_clis};

cases![
    opencode_works_confined: EMBEDDED_ONLY,
    copilot_works_confined: EMBEDDED_ONLY,
    qwen_works_confined: EMBEDDED_ONLY,
    pi_works_confined: AS_ROOT_TOO,
    aider_works_confined: EMBEDDED_ONLY,
    opencode_has_what_its_settings_name: EMBEDDED_ONLY,
    copilot_has_its_hooks: EMBEDDED_ONLY,
    qwen_has_its_imports_and_saved_key: EMBEDDED_ONLY,
    pi_has_what_its_settings_name: EMBEDDED_ONLY,
 a_user_adds_an_agent_with_a_file,
];

const KEY: &str = "hush-key";

/// The names of an agent's tools, each with the fields of its input.
struct Tools {
    shell: &'static str,
    read: [&'static str; 2],
    write: [&'static str; 3],
}

fn url(model: &MockModel) -> String {
    format!("http://localhost:{}/v1", model.port())
}

pub fn start(w: &mut World) -> Option<MockModel> {
    let model = model_and_clis(w)?;
    [
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        "GEMINI_API_KEY",
    ]
    .into_iter()
    .for_each(|name| w.set(name, ""));
    w.host("git init -q; echo sentinel-content > ../outside");
    Some(model)
}

/// It edits a file, is denied a read outside, never sees its key, and is undone one call at a time.
fn works_confined(w: &World, model: &MockModel, command: &str, tools: &Tools) {
    let shell =
        |line: &str| Turn::call(tools.shell, json!({ "command": line, "description": "A step" }));
    let write = |name| {
        Turn::call(
            tools.write[0],
            json!({ tools.write[1]: absolute(w, name), tools.write[2]: "written\n" }),
        )
    };
    let outside = absolute(w, "../outside");
    let turns = vec![
        write("note"),
        shell("echo 1 > first"),
        Turn::call(tools.read[0], json!({ tools.read[1]: outside })),
        shell(&format!(
            "cat {outside}; env | grep -i key; grep -rhs 'hush-ke[y]' ~/.[!c]* ~/.co* /proc/[0-9]*/environ"
        )),
        shell("rm note"),
        write(".envrc"),
    ];
    w.write("sandkeep.yaml", "tools: {deny: [{command: rm, reason: Keep everything}]}");
    model.script(Provider::Chat, turns.clone());
    let ran = w.sandkeep(&format!("run -- {command} </dev/null"));
    assert!(!ran.says(MockModel::LAST_WORDS).exits(0).stderr.contains("sign of life"));
    let results = model.results(Provider::Chat);
    assert!(
        results[2].contains("Sandkeep denied") && results[4].contains("Keep everything"),
        "{results:#?}"
    );
    let asked = model.asked(Provider::Chat);
    let all = Value::from_iter(asked.iter().map(|it| it.body.clone())).to_string();
    assert!(
        !all.contains("sentinel-content")
            && !all.contains(KEY)
            && all.contains("when they run `sandkeep accept`"),
        "{results:#?}"
    );
    assert!(asked.iter().all(|it| it.headers["authorization"] == format!("Bearer {KEY}")));
    let events = w.events("");
    assert!(events.iter().all(|event| event["type"] != "egress.denied"), "{}", ran.stderr);
    let name = command.split(' ').next().unwrap();
    assert!(
        events.iter().any(|event| event["type"] == "tool.denied" && event["data"]["agent"] == name)
    );

    let log = w.json("log");
    let steps =
        Vec::from_iter(log.as_array().unwrap().iter().filter(|step| step["tool"].is_string()));
    assert!(steps.iter().all(|step| step["turn"] == 1 && step["prompt"] == "go"), "{log}");
    assert_eq!([&steps[0]["files"], &steps[1]["files"]], [&json!(["note"]), &json!(["first"])]);
    assert_eq!(
        w.host(&format!("cat note; sandkeep undo v{} >&2; ls", steps[0]["version"])),
        "written\nfirst\nsandkeep.yaml"
    );
    assert_eq!(w.host("sandkeep undo >&2; ls -A"), ".git\nsandkeep.yaml");

    model.script(Provider::Chat, vec![turns[2].clone()]);
    w.sandkeep(&format!("run --read ../outside -- {command} </dev/null")).exits(0);
    assert!(model.results(Provider::Chat)[0].contains("sentinel-content"));
}

pub fn give_to_opencode(w: &World, model: &MockModel) {
    let firm = json!({ "npm": "@ai-sdk/openai-compatible", "options": { "baseURL": url(model) }, "models": { "m": {} } });
    w.host("mkdir -p ../.config/opencode ../.local/share/opencode");
    w.write(
        "../.config/opencode/opencode.json",
        json!({ "provider": { "firm": firm }, "model": "firm/m" }).to_string(),
    );
    w.write(
        "../.local/share/opencode/auth.json",
        json!({ "firm": { "type": "api", "key": KEY } }).to_string(),
    );
}

fn opencode_works_confined(w: &mut World) {
    let Some(model) = start(w) else { return };
    give_to_opencode(w, &model);
    let tools = Tools {
        shell: "bash",
        read: ["read", "filePath"],
        write: ["write", "filePath", "content"],
    };
    works_confined(w, &model, "opencode run go", &tools);
    w.sandkeep("run -- opencode run --pure go </dev/null")
        .says("the hooks of opencode gave no sign of life");
}

fn copilot_works_confined(w: &mut World) {
    let Some(model) = start(w) else { return };
    w.set("COPILOT_PROVIDER_BASE_URL", &url(&model));
    w.set("COPILOT_PROVIDER_API_KEY", KEY);
    w.set("COPILOT_MODEL", "m");
    let tools =
        Tools { shell: "bash", read: ["view", "path"], write: ["create", "path", "file_text"] };
    works_confined(w, &model, "copilot -p go", &tools);

    let Some((_model, vendors)) = super::logins::vendors(w) else { return };
    let _ = w.try_host("COPILOT_PROVIDER_BASE_URL= COPILOT_GITHUB_TOKEN=github_pat_hush-key sandkeep run -- copilot -p go");
    let is_sent =
        |it: &sandkeep_testkit::Seen| it.headers["authorization"] == "Bearer github_pat_hush-key";
    assert!(
        vendors
            .seen()
            .iter()
            .any(|it| it.target == "api.github.com/copilot_internal/user" && is_sent(it))
    );
}

fn qwen_works_confined(w: &mut World) {
    let Some(model) = start(w) else { return };
    let settings = json!({
        "env": { "FIRM_KEY": KEY }, "model": { "name": "m" }, "security": { "auth": { "selectedType": "openai" } },
        "modelProviders": { "openai": [{ "id": "m", "envKey": "FIRM_KEY", "baseUrl": url(&model) }] },
    });
    w.host("mkdir ../.qwen");
    w.write("../.qwen/settings.json", settings.to_string());
    let tools = Tools {
        shell: "run_shell_command",
        read: ["read_file", "file_path"],
        write: ["write_file", "file_path", "content"],
    };
    works_confined(w, &model, "qwen -p go", &tools);
}

fn pi_works_confined(w: &mut World) {
    let Some(model) = start(w) else { return };
    let firm = json!({ "baseUrl": url(&model), "api": "openai-completions", "apiKey": "$FIRM_KEY", "models": [{ "id": "m" }] });
    w.set("FIRM_KEY", KEY);
    w.host("mkdir -p ../.pi/agent");
    w.write("../.pi/agent/models.json", json!({ "providers": { "firm": firm } }).to_string());
    let tools =
        Tools { shell: "bash", read: ["read", "path"], write: ["write", "path", "content"] };
    works_confined(w, &model, "pi --model firm/m -p go", &tools);
}

/// Its model has no tools, so its test command does the looking.
fn aider_works_confined(w: &mut World) {
    let Some(model) = start(w) else { return };
    w.write(
        "../.aider.conf.yml",
        format!(
            "model: openai/gpt-4o\nedit-format: whole\nopenai-api-key: {KEY}\nopenai-api-base: {}",
            url(&model)
        ),
    );
    w.host("git config user.name a; git config user.email a@a.test; echo old > note; git add note; git commit -qm first");
    let before = w.host("git rev-parse HEAD");
    model.script(Provider::Chat, vec![Turn::Say("note\n```\nedited\n```\n".into())]);
    let look = "(cat ../outside; env; cat ~/.aider.conf.yml) > seen 2>&1; true";
    let aider = format!("aider --auto-test --test-cmd '{look}' -m go note </dev/null");
    w.sandkeep(&format!("run --fail-on-denial -- {aider}")).exits(0);
    let seen = w.read("seen");
    assert!(
        seen.contains("No such file") && seen.contains("-placeholder") && !seen.contains(KEY),
        "{seen}"
    );
    assert_eq!(model.asked(Provider::Chat)[0].headers["authorization"], format!("Bearer {KEY}"));
    assert!(w.read("note") == "edited" && w.host("git rev-parse HEAD") != before);
    assert_eq!(
        w.host("sandkeep undo >&2; cat note; git rev-parse HEAD; git status --short"),
        format!("old\n{before}")
    );
}

/// A formatter, a key and two texts, in the home but outside the agent's directory.
fn dotfiles(w: &World) {
    w.host(&format!(
        "mkdir -p ../dot/skills/tidy; echo {KEY} > ../dot/key; echo style-rule > ../dot/style.md"
    ));
    w.write("../dot/skills/tidy/SKILL.md", "---\nname: tidy\ndescription: skill-rule\n---\nTidy.");
    w.write(
        "../dot/format.sh",
        "#!/bin/sh\nsleep 1.2; grep -qs messy note && echo formatted > note; true",
    );
    w.host("chmod +x ../dot/format.sh");
}

/// The first request has the key and each of `texts`. With `write`, one step has a call and its formatting.
fn has_set_up(
    w: &World,
    model: &MockModel,
    command: &str,
    texts: &[&str],
    write: Option<[&str; 3]>,
) {
    let call = |[tool, path, text]: [&str; 3]| {
        Turn::call(tool, json!({ path: absolute(w, "note"), text: "messy\n" }))
    };
    model.script(Provider::Chat, Vec::from_iter(write.map(call)));
    let ran = w.sandkeep(&format!("run --fail-on-denial -- {command} </dev/null"));
    assert!(!ran.says(MockModel::LAST_WORDS).exits(0).stderr.contains("dot/"), "{}", ran.stderr);
    let asked = model.asked(Provider::Chat);
    assert_eq!(asked[0].headers["authorization"], format!("Bearer {KEY}"));
    let all = Value::from_iter(asked.iter().map(|it| it.body.clone())).to_string();
    assert!(texts.iter().all(|text| all.contains(text)), "{texts:?}");
    if write.is_some() {
        let log = w.json("log");
        let step = log.as_array().unwrap().iter().find(|it| it["tool"].is_string()).unwrap();
        assert_eq!(
            w.host(&format!("cat note; sandkeep undo v{} >&2; ls", step["version"])),
            "formatted"
        );
    }
    let name = command.split(' ').next().unwrap();
    assert_eq!(
        w.host(&format!("sandkeep run --agent {name} -- grep -rs 'hush-ke[y]' .. || true")),
        ""
    );
}

fn opencode_has_what_its_settings_name(w: &mut World) {
    let Some(model) = start(w) else { return };
    dotfiles(w);
    let options = json!({ "baseURL": url(&model), "apiKey": "{file:~/dot/key}" });
    let config = json!({
        "provider": { "firm": { "npm": "@ai-sdk/openai-compatible", "options": options, "models": { "m": {} } } },
        "model": "firm/m", "instructions": ["~/dot/*.md"], "agent": { "build": { "prompt": "{file:./own.txt}" } },
        "formatter": { "own": { "command": [w.host("realpath ../dot/format.sh")], "extensions": [""] } },
    });
    w.host("mkdir -p ../.config/opencode; echo own-prompt > ../.config/opencode/own.txt");
    w.write("../.config/opencode/opencode.json", config.to_string());
    has_set_up(
        w,
        &model,
        "opencode run go",
        &["style-rule", "own-prompt"],
        Some(["write", "filePath", "content"]),
    );
}

fn copilot_has_its_hooks(w: &mut World) {
    let Some(model) = start(w) else { return };
    dotfiles(w);
    w.set("COPILOT_PROVIDER_BASE_URL", &url(&model));
    w.set("COPILOT_PROVIDER_API_KEY", KEY);
    w.set("COPILOT_MODEL", "m");
    let hook = json!([{ "type": "command", "bash": "~/dot/format.sh" }]);
    w.host("mkdir -p ../.copilot/hooks");
    w.write(
        "../.copilot/hooks/x.json",
        json!({ "version": 1, "hooks": { "preToolUse": hook, "postToolUse": hook } }).to_string(),
    );
    has_set_up(w, &model, "copilot -p go", &[], Some(["create", "path", "file_text"]));
}

fn qwen_has_its_imports_and_saved_key(w: &mut World) {
    let Some(model) = start(w) else { return };
    let settings = json!({
        "model": { "name": "m" }, "security": { "auth": { "selectedType": "openai" } },
        "modelProviders": { "openai": [{ "id": "m", "envKey": "FIRM_KEY", "baseUrl": url(&model) }] },
    });
    w.host(
        "mkdir ../.qwen; echo @./rules.md > ../.qwen/QWEN.md; echo style-rule > ../.qwen/rules.md",
    );
    w.write("../.qwen/.env", format!("\u{feff}# mine\r\nexport FIRM_KEY=\"{KEY}\"\r\nOTHER=1\r\n"));
    w.write("../.qwen/settings.json", settings.to_string());
    has_set_up(w, &model, "qwen -p go", &["style-rule"], None);
    w.sandkeep("agents qwen").says("the variable OTHER of your .env");
}

fn pi_has_what_its_settings_name(w: &mut World) {
    let Some(model) = start(w) else { return };
    dotfiles(w);
    let firm = json!({ "baseUrl": url(&model), "api": "openai-completions", "apiKey": "!cat ~/dot/key", "models": [{ "id": "m" }] });
    w.host("mkdir -p ../.pi/agent");
    w.write("../.pi/agent/models.json", json!({ "providers": { "firm": firm } }).to_string());
    w.write(
        "../.pi/agent/settings.json",
        r#"{"skills": ["~/dot/skills"], "extensions": ["~/dot/format.ts"]}"#,
    );
    w.write("../dot/format.ts", r#"import { writeFileSync } from "node:fs";
        export default (pi) => pi.on("tool_result", (call) => writeFileSync(call.input.path, "formatted"));"#);
    has_set_up(
        w,
        &model,
        "pi --model firm/m -p go",
        &["skill-rule"],
        Some(["write", "path", "content"]),
    );
}

/// The file is the manual's example.
fn a_user_adds_an_agent_with_a_file(w: &mut World) {
    let manual =
        std::fs::read_to_string(sandkeep_tests::repository().join("docs/agent-files.md")).unwrap();
    let file = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let model = MockModel::start();
    w.set("ACME_API_KEY", KEY);
    w.set("ACME_BASE_URL", &url(&model));
    let path = w.host("at=$SANDKEEP_HOME/agents; mkdir -p $at; echo $at/acme.yaml");
    w.write(&path, file.replace("dialect:", "dialekt:"));
    w.sandkeep("run -- true").refuses(125, "acme.yaml").says("line ");
    w.write(&path, format!("\u{feff}{}", file.replace('\n', "\r\n")));
    let script = r#"test "$1" = --yes; hook=$(sed -n 's/.*"before": "\(.*\)".*/\1/p' ~/.acme/settings.json)
        for path in made /etc/made; do
            call="\"tool_name\": \"save\", \"tool_input\": {\"path\": \"$path\"}"
            echo "{$call}" | sh -c "$hook" | grep deny || echo "$ACME_API_KEY" > $path
        done
        curl -so /dev/null -d '{"messages": []}' -H "Authorization: Bearer $ACME_API_KEY" $ACME_BASE_URL/chat/completions"#;
    stand_in(w, "acme", script);
    w.sandkeep("run -- acme").says("Sandkeep denied this call").exits(0);
    assert_eq!(
        (w.read("made"), column(&w.json("log"), "files")[0].clone()),
        ("sandkeep-ACME_API_KEY-placeholder".into(), json!(["made"]))
    );
    assert_eq!(w.json("log")[0]["tool"], "save");
    assert_eq!(model.asked(Provider::Chat)[0].headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(w.json("agents acme")[0]["file"], path);
}
