//! What passes through, and what goes wrong on the way.

use std::fs;

use sandkeep_testkit::{EchoServer, WebServer};

use crate::world::{INSPECTED, OPEN, World, answer_once};

crate::tests![
    large_bodies_stream_both_ways_in_bounded_memory,
    an_event_arrives_before_its_stream_ends,
    http_2_is_kept_from_end_to_end_and_connections_are_reused,
    a_server_may_speak_first_and_answer_a_closed_half,
    a_malformed_request_fails_only_its_own_connection,
    a_server_that_is_down_or_not_trusted_is_a_502_that_says_so,
    a_client_that_cannot_be_inspected_is_recorded,
    a_corporate_proxy_and_its_ca_are_used,
    the_stub_answers_allowed_names_alone,
    a_tunnel_to_a_server_that_is_down_is_refused_in_the_clients_own_terms,
    a_corporate_proxys_refusal_is_passed_on_with_its_address,
    each_plain_request_on_one_connection_is_judged_by_its_own_host,
    a_long_path_is_sent_whole_and_recorded_up_to_a_slash,
];

fn large_bodies_stream_both_ways_in_bounded_memory(world: &mut World) {
    let peak = |world: &World| {
        let status = fs::read_to_string(world.path("status")).unwrap();
        status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    for (endpoint, flags) in [(OPEN, "--http1.1"), (INSPECTED, "--http1.1"), (INSPECTED, "--http2")]
    {
        world.allow(endpoint).run("get https://$A/");
        let idle = peak(world);
        let script = format!(
            "get {flags} https://$A/bytes/100000000 | wc -c
            head -c 100000000 /dev/zero | get {flags} -T - https://$A/count"
        );
        assert_eq!(world.run(&script), "100000000\n100000000");
        assert!(peak(world) < idle + 16 * 1024, "{flags}: {idle} KiB, then {}", peak(world));
    }
}

fn an_event_arrives_before_its_stream_ends(world: &mut World) {
    for flags in ["--http1.1", "--http2"] {
        let mut run = world.allow(INSPECTED).start(&format!("get -N {flags} https://$A/events"));
        assert_eq!(run.line(), "data: open");
        world.server.emit("later");
        assert_eq!(run.line(), "data: later");
    }
}

fn http_2_is_kept_from_end_to_end_and_connections_are_reused(world: &mut World) {
    world.allow(INSPECTED);
    for (flags, version) in [("--http2", "2"), ("--http1.1", "1.1")] {
        let script = format!("get {flags} -w '%{{http_version}}' \"https://$A/[1-20]\"");
        assert_eq!(world.run(&script), format!("ok{version}").repeat(20));
        assert_eq!(world.server.seen().pop().unwrap().is_h2, version == "2");
    }
    assert!(world.server.connections() < 10);
}

fn a_server_may_speak_first_and_answer_a_closed_half(world: &mut World) {
    let server = EchoServer::start("127.0.0.1");
    let port = server.port();
    let script = format!(
        r#"python3 -c "
import socket
for at, first in (('a.test', {port}), b''), (('127.0.0.1', ${{HTTP_PROXY##*:}}), b'CONNECT a.test:{port} HTTP/1.1\r\n\r\n'):
    s = socket.create_connection(at)
    s.sendall(first + b'early')
    s.shutdown(socket.SHUT_WR)
    print(s.makefile().read().split('\n\n')[-1])""#
    );
    assert_eq!(
        world.allow(&format!("{{host: a.test, port: {port}}}")).run(&script),
        "hello\nearly\n".repeat(2)
    );
}

fn a_malformed_request_fails_only_its_own_connection(world: &mut World) {
    let script = r#"python3 -c "
import socket
def send(data):
    s = socket.create_connection(('127.0.0.1', ${HTTP_PROXY##*:}))
    s.sendall(data)
    return s
patient = send(b'GET http://$A/ HTTP/1.1\r\n')
for bad in (b'\x00\xff', b'GET / HTTP/1.1', b'CONNECT a.test HTTP/1.1', b'CONNECT a..test:0 HTTP/1.1',
            b'GET http://x@$A/ HTTP/1.1', b'GET http://$A/%zz HTTP/1.1', b'GET ftp://$A/ HTTP/1.1',
            b'POST http://$A/ HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2'):
    print(send(bad + b'\r\n\r\n').recv(12)[9:].decode(), end=' ')
socket.socket(type=socket.SOCK_DGRAM).sendto(b'\xff' * 40, ('127.0.0.1', 53))
patient.sendall(b'\r\n')
print(patient.recv(12)[9:].decode(), end=' ')"
        code --noproxy '*' http://$A/"#;
    assert_eq!(world.allow(INSPECTED).run(script), "400 ".repeat(8) + "200 200 ");
}

fn a_server_that_is_down_or_not_trusted_is_a_502_that_says_so(world: &mut World) {
    world.allow(INSPECTED).set("SSL_CERT_FILE", "");
    let answer = world.run("get -i https://$A/");
    assert!(answer.contains(" 502") && answer.contains("SSL_CERT_FILE"), "{answer}");
    assert!(world.server.seen().is_empty());

    // Bound and not listening, so it refuses and nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    let answer = world
        .allow(&format!("{{host: a.test, port: {port}}}"))
        .run(&format!("get -i http://a.test:{port}/"));
    assert!(answer.contains(" 502") && answer.contains("refused"), "{answer}");
}

fn a_client_that_cannot_be_inspected_is_recorded(world: &mut World) {
    fs::copy(world.path("ca.pem"), world.path("work/pinned.pem")).unwrap();
    world.allow(OPEN).run("get --cacert pinned.pem https://$A/");
    world.allow(INSPECTED).fails("get --cacert pinned.pem https://$A/");
    assert!(format!("{:?}", world.decisions()).contains("does not trust"));
    world.run(r"bash -c 'exec 3<> /dev/tcp/a.test/$T_PORT; printf SSH-2.0\\r\\n >&3; cat <&3'");
    assert!(format!("{:?}", world.decisions()).contains("other than HTTP"));
}

fn a_corporate_proxy_and_its_ca_are_used(world: &mut World) {
    let corporate = WebServer::start(&["proxy.test"]);
    let url = format!("http://user:word@127.0.0.1:{}", corporate.port());
    world.set("HTTPS_PROXY", &url).set("http_proxy", &url);
    for access in ["", ", protocol: rest, access: read-only"] {
        world.allow(&format!("{OPEN}, {{host: far.test, port: PORT{access}}}"));
        let script = "get https://far.test:$T_PORT/ http://far.test:$T_PORT/plain https://$A/
            code http://denied.test/; env | grep -c word || true";
        assert_eq!(world.run(script), "okokok403 0\n");
    }
    let seen = corporate.seen();
    let targets: Vec<_> = seen.iter().map(|seen| seen.target.clone()).collect();
    let once = ["far.test:PORT", "http://far.test:PORT/plain"].map(|target| world.fill(target));
    assert_eq!(targets, [once.clone(), once].concat());
    assert!(seen.iter().all(|seen| seen.headers["proxy-authorization"] == "Basic dXNlcjp3b3Jk"));
    assert!(
        world.server.seen().iter().all(|seen| !seen.headers.contains_key("proxy-authorization"))
    );
}

fn the_stub_answers_allowed_names_alone(world: &mut World) {
    world.allow("{host: '*.wild.test', port: PORT}");
    let script = "for name in one.wild.test two.wild.test ONE.wild.test app.localhost; do
        getent ahostsv4 $name | sed -n '1s/ .*//p'; done; ! getent ahosts wild.test";
    assert_eq!(world.run(script), "127.64.0.1\n127.64.0.2\n127.64.0.1\n127.0.0.1\n");
    assert_eq!(world.log(), ["deny wild.test"]);
}

fn a_tunnel_to_a_server_that_is_down_is_refused_in_the_clients_own_terms(world: &mut World) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    let script = format!(
        r#"get -w '%{{http_connect}} ' https://a.test:{port}/ || true
        code --noproxy '*' http://a.test:{port}/
        python3 -c "
import socket
try: socket.create_connection(('a.test', {port})).recv(1)
except ConnectionResetError: print('reset')""#
    );
    assert_eq!(
        world.allow(&format!("{{host: a.test, port: {port}}}")).run(&script),
        "502 502 reset\n"
    );
}

fn a_corporate_proxys_refusal_is_passed_on_with_its_address(world: &mut World) {
    let port =
        answer_once("HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n");
    world.set("HTTPS_PROXY", &format!("http://127.0.0.1:{port}"));
    world.allow("{host: far.test, port: PORT, protocol: rest, access: full}");
    let answer = world.run("get https://far.test:$T_PORT/");
    assert!(
        answer.contains(&format!("the upstream proxy 127.0.0.1:{port} answered 407")),
        "{answer}"
    );
}

fn each_plain_request_on_one_connection_is_judged_by_its_own_host(world: &mut World) {
    let script = "get -w ' %{http_code} %{num_connects}\n' -o /dev/null -o /dev/null -o /dev/null http://$A/1 http://$A/2 http://$B/3";
    assert_eq!(world.allow(INSPECTED).run(script), " 200 1\n 200 0\n 403 0\n");
    assert_eq!(
        world.log(),
        ["allow a.test:PORT GET /1", "allow a.test:PORT GET /2", "deny b.test:PORT"]
    );
}

fn a_long_path_is_sent_whole_and_recorded_up_to_a_slash(world: &mut World) {
    let path = format!("/start/{}", "x".repeat(5000));
    assert_eq!(world.allow(INSPECTED).run(&format!("get https://$A{path}")), "ok");
    assert_eq!(world.server.seen()[0].target, path);
    assert_eq!(world.log(), ["allow a.test:PORT GET /start/"]);
}
