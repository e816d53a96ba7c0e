//! What commands say when there is nothing to show, or when a request cannot be met.

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{World, cases, column, json, text};

use crate::calls::{after, bash, before};

cases![
    an_empty_answer_says_so_and_how_to_fill_it: EMBEDDED_ONLY,
    a_wrong_request_names_its_cause: EMBEDDED_ONLY,
    a_wrong_grant_or_program_starts_nothing: EMBEDDED_ONLY,
    status_names_what_is_not_covered_and_what_is_weaker_than_it_looks: EMBEDDED_ONLY,
    trust_is_taken_back_and_a_broken_devcontainer_is_not_in_its_way: EMBEDDED_ONLY,
    policy_check_names_a_breach_and_a_toolchain: EMBEDDED_ONLY,
    the_log_names_a_denied_call_and_what_an_agent_had_set_aside: EMBEDDED_ONLY,
    an_ambiguous_id_is_refused: EMBEDDED_ONLY,
    a_cursor_of_another_log_says_so_and_a_broken_one_is_refused: EMBEDDED_ONLY,
    a_prompt_has_its_front_matter_read_and_a_failure_is_json: EMBEDDED_ONLY,
    doctor_names_what_stops_its_own_checks: EMBEDDED_ONLY,
];

fn an_empty_answer_says_so_and_how_to_fill_it(w: &mut World) {
    w.host("sandkeep create app");
    for (arguments, said) in [
        ("log", "there is no step to show; `sandkeep run -- CMD`"),
        ("log --denied", "nothing was denied"),
        ("snapshot list", "there is no snapshot yet"),
        ("approvals list", "no call waits"),
        ("nodes", "test  up"),
    ] {
        w.sandkeep(arguments).exits(0).says(said);
    }
    w.sandkeep("snapshot restore").refuses(1, "there is no snapshot yet");
    w.host("sandkeep snapshot create; sandkeep -n app snapshot verify");
    w.sandkeep("snapshot restore --dry-run").exits(0).says("changes nothing");
    w.run("true");
    w.sandkeep("policy suggest").exits(0).says("denied nothing");
    w.host("sandkeep destroy app");
    w.sandkeep("list --all").exits(0).says("destroyed; -n ");
}

fn a_wrong_request_names_its_cause(w: &mut World) {
    w.host(
        "sandkeep snapshot create --label one; sandkeep snapshot restore --to copy
        mkdir empty large; echo 'preset: {name: twin}' | tee a.yaml > b.yaml
        for n in 1 2 3; do yes '# padding' | head -c 200000 > large/$n.yaml; done",
    );
    for (arguments, code, cause) in [
        ("snapshot create --label one", 1, "v1 already has the label `one`"),
        ("snapshot create --label ''", 2, "it is empty"),
        ("snapshot create --label \"$(printf 'a\\tb')\"", 2, "control character"),
        ("snapshot restore --to project --force", 2, "leave out `--to`"),
        ("snapshot restore --to copy --force --workspace ../else", 1, "cannot move"),
        ("policy add --from-file a.yaml --from-file b.yaml", 1, "two files are called `twin`"),
        ("policy add --from-dir empty", 1, "has no .yaml or .yml file"),
        ("policy add --from-dir large", 1, "pass the limit of 512 KiB"),
        ("policy remove base", 1, "base layer cannot be removed"),
        ("policy check a.test --method 'G T'", 2, "not an HTTP method"),
        ("trust", 1, "has no sandkeep.yaml and no devcontainer.json"),
        ("doctor --node far", 2, "only the machine that it runs on"),
    ] {
        w.sandkeep(arguments).says(cause).exits(code);
    }
    assert_eq!(column(&w.json("policy list"), "name"), json!(["base"]));
    w.try_host("SANDKEEP_NATS_CERT=a sandkeep list").says("set both").exits(2);
    w.try_host("SANDKEEP_NATS_URL='nats://[' sandkeep list").refuses(2, "not valid");

    w.write("plan.yaml", "name: a\nresources: {b: {type: container-instance, path: .}}\nsteps: []");
    w.sandkeep("plan run plan.yaml").says("needs an `image`");

    let run = w.start_run("", "true", "");
    let opening = &w.json("log")[0]["from"];
    w.sandkeep(&format!("snapshot delete v{opening}")).refuses(1, "still needs");
    run.finish().exits(0);
}

fn a_wrong_grant_or_program_starts_nothing(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.host(
        "mkdir ../else; touch ../else/file; sandkeep create app
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"../else/socket\")'
        echo '#!/no/such/shell' > script; chmod +x script",
    );
    for (flags, cause) in [
        ("--socket ../else/file", "not a Unix socket"),
        ("--read ../else/socket", "grant it with `--socket`"),
        ("--memory 10K", "at least 1M"),
        ("--preset absent.yaml", "absent.yaml"),
        ("--preset nmp", "nmp"),
    ] {
        assert_ne!(w.try_run(flags, "touch ran").says(cause).code, 0);
    }
    w.try_host("SANDKEEP_LANDLOCK_ABI=x sandkeep run -- touch ran").says("be a number");
    w.sandkeep("run -- ./script").refuses(127, "its interpreter was not found");
    w.try_host("SSL_CERT_FILE=absent.pem sandkeep run --allow a.test -- touch ran")
        .refuses(125, "cannot read SSL_CERT_FILE");
    w.try_host("TOKEN=$(printf 'a\\nb') sandkeep run --secret TOKEN@a.test -- touch ran")
        .says("cannot be sent in a header");
    assert!(!w.exists("ran"));
    w.write("../one.yaml", "preset: {name: one}\nfilesystem: {read: [~/else/f*]}");
    assert_eq!(w.try_run("--preset ../one.yaml --preset npm", "ls ../else").ok(), "file");
}

fn status_names_what_is_not_covered_and_what_is_weaker_than_it_looks(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.configure("snapshot: {exclude: [logs]}");
    w.write(
        "sandkeep.yaml",
        "filesystem: {write: [~/else]}\nnetwork_policies:\n  a:\n    \
         endpoints: [{host: a.test, port: 443}]\n    binaries: [{path: /no/such/program}]",
    );
    w.host(
        "mkdir -p logs target ../else ~/.npm/_cacache; touch logs/a
        echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'",
    );
    w.sandkeep("trust").exits(0).says("only programs that this machine does not have");
    let status = w.sandkeep("status");
    for said in [
        "target (tagged with CACHEDIR.TAG)",
        "logs (excluded in config.yaml)",
        "socket (a socket or a device)",
        "else: 4 entries",
        "(a private copy of this cache)",
        "`binaries` tells programs apart",
    ] {
        status.exits(0).says(said);
    }
    w.try_host("SANDKEEP_LANDLOCK_ABI=0 sandkeep status").says("nothing can run here");
}

fn trust_is_taken_back_and_a_broken_devcontainer_is_not_in_its_way(w: &mut World) {
    w.host("mkdir ../else .devcontainer; touch ../else/file");
    w.write("sandkeep.yaml", "filesystem: {read: [~/else]}");
    w.write(".devcontainer/devcontainer.json", "{");
    w.sandkeep("trust").exits(0).says("the devcontainer is left as it was");
    w.run("cat ../else/file");

    if Docker::with(Image::Busybox).is_none() {
        return;
    }
    w.write(
        ".devcontainer/devcontainer.json",
        json!({ "image": Image::Busybox.name(), "privileged": true }).to_string(),
    );
    w.sandkeep("-n project trust").exits(0).says("It grants").says("be privileged");
    let revoked = w.sandkeep("trust --revoke --devcontainer --workspace .");
    revoked.exits(0).says("devcontainer.json is not trusted");
    w.run("cat ../else/file");
    w.sandkeep("trust --revoke").exits(0).says("sandkeep.yaml is not trusted");
    w.try_run("", "cat ../else/file").exits(1);

    let Some(terminal) = w.terminal() else { return };
    w.host("rm -r .devcontainer");
    for (answer, said) in [("n", "stays untrusted"), ("y", "Trusted, until")] {
        terminal.enter("clear; sandkeep trust");
        sandkeep_tests::wait_until("it asks", || {
            terminal.screen().trim_end().lines().last().is_some_and(|it| it.contains("trust it?"))
        });
        terminal.enter(answer);
        terminal.wait_for(said);
        assert_eq!(w.try_run("", "cat ../else/file").code == 0, answer == "y");
    }
}

fn policy_check_names_a_breach_and_a_toolchain(w: &mut World) {
    w.write(
        "../audit.yaml",
        "preset: {name: audit}\nnetwork_policies: {a: {endpoints: [{host: a.test, port: 443, \
         protocol: rest, enforcement: audit, access: read-only}]}}",
    );
    w.host(
        "sandkeep policy add --from-file ../audit.yaml; mkdir -p ../tool/bin; touch ../tool/bin/x",
    );
    w.sandkeep("policy check https://a.test --method POST").says("recorded as a breach");
    assert_eq!(w.host("sandkeep policy show audit"), w.read("../audit.yaml"));
    w.try_host("PATH=$PATH:$HOME/tool/bin sandkeep policy check --read ../tool/bin/x")
        .exits(0)
        .says("a toolchain on PATH");
    w.sandkeep("policy check --read ../tool/bin/x").exits(1);
}

fn the_log_names_a_denied_call_and_what_an_agent_had_set_aside(w: &mut World) {
    w.write("../sentinel", "secret");
    let denied = before(1, "Read", "file_path", "../sentinel").replace('\n', " || true\n");
    let open = before(3, "Bash", "command", "plant") + "touch .envrc kept\n";
    w.try_run("", &[denied, bash(2, "touch first"), open].concat()).exits(0).says(".envrc");
    w.sandkeep("log").exits(0).says("denied Read ").says(".envrc");
    w.host("sandkeep undo");
    assert_eq!(w.host("ls -A"), "");
    // Outside a run there is no step to end.
    w.host(&after(9));
}

fn an_ambiguous_id_is_refused(w: &mut World) {
    w.host("for n in $(seq 17); do sandkeep run -- touch a$n; done");
    // Of seventeen ids, two start with the same digit.
    let ambiguous = |ids: sandkeep_tests::Value| {
        let mut firsts = Vec::from_iter(ids.as_array().unwrap().iter().map(|id| &text(id)[..1]));
        firsts.sort_unstable();
        firsts.windows(2).find(|pair| pair[0] == pair[1]).unwrap()[0].to_owned()
    };
    let prefix = ambiguous(column(&w.json("log"), "run"));
    w.sandkeep(&format!("undo --run {prefix}")).refuses(1, "several runs");
    let run = w.json("log")[0]["run"].clone();
    assert_eq!(w.json(&format!("undo --run {:.8}", text(&run)))["files"], json!(["a1"]));
}

fn a_cursor_of_another_log_says_so_and_a_broken_one_is_refused(w: &mut World) {
    w.run("true");
    assert!(!w.events("--cursor mine").is_empty());
    let file = w.host("grep -rl '\"seq\"' $SANDKEEP_HOME --include '*mine*'");
    w.host(&format!(r#"sed -i 's/"log": *"/&x/' {file}"#));
    w.sandkeep("events --cursor mine").exits(0).says("was replaced");
    assert_eq!(w.sandkeep("events --cursor mine").exits(0).stderr, "");
    w.write(&file, "{");
    w.sandkeep("events --cursor mine").refuses(1, "cannot be read");
}

fn a_prompt_has_its_front_matter_read_and_a_failure_is_json(w: &mut World) {
    let report = w.json("agent --dry-run -- \"$(printf -- '---\\nmodel: codex\\n---\\ngo')\"");
    assert_eq!(column(&report["candidates"], "provider"), json!(["codex"]));
    crate::agents::home::stand_in(w, "claude", "cat >/dev/null");
    let failed = w.sandkeep("--json agent --model claude go").exits(1).json();
    assert!(failed["failed"].to_string().contains("it ended with no answer"), "{failed}");
    w.host("sandkeep create app");
    w.sandkeep("-n app agent --model claude go").refuses(2, "sandboxing is off");
}

fn doctor_names_what_stops_its_own_checks(w: &mut World) {
    crate::agents::home::stand_in(w, "claude", "exit 3");
    w.sandkeep("doctor").exits(0).says("warning");
    w.try_host("TMPDIR=/no/such/place sandkeep doctor")
        .exits(1)
        .says("set TMPDIR")
        .says("installed, but nothing can run");
}
