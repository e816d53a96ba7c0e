//! Real clients through a run's proxy. The proxy's own tests have its finer points.

use std::net::TcpStream;

use sandkeep_testkit::EchoServer;
use sandkeep_tests::{World, cases, column, json, text};

use crate::web::{PINS, Web};

cases![
    curl_git_and_node_reach_an_allowed_server_and_no_other,
    npm_and_pip_reach_an_allowed_registry_and_no_other: EMBEDDED_ONLY,
    cargo_reaches_an_allowed_registry_and_no_other: EMBEDDED_ONLY,
    each_kind_of_rule_allows_and_denies,
    a_denial_teaches_what_would_allow_it,
    a_secret_reaches_its_endpoint_and_appears_nowhere_else: AS_ROOT_TOO,
    a_push_works_and_its_setting_is_saved: EMBEDDED_ONLY,
    a_port_is_published_out_and_one_is_allowed_in,
    an_inspected_request_keeps_its_cookies_and_can_be_no_tunnel: EMBEDDED_ONLY,
    a_server_with_only_tls_1_2_is_reached_through_inspection: EMBEDDED_ONLY,
    a_host_allowed_on_every_port_is_reached_on_an_unusual_one_without_the_proxy: EMBEDDED_ONLY,
];

const READ_ONLY: &str = ", protocol: rest, access: read-only, allow_encoded_slash: true";
const REPOSITORY: &str = "git init -qb main repo; cd repo; echo content > file; git add .
    git -c user.name=test -c user.email=test@a.test commit -qm one";

/// `script` reaches the host and port in `$AT`: first a denied one, then an allowed one.
#[track_caller]
fn fetches(w: &World, script: &str) -> String {
    let denied = w.try_run(&format!("{PINS} --env AT=b.test:$PORT"), script);
    assert_ne!(denied.code, 0, "{denied}");
    let (log, all) = (w.json("log --denied"), w.json("log"));
    let [last, newest] = [&log, &all].map(|steps| steps.as_array().unwrap().last().unwrap());
    assert_eq!((&last["run"], text(&last["denied"][0]["host"])), (&newest["run"], "b.test"));
    w.try_run(&format!("{PINS} --env AT=a.test:$PORT"), script).ok()
}

fn curl_git_and_node_reach_an_allowed_server_and_no_other(w: &mut World) {
    let web = Web::start(w);
    web.stock(REPOSITORY);
    w.host("sandkeep policy allow a.test:$PORT");
    assert_eq!(fetches(w, "curl -sf https://$AT/"), "ok");
    assert_eq!(fetches(w, "git clone -q https://$AT/git/repo; cat repo/file"), "content");
    if w.has("node") {
        let script = "node -e \"fetch('https://$AT/').then(r => r.text()).then(console.log)\"";
        assert_eq!(fetches(w, script), "ok");
    }
}

fn npm_and_pip_reach_an_allowed_registry_and_no_other(w: &mut World) {
    let web = Web::start(w);
    web.add(w, "registry", "a.test", READ_ONLY);
    if w.has("npm") {
        let (name, tarball) = ("@own/lib", "https://a.test:PORT/files/lib.tgz");
        let release = json!({ "name": name, "version": "1.0.0", "dist": { "tarball": tarball } });
        let tags = json!({ "latest": "1.0.0" });
        let listing = json!({ "name": name, "dist-tags": tags, "versions": { "1.0.0": release } });
        web.stock(&format!(
            "mkdir package @own; echo '{release}' > package/package.json
            tar czf lib.tgz package; echo '{listing}' > {name}"
        ));
        w.write("package.json", "{}");
        let flags = "--silent --no-audit --no-update-notifier --fetch-retries 0";
        let script = format!(
            "npm install {flags} --registry https://$AT/files/ {name}; ls node_modules/@own"
        );
        assert_eq!(fetches(w, &script), "lib");

        w.set("NPM_TOKEN", "real");
        w.write(".npmrc", web.fill("//a.test:PORT/:_authToken=${NPM_TOKEN}\n"));
        let flags = format!("{PINS} --env AT=a.test:$PORT --secret NPM_TOKEN@a.test:$PORT");
        w.try_run(&flags, &format!("rm -r node_modules ~/.npm package-lock.json; {script}")).ok();
        assert_eq!(web.seen().pop().unwrap().headers["authorization"], "Bearer real");
    }
    if w.try_host("python3 -m venv env").code != 0 {
        return sandkeep_tests::missing("python3-venv");
    }
    web.stock(
        "mkdir lib lib-1.dist-info; cd lib-1.dist-info; touch RECORD
        printf '%s\n' 'Metadata-Version: 2.1' 'Name: lib' 'Version: 1' > METADATA
        printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' > WHEEL; cd ..
        python3 -m zipfile -c lib/lib-1-py3-none-any.whl lib-1.dist-info
        echo '<a href=lib-1-py3-none-any.whl>1</a>' > lib/index.html",
    );
    let pip = "PIP_CONFIG_FILE=/dev/null env/bin/pip --disable-pip-version-check";
    let script = format!("{pip} install -q --retries 0 -i https://$AT/files lib; {pip} freeze");
    assert_eq!(fetches(w, &script), "lib==1");
}

fn cargo_reaches_an_allowed_registry_and_no_other(w: &mut World) {
    let Some(()) = crate::everyday::install_rust(w) else { return };
    let web = Web::start(w);
    web.add(w, "registry", "a.test", READ_ONLY);
    let entry = json!({ "name": "a", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "SUM" });
    web.stock(&format!(
        r#"mkdir -p 1 a-1.0.0/src; touch a-1.0.0/src/lib.rs
        echo 'package = {{ name = "a", version = "1.0.0" }}' > a-1.0.0/Cargo.toml; tar czf a.tgz a-1.0.0
        echo '{entry}' | sed "s/SUM/$(sha256sum a.tgz | cut -d' ' -f1)/" > 1/a
        echo '{{"dl": "https://a.test:PORT/files/{{crate}}.tgz"}}' > config.json"#
    ));
    w.run(
        r#"cargo init -q --vcs none; echo 'a = { version = "1", registry = "own" }' >> Cargo.toml"#,
    );
    fetches(
        w,
        "CARGO_NET_RETRY=0 CARGO_REGISTRIES_OWN_INDEX=sparse+https://$AT/files/ cargo fetch",
    );
    assert_eq!(web.seen().pop().unwrap().target, "/files/a.tgz");
}

fn each_kind_of_rule_allows_and_denies(w: &mut World) {
    let web = Web::start(w);
    let rules = "preset: {name: rules}
network_policies:
  requests:
    endpoints:
    - {host: a.test, port: PORT, protocol: rest, rules: [allow: {method: GET, path: '/open/*', query: {k: 'v*'}}]}
  sockets:
    endpoints:
    - {host: b.test, port: PORT, protocol: websocket, allowed_ips: [127.0.0.1/32], rules: [
        allow: {method: GET, path: '/**'}, allow: {method: WEBSOCKET_TEXT, path: /talk}]}
  programs:
    endpoints: [{host: c.test, port: PORT}]
    binaries: [path: /usr/bin/curl]";
    w.write("../rules.yaml", web.fill(rules));
    w.host("sandkeep policy add --from-file ../rules.yaml; cp /usr/bin/curl other");
    w.write("talk.py", web.fill(
        r#"import socket, sys
s = socket.create_connection(("b.test", PORT))
s.sendall(f"GET {sys.argv[1]} HTTP/1.1\r\nHost: b.test:PORT\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode())
assert b" 101 " in s.recv(4096)
s.sendall(b"\x81\x82\0\0\0\0hi")
sys.exit(s.recv(4096) != b"\x81\x02hi")"#,
    ));
    let works = |flags: &str, script: &str| w.try_run(flags, &web.fill(script)).code == 0;
    for (allowed, denied) in [
        ("curl -f https://a.test:PORT/open/a?k=v1", "curl -f https://a.test:PORT/open/a?k=v1 -d x"),
        ("curl -f http://a.test:PORT/open/b?k=v", "curl -f http://a.test:PORT/open/b/c?k=v"),
        ("curl -f https://a.test:PORT/open/c?k=v", "curl -f https://a.test:PORT/open/c?k=hush"),
        ("python3 talk.py /talk", "python3 talk.py /listen"),
        ("curl -f https://c.test:PORT/", "./other -f https://c.test:PORT/"),
    ] {
        assert!(works(PINS, allowed), "{allowed}");
        assert!(!works(PINS, denied), "{denied}");
    }
    assert!(!works("--add-host b.test=127.0.0.2", "python3 talk.py /talk"));
    w.sandkeep("log --denied").says("127.0.0.2");
    assert_eq!(w.json("log --denied").as_array().unwrap().len(), 6);
    assert!(
        w.events("")
            .iter()
            .all(|event| event["type"] == "run.started" || !event.to_string().contains("hush"))
    );
}

fn a_denial_teaches_what_would_allow_it(w: &mut World) {
    let web = Web::start(w);
    web.add(w, "read", "a.test", READ_ONLY);
    let script = web.fill("curl -sd x https://a.test:PORT/post; curl -sL http://a.test:PORT/redirect?http://b.test:PORT/");
    let ran = w.try_run(PINS, &script);
    assert!(ran.ok().contains("layer read"), "{ran}");
    assert!(ran.stderr.contains(&web.fill("`sandkeep policy allow b.test:PORT`")), "{ran}");
    w.try_run(&format!("{PINS} --fail-on-denial"), &script).exits(1);

    w.host(
        "sandkeep policy suggest > ../wanted.yaml; sandkeep policy add --from-file ../wanted.yaml",
    );
    assert_eq!(w.try_run(&format!("{PINS} --fail-on-denial"), &script).ok(), "okok");
    let events = w.events("");
    let count = |kind: &str| events.iter().filter(|event| event["type"] == kind).count();
    assert_eq!((count("egress.denied"), count("egress.allowed")), (4, 5));
}

fn a_secret_reaches_its_endpoint_and_appears_nowhere_else(w: &mut World) {
    const SECRET: &str = "hunter2-real-value";
    let web = Web::start(w);
    w.set("TOKEN", SECRET);
    let flags = format!("{PINS} --secret TOKEN@a.test:$PORT --allow b.test:$PORT");
    let script = web.fill(
        "for host in a b; do
            curl -sf -H \"Authorization: Bearer $TOKEN\" https://$host.test:PORT/echo
            curl -sf -u user:$TOKEN https://$host.test:PORT/echo
        done | tee answers
        env; cat /proc/*/environ /proc/*/cmdline 2>/dev/null || true",
    );
    assert!(!w.try_run(&flags, &script).ok().contains(SECRET));
    let sent: Vec<_> =
        web.seen().iter().map(|seen| seen.headers["authorization"].clone()).collect();
    let basic = format!("Basic {}", w.host("printf user:$TOKEN | base64"));
    assert_eq!(sent[..2], [format!("Bearer {SECRET}"), basic.clone()]);
    assert!(!sent[2].contains(SECRET) && sent[3] != basic && !w.read("answers").contains(&basic));

    w.sandkeep(&format!("run {flags} -- true $TOKEN")).exits(0);
    assert!(!w.host("sandkeep events --all").contains(SECRET));
    w.try_host("grep -r $TOKEN $SANDKEEP_HOME .").exits(1);
    w.sandkeep(&format!("run {flags} --env TOKEN -- true")).refuses(125, "TOKEN");
    w.sandkeep("run --secret UNSET@a.test -- true").refuses(125, "not set");
}

fn a_push_works_and_its_setting_is_saved(w: &mut World) {
    let web = Web::start(w);
    web.stock(REPOSITORY);
    w.host("git clone -q http://127.0.0.1:$PORT/git/repo .");
    let ran = w.try_run("--allow localhost:$PORT", "git checkout -qb new; git push -qu origin new");
    ran.exits(0);
    assert_eq!(w.host("git config branch.new.remote"), "origin");
    assert!(web.files().join("repo/.git/refs/heads/new").exists());
    assert_eq!(w.host("find .git -name '*.lock'"), "");
}

fn a_port_is_published_out_and_one_is_allowed_in(w: &mut World) {
    w.host("echo page > index.html");
    let serve = "python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
        until curl -sfo /dev/null localhost:8000; do sleep 0.01; done";
    let run = w.start_run("--service", serve, "true");
    let published = w.json("publish 8000");
    assert_eq!(w.host(&format!("curl -sf {}", text(&published["url"]))), "page");
    run.finish().exits(0);
    let port = published["host_port"].as_u64().unwrap() as u16;
    assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
    w.sandkeep("publish 8000").refuses(1, "live");
    let run = w.start_run(&format!("--publish {port}:8000"), serve, "true");
    assert_eq!(w.host(&format!("curl -sf 127.0.0.1:{port}")), "page");
    run.finish().exits(0);

    let database = EchoServer::start("127.0.0.1");
    w.set("PORT", &database.port().to_string());
    let connect = |host| format!("bash -c 'head -1 < /dev/tcp/{host}/{}'", database.port());
    w.try_run("", &connect("127.0.0.1")).exits(1);
    assert_eq!(w.try_run("--allow localhost:$PORT", &connect("127.0.0.1")).ok(), "hello");
    w.try_run(PINS, &connect("a.test")).exits(1);
    assert_eq!(
        w.try_run(&format!("{PINS} --allow a.test:$PORT"), &connect("a.test")).ok(),
        "hello"
    );
    let denied = |step: usize| column(&w.json("log --denied")[step]["denied"], "host");
    assert_eq!([denied(0), denied(1)], [json!(["localhost"]), json!(["a.test"])]);
}

fn an_inspected_request_keeps_its_cookies_and_can_be_no_tunnel(w: &mut World) {
    let web = Web::start(w);
    web.add(w, "inspected", "a.test", ", protocol: rest, access: full");
    let curl = |more: &str| {
        w.try_run(PINS, &web.fill(&format!("curl -s {more} https://a.test:PORT/echo")))
    };
    curl("--http2 -H 'Cookie: a=1' -H 'Cookie: b=2' -H 'TE: trailers'").exits(0);
    assert_eq!(web.seen().pop().unwrap().headers["cookie"], "a=1; b=2");
    curl("--http1.1 -X CONNECT").says("CONNECT cannot be used");
    assert_eq!(web.seen().len(), 1);
}

fn a_server_with_only_tls_1_2_is_reached_through_inspection(w: &mut World) {
    if !w.has("python3 openssl") {
        return;
    }
    w.host(
        "cd ..; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test \
        -addext subjectAltName=DNS:a.test -keyout key.pem -out own.pem 2>/dev/null",
    );
    let mut server = w.spawn(
        r#"cd ..; echo served > file; exec python3 -uc 'import http.server as h, ssl
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.maximum_version = ssl.TLSVersion.TLSv1_2
tls.load_cert_chain("own.pem", "key.pem")
server = h.HTTPServer(("127.0.0.1", 0), h.SimpleHTTPRequestHandler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, "listening"); server.serve_forever()'"#,
    );
    server.wait_for("listening");
    let port = server.output().split(' ').next().unwrap().to_owned();
    let endpoint = format!("{{host: a.test, port: {port}, protocol: rest, access: read-only}}");
    w.write(
        "../a.yaml",
        format!("preset: {{name: a}}\nnetwork_policies: {{a: {{endpoints: [{endpoint}]}}}}"),
    );
    let fetch = format!("curl -sf https://a.test:{port}/file");
    let flags = format!("--preset ../a.yaml {PINS}");
    w.try_run(&flags, &fetch).exits(22);
    w.set("SSL_CERT_FILE", "$TOP/home/own.pem");
    assert_eq!(w.try_run(&flags, &fetch).ok(), "served");
}

fn a_host_allowed_on_every_port_is_reached_on_an_unusual_one_without_the_proxy(w: &mut World) {
    let _web = Web::start(w);
    w.write("../srt.json", r#"{"network": {"allowedDomains": ["a.test"]}}"#);
    w.host("sandkeep policy add --from-file ../srt.json");
    let script = "if curl -sf --noproxy '*' http://b.test:$PORT/; then exit 1; fi
        until curl -sf --noproxy '*' http://a.test:$PORT/; do sleep 0.05; done";
    assert_eq!(w.try_run(&format!("{PINS} --env PORT"), script).ok(), "ok");
}
