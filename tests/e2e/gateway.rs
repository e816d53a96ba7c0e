//! `sandkeep serve`, with the real SDKs and with the command line. The SDKs' tests are in `tests/sdk`.

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{
    Process, Ran, Setup, World, cases, column, json, missing, quote, repository, text, wait_until,
};

use crate::agents::installed;

cases![
    the_python_sdk_works: AS_ROOT_TOO,
    users_are_kept_apart,
    the_openai_agents_sdk_edits_a_repository: EMBEDDED_ONLY,
    images_are_templates: AS_USER_AND_ROOT,
    the_javascript_sdk_and_the_typescript_example_work: EMBEDDED_ONLY,
    the_command_line_goes_through_it,
    the_command_line_names_nothing_of_the_nodes: EMBEDDED_ONLY,
    a_terminal_goes_through_it: EMBEDDED_ONLY,
    a_second_gateway_knows_all_that_the_first_did: NATS_ONLY,
    beyond_loopback_it_wants_tls: EMBEDDED_ONLY,
    a_sandbox_has_labels_limits_and_a_time_to_live: EMBEDDED_ONLY,
    the_server_inside_takes_unusual_requests: EMBEDDED_ONLY,
    unusual_and_wrong_requests_get_their_answers: EMBEDDED_ONLY,
    events_are_followed_through_it: EMBEDDED_ONLY,
    an_address_that_is_taken_is_refused_with_the_cure: EMBEDDED_ONLY,
];

fn start(w: &World, options: &str) -> (Process, String) {
    let mut gateway = w.spawn(&format!(
        "NODES_OWN=only-the-nodes exec sandkeep serve --listen 127.0.0.1:0 {options}"
    ));
    gateway.wait_for("\n");
    let url = gateway.output().trim().strip_prefix("Serving at ").expect("its URL").to_owned();
    (gateway, url)
}

/// With both of E2B's URLs set, since an SDK would otherwise call E2B's own.
pub fn serve(w: &mut World) -> Process {
    let (gateway, url) = start(w, "");
    w.set("E2B_API_URL", &url);
    w.set("E2B_SANDBOX_URL", &url);
    gateway
}

/// The variables of a user on another machine.
pub fn user(w: &World, arguments: &str) -> String {
    let token = w.json(&format!("token create {arguments}"));
    format!(
        "env -u SANDKEEP_NATS_URL SANDKEEP_HOME=$TOP/laptop SANDKEEP_URL=$E2B_API_URL SANDKEEP_TOKEN={}",
        text(&token["token"])
    )
}

#[track_caller]
pub fn typed_by(w: &World, user: &str, arguments: &str) -> Ran {
    w.try_host(&format!("exec {user} sandkeep {arguments}"))
}

/// The package `sandkeep` is built as a wheel, and imported from that.
fn pytest(w: &mut World, arguments: &str) {
    let programs = installed().join("python/bin");
    if !programs.join("schemathesis").exists() {
        return missing("the SDKs that .ci/install-python installs");
    }
    let _gateway = serve(w);
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.args(["-r", "sdk/python", "tests/sdk"])
            .arg(w.top())
            .current_dir(repository())
            .status()
            .unwrap()
            .success()
    );
    let mut tests = w.spawn(&format!(
        "PATH=$PATH:{0}; {0}/python -m build --wheel --no-isolation --outdir $TOP/dist $TOP/python >/dev/null 2>&1
        PYTHONPATH=$(ls $TOP/dist/*.whl) {0}/pytest -v --tb=short -p no:cacheprovider -p no:schemathesis -p no:hypothesispytest --basetemp $TOP/scratch $TOP/sdk/{arguments}",
        programs.display()
    ));
    // Each test has the usual time, and not all of them together.
    while !tests.has_ended() {
        let before = tests.output().len();
        wait_until("the next test", || tests.has_ended() || tests.output().len() > before);
    }
    tests.finish().exits(0).says(" passed");
}

fn the_python_sdk_works(w: &mut World) {
    pytest(w, "test_sandboxes.py");
}

fn users_are_kept_apart(w: &mut World) {
    pytest(
        w,
        if w.nats.is_some() {
            "test_boundary.py -k 'not schemathesis'"
        } else {
            "test_boundary.py"
        },
    );
}

fn the_openai_agents_sdk_edits_a_repository(w: &mut World) {
    pytest(w, "test_agents_sdk.py");
}

fn images_are_templates(w: &mut World) {
    if Docker::with(Image::Busybox).is_some() {
        w.set("IMAGE", Image::Busybox.name());
        pytest(
            w,
            if w.setup == Setup::Root {
                "test_images.py -k pulled"
            } else {
                "test_images.py -k 'not pulled'"
            },
        );
    }
}

fn the_javascript_sdk_and_the_typescript_example_work(w: &mut World) {
    let modules = installed().join("node_modules");
    if !modules.join("e2b").exists() {
        return missing("the SDK that .ci/install-agents installs");
    }
    let _gateway = serve(w);
    w.set("E2B_API_KEY", &w.sandkeep("token create js").ok());
    w.set("PATH", &format!("{}/node/bin:$PATH", installed().display()));
    w.write("sdk.mjs", include_str!("../sdk/javascript.mjs"));
    w.write("review.mts", include_str!("../../examples/review.ts"));
    w.host(&format!("ln -s {} node_modules; node sdk.mjs", modules.display()));
    w.try_host("node --experimental-strip-types review.mts 'echo hello >greeting'")
        .exits(0)
        .says("+hello")
        .says("deleted greeting");
}

fn the_command_line_goes_through_it(w: &mut World) {
    let _gateway = serve(w);
    let [first, second, reader] =
        ["first", "second", "first --read-only"].map(|name| user(w, name));
    let run = |arguments: &str| typed_by(w, &first, arguments);
    w.host("echo old >file; head -c 300000 /dev/urandom | base64 >large");
    run("create job --from . --label team=a").ok();
    typed_by(w, &second, "create job").ok();
    let listed = run("list --json --label team=a").json();
    assert_eq!(
        (column(&listed, "owner"), column(&listed, "labels")),
        (json!(["first"]), json!([{ "team": "a" }]))
    );
    assert_eq!(column(&w.json("list"), "name"), json!(["job", "job"]));

    let script = quote("cat >file; echo more >>large; echo $PWD $MINE");
    assert_eq!(
        w.host(&format!(
            "echo new | MINE=sent {first} sandkeep -n job run --env MINE -- sh -c {script}"
        )),
        "/home/user sent"
    );
    run("-n job diff").says("-old\n+new").says("+more");
    typed_by(w, &reader, "-n job log").exits(0).says("file");
    for change in ["undo", "run -- true", "policy add npm", "cp file job:"] {
        typed_by(w, &reader, &format!("-n job {change}")).says("read-only");
    }
    run("-n job undo").ok();
    assert_eq!(run("-n job status --json").json()["protected"], json!([]));
    run("cp job:/home/user/file ../back").ok();
    assert_eq!(w.read("../back"), "old");
    assert_eq!(typed_by(w, &second, "-n job run -- ls -A").ok(), "");
    let id = text(&listed[0]["id"]);
    for command in ["log", "status", "run -- true", "policy add npm", "events", "snapshot list"] {
        typed_by(w, &second, &format!("-n {id} {command}")).says("there is no sandbox");
        run(&format!("-n {id} {command}")).ok();
    }

    run("-n job run --fork try -- touch tried").ok();
    run("apply try").says("tried");
    let served = run("-n job run --detach --json -- python3 -m http.server").exits(0).json();
    let url = run("-n job publish 8000").ok();
    wait_until("the server", || w.try_host(&format!("curl -sf {url}/file")).code == 0);
    typed_by(w, &second, &format!("stop {}", text(&served["run"]))).says("there is no run");
    assert_eq!(typed_by(w, &second, "ps --all --json").json(), json!([]));
    let events = typed_by(w, &second, "events --all --json").ok();
    assert!(events.contains(r#""caller":"second""#) && !events.contains("first"), "{events}");
    run("destroy --force --purge job try").ok();
    assert_eq!(w.host("ls $TOP/state/forks"), "second@job");
}

fn the_command_line_names_nothing_of_the_nodes(w: &mut World) {
    let _gateway = serve(w);
    let [first, second] = ["first", "second"].map(|name| user(w, name));
    let run = |arguments: &str| typed_by(w, &first, arguments);
    run("create job --disk 8MiB").ok();
    w.write("preset.yaml", "preset: {name: wide}\nfilesystem: {read: [/var]}");
    for option in [
        "--read $HOME",
        "--write $HOME",
        "--socket /run",
        "--env node:PATH",
        "--ssh a.test",
        "--sign",
        "--preset ./preset.yaml",
        "--preset node:./preset.yaml",
        "--agent claude",
    ] {
        run(&format!("-n job run {option} -- true")).refuses(125, "a gateway's user cannot");
    }
    run("-n job run --secret node:PATH@a.test -- true").refuses(125, "not set");
    for command in [
        "create other --workspace $HOME/project",
        "-n job snapshot restore --to copy --workspace $TOP/new",
        "snapshot prune",
        "-n job policy check --read /etc",
    ] {
        run(command).says("a gateway's user cannot");
    }
    run("run -- true").says("must name its sandbox");
    run("token create first").says("operator");
    w.sandkeep("quota frist --cpus 1").refuses(1, "frist has no token");
    typed_by(w, &format!("{first}0"), "list").refuses(1, "does not accept SANDKEEP_TOKEN");

    run("policy add npm --user").ok();
    for (who, has_it) in [(&first, true), (&second, false), (&"env".to_owned(), false)] {
        typed_by(w, who, "create fresh").ok();
        assert_eq!(typed_by(w, who, "-n fresh policy list").ok().contains("npm"), has_it);
    }

    w.host("head -c 9M /dev/zero >large");
    run("cp large job:").says("disk limit");
    w.host(r#"python3 -c 'import tarfile; tarfile.open("long.tar", "w").addfile(tarfile.TarInfo("a" * (5 << 20)))'"#);
    run("cp - job: <long.tar").says("headers are too large");
    let filled = run(
        "-n job run --json -- sh -c 'for n in 1 2 3; do head -c 4M /dev/urandom >$n; done; sleep 50'",
    );
    assert_eq!(filled.exits(137).json()["reason"], "disk");
    run("-n job run -- rm 1 2 3").ok();
    run("-n job run -- fallocate -l 1M file").says("not supported");
    run("-n job run -- sh -c 'mkdir -m 300 hidden; for n in $(seq 30); do head -c 1M /dev/zero >hidden/$n; done; sleep 50'").says("disk limit");
    w.host(
        "for n in 1 2 3; do head -c 6M /dev/zero >$TOP/state/forks/first@job/hidden/more$n; done",
    );
    run("-n job run -- true").refuses(125, "twice its disk limit");

    let id = text(&run("list --json").json()[1]["id"]).to_owned();
    w.sandkeep(&format!("-n {id} snapshot restore --to taken")).refuses(1, "only first can copy");
    run("destroy --purge job").ok();
    assert!(!w.exists("../../state/forks/first@job"));
}

fn a_terminal_goes_through_it(w: &mut World) {
    let _gateway = serve(w);
    let first = user(w, "first");
    typed_by(w, &first, "create job").ok();
    let Some(terminal) = w.terminal() else { return };
    terminal.enter(&format!(
        "{first} sandkeep -n job run -- sh -c 'stty size; read -r word; echo got-$word'"
    ));
    terminal.wait_for("30 100");
    terminal.enter("this");
    terminal.wait_for("got-this");
}

fn a_second_gateway_knows_all_that_the_first_did(w: &mut World) {
    let (first, url) = start(w, "");
    let token = w.sandkeep("token create first").ok();
    let made =
        w.try_host(&format!("curl -sf -X POST -H 'x-api-key: {token}' {url}/v2/sandboxes")).json();
    let keys = format!(
        "-H 'e2b-sandbox-id: {}' -H 'x-access-token: {}'",
        text(&made["sandboxID"]),
        text(&made["envdAccessToken"])
    );
    w.host(&format!("curl -sf {keys} --data-binary text {url}/files?path=file"));
    let (_second, other) = start(w, "");
    drop(first);
    assert_eq!(w.host(&format!("curl -sf {keys} {other}/files?path=file")), "text");
    w.sandkeep(&format!("token revoke {token}")).ok();
    assert_eq!(w.try_host(&format!("curl -s {keys} {other}/files?path=file")).json()["code"], 401);
    assert_eq!(w.json("token list"), json!([]));
}

fn beyond_loopback_it_wants_tls(w: &mut World) {
    w.sandkeep("serve --listen 0.0.0.0:0").refuses(2, "plain text");
    if !w.has("openssl") {
        return;
    }
    w.host(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=gateway \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>/dev/null",
    );
    w.sandkeep("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key cert.pem")
        .refuses(2, "cannot use cert.pem");
    let (_gateway, url) = start(w, "--tls-cert cert.pem --tls-key key.pem");
    w.set("E2B_API_URL", &url);
    let first = user(w, "first");
    typed_by(w, &first, "create job").refuses(1, "certificate");
    typed_by(w, &format!("{first} SSL_CERT_FILE=cert.pem"), "create job").ok();
}

fn a_sandbox_has_labels_limits_and_a_time_to_live(w: &mut World) {
    assert_eq!(w.try_run("--cpus 1", "nproc").ok(), "1");
    w.host("mkdir ../short; echo kept >../short/file");
    w.sandkeep("create short --workspace ../short --ttl 3s --label kind=brief --cpus 1").ok();
    assert_eq!(column(&w.json("list --label kind=brief"), "name"), json!(["short"]));
    w.try_run("-n short", "nproc; sleep 600").says("1\n");
    wait_until("its end", || w.json("list --label kind=brief") == json!([]));
    assert_eq!(w.read("../short/file"), "kept");
}

fn the_server_inside_takes_unusual_requests(w: &mut World) {
    pytest(w, "test_envd.py");
}

fn unusual_and_wrong_requests_get_their_answers(w: &mut World) {
    pytest(w, "test_requests.py");
}

fn events_are_followed_through_it(w: &mut World) {
    let _gateway = serve(w);
    let [first, second] = ["first", "second"].map(|name| user(w, name));
    typed_by(w, &first, "create early").ok();
    let mut following = w.spawn(&format!("exec {first} sandkeep events --all --follow --json"));
    following.wait_for("early");
    typed_by(w, &second, "create foreign").ok();
    typed_by(w, &first, "create latest").ok();
    following.wait_for("latest");
    assert!(!following.output().contains("foreign"), "{}", following.output());
}

fn an_address_that_is_taken_is_refused_with_the_cure(w: &mut World) {
    let (_first, url) = start(w, "");
    w.sandkeep(&format!("serve --listen {}", url.trim_start_matches("http://")))
        .refuses(1, "in use")
        .says("choose another address with --listen");
}
