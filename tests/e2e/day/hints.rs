//! Each refusal is on record, with a hint that works.

use std::net::TcpListener;

use sandkeep_tests::{Ran, World, cases, column, json};

use crate::web::{PINS, Web};

cases![
    a_port_of_this_machine_is_refused_on_record_in_both_families: AS_ROOT_TOO,
    so_is_an_address_or_an_unusual_port_of_a_name: EMBEDDED_ONLY,
    check_run_and_suggest_agree_on_a_private_address: EMBEDDED_ONLY,
    a_write_beside_the_project_is_refused: AS_USER_AND_ROOT,
    a_rule_that_is_added_later_has_its_certificates: EMBEDDED_ONLY,
    the_systems_roots_are_found_where_fedora_keeps_them: EMBEDDED_ONLY,
    presets_allow_the_hosts_that_their_tools_are_sent_to: EMBEDDED_ONLY,
];

fn connect(host: &str, port: u16) -> String {
    format!(
        "python3 -c 'import socket, sys; socket.create_connection(sys.argv[1:]).close()' {host} {port}"
    )
}

/// Runs the first command of Sandkeep's that `ran` names after "hint".
fn follow(w: &World, ran: &Ran) {
    let hint = ran.stderr.split("hint: ").nth(1).expect(&ran.stderr);
    w.host(hint.split('`').nth(1).unwrap());
}

fn a_port_of_this_machine_is_refused_on_record_in_both_families(w: &mut World) {
    for address in ["127.0.0.1", "::1"] {
        let Ok(server) = TcpListener::bind((address, 0)) else { continue };
        let port = server.local_addr().unwrap().port();
        follow(
            w,
            w.try_run("", &connect(address, port))
                .exits(1)
                .says(&format!("denied localhost:{port}")),
        );
        w.run(&connect(address, port));
    }
    // A test that waits for its own server has tried nothing of this machine's.
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    w.try_run("--fail-on-denial", &format!("! {}", connect("localhost", free))).exits(0);
}

fn so_is_an_address_or_an_unusual_port_of_a_name(w: &mut World) {
    // These are documentation addresses, and the sandbox's network has only loopback.
    let ran = w.try_run(
        "",
        &format!("{} || {}", connect("192.0.2.1", 7000), connect("2001:db8::1", 7001)),
    );
    ran.says("policy allow 192.0.2.1:7000");
    assert_eq!(
        ran.stderr.contains("policy allow '[2001:db8::1]:7001'"),
        TcpListener::bind("[::1]:0").is_ok(),
        "{ran}"
    );

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = connect("a.test", server.local_addr().unwrap().port());
    follow(w, w.try_run(PINS, &script).exits(1));
    w.try_run(PINS, &script).exits(0);
    w.try_run(PINS, &connect("a.test", 7002)).exits(1).says("policy allow a.test:7002");
}

fn check_run_and_suggest_agree_on_a_private_address(w: &mut World) {
    w.host("mkdir ../etc; echo '10.9.8.7 mirror.test' > ../etc/hosts");
    w.mount("--bind ../etc/hosts /etc/hosts");
    w.host("sandkeep policy allow mirror.test");
    w.sandkeep("policy check https://mirror.test/").exits(1).says("private address 10.9.8.7");
    let ran = w.try_run("", "curl -s https://mirror.test/");
    w.sandkeep("policy suggest").says(r#"allowed_ips: ["10.9.8.7"]"#);
    follow(w, &ran);
    w.sandkeep("policy check https://mirror.test/").exits(0);
    assert_eq!(column(&w.json("policy list"), "name"), json!(["allow-mirror.test-443", "base"]));
}

fn a_write_beside_the_project_is_refused(w: &mut World) {
    w.host("git init -q; git commit -q --allow-empty -m First; mkdir -p ../src/inner");
    for script in ["echo r > ../report.md", "git worktree add -q ../fix", "mkdir $PWD/../out"] {
        let ran = w.try_run("", script);
        assert!(ran.says("outside the project").says("--write").code != 0);
    }
    w.run("touch ~/notes /tmp/a; mkdir -p /tmp/b ../project; touch /tmp/b/../c");
    w.host(
        "mkdir -p ../.config/editor; cd ../.config/editor; sandkeep run -- mkdir ~/.config/tool",
    );
    let within = |flags: &str| {
        w.try_host(&format!(
            "cd ../src/inner; sandkeep run {flags} -- sh -c 'cd ..; echo r > report.md'"
        ))
    };
    within("").exits(2).says(&format!("`--write {}/home/src`", w.top().display()));
    within("--write ..").exits(0);
    assert_eq!(w.read("../src/report.md"), "r");
}

fn a_rule_that_is_added_later_has_its_certificates(w: &mut World) {
    let web = Web::start(w);
    let Some(()) = super::with_tools(w).filter(|()| w.has("wget")) else { return };
    w.write("fetch.js", web.fill("console.log('is-waiting'); process.stdin.once('data', () => fetch('https://a.test:PORT/').then(r => r.text()).then(t => { console.log(t); process.exit() }))"));
    let mut run = w.spawn(&web.fill(&format!(
        "exec sandkeep run {PINS} -- sh -ec 'node fetch.js; wget -qO- https://a.test:PORT/'"
    )));
    run.wait_for("is-waiting");
    web.add(w, "late", "a.test", ", access: read-only");
    run.send("");
    run.finish().exits(0).says("ok\nok");
}

fn the_systems_roots_are_found_where_fedora_keeps_them(w: &mut World) {
    const BUNDLE: &str = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";
    w.host(&format!("mkdir -p ../etc/ssl $(dirname ..{BUNDLE})"));
    w.write(&format!("..{BUNDLE}"), "# Fedora's roots\n");
    // A file in the place of the directory hides Debian's bundle.
    w.write("../etc/ssl/certs", "");
    w.overlay("/etc", "../etc");
    for bundle in ["$SSL_CERT_FILE", BUNDLE] {
        w.run(&format!("grep -q Fedora {bundle} && grep -q 'BEGIN CERTIFICATE' {bundle}"));
    }
}

fn presets_allow_the_hosts_that_their_tools_are_sent_to(w: &mut World) {
    for (preset, url) in [
        ("debian", "http://archive.ubuntu.com/ubuntu/dists/noble/InRelease"),
        ("pypi", "https://releases.astral.sh/github/python-build-standalone/a.tar.gz"),
        ("maven", "https://github.com/gradle/gradle-distributions/releases/download/v9.0.0/a.zip"),
        ("github", "https://productionresultssa0.blob.core.windows.net/actions-results/a"),
        ("github-write", "https://github-cloud.s3.amazonaws.com/alambic/media/a"),
    ] {
        w.sandkeep(&format!("policy check {url}")).exits(1);
        w.host(&format!("sandkeep policy add {preset}"));
        w.sandkeep(&format!("policy check {url}")).exits(0);
    }
}
