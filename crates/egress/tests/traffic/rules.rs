//! Each kind of rule, allowing and denying.

use sandkeep_testkit::EchoServer;

use crate::world::{INSPECTED, OPEN, READ_ONLY, World, rule};

crate::tests![
    without_a_rule_nothing_gets_out_and_the_denial_teaches,
    an_open_endpoint_is_a_tunnel_and_only_to_its_own_port,
    methods_paths_and_queries_are_judged_on_every_transport,
    the_path_that_was_judged_is_the_one_that_is_sent,
    a_request_cannot_name_another_host_or_method,
    an_audited_breach_passes_and_is_recorded,
    websocket_messages_need_a_rule_of_their_own,
    binaries_match_the_program_or_an_ancestor,
    allowed_ips_hold_for_the_address_that_is_dialled,
    a_redirect_to_another_host_is_denied_by_name,
    a_port_of_the_host_is_let_in_at_the_same_address,
    an_allowed_address_is_reached_without_the_proxy,
    an_allowed_address_beyond_loopback_exists_inside_and_its_neighbour_does_not,
    a_connection_that_two_programs_hold_has_only_the_rights_of_both,
];

fn without_a_rule_nothing_gets_out_and_the_denial_teaches(world: &mut World) {
    let answer = world.run("get -i http://$A/");
    assert!(answer.starts_with("HTTP/1.1 403 Forbidden"), "{answer}");
    assert!(answer.contains(&world.fill("`sandkeep policy allow a.test:PORT`")), "{answer}");
    world.fails("get https://$A/ || get --noproxy '*' http://$A/ || get http://localhost:$T_PORT/");
    assert_eq!(world.log(), ["deny a.test:PORT", "deny a.test:PORT", "deny localhost:PORT"]);
    assert_eq!(world.server.connections(), 0);

    assert_eq!(world.allow(OPEN).run("get http://$A/"), "ok");
}

fn an_open_endpoint_is_a_tunnel_and_only_to_its_own_port(world: &mut World) {
    let other = EchoServer::start("127.0.0.1");
    world.allow(OPEN);
    let script = "get -v https://$A/ 2>&1; get -v --noproxy '*' https://$A/ 2>&1";
    assert_eq!(world.run(script).matches("issuer: CN=Test CA").count(), 2);
    assert_eq!(world.log(), ["allow a.test:PORT"; 2]);
    assert_eq!(
        world.run(&format!("code http://a.test:{} http://$B/ -o /dev/null", other.port())),
        "403 403 "
    );
}

fn methods_paths_and_queries_are_judged_on_every_transport(world: &mut World) {
    world.allow(
        "{host: a.test, port: PORT, protocol: rest, deny_rules: [{path: /open/private}], rules: [
            {allow: {method: GET, path: '/open/**'}},
            {allow: {method: POST, path: /search, query: {q: 'safe*'}}}]}",
    );
    for (flags, scheme) in [
        ("", "http"),
        ("--http1.1", "https"),
        ("--http2", "https"),
        ("--noproxy a.test", "https"),
        ("--noproxy a.test", "http"),
        ("--proxytunnel", "http"),
    ] {
        let script = format!(
            "try() {{ method=$1; code {flags} -X $method {scheme}://$A$2; }}
            try GET /open/a; try PUT /open/a; try GET /other; try GET /open/private
            try POST '/search?q=safe1'; try POST '/search?q=other'"
        );
        assert_eq!(world.run(&script), "200 403 403 403 200 403 ", "{flags} {scheme}");
        assert_eq!(
            world.log()[3..5],
            ["deny a.test:PORT GET /open/private", "allow a.test:PORT POST /search"]
        );
    }
    assert_eq!(world.server.seen().len(), 12);
    assert!(!format!("{:?}", world.decisions()).contains("q="));
    assert!(world.run("get https://$A/other").contains("rule `own` of layer test"));
}

fn the_path_that_was_judged_is_the_one_that_is_sent(world: &mut World) {
    world.allow("{host: a.test, port: PORT, protocol: rest, rules: [{allow: {method: GET, path: '/open/**'}}]}");
    let script = "for path in /x/..//open/%61 /open/../x /open/%2e%2e/x /open/a%2Fb; do
        code --path-as-is https://$A$path; done";
    assert_eq!(world.run(script), "200 403 403 403 ");
    assert_eq!(
        world.server.seen().iter().map(|seen| &*seen.target).collect::<Vec<_>>(),
        ["/open/a"]
    );
}

fn a_request_cannot_name_another_host_or_method(world: &mut World) {
    let script = "for header in \"Host: $A\" \"Host: $B\" 'X-HTTP-Method-Override: DELETE'; do
        code -H \"$header\" https://$A/; code --http1.1 -H \"$header\" https://$A/; done
        get -H \"Host: $B\" http://$A/echo | grep ^host";
    let expected = world.fill("200 200 403 403 403 403 host: a.test:PORT\n");
    assert_eq!(world.allow(READ_ONLY).run(script), expected);
}

fn an_audited_breach_passes_and_is_recorded(world: &mut World) {
    world
        .allow("{host: a.test, port: PORT, protocol: rest, access: read-only, enforcement: audit}");
    assert_eq!(world.run("get -X PUT https://$A/x"), "ok");
    assert_eq!(world.log(), ["audit a.test:PORT PUT /x"]);
}

fn websocket_messages_need_a_rule_of_their_own(world: &mut World) {
    world.allow(
        "{host: a.test, port: PORT, protocol: websocket, rules: [{allow: {method: GET, path: '/ws/*'}},
            {allow: {method: WEBSOCKET_TEXT, path: /ws/chat}}]}",
    );
    let long = "x".repeat(40_000);
    assert_eq!(
        world.run(&format!("python3 ws.py /ws/chat 1:hi 2:{long}")),
        format!("101\nhi\n{long}\n")
    );
    assert_eq!(world.run("python3 ws.py /other"), "403\n");
    assert_eq!(world.run("python3 ws.py /ws/feed 2:denied"), "101\n1008\n");
    assert_eq!(world.run("python3 ws.py /ws/feed 1:denied"), "101\n1008\n");
    assert_eq!(
        world.log(),
        ["allow a.test:PORT GET /ws/feed", "deny a.test:PORT WEBSOCKET_TEXT /ws/feed"]
    );
    assert!(world.server.seen().iter().all(|seen| seen.target != "denied"));
}

fn binaries_match_the_program_or_an_ancestor(world: &mut World) {
    let python =
        "python3 -c \"import urllib.request as r; print(r.urlopen('http://$A/').status, end=' ')\"";
    let child = "python3 -c \"import os; os.system('curl -s http://$A/')\"";
    for endpoint in [OPEN, INSPECTED] {
        world.policy(&rule(endpoint, "binaries: [{path: /usr/bin/python3}]"));
        let script = format!("{python}; {child}; code http://$A/; code --noproxy '*' http://$A/");
        assert_eq!(world.run(&script), "200 ok403 403 ");
        let program = world.decisions().pop().unwrap().program.unwrap();
        assert_eq!(program.to_string(), "/usr/bin/curl");
    }
}

fn allowed_ips_hold_for_the_address_that_is_dialled(world: &mut World) {
    for (range, expected) in [("127.0.0.0/30", "200 "), ("127.0.0.8/30", "403 ")] {
        world.allow(&format!("{{host: a.test, port: PORT, allowed_ips: [{range}]}}"));
        assert_eq!(world.run("code http://$A/"), expected);
    }
    world.allow("{port: PORT, allowed_ips: [127.0.0.9]}");
    assert_eq!(world.run("code --noproxy '' http://localhost:$T_PORT/"), "403 ");
}

fn a_redirect_to_another_host_is_denied_by_name(world: &mut World) {
    let script = "get -fL \"https://$A/redirect?https://$B/\"";
    world.allow(READ_ONLY).fails(script);
    assert_eq!(world.log(), ["allow a.test:PORT GET /redirect", "deny b.test:PORT"]);
    assert_eq!(
        world.allow(&format!("{READ_ONLY}, {{host: b.test, port: PORT}}")).run(script),
        "ok"
    );
}

fn a_port_of_the_host_is_let_in_at_the_same_address(world: &mut World) {
    let other = EchoServer::start("127.0.0.1");
    world.allow("{host: localhost, port: PORT, protocol: rest, access: read-only}");
    let script = "for at in http://127.0.0.1 https://localhost http://host.openshell.internal; do
        code $at:$T_PORT/; code -X PUT $at:$T_PORT/; done";
    assert_eq!(world.run(script), "200 403 ".repeat(3));
    world.fails(&format!("get telnet://127.0.0.1:{}", other.port()));
}

fn an_allowed_address_is_reached_without_the_proxy(world: &mut World) {
    let server = EchoServer::start("127.0.0.9");
    let script = format!("bash -c 'head -n 1 < /dev/tcp/127.0.0.9/{}'", server.port());
    world.fails(&script);
    assert_eq!(
        world.allow(&format!("{{host: 127.0.0.9, port: {}}}", server.port())).run(&script),
        "hello\n"
    );
}

/// Nothing is sent: a socket can be bound only to an address of its own namespace.
fn an_allowed_address_beyond_loopback_exists_inside_and_its_neighbour_does_not(world: &mut World) {
    let listens = |hex| format!("grep -q ' {hex}:1538 ' /proc/net/tcp");
    world.allow("{host: 192.0.2.7, port: 5432}").run(&listens("070200C0"));
    world.fails(&listens("080200C0"));
}

fn a_connection_that_two_programs_hold_has_only_the_rights_of_both(world: &mut World) {
    let script = r#"python3 -c "
import socket, subprocess, sys
s = socket.create_connection(('127.0.0.1', ${HTTP_PROXY##*:}))
subprocess.Popen(['bash', '-c', 'printf \'GET http://$A/ HTTP/1.1\r\n\r\n\' >&0; read -r _ code _; echo \$code'], stdin=s).wait()""#;
    for (program, expected) in [("python3", "200\n"), ("bash", "403\n")] {
        world.policy(&rule(OPEN, &format!("binaries: [{{path: /usr/bin/{program}}}]")));
        assert_eq!(world.run(script), expected, "{program}");
    }
}
