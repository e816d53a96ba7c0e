//! Files as people save them mean what a clean one does, or get a message that names the cause.

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Value, World, cases, json};

cases![
    a_preset_or_srts_settings: EMBEDDED_ONLY,
    the_config_a_prompt_or_a_plan: EMBEDDED_ONLY,
    a_devcontainer: EMBEDDED_ONLY,
];

/// Writes `clean` to `file` in each way, and asks for its `meaning`. `comment` is a line, if the
/// format has such.
fn check(w: &World, file: &str, clean: &str, comment: Option<&str>, meaning: impl Fn() -> Value) {
    w.write(file, clean);
    let expected = meaning();
    let commented = comment.map(|line| clean.replacen('\n', &format!("\n{line}\n"), 2));
    let ways = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("\u{feff}\r\n\r\n{}", clean.replacen('\n', " \r\n\r\n", 2)),
        clean.trim_end().to_owned(),
        clean.replace("a.test", "A.Test"),
    ];
    for saved in ways.into_iter().chain(commented) {
        w.write(file, &saved);
        assert_eq!(meaning(), expected, "{saved:?}");
    }
    w.write(file, clean);
}

fn wide(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn a_preset_or_srts_settings(w: &mut World) {
    let preset = "preset:\n  name: mine\nnetwork_policies:\n  a:\n    endpoints:\n      - host: a.test\n        port: 443\n\
        filesystem:\n  deny_read: [.env]\n";
    let srt = "{\n\"network\": {\"allowedDomains\": [\"a.test\"]},\n\"filesystem\": {\"denyRead\": [\".env\"]}\n}\n";
    w.host("mkdir ../presets");
    for (file, clean, comment, source) in [
        ("../mine.yaml", preset, Some("# why"), "--from-file ../mine.yaml"),
        ("../presets/MINE.YML", preset, Some("# why"), "--from-dir ../presets"),
        ("../mine.json", srt, None, "--from-file ../mine.json"),
        ("../mine.JSON", srt, None, "--from-file ../mine.JSON"),
    ] {
        check(w, file, clean, comment, || {
            w.host(&format!("sandkeep policy add {source}"));
            let codes = ["a.test", "b.test", "--read .env"]
                .map(|what| w.sandkeep(&format!("policy check {what}")).code);
            w.host("sandkeep policy remove mine");
            assert_eq!(codes, [0, 1, 1]);
            json!(codes)
        });
        w.write(file, wide(clean));
        w.sandkeep(&format!("policy add {source}")).refuses(1, "UTF-8");
    }
    w.write("../mine.json", srt.replacen('\n', "\n// why\n", 1));
    w.sandkeep("policy add --from-file ../mine.json").refuses(1, "comments");
}

fn the_config_a_prompt_or_a_plan(w: &mut World) {
    let plan = "name: a\nresources:\n  a:\n    type: fs-directory\n    path: .\nsteps:\n  - on: a\n    run: |\n      one\n      two\n";
    for (file, clean, command, shown) in [
        (
            "../../state/config.yaml",
            "agent:\n  model: codex\n  sandbox: true\n",
            "agent --dry-run hello",
            "codex",
        ),
        (
            "PROMPT.MD",
            "---\nmodel: gemini\nsandbox: true\n---\nhello\n",
            "agent --dry-run --file PROMPT.MD",
            "gemini",
        ),
        ("PLAN.YML", plan, "plan explain PLAN.YML", r"one\ntwo"),
    ] {
        check(w, file, clean, Some("# why"), || {
            let answer = w.json(command).to_string();
            assert!(answer.contains(shown), "{answer}");
            json!(answer.replace(r#"two\n""#, r#"two""#))
        });
        w.write(file, clean.replacen(": ", ":\u{a0}", 1));
        w.sandkeep(command).says("no-break spaces");
        w.write(file, wide(clean));
        let ran = w.sandkeep(&format!("--json {command}"));
        ran.says(if ran.code == 0 { shown } else { "UTF-8" });
        w.host(&format!("rm {file}"));
    }
}

fn a_devcontainer(w: &mut World) {
    if Docker::with(Image::Busybox).is_none() {
        return;
    }
    let clean = format!(
        "{{\n\"image\": \"{}\",\n\"containerEnv\": {{\"WORD\": \"set\"}}\n}}\n",
        Image::Busybox.name()
    );
    check(w, ".devcontainer.json", &clean, Some("// why"), || {
        w.host("sandkeep create box --devcontainer");
        assert_eq!(w.run("echo $WORD"), "set");
        w.json("destroy --purge box")["name"].clone()
    });
    w.write(".devcontainer.json", wide(&clean));
    w.sandkeep("create box --devcontainer").refuses(1, "UTF-8");
}
