use sandkeep_policy_formats::{MAX_FILE_BYTES, compile, is_preset_file, load, load_all};
use sandkeep_types::{Error, ErrorKind};

use crate::{check, policy, preset};

const SAMPLE: &str = "\
# The tracker.
preset: {name: tracker, description: Our issue tracker}
network_policies:
  tracker:
    endpoints:
      - host: tracker.example.com  # production
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {method: GET, path: /api/**}
filesystem:
  deny_read: [.env, \"secrets/**\"]
";

fn fault(text: impl AsRef<[u8]>) -> Error {
    load("dir/t.yaml", text.as_ref()).unwrap_err()
}

#[test]
fn a_mistake_is_shown_with_its_file_its_line_and_the_nearest_word() {
    for (right, wrong, line, message) in [
        ("network_policies", "network_policy", 3, "did you mean `network_policies`?"),
        ("enforcement:", "enforcment:", 9, "did you mean `enforcement`?"),
        (": enforce", ": enforec", 9, "did you mean `enforce`?"),
        ("GET", "GTE", 11, "did you mean `GET`?"),
        ("deny_read", "denyRead", 13, "did you mean `deny_read`?"),
        ("443", "70000", 7, "not a port"),
        ("host: ", "host: https://", 6, "not a valid host"),
        ("tracker.example.com", "'*'", 6, "`*` alone"),
        ("/api/**", "api/**", 11, "would never match"),
        ("/api/**", "'/api?x=1'", 11, "has a query"),
        ("enforcement: enforce", "access: full", 10, "not both"),
        ("enforcement: enforce", "port: 80", 9, "given twice"),
        ("[.env, \"secrets/**\"]", ".env", 13, "expected a list"),
        (".env", "$HOME/.ssh", 13, "not expanded"),
        (".env", "“.env”", 13, "curly quote"),
        (".env", "~", 13, "expected a value"),
        (".env", "!keep x", 13, "a tag"),
        ("filesystem", "---\nfilesystem", 13, "second document"),
        ("filesystem", "\0filesystem", 12, "not UTF-8"),
        ("name: tracker", "name: ../x", 2, "not a valid name"),
        ("name: tracker", "name: GitHub", 2, "built-in"),
        ("name: tracker", "name: base", 2, "built-in"),
        ("        port", "\tport", 7, ""),
    ] {
        let error = fault(SAMPLE.replacen(right, wrong, 1));
        let is_placed = error.message.starts_with(&format!("dir/t.yaml:{line}: "));
        assert!(is_placed && error.message.contains(message), "{wrong}: {error}");
    }
    let commented = "{\"filesystem\": {\"denyRead\": [\n// keys\n\"~/.ssh\"]}}";
    assert_eq!(fault(commented).message, "dir/t.yaml:2: a comment starts here");
    assert!(fault("").message.contains("`preset` is missing"));
    assert!(fault(b"# a\n\xff\xfe").message.starts_with("dir/t.yaml:2: this is not UTF-8"));
}

#[test]
fn a_restriction_that_cannot_be_enforced_refuses_the_file() {
    for (right, wrong, line) in [
        ("protocol: rest", "protocol: graphql\n        persisted_queries: deny", 8),
        ("protocol: rest", "protocol: tcp", 10),
        ("enforcement: enforce", "tls: skip", 10),
        ("method: GET, path: /api/**", "operation_type: query", 11),
    ] {
        let error = fault(SAMPLE.replacen(right, wrong, 1));
        assert_eq!(error.kind, ErrorKind::Refused, "{error}");
        assert!(error.message.starts_with(&format!("dir/t.yaml:{line}: ")), "{error}");
    }
}

#[test]
fn a_secret_written_by_mistake_is_not_repeated() {
    for body in ["credentials: {TOKEN: hush}", "env: {allow: [TOKEN=hush]}"] {
        assert!(!format!("{:?}", fault(format!("{SAMPLE}{body}"))).contains("hush"));
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved_and_is_kept_exactly() {
    let summary = |text: &str| {
        let layer = load("t.yaml", text.as_bytes()).unwrap().layer;
        assert_eq!(layer.content, text);
        compile(&[layer]).unwrap().summary()
    };
    for text in [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")),
        format!("---\n{SAMPLE}...\n"),
        format!("{SAMPLE}---\n"),
        SAMPLE.trim_end().replace("443", "'443'").replace("rest", "REST"),
    ] {
        assert_eq!(summary(&text), summary(SAMPLE));
    }
}

#[test]
fn aliases_and_merges_repeat_rules() {
    let body = "
network_policies:
  key:
    endpoints:
      - &read {host: a.com, port: 443, access: read-only}
      - {<<: *read, host: b.com}";
    check(&policy(&[preset("p", body)]), &["GET a.com", "GET b.com"], &["PUT b.com"]);
}

#[test]
fn input_past_a_limit_is_refused_with_that_limit() {
    let padded = |size: usize| format!("{SAMPLE}#{}", "x".repeat(size - SAMPLE.len() - 1));
    let largest = load("t.yaml", padded(MAX_FILE_BYTES).as_bytes()).unwrap().layer;
    let mut bomb = "a0: &a0 [x, x]\n".to_owned();
    let mut tower = bomb.clone();
    for level in 1..70 {
        bomb.push_str(&format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
        tower.push_str(&format!("a{level}: &a{level} [*a{}]\n", level - 1));
    }
    for (error, limit) in [
        (fault(padded(MAX_FILE_BYTES + 1)), "256 KiB"),
        (fault("[".repeat(65) + &"]".repeat(65)), "limit of 64"),
        (fault("[".repeat(100_000)), "limit of 64"),
        (fault("- ".repeat(100_000)), "limit of 64"),
        (fault(tower), "limit of 64"),
        (fault(bomb), "aliases"),
        (compile(&[largest.clone(), largest]).unwrap_err(), "512 KiB"),
    ] {
        assert!(error.kind == ErrorKind::Refused && error.message.contains(limit), "{error}");
    }
}

#[test]
fn a_directory_loads_whole_or_not_at_all() {
    let other = SAMPLE.replacen("tracker,", "other,", 1);
    let all = load_all(&[("b.yaml", SAMPLE), ("a.YML", &other)]).unwrap();
    assert_eq!(all[0].layer.name.as_str(), "other");
    assert!(load_all(&[("a.yaml", SAMPLE), ("b.yaml", "preset:")]).is_err());
    let twice = load_all(&[("a.yaml", SAMPLE), ("b.yaml", SAMPLE)]).unwrap_err();
    assert_eq!(twice.message, "a.yaml and b.yaml are both called `tracker`");
    let read = ["a.YML", "d/a.yaml", "d/.a.yaml", "a.yaml~", "a.json"].map(is_preset_file);
    assert_eq!(read, [true, true, false, false, false]);
}

#[test]
fn a_damaged_file_is_refused_with_a_line_or_loads_and_compiles() {
    let mut rng = fastrand::Rng::with_seed(4);
    let noise = b"\n\t :-[]{},*&!|>'\"#%?<\\~\xc3\x1b";
    for _ in 0..3000 {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes.splice(at..at + rng.usize(..2), [noise[rng.usize(..noise.len())]]);
        }
        match load("t.yaml", &bytes) {
            Ok(loaded) => drop(compile(&[loaded.layer]).unwrap()),
            Err(Error { message, .. }) => {
                assert!(message.starts_with("t.yaml:") && !message.contains('\x1b'), "{message}");
            }
        }
    }
}

#[test]
fn a_rule_that_could_match_nothing_or_anything_is_refused() {
    let endpoint = |text: &str| format!("network_policies: {{a: {{endpoints: [{text}]}}}}");
    let long = "a".repeat(5000);
    for (body, cause) in [
        ("filesystem: {protect: ['*.sh']}".to_owned(), "takes plain paths"),
        ("filesystem: {protect: [~/a]}".to_owned(), "takes plain paths"),
        ("filesystem: {protect: [.]}".to_owned(), "takes plain paths"),
        (format!("filesystem: {{deny_read: [{long}]}}"), "longer than"),
        ("tools: {deny: [curl]}".to_owned(), "could be a tool or a command"),
        ("tools: {deny: [{command: a | b}]}".to_owned(), "no quotes, pipes"),
        ("tools: {deny: [{reason: why}]}".to_owned(), "names no tool or command"),
        ("tools: {deny: [{tool: Bash, command: []}]}".to_owned(), "names no tool or command"),
        (format!("network_policies: {{{:.300}: {{endpoints: []}}}}", long), "past the limit"),
        (endpoint("{port: 1}"), "needs `host` or `allowed_ips`"),
        (endpoint(&format!("{{host: {long}.com, port: 1}}")), "too long"),
        (endpoint("{host: a.com, port: 1, protocol: rest, rules: [{allow: {}}]}"), "is empty"),
    ] {
        let message = fault(format!("preset: {{name: a}}\n{body}")).message;
        assert!(message.contains(cause), "{body:.80}: {message:.200}");
    }
}
